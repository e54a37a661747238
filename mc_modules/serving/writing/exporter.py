"""Exports a model: each rank writes a file, then rank 0 publishes them."""

from collections import Counter, deque
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from ...core.shards import is_sharded
from ...files import Folder, Location, folder_at
from ...tables.ownership import reading_whole
from ...tables.ranks import Ranks
from ...tables.table import Table
from ...tables.table_set import ranks_of, tables_of
from ..errors import SnapshotError
from ..manifest import DType, Manifest, own_name
from ..reading.version import Version
from ..storage.encoding import DTYPES, Encoding
from ..storage.extra import check_extra, write_extra
from ..storage.mirror import disk_for
from .changes import Changes
from .dense import check_dense, check_nothing_dropped, dense_state, with_extra
from .gathering import gathered
from .outline import check_delta, outline_of
from .publishing import Draft, Writer
from .shares import Written, write_file
from .sources import Source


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
    dense = dense_state(model)
    with ranks_of(model).call("export", f"dtype={dtype}", f"delta={bool(delta)}", f"keep={keep}"):
        tables = tables_of(model)
        specs, collections = outline_of(model)
        ranks = _ranks_of(tables)
        _check_arguments(folder, dtype, keep)
        check_extra(extra)
        check_dense(dense)
        named = with_extra(dense, extra or {}) if ranks.rank == 0 else {}  # the version's extra
    streams = {name: gathered(name, v, ranks) for name, v in dense.items() if is_sharded(v)}
    writer = Writer(place := folder_at(folder))
    with ranks.leading(writer):
        with ranks.together():
            if ranks.rank == 0 and (served := writer.draft.previous):
                check_nothing_dropped(served, dense, extra, delta)
        draft = ranks.gather(None if ranks.rank else writer.draft)[0]
        base = draft.previous if delta else None
        stored_as = dtype or (draft.previous.dtype if draft.previous else "float32")
        if base is not None:
            check_delta(base, stored_as, specs, collections)
        outline = Manifest(draft.lineage, stored_as, specs, collections, {}, [])
        with reading_whole(tables.values(), ranks), ranks.together(slow=True):
            result = _write(place, tables, outline, draft, base, ranks.rank)
        manifest = _completed(outline, draft, base is not None, results := ranks.gather(result))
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
                    writer.publish(replace(manifest, extra=file), keep)
    with ranks.together(slow=True):
        disk_for(place).tidy()
    return draft.version


def _check_arguments(folder: Location, dtype: DType | None, keep: int | None) -> None:
    folder_at(folder)
    if dtype is not None and dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(map(repr, DTYPES))}, not {dtype!r}.")
    if keep is not None and (type(keep) is not int or keep < 1):
        raise ValueError(f"keep must be a number of versions, 1 or more, not {keep!r}.")


class _Result(NamedTuple):
    """What one rank has written."""

    tables: Written
    num_ids: dict[str, int]  # by table: the ids that it holds, changed or not
    used: set[str]  # the tables that have been trained, loaded or written


def _write(
    folder: Folder,
    tables: dict[str, Table],
    outline: Manifest,
    draft: Draft,
    base: Manifest | None,
    rank: int,
) -> _Result:
    published, disk = Version(folder, base).tables if base else {}, disk_for(folder)
    changes = {}
    for name, spec in outline.tables.items():
        table, encoding = tables[name], Encoding(outline.dtype, spec.dim)
        if table.rows and (table.ranks or rank == 0):  # unsharded, each has a replica
            source = Source(table, encoding, disk.path)
            changes[name] = Changes(name, spec, encoding, source, published.get(name))
    written = write_file(disk, draft.file_name(rank), [table.share() for table in changes.values()])
    used = {name for name, own in tables.items() if own.id_map is None or not own.is_untrained}
    return _Result(written, {name: table.num_ids for name, table in changes.items()}, used)


def _completed(outline: Manifest, draft: Draft, delta: bool, results: list[_Result]) -> Manifest:
    num_ids = {name: sum(rank.num_ids.get(name, 0) for rank in results) for name in outline.tables}
    exports = draft.exports(
        delta,
        sum(rank.tables.written for rank in results),
        sum(rank.tables.removed for rank in results),
        [rank.tables.file for rank in results if rank.tables.file],
    )
    return replace(outline, num_ids=num_ids, exports=exports)


def _check_trained(served: Manifest, new: Manifest, results: list[_Result]) -> None:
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


def _ranks_of(tables: dict[str, Table]) -> Ranks:
    """The ranks that hold the tables; one, if none is sharded."""
    groups = {id(t.ranks.group): t.ranks for t in tables.values() if t.ranks}
    if len(groups) > 1:
        raise ValueError(
            "The collections are sharded over different process groups. Export each to a "
            "folder of its own."
        )
    return next(iter(groups.values()), Ranks())
