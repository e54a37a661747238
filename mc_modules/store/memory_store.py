"""A store in this process's memory."""

import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import worker
from .base import Store, StoreError
from .drivers import Driver, driver_of

if TYPE_CHECKING:
    from .records import RowSet

_PICKLE_VERSION = 1


class MemoryStore:
    """Keeps evicted rows as tensors in host memory. Sharded, each rank keeps its own ids.

    `mc_modules.checkpoint.save` saves them. A pickle or a deep copy has rows of its own.
    """

    def __init__(self) -> None:
        self.contents = Contents()

    def __str__(self) -> str:
        return str(self.contents)

    def __getstate__(self) -> dict[str, Any]:
        for user in list(self.contents.users):  # which may come later in the same pickle
            user.flush()
        return worker.call(self.contents.state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != _PICKLE_VERSION:
            raise StoreError("This MemoryStore is of a later release. Upgrade mc-modules.")
        self.contents = Contents()
        self.contents.load(state)


class Contents(Store):
    """Those of a `MemoryStore`. As a `Store` it has the notes alone, for rows are never bytes."""

    def __init__(self) -> None:
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        self._notes: dict[str, dict[bytes, bytes]] = {}
        self._rows: dict[str, RowSet] = {}

    def __str__(self) -> str:
        return "MemoryStore()"

    def read(self, table: str, keys: Sequence[bytes]) -> list[bytes | None]:
        return list(map(self._notes.get(table, {}).get, keys))

    def write(self, table: str, values: Mapping[bytes, bytes]) -> None:
        self._notes.setdefault(table, {}).update(values)

    def scan(self, table: str) -> Iterable[tuple[bytes, bytes]]:
        return list(self._notes.get(table, {}).items())

    def rows(self, table: str) -> "RowSet":
        from .records import RowSet  # which needs PyTorch

        return self._rows.setdefault(table, RowSet())

    def state(self) -> dict[str, Any]:
        """In plain values and tensors."""
        rows = {name: list(map(tuple, own.get(own.ids())[0])) for name, own in self._rows.items()}
        notes = {name: dict(own) for name, own in self._notes.items()}
        return {"version": _PICKLE_VERSION, "notes": notes, "rows": rows}

    def load(self, state: dict[str, Any]) -> None:
        from .records import Records

        self._notes = state["notes"]
        for name, parts in state["rows"].items():
            for columns in parts:
                self.rows(name).put(Records(*columns).cpu())


@driver_of.register(Contents)
class _MemoryDriver(Driver):
    has_locks = True  # which are always free, since no other process can reach these rows

    def count(self, table: str) -> int:
        return sys.maxsize  # nothing else can take a row away, so there is no need to count

    def can_delete(self) -> bool:
        return True
