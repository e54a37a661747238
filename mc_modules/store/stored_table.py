"""One table of a store as this process has it open. Only the worker calls any of it.

Changes wait in a queue, where reads see them, and are written in batches between other jobs.
"""

import logging
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ..legacy.old_stores import is_of_version_1, upgraded
from . import worker
from .base import RESTORE, Store, StoreError, reporting
from .claim import Claim
from .drivers import CHUNK_ROWS, Driver, driver_of
from .header import HEADER_KEYS, Header, parse_header
from .keys import Items, Share, keys_of, pieces
from .ledger import OWNER_KEY, Ledger, Moment, Part, lost_rows, read_ledger
from .memory_store import Contents
from .records import Records, RowSet, decode, decode_sound
from .values import blocks_of, items_of
from .write_queue import WriteQueue

_BACKGROUND_ROWS, _FLUSHED_ROWS = 1 << 13, 1 << 15  # a read may wait for one batch of the first
NO_IDS = np.empty(0, np.int64)
log = logging.getLogger("mc_modules.store")


class Answer(NamedTuple):
    """What a store has of some ids."""

    header: Header | None
    parts: list[Records]
    damaged: np.ndarray  # the ids whose values are no records

    def ids(self) -> np.ndarray:
        return np.concatenate([self.damaged, *(own.ids.numpy() for own in self.parts)])


