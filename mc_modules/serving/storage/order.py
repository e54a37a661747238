"""The order of ids in a snapshot.

Ids are sorted by an unsigned 64-bit key: the id's hash, or `id << 32` in a table that is not
managed. The upper half of the key is the id's position. A partition is a range of positions, and so
is a rank's share of a table. Files therefore fit together whatever the world size or table size.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from ...core import hashing
from ..manifest import TableSpec

POSITIONS = 1 << 32
# How many ids are sorted and compared at a time.
IDS_PER_SLICE = 1 << 16

_U64 = np.uint64


def keys_of(ids: np.ndarray, managed: bool) -> np.ndarray:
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


def positions_of_partitions(partitions: range, num_partitions: int) -> range:
    start, stop = (-(-p * POSITIONS // num_partitions) for p in (partitions.start, partitions.stop))
    return range(start, stop)


def slices(positions: range, num_ids: int, size: int | None = None) -> Iterator[range]:
    """Consecutive ranges that each hold about `size` of `num_ids` evenly spread ids."""
    count = min(max(-(-num_ids // (size or IDS_PER_SLICE)), 1), len(positions))
    edges = [positions.start + i * len(positions) // max(count, 1) for i in range(count + 1)]
    return (range(start, stop) for start, stop in pairwise(edges))


def within(keys: np.ndarray, positions: range) -> slice:
    """The sorted `keys` that lie in `positions`."""
    start, stop = positions_of(keys).searchsorted([positions.start, positions.stop])
    return slice(start, stop)


def first_of_each(keys: np.ndarray) -> np.ndarray:
    """The indices that sort `keys`, keeping only the first of equal ones."""
    order = keys.argsort(kind="stable")
    ordered, first = keys[order], np.ones(len(keys), bool)
    first[1:] = ordered[1:] != ordered[:-1]
    return order[first]


def match(old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of sorted keys: each new one's place in `old`, whether it is there, and the old ones gone."""
    places = old.searchsorted(new)
    known = places < len(old)
    known[known] = old[places[known]] == new[known]
    gone = np.ones(len(old), bool)
    gone[places[known]] = False
    return places, known, gone


class Slots:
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
