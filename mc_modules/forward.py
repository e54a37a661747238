"""The path of a batch through an unsharded embedding collection."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torchrec.modules.embedding_modules import EmbeddingBagCollection
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from .accumulation import PendingGradient
from .collection import MapsByTable
from .core.policies import Rules
from .exporting import (
    exported_pooled_output,
    exported_rows,
    exported_sequence_output,
    join_features,
    split_features,
)
from .features import Batch, remapped_features, select
from .keeper import BackwardGuard, Keeper
from .lookup import bag_offsets, mean_tables, pooled_sums, sequence_vectors, sum_bags
from .outputs import pooled_output, pooling_weights, sequence_output
from .remapper import Remapper
from .stand_ins import StandIns
from .store.base import Store
from .store.paging import Fetch
from .table import UnshardedTable


class UnshardedKeeper(Keeper):
    """A keeper of tables whose weights their user can move, replace or materialise at any time."""

    def __init__(
        self, remapper: Remapper, tables: Sequence[UnshardedTable], stores: Mapping[str, Store]
    ) -> None:
        super().__init__(remapper, tables, stores)
        for store in self.stores.values():
            store.open()
        self._gradients = {t.name: PendingGradient(t) for t in tables if t.name in stores}
        self._managed = [table for table in tables if table.id_map is not None]
        self.zero_fallback_rows()

    def zero_fallback_rows(self) -> None:
        """Of untrained tables: now, and again at first use, as users initialise in between."""
        self._on_meta = any(t.weight.is_meta or t.managed_map.ids.is_meta for t in self._managed)
        self._is_new = True
        for table in () if self._on_meta else self._managed:
            table.zero_fallback_rows()

    def prepare(self, writes: bool) -> None:
        for table in self._managed:
            table.check()
        if self._on_meta or (self._is_new and writes):
            self.zero_fallback_rows()
            self._is_new = not writes

    def serve(
        self, batches: Sequence[Batch], early: Mapping[str, Fetch] | None = None
    ) -> list[tuple[torch.Tensor, StandIns | None]]:
        self.prepare(self.is_training())
        self.count_step()
        return super().serve(batches, early)

    def _rules(self) -> Mapping[str, Rules]:
        return {n: own.rules() for n, own in self._gradients.items() if self.id_maps[n].training}

    def watch_gradients(self, vectors: Sequence[torch.Tensor]) -> None:
        """Note the backward of each lookup's `vectors`, in the tables that have a store."""
        if self._gradients:
            for lookup, output in zip(self.lookups, vectors, strict=True):
                if lookup.table in self._gradients and output.requires_grad:
                    output.register_hook(self._gradients[lookup.table].hook())


def embed(
    maps: MapsByTable, embeddings: Any, features: KeyedJaggedTensor, with_remapped: bool
) -> tuple[Any, KeyedJaggedTensor | None]:
    """The output, and the remapped features if asked for.

    An fx leaf that is given both modules: a traced module keeps them, and sets their mode.
    """
    keeper = cast(UnshardedKeeper, maps._remapper)
    table = cast(UnshardedTable, keeper.tables[keeper.lookups[0].table])
    pooled = isinstance(embeddings, EmbeddingBagCollection)
    if table.holders is not (embeddings.embedding_bags if pooled else embeddings.embeddings):
        raise RuntimeError(
            f"Table '{table.name}': its ManagedCollisionCollection now serves another embedding "
            "collection. Give each embedding collection maps of its own."
        )
    path = _embed_for_export if torch.compiler.is_exporting() else _embed_eagerly
    return path(keeper, embeddings, pooled, features, with_remapped)


@torch.compiler.disable
def _embed_eagerly(
    keeper: UnshardedKeeper,
    embeddings: Any,
    pooled: bool,
    features: KeyedJaggedTensor,
    with_remapped: bool,
) -> tuple[Any, KeyedJaggedTensor | None]:
    batch = select(features, keeper.lookups)
    weights = pooling_weights(batch, embeddings.is_weighted()) if pooled else None
    hashed = keeper.preprocess(batch)
    ((rows, stand_ins),) = keeper.serve([hashed])
    if pooled:
        vectors = pooled_sums(embeddings.embedding_bags, batch, rows, weights, stand_ins)
        means = mean_tables(embeddings.embedding_bag_configs())
        output = pooled_output(keeper.lookups, [(batch, vectors)], means)
    else:
        vectors = sequence_vectors(embeddings.embeddings, batch, rows, stand_ins)
        output = sequence_output(keeper.lookups, [(batch, vectors)], embeddings.need_indices())
    if torch.is_grad_enabled():
        BackwardGuard(keeper, [(hashed, rows)]).watch([output.values()] if pooled else vectors)
        keeper.watch_gradients(vectors)
    return output, remapped_features(keeper.lookups, [(batch, rows)]) if with_remapped else None


def _embed_for_export(
    keeper: Keeper, embeddings: Any, pooled: bool, features: KeyedJaggedTensor, with_remapped: bool
) -> tuple[Any, KeyedJaggedTensor | None]:
    if keeper.stores:
        raise RuntimeError(
            f"The tables {list(keeper.stores)} have a store, which an exported program could not "
            "read. Publish them with mc_modules.serving, which includes stored rows, or move them "
            "into tables that hold every id with mc_modules.resize() and export those."
        )
    lookups = keeper.lookups
    split = split_features(features, lookups)
    all_rows = exported_rows(keeper, lookups, split)
    parts = list(zip(lookups, split, all_rows, strict=True))
    if pooled:
        bags, weighted = embeddings.embedding_bags, embeddings.is_weighted()
        sums = [
            sum_bags(bags[lookup.table], rows, bag_offsets(lengths), weights if weighted else None)
            for lookup, (_, lengths, weights), rows in parts
        ]
        means = mean_tables(embeddings.embedding_bag_configs())
        output = exported_pooled_output(lookups, split, sums, means)
    else:
        vectors = [embeddings.embeddings[lookup.table](rows).float() for lookup, _, rows in parts]
        output = exported_sequence_output(lookups, split, vectors, embeddings.need_indices())
    return output, join_features(lookups, split, all_rows) if with_remapped else None
