"""One table of a store as this process has it open. Only the I/O thread calls any of it.

Changes wait in the write-behind queue, where reads see them, and are written in batches between
other tasks.
"""

import logging
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from . import io_thread
from .base import RESTORE, StoreError, reporting
from .claim import Claim
from .drivers import CHUNK_ROWS, Driver
from .header import FORMAT_KEY, HEADER_KEYS, OPTIMIZER_KEY, Header, checked, header_in, items_of
from .keys import NO_IDS, Items, PartitionRange, chunks_of, keys_of, pieces
from .ledger import OWNER_KEY, Ledger, LedgerEntry, Moment, emptied, lost_rows, read_ledger
from .locations import AnyStore, driver_of
from .memory_store import MemoryStore
from .records import Records, RowSet, decode_sound, encode
from .write_queue import WriteQueue

_BACKGROUND_ROWS, _FLUSHED_ROWS = 1 << 13, 1 << 15  # a read may wait for one batch of the first
log = logging.getLogger("mc_modules.store")


class ReadResult(NamedTuple):
    """What a store has of some ids."""

    header: Header | None
    parts: list[Records]
    damaged: np.ndarray = NO_IDS  # the ids whose values are no records

    def ids(self) -> np.ndarray:
        return np.concatenate([self.damaged, *(own.ids.numpy() for own in self.parts)])


