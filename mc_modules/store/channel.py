"""The reads and writes under way between this process and one store.

A row goes from a staging buffer to `_waiting` to `_writing`, and is forgotten only when the store
has acknowledged it. Reads look in those places first. A delete is queued as the value None.

The writer is no daemon, and lives only while there are rows to write. So Python waits for it
before it tears anything down, also in the children of `multiprocessing`, which skip `atexit`.
"""

import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch

from .base import Store, StoreError, reporting
from .drivers import CHUNK_ROWS, driver_of
from .journal import Journal
from .keys import KEY_BYTES, Rows, Share
from .records import split
from .shelter import sheltered
from .staging import Buffer, StagingPool

MOST_PENDING_BYTES = 128 << 20
_BYTES_PER_ENTRY = 128  # what Python adds to a key and a value in a dict
_LINGER_SECONDS = 1.0  # larger batches cost a store less for each row
_EXIT_POLL_SECONDS = 0.05
_STAGING_BUFFERS, _STAGING_BYTES = 4, 4 << 20
_READERS = 4

Changes = dict[bytes, bytes | None]
log = logging.getLogger("mc_modules.store")

# Keeps a channel alive while it has rows to write, even if its modules are gone.
_unfinished: set["Channel"] = set()


class Read:
    """Some keys of a table. Its result has every write that was queued before it is asked for."""

    def __init__(self, store: Store, table: str, keys: Sequence[bytes]) -> None:
        self.store, self.table, self.keys = store, table, keys
        self._key_set = set(keys)
        self.newer: Changes = {}  # guarded by the channel's lock
        self.future: Future[Rows] | None = None

    def from_store(self) -> Rows:
        with reporting(self.store, "read from"):
            values = self.store.read(self.table, self.keys)
            if len(values) != len(self.keys):
                raise ValueError(f"read() gave {len(values)} values for {len(self.keys)} keys")
            return {k: v for k, v in zip(self.keys, values, strict=True) if v is not None}

    def notice(self, rows: Mapping[bytes, bytes | None]) -> None:
        for key in rows.keys() & self._key_set:
            self.newer[key] = rows[key]


