"""Modules that stand in for a trained collection. The only part of serving that needs TorchRec."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn
from torch.nn.functional import embedding_bag
from torchrec.modules.embedding_configs import EmbeddingBagConfig, EmbeddingConfig, PoolingType
from torchrec.modules.embedding_modules import (
    EmbeddingBagCollectionInterface,
    EmbeddingCollectionInterface,
)
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from ..exporting import exported_pooled_output, exported_sequence_output, split_features
from ..features import lookups_of, select
from ..lookup import bag_offsets
from ..outputs import pooled_output, pooling_weights, sequence_output
from .errors import SnapshotError
from .frozen import FrozenTable
from .manifest import CollectionSpec, Manifest, TableSpec
from .snapshot import Snapshot

Reader = Callable[[str, torch.Tensor], torch.Tensor]


def module_of(snapshot: Snapshot, table: str | None, frozen: bool) -> nn.Module:
    """See `Snapshot.module`."""
    pinned = snapshot.pinned()
    manifest = pinned._current().manifest
    if table is None and len(manifest.collections) > 1:
        raise ValueError(
            f"The snapshot has several collections, {[c.tables for c in manifest.collections]}. "
            "Pass the name of any table of the one that you want."
        )
    if table is not None:
        pinned._current().table(table)
    spec = next(c for c in manifest.collections if table is None or table in c.tables)
    tables = _FrozenTables(pinned, spec) if frozen else _MappedTables(snapshot, manifest, spec)
    return (PooledStandIn if spec.pooled else SequenceStandIn)(tables).eval()


def _config(name: str, table: TableSpec) -> Any:
    common = {"name": name, "feature_names": list(table.features)}
    if table.pooling == "none":
        return EmbeddingConfig(table.num_rows, table.dim, **common)
    pooling = PoolingType[table.pooling.upper()]
    return EmbeddingBagConfig(table.num_rows, table.dim, pooling=pooling, **common)


class _Tables(nn.Module):
    """A collection's tables. It is a module so that a traced graph can take it as an argument."""

    def __init__(self, manifest: Manifest, spec: CollectionSpec) -> None:
        super().__init__()
        self.spec = spec
        self.configs = [_config(name, manifest.tables[name]) for name in spec.tables]
        self.lookups = lookups_of(self.configs)
        self.means = {name for name in spec.tables if manifest.tables[name].pooling == "mean"}

    def reader(self) -> Reader:
        """Reads the vectors of a table's ids, from one version however often it is called."""
        raise NotImplementedError

    def traceable_reader(self) -> Reader:
        """The same in stock ops."""
        return self.reader()


class _FrozenTables(_Tables):
    def __init__(self, pinned: Snapshot, spec: CollectionSpec) -> None:
        version = pinned._current()
        super().__init__(version.manifest, spec)
        self.by_number = nn.ModuleList(
            FrozenTable(version.table(name), pinned._functions.get(name)) for name in spec.tables
        )

    def reader(self) -> Reader:
        return lambda table, ids: self.by_number[self.spec.tables.index(table)].forward(ids)


class _MappedTables(_Tables):
    def __init__(self, snapshot: Snapshot, manifest: Manifest, spec: CollectionSpec) -> None:
        super().__init__(manifest, spec)
        self.snapshot, self._outline = snapshot, self._outline_in(manifest)

    def reader(self) -> Reader:
        pinned = self._pinned()
        return lambda table, ids: pinned[table].lookup(ids)[0]

    def traceable_reader(self) -> Reader:
        if torch.compiler.is_dynamo_compiling():
            raise RuntimeError("torch.export with strict=True needs snapshot.module(frozen=True).")
        # Tracing is local to a thread, so another makes real tensors, which become constants.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(_FrozenTables, self._pinned(), self.spec).result().reader()

    def _outline_in(self, manifest: Manifest) -> list[Any] | None:
        if self.spec not in manifest.collections:
            return None
        tables = [manifest.tables[name] for name in self.spec.tables]
        return [(table.dim, table.features, table.pooling, table.managed) for table in tables]

    def _pinned(self) -> Snapshot:
        pinned = self.snapshot.pinned()
        if self._outline_in(pinned._current().manifest) != self._outline:
            raise SnapshotError(
                f"The collection of {self.spec.tables} has other tables, features or dimensions in "
                f"version {pinned.version}. Call snapshot.module() again."
            )
        return pinned


