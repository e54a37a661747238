"""Knows which tables share a map or a weight, so that none corrupts another.

One map can serve several tables: whichever takes a step, the rows of all are refreshed. One weight
cannot serve two maps, since each would hand out the other's rows. A table counts only while its
collection is alive, so a model can be built again from the parts of one that was dropped.
"""

import gc
import weakref
from typing import TYPE_CHECKING

from ..core.id_map import IdMap

if TYPE_CHECKING:
    from .table import Handover, Table


class SharedMap:
    """The tables behind one map."""

    def __init__(self) -> None:
        self._members: list[weakref.ref[Table]] = []
        self.unfinished: Handover | None = None  # a step whose rows have not been refreshed
        self.calls = self.resets = 0  # the map's, as far as these tables have seen

    def tables(self) -> list["Table"]:
        return [t for member in self._members if (t := member()) is not None and t.is_alive]

    def add(self, table: "Table") -> None:
        self._members = [weakref.ref(member) for member in dict.fromkeys([*self.tables(), table])]


_shared: weakref.WeakKeyDictionary[IdMap, SharedMap] = weakref.WeakKeyDictionary()
_writers: "weakref.WeakValueDictionary[int, Table]" = weakref.WeakValueDictionary()  # by address


def shared(id_map: IdMap) -> SharedMap:
    """The record of the tables behind `id_map`."""
    return _shared.setdefault(id_map, SharedMap())


def rival_of(table: "Table") -> "Table | None":
    """A table of another map that has written to the weights of `table`, if there is one."""
    address = table.weight.data_ptr()
    other = _writers.get(address) if address else None
    if other is None or other.id_map is table.id_map or not other.is_alive:
        return None
    return other if other.weight.data_ptr() == address else None


def claim_weights(table: "Table", writes: bool) -> None:
    """Refuse weights that hold another map's ids. If `table` `writes`, they are now its own."""
    if rival_of(table) is not None:
        gc.collect()  # a collection that was dropped may linger in a cycle
        if (rival := rival_of(table)) is not None:
            raise RuntimeError(
                f"Table '{table.name}': its weights already hold the ids of another map, that of "
                f"a table '{rival.name}'. They are tied, or manage() was called twice on them. "
                "Give each map weights of its own, or give both collections the same "
                "ManagedCollisionModule. If the other collection is no longer used, delete it."
            )
    if writes and table.id_map is not None and _writers.get(table.weight.data_ptr()) is not table:
        _writers[table.weight.data_ptr()] = table
