"""An LMDB folder as this process has it open: its data file, its databases and its transactions."""

import importlib.util
import os
import subprocess
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from typing import TYPE_CHECKING

from .base import NAMESPACE, StoreError, client_library
from .io_thread import fork_lock

if TYPE_CHECKING:
    from lmdb import Transaction, _Database

_MOST_TABLES = _MOST_READERS = 1024
# Keys of the main database. Each table has one of the second kind, so that the loss of its own name
# shows. In format version 2 it holds the number of the table's keys.
_FLUSHED_KEY, TABLE_KEY = b"mc-modules flushed", b"mc-modules count:"

# A compacting copy reads every page that is in use, and no other.
_READ_EVERY_PAGE = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
sys.path[:] = sys.argv[3:]
import lmdb
with lmdb.open(sys.argv[1], readonly=True, lock=sys.argv[2] == "True", map_size=0) as folder:
    folder.copyfd(os.open(os.devnull, os.O_WRONLY), compact=True)
"""


def _data_file(folder: str) -> str:
    return os.path.join(folder, "data.mdb")


def file_identity(folder: str) -> tuple[int, int] | None:
    """Not the path: a folder can have several, and be deleted and made again."""
    try:
        status = os.stat(_data_file(folder))
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_dev, status.st_ino


def create_if_missing(folder: str) -> None:
    """The file appears with its first pages, so an empty one can only be a truncated one."""
    lmdb = client_library("lmdb")
    os.makedirs(folder, exist_ok=True)
    if file_identity(folder) is not None or not os.access(folder, os.W_OK):
        return
    draft = os.path.join(folder, f"{uuid.uuid4().hex}.tmp")
    try:
        with lmdb.open(draft, 1 << 16, subdir=False, lock=False) as new:
            new.sync(True)
        with suppress(OSError):  # another rank was first; or there are no links, and LMDB makes it
            os.link(draft, _data_file(folder))
    finally:
        with suppress(FileNotFoundError):
            os.remove(draft)


def keys_with(transaction: "Transaction[bytes]", prefix: bytes) -> list[bytes]:
    cursor = transaction.cursor()
    keys = cursor.iternext(values=False) if cursor.set_range(prefix) else ()
    return list(takewhile(lambda key: key.startswith(prefix), keys))


class Environment:
    """LMDB's locks break if a process opens a folder twice, so all of its stores share this.

    They may know the folder by different names. Use it only while holding `fork_lock`.
    """

    def __init__(self, folder: str, size: int, read_only: bool) -> None:
        self.size, self.read_only = size, read_only or not os.access(folder, os.W_OK)
        if file_identity(folder) is not None and not os.path.getsize(_data_file(folder)):
            raise _truncated(folder, "no bytes")  # LMDB would take it for a new store
        self._lmdb = client_library("lmdb").open(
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
            self._refuse_if_truncated(folder)
        except BaseException:
            self._lmdb.close()
            raise
        self.identity, self.process, self._users = file_identity(folder), os.getpid(), 0
        self.databases: dict[str | None, _Database] = {None: self._lmdb.open_db()}

    @classmethod
    def acquire(cls, folder: str, size: int, read_only: bool) -> "Environment":
        """The first to open a folder decides its size."""
        environment = _environments.get(file_identity(folder))
        if environment is not None and environment.process != os.getpid():
            environment._lmdb.close()  # only this process's copy of the parent's
            environment = None
        if environment is None:
            environment = cls(folder, size, read_only)
            _environments[environment.identity] = environment
        environment._users += 1
        return environment

    def release(self) -> None:
        with fork_lock:
            self._users -= 1
            if self.process == os.getpid() and not self._users:
                del _environments[self.identity]
                self._lmdb.close()

    def tables(self, prefix: bytes = NAMESPACE.encode()) -> list[str]:
        """Those that have a key with this `prefix` in the main database."""
        with self._lmdb.begin() as transaction:
            return [name[len(prefix) :].decode() for name in keys_with(transaction, prefix)]

    @contextmanager
    def reading(self, table: str | None) -> Iterator["Transaction[bytes] | None"]:
        """A transaction in a table, or in the main database; None if there is no such table."""
        if table not in self.databases and table in self.tables():
            self.databases[table] = self._lmdb.open_db(f"{NAMESPACE}{table}".encode())
        if table not in self.databases:
            yield None
            return
        with self._lmdb.begin(self.databases[table]) as transaction:
            yield transaction

    @contextmanager
    def writing(self, table: str | None) -> Iterator["Transaction[bytes]"]:
        self._lmdb.reader_check()  # the slots of killed readers keep pages from reuse
        try:
            if table not in self.databases:
                self.databases[table] = self._lmdb.open_db(f"{NAMESPACE}{table}".encode())
                with self._lmdb.begin(write=True) as transaction:
                    transaction.put(TABLE_KEY + str(table).encode(), b"", overwrite=False)
            with self._lmdb.begin(self.databases[table], write=True) as transaction:
                yield transaction
        except client_library("lmdb").MapFullError:
            raise OSError(
                f"it is full, at its max_bytes of {self.size:,}; see LmdbStore.grow"
            ) from None

    def entries(self, transaction: "Transaction[bytes]", table: str) -> int:
        return transaction.stat(self.databases[table])["entries"]

    def resize(self, size: int) -> None:
        self._lmdb.set_mapsize(size)
        self.size = size

    def flush(self, folder: str) -> None:
        # LMDB keeps the roots of the last two commits, and a flipped bit can make it pick the
        # older. After a commit that changes no table, both have every row.
        with self.writing(None) as transaction:
            if os.path.getsize(_data_file(folder)) < (needed := self._needed_bytes()):
                os.truncate(_data_file(folder), needed)  # or the next to open it would read it all
            transaction.put(_FLUSHED_KEY, b"")
        self._lmdb.sync(True)

    def damage(self, folder: str) -> str | None:
        """LMDB trusts its pages, and a broken one can end the process. Py-lmdb 3 can check them."""
        if importlib.util.find_spec("lmdb.verify") is not None:
            with self._lmdb.begin():  # so that no writer reuses a page meanwhile
                if finding := next(iter(client_library("lmdb.verify").verify(folder)), None):
                    return finding
        lost = set(self.tables(TABLE_KEY)) - set(self.tables())
        return f"it has lost the tables {sorted(lost)}" if lost else None

    def _needed_bytes(self) -> int:
        return (self._lmdb.info()["last_pgno"] + 1) * self._lmdb.stat()["psize"]

    def _refuse_if_truncated(self, folder: str) -> None:
        """Reading a page that the file lacks would end the process.

        LMDB does not write last pages that are free, so a short file may yet be whole. Only reading
        it can tell, which a child process does.
        """
        needed, held = self._needed_bytes(), os.path.getsize(_data_file(folder))
        if held >= needed:
            return
        locks = str(self._lmdb.flags()["lock"])
        command = [sys.executable, "-c", _READ_EVERY_PAGE, folder, locks, *map(str, sys.path)]
        if (
            held % self._lmdb.stat()["psize"]
            or subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode
        ):
            raise _truncated(folder, f"{held:,} of its {needed:,} bytes")


_environments: dict[tuple[int, int] | None, Environment] = {}  # by `file_identity`


def _truncated(folder: str, held: str) -> StoreError:
    return StoreError(f"The store {folder} is truncated: data.mdb has {held}. Copy it again.")
