"""What this library needs of a store beyond the public methods of `Store`.

These live apart from `Store`, so that no name can collide with one in a user's subclass. `Driver`
does with the public methods alone. A built-in store registers a subclass that knows better, and
that leaves the rows to `Driver` if a user's subclass may keep them in another way.
"""

import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial, singledispatch
from itertools import islice
from typing import Any, TypeVar, cast

from .base import Store, reporting
from .keys import Items, Share, ids_of, keys_of
from .values import SEAL_BYTES, tombstones

T = TypeVar("T")
CHUNK_ROWS = 1 << 14


class Driver:
    # If two jobs claim a table at once, the loser has found out after so long.
    settling_seconds = 0.0
    has_locks = False  # if not, a holder shows that it lives by writing its note again and again

    def __init__(self, store: Store) -> None:
        self.store = store
        # Whether it is of a built-in class itself, whose `write` returns the number of new keys.
        self.is_plain = False

    def place(self) -> str | None:
        """Where the rows are, if that can be told: the ranks of a table must agree on it."""
        return None

    def identity(self) -> Hashable:
        """Equal for objects of this process that reach the same rows."""
        return id(self.store)

    def check(self) -> None:
        """Refuse a configuration under which rows would be lost."""

    def label(self, table: str) -> str:
        """How messages begin."""
        return f"Table '{table}': the store {self.store}"

    def ask(self, action: str, function: Callable[..., T], *args: Any, patient: bool = True) -> T:
        """`retrying`, with any failure as a StoreError."""
        with reporting(self.store, action):
            return self.retrying(partial(function, *args), patient)

    def retrying(self, call: Callable[[], T], patient: bool = True) -> T:
        """`call`, all of which meets one server. If `patient`, it is repeated after an outage."""
        return call()

    def lock(self, table: str, is_first: bool) -> bool:
        """A job's first rank gets a table's lock only if nobody has it, and the others join."""
        return True

    def unlock(self, table: str) -> None:
        """Let go of the lock, if this process has it."""

    def read(self, table: str, keys: Sequence[bytes]) -> Items:
        """Those of `keys` that have a value."""
        values = self.store.read(table, keys)
        if len(values) != len(keys):
            raise ValueError(f"read() gave {len(values)} values for {len(keys)} keys")
        return {key: value for key, value in zip(keys, values, strict=True) if value is not None}

    def count_among(self, table: str, keys: Sequence[bytes]) -> int:
        """How many of `keys` have a value, other than one that says that its id is gone."""
        return sum(len(value) != SEAL_BYTES for value in self.read(table, keys).values())

    def write(self, table: str, values: Items) -> int:
        """Returns how many of the keys are new."""
        if self.is_plain:
            return cast(int, self.store.write(table, values) or 0)
        known = self.count_among(table, list(values))
        self.store.write(table, values)
        return len(values) - known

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

    def delete(self, table: str, keys: Sequence[bytes]) -> None:
        """Delete some keys. A subclass that renames keys may have inherited a useless `delete`."""
        self.store.delete(table, keys)
        if self.read(table, keys[:1]):
            raise ValueError("delete() left a key that read() still finds")

    def count(self, table: str) -> int | None:
        """The number of a table's ids, if it takes no scan to tell."""
        return None

    def count_of_version_2(self, table: str) -> int:
        """How many ids a table should have at least, by the count that version 2 kept beside it."""
        return 0

    def items(self, table: str, share: Share) -> Iterator[tuple[bytes, bytes]]:
        """The ids of `share` with their values, each once, maybe among other keys."""
        return iter(self.store.scan(table))

    def scan(self, table: str, share: Share, chunk_rows: int = CHUNK_ROWS) -> Iterator[Items]:
        """The ids of `share` with their values, each once, in chunks that may be empty."""
        items = self.items(table, share)
        while rows := dict(islice(items, chunk_rows)):
            yield share.pick(rows)

    def clear(self, table: str, share: Share) -> None:
        """Make the ids of `share` gone. Every rank calls it at once, so it may clear theirs too."""
        # The ids come first, since a user's scan need not survive a write.
        chunks = [ids_of(rows) for rows in self.scan(table, share) if rows]
        can_delete = self.can_delete()
        for ids in chunks:
            if can_delete:
                self.delete(table, keys_of(ids))
            else:
                self.store.write(table, tombstones(ids))


@singledispatch
def driver_of(store: Store) -> Driver:
    return Driver(store)
