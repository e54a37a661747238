"""What this library needs of a store beyond the public methods of `Store`.

These live apart from `Store`, so that no name can collide with one in a user's subclass. `Driver`
does with the public methods alone. A built-in store registers a subclass that knows better.
"""

import inspect
from collections.abc import Hashable, Iterator, Sequence
from functools import singledispatch
from itertools import islice

import numpy as np

from .base import Store, reporting
from .keys import Rows, Share, ids_of, keys_of
from .shelter import sheltered
from .values import tombstones

CHUNK_ROWS = 1 << 14


class Driver:
    def __init__(self, store: Store) -> None:
        self.store = store

    def place(self) -> str | None:
        """Where the rows are, if that can be told: the ranks of a table must agree on it."""
        return None

    def identity(self) -> Hashable:
        """Equal for objects of this process that reach the same rows."""
        return id(self.store)

    def check(self) -> None:
        """Refuse a configuration under which rows would be lost."""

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
        if self.store.read(table, keys[:1])[0] is not None:
            raise ValueError("delete() left a key that read() still finds")

    def items(self, table: str, share: Share) -> Iterator[tuple[bytes, bytes]]:
        """The ids of `share` with their values, maybe among other keys."""
        return iter(self.store.scan(table))

    def scan(self, table: str, share: Share, chunk_rows: int = CHUNK_ROWS) -> Iterator[Rows]:
        """The ids of `share` with their values, each once, in chunks that may be empty."""
        items = self.items(table, share)
        while rows := dict(islice(items, chunk_rows)):
            yield share.pick(rows)

    def clear(self, table: str, notes: Sequence[bytes]) -> None:
        """Make every id of a table gone, and keep the keys `notes`."""
        # The ids come first, since a user's scan need not survive a write.
        chunks: list[np.ndarray] = [ids_of(rows) for rows in self.scan(table, Share()) if rows]
        can_delete = self.can_delete()
        for ids in chunks:
            if can_delete:
                self.delete(table, keys_of(ids))
            else:
                self.store.write(table, tombstones(ids))


@sheltered
def place_of(store: Store) -> str | None:
    """See `Driver.place`."""
    with reporting(store, "open"):
        return driver_of(store).place()


@singledispatch
def driver_of(store: Store) -> Driver:
    return Driver(store)
