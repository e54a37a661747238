"""Stores behind a sharded collection. Each rank reads and writes the ids that it owns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.types import Awaitable
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from mc_modules.features import Batch
from mc_modules.keeper import Keeper
from mc_modules.owners import everyones
from mc_modules.stand_ins import StandIns
from mc_modules.store import Store
from mc_modules.store.base import reporting
from mc_modules.store.paging import Fetch
from mc_modules.store.together import on_all_ranks

from .collection import Context, ShardedManagedCollisionCollection
from .routing import Exchange
from .torchrec_internals import mark_as_waited, offer_for_fusion


def carry_over_stores(unsharded: Keeper, group: dist.ProcessGroup) -> dict[str, Store]:
    """The stores of a collection that is being sharded, once they have all of its rows."""
    stores = {name: own.store for name, own in unsharded.stores.items()}
    if not stores:
        return stores
    with on_all_ranks(group):
        for own in unsharded.stores.values():
            own.disconnect()
        own_places = {}
        for name, store in stores.items():
            with reporting(store, "open"):
                own_places[name] = store._place()
    gathered = everyones(group, own_places)
    for name in stores:
        if len(places := {str(theirs.get(name)) for theirs in gathered}) > 1:
            raise ValueError(
                f"Table '{name}': its ranks have different stores, {sorted(places)}, so another "
                "plan would not find its rows. Give all ranks one folder, or one Redis database if "
                "they are on several machines."
            )
    return stores


@dataclass
class FetchingContext(Context):
    """One batch on its way, with the reads that were started for it, by table."""

    fetches: dict[str, Fetch] = field(default_factory=dict)


class _Arrival(Awaitable):
    """Stands in for the exchange of a batch's sizes, and goes on to wait for its ids."""

    def __init__(self, sizes: Awaitable, on_ids: Callable[[KeyedJaggedTensor], None]) -> None:
        super().__init__()
        self._sizes, self._on_ids = sizes, on_ids

    def _wait_impl(self) -> Any:
        ids = self._sizes.wait()
        features = ids.wait()
        self._on_ids(features)
        mark_as_waited(ids, features)
        return ids


class ReadAhead:
    """Starts a batch's reads when its ids reach their rank.

    In a pipeline that is before the backward of the batch ahead of it. A fused exchange hands its
    ids to nobody until their own forward, so the exchanges that have a store stay out of fusion.
    """

    def __init__(self, maps: ShardedManagedCollisionCollection, keeper: Keeper) -> None:
        self._maps, self._keeper, self._exchanges = maps, keeper, maps._exchanges
        self._has_store = [
            any(x.table in keeper.stores for x in e.lookups) for e in self._exchanges
        ]
        self._has_trained = False
        pairs = zip(self._exchanges, self._has_store, strict=True)
        offer_for_fusion(maps, [exchange.input_dist for exchange, stored in pairs if not stored])

    def on_arrival(
        self, ctx: FetchingContext, sent: KJTListSplitsAwaitable
    ) -> KJTListSplitsAwaitable:
        """`sent`, which now starts the reads and leaves them in `ctx`."""
        for index, exchange in enumerate(self._exchanges):
            if self._has_store[index]:
                start = partial(self._start, exchange, ctx.fetches)
                sent.awaitables[index] = _Arrival(sent.awaitables[index], start)
        return sent

    def compute(
        self, ctx: FetchingContext, dist_input: KJTList
    ) -> list[tuple[Batch, torch.Tensor, StandIns | None]]:
        """What the maps' own `compute` does, with the stored ids that got no row."""
        self._agree_before_training()
        batches = self._maps._begin_step(ctx, dist_input)
        served = self._keeper.serve(batches, ctx.fetches or None)
        ctx.fetches = {}
        ctx.served = [(batch, rows) for batch, (rows, _) in zip(batches, served, strict=True)]
        return [(batch, *part) for batch, part in zip(batches, served, strict=True)]

    def _start(
        self, exchange: Exchange, fetches: dict[str, Fetch], features: KeyedJaggedTensor
    ) -> None:
        offsets = [0, *features.offset_per_key()[1:]] if exchange.local_lookups else [0]
        ids = Batch(
            exchange.local_lookups, features.values(), offsets, features.lengths(), None, []
        )
        fetches |= self._keeper.start_fetches(ids, early=True)

    def _agree_before_training(self) -> None:
        """Only a table's own ranks can tell that its store was written for another optimizer."""
        stores = [s for s in self._keeper.stores.values() if s.table.managed_map.training]
        if stores and not self._has_trained:
            with on_all_ranks(self._keeper.group):
                for store in stores:
                    if store.table.rows:
                        store.prepare_to_write()
            self._has_trained = True
