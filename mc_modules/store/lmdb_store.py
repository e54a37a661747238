"""A store in a folder: one LMDB environment, with a named database for each table."""

import fcntl
import os
import shutil
import socket
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice, takewhile
from typing import IO, Any

from xxhash import xxh3_64_hexdigest

from ..files import local_path
from . import lmdb_file
from .base import NAMESPACE, Store, StoreError, client_library, reporting
from .drivers import Driver, driver_of
from .keys import Items, Share
from .ledger import FIXED_KEYS, PART_PREFIX
from .worker import off_main_thread, unforked

_LARGEST_DEFAULT_SIZE = 1 << 42
_MOST_TABLES = _MOST_READERS = 1024
_SCAN_ROWS = 4096
# Keys of the main database. Each table has one of the second kind, so that the loss of its own name
# shows. In format version 2 it holds the number of the table's keys.
_FLUSHED_KEY, _TABLE_KEY = b"mc-modules flushed", b"mc-modules count:"


class LmdbStore(Store):
    """What `store="some/folder"` makes. The processes of one machine can share a folder.

    Args:
        folder: Created if it is missing. It must be on a local disk.
        max_bytes: The most that the store may grow to. By default its disk's size, up to 4 TiB.
    """

    def __init__(self, folder: str | os.PathLike[str], *, max_bytes: int | None = None) -> None:
        if not os.fspath(folder):
            raise ValueError("The store's folder is an empty string. Name one.")
        if max_bytes is not None and (not isinstance(max_bytes, int) or max_bytes < 1 << 16):
            raise ValueError(f"max_bytes must be an integer of 65,536 or more, not {max_bytes!r}.")
        self.folder = os.path.abspath(local_path(folder, "An LMDB store's folder"))
        self._max_bytes = max_bytes
        self._opened: Environment | None = None
        self._release: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None, "_release": None}

    def __str__(self) -> str:
        return self.folder

    @off_main_thread
    def read(self, table: str, keys: Sequence[bytes]) -> list[bytes | None]:
        with _using(self) as environment, environment.reading(table) as transaction:
            return list(map(transaction.get, keys)) if transaction else [None] * len(keys)

    @off_main_thread
    def write(self, table: str, values: Mapping[bytes, bytes]) -> int:
        keys = sorted(values)  # so that each page is visited once
        with _using(self, to_write=True) as environment, environment.writing(table) as transaction:
            before = environment.entries(transaction, table)
            transaction.cursor().putmulti(zip(keys, map(values.__getitem__, keys), strict=True))
            return environment.entries(transaction, table) - before

    @off_main_thread
    def delete(self, table: str, keys: Sequence[bytes]) -> None:
        with _using(self, to_write=True) as environment, environment.writing(table) as transaction:
            for key in sorted(keys):
                transaction.delete(key)

    def scan(self, table: str) -> Iterator[tuple[bytes, bytes]]:
        start = b""
        while items := _items_from(self, table, start):
            yield from items.items()
            start = next(reversed(items)) + b"\0"

    @off_main_thread
    def flush(self) -> None:
        if self._opened is None or self._opened.read_only:
            return
        # LMDB keeps the roots of the last two commits, and a flipped bit can make it pick the
        # older. After a commit that changes no table, both have every row.
        with _using(self, to_write=True) as environment:
            with environment.writing(None) as transaction:
                lmdb_file.extend_to_last_page(self.folder, environment.lmdb)
                transaction.put(_FLUSHED_KEY, b"")
            environment.lmdb.sync(True)

    @off_main_thread
    def close(self) -> None:
        with unforked:
            if self._release is not None:
                self._release()
            self._opened = self._release = None

    @off_main_thread
    def grow(self, max_bytes: int) -> None:
        """Raise the size limit, so that a flush that met it can succeed. Call it on every rank."""
        with _using(self) as environment:
            if not isinstance(max_bytes, int) or max_bytes < environment.size:
                raise ValueError(
                    f"max_bytes must be {environment.size:,} or more, not {max_bytes!r}."
                )
            environment.lmdb.set_mapsize(max_bytes)
            environment.size = self._max_bytes = max_bytes


