"""Stores behind a sharded collection. Each rank reads and writes the ids that it owns."""

from collections.abc import Callable
from typing import Any

from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.types import Awaitable

from mc_modules.store.locations import AnyStore
from mc_modules.tables.ranks import Ranks
from mc_modules.tables.table_set import TableSet

from .parcel import Parcel
from .torchrec_internals import mark_as_waited


def carry_over_stores(unsharded: TableSet, ranks: Ranks) -> dict[str, AnyStore]:
    """The stores of a collection that is being sharded, once it has flushed and let go of them."""
    stores = unsharded.own_stores
    if not stores:
        return stores
    with ranks.together():
        unsharded.flush()
        for own in unsharded.stores:
            own.disconnect()
        own_places = {own.name: own.place() for own in unsharded.stores}
    gathered = ranks.gather(own_places)
    for name in stores:
        if len(places := {str(theirs.get(name)) for theirs in gathered}) > 1:
            raise ValueError(
                f"Table '{name}': its ranks have different stores, {sorted(places)}, so another "
                "plan would not find its rows. Give all ranks one folder, or one Redis database if "
                "they are on several machines."
            )
    return stores


class Arrival(Awaitable):
    """Waits for the exchange of a batch's sizes, then for its requests, and hands those on.

    In a pipeline that is before the backward of the batch ahead, so reads from a store can overlap
    it. A fused exchange shows its requests to nobody until their own forward, so a collection
    with a store outside memory stays out of the fusion.
    """

    def __init__(
        self, sizes: Awaitable, context: Any, on_arrival: Callable[[Parcel], None]
    ) -> None:
        super().__init__()
        self._sizes, self._context, self._on_arrival = sizes, context, on_arrival

    def _wait_impl(self) -> Any:
        (requests,) = KJTListSplitsAwaitable([self._sizes], self._context).wait().awaitables
        parcel = requests.wait()
        self._on_arrival(parcel)
        mark_as_waited(requests, parcel)
        return requests