class OpenTable:
    """All modules of a process that name one table of one store share it. One is its owner.

    Where a method asks whether its caller `is_owner`, the claim is then verified too.
    """

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        self.owner: Callable[[], object] = lambda: None
        self._claim: Claim | None = None
        self._arriving: deque[Records] = deque()
        self._queue, self._read_ahead, self._changes = WriteQueue(), RowSet(), 0

    @property
    def claim(self) -> Claim:
        assert self._claim is not None
        return self._claim

    # Reading

    def read(self, ids: np.ndarray, is_owner: bool) -> ReadResult:
        """The records of distinct `ids`, with every change that was queued before."""
        self._take_arrivals()
        queued, ids = self._queue.get(ids)
        early, ids = self._read_ahead.get(ids)
        self._read_ahead.clear()
        found = [records for records in queued + early if not records.are_gone]
        if is_owner and not len(ids):
            return ReadResult(self.claim.header, found)
        result = self._fetch(ids, is_owner)
        return result._replace(parts=found + result.parts)

    def read_ahead(self, ids: np.ndarray, is_owner: bool) -> None:
        """Fetch `ids` for the next read. A change outranks them, and its write drops them."""
        self._read_ahead.clear()
        result = self._fetch(ids := self._queue.get(ids)[1], is_owner)
        if not len(result.damaged):
            for records in result.parts:
                self._read_ahead.put(records)
            self._read_ahead.put(Records.gone(self._read_ahead.get(ids)[1]))

    def scan(self, share: PartitionRange, chunk_rows: int, is_owner: bool) -> Iterator[ReadResult]:
        """Each record of `share` once, as it is when its turn comes. The owner counts them."""
        self.write_out()
        changes, found = self._changes, 0
        for result in self._chunks(share, chunk_rows, is_owner):
            found += len(ids := result.ids())
            yield result if changes == self._changes else self.read(ids, is_owner)
        yield self._fetch(NO_IDS, is_owner)
        if is_owner and changes == self._changes:
            if found < self.claim.entry.rows:
                raise lost_rows(self.driver.label, found, self.claim.entry.rows)
            self.claim.set_rows(found)

    def ledger(self) -> tuple[Header | None, Ledger]:
        """The metadata, once all changes are written."""
        self.write_out()
        self._read_ahead.clear()
        return self.driver.attempt("read from", partial(read_ledger, self.driver))

    def count(self) -> int | None:
        """The number of stored ids, if it takes no scan to tell."""
        return self.driver.attempt("read from", self.driver.count)

    def _fetch(self, ids: np.ndarray, is_owner: bool) -> ReadResult:
        # The header comes first, as a migration changes it last.
        keys = [*HEADER_KEYS, *(self.claim.keys if is_owner else ())]
        items = self.driver.attempt("read from", partial(self.driver.read, keys + keys_of(ids)))
        metadata = {key: items.pop(key) for key in keys if key in items}
        header = header_in(metadata, self.driver.label)
        if is_owner:
            self.claim.verify(metadata)
            if header is None:
                raise emptied(self.driver.label)
            self.claim.header = header
        return self._decoded(header, items)

    def _chunks(
        self, share: PartitionRange, chunk_rows: int, is_owner: bool
    ) -> Iterator[ReadResult]:
        header = self._fetch(NO_IDS, is_owner).header
        with reporting(self.driver.store, "scan"):
            for items in chunks_of(self.driver.scan(share), chunk_rows):
                yield self._decoded(header, share.pick(items))

    def _decoded(self, header: Header | None, items: Items) -> ReadResult:
        if not items:
            return ReadResult(header, [])
        if header is None:
            raise StoreError(f"{self.driver.label} has rows but no header. {RESTORE}")
        blocks, damaged = checked(items, header)
        return ReadResult(header, [decode_sound(*block, header) for block in blocks], damaged)

    # Writing, which only the owner does

    def put(self, records: Records) -> None:
        """Take a change. If memory runs out for it, it is kept, and the next call raises."""
        self._arriving.append(records)
        self._changes += 1
        self._take_arrivals()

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
            self.claim.set_moment(moment)
        header, ledger = self.ledger()
        found = self.count() if ledger.rows else None
        is_short = found is not None and found < ledger.rows
        if is_short and not self.ledger()[1].has_changed_since(ledger):
            raise lost_rows(self.driver.label, found or 0, ledger.rows)
        if self._claim is not None:
            self._claim.make_durable()
        return header

    def set_states(self, states: Mapping[str, int]) -> Header | None:
        """Name the rows' optimizer state, unless another rank has. Returns the header."""
        if (header := self._fetch(NO_IDS, True).header) is not None and header.states is None:
            return self._write_header(OPTIMIZER_KEY, header._replace(states=states))
        return header

    def _write_header(self, key: bytes, header: Header) -> Header | None:
        """Only one `key` of it, since another rank may be writing the other."""
        self.claim.overwrite({key: header.encoded(self.driver.table)[key]})
        return self._fetch(NO_IDS, is_owner=True).header

    def _take_arrivals(self) -> None:
        if self._claim is None and (self._arriving or self._queue):
            raise StoreError(
                f"{self.driver.label} lacks rows that this process's parent had left to write when "
                "it forked. Call flush() before forking."
            )
        while self._arriving:
            self._keep(self._arriving[0])
            self._arriving.popleft()

    def _keep(self, records: Records) -> None:
        self._queue.put(records)

    def _write_batch(self, size: int) -> None:
        self._read_ahead.remove(self._queue.write_batch(self.claim, size))

    # Replacing all rows, for a load, a resize or a migration

    def clear(self) -> None:
        self.claim.clear()

    def restore(self, ids: np.ndarray, values: np.ndarray) -> None:
        """Write rows of a checkpoint, which has them as uint8 `values`, past the empty queue."""
        self.claim.write(items_of(ids, values))

    def migrate(self) -> None:
        """Give the rows of version 1 their checksums."""
        log.warning("%s has rows in format version 1. Migrating them.", self.driver.label)
        # The ids come first, since a user's scan need not survive a write.
        chunks = self._chunks(self.claim.entry.share, CHUNK_ROWS, is_owner=True)
        for ids in [result.ids() for result in chunks]:
            for records in self._fetch(ids, is_owner=True).parts:
                self.claim.overwrite(items_of(records.ids.numpy(), encode(records)))
        self.claim.make_durable()

    def unsettle(self) -> None:
        """After `write_out`: no earlier moment of the table fits the store any longer."""
        self.claim.is_changing = True
        self.claim.set_moment(None)
        self.claim.make_durable()

    def finish_header(self) -> Header | None:
        """Say that no row is in transit any longer."""
        finished = self.claim.header._replace(has_version_1=False, is_restoring=False)
        return self._write_header(FORMAT_KEY, finished)

    # Taking and leaving ownership, in the order in which `tables.ownership` calls these

    def reserve(self, user: object) -> bool:
        """Make `user` the owner within this process, unless another is."""
        if self.owner() is None:
            self._abandon()
            self.owner = weakref.ref(user)
            io_thread.writers.append(self)
        return self.owner() is user

    def holders(self, share: PartitionRange) -> tuple[bytes | None, list[LedgerEntry], bool]:
        """The value of `owner`, who may hold some of `share`, and whether a lock says so.

        In a store that has locks, the first rank answers for all, and keeps the lock if it can.
        """
        driver, owner, entries = self.driver, self.read_owner(), []
        with suppress(StoreError):  # a load replaces damaged metadata, and all else refuses it
            entries = driver.attempt("read from", partial(read_ledger, driver))[1].entries
        entries = [entry for entry in entries if entry.process and entry.share.overlaps(share)]
        if driver.has_locks:
            is_held = not share.start and not driver.attempt("lock", partial(driver.lock, True))
            return owner, entries if is_held else [], is_held
        if self._claim is not None and self._claim.owner == owner:
            return owner, [], False
        return owner, [e for e in entries if e.process and e.process.is_alive() is not False], False

    def read_owner(self) -> bytes | None:
        """The value of the `owner` key."""
        metadata = self.driver.attempt("read from", partial(self.driver.read, [OWNER_KEY]))
        return metadata.get(OWNER_KEY)

    def take(
        self, header: Header, owner: bytes, entries: Sequence[LedgerEntry], index: int
    ) -> None:
        """Write a `Claim`. Changes that are still unwritten are dropped."""
        self._claim = Claim(self.driver, header, owner, entries, index)
        self._drop_changes()

    def release(self) -> None:
        """Let go of the store, after a flush."""
        if self._claim is not None:
            self._claim.end()
        self._drop_changes()
        self._let_go()

    def _abandon(self) -> None:
        if self in io_thread.writers:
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
        io_thread.writers.remove(self)
        self._claim, self.owner = None, lambda: None
        self.driver.unlock()

    def _drop_changes(self) -> None:
        for held in (self._arriving, self._queue, self._read_ahead):
            held.clear()
        self._changes += 1

    # As a `io_thread.Writer`

    def write_behind(self) -> bool:
        if self.owner() is None:
            self._abandon()
        elif self._queue.is_due():
            self._write_batch(_BACKGROUND_ROWS)  # if it fails, the next step tries again and raises
            return True
        elif self._claim is not None:
            self._claim.heartbeat()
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


