"""Exports a model: each rank writes a file, then rank 0 publishes them."""

from collections import Counter, deque
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import fields, replace
from typing import NamedTuple

import torch
from torch import nn

from ...core.shards import is_sharded
from ...files import Folder, Location, folder_at
from ...tables.ownership import reading_whole
from ...tables.table import Table
from ...tables.table_set import named_tables, ranks_of, tables_of
from ..encoding import DTYPES, Encoding
from ..extra import check_extra, write_extra
from ..manifest import (
    MAX_UNMANAGED_ROWS,
    CollectionSpec,
    DType,
    InputHash,
    Manifest,
    SnapshotError,
    TableSpec,
    own_name,
    sample_ids,
)
from ..mirror import disk_for
from ..version import Version
from .dense import check_dense, check_nothing_dropped, dense_state, gathered, with_extra
from .publishing import Draft, Publisher
from .sources import LiveTable
from .table_files import FileSummary, write_tables


@torch.no_grad()
def export(
    model: nn.Module,
    folder: Location,
    *,
    dtype: DType | None = None,
    delta: bool = False,
    extra: Mapping[str, torch.Tensor] | None = None,
    keep: int | None = None,
) -> int:
    """Publish `model`: its managed collections, stored rows included, and its dense weights.

    It refuses values that are not finite, and an untrained table in place of a served one. Sharded,
    every rank must call it, with a folder that they share. If it is refused, fails or is killed,
    the folder's last version stays whole. Returns the new version's number.

    Only masks and bounds that are not trained may be infinite: tensors of only 0 and -inf, and
    those whose name has the word mask, min, max, bound or boundaries.

    Args:
        model: A managed embedding collection, or a model that holds some. The rest of its state
            dict goes to `Snapshot.extra`, under the names that it has without wrappers.
        folder: A path or an fsspec URL, created if need be. Files of other names are left alone.
        dtype: The tables': `"float32"`, `"float16"` or row-wise `"int8"`. By default that of the
            folder's latest version, or `"float32"` in a new folder.
        delta: Write only what differs from the folder's latest version. In a folder that has
            none, it writes a base.
        extra: More tensors for `Snapshot.extra`, by name. Rank 0's are written. Once given, it must
            be given to every export, until `{}` ends that. If it has the state dict of one of the
            model's modules, that module is published under these names alone.
        keep: How many of the latest versions stay loadable, this one included. By default the
            number that the folder was last given, or 1.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"export takes a model and then a folder, not {type(model).__name__}.")
    dense, ranks = dense_state(model), ranks_of(model)
    with ranks.call("export", f"dtype={dtype}", f"delta={bool(delta)}", f"keep={keep}"):
        tables = tables_of(model)
        specs, collections = _specs_of(model)
        _check_arguments(tables, folder, dtype, keep)
        check_extra(extra)
        check_dense(dense)
        named = with_extra(dense, extra or {}) if ranks.rank == 0 else {}  # the version's extra
    streams = {name: gathered(name, v, ranks) for name, v in dense.items() if is_sharded(v)}
    publisher = Publisher(place := folder_at(folder))
    with ranks.leading(publisher):
        with ranks.together():
            if ranks.rank == 0 and (served := publisher.draft.previous):
                check_nothing_dropped(served, dense, extra, delta)
        draft = ranks.broadcast(lambda: publisher.draft)
        base = draft.previous if delta else None
        stored_as = dtype or (draft.previous.dtype if draft.previous else "float32")
        if base is not None:
            _check_delta(base, stored_as, specs, collections)
        with reading_whole(tables.values(), ranks), ranks.together(slow=True):
            result = _write(place, tables, specs, stored_as, draft, base, ranks.rank)
        results = ranks.gather(result)
        num_ids = {name: sum(rank.num_ids.get(name, 0) for rank in results) for name in specs}
        exports = draft.exports(delta, [rank.summary for rank in results])
        manifest = Manifest(draft.lineage, stored_as, specs, collections, num_ids, exports)
        if draft.previous is not None:
            _check_trained(draft.previous, manifest, results)
        with ExitStack() as upload:
            with ranks.together():  # not slow, since the streams make collectives
                try:
                    if ranks.rank == 0:
                        name, earlier = draft.file_name("extra"), base.extra if base else None
                        writing = write_extra(disk_for(place), name, named | streams, earlier)
                        file = upload.enter_context(writing)
                finally:  # the other ranks send their rows here, also if rank 0 cannot write them
                    for stream in streams.values():
                        deque(stream.chunks, maxlen=0)
            with ranks.together(slow=True):
                upload.close()
                if ranks.rank == 0:
                    manifest = replace(manifest, from_model=[*dense], from_caller=[*(extra or ())])
                    publisher.publish(replace(manifest, extra=file), keep)
    with ranks.together(slow=True):
        disk_for(place).tidy()
    return draft.version


def _check_arguments(
    tables: dict[str, Table], folder: Location, dtype: DType | None, keep: int | None
) -> None:
    if len({table.ranks.group for table in tables.values() if table.ranks}) > 1:
        raise ValueError(
            "The collections are sharded over different process groups. Export each to a "
            "folder of its own."
        )
    folder_at(folder)
    if dtype is not None and dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(map(repr, DTYPES))}, not {dtype!r}.")
    if keep is not None and (type(keep) is not int or keep < 1):
        raise ValueError(f"keep must be a number of versions, 1 or more, not {keep!r}.")


def _specs_of(model: nn.Module) -> tuple[dict[str, TableSpec], list[CollectionSpec]]:
    """The specs of a model's tables and collections, which do not depend on its sharding."""
    from ...interface import ManagedEmbeddings  # imports TorchRec, which a model has loaded

    tables, collections, named = dict[str, TableSpec](), [], named_tables(model)
    for module in model.modules():
        if isinstance(module, ManagedEmbeddings):
            own, outline = named[module.table_set], module.table_set.outline
            kind = outline.pooled, bool(outline.is_weighted), bool(outline.need_indices)
            collections.append(CollectionSpec(list(own), *kind, module.returns_pair))
            tables |= {name: _table_spec(table, outline.pooled) for name, table in own.items()}
    if not tables:
        raise ValueError(f"{type(model).__name__} has been traced. Export the model itself.")
    return tables, collections


