"""Modules that answer as a trained collection did. They and `frozen` alone need TorchRec."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import nn
from torchrec.modules.embedding_configs import (
    BaseEmbeddingConfig,
    EmbeddingBagConfig,
    EmbeddingConfig,
    PoolingType,
)
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from ..batch.features import Batch, Outline, sum_bags
from ..batch.outputs import assemble, keyed, sequences
from ..batch.select import select
from ..core.guards import is_exporting
from ..inference.collections import (
    Output,
    ReadOnlyBags,
    ReadOnlyCollection,
    ReadOnlySequences,
    ReadOnlyTables,
)
from ..legacy.names import old_names_of
from .following import SnapshotBase, misfit_of
from .frozen import FrozenTables, copy_table
from .manifest import CollectionSpec, Manifest, SnapshotError, own_name
from .version import Version

# Of each of a module's tables: its width, features and pooling, and whether it is managed.
_Forms = list[tuple[int, list[str], str, bool]]


def module_of(snapshot: SnapshotBase, table: str | None, frozen: bool) -> nn.Module:
    """See `Snapshot.module`."""
    version = snapshot.served()
    manifest = version.manifest
    if table is None and len(manifest.collections) > 1:
        raise ValueError(
            f"The snapshot has several collections, {[c.tables for c in manifest.collections]}. "
            "Pass the name of any table of the one that you want."
        )
    if table is not None:
        version.table(table)
    spec = next(c for c in manifest.collections if table is None or table in c.tables)
    mapped = _MappedTables(snapshot, version, spec, _forms_in(manifest, spec))
    kind = ServedEmbeddingBagCollection if spec.pooled else ServedEmbeddingCollection
    return kind(mapped.frozen() if frozen else mapped).eval()


def _forms_in(manifest: Manifest, spec: CollectionSpec) -> _Forms:
    tables = map(manifest.tables.__getitem__, spec.tables)
    return [(table.dim, table.features, table.pooling, table.managed) for table in tables]


def _misfit(spec: CollectionSpec, forms: _Forms, manifest: Manifest) -> str | None:
    """A version may have more tables and features, which the module does not read."""
    weighted = {name: own.is_weighted for own in manifest.collections for name in own.tables}
    for name, (dim, features, pooling, managed) in zip(spec.tables, forms, strict=True):
        if misfit := misfit_of(name, dim, managed, manifest):
            return misfit
        table = manifest.tables[name]
        if (table.pooling, weighted[name]) != (pooling, spec.is_weighted):
            return f"table '{name}' is pooled in another way"
        if lost := [feature for feature in features if feature not in table.features]:
            return f"table '{name}' lacks the features {lost}"
    return None


def _config(
    name: str, rows: int, dim: int, features: list[str], pooling: str
) -> BaseEmbeddingConfig:
    if pooling == "none":
        return EmbeddingConfig(rows, dim, name, feature_names=list(features))
    kind = PoolingType[pooling.upper()]
    return EmbeddingBagConfig(rows, dim, name, feature_names=list(features), pooling=kind)


class _MappedTables(ReadOnlyTables):
    """Reads the files of the latest version of its snapshot that fits it."""

    def __init__(
        self, snapshot: SnapshotBase, version: Version, spec: CollectionSpec, forms: _Forms
    ) -> None:
        if misfit := _misfit(spec, forms, manifest := version.manifest):
            raise _replaced(snapshot, f"in the latest {misfit}")
        configs = [
            _config(own_name(name), manifest.tables[name].num_rows, *form[:3])
            for name, form in zip(spec.tables, forms, strict=True)
        ]
        outline = Outline.of(configs, spec.pooled, spec.is_weighted, spec.need_indices)
        super().__init__(configs, outline, spec.returns_pair)
        self.snapshot, self.spec, self.forms = snapshot, spec, forms
        self._follower = snapshot.follower(version, partial(_misfit, spec, forms))
        published = dict(zip([own.name for own in configs], spec.tables, strict=True))
        self._read = tuple(published[lookup.table] for lookup in outline.lookups)
        self._of_sums = outline._replace(means=())

    def forward(self, features: KeyedJaggedTensor) -> Output:
        return _serve(self, features)

    def scriptable(self) -> ReadOnlyTables:
        raise RuntimeError(
            "TorchScript cannot hold a module that reads a snapshot's files. Build the model on "
            "snapshot.module(frozen=True)."
        )

    def frozen(self) -> FrozenTables:
        tables = self._follower.version.tables
        return FrozenTables(self, [copy_table(tables[name]) for name in self.spec.tables])

    @torch.compiler.disable
    def answer(self, features: KeyedJaggedTensor) -> Output:
        version, outline = self._follower.version, self.outline
        batch = select(features, outline, wait=True)
        if batch.scales is not None and batch.scales.requires_grad and torch.is_grad_enabled():
            return assemble(outline, batch, self._sums(version, batch))
        lookup = version.batched(self._read)
        vectors = lookup.read(batch, outline.pooled)
        if outline.pooled:
            return keyed(self._of_sums, batch, list(lookup.dims), vectors)
        return sequences(outline, batch, vectors)

    def _sums(self, version: Version, batch: Batch) -> list[torch.Tensor]:
        """In PyTorch's ops, through which the ids' weights get their gradient."""
        sums = []
        for name, ids, offsets, scales in zip(self._read, *batch.by_lookup(True), strict=True):
            assert offsets is not None
            vectors = version.tables[name].lookup(ids)[0]
            places = torch.arange(len(ids), device=ids.device)
            sums.append(sum_bags(vectors, places, offsets, scales))
        return sums

    def is_as_new(self) -> bool:
        """Whether `Snapshot.module` would build it now."""
        manifest = self.snapshot.served().manifest
        return self.spec in manifest.collections and _forms_in(manifest, self.spec) == self.forms

    def dense_checksum(self) -> str | None:
        file = self._follower.version.manifest.extra
        return file.checksum if file else None

    def __getstate__(self) -> dict[str, object]:
        own = self.snapshot.at(self._follower.version)
        return {"snapshot": own, "spec": self.spec, "_outline": self.forms}

    def __setstate__(self, state: dict[str, Any]) -> None:
        snapshot = state["snapshot"]
        _MappedTables.__init__(self, snapshot, snapshot.served(), state["spec"], state["_outline"])


@torch.fx.wrap
def _serve(tables: ReadOnlyTables, features: KeyedJaggedTensor) -> Output:
    """An fx leaf, so that a traced module still follows `refresh`."""
    if not isinstance(tables, _MappedTables):  # a frozen one's graph, in a pickle of version 2
        return tables(features)
    if not is_exporting():
        return tables.answer(features)
    if torch.compiler.is_dynamo_compiling():
        raise RuntimeError("torch.export with strict=True needs snapshot.module(frozen=True).")
    # Tracing is local to a thread, so another makes real tensors, which become constants.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(tables.frozen).result().forward(features)


def _replaced(snapshot: SnapshotBase, how: str) -> SnapshotError:
    return SnapshotError(
        f"{snapshot!r} no longer has the version that this module was pickled at, and {how}. Pass "
        "the snapshot instead, and build the model from its module() and its extra."
    )


class _ServedCollection(ReadOnlyCollection):
    def __reduce__(self) -> str | tuple[object, ...]:
        """Where it can be, its pickle is just a call of `Snapshot.module`."""
        tables = self.tables
        if not isinstance(tables, _MappedTables) or not tables.is_as_new():
            return super().__reduce__()
        state = {name: value for name, value in self.__getstate__().items() if name != "_modules"}
        return type(tables.snapshot).module, (tables.snapshot, tables.spec.tables[0]), state

    def __getstate__(self) -> dict[str, object]:
        tables = self.tables
        dense = tables.dense_checksum() if isinstance(tables, _MappedTables) else None
        return super().__getstate__() | {"_dense": dense}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A snapshot whose files are gone opens the latest version, unlike the layers around it."""
        dense = state.pop("_dense", None)
        super().__setstate__(state)
        tables = self.tables
        if isinstance(tables, _MappedTables) and dense not in (None, tables.dense_checksum()):
            raise _replaced(tables.snapshot, "has other dense weights")


class ServedEmbeddingBagCollection(_ServedCollection, ReadOnlyBags):
    """A snapshot's pooled tables."""


class ServedEmbeddingCollection(_ServedCollection, ReadOnlySequences):
    """A snapshot's sequence tables."""


__getattr__ = old_names_of(__name__)
