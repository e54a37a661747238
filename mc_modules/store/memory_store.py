"""A store in this process's memory."""

import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, TypedDict

from . import io_thread
from .base import Store, StoreError
from .drivers import Driver
from .keys import Items

if TYPE_CHECKING:
    from .records import RowSet

_PICKLE_VERSION = 1


class _User(Protocol):
    def flush(self) -> None: ...


class _Pickled(TypedDict):
    version: int
    notes: dict[str, Items]  # each table's metadata
    rows: dict[str, list[tuple]]  # each table's `Records`, as plain tuples


class MemoryStore:
    """Keeps evicted rows as tensors in host memory. Sharded, each rank keeps its own ids.

    `mc_modules.checkpoint.save` saves them. A pickle or a deep copy has rows of its own.
    """

    def __init__(self) -> None:
        self.metadata = _Metadata()
        self.users: weakref.WeakSet[_User] = weakref.WeakSet()
        self._rows: dict[str, RowSet] = {}

    def __str__(self) -> str:
        return str(self.metadata)

    def rows(self, table: str) -> "RowSet":
        from .records import RowSet  # which needs PyTorch

        return self._rows.setdefault(table, RowSet())

    def __getstate__(self) -> _Pickled:
        def copy() -> _Pickled:
            metadata = {name: dict(items) for name, items in self.metadata.tables.items()}
            rows = {name: [*map(tuple, own.get(own.ids())[0])] for name, own in self._rows.items()}
            return {"version": _PICKLE_VERSION, "notes": metadata, "rows": rows}

        for user in list(self.users):  # which may come later in the same pickle
            user.flush()
        return io_thread.call(copy)

    def __setstate__(self, state: _Pickled) -> None:
        from .records import Records

        if state["version"] != _PICKLE_VERSION:
            raise StoreError("This MemoryStore is of a later release. Upgrade mc-modules.")
        MemoryStore.__init__(self)
        self.metadata.tables = state["notes"]
        for name, parts in state["rows"].items():
            for columns in parts:
                self.rows(name).put(Records(*columns).cpu())


class _Metadata(Store):
    """The only part of a `MemoryStore` that is bytes."""

    def __init__(self) -> None:
        self.tables: dict[str, Items] = {}

    def __str__(self) -> str:
        return "MemoryStore()"

    def read(self, table: str, keys: Sequence[bytes]) -> list[bytes | None]:
        return list(map(self.tables.get(table, {}).get, keys))

    def write(self, table: str, values: Mapping[bytes, bytes]) -> None:
        self.tables.setdefault(table, {}).update(values)

    def scan(self, table: str) -> Iterable[tuple[bytes, bytes]]:
        return list(self.tables.get(table, {}).items())


class MemoryDriver(Driver):
    has_locks = True  # which are always free, since no other process can reach these rows

    def count(self) -> int:
        return sys.maxsize  # nothing else can take a row away, so there is no need to count

    def can_delete(self) -> bool:
        return True
