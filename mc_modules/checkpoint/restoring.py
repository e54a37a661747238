"""Puts a model's stores back as a checkpoint has them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..core.checkpoint import CheckpointError
from ..store.header import Header
from ..store.journal import Journal
from ..store.table_store import TableStore
from .model import Model, PlacedTable
from .saved import Saved
from .stored_rows import Base


class _Restore:
    """One rank's work on one table's store. The first rank that has rows leads the others."""

    def __init__(self, placed: PlacedTable, store: TableStore, saved: Saved) -> None:
        self._store, self._saved, self._rows = store, saved, saved.stored(placed)
        self._leads = store.share.start == 0
        self._header: Header = store.wanted() if self._rows is None else self._rows.header
        if self._header.dtype != (dtype := store.wanted().dtype):
            raise CheckpointError(
                f"Table '{store.name}': the checkpoint's stored rows are {self._header.dtype}, and "
                f"the table is {dtype}. Load it as it was saved, and then use mc_modules.resize."
            )

    def forget(self) -> None:
        self._store.raw.forget()

    def clear(self) -> None:
        if self._leads:
            self._store.raw.clear(self._header)

    def write(self) -> None:
        raw = self._store.raw
        raw.is_restorer = True
        for rows in self._saved.stored_rows(self._rows, self._store.share) if self._rows else ():
            raw.channel.write_now(raw.name, rows)
        self._journal = raw.channel.journals[raw.name] = Journal()

    def flush(self) -> None:
        self._store.channel.flush()

    def finish(self) -> None:
        if self._leads:
            self._store.raw.finish_restore(self._store.step)

    def note_base(self) -> None:
        """The next save can share the checkpoint's files, if this rank's were one part of it."""
        manifest, raw = self._saved.manifest, self._store.raw
        raw.read_header()
        for part in self._rows.parts if self._rows else ():
            if manifest is not None and part.share == self._store.share:
                seals = {file.name: manifest.files[file.name] for file in part.files}
                self._journal.base = Base(self._saved.folder, part, seals, raw.writer_token())

    def leave(self) -> None:
        self._store.raw.is_restorer = False


def _own_stores(model: Model) -> dict[TableStore, PlacedTable]:
    return {p.table.store: p for p in reversed(model.tables) if p.table.store and p.table.rows}


@contextmanager
def restoring_stores(model: Model, saved: Saved) -> Iterator[None]:
    """Replace the stores' rows, which nothing else can use until the block has loaded the maps."""
    with model.ranks.together():
        restores = [_Restore(placed, store, saved) for store, placed in _own_stores(model).items()]

    def in_turn(*stages: Callable[[_Restore], None]) -> None:
        for stage in stages:
            with model.ranks.together():
                for restore in restores:
                    stage(restore)

    try:
        in_turn(_Restore.forget, _Restore.clear, _Restore.write)
        yield
        in_turn(_Restore.flush, _Restore.finish, _Restore.note_base)
    finally:
        for restore in restores:
            restore.leave()


@contextmanager
def comparing_stores(model: Model, saved: Saved) -> Iterator[None]:
    """For a stock folder, which has no stored rows: warn of stores that are ahead or behind."""
    stores = _own_stores(model)
    with model.ranks.together():
        for store, placed in stores.items():
            store.channel.drain()
            store.compare_with(saved.step(placed))
    yield
    with model.ranks.together():
        for store in stores:
            store.flush()