class Environment:
    """One folder. LMDB's locks break if a process opens it twice, so all stores share this."""

    def __init__(self, folder: str, size: int, read_only: bool) -> None:
        self.size, self.read_only = size, read_only or not os.access(folder, os.W_OK)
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
        self._databases: dict[str | None, Any] = {None: self.lmdb.open_db()}

    def names_after(self, prefix: bytes) -> list[str]:
        """The rest of those keys of the main database that have a `prefix`."""
        with self.lmdb.begin() as transaction:
            return [name[len(prefix) :].decode() for name in _keys_with(transaction, prefix)]

    @contextmanager
    def reading(self, table: str | None) -> Iterator[Any]:
        """A transaction in a table, or in the main database; None if there is no such table."""
        if table not in self._databases and table in self.names_after(NAMESPACE.encode()):
            self._databases[table] = self.lmdb.open_db(f"{NAMESPACE}{table}".encode())
        if table not in self._databases:
            yield None
            return
        with self.lmdb.begin(self._databases[table]) as transaction:
            yield transaction

    @contextmanager
    def writing(self, table: str | None) -> Iterator[Any]:
        self.lmdb.reader_check()  # the slots of killed readers keep pages from reuse
        try:
            if table not in self._databases:
                self._databases[table] = self.lmdb.open_db(f"{NAMESPACE}{table}".encode())
                with self.lmdb.begin(write=True) as transaction:
                    transaction.put(_TABLE_KEY + str(table).encode(), b"", overwrite=False)
            with self.lmdb.begin(self._databases[table], write=True) as transaction:
                yield transaction
        except client_library("lmdb").MapFullError:
            raise OSError(
                f"it is full, at its max_bytes of {self.size:,}; see LmdbStore.grow"
            ) from None

    def entries(self, transaction: Any, table: str) -> int:
        return transaction.stat(self._databases[table])["entries"]

    def empty(self, transaction: Any, table: str) -> None:
        transaction.drop(self._databases[table], delete=False)


_environments: dict[Hashable, Environment] = {}


def _open(store: LmdbStore, size: int, read_only: bool) -> Environment:
    """The first to open a folder decides its size."""
    environment = _environments.get(lmdb_file.file_identity(store.folder))
    if environment is not None and environment.process != os.getpid():
        environment.lmdb.close()  # only this process's copy of the parent's
        environment = None
    if environment is None:
        environment = Environment(store.folder, size, read_only)
        _environments[environment.identity] = environment
    environment.users += 1
    store._opened, store._release = environment, weakref.finalize(store, _leave, environment)
    store._release.atexit = False  # the last flush comes at exit
    return environment


def _leave(environment: Environment) -> None:
    with unforked:
        environment.users -= 1
        if environment.process == os.getpid() and not environment.users:
            _environments.pop(environment.identity).lmdb.close()


@contextmanager
def _using(store: LmdbStore, to_write: bool = False) -> Iterator[Environment]:
    with unforked:
        environment = store._opened
        if environment is None or environment.process != os.getpid():
            client_library("lmdb")
            with reporting(store, "open"):
                lmdb_file.create_if_missing(store.folder)
                size = min(shutil.disk_usage(store.folder).total, _LARGEST_DEFAULT_SIZE)
                environment = _open(store, store._max_bytes or size, read_only=False)
        # LMDB would go on writing to the open file, which nobody could open again.
        if to_write and environment.identity != lmdb_file.file_identity(store.folder):
            raise StoreError(f"The store {store} was deleted or moved while in use. Put it back.")
        yield environment


@contextmanager
def looking_at(folder: str) -> Iterator["LmdbDriver"]:
    """The store in `folder`, to read from. Creates nothing."""
    with unforked:  # held throughout, so that no writer is handed a read-only environment
        _open(store := LmdbStore(folder), 0, read_only=True)
        try:
            yield LmdbDriver(store)
        finally:
            store.close()


