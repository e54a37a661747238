"""One table of a store as this process has it open. Only the worker calls any of it.

Changes wait in memory, where reads see them, and are written in batches between other jobs.
Before every batch, and with every read, the owner compares the store's notes with
its claim. So it never builds on a store that has gone back, or that another job has taken.
"""

import logging
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..legacy.old_stores import is_of_version_1, upgraded
from . import worker
from .base import Store, StoreError, reporting
from .drivers import CHUNK_ROWS, Driver, driver_of
from .header import FORMAT_KEY, HEADER_KEYS, OPTIMIZER_KEY, Header, encode_note, parse_header
from .keys import Items, Share, keys_of, next_keys, pieces
from .ledger import OWNER_KEY, Claim, Ledger, Moment, Part, Process, lost_rows, read_ledger
from .memory_store import Contents
from .records import Records, RowSet, decode, encode
from .values import blocks_of, items_of

T = TypeVar("T")

MOST_UNWRITTEN_BYTES = 128 << 20  # of all tables together
LINGER_SECONDS, BEAT_SECONDS = 1.0, 2.0
_IDLE_FOR_BUSY, _NEARLY_FULL = 8, 0.85
_BACKGROUND_ROWS, _FLUSHED_ROWS = 1 << 13, 1 << 15  # a read may wait for one batch of the first
_NO_IDS = np.empty(0, np.int64)
log = logging.getLogger("mc_modules.store")


class Answer(NamedTuple):
    """What a store has of some ids."""

    header: Header | None
    parts: list[Records]
    damaged: np.ndarray  # the ids whose values are no records


