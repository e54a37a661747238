"""The order of ids in a snapshot.

Ids are sorted by an unsigned 64-bit key: the id's hash, or `id << 32` in a table that is not
managed. The upper half of the key is the id's position. A partition is a range of positions, and so
is what one rank holds. Files therefore fit together whatever the world size or table size.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..core import hashing
from .manifest import TableSpec

POSITIONS = 1 << 32
# How many ids are sorted and compared at a time.
IDS_PER_SLICE = 1 << 16
NO_IDS = np.empty(0, np.int64)

_U64 = np.uint64


def sort_keys(ids: np.ndarray, managed: bool) -> np.ndarray:
    """uint64 keys of int64 ids. In NumPy, which unlike PyTorch's threads survives a fork."""
    x = ids.view(_U64)
    if not managed:
        return x << _U64(32)
    x = x + _U64(hashing.GOLDEN)
    x = (x ^ (x >> _U64(30))) * _U64(hashing.MIX_1)
    x = (x ^ (x >> _U64(27))) * _U64(hashing.MIX_2)
    return x ^ (x >> _U64(31))


def positions_of(keys: np.ndarray) -> np.ndarray:
    return (keys >> _U64(32)).view(np.int64)


def all_positions(table: TableSpec) -> range:
    return range(POSITIONS if table.managed else table.num_rows)


def first_position(partition: int, num_partitions: int) -> int:
    return -(-partition * POSITIONS // num_partitions)


def slices(positions: range, num_ids: int, size: int | None = None) -> Iterator[range]:
    """Consecutive ranges that each hold about `size` of `num_ids` evenly spread ids."""
    count = min(max(-(-num_ids // (size or IDS_PER_SLICE)), 1), len(positions))
    edges = [positions.start + i * len(positions) // max(count, 1) for i in range(count + 1)]
    return (range(start, stop) for start, stop in pairwise(edges))


def within(keys: np.ndarray, positions: range) -> slice:
    """The sorted `keys` that lie in `positions`, which is not empty."""
    first, last = _U64(positions.start << 32), _U64((positions.stop << 32) - 1)
    return slice(keys.searchsorted(first), keys.searchsorted(last, "right"))


class Entries(NamedTuple):
    """Ids in the order of their keys, and where their rows are."""

    ids: np.ndarray
    keys: np.ndarray
    locations: np.ndarray  # int64: addresses in mapped files, or row numbers in a live table

    def pick(self, index: np.ndarray | slice) -> "Entries":
        return Entries(*(column[index] for column in self))

    def within(self, positions: range) -> "Entries":
        return self.pick(within(self.keys, positions))


NO_ENTRIES = Entries(NO_IDS, NO_IDS.view(_U64), NO_IDS)


def joined(pieces: Sequence[Entries]) -> Entries:
    """One after another, so the result has yet to be sorted."""
    return Entries(*(np.concatenate(column) for column in zip(NO_ENTRIES, *pieces, strict=True)))


def merged(layers: Sequence[Entries]) -> Entries:
    """Each id once, from the first of `layers` that has it."""
    if len(layers) == 1:
        return layers[0]
    entries = joined(layers)
    by_key = entries.keys.argsort(kind="stable")
    keys, is_first = entries.keys[by_key], np.ones(len(by_key), bool)
    is_first[1:] = keys[1:] != keys[:-1]
    return entries.pick(by_key[is_first])


class SlotOrder:
    """Cuts `positions` into about one slot for every two ids, for a directory to index."""

    def __init__(self, positions: range, num_ids: int) -> None:
        self.start = positions.start
        self.count = min(max(num_ids // 2, 1), len(positions))
        self.multiplier = (self.count << 32) // len(positions)

    def of(self, positions: np.ndarray, fraction_bits: int = 0) -> np.ndarray:
        offsets = (positions - self.start).view(_U64)
        return (offsets * _U64(self.multiplier) >> _U64(32 - fraction_bits)).view(np.int64)

    def of_one(self, position: int) -> int:
        return (position - self.start) * self.multiplier >> 32

    def directory(self, keys: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """uint32[count + 1] in pieces: how many of the sorted keys lie before each slot."""
        done = seen = 0
        for chunk in keys:
            if len(slots := self.of(positions_of(chunk))):
                counts = np.bincount(slots - done + 1, minlength=1)
                yield (seen + counts.cumsum()[:-1]).astype("<u4")
                done, seen = int(slots[-1]) + 1, seen + len(slots)
        yield np.full(self.count + 1 - done, seen, "<u4")
