"""Exports a model's tables: each rank writes a file, then rank 0 publishes them."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch
from torch import nn

from ...files import Folder, Location, folder_at
from ...tables.ranks import Ranks
from ...tables.table import Table
from ...tables.table_set import tables_of
from ..errors import SnapshotError
from ..manifest import DType, FileSpec, Manifest, read_history
from ..reading.version import Version
from ..storage.encoding import DTYPES, Encoding
from ..storage.extra import check_extra, write_extra
from ..storage.mirror import disk_for
from .changes import Changes
from .left_out import warn_of_tables_left_out
from .outline import check_delta, outline_of
from .publishing import Draft, Writer, drafting
from .shares import Written, write_file
from .sources import Source

T = TypeVar("T")


@torch.no_grad()
def export(
    model: nn.Module,
    folder: Location,
    *,
    dtype: DType | None = None,
    delta: bool = False,
    extra: Mapping[str, torch.Tensor] | None = None,
    keep: int = 1,
) -> int:
    """Publish the tables of every managed embedding collection in `model`, stored rows included.

    Warns of the model's other embedding tables, unless they are in `extra`. Sharded, every rank
    must call it, with a folder that they share. If it fails or is killed, the folder's last version
    stays whole. Returns the new version's number.

    Args:
        model: A managed embedding collection, or a model that holds some.
        folder: A path or an fsspec URL, created if need be. Files of other names are left alone.
        dtype: `"float32"`, `"float16"` or row-wise `"int8"`. By default `"float32"` for a base, and
            the base's for a delta.
        delta: Write only what differs from the folder's latest version.
        extra: Tensors by name, such as the dense weights, for `Snapshot.extra`. Rank 0's are
            written, in their own dtypes. A delta without `extra` keeps the last version's.
        keep: How many of the latest versions stay loadable, this one included.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"export takes a model and then a folder, not {type(model).__name__}.")
    tables = tables_of(model)
    specs, collections = outline_of(model)
    ranks = _Ranks(tables)

    def check() -> tuple[DType | None, bool, int]:
        _check_arguments(folder, dtype, keep)
        check_extra(extra)
        if ranks.rank == 0 and (extra is not None or not delta):  # a delta keeps the last extra
            warn_of_tables_left_out(model, extra or {})
        return dtype, bool(delta), keep

    if len(set(ranks.each(check))) > 1:
        raise ValueError("Every rank must pass export the same dtype, delta and keep.")
    place = folder_at(folder)
    with ExitStack() as cleanup:
        writers: list[Writer] = []  # rank 0 alone has one

        def begin() -> list[Draft]:
            if ranks.rank == 0:
                if delta:
                    read_history(place)  # so that a mistyped folder is not created
                writers.append(cleanup.enter_context(drafting(place)))
            return [writer.draft for writer in writers]

        (draft,) = ranks.each(begin)[0]
        base = draft.previous if delta else None
        stored_as = dtype or (base.dtype if base else "float32")
        if base is not None:
            check_delta(base, stored_as, specs, collections)
        outline = Manifest(draft.lineage, stored_as, specs, collections, {}, [])
        results = ranks.each(lambda: _write(place, tables, extra, outline, draft, base, ranks.rank))
        manifest = _completed(outline, draft, base is not None, results)
        ranks.each(lambda: writers[0].publish(manifest, keep) if writers else None)
    disk_for(place).tidy()
    return draft.version


def _check_arguments(folder: Location, dtype: DType | None, keep: int) -> None:
    folder_at(folder)
    if dtype is not None and dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(map(repr, DTYPES))}, not {dtype!r}.")
    if type(keep) is not int or keep < 1:
        raise ValueError(f"keep must be a number of versions, 1 or more, not {keep!r}.")


class _Result(NamedTuple):
    """What one rank has written."""

    tables: Written
    num_ids: dict[str, int]  # by table: the ids that it holds, changed or not
    extra: FileSpec | None


def _write(
    folder: Folder,
    tables: dict[str, Table],
    extra: Mapping[str, torch.Tensor] | None,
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
    extra_file = base.extra if base else None
    if extra is not None and rank == 0:
        extra_file = write_extra(disk, draft.file_name("extra"), extra, extra_file)
    return _Result(written, {name: table.num_ids for name, table in changes.items()}, extra_file)


def _completed(outline: Manifest, draft: Draft, delta: bool, results: list[_Result]) -> Manifest:
    num_ids = {name: sum(rank.num_ids.get(name, 0) for rank in results) for name in outline.tables}
    exports = draft.exports(
        delta,
        sum(rank.tables.written for rank in results),
        sum(rank.tables.removed for rank in results),
        [rank.tables.file for rank in results if rank.tables.file],
    )
    return replace(outline, num_ids=num_ids, exports=exports, extra=results[0].extra)


class _Ranks:
    """The ranks that hold the tables; one, if none is sharded."""

    def __init__(self, tables: dict[str, Table]) -> None:
        groups = {id(t.ranks.group): t.ranks for t in tables.values() if t.ranks}
        if len(groups) > 1:
            raise ValueError(
                "The collections are sharded over different process groups. Export each to a "
                "folder of its own."
            )
        self._ranks = next(iter(groups.values()), Ranks())
        self.rank = self._ranks.rank

    def each(self, step: Callable[[], T]) -> list[T]:
        """Every rank's result of `step`. If one fails, all raise, and none is left waiting."""
        if not self._ranks:
            return [step()]
        try:
            result = step()
        except Exception as error:
            self._ranks.gather((None, f"{type(error).__name__}: {error}"))
            raise
        outcomes = self._ranks.gather((result, None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                raise SnapshotError(f"The export failed on rank {rank}. {failure}")
        return [result for result, _ in outcomes]