class Channel:
    """Any thread may call any method. A failure is raised to a caller, and loses no row."""

    def __init__(self, store: Store) -> None:
        self.store, self.driver = store, driver_of(store)
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        self.trainers: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._start_afresh()
        self._is_behind = False

    def _start_afresh(self) -> None:
        self._turn = threading.Lock()  # held through a write, and taken before `_lock`
        self._lock = threading.Lock()  # guards the rest, and is never held in a call to the store
        self._pool = StagingPool(_STAGING_BUFFERS)
        self._staged: deque[tuple[str, Buffer, torch.Tensor]] = deque()
        self._waiting: dict[str, Changes] = {}
        self._writing: dict[str, Changes] = {}
        self.journals: dict[str, Journal] = {}  # of the tables that a checkpoint may build on
        self._waiting_bytes = self._writing_bytes = 0
        self._reads: weakref.WeakSet[Read] = weakref.WeakSet()
        self._readers = ThreadPoolExecutor(_READERS, "mc-modules-read")
        self._writer: threading.Thread | None = None
        self._hurry = threading.Event()
        self._has_failed = self._has_given_up = self._needs_flush = False

    @property
    def pending_bytes(self) -> int:
        """About the memory that unwritten rows take."""
        return self._waiting_bytes + self._writing_bytes

    def start_read(self, table: str, keys: Sequence[bytes], background: bool) -> Read:
        """Unless it is in the `background`, the store is asked by `finish_read`."""
        self._refuse_if_behind()
        read = Read(self.store, table, keys)
        if background:
            self._start_in_background(read)
        return read

    @sheltered
    def _start_in_background(self, read: Read) -> None:
        self._keep_informed(read)
        with suppress(RuntimeError):  # Python is exiting, and starts no more threads
            read.future = self._readers.submit(read.from_store)

    def _keep_informed(self, read: Read) -> None:
        with self._lock:
            if read not in self._reads:
                self._collect(wait=True)
                for pending in (self._writing, self._waiting):
                    read.notice(pending.get(read.table, {}))
                self._reads.add(read)

    @sheltered
    def finish_read(self, read: Read) -> Rows:
        """The keys that have a value."""
        self._keep_informed(read)
        future, read.future = read.future, None
        rows = read.from_store() if future is None or future.cancel() else future.result()
        with self._lock:
            self._collect(wait=True)
            for key, value in read.newer.items():
                if value is None:
                    rows.pop(key, None)
                else:
                    rows[key] = value
        return rows

    def read(self, table: str, keys: Sequence[bytes]) -> Rows:
        return self.finish_read(self.start_read(table, keys, background=False))

    def scan(self, table: str, share: Share, chunk_rows: int = CHUNK_ROWS) -> Iterator[Rows]:
        """The ids of `share` that the store has, with their values, in chunks. Flush first."""
        with reporting(self.store, "scan"):
            chunks = self.driver.scan(table, share, chunk_rows)
            yield from filter(None, iter(partial(sheltered(next), chunks, None), None))

    def make_room(self) -> None:
        """Wait while the queue is full, and repeat a write that failed. Call it before queueing."""
        self._refuse_if_behind()
        if self._is_stuck():
            self._unstick()

    def _is_stuck(self) -> bool:
        return self._has_failed or self.pending_bytes >= MOST_PENDING_BYTES

    @sheltered
    def _unstick(self) -> None:
        with self._turn:
            if self._is_stuck():
                self._write_pending()

    def put(self, table: str, block: torch.Tensor, notes: Rows | None = None) -> None:
        """Queue `notes`, and a copy of what `records.pack` made.

        It neither waits for the store nor fails. If it is interrupted, all is queued or nothing.
        """
        stream = torch.cuda.current_stream(block.device) if block.is_cuda else None
        self._put(table, block, notes or {}, stream)

    @sheltered
    def _put(self, table: str, block: torch.Tensor, notes: Rows, stream: Any) -> None:
        with self._lock, torch.cuda.stream(stream) if stream else nullcontext():
            self._queue(table, notes)
            for part in block.split(max(_STAGING_BYTES // block.shape[1], 1)):
                while (buffer := self._pool.borrow()) is None:
                    self._collect(wait=True)
                try:
                    self._staged.append((table, buffer, buffer.fill(part)))
                except BaseException:
                    buffer.wait()
                    self._pool.give_back(buffer)
                    raise
                self._waiting_bytes += part.numel() + len(part) * _BYTES_PER_ENTRY
                self._collect(wait=False)
            self._wake_writer()

    @sheltered
    def can_delete(self) -> bool:
        with reporting(self.store, "open"):
            return self.driver.can_delete()

    @sheltered
    def delete(self, table: str, keys: Sequence[bytes], notes: Rows | None = None) -> None:
        """Queue `notes`, and the removal of `keys`, as `put` does. Ask `can_delete` first."""
        with self._lock:
            self._collect(wait=True)
            self._queue(table, {**(notes or {}), **dict.fromkeys(keys)})
            self._waiting_bytes += len(keys) * _BYTES_PER_ENTRY
            # The files of earlier checkpoints hold these rows, and no later one may share them.
            self.journals.pop(table, None)
            self._wake_writer()

    def _wake_writer(self) -> None:
        """With the lock held."""
        _unfinished.add(self)
        if self._waiting_bytes >= MOST_PENDING_BYTES // 2:
            self._hurry.set()
        if self._writer is None and not self._has_failed:
            writer = threading.Thread(None, self._keep_writing, "mc-modules-write", daemon=False)
            with suppress(RuntimeError):  # Python is exiting, and a flush is still to come
                writer.start()
                self._writer = writer

    @sheltered
    def write_now(self, table: str, rows: Rows) -> None:
        """Write past the queue, for keys that are not in it."""
        with self._turn, reporting(self.store, "write to"):
            self._needs_flush = True
            self.store.write(table, rows)
        with self._lock:
            self._tell_reads(table, rows)

    @sheltered
    def rewrite(self, table: str, keys: Sequence[bytes], change: Callable[[Rows], Rows]) -> None:
        """Write what `change` makes of the store's values, with no write of ours in between.

        Reads that have already fetched the table's values fetch them again.
        """
        with self._lock:
            for read in self._reads:
                if read.table == table:
                    read.future = None
        with self._turn:
            if rows := change(Read(self.store, table, keys).from_store()):
                with reporting(self.store, "write to"):
                    self._needs_flush = True
                    self.store.write(table, rows)

    @sheltered
    def clear(self, table: str, notes: Sequence[bytes]) -> None:
        """Make every id of a table gone from the store, and keep the keys `notes`."""
        with self._turn, reporting(self.store, "clear"):
            self._needs_flush = True
            self.driver.clear(table, notes)

    @sheltered
    def forget(self, table: str) -> None:
        """A table's contents are being replaced: drop its queue, and have its reads ask again."""
        with self._turn, self._lock:
            self._collect(wait=True)
            for by_table in (self._waiting, self._writing, self.journals):
                by_table.pop(table, None)
            for read in self._reads:
                if read.table == table:
                    read.future, read.newer = None, {}

    @sheltered
    def drain(self) -> None:
        """Return once the store has acknowledged every row that was queued before."""
        with self._turn:
            self._write_pending()
        if self._writer is not None:
            self._hurry.set()  # it has nothing left to linger for

    @sheltered
    def flush(self) -> None:
        """Drain, and have the store make its rows durable."""
        self._refuse_if_behind()
        self.drain()
        with self._turn, reporting(self.store, "flush"):
            if self._needs_flush:
                self.store.flush()
                self._needs_flush = False

    @sheltered
    def close(self) -> None:
        """Release the threads and the store, after a flush."""
        if (writer := self._writer) is not None:
            self._hurry.set()
            writer.join()
        self._readers.shutdown(cancel_futures=True)
        with reporting(self.store, "close"):
            self.store.close()

    def flush_at_exit(self) -> None:
        """The writer has finished. What it left failed earlier, and gets a last try."""
        if (self.pending_bytes or self._needs_flush) and not self._has_given_up:
            try:
                self.flush()
            except StoreError as error:
                self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self._has_given_up = True
        log.error("The process is exiting, and its unwritten rows are lost. %s", error)

    def before_fork(self) -> None:
        """The child reads from the store alone, so the store needs every row."""
        if self.pending_bytes and not self._has_failed:
            with suppress(StoreError):  # the parent's next step raises it
                self.drain()

    def after_fork_in_child(self) -> None:
        """The child has none of the threads, and the queued rows are its parent's to write."""
        self._is_behind |= self.pending_bytes > 0
        self._start_afresh()
        _unfinished.discard(self)

    def _refuse_if_behind(self) -> None:
        if self._is_behind:
            raise StoreError(
                f"This process was forked while its parent had rows left to write to the store "
                f"{self.store}, so it would read old ones. Call flush() before forking."
            )

    def _collect(self, wait: bool) -> None:
        """With the lock held: move rows out of their staging buffers, oldest first."""
        while self._staged and (wait or self._staged[0][1].is_complete()):
            table, buffer, block = self._staged[0]
            buffer.wait()
            rows = split(block.numpy())
            self._queue(table, rows)
            if (journal := self.journals.get(table)) is not None:
                journal.note(rows)
            self._staged.popleft()
            self._pool.give_back(buffer)

    def _queue(self, table: str, changes: Mapping[bytes, bytes | None]) -> None:
        if changes:
            self._waiting.setdefault(table, {}).update(changes)
            self._tell_reads(table, changes)

    def _tell_reads(self, table: str, rows: Mapping[bytes, bytes | None]) -> None:
        for read in self._reads:
            if read.table == table:
                read.notice(rows)

    def _write_pending(self) -> None:
        """With the turn held."""
        with self._lock:
            self._collect(wait=True)
            for table, rows in self._waiting.items():
                # A new dict: a store that failed may still hold on to the old one.
                earlier = self._writing.get(table)
                self._writing[table] = earlier | rows if earlier else rows
            self._writing_bytes += self._waiting_bytes
            self._waiting, self._waiting_bytes = {}, 0
        try:
            for table, rows in list(self._writing.items()):
                self._write(table, rows)
                with self._lock:
                    del self._writing[table]
        finally:
            with self._lock:
                self._has_failed = bool(self._writing)
                if not self._writing:
                    self._writing_bytes = 0
                    if not self._waiting_bytes:
                        _unfinished.discard(self)

    def _write(self, table: str, changes: Changes) -> None:
        values: Any = changes
        if gone := [key for key, value in changes.items() if value is None]:
            values = {key: value for key, value in changes.items() if value is not None}
        try:
            with reporting(self.store, "write to"):
                self._needs_flush = True
                if values:
                    self.store.write(table, values)
                if gone:
                    self.driver.delete(table, gone)
        except StoreError as error:
            count = sum(len(key) == KEY_BYTES for rows in self._writing.values() for key in rows)
            raise StoreError(
                f"{error} {count:,} rows are kept in memory: mend the store, then call flush()."
            ) from error.__cause__

    def _linger(self) -> None:
        deadline = time.monotonic() + _LINGER_SECONDS
        while threading.main_thread().is_alive() and time.monotonic() < deadline:
            if self._hurry.wait(_EXIT_POLL_SECONDS):
                break
        self._hurry.clear()

    def _keep_writing(self) -> None:
        while True:
            self._linger()
            try:
                with self._turn:
                    if not self._has_failed:
                        self._write_pending()
            except Exception as error:  # the next step or flush tries again, and raises
                self._has_failed = True
                if threading.main_thread().is_alive():
                    log.warning("%s", error)
                else:
                    self._give_up(error)
            with self._lock:
                if self._has_failed or not self._waiting_bytes:
                    self._writer = None
                    return
