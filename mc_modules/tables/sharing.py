"""Knows which tables share a map or a weight, so that none corrupts another.

One map can serve several tables: whichever takes a step, the rows of all are refreshed. One weight
cannot serve two maps, since each would hand out the other's rows. A table counts only while its
collection is alive, so a model can be built again from the parts of one that was dropped.
"""

import gc
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from ..core.id_map import IdMap
from .reused import ReusedRows
from .weights import Revision

if TYPE_CHECKING:
    from .table import Table


def still_holds(condition: Callable[[], object]) -> bool:
    """Whether `condition` is true, also once collections that linger in a cycle are freed."""
    if not condition():
        return False
    gc.collect()
    return bool(condition())


class SharedMap:
    """The tables behind one map."""

    def __init__(self, num_rows: int = 0, calls: int = 0) -> None:
        self._num_rows = num_rows
        self._members: list[weakref.ref[Table]] = []
        self._with_weights: list[weakref.ref[Table]] = []
        self.has_store = False  # whether any of them had one, when the last joined
        self.resets = 0  # the map's, as far as these tables have seen
        self.writes = range(0)  # the latest run of the map's calls that were writes
        # Its calls when it was built, loaded or reset; None after a gradient, write or removal.
        self.dry_since: int | None = calls
        self.reused: weakref.WeakSet[ReusedRows] = weakref.WeakSet()  # of the map's modules

    def tables(self) -> list["Table"]:
        return [t for member in self._members if (t := member()) is not None and t.is_alive]

    def add(self, table: "Table") -> None:
        tables = dict.fromkeys([*self.tables(), table])
        self._members = [weakref.ref(member) for member in tables]
        self._with_weights = [weakref.ref(member) for member in tables if member.has_weights]
        self.has_store = any(member.own_store is not None for member in tables)
        Revision.advance()

    def around(self, table: "Table") -> list["Table"]:
        """The tables with weights that a step of `table` changes, or else `table` itself."""
        others = [
            own
            for member in self._with_weights
            if (own := member()) is not table and own is not None and own.is_alive
        ]
        if not others:
            return [table]
        others = [own for own in others if own.weight.device == table.managed_map.device]
        tables = [table] * table.has_weights + others
        return sorted(tables, key=lambda own: own.own_store is None) or [table]

    def spread_store(self, table: "Table") -> None:
        """Tables with the same weights have one store, also once the one that had it is gone."""
        if self.has_store and table.has_weights and len(self._with_weights) > 1:
            same = [own for own in self.around(table) if own.weights.is_same(table.weights)]
            stores = [own.own_store for own in same if own.own_store is not None]
            if len({id(own.store) for own in stores}) == 1:
                for own in same:
                    own.own_store = max(stores, key=lambda store: store.is_holder)

    def with_one_store(self, table: "Table") -> list["Table"]:
        """`around(table)`, which is refused unless the first's weights alone have a store."""

        def has_two() -> bool:
            first, *rest = self.around(table)
            return any(
                own.store and not (own.store is first.store and own.weights.is_same(first.weights))
                for own in rest
            )

        if len(self._with_weights) > 1 and still_holds(has_two):
            raise RuntimeError(
                f"Table '{table.name}': two collections share its map, and both have a store. "
                "Give the store to one of them."
            )
        return self.around(table)

    def before_removal(self, rows: torch.Tensor) -> None:
        """The map itself was told to free `rows`. Only a user who owns the vectors may do that."""
        self._refuse_if_embedded("Call remove() or expire() on that collection.")
        for reused in self.reused:
            reused.add_rows(rows, self._num_rows)

    def before_step(self) -> None:
        """The map itself was called in training mode, so its new ids would get no fresh rows."""
        self._refuse_if_embedded("Train it through that collection. find() only looks ids up.")

    def _refuse_if_embedded(self, advice: str) -> None:
        if self._with_weights and still_holds(lambda: any(t.has_weights for t in self.tables())):
            raise RuntimeError(
                f"Table '{self.tables()[0].name}': its map is in an embedding collection, which "
                f"holds the ids' vectors. {advice}"
            )


_shared: weakref.WeakKeyDictionary[IdMap, SharedMap] = weakref.WeakKeyDictionary()
_writers: "weakref.WeakValueDictionary[int, Table]" = weakref.WeakValueDictionary()  # by address


def shared(id_map: IdMap) -> SharedMap:
    """The record of the tables behind `id_map`."""
    if id_map not in _shared:
        _shared[id_map] = SharedMap(len(id_map.rows), id_map.calls)
        id_map.ask_before_changes(_shared[id_map])
    return _shared[id_map]


def rival_of(table: "Table") -> "Table | None":
    """A table of another map that has written to the weights of `table`, if there is one."""
    address = table.weights.address
    other = _writers.get(address) if address else None
    if other is None or not other.is_alive or other.weights.address != address:
        return None
    # Two objects are one map if they share its tensors, as after load_state_dict(assign=True).
    ours = 0 if table.id_map is None else table.id_map.ids.data_ptr()
    return None if other.managed_map.ids.data_ptr() == ours else other


def claim_weights(table: "Table", writes: bool) -> None:
    """Refuse weights that hold another map's ids. If `table` `writes`, they are now its own."""
    if _writers.get(table.weights.address) is table:
        return
    if still_holds(lambda: rival_of(table)):
        raise RuntimeError(
            f"Table '{table.name}': its weights already hold the ids of another map. They are "
            "tied, or manage() was called twice on them. Give each map weights of its own, or give "
            "both collections the same ManagedCollisionModule. If the other collection is no "
            "longer used, delete it."
        )
    if writes and table.id_map is not None:
        _writers[table.weights.address] = table
        Revision.advance()