class StoredTable:
    """All modules of a process that name one table of one store share it. One is its owner.

    Where a method asks whether its caller `is_owner`, the store's notes are then checked too.
    """

    def __init__(self, driver: Driver, name: str) -> None:
        self.driver, self.name, self._label = driver, name, driver.label(name)
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        self.owner: Callable[[], object] = lambda: None
        self._claim: Claim | None = None
        self._header: Header | None = None  # as the owner last saw it
        self._arriving: deque[Records] = deque()
        self._queue, self._read_ahead, self._changes = WriteQueue(), RowSet(), 0

    @property
    def claim(self) -> Claim:
        assert self._claim is not None
        return self._claim

    def read(self, ids: np.ndarray, is_owner: bool) -> Answer:
        """The records of distinct `ids`, with every change that was queued before."""
        self._take_arrivals()
        parts, ids = self._queue.rows.get(ids)
        early, ids = self._read_ahead.get(ids)
        self._read_ahead.clear()
        answer = Answer(self._header, [], NO_IDS)
        if len(ids) or not is_owner:
            answer = self._fetch(ids, is_owner)
        return answer._replace(parts=[p for p in (*parts, *early, *answer.parts) if not p.are_gone])

    def read_ahead(self, ids: np.ndarray, is_owner: bool) -> None:
        """Fetch `ids` for the next read. A change outranks them, and its write drops them."""
        self._read_ahead.clear()
        answer = self._fetch(ids := self._queue.rows.get(ids)[1], is_owner)
        if not len(answer.damaged):
            for records in answer.parts:
                self._read_ahead.put(records)
            self._read_ahead.put(Records.gone(self._read_ahead.get(ids)[1]))

    def scan(self, share: Share, chunk_rows: int, is_owner: bool) -> Iterator[Answer]:
        """Each record of `share` once, as it is when its turn comes. The owner counts them."""
        self.write_out()
        changes, found = self._changes, 0
        for answer in self._chunks(share, chunk_rows, is_owner):
            found += len(ids := answer.ids())
            yield answer if changes == self._changes else self.read(ids, is_owner)
        yield self._fetch(NO_IDS, is_owner)
        if is_owner and changes == self._changes:
            if found < self.claim.part.rows:
                raise lost_rows(self._label, found, self.claim.part.rows)
            self.claim.count(found)

    def ledger(self) -> tuple[Header | None, Ledger]:
        """The notes, once all changes are written."""
        self.write_out()
        self._read_ahead.clear()
        return self.driver.ask("read from", read_ledger, self.driver, self.name)

    def put(self, records: Records) -> None:
        """Take a change. If memory runs out for it, it is kept, and the next call raises."""
        self._arriving.append(records)
        self._changes += 1
        self._take_arrivals()

    def restore(self, ids: np.ndarray, values: np.ndarray) -> None:
        """Write rows of a checkpoint, which has them as uint8 `values`, past the empty queue."""
        self.claim.write_items(items_of(ids, values))

    def make_room(self) -> None:
        """Write while too much waits, or if a write has failed. The owner calls it before `put`."""
        while self._queue.has_failed or self._queue.is_full():
            self._write_batch(_BACKGROUND_ROWS)

    def write_out(self) -> None:
        """Return once the store has acknowledged every change."""
        self._take_arrivals()
        while self._queue:
            self._write_batch(_FLUSHED_ROWS)

    def flush(self, moment: Moment | None) -> Header | None:
        """Make all changes durable in a store that has lost no row. The owner gives its `moment`.

        If another rank writes during the count, it is the one to find a loss, at its own flush.
        """
        self.write_out()
        if moment is not None:
            self.claim.stamp(moment)
        header, ledger = self.ledger()
        found = self.driver.ask("read from", self.driver.count, self.name) if ledger.rows else None
        is_short = found is not None and found < ledger.rows
        if is_short and not self.ledger()[1].has_changed_since(ledger):
            raise lost_rows(self._label, found or 0, ledger.rows)
        if self._claim is not None:
            self._claim.make_durable()
        return header

    def can_count(self) -> bool:
        return self.driver.ask("read from", self.driver.count, self.name) is not None

    def reserve(self, user: object) -> bool:
        """Make `user` the owner within this process, unless another is."""
        if self.owner() is None:
            self._abandon()
            self.owner = weakref.ref(user)
            worker.chores.append(self)
        return self.owner() is user

    def owner_note(self) -> bytes | None:
        return self.driver.ask("read from", self.driver.read, self.name, [OWNER_KEY]).get(OWNER_KEY)

    def holders(self, share: Share) -> tuple[bytes | None, list[Part], bool]:
        """The owner's note, who may hold some of `share`, and whether a lock says so.

        In a store that has locks, the first rank answers for all, and keeps the lock if it can.
        """
        driver, owner, parts = self.driver, self.owner_note(), []
        with suppress(StoreError):  # a load replaces damaged notes, and anything else refuses them
            parts = driver.ask("read from", read_ledger, driver, self.name)[1].parts
        parts = [part for part in parts if part.process and part.share.overlaps(share)]
        if driver.has_locks:
            is_held = not share.start and not driver.ask("lock", driver.lock, self.name, True)
            return owner, parts if is_held else [], is_held
        if self._claim is not None and self._claim.owner == owner:
            return owner, [], False
        return owner, [p for p in parts if p.process and p.process.is_alive() is not False], False

    def take(self, header: Header, owner: bytes, parts: Sequence[Part], index: int) -> None:
        """Write a `Claim`. Changes that are still unwritten are dropped."""
        self._claim = Claim(self.driver, self.name, header, owner, parts, index)
        self._header = header
        self._drop_changes()

    def set_states(self, states: Mapping[str, int]) -> Header | None:
        """Name the rows' optimizer state, unless another rank has. Returns the header."""
        if (header := self._fetch(NO_IDS, True).header) is not None and header.states is None:
            self.claim.set_states(states)
        return self._fetch(NO_IDS, is_owner=True).header

    def clear(self) -> None:
        self.claim.clear()

    def migrate(self) -> None:
        """Give the rows of version 1 their checksums."""
        log.warning("%s has rows in format version 1. Migrating them.", self._label)
        # The ids come first, since a user's scan need not survive a write.
        chunks = self._chunks(self.claim.part.share, CHUNK_ROWS, is_owner=True)
        for ids in [answer.ids() for answer in chunks]:
            for records in self._fetch(ids, is_owner=True).parts:
                self.claim.rewrite(records)
        self.claim.make_durable()

    def unsettle(self) -> None:
        """After `write_out`: no earlier moment of the table fits the store any longer."""
        self.claim.is_changing = True
        self.claim.stamp(None)
        self.claim.make_durable()

    def finish_header(self) -> Header | None:
        """Say that no row is in transit any longer."""
        assert self._header is not None
        self.claim.set_format(self._header._replace(has_version_1=False, is_restoring=False))
        return self._fetch(NO_IDS, is_owner=True).header

    def release(self) -> None:
        """Let go of the store, after a flush."""
        if self._claim is not None:
            self._claim.end()
        self._drop_changes()
        self._let_go()

    def tend(self) -> bool:
        if self.owner() is None:
            self._abandon()
        elif self._queue.is_due():
            self._write_batch(_BACKGROUND_ROWS)  # if it fails, the next step tries again and raises
            return True
        elif self._claim is not None:
            self._claim.beat()
        return False

    def before_fork(self) -> None:
        """The child reads from the store alone, so the store needs every row."""
        if not self._queue.has_failed:
            self.write_out()

    def after_fork_in_child(self) -> None:
        self._let_go()

    def at_exit(self) -> None:
        self._write_last("The process is exiting")
        if self._claim is not None:
            self._claim.end()

    def _abandon(self) -> None:
        if self in worker.chores:
            self._write_last("A collection was deleted")
            self.release()

    def _write_last(self, cause: str) -> None:
        try:
            self.write_out()
            if self._claim is not None:
                self._claim.make_durable()
        except Exception as error:
            log.error("%s, and its unwritten rows are lost. %s", cause, error)

    def _let_go(self) -> None:
        worker.chores.remove(self)
        self._claim, self.owner = None, lambda: None
        self.driver.unlock(self.name)

    def _drop_changes(self) -> None:
        for held in (self._arriving, self._queue, self._read_ahead):
            held.clear()
        self._changes += 1

    def _take_arrivals(self) -> None:
        if self._claim is None and (self._arriving or self._queue):
            raise StoreError(
                f"{self._label} lacks rows that this process's parent had left to write when it "
                "forked. Call flush() before forking."
            )
        while self._arriving:
            self._keep(self._arriving[0])
            self._arriving.popleft()

    def _keep(self, records: Records) -> None:
        self._queue.put(records)

    def _write_batch(self, size: int) -> None:
        write = self.claim.write
        try:
            self._read_ahead.remove(self._queue.write_batch(size, write))
        except StoreError as error:
            kept = f"{len(self._queue):,} rows are kept in memory, for the next flush()."
            raise StoreError(f"{error} {kept}") from error.__cause__

    def _fetch(self, ids: np.ndarray, is_owner: bool) -> Answer:
        # The header comes first, as a migration changes it last.
        keys = [*HEADER_KEYS, *(self.claim.keys if is_owner else ())]
        rows = self.driver.ask("read from", self.driver.read, self.name, keys + keys_of(ids))
        notes = {key: rows.pop(key) for key in keys if key in rows}
        header = parse_header(*map(notes.get, HEADER_KEYS), self._label)
        if is_owner:
            self.claim.verify(notes)
            self._header = header
        return self._decoded(header, rows)

    def _chunks(self, share: Share, chunk_rows: int, is_owner: bool) -> Iterator[Answer]:
        header = self._fetch(NO_IDS, is_owner).header
        with reporting(self.driver.store, "scan"):
            for rows in self.driver.scan(self.name, share, chunk_rows):
                yield self._decoded(header, rows)

    def _decoded(self, header: Header | None, rows: Items) -> Answer:
        parts, damaged = [], [NO_IDS]
        for ids, values in blocks_of(rows):
            if header is None:
                raise StoreError(f"{self._label} has rows but no header. {RESTORE}")
            if header.has_version_1 and is_of_version_1(values):
                values = upgraded(ids, values)
            records, others = decode(ids, values, header)
            parts += [] if records.are_gone else [records]
            damaged.append(others)
        return Answer(header, parts, np.concatenate(damaged))


