"""A store in a folder: one LMDB environment, with a named database for each table."""

import fcntl
import os
import shutil
import socket
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from typing import IO, TYPE_CHECKING

from xxhash import xxh3_64_hexdigest

from ..files import local_path
from .base import Store, StoreError, reporting
from .drivers import Driver
from .io_thread import fork_lock, off_main_thread
from .keys import Items, PartitionRange
from .ledger import ENTRY_PREFIX, FIXED_KEYS
from .lmdb_environment import TABLE_KEY, Environment, create_if_missing, file_identity, keys_with

if TYPE_CHECKING:
    from lmdb import Transaction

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
        self.folder = os.path.abspath(local_path(folder, "An LMDB store's folder"))
        self._max_bytes = max_bytes
        self._opened: Environment | None = None
        self._release: weakref.finalize | None = None

    def __getstate__(self) -> dict[str, object]:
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
        if self._opened is not None and not self._opened.read_only:
            with _using(self, to_write=True) as environment:
                environment.flush(self.folder)

    @off_main_thread
    def close(self) -> None:
        with fork_lock:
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
            environment.resize(max_bytes)
            self._max_bytes = max_bytes


# These are no methods, so that no name can collide with one in a user's subclass.
def _open(store: LmdbStore, size: int, read_only: bool) -> Environment:
    store._opened = Environment.acquire(store.folder, size, read_only)
    store._release = weakref.finalize(store, store._opened.release)
    store._release.atexit = False  # the last flush comes at exit
    return store._opened


@contextmanager
def _using(store: LmdbStore, to_write: bool = False) -> Iterator[Environment]:
    with fork_lock:
        environment = store._opened
        if environment is None or environment.process != os.getpid():
            with reporting(store, "open"):
                create_if_missing(store.folder)
                size = min(shutil.disk_usage(store.folder).total, _LARGEST_DEFAULT_SIZE)
                environment = _open(store, store._max_bytes or size, read_only=False)
        # LMDB would go on writing to the open file, which nobody could open again.
        if to_write and environment.identity != file_identity(store.folder):
            raise StoreError(f"The store {store} was deleted or moved while in use. Put it back.")
        yield environment


@contextmanager
def opened_to_read(folder: str) -> Iterator[tuple[LmdbStore, Environment]]:
    """Creates nothing. The lock is held throughout, lest a writer get a read-only environment."""
    with fork_lock, closing(LmdbStore(folder)) as store:
        yield store, _open(store, 0, read_only=True)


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


def _metadata_in(transaction: "Transaction[bytes]") -> Items:
    keys = (*FIXED_KEYS, *keys_with(transaction, ENTRY_PREFIX))
    return {key: value for key in keys if (value := transaction.get(key)) is not None}


class LmdbDriver(Driver):
    store: LmdbStore
    has_locks, built_in = True, LmdbStore
    _lock_file: IO[bytes] | None = None

    def place(self) -> str:
        return f"{socket.gethostname()}:{self.store.folder}"

    def identity(self) -> Hashable:
        """Once a store is closed, its file may move, or another file may get its number."""
        if (environment := self.store._opened) is not None:
            return environment.identity
        return file_identity(self.store.folder) or super().identity()

    def open(self) -> None:
        with _using(self.store):
            pass

    def lock(self, is_first: bool) -> bool:
        """The system lets go of it when its process ends, in whatever way."""
        if self._lock_file is None:
            path = os.path.join(self.store.folder, f"{xxh3_64_hexdigest(self.table.encode())}.lock")
            file = os.fdopen(os.open(path, os.O_RDONLY | os.O_CREAT, 0o666), "rb")
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if is_first else fcntl.LOCK_SH)
            except BlockingIOError:
                file.close()
                return False
            fcntl.flock(file, fcntl.LOCK_SH)
            self._lock_file = file
        return True

    def unlock(self) -> None:
        if self._lock_file is not None:
            self._lock_file.close()
            self._lock_file = None

    def can_delete(self) -> bool:
        with _using(self.store) as environment:
            return not environment.read_only and super().can_delete()

    def clear(self, share: PartitionRange) -> None:
        if not self._is_built_in:
            return super().clear(share)
        with _using(self.store, to_write=True) as opened, opened.writing(self.table) as transaction:
            metadata = _metadata_in(transaction)
            transaction.drop(opened.databases[self.table], delete=False)
            transaction.cursor().putmulti(metadata.items())

    def count(self) -> int | None:
        with _using(self.store) as environment, environment.reading(self.table) as transaction:
            if not (self._is_built_in and transaction):
                return None
            return environment.entries(transaction, self.table) - len(_metadata_in(transaction))

    def count_of_version_2(self) -> int:
        with _using(self.store) as environment, environment.reading(None) as transaction:
            if not (self._is_built_in and transaction):
                return 0
            keys = transaction.get(TABLE_KEY + self.table.encode(), b"")
        return max(int.from_bytes(keys, "little", signed=True) - len(self.read(FIXED_KEYS)), 0)
