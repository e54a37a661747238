"""Segments, the sorted runs of ids that data files hold, and one index over those of all deltas.

Each export is a layer of segments. The newest layer that has an id decides its row.
"""

import mmap
from collections.abc import Iterator, Sequence

import numpy as np

from . import order
from .encoding import Encoding
from .manifest import TableSpec
from .order import Entries, SlotOrder, merged
from .tensor_files import MappedFile, address_of

# The kernels are compiled with these three, and Numba's cache notices edits to kernels.py alone.
REMOVED = 0  # the location of an id that a delta removes
SPAN_BITS = 9  # a lookup checks a segment in spans of 2^SPAN_BITS slots
MARK_BITS = 4  # the deltas' index has 2^MARK_BITS marks for each slot
# Merging takes about ten times the memory of its ids, which the allocator then keeps.
_IDS_AT_A_TIME = 1 << 13


class Segment:
    """The tensors under `prefix` in a file. Without an encoding, its ids are removed ones."""

    def __init__(
        self,
        file: MappedFile,
        prefix: str,
        table: TableSpec,
        positions: range,
        encoding: Encoding | None,
    ) -> None:
        self.file, self.positions, self._managed = file, positions, table.managed
        self.ids = file.rows(f"{prefix}ids", "<i8")
        self.directory = file.rows(f"{prefix}directory", "<u4")
        self.slots = SlotOrder(positions, len(self.ids))
        self.vectors = None
        if encoding is not None:
            self.vectors = file.rows(f"{prefix}vectors", encoding.element, [encoding.width])
        if not len(self.ids):
            self.directory = np.zeros(2, "<u4")
        if len(self.directory) != self.slots.count + 1 or (
            self.vectors is not None and len(self.vectors) != len(self.ids)
        ):
            raise file.refusal(f"has tensors of unequal lengths under '{prefix}'")
        self.ready = np.full((self.slots.count >> SPAN_BITS) + 1, not len(self.ids), np.uint8)

    def entries(self, positions: range) -> Entries:
        """The entries within `positions`, which overlaps its own. Their rows have been checked."""
        first = max(positions.start, self.positions.start)
        last = min(positions.stop, self.positions.stop) - 1
        rows = self._check(self.slots.of_one(first), self.slots.of_one(last) + 1)
        ids = np.array(self.ids[rows])
        keys = order.sort_keys(ids, self._managed)
        addresses = self._addresses(np.arange(rows.start, rows.stop))
        return Entries(ids, keys, addresses).within(positions)

    def entries_of(self, wanted: Entries) -> Entries:
        """Its entries for those of the `wanted` ids that it has. Reads only their spans."""
        wanted = wanted.within(self.positions)
        positions = order.positions_of(wanted.keys)
        self.check_positions(positions)
        slots = self.slots.of(positions)
        rows, ends = (self.directory[slots + step].astype(np.int64) for step in (0, 1))
        searching = np.flatnonzero(rows < ends)
        while len(searching := searching[self.ids[rows[searching]] != wanted.ids[searching]]):
            rows[searching] += 1
            searching = searching[rows[searching] < ends[searching]]
        return Entries(wanted.ids, wanted.keys, self._addresses(rows)).pick(rows < ends)

    def check_positions(self, positions: np.ndarray) -> None:
        """Make ready the spans that lookups at these positions read."""
        mine = positions[(positions >= self.positions.start) & (positions < self.positions.stop)]
        spans = self.slots.of(mine) >> SPAN_BITS
        self._check_spans(np.unique(spans[self.ready[spans] == 0]))

    def check_all(self) -> None:
        self._check_spans(np.flatnonzero(self.ready == 0))

    def _addresses(self, rows: np.ndarray) -> np.ndarray:
        if self.vectors is None:
            return np.full(len(rows), REMOVED, np.int64)
        return address_of(self.vectors) + rows * self.vectors.strides[0]

    def _check_spans(self, spans: np.ndarray) -> None:
        for span in spans.tolist():
            self._check(span << SPAN_BITS, min(span + 1 << SPAN_BITS, self.slots.count))
            self.ready[span] = True

    def _check(self, first_slot: int, end_slot: int) -> slice:
        """The rows of these slots."""
        edges = self.file.check(self.directory[first_slot : end_slot + 1])
        rows = slice(int(edges[0]), int(edges[-1]))
        if rows.stop > len(self.ids) or (edges[1:] < edges[:-1]).any():
            raise self.file.refusal("has a directory that does not fit its ids")
        self.file.check(self.ids[rows])
        if self.vectors is not None:
            self.file.check(self.vectors[rows])
        return rows