class MemoryTable(StoredTable):
    """A table of a `MemoryStore`, where a change has nowhere further to go."""

    def __init__(self, driver: Driver, name: str, rows: RowSet) -> None:
        super().__init__(driver, name)
        self._rows = rows

    def read(self, ids: np.ndarray, is_owner: bool) -> Answer:
        self._take_arrivals()
        header = self._header if is_owner else self._fetch(NO_IDS, is_owner).header
        return Answer(header, self._rows.get(ids)[0], NO_IDS)

    def restore(self, ids: np.ndarray, values: np.ndarray) -> None:
        assert self._header is not None
        self.put(decode_sound(ids, values, self._header))

    def clear(self) -> None:
        self._rows.clear()

    def after_fork_in_child(self) -> None:
        """The child has rows of its own."""

    def _keep(self, records: Records) -> None:
        if self.claim.part.since is not None and self.claim.is_changing:
            self.claim.stamp(None)
        before = len(self._rows)
        self._rows.remove(records.ids.numpy()) if records.are_gone else self._rows.put(records)
        self.claim.count(self.claim.part.rows + len(self._rows) - before)

    def _chunks(self, share: Share, chunk_rows: int, is_owner: bool) -> Iterator[Answer]:
        for ids in pieces(self._rows.ids(), chunk_rows):
            yield self.read(ids[share.has(ids)], is_owner)


_open: weakref.WeakValueDictionary[tuple[Hashable, str], StoredTable] = (
    weakref.WeakValueDictionary()
)


def open_table(store: Store, name: str, user: object) -> StoredTable:
    """A table of `store`, which stays open for `user`."""
    with reporting(store, "open"):
        driver = driver_of(store)
        identity = driver.identity()
        known = next((t.driver for (own, _), t in _open.items() if own == identity), None)
        if known is None:
            driver.check()
        elif known.store is not store:
            store.close()  # it is another object for the same rows
    if (table := _open.get((identity, name))) is None:
        if isinstance(store, Contents):
            table = MemoryTable(known or driver, name, store.rows(name))
        else:
            table = StoredTable(known or driver, name)
        _open[identity, name] = table
    table.users.add(user)
    return table


def close_table(table: StoredTable, user: object, for_good: bool) -> None:
    """The last user to leave a store `for_good` closes it."""
    table.users.discard(user)
    siblings = {key: own for key, own in _open.items() if own.driver is table.driver}
    if for_good and not any(own.users or own in worker.chores for own in siblings.values()):
        for key in siblings:
            del _open[key]
        with reporting(table.driver.store, "close"):
            table.driver.store.close()
