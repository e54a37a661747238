"""A store in a folder: one LMDB environment, with a named database for each table."""

import os
import shutil
import socket
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ..files import local_path
from .base import Store, StoreError, client_library, reporting
from .drivers import Driver, driver_of
from .lmdb_environment import Environment, paged, registry
from .lmdb_file import create_if_missing, file_identity
from .shelter import sheltered

_LARGEST_DEFAULT_SIZE = 1 << 42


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

    @sheltered
    def read(self, table: str, keys: Sequence[bytes]) -> list[bytes | None]:
        with _using(self) as environment:
            return environment.read(table, keys)

    @sheltered
    def write(self, table: str, values: Mapping[bytes, bytes]) -> None:
        with _using(self, to_write=True) as environment:
            environment.write(table, values)

    @sheltered
    def delete(self, table: str, keys: Sequence[bytes]) -> None:
        with _using(self, to_write=True) as environment:
            environment.delete(table, keys)

    def scan(self, table: str) -> Iterator[tuple[bytes, bytes]]:
        return paged(lambda start: _items_from(self, table, start))

    @sheltered
    def flush(self) -> None:
        if self._opened is not None and not self._opened.read_only:
            with _using(self, to_write=True) as environment:
                environment.flush()

    @sheltered
    def close(self) -> None:
        with registry.lock:
            if self._release is not None:
                self._release()
            self._opened = self._release = None

    @sheltered
    def grow(self, max_bytes: int) -> None:
        """Raise the size limit, so that a flush that met it can succeed. Call it on every rank."""
        with registry.gate.alone():
            environment = _environment(self)
            if not isinstance(max_bytes, int) or max_bytes < environment.size:
                raise ValueError(
                    f"max_bytes must be {environment.size:,} or more, not {max_bytes!r}."
                )
            environment.lmdb.set_mapsize(max_bytes)
            environment.size = self._max_bytes = max_bytes


def _environment(store: LmdbStore) -> Environment:
    opened = store._opened
    if opened is not None and opened.process == os.getpid():
        return opened
    client_library("lmdb")
    with registry.lock, reporting(store, "open"):
        if store._opened is None or store._opened.process != os.getpid():
            create_if_missing(store.folder)
            size = min(shutil.disk_usage(store.folder).total, _LARGEST_DEFAULT_SIZE)
            store._opened = registry.acquire(store.folder, store._max_bytes or size)
            store._release = weakref.finalize(store, registry.release, store._opened)
            store._release.atexit = False  # the last flush comes at exit
        return store._opened


@contextmanager
def _using(store: LmdbStore, to_write: bool = False) -> Iterator[Environment]:
    with registry.gate.passing():
        environment = _environment(store)
        # LMDB would go on writing to the open file, which nobody could open again.
        if to_write and environment.identity != file_identity(store.folder):
            raise StoreError(f"The store {store} was deleted or moved while in use. Put it back.")
        yield environment


@sheltered
def _items_from(store: LmdbStore, table: str, start: bytes) -> list[tuple[bytes, bytes]]:
    with _using(store) as environment:
        return environment.items_from(table, start)


@driver_of.register(LmdbStore)
class _LmdbDriver(Driver):
    store: LmdbStore

    def place(self) -> str:
        return f"{socket.gethostname()}:{self.store.folder}"

    def identity(self) -> Hashable:
        with _using(self.store) as environment:
            return environment.identity

    def can_delete(self) -> bool:
        with _using(self.store) as environment:
            is_writable = not environment.read_only
        return is_writable and super().can_delete()

    def clear(self, table: str, notes: Sequence[bytes]) -> None:
        if type(self.store) is not LmdbStore:  # a subclass may keep its rows in another way
            return super().clear(table, notes)
        with _using(self.store, to_write=True) as environment:
            environment.clear(table, notes)
