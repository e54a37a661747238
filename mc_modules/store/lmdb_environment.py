"""The LMDB folders that this process has open. Call all of it off the main thread."""

import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from . import lmdb_file
from .base import NAMESPACE, client_library
from .shelter import sheltered

_MOST_TABLES = 1024
_MOST_READERS = 1024
_SCAN_ROWS = 4096
# Keys of the main database, beside the names of the tables.
_FLUSHED_KEY, _COUNT_KEY = b"mc-modules flushed", b"mc-modules count:"
# A signal handler can keep a fork from opening the gate again, or wait for a call at the gate.
_LONGEST_FORK_SECONDS = 10.0


def paged(
    items_from: Callable[[bytes], list[tuple[bytes, bytes]]],
) -> Iterator[tuple[bytes, bytes]]:
    """All items, given a function for the next few from a key on."""
    start = b""
    while items := items_from(start):
        if items[-1][0] < start:  # or this would never end
            raise OSError("its keys are out of order, so it is damaged")
        yield from items
        start = items[-1][0] + b"\0"


class Environment:
    """One folder, with a named database for each table."""

    def __init__(self, folder: str, size: int, read_only: bool) -> None:
        self.folder, self.size = folder, size
        self.read_only = read_only or not os.access(folder, os.W_OK)
        lmdb_file.refuse_if_empty(folder)
        self.lmdb = client_library("lmdb").open(
            folder,
            map_size=size,
            max_dbs=_MOST_TABLES,
            max_readers=_MOST_READERS,
            max_spare_txns=0,
            readahead=False,
            readonly=self.read_only,
            create=False,
            lock=not self.read_only or os.access(os.path.join(folder, "lock.mdb"), os.W_OK),
            metasync=False,  # a power cut may undo the last batch, but corrupts nothing
        )
        try:
            lmdb_file.refuse_if_truncated(folder, self.lmdb)
        except BaseException:
            self.lmdb.close()
            raise
        self.identity, self.process, self.users = lmdb_file.file_identity(folder), os.getpid(), 0
        self._main = self.lmdb.open_db()
        self._databases: dict[str, Any] = {}
        # py-lmdb can deadlock if one thread opens a database while another has a write under way.
        self._turn = threading.Lock()
        if not self.read_only:
            self.lmdb.reader_check()  # the slots of killed processes keep pages from reuse

    def tables(self) -> list[str]:
        return self._names_after(NAMESPACE.encode())

    def lost_tables(self) -> list[str]:
        """Those that were written, and are not there."""
        return sorted(set(self._names_after(_COUNT_KEY)) - set(self.tables()))

    def _names_after(self, prefix: bytes) -> list[str]:
        with self.lmdb.begin() as transaction:
            names = transaction.cursor().iternext(values=False)
            return [name[len(prefix) :].decode() for name in names if name.startswith(prefix)]

    def count(self, table: str) -> int:
        """The number of a table's keys."""
        database = self._database(table)
        with self.lmdb.begin(database) as transaction:
            return transaction.stat(database)["entries"]

    def missing(self, table: str) -> int:
        """How many keys have left a table other than by `delete` or `clear`."""
        database = self._database(table)
        with self.lmdb.begin(database) as transaction:
            held = transaction.stat(database)["entries"]
            return max(self._due(transaction, table, held) - held, 0)

    def _due(self, transaction: Any, table: str, default: int) -> int:
        count = transaction.get(_COUNT_KEY + table.encode(), db=self._main)
        return default if count is None else int.from_bytes(count, "little", signed=True)

    def read(self, table: str, keys: Sequence[bytes]) -> list[bytes | None]:
        if (database := self._database(table)) is None:
            return [None] * len(keys)
        with self.lmdb.begin(database) as transaction:
            return list(map(transaction.get, keys))

    def items_from(self, table: str, start: bytes) -> list[tuple[bytes, bytes]]:
        """The next few items. While a transaction is open no page is reused, so each is short."""
        if (database := self._database(table)) is None:
            return []
        with self.lmdb.begin(database) as transaction:
            cursor = transaction.cursor()
            return list(islice(cursor, _SCAN_ROWS)) if cursor.set_range(start) else []

    def scan_all(self, table: str) -> Iterator[tuple[bytes, bytes]]:
        return paged(lambda start: self.items_from(table, start))

    def write(self, table: str, values: Mapping[bytes, bytes]) -> None:
        keys = sorted(values)  # so that each page is visited once
        with self._changing(table) as transaction:
            transaction.cursor().putmulti(zip(keys, map(values.__getitem__, keys), strict=True))

    def delete(self, table: str, keys: Sequence[bytes]) -> None:
        with self._changing(table) as transaction:
            for key in sorted(keys):
                transaction.delete(key)

    def clear(self, table: str, kept: Sequence[bytes]) -> None:
        database = self._database(table)
        with self._writing(database) as transaction:
            items = [(key, value) for key in kept if (value := transaction.get(key)) is not None]
            transaction.drop(database, delete=False)
            transaction.cursor().putmulti(items)
            self._set_due(transaction, table, len(items))

    def flush(self) -> None:
        # LMDB keeps the roots of the last two commits, and a flipped bit can make it pick the
        # older. After a commit that changes no table, both have every row.
        with self._writing(self._main) as transaction:
            lmdb_file.extend_to_last_page(self.folder, self.lmdb)
            transaction.put(_FLUSHED_KEY, b"")
        self.lmdb.sync(True)

    def _database(self, table: str) -> Any:
        """None if the folder is read-only and lacks the table."""
        if table not in self._databases:
            with self._turn:
                if table not in self._databases and (not self.read_only or table in self.tables()):
                    self._databases[table] = self.lmdb.open_db((NAMESPACE + table).encode())
        return self._databases.get(table)

    def _set_due(self, transaction: Any, table: str, count: int) -> None:
        value = count.to_bytes(8, "little", signed=True)
        transaction.put(_COUNT_KEY + table.encode(), value, db=self._main)

    @contextmanager
    def _changing(self, table: str) -> Iterator[Any]:
        """A write transaction that keeps count of the keys that the table should have."""
        database = self._database(table)
        with self._writing(database) as transaction:
            before = transaction.stat(database)["entries"]
            yield transaction
            added = transaction.stat(database)["entries"] - before
            self._set_due(transaction, table, self._due(transaction, table, before) + added)

    @contextmanager
    def _writing(self, database: Any) -> Iterator[Any]:
        try:
            with self._turn, self.lmdb.begin(database, write=True) as transaction:
                yield transaction
        except client_library("lmdb").MapFullError:
            raise OSError(
                f"it is full, at its max_bytes of {self.size:,}; see LmdbStore.grow"
            ) from None