def _sums(
    vectors: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor | None
) -> torch.Tensor:
    """With the op that the trained collection uses, so that sums are equal bit for bit."""
    places = torch.arange(vectors.shape[0], device=vectors.device)
    return embedding_bag(
        places, vectors, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


@torch.fx.wrap
def _serve(tables: _Tables, features: KeyedJaggedTensor) -> Any:
    """An fx leaf, so that a traced module still follows `refresh`."""
    path = _serve_for_export if torch.compiler.is_exporting() else _serve_eagerly
    return path(tables, features)


@torch.compiler.disable
def _serve_eagerly(tables: _Tables, features: KeyedJaggedTensor) -> Any:
    spec, lookups, read = tables.spec, tables.lookups, tables.reader()
    batch = select(features, lookups)
    weights = pooling_weights(batch, spec.is_weighted) if spec.pooled else None
    parts = zip(lookups, batch.ids.split(batch.sizes), strict=True)
    vectors = [read(lookup.table, ids) for lookup, ids in parts]
    if not spec.pooled:
        return sequence_output(lookups, [(batch, vectors)], spec.need_indices)
    split: Sequence[Any] = [None] * len(lookups) if weights is None else weights.split(batch.sizes)
    sums = [_sums(*bags) for bags in zip(vectors, bag_offsets(batch.lengths), split, strict=True)]
    return pooled_output(lookups, [(batch, sums)], tables.means)


def _serve_for_export(tables: _Tables, features: KeyedJaggedTensor) -> Any:
    spec, lookups, read = tables.spec, tables.lookups, tables.traceable_reader()
    split = split_features(features, lookups)
    vectors = [read(lookup.table, own.values) for lookup, own in zip(lookups, split, strict=True)]
    if not spec.pooled:
        return exported_sequence_output(lookups, split, vectors, spec.need_indices)
    sums = []
    for lookup, (_, lengths, weights), own in zip(lookups, split, vectors, strict=True):
        if spec.is_weighted and weights is None:
            raise ValueError(f"Table '{lookup.table}' is weighted, so the batch needs weights.")
        scales = weights.float() if spec.is_weighted and weights is not None else None
        sums.append(_sums(own, bag_offsets(lengths), scales))
    return exported_pooled_output(lookups, split, sums, tables.means)


class _StandIn(nn.Module):
    def __init__(self, tables: _Tables) -> None:
        super().__init__()
        self.tables = tables

    def forward(self, features: KeyedJaggedTensor, mutate_miss_lengths: bool = True) -> Any:
        """The output; `(output, None)` if the trained collection returned a pair."""
        output = _serve(self.tables, features)
        return (output, None) if self.tables.spec.returns_pair else output


class PooledStandIn(_StandIn, EmbeddingBagCollectionInterface):
    """Stands in for a managed `EmbeddingBagCollection`."""

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        return self.tables.configs

    def is_weighted(self) -> bool:
        return self.tables.spec.is_weighted


class SequenceStandIn(_StandIn, EmbeddingCollectionInterface):
    """Stands in for a managed `EmbeddingCollection`."""

    def embedding_configs(self) -> list[EmbeddingConfig]:
        return self.tables.configs

    def need_indices(self) -> bool:
        return self.tables.spec.need_indices

    def embedding_dim(self) -> int:
        return self.tables.configs[0].embedding_dim

    def embedding_names_by_table(self) -> list[list[str]]:
        lookups = self.tables.lookups
        return [[x.name for x in lookups if x.table == name] for name in self.tables.spec.tables]
