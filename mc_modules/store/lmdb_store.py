"""A store in a folder: one LMDB environment, with a named database for each table."""

import os
import shutil
import socket
import threading
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from .base import NAMESPACE, Store, StoreError, client_library, reporting

_MOST_TABLES = 1024
_MOST_READERS = 1024
_LARGEST_DEFAULT_SIZE = 1 << 42
_SCAN_ROWS = 4096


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
        self.folder, self._max_bytes = os.path.abspath(os.path.expanduser(folder)), max_bytes
        self._opened: _Environment | None = None
        self._release: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None, "_release": None}

    def __str__(self) -> str:
        return self.folder

    def read(self, table: str, keys: Sequence[bytes]) -> list[bytes | None]:
        with _registry.no_fork():
            return self._environment().read(table, keys)

    def write(self, table: str, values: Mapping[bytes, bytes]) -> None:
        with _registry.no_fork():
            self._refuse_if_deleted()
            self._environment().write(table, values)

    def scan(self, table: str) -> Iterator[tuple[bytes, bytes]]:
        start = b""
        # In short transactions: while one is open, no page is reused and the file only grows.
        while True:
            with _registry.no_fork():
                items = self._environment().items_from(table, start)
            if not items:
                return
            yield from items
            start = items[-1][0] + b"\0"

    def flush(self) -> None:
        with _registry.no_fork():
            if self._opened is not None and not self._environment().read_only:
                self._refuse_if_deleted()
                self._environment().lmdb.sync(True)

    def close(self) -> None:
        with _registry.lock:
            if self._release is not None:
                self._release()
            self._opened = self._release = None

    def grow(self, max_bytes: int) -> None:
        """Raise the size limit, so that a flush that met it can succeed. Call it on every rank."""
        environment = self._environment()
        if not isinstance(max_bytes, int) or max_bytes < environment.size:
            raise ValueError(f"max_bytes must be {environment.size:,} or more, not {max_bytes!r}.")
        _registry.pause()  # LMDB moves its mapping, so no call may be under way
        try:
            environment.lmdb.set_mapsize(max_bytes)
            environment.size = self._max_bytes = max_bytes
        finally:
            _registry.resume()

    def _identity(self) -> Hashable:
        return self._environment().identity

    def _place(self) -> str:
        return f"{socket.gethostname()}:{self.folder}"

    def _refuse_if_deleted(self) -> None:
        """LMDB would go on writing to the open file, which nobody could open again."""
        if self._environment().identity != _file_identity(self.folder):
            raise StoreError(f"The store {self} was deleted or moved while in use. Put it back.")

    def _environment(self) -> "_Environment":
        opened = self._opened
        if opened is not None and opened.process == os.getpid():
            return opened
        client_library("lmdb")
        with _registry.lock, reporting(self, "open"):
            if self._opened is None or self._opened.process != os.getpid():
                os.makedirs(self.folder, exist_ok=True)
                size = min(shutil.disk_usage(self.folder).total, _LARGEST_DEFAULT_SIZE)
                self._opened = _registry.acquire(self.folder, self._max_bytes or size)
                self._release = weakref.finalize(self, _registry.release, self._opened)
                self._release.atexit = False  # the last flush comes at exit
            return self._opened