Layers = Sequence[Sequence[Segment]]  # the oldest first


def count_ids(layers: Layers) -> int:
    """Superseded and removed ones included."""
    return sum(len(segment.ids) for layer in layers for segment in layer)


def entries_in(layers: Layers, positions: range) -> list[Entries]:
    """The entries of each segment that may have some in `positions`, from the newest down."""
    return [
        segment.entries(positions)
        for layer in reversed(layers)
        for segment in layer
        if len(segment.ids)
        and segment.positions.start < positions.stop
        and positions.start < segment.positions.stop
    ]


def live(entries: Entries) -> Entries:
    return entries.pick(entries.locations != REMOVED)


def _zeros(size: int, dtype: type[np.generic]) -> np.ndarray:
    """Memory that is taken as it is written, and goes back to the system when it is dropped."""
    if size < _IDS_AT_A_TIME:
        return np.zeros(size, dtype)
    memory = mmap.mmap(-1, size * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    return np.frombuffer(memory, dtype)


class DeltaIndex:
    """The ids of all deltas, so that a lookup searches twice however many deltas there are.

    It is like a segment whose rows are the addresses of each id's newest row, and is the only part
    of a snapshot that each process has anew. `older` indexes the deltas before these.
    """

    ids: np.ndarray

    def __init__(self, table: TableSpec, deltas: Layers, older: "DeltaIndex | None") -> None:
        self._managed, everywhere = table.managed, order.all_positions(table)
        most = count_ids(deltas) + (len(older.ids) if older else 0)
        ids, addresses, count = _zeros(most, np.int64), _zeros(most, np.int64), 0
        # With many deltas, larger slices keep the number of reads in proportion to the ids.
        for positions in order.slices(everywhere, most, max(_IDS_AT_A_TIME, 512 * len(deltas))):
            layers = entries_in(deltas, positions) + ([older._entries(positions)] if older else [])
            latest = merged(layers)
            place = slice(count, count + len(latest.ids))
            ids[place], addresses[place], count = latest.ids, latest.locations, place.stop
        self.ids, self.addresses = ids[:count], addresses[:count]
        self.slots = SlotOrder(everywhere, count)
        self.ready = np.ones((self.slots.count >> SPAN_BITS) + 1, np.uint8)
        self.directory = _zeros(self.slots.count + 1, np.uint32)
        # A bit for each 2^-MARK_BITS of a slot, set if an id lies there.
        self.marks = _zeros(self.slots.count << MARK_BITS >> 3, np.uint8)
        for keys in self._keys():
            bits = self.slots.of(order.positions_of(keys), MARK_BITS)
            np.bitwise_or.at(self.marks, bits >> 3, (1 << (bits & 7)).astype("u1"))
        at = 0
        for chunk in self.slots.directory(self._keys()):
            self.directory[at : at + len(chunk)] = chunk
            at += len(chunk)

    def _keys(self) -> Iterator[np.ndarray]:
        for at in range(0, len(self.ids), _IDS_AT_A_TIME):
            yield order.sort_keys(self.ids[at : at + _IDS_AT_A_TIME], self._managed)

    def _entries(self, positions: range) -> Entries:
        first, last = self.slots.of_one(positions.start), self.slots.of_one(positions[-1])
        rows = slice(int(self.directory[first]), int(self.directory[last + 1]))
        keys = order.sort_keys(self.ids[rows], self._managed)
        return Entries(self.ids[rows], keys, self.addresses[rows]).within(positions)