def _keys_with(transaction: Any, prefix: bytes) -> list[bytes]:
    cursor = transaction.cursor()
    keys = cursor.iternext(values=False) if cursor.set_range(prefix) else ()
    return list(takewhile(lambda key: key.startswith(prefix), keys))


def _notes_in(transaction: Any) -> Items:
    keys = (*FIXED_KEYS, *_keys_with(transaction, PART_PREFIX))
    return {key: value for key in keys if (value := transaction.get(key)) is not None}


@off_main_thread
def _items_from(store: LmdbStore, table: str, start: bytes) -> Items:
    """The next few. While a transaction is open no page is reused, so each is short."""
    with _using(store) as environment, environment.reading(table) as transaction:
        if not transaction or not (cursor := transaction.cursor()).set_range(start):
            return {}
        keys = list(items := dict(islice(cursor, _SCAN_ROWS)))
        if keys[0] < start or keys != sorted(keys) or not all(map(cursor.set_key, keys)):
            raise OSError("some of its keys cannot be found, so it is damaged")
        return items


@driver_of.register(LmdbStore)
class LmdbDriver(Driver):
    store: LmdbStore
    has_locks = True

    def __init__(self, store: LmdbStore) -> None:
        super().__init__(store)
        self.is_plain = type(store) is LmdbStore
        self._locks: dict[str, IO[bytes]] = {}

    def place(self) -> str:
        return f"{socket.gethostname()}:{self.store.folder}"

    def identity(self) -> Hashable:
        with _using(self.store) as environment:
            return environment.identity

    def lock(self, table: str, is_first: bool) -> bool:
        """The system lets go of it when its process ends, in whatever way."""
        if table not in self._locks:
            path = os.path.join(self.store.folder, f"{xxh3_64_hexdigest(table.encode())}.lock")
            file = os.fdopen(os.open(path, os.O_RDONLY | os.O_CREAT, 0o666), "rb")
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if is_first else fcntl.LOCK_SH)
            except BlockingIOError:
                file.close()
                return False
            fcntl.flock(file, fcntl.LOCK_SH)
            self._locks[table] = file
        return True

    def unlock(self, table: str) -> None:
        if table in self._locks:
            self._locks.pop(table).close()

    def can_delete(self) -> bool:
        with _using(self.store) as environment:
            return not environment.read_only and super().can_delete()

    def count(self, table: str) -> int | None:
        with _using(self.store) as environment, environment.reading(table) as transaction:
            if not (self.is_plain and transaction):
                return None
            return environment.entries(transaction, table) - len(_notes_in(transaction))

    def count_of_version_2(self, table: str) -> int:
        with _using(self.store) as environment, environment.reading(None) as transaction:
            keys = transaction.get(_TABLE_KEY + table.encode()) if self.is_plain else None
        notes = len(self.read(table, FIXED_KEYS))
        return max(int.from_bytes(keys or b"", "little", signed=True) - notes, 0)

    def clear(self, table: str, share: Share) -> None:
        if not self.is_plain:
            return super().clear(table, share)
        with _using(self.store, to_write=True) as opened, opened.writing(table) as transaction:
            notes = _notes_in(transaction)
            opened.empty(transaction, table)
            transaction.cursor().putmulti(notes.items())

    def tables(self) -> list[str]:
        """The names of the tables that the folder holds."""
        with _using(self.store) as environment:
            return environment.names_after(NAMESPACE.encode())

    def damage(self) -> str | None:
        """LMDB trusts its pages, and a broken one can end the process. This looks at them first."""
        with _using(self.store) as environment:
            if finding := lmdb_file.broken_page(self.store.folder, environment.lmdb):
                return finding
            lost = set(environment.names_after(_TABLE_KEY)) - set(self.tables())
        return f"it has lost the tables {sorted(lost)}" if lost else None
