"""Gives rows to a batch's misses in the order of their hashes, so the ids alone decide."""

from typing import Any

import numpy as np
from numba import int16, int32, int64

from ..layout import BUCKET_ROWS
from ..policies import (
    AGE_SHIFT,
    ALWAYS,
    FAR_TURNOVERS,
    FREQUENCY,
    LFU,
    LRU,
    MAX_TURNOVER,
    NEAR_TURNOVERS,
)
from ..state import (
    CLOCK_FIELDS,
    COUNT_BITS,
    MAX_COUNT,
    OCCUPIED,
    RATE,
    RATE_SHIFT,
    STEP,
)
from . import history, probe
from .intrinsics import count_bits, lowest_bit, pointer, prefetch, shift_right, wrapping_add
from .launch import Pointer, compiled, inlined
from .vectors import HELD, weakest

Array = Any
_SIGN = -(2**63)
_AHEAD = 4


@compiled
def _insertion_sort(keys: Array, places: Array, begin: int, end: int, gap: int) -> None:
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
    low, high = 1 << 32, 0
    for i in range(count):
        unsorted[i] = probe.id_hash(batch[misses[i]])
        low, high = min(low, shift_right(unsorted[i], 32)), max(high, shift_right(unsorted[i], 32))
    shift = 0
    while (high - low) >> shift > 2 * count:
        shift += 1
    ends = np.zeros(2 * count + 2, np.int64)
    for i in range(count):
        ends[((shift_right(unsorted[i], 32) - low) >> shift) + 1] += 1
    fullest = 0
    for i in range(1, len(ends)):
        fullest = max(fullest, ends[i])
        ends[i] += ends[i - 1]
    hashes, places = np.empty(count, np.int64), np.empty(count, np.int64)
    for i in range(count):
        bin_ = (shift_right(unsorted[i], 32) - low) >> shift
        hashes[ends[bin_]], places[ends[bin_]] = unsorted[i], misses[i]
        ends[bin_] += 1
    if fullest > 64:  # Much-repeated ids can share a bin: Shell's passes keep that from squaring.
        begin = 0
        for end in ends:
            gap = (end - begin) // 3
            while gap > 4:
                _insertion_sort(hashes, places, begin, int64(end), gap | 1)
                gap //= 3
            begin = int64(end)
    _insertion_sort(hashes, places, int64(0), count, int64(1))
    return hashes, places


@inlined
def free_row(tags: Pointer, first: int, second: int, width: int) -> int:
    """The lowest free row of the emptier bucket, the first if they tie; or -1."""
    in_first = probe.rows_with_tag(tags, first, width, 0)
    in_second = probe.rows_with_tag(tags, second, width, 0)
    if not in_first | in_second:
        return -1
    if count_bits(in_second) > count_bits(in_first):
        return second + lowest_bit(in_second)
    return first + lowest_bit(in_first)


@inlined
def _weakest_in(map_: Pointer, bucket: int, width: int, step: int, turnover: int) -> int:
    uses, hold = pointer(map_[probe.USES], int64), map_[probe.HOLD]
    terms = (NEAR_TURNOVERS * turnover, FAR_TURNOVERS * turnover)
    if map_[probe.RANKING] == FREQUENCY:
        return weakest(FREQUENCY, uses, bucket, width, step, hold, terms)
    if map_[probe.RANKING] == LFU:
        return weakest(LFU, uses, bucket, width, step, hold, terms)
    return weakest(LRU, uses, bucket, width, step, hold, terms)


@inlined
def _victim(map_: Pointer, first: int, second: int, width: int, step: int, turnover: int) -> int:
    """Of the rows not held, the one with the lowest score, then the oldest, then the lowest."""
    lower, upper = min(first, second), max(first, second)
    in_lower = _weakest_in(map_, lower, width, step, turnover)
    in_upper = _weakest_in(map_, upper, width, step, turnover)
    if min(in_lower, in_upper) == HELD:
        return -1
    return upper + (in_upper & 31) if in_upper >> 5 < in_lower >> 5 else lower + (in_lower & 31)


@inlined
def locate(map_: Pointer, h: int) -> tuple[int, int, int]:
    """An id's local partition, its first row and its size."""
    starts = pointer(map_[probe.STARTS], int64)
    partition = probe.local_partition(
        h, map_[probe.PARTITIONS], map_[probe.FIRST_PARTITION], map_[probe.LOCAL_PARTITIONS]
    )
    return partition, starts[partition], starts[partition + 1] - starts[partition]