class _Gate:
    """Any number of calls pass at once, but none while LMDB moves its mapping or a fork happens.

    A child must close its copy of an environment, and would wait for a call under way.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._calls = self._claims = 0
        self._closed_until = 0.0

    @contextmanager
    def passing(self) -> Iterator[None]:
        with self._changed:
            while self._claims or time.monotonic() < self._closed_until:
                self._changed.wait(1.0)
            self._calls += 1
        try:
            yield
        finally:
            with self._changed:
                self._calls -= 1
                self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._changed:
            self._claims += 1
            self._changed.wait_for(lambda: not self._calls)
            self._claims -= 1
            self._changed.notify_all()
            yield

    @sheltered
    def close_for(self, seconds: float) -> None:
        with self.alone():
            self._closed_until = time.monotonic() + seconds

    @sheltered
    def open(self) -> None:
        with self._changed:
            self._closed_until = 0.0
            self._changed.notify_all()


class _Registry:
    """LMDB's locks break if a process opens a folder twice, so stores share an environment."""

    def __init__(self) -> None:
        self._open: dict[Hashable, Environment] = {}
        self.make_locks()

    def make_locks(self) -> None:
        self.lock, self.gate = threading.RLock(), _Gate()
        self._is_used = False  # or a fork need not start the helper thread

    def before_fork(self) -> None:
        if self._is_used:
            self.gate.close_for(_LONGEST_FORK_SECONDS)

    def after_fork_in_parent(self) -> None:
        if self._is_used:
            self.gate.open()

    def acquire(self, folder: str, size: int, read_only: bool = False) -> Environment:
        """Call it with the lock held. The first to open a folder decides its size."""
        self._is_used = True
        environment = self._open.get(lmdb_file.file_identity(folder))
        if environment is not None and environment.process != os.getpid():
            environment.lmdb.close()  # only this process's copy of the parent's
            environment = None
        if environment is None:
            environment = Environment(folder, size, read_only)
            self._open[environment.identity] = environment
        environment.users += 1
        return environment

    @sheltered
    def release(self, environment: Environment) -> None:
        if environment.process != os.getpid():
            return
        with self.lock:
            environment.users -= 1
            if not environment.users:
                del self._open[environment.identity]
                environment.lmdb.close()


registry = _Registry()
os.register_at_fork(
    before=registry.before_fork,
    after_in_parent=registry.after_fork_in_parent,
    after_in_child=registry.make_locks,
)


@contextmanager
def looking_at(folder: str) -> Iterator[Environment]:
    """The environment in `folder`, to read from. Creates nothing."""
    with registry.lock:  # held throughout, so that no writer is handed a read-only environment
        environment = registry.acquire(folder, 0, read_only=True)
        try:
            yield environment
        finally:
            registry.release(environment)
