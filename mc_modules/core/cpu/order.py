"""Sorts a group's misses, so that the ids alone decide the order of their placing."""

from numba import int32, int64

from ..policies import STRENGTHS
from ..state import MAX_REMEMBERED
from . import history, probe
from .group import Work
from .intrinsics import pointer, shift_right, stack_array
from .launch import Pointer, compiled
from .vectors import MANTISSA_BITS
from .victims import logarithm

_SIGN = -(2**63)
# With up to this many bins for each miss, few share one, and the last pass seldom mispredicts.
_BINS_PER_MISS = 4


@compiled
def sort_by_hash(work: Work, count: int) -> None:
    """Sort the spare lines' `count` misses into `misses` and `hashes`, by unsigned hash.

    Hashes are uniform, so a counting sort on their top bits leaves little to an insertion sort.
    """
    unsorted, hashes, misses, ends = work.spare_hashes, work.hashes, work.misses, work.slots
    low, high = 1 << 32, 0
    for i in range(count):
        low, high = min(low, shift_right(unsorted[i], 32)), max(high, shift_right(unsorted[i], 32))
    shift = 0
    while (high - low) >> shift >= _BINS_PER_MISS * count:
        shift += 1
    bins = ((high - low) >> shift) + 1
    for i in range(bins):
        ends[i] = 0
    for i in range(count):
        ends[(shift_right(unsorted[i], 32) - low) >> shift] += 1
    total = 0
    for i in range(bins):
        ends[i], total = total, total + ends[i]
    for i in range(count):
        bin_ = (shift_right(unsorted[i], 32) - low) >> shift
        at = int64(ends[bin_])
        hashes[at], misses[at], ends[bin_] = unsorted[i], work.spare_misses[i], at + 1
    for i in range(1, count):
        h, miss, j = hashes[i], misses[i], i
        while j > 0 and hashes[j - 1] ^ _SIGN > h ^ _SIGN:
            hashes[j], misses[j] = hashes[j - 1], misses[j - 1]
            j -= 1
        hashes[j], misses[j] = h, miss


@compiled
def sort_by_strength(map_: Pointer, work: Work, count: int) -> None:
    """Put the strongest misses first, by their counts with the history's. Ties keep their order."""
    remembered, ranks, ends = (
        pointer(map_[probe.HISTORY], int32),
        work.slots,
        stack_array(STRENGTHS),
    )
    for rank in range(STRENGTHS):
        ends[rank] = 0
    for i in range(count):
        h, miss = work.hashes[i], work.misses[i]
        work.spare_hashes[i], work.spare_misses[i] = h, miss
        _, start, size = probe.locate(map_, h)
        found = history.search(remembered, h, start, size)
        seen = min(work.sightings[miss] + history.count_in(remembered, found), MAX_REMEMBERED)
        ranks[i] = STRENGTHS - 1 - (logarithm(seen) >> MANTISSA_BITS)
    for i in range(count):
        ends[ranks[i]] += 1
    total = 0
    for rank in range(STRENGTHS):
        ends[rank], total = total, total + ends[rank]
    for i in range(count):
        at = ends[ranks[i]]
        work.hashes[at], work.misses[at] = work.spare_hashes[i], work.spare_misses[i]
        ends[ranks[i]] = at + 1
