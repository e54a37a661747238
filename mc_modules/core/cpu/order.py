"""Sorts a batch's misses by hash, so that the ids alone decide the order of their placing."""

import numpy as np
from numba import int64

from . import probe
from .intrinsics import data, shift_right
from .launch import Array, Pointer, compiled

_SIGN = -(2**63)
# With this many bins for each miss, few share one, and the last pass seldom mispredicts.
_BINS_PER_MISS = 2


@compiled
def _insertion_sort(keys: Pointer, places: Pointer, begin: int, end: int, gap: int) -> None:
    for i in range(begin + gap, end):
        key, place, j = keys[i], places[i], i
        while j - gap >= begin and keys[j - gap] ^ _SIGN > key ^ _SIGN:
            keys[j], places[j] = keys[j - gap], places[j - gap]
            j -= gap
        keys[j], places[j] = key, place


@compiled
def sort_by_hash(batch: Pointer, misses: Array, count: int) -> tuple[Array, Array]:
    """The hashes of `batch[misses[:count]]` in unsigned order, and the misses in that order.

    Hashes are uniform, so a counting sort on their top bits leaves little to an insertion sort.
    """
    unsorted = np.empty(count, np.int64)
    for i in range(count):
        unsorted[i] = batch[misses[i]]
    low, high = 1 << 32, 0
    for i in range(count):
        unsorted[i] = probe.id_hash(unsorted[i])
        low, high = min(low, shift_right(unsorted[i], 32)), max(high, shift_right(unsorted[i], 32))
    shift = 0
    while (high - low) >> shift > _BINS_PER_MISS * count:
        shift += 1
    ends = np.zeros(((high - low) >> shift) + 2, np.int64)
    for i in range(count):
        ends[np.uint64(((shift_right(unsorted[i], 32) - low) >> shift) + 1)] += 1
    fullest = total = 0
    for i in range(len(ends)):
        fullest, total = max(fullest, ends[i]), total + ends[i]
        ends[i] = total
    hashes, places = np.empty(count, np.int64), np.empty(count, np.int64)
    for i in range(count):
        bin_ = np.uint64((shift_right(unsorted[i], 32) - low) >> shift)
        at = ends[bin_]
        data(hashes)[at], data(places)[at], ends[bin_] = unsorted[i], misses[i], at + 1
    if fullest > 64:  # Much-repeated ids can share a bin: Shell's passes keep that from squaring.
        begin = 0
        for end in ends:
            gap = (end - begin) // 3
            while gap > 4:
                _insertion_sort(data(hashes), data(places), begin, int64(end), gap | 1)
                gap //= 3
            begin = int64(end)
    _insertion_sort(data(hashes), data(places), int64(0), count, int64(1))
    return hashes, places
