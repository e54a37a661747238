"""What this library needs of one table of a store, beyond the public methods of `Store`.

This lives apart from `Store`, so that no name can collide with one in a user's subclass. `Driver`
does with the public methods alone. A built-in store has a subclass that knows better.
"""

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar, cast

from .base import Store, reporting
from .header import TOMBSTONE_BYTES, tombstones
from .keys import Items, PartitionRange, chunks_of, ids_of, keys_of

T = TypeVar("T")
CHUNK_ROWS = 1 << 14


class Driver:
    # If two jobs claim a table at once, the loser has found out after so long.
    settling_seconds = 0.0
    has_locks = False  # if not, the owner shows that it lives by heartbeats
    # The class whose layout this knows. A user's subclass of it may keep its rows in another way.
    built_in: type[Store] | None = None

    def __init__(self, store: Store, table: str) -> None:
        self.store, self.table = store, table
        self.label = f"Table '{table}': the store {store}"  # how messages begin
        self._is_built_in = type(store) is self.built_in

    def place(self) -> str | None:
        """Where the rows are, if that can be told: the ranks of a table must agree on it."""
        return None

    def identity(self) -> Hashable:
        """Equal for stores of this process that now reach the same rows. It opens nothing."""
        return id(self.store)

    def open(self) -> None:
        """Refuse a store that cannot be reached, or is configured so that rows would be lost."""

    def attempt(self, action: str, work: Callable[[], T], patient: bool = True) -> T:
        """`work`, with any failure as a StoreError.

        All of it meets one server. If `patient`, it is repeated after an outage.
        """
        with reporting(self.store, action):
            return work()

    def lock(self, is_first: bool) -> bool:
        """A job's first rank gets the table's lock only if nobody has it, and the others join."""
        return True

    def unlock(self) -> None:
        """Let go of the lock, if this process has it."""

    def read(self, keys: Sequence[bytes]) -> Items:
        """Those of `keys` that have a value."""
        values = self.store.read(self.table, keys)
        if len(values) != len(keys):
            raise ValueError(f"read() gave {len(values)} values for {len(keys)} keys")
        return {key: value for key, value in zip(keys, values, strict=True) if value is not None}

    def scan(self, share: PartitionRange) -> Iterable[tuple[bytes, bytes]]:
        """The ids of `share` with their values, each once, maybe among other keys."""
        return self.store.scan(self.table)

    def write(self, items: Items) -> int:
        """Returns how many of the keys are new."""
        if self._is_built_in:  # whose `write` says so
            return cast(int, self.store.write(self.table, items) or 0)
        known = self.count_among(list(items))
        self.store.write(self.table, items)
        return len(items) - known

    def can_delete(self) -> bool:
        """Whether the store has a `delete(table, keys)`, and not some other method of that name."""
        delete = self.store.delete
        if getattr(delete, "__func__", None) is Store.delete:
            return False
        try:
            inspect.signature(delete).bind("table", [])
        except TypeError:
            return False
        return True

    def delete(self, keys: Sequence[bytes]) -> None:
        """Delete some keys. A subclass that renames keys may have inherited a useless `delete`."""
        self.store.delete(self.table, keys)
        if self.read(keys[:1]):
            raise ValueError("delete() left a key that read() still finds")

    def clear(self, share: PartitionRange) -> None:
        """Make the ids of `share` gone. Every rank calls it at once, so it may clear theirs too."""
        # The ids come first, since a user's scan need not survive a write.
        chunks = [ids_of(share.pick(items)) for items in chunks_of(self.scan(share), CHUNK_ROWS)]
        can_delete = self.can_delete()
        for ids in filter(len, chunks):
            if can_delete:
                self.delete(keys_of(ids))
            else:
                self.store.write(self.table, tombstones(ids))

    def count(self) -> int | None:
        """The number of the table's ids, if it takes no scan to tell."""
        return None

    def count_among(self, keys: Sequence[bytes]) -> int:
        """How many of `keys` have a value that is no tombstone."""
        return sum(len(value) != TOMBSTONE_BYTES for value in self.read(keys).values())

    def count_of_version_2(self) -> int:
        """How many ids the table should have at least, by the count that version 2 kept."""
        return 0
