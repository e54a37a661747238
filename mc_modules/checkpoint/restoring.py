"""Puts a model's stores back as a checkpoint has them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from ..core.checkpoint import CheckpointError
from ..store import worker
from ..store.header import Header
from ..store.journal import Journal
from ..store.table_store import TableStore
from ..tables.ownership import Moments, refilling
from .model import Model, PlacedTable
from .saved import Saved
from .stored_rows import Base, SavedRows


@contextmanager
def restoring_stores(model: Model, saved: Saved, resized: Sequence[PlacedTable]) -> Iterator[None]:
    """Replace the stores' rows, which nothing else can use until the block has loaded the maps.

    A stock folder has none, so its stores keep theirs, and only those of `resized` tables change.
    """
    if saved.manifest is None:
        kept: dict[TableStore, Moments] = {
            own.table.store: partial(saved.moment, own) for own in resized if own.table.store
        }
        with refilling([own.table for own in resized], model.ranks, kept=kept):
            yield
        return
    rows: dict[TableStore, SavedRows | None] = {}
    with model.ranks.together():
        for placed in model.tables:
            if (store := placed.table.store) is not None:
                rows[store] = rows.get(store) or saved.stored(placed)
        headers = {store: _header(store, own) for store, own in rows.items()}
    with refilling([placed.table for placed in model.tables], model.ranks, headers=headers):
        with model.ranks.together():
            for store, own in rows.items():
                if own is not None and store.id_map.partitions:
                    _restore(store, own, saved)
        yield


def _header(store: TableStore, rows: SavedRows | None) -> Header:
    if rows is not None and rows.header.dtype != (dtype := store.wanted().dtype):
        raise CheckpointError(
            f"Table '{store.name}': the checkpoint's stored rows are {rows.header.dtype}, and the "
            f"table is {dtype}. Load it as it was saved, and then use mc_modules.resize."
        )
    return store.wanted() if rows is None else rows.header


def _restore(store: TableStore, rows: SavedRows, saved: Saved) -> None:
    """The next save can share the checkpoint's files, if this rank's were one part of it."""
    for ids, values in saved.stored_rows(rows, store.share):
        worker.call(store.table.restore, ids, values)
    for part in rows.parts:
        if saved.manifest is not None and part.share == store.share:
            seals = {file.name: saved.manifest.files[file.name] for file in part.files}
            store.journal = Journal(Base(saved.folder, part.files, seals))