class OpenMemoryTable(OpenTable):
    """A table of a `MemoryStore`, where a change has nowhere further to go."""

    def __init__(self, driver: Driver, rows: RowSet) -> None:
        super().__init__(driver)
        self._rows = rows

    def read(self, ids: np.ndarray, is_owner: bool) -> ReadResult:
        self._take_arrivals()
        header = self.claim.header if is_owner else self._fetch(NO_IDS, is_owner).header
        return ReadResult(header, self._rows.get(ids)[0])

    def restore(self, ids: np.ndarray, values: np.ndarray) -> None:
        self.put(decode_sound(ids, values, self.claim.header))

    def clear(self) -> None:
        self._rows.clear()

    def after_fork_in_child(self) -> None:
        """The child has rows of its own."""

    def _keep(self, records: Records) -> None:
        if self.claim.entry.since is not None and self.claim.is_changing:
            self.claim.set_moment(None)
        before = len(self._rows)
        if records.are_gone:
            self._rows.remove(records.ids.numpy())
        else:
            self._rows.put(records)
        self.claim.set_rows(self.claim.entry.rows + len(self._rows) - before)

    def _chunks(
        self, share: PartitionRange, chunk_rows: int, is_owner: bool
    ) -> Iterator[ReadResult]:
        for ids in pieces(self._rows.ids(), chunk_rows):
            yield self.read(ids[share.has(ids)], is_owner)


_open = weakref.WeakSet[OpenTable]()


def open_table(store: AnyStore, name: str, user: object) -> OpenTable:
    """A table of `store`, which stays open for `user`."""
    with reporting(store, "open"):
        driver = driver_of(store, name)
        identity = driver.identity()
        siblings = {own.driver.table: own for own in _open if own.driver.identity() == identity}
        if siblings:  # whose store may be another object for the same rows
            known = next(iter(siblings.values())).driver.store
            driver = driver if known is driver.store else driver_of(known, name)
        else:
            driver.open()
    if (table := siblings.get(name)) is None:
        if isinstance(store, MemoryStore):
            table = OpenMemoryTable(driver, store.rows(name))
        else:
            table = OpenTable(driver)
        _open.add(table)
    table.users.add(user)
    return table


def close_table(table: OpenTable, user: object, for_good: bool) -> None:
    """The last user to leave a store `for_good` closes it."""
    table.users.discard(user)
    store = table.driver.store
    siblings = [own for own in _open if own.driver.store is store]
    if for_good and not any(own.users or own in io_thread.writers for own in siblings):
        _open.difference_update(siblings)
        with reporting(store, "close"):
            store.close()
