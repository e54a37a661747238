"""Ids as a store's keys, and which of them are a rank's.

An id's key is its 8 bytes, big-endian. Keys of any other length are metadata keys.
"""

from collections.abc import Iterable, Iterator
from itertools import compress, islice
from typing import NamedTuple, TypeVar

import numpy as np

KEY_BYTES = 8
NO_IDS = np.empty(0, np.int64)

Items = dict[bytes, bytes]  # keys with their values
Sliced = TypeVar("Sliced", np.ndarray, list[bytes], range)


def keys_of(ids: np.ndarray) -> list[bytes]:
    """The keys of int64 ids."""
    return ids.astype(">i8").view(f"V{KEY_BYTES}").tolist()


def ids_of(keys: Iterable[bytes]) -> np.ndarray:
    """The int64 ids of keys."""
    return np.frombuffer(b"".join(keys), ">i8").astype(np.int64)


def distinct(ids: np.ndarray) -> np.ndarray:
    """Each of `ids` once, ascending. `np.unique` hashes first, which takes several times longer."""
    ordered = np.sort(ids)
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return ordered[is_first]


def pieces(whole: Sliced, size: int) -> Iterator[Sliced]:
    """Consecutive ones of at most `size`."""
    return (whole[start : start + size] for start in range(0, len(whole), size))


def chunks_of(scan: Iterable[tuple[bytes, bytes]], size: int) -> Iterator[Items]:
    rest = iter(scan)
    while items := dict(islice(rest, size)):
        yield items


def without_metadata(items: Items) -> Items:
    """Those of `items` whose keys are ids."""
    if set(map(len, items)) <= {KEY_BYTES}:
        return items
    return {key: value for key, value in items.items() if len(key) == KEY_BYTES}


def partitions_of(ids: np.ndarray, count: int) -> np.ndarray:
    """Each id's partition, in a map that has `count` of them."""
    import torch  # which naming a store, or describing one, does not need

    from ..core.hashing import partition_of

    return partition_of(torch.from_numpy(ids), count).numpy()


class PartitionRange(NamedTuple):
    """The ids of partitions `start` to `stop`, out of `total`. By default, all ids."""

    start: int = 0
    stop: int = 1
    total: int = 1

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.total

    def among(self, count: int) -> range:
        """The partitions that these ids can have in a map with `count` of them."""
        if self.start == self.stop:
            return range(0)
        return range(self.start * count // self.total, -(-self.stop * count // self.total))

    def overlaps(self, other: "PartitionRange") -> bool:
        mine = self.among(other.total)
        return max(mine.start, other.start) < min(mine.stop, other.stop)

    def has(self, ids: np.ndarray) -> np.ndarray:
        """A mask of the int64 `ids` that are in this share."""
        if self.is_whole:
            return np.ones(len(ids), bool)
        partitions = partitions_of(ids, self.total)
        return (partitions >= self.start) & (partitions < self.stop)

    def pick(self, items: Items) -> Items:
        """Those of `items` whose keys are ids in this share."""
        items = without_metadata(items)
        if self.is_whole:
            return items
        return dict(compress(items.items(), self.has(ids_of(items)).tolist()))
