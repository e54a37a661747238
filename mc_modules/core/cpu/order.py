"""Sorts a batch's misses, so that the ids alone decide the order of their placing."""

from typing import NamedTuple

from numba import int32, int64

from .. import jobs
from ..policies import STRENGTHS
from ..state import MAX_REMEMBERED
from . import balance, history, probe
from .intrinsics import advance, pointer, prefetch, shift_right, stack_array
from .launch import Pointer, compiled, inlined
from .vectors import MANTISSA_BITS
from .victims import logarithm

_SIGN = -(2**63)
# With up to this many bins for each miss, few share one, and the last pass seldom mispredicts.
_BINS_PER_MISS = 2
# Misses placed before their rows get owners: few enough for the cache, enough to hide its latency.
_RUN = 96


class Misses(NamedTuple):
    """Scratch memory: lines with an int64 for each miss."""

    # Every miss, sorted by hash.
    hashes: Pointer
    places: Pointer  # in the batch
    # The distinct ids of one run of partitions, in the same order.
    starts: Pointer  # where the id's misses start in `hashes`
    sightings: Pointer
    sets: Pointer  # of the history
    partitions: Pointer
    sizes: Pointer  # of the partition
    order: Pointer  # indices of these, in the order of placing
    # The run's admissions.
    winners: Pointer  # as in `starts`
    rows: Pointer
    evicted_uses: Pointer


MISS_LINES = len(Misses._fields)


@inlined
def misses_at(base: Pointer, count: int) -> Misses:
    return Misses(
        base,
        advance(base, count),
        advance(base, 2 * count),
        advance(base, 3 * count),
        advance(base, 4 * count),
        advance(base, 5 * count),
        advance(base, 6 * count),
        advance(base, 7 * count),
        advance(base, 8 * count),
        advance(base, 9 * count),
        advance(base, 10 * count),
    )


@compiled
def _insertion_sort(keys: Pointer, places: Pointer, begin: int, end: int, gap: int) -> None:
    for i in range(begin + gap, end):
        key, place, j = keys[i], places[i], i
        while j - gap >= begin and keys[j - gap] ^ _SIGN > key ^ _SIGN:
            keys[j], places[j] = keys[j - gap], places[j - gap]
            j -= gap
        keys[j], places[j] = key, place


@compiled
def sort_by_hash(batch: Pointer, listed: Pointer, count: int, misses: Misses) -> None:
    """Fill `hashes` and `places` from the `listed` places, in unsigned order of hashes.

    Hashes are uniform, so a counting sort on their top bits leaves little to an insertion sort.
    """
    hashes, places = misses.hashes, misses.places
    # The run's lines are not in use yet. The bins take as many as there are bins for each miss.
    unsorted, ends = misses.starts, misses.sightings
    for i in range(count):
        unsorted[i] = batch[listed[i]]
    low, high = 1 << 32, 0
    for i in range(count):
        unsorted[i] = probe.id_hash(unsorted[i])
        low, high = min(low, shift_right(unsorted[i], 32)), max(high, shift_right(unsorted[i], 32))
    shift = 0
    while (high - low) >> shift >= _BINS_PER_MISS * count:
        shift += 1
    bins = ((high - low) >> shift) + 1
    for i in range(bins):
        ends[i] = 0
    for i in range(count):
        ends[(shift_right(unsorted[i], 32) - low) >> shift] += 1
    fullest = total = 0
    for i in range(bins):
        ends[i], fullest, total = total, max(fullest, ends[i]), total + ends[i]
    for i in range(count):
        bin_ = (shift_right(unsorted[i], 32) - low) >> shift
        at = ends[bin_]
        hashes[at], places[at], ends[bin_] = unsorted[i], listed[i], at + 1
    if fullest > 64:  # Much-repeated ids can share a bin: Shell's passes keep that from squaring.
        for i in range(bins):
            begin, end = ends[i - 1] if i else 0, ends[i]
            gap = (end - begin) // 3
            while gap > 4:
                _insertion_sort(hashes, places, begin, end, gap | 1)
                gap //= 3
    _insertion_sort(hashes, places, int64(0), count, int64(1))


@compiled
def next_run(map_: Pointer, misses: Misses, begin: int, total: int, counts: int) -> tuple[int, int]:
    """List the distinct ids that have sightings, for whole partitions from the miss `begin` on.

    Returns where the run ends, and the number of those ids.
    """
    end, distinct, current = begin, 0, -1
    while end < total:
        h, first, sightings = misses.hashes[end], end, 0
        partition, start, size = probe.locate(map_, h)
        if distinct >= _RUN and partition != current:
            break
        while end < total and misses.hashes[end] == h:
            sightings += max(probe.count_at(counts, misses.places[end]), 0)
            end += 1
        misses.starts[distinct], misses.sightings[distinct] = first, sightings
        misses.sets[distinct], misses.order[distinct] = history.set_of(h, start, size), distinct
        misses.partitions[distinct], misses.sizes[distinct] = partition, size
        prefetch(pointer(map_[jobs.HISTORY], int32), misses.sets[distinct])
        distinct, current = distinct + (sightings > 0), partition
    return end, distinct


@compiled
def sort_by_strength(map_: Pointer, misses: Misses, distinct: int, tallies: Pointer) -> None:
    """Order a run from its strongest ids on, by their sightings and their remembered counts.

    It also adds the run's misses to their partitions' `tallies`.
    """
    remembered, ends = pointer(map_[jobs.HISTORY], int32), stack_array(STRENGTHS)
    ranks = misses.evicted_uses  # not in use yet
    for rank in range(STRENGTHS):
        ends[rank] = 0
    for i in range(distinct):
        h = misses.hashes[misses.starts[i]]
        found = history.search(remembered, h, misses.sets[i], misses.sizes[i])
        before = history.count_in(remembered, found)
        seen = min(misses.sightings[i] + before, MAX_REMEMBERED)
        tally = advance(tallies, misses.partitions[i] * balance.TALLY_FIELDS)
        tally[balance.MISSES] += 1
        tally[balance.RETURNS] += (before < 2) & (seen >= 2)
        ranks[i] = STRENGTHS - 1 - (logarithm(seen) >> MANTISSA_BITS)
    for i in range(distinct):
        ends[ranks[i]] += 1
    total = 0
    for rank in range(STRENGTHS):
        ends[rank], total = total, total + ends[rank]
    for i in range(distinct):
        misses.order[ends[ranks[i]]] = i
        ends[ranks[i]] += 1
