"""The ids of all deltas in one index: the only part of a snapshot that each process has anew."""

import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..manifest import TableSpec
from ..storage import order
from ..storage.order import Slots
from ..storage.parts import SPAN_BITS, Entries, Part, directory_chunks, entries_in, merged

MARK_BITS = 4
# Merging takes about ten times the memory of its ids, which the allocator then keeps.
_IDS_AT_A_TIME = 1 << 13


def _zeros(size: int, dtype: Any) -> np.ndarray:
    """Memory that is taken as it is written, and goes back to the system when it is dropped."""
    if size < _IDS_AT_A_TIME:
        return np.zeros(size, dtype)
    memory = mmap.mmap(-1, size * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    return np.frombuffer(memory, dtype)


class Overlay:
    """Like a part, with the address of each id's newest row, or REMOVED, in place of the row."""

    ids: np.ndarray

    def __init__(
        self, table: TableSpec, deltas: Sequence[Sequence[Part]], older: "Overlay | None"
    ) -> None:
        self._managed, everywhere = table.managed, order.all_positions(table)
        parts = [part for delta in deltas for part in delta if len(part.ids)]
        most = sum(len(part.ids) for part in parts) + (len(older.ids) if older else 0)
        ids, addresses, count = _zeros(most, np.int64), _zeros(most, np.int64), 0
        # With many deltas, larger slices keep the number of reads in proportion to the ids.
        for positions in order.slices(everywhere, most, max(_IDS_AT_A_TIME, 512 * len(deltas))):
            layers = entries_in(deltas, positions) + ([older._entries(positions)] if older else [])
            latest = merged(layers)
            place = slice(count, count + len(latest.ids))
            ids[place], addresses[place], count = latest.ids, latest.addresses, place.stop
        self.ids, self.addresses = ids[:count], addresses[:count]
        self.slots = Slots(everywhere, count)
        self.ready = np.ones((self.slots.count >> SPAN_BITS) + 1, np.uint8)
        self.directory = _zeros(self.slots.count + 1, np.uint32)
        # A bit for each 2^-MARK_BITS of a slot, set if an id lies there.
        self.marks = _zeros(self.slots.count << MARK_BITS >> 3, np.uint8)
        for keys in self._keys():
            bits = self.slots.of(order.positions_of(keys), MARK_BITS)
            np.bitwise_or.at(self.marks, bits >> 3, (1 << (bits & 7)).astype("u1"))
        at = 0
        for chunk in directory_chunks(self._keys(), self.slots):
            self.directory[at : at + len(chunk)] = chunk
            at += len(chunk)

    def _keys(self) -> Iterator[np.ndarray]:
        for at in range(0, len(self.ids), _IDS_AT_A_TIME):
            yield order.keys_of(self.ids[at : at + _IDS_AT_A_TIME], self._managed)

    def _entries(self, positions: range) -> Entries:
        first, last = self.slots.of_one(positions.start), self.slots.of_one(positions[-1])
        rows = slice(int(self.directory[first]), int(self.directory[last + 1]))
        keys = order.keys_of(self.ids[rows], self._managed)
        entries = Entries(self.ids[rows], keys, self.addresses[rows])
        return entries.pick(order.within(keys, positions))