class StoredTable:
    """All modules of a process that name one table of one store share it. One is its owner."""

    def __init__(self, driver: Driver, name: str) -> None:
        self.driver, self.name = driver, name
        self.label = f"Table '{name}': the store {driver.store}"  # how messages begin
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        self.owner: Callable[[], object] = lambda: None
        self.claim: Claim | None = None
        self._header: Header | None = None  # the latest that was read
        self._arriving: deque[Records] = deque()
        self._unwritten, self._read_ahead = RowSet(), RowSet()
        self._changes, self._has_failed, self._needs_flush = 0, False, False
        self._last_id, self._overdue = (
            np.int64(-1),
            0,
        )  # the last written, and how many are to follow
        self._row_seconds = self._waiting_since = self._noted_at = 0.0

    def read(self, ids: np.ndarray, is_owner: bool) -> Answer:
        """The records of distinct `ids`, with every change that was queued before."""
        self._take_arrivals()
        parts, ids = self._unwritten.get(ids)
        early, ids = self._read_ahead.get(ids)
        self._read_ahead.clear()
        answer = Answer(self._header, [], _NO_IDS)
        if len(ids) or not is_owner:
            answer = self._fetch(ids, is_owner)
        return answer._replace(parts=[p for p in (*parts, *early, *answer.parts) if not p.are_gone])

    def read_ahead(self, ids: np.ndarray, is_owner: bool) -> None:
        """Fetch `ids` for the next read. A change outranks them, and its write drops them."""
        self._read_ahead.clear()
        answer = self._fetch(ids := self._unwritten.get(ids)[1], is_owner)
        if answer.header == self._header and not len(answer.damaged):
            for records in answer.parts:
                self._read_ahead.put(records)
            self._read_ahead.put(Records.gone(self._read_ahead.get(ids)[1]))

    def scan(self, share: Share, chunk_rows: int, is_owner: bool) -> Iterator[Answer]:
        """Each record of `share` once, unless it changes meanwhile. The owner counts them."""
        self.write_out()
        changes, found = self._changes, 0
        for answer in self._chunks(share, chunk_rows, is_owner):
            ids = [answer.damaged, *(own.ids.numpy() for own in answer.parts)]
            found += sum(map(len, ids))
            yield answer if changes == self._changes else self.read(np.concatenate(ids), is_owner)
        yield self._fetch(_NO_IDS, is_owner)
        if is_owner and self.claim is not None and changes == self._changes:
            if found < self.claim.part.rows:
                raise lost_rows(self.label, found, self.claim.part.rows)
            self.claim.count(found)

    def ledger(self) -> tuple[Header | None, Ledger]:
        """The notes, once all changes are written."""
        self.write_out()
        self._read_ahead.clear()
        return self._ledger()

    def put(self, records: Records) -> None:
        """Take a change. If memory runs out for it, the next call raises, and it is kept."""
        self._arriving.append(records)
        self._changes += 1
        self._take_arrivals()

    def make_room(self) -> None:
        """Write while too much waits, or if a write has failed. The owner calls it before `put`."""
        while self._has_failed or self._fullness() >= 1:
            self._write_batch(_BACKGROUND_ROWS)

    def write_out(self) -> None:
        """Return once the store has acknowledged every change."""
        self._take_arrivals()
        while len(self._unwritten):
            self._write_batch(_FLUSHED_ROWS)

    def flush(self, is_owner: bool, moment: Moment | None) -> Header | None:
        """Make all changes durable in a store that has lost nothing, and note the `moment`."""
        self.write_out()
        header = self._fetch(_NO_IDS, is_owner).header
        if moment is not None and self.claim is not None:
            since = self.claim.part.since or moment
            self._as_owner("write to", partial(self._note, since=since, until=moment))
        self._refuse_if_short()
        self._make_durable()
        return header

    def holders(self, share: Share, ours: Collection[Process]) -> tuple[Ledger, list[Part], bool]:
        """Who may hold some of `share`, and whether that is sure. If nobody does, it is locked."""
        ledger = Ledger(self.owner_note(), [])
        with suppress(StoreError):  # a load replaces damaged notes, and anything else refuses them
            ledger = self._ledger()[1]
        parts = [part for part in ledger.parts if part.process and part.share.overlaps(share)]
        if self.driver.has_locks:
            is_held = not share.start and not self._ask("lock", self.driver.lock, self.name, True)
            return ledger, parts * is_held, is_held
        alive = {p: p.process.is_alive() for p in parts if p.process and p.process not in ours}
        return ledger, [part for part in alive if alive[part] is not False], any(alive.values())

    def reserve(self, user: object) -> bool:
        """Make `user` the owner within this process, unless another is."""
        if self.owner() is None:
            self._abandon()
            self.owner = weakref.ref(user)
            worker.chores.append(self)
        return self.owner() is user

    def owner_note(self) -> bytes | None:
        return self._ask("read from", self._notes, [OWNER_KEY]).get(OWNER_KEY)

    def take(self, claim: Claim, header: Header) -> None:
        """Write a claim and a header. Changes that are still unwritten are dropped."""
        self._ask("lock", self.driver.lock, self.name, False)
        self._ask("write to", self._write_notes, claim.first_notes | header.encoded(self.name))
        self._drop_changes()
        self.claim, self._header = claim, header

    def finish_header(self) -> Header | None:
        """Say that no row is in transit. The optimizer state stays as any rank has named it."""
        assert self._header is not None
        notes = self._header._replace(has_version_1=False, is_restoring=False).encoded(self.name)
        self._as_owner("write to", partial(self._write_notes, {FORMAT_KEY: notes[FORMAT_KEY]}))
        return self._fetch(_NO_IDS, is_owner=True).header

    def set_states(self, states: Mapping[str, int]) -> Header | None:
        """Name the rows' optimizer state, unless the header does. Returns the header."""
        if (header := self._fetch(_NO_IDS, True).header) is not None and header.states is None:
            notes = {OPTIMIZER_KEY: encode_note(states=states)}
            self._as_owner("write to", partial(self._write_notes, notes))
        return self._fetch(_NO_IDS, is_owner=True).header

    def unsettle(self) -> None:
        """Make all changes durable. No earlier moment of the table fits the store any longer."""
        self.write_out()
        self._as_owner("write to", partial(self._note, since=None))
        self._make_durable()

    def clear(self, share: Share) -> None:
        """Make the ids of `share` gone, once the header durably says that it is being restored."""
        self._make_durable()
        self._as_owner("clear", partial(self.driver.clear, self.name, share))

    def migrate(self, share: Share) -> None:
        """Give the rows of version 1 their checksums. They were counted when they were claimed."""
        log.warning("%s has rows in format version 1. Migrating them.", self.label)
        # The ids come first, since a user's scan need not survive a write.
        chunks = self._chunks(share, CHUNK_ROWS, is_owner=True)
        for ids in [own.ids.numpy() for answer in chunks for own in answer.parts]:
            for own in self._fetch(ids, is_owner=True).parts:
                rows = items_of(own.ids.numpy(), encode(own))
                self._as_owner("write to", partial(self.driver.store.write, self.name, rows))
        self._needs_flush = True
        self._make_durable()

    def release(self) -> None:
        """Let go of the store, after a flush. A note that cannot be written runs out by itself."""
        if self.claim is not None:
            with suppress(StoreError):
                self._as_owner("write to", partial(self._note, process=None), patient=False)
        self._drop_changes()
        self._let_go()

    def tend(self) -> bool:
        now = time.monotonic()
        if self.owner() is None:
            self._abandon()
        elif self._is_write_due():
            try:
                self._write_batch(_BACKGROUND_ROWS)
            except Exception as error:  # the next step or flush tries again, and raises
                log.warning("%s", error)
            return True
        elif self.claim and not self.driver.has_locks and now >= self._noted_at + BEAT_SECONDS:
            with suppress(StoreError):
                self._as_owner("write to", self._note, patient=False)
            self._noted_at = time.monotonic()
        return False

    def before_fork(self) -> None:
        """The child reads from the store alone, so the store needs every row."""
        if not self._has_failed:
            with suppress(Exception):  # the parent's next step raises it
                self.write_out()

    def after_fork_in_child(self) -> None:
        self._let_go()

    def at_exit(self) -> None:
        if self._write_last("The process is exiting") and self.claim is not None:
            with suppress(StoreError):
                self._as_owner("write to", partial(self._note, process=None), patient=False)

    def _abandon(self) -> None:
        """Finish for an owner that was dropped without `close`."""
        if self in worker.chores:
            self._write_last("A collection was deleted")
            self.release()

    def _write_last(self, cause: str) -> bool:
        try:
            self.write_out()
            self._make_durable()
        except Exception as error:
            log.error("%s, and its unwritten rows are lost. %s", cause, error)
            return False
        return True

    def _let_go(self) -> None:
        self.driver.unlock(self.name)
        self.claim, self.owner = None, lambda: None
        with suppress(ValueError):
            worker.chores.remove(self)

    def _drop_changes(self) -> None:
        for held in (self._arriving, self._unwritten, self._read_ahead):
            held.clear()
        self._has_failed = False
        self._changes += 1

    def _take_arrivals(self) -> None:
        if self.claim is None and (self._arriving or len(self._unwritten)):
            raise StoreError(
                f"{self.label} lacks rows that this process's parent had left to write when it "
                "forked. Call flush() before forking."
            )
        while self._arriving:
            self._keep(self._arriving[0])
            self._arriving.popleft()

    def _keep(self, records: Records) -> None:
        if not len(self._unwritten):
            self._waiting_since, self._overdue = time.monotonic(), 0
        self._unwritten.put(records)

    def _fullness(self) -> float:
        return self._unwritten.nbytes * len(worker.chores) / MOST_UNWRITTEN_BYTES

    def _is_write_due(self) -> bool:
        """Rows wait longer if they are slow to write, so that more of them share the cost."""
        busy = self._row_seconds * len(self._unwritten) * len(worker.chores)
        if time.monotonic() >= self._waiting_since + max(LINGER_SECONDS, _IDLE_FOR_BUSY * busy):
            self._overdue = len(self._unwritten)
        is_wanted = self._overdue > 0 or self._fullness() >= _NEARLY_FULL
        return is_wanted and len(self._unwritten) > 0 and not self._has_failed

    def _write_batch(self, size: int) -> None:
        """Batches go round the keys in order, so many rows share each page that LMDB copies."""
        ids = next_keys(self._unwritten.ids(), self._last_id, size)
        began, self._has_failed = time.monotonic(), True
        try:
            for records in self._unwritten.get(ids)[0]:
                self._as_owner("write to", partial(self._write, records))
        except StoreError as error:
            kept = f"{len(self._unwritten):,} rows are kept in memory, for the next flush()."
            raise StoreError(f"{error} {kept}") from error.__cause__
        for held in (self._unwritten, self._read_ahead):
            held.remove(ids)
        self._has_failed, self._waiting_since = False, time.monotonic()
        self._last_id, self._overdue = ids[-1], self._overdue - len(ids)
        self._row_seconds = (self._waiting_since - began) / max(len(ids), _BACKGROUND_ROWS)

    def _write(self, records: Records) -> None:
        """A note comes first, lest a kill leave a store that claims a moment which it has left."""
        assert self.claim is not None
        ids, due, writes = records.ids.numpy(), self.claim.part.rows, self.claim.part.writes + 1
        if records.are_gone:
            self._note(since=None, rows=max(due - len(ids), 0))
            self._note(rows=due - self.driver.delete(self.name, keys_of(ids)), writes=writes)
            return
        if self.claim.part.since is not None:
            self._note(since=None)
        rows = items_of(ids, encode(records))
        added = self.claim.note(
            lambda note: self.driver.write(self.name, rows | note), writes=writes
        )
        self.claim.count(due + added)
        self._needs_flush, self._noted_at = True, time.monotonic()

    def _fetch(self, ids: np.ndarray, is_owner: bool) -> Answer:
        claim = self.claim if is_owner else None
        # The header comes first, as a migration changes it last.
        keys = [*HEADER_KEYS, *(claim.keys if claim else ())]
        rows = self._ask("read from", self.driver.read, self.name, keys + keys_of(ids))
        notes = {key: rows.pop(key) for key in keys if key in rows}
        if claim is not None:
            claim.verify(notes, self.label)
        header = parse_header(*map(notes.get, HEADER_KEYS), self.label)
        self._header = header if claim or not self.claim else self._header
        return self._decoded(header, rows)

    def _chunks(self, share: Share, chunk_rows: int, is_owner: bool) -> Iterator[Answer]:
        header = self._fetch(_NO_IDS, is_owner).header
        with reporting(self.driver.store, "scan"):
            for rows in self.driver.scan(self.name, share, chunk_rows):
                yield self._decoded(header, rows)

    def _decoded(self, header: Header | None, rows: Items) -> Answer:
        parts, damaged = [], [_NO_IDS]
        for ids, values in blocks_of(rows):
            if header is None:
                raise StoreError(f"{self.label} has rows but no header. Restore it from a copy.")
            if header.has_version_1 and is_of_version_1(values):
                values = upgraded(ids, values)
            records, others = decode(ids, values, header)
            parts += [] if records.are_gone else [records]
            damaged.append(others)
        return Answer(header, parts, np.concatenate(damaged))

    def _ledger(self) -> tuple[Header | None, Ledger]:
        return self._ask("read from", read_ledger, self.driver, self.name, self.label)

    def _refuse_if_short(self) -> None:
        """If another rank writes meanwhile, it is the one to find a loss, at its own flush."""
        before = self._ledger()[1]
        found = self._ask("read from", self.driver.count, self.name) if before.rows else None
        if found is None or found >= before.rows:
            return
        if not self._ledger()[1].has_changed_since(before):
            raise lost_rows(self.label, found, before.rows)

    def _make_durable(self) -> None:
        if self._needs_flush:
            self._ask("flush", self.driver.store.flush)
            self._needs_flush = False

    def _notes(self, keys: Sequence[bytes]) -> Items:
        return self.driver.read(self.name, keys)

    def _write_notes(self, notes: Items) -> None:
        self._needs_flush = True
        self.driver.store.write(self.name, notes)

    def _note(self, **changes: Any) -> None:
        assert self.claim is not None
        self.claim.note(self._write_notes, **changes)
        self._noted_at = time.monotonic()

    def _ask(self, action: str, function: Callable[..., T], *args: Any, patient: bool = True) -> T:
        with reporting(self.driver.store, action):
            return self.driver.retrying(partial(function, *args), patient)

    def _as_owner(self, action: str, function: Callable[[], object], patient: bool = True) -> None:
        """If the server changes in `function`, the notes are compared again before it goes on."""

        def checked() -> None:
            assert self.claim is not None
            self.claim.verify(self._notes(self.claim.keys), self.label)
            function()

        self._ask(action, checked, patient=patient)


class MemoryTable(StoredTable):
    """A table of a `MemoryStore`, where a change has nowhere further to go."""

    def __init__(self, driver: Driver, name: str, rows: RowSet) -> None:
        super().__init__(driver, name)
        self._rows = rows

    def read(self, ids: np.ndarray, is_owner: bool) -> Answer:
        self._take_arrivals()
        header = self._header if is_owner else self._fetch(_NO_IDS, is_owner).header
        return Answer(header, self._rows.get(ids)[0], _NO_IDS)

    def clear(self, share: Share) -> None:
        self._rows.clear()

    def after_fork_in_child(self) -> None:
        """The child has rows of its own."""

    def _keep(self, records: Records) -> None:
        assert self.claim is not None
        if self.claim.part.since is not None:
            self._note(since=None)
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
    if for_good and not any(own.users or own.claim for own in siblings.values()):
        for key in siblings:
            del _open[key]
        with reporting(table.driver.store, "close"):
            table.driver.store.close()
