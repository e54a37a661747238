"""A part: sorted ids in one range of positions, a directory over them, and perhaps their rows."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ..manifest import TableSpec
from . import order
from .encoding import Encoding
from .order import Slots
from .tensor_files import MappedFile, TensorWriter, address_of

# A lookup checks a part in spans of 2^SPAN_BITS slots.
SPAN_BITS = 9
_MAX_IDS = (1 << 32) - 1
REMOVED = 0


class Entries(NamedTuple):
    """Ids in the order of their keys, and the address of each one's row, or REMOVED."""

    ids: np.ndarray
    keys: np.ndarray
    addresses: np.ndarray

    def pick(self, index: np.ndarray | slice) -> "Entries":
        return Entries(*(column[index] for column in self))


def merged(layers: Sequence[Entries]) -> Entries:
    """Each id once, from the first of `layers` that has it."""
    if len(layers) == 1:
        return layers[0]
    nothing = Entries(np.empty(0, np.int64), np.empty(0, np.uint64), np.empty(0, np.int64))
    joined = Entries(*(np.concatenate(column) for column in zip(nothing, *layers, strict=True)))
    return joined.pick(order.first_of_each(joined.keys))


def directory_chunks(keys: Iterable[np.ndarray], slots: Slots) -> Iterator[np.ndarray]:
    """uint32[slots + 1] in pieces: how many of the sorted keys lie before each slot."""
    done = seen = 0
    for chunk in keys:
        owners = slots.of(order.positions_of(chunk))
        if len(owners):
            counts = np.bincount(owners - done + 1, minlength=1)
            yield (seen + counts.cumsum()[:-1]).astype("<u4")
            done, seen = int(owners[-1]) + 1, seen + len(owners)
    yield np.full(slots.count + 1 - done, seen, "<u4")


class IdSpool:
    """Sorted ids that wait in a temporary file, since a file's tensors are written one by one."""

    def __init__(self, folder: Path) -> None:
        self._file: IO[bytes] = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.count = 0

    def close(self) -> None:
        self._file.close()

    def append(self, ids: np.ndarray) -> None:
        self._file.write(ids.tobytes())
        self.count += len(ids)

    def chunks(self) -> Iterator[np.ndarray]:
        self._file.seek(0)
        while data := self._file.read(8 * order.IDS_PER_SLICE):
            yield np.frombuffer(data, np.int64)

    def write(self, writer: TensorWriter, prefix: str, positions: range, managed: bool) -> None:
        """Write the ids and their directory."""
        if self.count > _MAX_IDS:
            raise ValueError(f"'{prefix}' has over {_MAX_IDS:,} ids on one rank. Use more ranks.")
        if writer.add(f"{prefix}ids", "<i8", (), self.chunks()):
            keys = (order.keys_of(ids, managed) for ids in self.chunks())
            directory = directory_chunks(keys, Slots(positions, self.count))
            writer.add(f"{prefix}directory", "<u4", (), directory)


class Part:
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
        self.ids = file.tensor(f"{prefix}ids", "<i8")
        self.directory = file.tensor(f"{prefix}directory", "<u4")
        self.slots = Slots(positions, len(self.ids))
        self.vectors = None
        if encoding is not None:
            self.vectors = file.tensor(f"{prefix}vectors", encoding.element, [encoding.width])
        if not len(self.ids):
            self.directory = np.zeros(2, "<u4")
        if len(self.directory) != self.slots.count + 1 or (
            self.vectors is not None and len(self.vectors) != len(self.ids)
        ):
            raise file.refusal(f"has tensors of unequal lengths under '{prefix}'")
        self.ready = np.full((self.slots.count >> SPAN_BITS) + 1, not len(self.ids), np.uint8)

    def entries(self, positions: range) -> Entries:
        """The entries within `positions`, whose rows have been checked."""
        start = max(positions.start, self.positions.start)
        stop = min(positions.stop, self.positions.stop)
        rows = slice(0, 0)
        if start < stop and len(self.ids):
            rows = self._check(self.slots.of_one(start), self.slots.of_one(stop - 1) + 1)
        ids = np.array(self.ids[rows])
        keys = order.keys_of(ids, self._managed)
        addresses = self._addresses(np.arange(rows.start, rows.stop))
        return Entries(ids, keys, addresses).pick(order.within(keys, positions))

    def entries_of(self, wanted: Entries) -> Entries:
        """This part's entries for those of the `wanted` ids that it has. Reads only their spans."""
        wanted = wanted.pick(order.within(wanted.keys, self.positions))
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


def entries_in(layers: Sequence[Sequence[Part]], positions: range) -> list[Entries]:
    """The entries of each part that may have some in `positions`, from the last layer down."""
    return [
        part.entries(positions)
        for layer in reversed(layers)
        for part in layer
        if len(part.ids)
        and part.positions.start < positions.stop
        and positions.start < part.positions.stop
    ]
