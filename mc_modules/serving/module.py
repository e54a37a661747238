"""Modules that answer as a trained collection did. The only part of serving that needs TorchRec."""

from __future__ import annotations  # PyTorch 2.9 cannot trace an inner function's `X | None`

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import torch
from torch import nn
from torchrec.modules.embedding_configs import EmbeddingBagConfig, EmbeddingConfig, PoolingType
from torchrec.modules.embedding_modules import (
    EmbeddingBagCollectionInterface,
    EmbeddingCollectionInterface,
)
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from ..batch.features import Lookup, Outline, lookups_of
from ..batch.outputs import assemble
from ..batch.pooling import read_bags, sum_bags
from ..batch.select import select
from ..core.guards import is_exporting
from ..legacy.names import old_names_of
from .errors import SnapshotError
from .frozen import FrozenTable
from .manifest import CollectionSpec, Manifest, TableSpec
from .served import Served

Reader = Callable[[str, torch.Tensor], torch.Tensor]


class Snapshot(Protocol):
    """What a module needs of the `serving.Snapshot` that made it."""

    def served(self) -> Served: ...

    def module(self, table: str | None) -> nn.Module: ...


def module_of(snapshot: Snapshot, table: str | None, frozen: bool) -> nn.Module:
    """See `Snapshot.module`."""
    served = snapshot.served()
    manifest = served.version.manifest
    if table is None and len(manifest.collections) > 1:
        raise ValueError(
            f"The snapshot has several collections, {[c.tables for c in manifest.collections]}. "
            "Pass the name of any table of the one that you want."
        )
    if table is not None:
        served.version.table(table)
    spec = next(c for c in manifest.collections if table is None or table in c.tables)
    tables = _FrozenTables(served, spec) if frozen else _MappedTables(snapshot, manifest, spec)
    return (ServedEmbeddingBagCollection if spec.pooled else ServedEmbeddingCollection)(
        tables
    ).eval()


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
        """A reader made of stock PyTorch ops, which `torch.export` can trace."""
        return self.reader()


class _FrozenTables(_Tables):
    """A copy of one version in buffers."""

    def __init__(self, served: Served, spec: CollectionSpec) -> None:
        version, functions = served.version, served.origin.functions
        super().__init__(version.manifest, spec)
        self.by_number = nn.ModuleList(
            FrozenTable(version.table(name), functions.get(name)) for name in spec.tables
        )

    def reader(self) -> Reader:
        return lambda table, ids: self.by_number[self.spec.tables.index(table)].forward(ids)


class _MappedTables(_Tables):
    """Reads the files of whichever version its snapshot serves."""

    def __init__(self, snapshot: Snapshot, manifest: Manifest, spec: CollectionSpec) -> None:
        super().__init__(manifest, spec)
        self.snapshot, self._outline = snapshot, self._outline_in(manifest)

    def reader(self) -> Reader:
        served = self._served()
        return lambda table, ids: served.lookup(table, ids)[0]

    def traceable_reader(self) -> Reader:
        if torch.compiler.is_dynamo_compiling():
            raise RuntimeError("torch.export with strict=True needs snapshot.module(frozen=True).")
        # Tracing is local to a thread, so another makes real tensors, which become constants.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(_FrozenTables, self._served(), self.spec).result().reader()

    def dense_checksum(self) -> str | None:
        file = self.snapshot.served().version.manifest.extra
        return file.checksum if file else None

    def _outline_in(self, manifest: Manifest) -> list[Any] | None:
        if self.spec not in manifest.collections:
            return None
        tables = [manifest.tables[name] for name in self.spec.tables]
        return [(table.dim, table.features, table.pooling, table.managed) for table in tables]

    def _served(self) -> Served:
        served = self.snapshot.served()
        if self._outline_in(manifest := served.version.manifest) != self._outline:
            raise SnapshotError(
                f"The collection of {self.spec.tables} has other tables, features or dimensions in "
                f"version {manifest.version}. Call snapshot.module() again."
            )
        return served


@torch.fx.wrap
def _serve(tables: _Tables, features: KeyedJaggedTensor) -> Any:
    """An fx leaf, so that a traced module still follows `refresh`."""
    if is_exporting():
        return _answer(tables, features, tables.traceable_reader())
    return _answer_eagerly(tables, features)


def _answer(tables: _Tables, features: KeyedJaggedTensor, vectors_of: Reader) -> Any:
    def read(
        lookup: Lookup, ids: torch.Tensor, offsets: torch.Tensor | None, scales: torch.Tensor | None
    ) -> torch.Tensor:
        vectors = vectors_of(lookup.table, ids)
        if offsets is None:
            return vectors
        # With the op that the trained collection uses, so that sums are equal bit for bit.
        places = torch.arange(vectors.shape[0], device=vectors.device)
        return sum_bags(vectors, places, offsets, scales)

    spec = tables.spec
    outline = Outline(
        tables.lookups, spec.pooled, spec.is_weighted, spec.need_indices, list(tables.means)
    )
    batch = select(features, outline)
    return assemble(outline, batch, read_bags(batch, read, spec.pooled))


@torch.compiler.disable
def _answer_eagerly(tables: _Tables, features: KeyedJaggedTensor) -> Any:
    return _answer(tables, features, tables.reader())


class _ServedCollection(nn.Module):
    def __init__(self, tables: _Tables) -> None:
        super().__init__()
        self.tables = tables

    def forward(self, features: KeyedJaggedTensor, mutate_miss_lengths: bool = True) -> Any:
        """The output; `(output, None)` if the trained collection returned a pair."""
        output = _serve(self.tables, features)
        return (output, None) if self.tables.spec.returns_pair else output

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Unless the module is frozen, its pickle is just a call of `Snapshot.module`."""
        tables = self.tables
        if not isinstance(tables, _MappedTables):
            return super().__reduce__()
        state = {name: value for name, value in self.__getstate__().items() if name != "_modules"}
        state["_dense"] = tables.dense_checksum()
        return type(tables.snapshot).module, (tables.snapshot, tables.spec.tables[0]), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A snapshot whose files are gone opens the latest version, unlike the layers around it."""
        dense = state.pop("_dense", None)
        super().__setstate__(state)
        tables = self.tables
        if isinstance(tables, _MappedTables) and dense not in (None, tables.dense_checksum()):
            raise SnapshotError(
                f"{tables.snapshot!r} no longer has the version that this module was pickled at, "
                "and has other dense weights. Pass the snapshot instead, and build the model from "
                "its module() and its extra."
            )


class ServedEmbeddingBagCollection(_ServedCollection, EmbeddingBagCollectionInterface):
    """A snapshot's pooled tables, with the interface of an `EmbeddingBagCollection`."""

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        return self.tables.configs

    def is_weighted(self) -> bool:
        return self.tables.spec.is_weighted


class ServedEmbeddingCollection(_ServedCollection, EmbeddingCollectionInterface):
    """A snapshot's sequence tables, with the interface of an `EmbeddingCollection`."""

    def embedding_configs(self) -> list[EmbeddingConfig]:
        return self.tables.configs

    def need_indices(self) -> bool:
        return self.tables.spec.need_indices

    def embedding_dim(self) -> int:
        return self.tables.configs[0].embedding_dim

    def embedding_names_by_table(self) -> list[list[str]]:
        lookups = self.tables.lookups
        return [[x.name for x in lookups if x.table == name] for name in self.tables.spec.tables]


__getattr__ = old_names_of(__name__)