@inlined
def _prefetch_candidates(map_: Pointer, h: int) -> None:
    _, start, size = locate(map_, h)
    prefetch(pointer(map_[probe.HISTORY], int32), history.set_of(h, start, size))
    for bucket in probe.buckets(h, start, size - 1):
        prefetch(pointer(map_[probe.TAGS], int16), bucket)
        for line in range(0, BUCKET_ROWS, 8):
            prefetch(pointer(map_[probe.USES], int64), bucket + line)


@inlined
def _admissible(map_: Pointer, h: int, count: int, step: int) -> bool:
    if count < map_[probe.SIGHTINGS]:
        return False
    if map_[probe.THRESHOLD] == ALWAYS:
        return True
    draw = probe.mix(wrapping_add(probe.mix(h ^ map_[probe.KEY]), step))
    return shift_right(draw, 32) < map_[probe.THRESHOLD]


@compiled
def place_misses(
    map_: Pointer, hashes: Array, places: Array, counted: int, rows: Pointer, moves: Array
) -> tuple[int, int, int]:
    """Admit what can be, and write every miss's row. The clocks have been advanced.

    `moves[i]` gets an admission's row, its place in the batch, and the evicted id's count or -1.
    Returns the numbers of admissions, of fallback reads, and of ids for which no row was left.
    """
    tags, uses = pointer(map_[probe.TAGS], int16), pointer(map_[probe.USES], int64)
    counts, clock = pointer(map_[probe.HISTORY], int32), pointer(map_[probe.CLOCK], int64)
    remembers = map_[probe.RANKING] == FREQUENCY or map_[probe.SIGHTINGS] > 1
    admitted = fallback_reads = overflows = end = 0
    current, step, turnover = -1, 0, 1
    while end < len(hashes):
        begin, h, count = end, hashes[end], 0
        while end < len(hashes) and hashes[end] == h:
            count += pointer(counted, np.uint8)[places[end]] != 0 if counted else 1
            end += 1
        _prefetch_candidates(map_, hashes[min(end + _AHEAD, len(hashes) - 1)])
        partition, start, size = locate(map_, h)
        if partition != current:
            current, step = partition, clock[partition * CLOCK_FIELDS + STEP]
            rate = max(clock[partition * CLOCK_FIELDS + RATE], 1)
            turnover = min(max((size << (AGE_SHIFT + RATE_SHIFT)) // rate, 1), MAX_TURNOVER)

        row = -1
        if count and remembers:
            count += history.take(counts, h, start, size)
        if count and _admissible(map_, h, count, step):
            first, second = probe.buckets(h, start, size - 1)
            width = min(size - 1, BUCKET_ROWS)
            row, evicted_count = free_row(tags, first, second, width), -1
            if row >= 0:
                clock[partition * CLOCK_FIELDS + OCCUPIED] += 1
            else:
                row = _victim(map_, first, second, width, step, turnover)
                evicted_count = uses[max(row, start)] & MAX_COUNT
                overflows += row < 0
            if row >= 0:
                tags[row], uses[row] = probe.tag_of(h), step << COUNT_BITS | min(count, MAX_COUNT)
                moves[admitted, 0], moves[admitted, 1] = row, places[begin]
                moves[admitted, 2] = evicted_count
                admitted += 1
        if row < 0:
            row = start + size - 1
            fallback_reads += end - begin
            if count and remembers:
                history.put(counts, h, start, size, count, step)
        for i in range(begin, end):
            rows[places[i]] = row
    return admitted, fallback_reads, overflows


@compiled
def swap_ids(
    map_: Pointer, batch: Pointer, moves: Array, count: int, log: Pointer, stride: int
) -> int:
    """Write the new owners, log each move and remember the evicted ids. Returns their number.

    This waits until all misses are placed, so that each of its loads can be prefetched.
    """
    ids, counts = pointer(map_[probe.IDS], int64), pointer(map_[probe.HISTORY], int32)
    evictions = 0
    for i in range(count):
        prefetch(ids, moves[min(i + 4 * _AHEAD, count - 1), 0])
        row, id_, reused = moves[i, 0], batch[moves[i, 1]], moves[i, 2] >= 0
        log[i], log[stride + i] = row, id_
        log[2 * stride + i], log[3 * stride + i] = reused, ids[row] if reused else 0
        ids[row] = id_
        evictions += reused
    if evictions and map_[probe.RANKING] == FREQUENCY:
        clock = pointer(map_[probe.CLOCK], int64)
        for i in range(count):
            later = probe.id_hash(log[3 * stride + min(i + 2 * _AHEAD, count - 1)])
            _, start, size = locate(map_, later)
            prefetch(counts, history.set_of(later, start, size))
            if moves[i, 2] >= 0:
                h = probe.id_hash(log[3 * stride + i])
                partition, start, size = locate(map_, h)
                step = clock[partition * CLOCK_FIELDS + STEP]
                history.put(counts, h, start, size, moves[i, 2], step)
    return evictions
