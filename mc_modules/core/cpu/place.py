"""Gives rows to a batch's misses in the order of their hashes, so the ids alone decide."""

from numba import int16, int32, int64

from ..layout import BUCKET_ROWS
from ..policies import (
    AGE_SHIFT,
    ALWAYS,
    FREQUENCY,
    MAX_TURNOVER,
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
from .intrinsics import pointer, prefetch, shift_right, wrapping_add
from .launch import Pointer, compiled, inlined
from .victims import free_row, weakest_row

_AHEAD = 3
# Misses placed before their rows get owners: few enough for the cache, enough to hide its latency.
_RUN = 64


@inlined
def locate(map_: Pointer, h: int) -> tuple[int, int, int]:
    """An id's local partition, its first row and its size."""
    starts = pointer(map_[probe.STARTS], int64)
    partition = probe.local_partition(
        h, map_[probe.PARTITIONS], map_[probe.FIRST_PARTITION], map_[probe.LOCAL_PARTITIONS]
    )
    return partition, starts[partition], starts[partition + 1] - starts[partition]


@inlined
def _prefetch_candidates(map_: Pointer, h: int, free: int) -> None:
    """Only what is likely to be read in a partition with about `free` rows left."""
    _, start, size = locate(map_, h)
    prefetch(pointer(map_[probe.HISTORY], int32), history.set_of(h, start, size))
    for bucket in probe.buckets(h, start, size - 1):
        if free:
            prefetch(pointer(map_[probe.TAGS], int16), bucket)
        if free < size >> 4:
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
    map_: Pointer,
    hashes: Pointer,
    places: Pointer,
    end: int,
    total: int,
    batch_counts: int,
    rows: Pointer,
    moves: Pointer,
) -> tuple[int, int, int, int]:
    """Admit what can be of the misses from `end` on, and write their rows, for whole partitions.

    `moves` gets each admission's row, its place in the batch, and the evicted id's uses or 0.
    Returns where it stopped, and the numbers of admissions, of fallback reads, and of ids for which
    no row was left. The clocks have been advanced.
    """
    tags, uses = pointer(map_[probe.TAGS], int16), pointer(map_[probe.USES], int64)
    counts, clock = pointer(map_[probe.HISTORY], int32), pointer(map_[probe.CLOCK], int64)
    remembers = map_[probe.RANKING] == FREQUENCY or map_[probe.SIGHTINGS] > 1
    admitted = fallback_reads = overflows = 0
    current, step, turnover = -1, 0, 1
    while end < total:
        begin, h, count, lookups = end, hashes[end], 0, 0
        partition, start, size = locate(map_, h)
        if partition != current:
            if admitted >= _RUN:
                break
            current, step = partition, clock[partition * CLOCK_FIELDS + STEP]
            rate = max(clock[partition * CLOCK_FIELDS + RATE], 1)
            turnover = min(max((size << (AGE_SHIFT + RATE_SHIFT)) // rate, 1), MAX_TURNOVER)
        while end < total and hashes[end] == h:
            entry = probe.count_at(batch_counts, places[end])
            count, lookups = count + max(entry, 0), lookups + abs(entry)
            end += 1
        free = size - 1 - clock[partition * CLOCK_FIELDS + OCCUPIED]
        later = min(end + _AHEAD, total - 1)
        _prefetch_candidates(map_, hashes[later], free)
        prefetch(rows, places[later])

        row = -1
        if count and remembers:
            count += history.take(counts, h, start, size)
        if count and _admissible(map_, h, count, step):
            first, second = probe.buckets(h, start, size - 1)
            width = min(size - 1, BUCKET_ROWS)
            row = free_row(tags, first, second, width) if free else -1
            evicted_uses = 0
            if row >= 0:
                clock[partition * CLOCK_FIELDS + OCCUPIED] += 1
            else:
                row = weakest_row(map_, first, second, width, step, turnover)
                evicted_uses = max(uses[max(row, start)], 1)
                overflows += row < 0
            if row >= 0:
                tags[row], uses[row] = probe.tag_of(h), step << COUNT_BITS | min(count, MAX_COUNT)
                moves[3 * admitted], moves[3 * admitted + 1] = row, places[begin]
                moves[3 * admitted + 2] = evicted_uses
                prefetch(pointer(map_[probe.IDS], int64), row)
                admitted += 1
        if row < 0:
            row = start + size - 1
            fallback_reads += lookups
            if count and remembers:
                history.put(counts, h, start, size, count, step)
        for i in range(begin, end):
            rows[places[i]] = row
    return end, admitted, fallback_reads, overflows


@compiled
def swap_ids(
    map_: Pointer, batch: Pointer, moves: Pointer, count: int, log: Pointer, stride: int
) -> int:
    """Write the new owners, log each move and remember the evicted ids. Returns their number."""
    ids, counts = pointer(map_[probe.IDS], int64), pointer(map_[probe.HISTORY], int32)
    remembers, evictions = map_[probe.RANKING] == FREQUENCY, 0
    for i in range(count):
        row, id_, reused = moves[3 * i], batch[moves[3 * i + 1]], moves[3 * i + 2] != 0
        log[i], log[stride + i] = row, id_
        log[2 * stride + i], log[3 * stride + i] = moves[3 * i + 2], ids[row] if reused else 0
        if reused and remembers:
            h = probe.id_hash(ids[row])
            _, start, size = locate(map_, h)
            prefetch(counts, history.set_of(h, start, size))
            moves[3 * evictions], moves[3 * evictions + 2] = h, moves[3 * i + 2] & MAX_COUNT
        ids[row] = id_
        evictions += reused
    clock = pointer(map_[probe.CLOCK], int64)
    for i in range(evictions if remembers else 0):
        partition, start, size = locate(map_, moves[3 * i])
        step = clock[partition * CLOCK_FIELDS + STEP]
        history.put(counts, moves[3 * i], start, size, moves[3 * i + 2], step)
    return evictions
