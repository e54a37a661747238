"""Exports a model's tables: each rank writes a file, then rank 0 publishes them."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from ..tables.ranks import Ranks
from ..tables.table import Table
from ..tables.table_set import tables_of
from .changes import Changes
from .encoding import DTYPES, Encoding
from .errors import SnapshotError
from .manifest import DType, Manifest, data_file_name, read_manifest
from .outline import check_delta, outline_of
from .publishing import Draft, drafting, publish
from .sources import Source
from .version import Version
from .writing import Written, write_file

T = TypeVar("T")


@torch.no_grad()
def export(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    dtype: DType | None = None,
    delta: bool = False,
) -> int:
    """Publish the tables of every managed embedding collection in `model`, stored rows included.

    Sharded, every rank must call it, with a folder that they share. If it fails or is killed, the
    folder's last version stays whole. Returns the new version's number.

    Args:
        model: A managed embedding collection, or a model that holds some.
        folder: Created if need be. A base replaces the snapshot in it; other files are left alone.
        dtype: `"float32"`, `"float16"` or row-wise `"int8"`. By default `"float32"` for a base, and
            the base's for a delta.
        delta: Write only what differs from the folder's latest version.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"export takes a model and then a folder, not {type(model).__name__}.")
    if dtype is not None and dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(map(repr, DTYPES))}, not {dtype!r}.")
    path, tables = Path(folder).expanduser(), tables_of(model)
    specs, collections = outline_of(model)
    ranks = _Ranks(tables)
    with ExitStack() as cleanup:

        def begin() -> tuple[Draft | None, Any]:
            if delta and ranks.rank == 0:
                read_manifest(path)  # so that a mistyped folder is not created
            draft = cleanup.enter_context(drafting(path)) if ranks.rank == 0 else None
            return draft, (dtype, bool(delta))

        begun = ranks.each(begin)
        draft = begun[0][0]
        if draft is None or any(options != begun[0][1] for _, options in begun):
            raise ValueError("Every rank must pass export the same dtype and delta.")
        base = draft.previous if delta else None
        stored_as = dtype or (base.dtype if base else "float32")
        if base is not None:
            check_delta(base, stored_as, specs, collections)
        outline = Manifest(draft.lineage, stored_as, specs, collections, {}, [])
        results = ranks.each(lambda: _write(path, tables, outline, draft, base, ranks.rank))
        manifest = _completed(outline, draft, base is not None, results)
        ranks.each(lambda: publish(path, manifest) if ranks.rank == 0 else None)
    return draft.version


def _write(
    folder: Path,
    tables: dict[str, Table],
    outline: Manifest,
    draft: Draft,
    base: Manifest | None,
    rank: int,
) -> tuple[Written, dict[str, int]]:
    """This rank's file, and how many ids it holds of each table."""
    published = Version(folder, base).tables if base else {}
    changes = {}
    for name, spec in outline.tables.items():
        table, encoding = tables[name], Encoding(outline.dtype, spec.dim)
        if table.rows and (table.ranks or rank == 0):  # unsharded, each has a replica
            source = Source(table, encoding, folder)
            changes[name] = Changes(name, spec, encoding, source, published.get(name))
    folder.mkdir(parents=True, exist_ok=True)  # if it is not rank 0's, publishing says so
    path = folder / data_file_name(draft.version, draft.token, rank)
    written = write_file(path, [table.share() for table in changes.values()])
    return written, {name: table.num_ids for name, table in changes.items()}


def _completed(
    outline: Manifest, draft: Draft, delta: bool, results: list[tuple[Written, dict[str, int]]]
) -> Manifest:
    num_ids = {name: sum(counts.get(name, 0) for _, counts in results) for name in outline.tables}
    exports = draft.exports(
        delta,
        sum(result.written for result, _ in results),
        sum(result.removed for result, _ in results),
        [result.file for result, _ in results if result.file],
    )
    return replace(outline, num_ids=num_ids, exports=exports)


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