def _file_identity(folder: str) -> tuple[int, int] | None:
    """Not the path: a folder can have several, and be deleted and made again."""
    try:
        status = os.stat(os.path.join(folder, "data.mdb"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_dev, status.st_ino


class _Environment:
    """A folder, as this process has it open."""

    def __init__(self, folder: str, size: int, read_only: bool) -> None:
        writable = os.access(folder, os.W_OK)
        locks = os.path.join(folder, "lock.mdb")
        self.read_only = read_only or not writable
        self.lmdb = client_library("lmdb").open(
            folder,
            map_size=size,
            max_dbs=_MOST_TABLES,
            max_readers=_MOST_READERS,
            max_spare_txns=0,
            readahead=False,
            readonly=self.read_only,
            create=False,
            lock=not self.read_only or os.access(locks, os.W_OK),
            metasync=False,  # a power cut may undo the last batch, but corrupts nothing
        )
        # Reading a page that the file lacks would end the process. It may lack a few free ones.
        needed = (self.lmdb.info()["last_pgno"] + 1) * self.lmdb.stat()["psize"]
        if (held := os.path.getsize(os.path.join(folder, "data.mdb"))) < needed * 15 / 16:
            self.lmdb.close()
            raise StoreError(
                f"The store {folder} is truncated: data.mdb has {held:,} of its {needed:,} bytes. "
                "Copy it again."
            )
        self.identity, self.process, self.users = _file_identity(folder), os.getpid(), 0
        self.size = size
        self._databases: dict[str, Any] = {}
        self._opening = threading.Lock()
        if not self.read_only:
            self.lmdb.reader_check()  # the slots of killed processes keep pages from reuse

    def database(self, table: str) -> Any:
        """None if the folder is read-only and lacks the table."""
        if table not in self._databases:
            with self._opening:
                if not self.read_only or table in self._tables():
                    self._databases[table] = self.lmdb.open_db((NAMESPACE + table).encode())
        return self._databases.get(table)

    def _tables(self) -> list[str]:
        prefix = NAMESPACE.encode()
        with self.lmdb.begin() as transaction:
            cursor, names = transaction.cursor(), []
            for name in cursor.iternext(values=False) if cursor.set_range(prefix) else ():
                if not name.startswith(prefix):
                    break
                names.append(name[len(prefix) :].decode())
        return names

    def read(self, table: str, keys: Sequence[bytes]) -> list[bytes | None]:
        if (database := self.database(table)) is None:
            return [None] * len(keys)
        with self.lmdb.begin(database) as transaction:
            return list(map(transaction.get, keys))

    def write(self, table: str, values: Mapping[bytes, bytes]) -> None:
        keys = sorted(values)  # so that each page is visited once
        try:
            with self.lmdb.begin(self.database(table), write=True) as transaction:
                pairs = zip(keys, map(values.__getitem__, keys), strict=True)
                transaction.cursor().putmulti(pairs)
        except client_library("lmdb").MapFullError:
            raise OSError(
                f"it is full, at its max_bytes of {self.size:,}; see LmdbStore.grow"
            ) from None

    def items_from(self, table: str, start: bytes) -> list[tuple[bytes, bytes]]:
        if (database := self.database(table)) is None:
            return []
        with self.lmdb.begin(database) as transaction:
            cursor = transaction.cursor()
            return list(islice(cursor, _SCAN_ROWS)) if cursor.set_range(start) else []

    def _count(self, table: str) -> int:
        """The number of keys."""
        database = self.database(table)
        with self.lmdb.begin(database) as transaction:
            return transaction.stat(database)["entries"]


class _Registry:
    """LMDB's locks break if a process opens a folder twice, so stores share an environment."""

    def __init__(self) -> None:
        self._open: dict[Hashable, _Environment] = {}
        self.make_locks()

    def make_locks(self) -> None:
        self.lock = threading.RLock()
        self._entry, self._quiet, self._calls = threading.Lock(), threading.Condition(), 0

    @contextmanager
    def no_fork(self) -> Iterator[None]:
        """A child must close its copy of an environment, and would wait for a call under way."""
        with self._entry, self._quiet:
            self._calls += 1
        try:
            yield
        finally:
            with self._quiet:
                self._calls -= 1
                self._quiet.notify_all()

    def pause(self) -> None:
        self._entry.acquire()
        with self._quiet:
            self._quiet.wait_for(lambda: not self._calls)
        self.lock.acquire()

    def resume(self) -> None:
        self.lock.release()
        self._entry.release()

    def acquire(self, folder: str, size: int, read_only: bool = False) -> _Environment:
        """Call it with the lock held. The first to open a folder decides its size."""
        environment = self._open.get(_file_identity(folder))
        if environment is not None and environment.process != os.getpid():
            environment.lmdb.close()  # only this process's copy of the parent's
            environment = None
        if environment is None:
            environment = _Environment(folder, size, read_only)
            self._open[environment.identity] = environment
        environment.users += 1
        return environment

    def release(self, environment: _Environment) -> None:
        if environment.process != os.getpid():
            return
        with self.lock:
            environment.users -= 1
            if not environment.users:
                del self._open[environment.identity]
                environment.lmdb.close()


_registry = _Registry()
os.register_at_fork(
    before=_registry.pause,
    after_in_parent=_registry.resume,
    after_in_child=_registry.make_locks,
)


@contextmanager
def looking_at(folder: str) -> Iterator[_Environment | None]:
    """The environment in `folder`, to read from, or None if there is none. Creates nothing."""
    if _file_identity(folder) is None or not os.path.getsize(os.path.join(folder, "data.mdb")):
        yield None
        return
    invalid = client_library("lmdb").InvalidError
    with _registry.lock:  # held throughout, so that no writer is handed a read-only environment
        try:
            environment = _registry.acquire(folder, 0, read_only=True)
        except invalid:
            yield None
            return
        try:
            yield environment
        finally:
            _registry.release(environment)