def _table_spec(table: Table, pooled: bool) -> TableSpec:
    name, config, id_map, input_hash = table.name, table.config, table.id_map, None
    if table.is_meta:
        raise ValueError(
            f"Table '{name}' is on the meta device. Shard it or call to_empty() first."
        )
    if id_map is None and config.num_embeddings > MAX_UNMANAGED_ROWS:
        raise ValueError(f"Table '{name}' is not managed and has over 2^32 rows. Manage it.")
    if table.mapping is not None and table.mapping.input_hash is not None:
        size = int(table.mapping.input_size)
        samples = table.hashed(sample_ids(size).to(table.weight.device))
        input_hash = InputHash(size, samples.tolist())
    return TableSpec(
        int(config.embedding_dim),
        int(config.num_embeddings),
        0 if id_map is None else id_map.num_partitions,
        list(config.feature_names or [name]),
        "none" if not pooled else "mean" if config.pooling.name == "MEAN" else "sum",
        input_hash,
    )


def _check_delta(
    base: Manifest, dtype: str, tables: dict[str, TableSpec], collections: list[CollectionSpec]
) -> None:
    """Refuse a model that differs from the folder's in more than its managed tables' sizes."""
    fix = "Export a new base, with delta=False."
    if dtype != base.dtype:
        raise SnapshotError(f"The folder holds {base.dtype}, so a delta cannot be {dtype}. {fix}")
    if tables.keys() != base.tables.keys():
        raise SnapshotError(
            f"The folder has the tables {list(base.tables)}, the model {list(tables)}. {fix}"
        )
    for name, table in tables.items():
        old = base.tables[name]
        if table.managed and old.managed:
            old = replace(old, num_rows=table.num_rows, num_partitions=table.num_partitions)
        for field in fields(table):
            was, now = getattr(old, field.name), getattr(table, field.name)
            if was != now:
                raise SnapshotError(
                    f"Table '{name}': {field.name} is {was} in the folder, and {now} in the model. "
                    + fix
                )
    if any(collection not in base.collections for collection in collections):
        raise SnapshotError(f"The folder has {base.collections}, the model {collections}. {fix}")


class _RankResult(NamedTuple):
    """What one rank has written."""

    summary: FileSummary
    num_ids: dict[str, int]  # by table: the ids that it holds, changed or not
    used: set[str]  # the tables that have been trained, loaded or written


def _write(
    folder: Folder,
    tables: dict[str, Table],
    specs: dict[str, TableSpec],
    dtype: DType,
    draft: Draft,
    base: Manifest | None,
    rank: int,
) -> _RankResult:
    published, disk = Version(folder, base).tables if base else {}, disk_for(folder)
    live = {
        name: LiveTable(table, specs[name], Encoding(dtype, specs[name].dim), disk.path)
        for name, table in tables.items()
        if table.rows and (table.ranks or rank == 0)  # unsharded, each has a replica
    }
    sections = [table.section(name, published.get(name)) for name, table in live.items()]
    summary = write_tables(disk, draft.file_name(rank), sections)
    used = {name for name, own in tables.items() if own.id_map is None or not own.is_untrained}
    return _RankResult(summary, {name: table.num_ids for name, table in live.items()}, used)


def _check_trained(served: Manifest, new: Manifest, results: list[_RankResult]) -> None:
    """Refuse a table that was never trained or loaded, if it would take ids from the servers."""
    used = set().union(*(rank.used for rank in results))
    # A new table can begin empty beside trained ones, unless it replaces one of another name.
    lost = [name for name in served.num_ids if name not in new.tables]
    # A trained table that is new by name stands for one that has only changed its path.
    unclaimed = Counter(map(own_name, lost)) - Counter(map(own_name, used - served.num_ids.keys()))
    gone = max((served.num_ids[name] for name in lost if own_name(name) in unclaimed), default=0)
    if names := [
        name
        for name, count in new.num_ids.items()  # a dry run has given it a few
        if name not in used and 2 * count < served.num_ids.get(name, gone)
    ]:
        raise SnapshotError(
            f"The tables {names} have not been trained or loaded, and would replace the ids of "
            f"version {served.version}. Load a checkpoint first, or export to another folder."
        )
