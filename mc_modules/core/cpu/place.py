"""Gives rows to a group's sorted misses, one after the other."""

from numba import int16, int32, int64

from ..layout import BUCKET_ROWS
from ..policies import AGE_SHIFT, ALWAYS, CONTEST_SIGHTINGS, FREQUENCY, MAX_TURNOVER
from ..state import CLOCK_FIELDS, COUNT_BITS, MAX_COUNT, OCCUPIED, RATE, RATE_SHIFT, STEP
from . import history, probe
from .group import Work
from .intrinsics import advance, pointer, prefetch, shift_right, wrapping_add
from .launch import Pointer, compiled, inlined
from .victims import beats, free_row, weakest_row

_AHEAD = 3


@inlined
def _prefetch_candidates(map_: Pointer, h: int, free: int, ranks: bool) -> None:
    """Only what is likely to be read in a partition with about `free` rows left."""
    _, start, size = probe.locate(map_, h)
    for bucket in probe.buckets(h, start, size - 1):
        if ranks and free < size >> 4:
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


@inlined
def _remembers_evicted(map_: Pointer) -> bool:
    return map_[probe.RANKING] == FREQUENCY or map_[probe.CONTESTED] != 0


@compiled
def place_misses(map_: Pointer, work: Work, total: int) -> tuple[int, int, int]:
    """Give rows to the misses that can have one, once the clocks have advanced.

    Lists the admissions' indices in `spare_misses`, and their victims' uses or 0 in `spare_hashes`.
    Returns the numbers of admissions, of their lookups, and of ids for which no row was left.
    """
    tags, uses = pointer(map_[probe.TAGS], int16), pointer(map_[probe.USES], int64)
    remembered, clocks = pointer(map_[probe.HISTORY], int32), pointer(map_[probe.CLOCK], int64)
    remembers = _remembers_evicted(map_) or map_[probe.SIGHTINGS] > 1
    contested = map_[probe.CONTESTED] != 0
    admitted = lookups = overflows = 0
    current, step, turnover, ranks = -1, 0, 1, True
    for i in range(total):
        h, miss = work.hashes[i], work.misses[i]
        partition, start, size = probe.locate(map_, h)
        clock = advance(clocks, partition * CLOCK_FIELDS)
        if partition != current:
            current, step, rate = partition, clock[STEP], max(clock[RATE], 1)
            turnover = min(max((size << (AGE_SHIFT + RATE_SHIFT)) // rate, 1), MAX_TURNOVER)
        free = size - 1 - clock[OCCUPIED]
        if ranks:
            _prefetch_candidates(map_, work.hashes[min(i + _AHEAD, total - 1)], free, ranks)

        count, found, row, evicted_uses = work.sightings[miss], (0, 0, 0), -1, 0
        if remembers:
            found = history.search(remembered, h, start, size)
            count += history.count_in(remembered, found)
            found = history.remove(remembered, found)
        ranks = not contested or count >= CONTEST_SIGHTINGS
        if (ranks or free) and _admissible(map_, h, count, step):
            first, second = probe.buckets(h, start, size - 1)
            width = min(size - 1, BUCKET_ROWS)
            row = free_row(tags, first, second, width) if free else -1
            if row >= 0:
                clock[OCCUPIED] += 1
            elif ranks:
                row = weakest_row(map_, first, second, width, step, turnover)
                evicted_uses = max(uses[max(row, start)], 1)
                overflows += row < 0
                if contested and row >= 0 and not beats(count, uses[row], step, turnover):
                    row = -1
        if row >= 0:
            tags[row], uses[row] = probe.tag_of(h), step << COUNT_BITS | min(count, MAX_COUNT)
            prefetch(pointer(map_[probe.IDS], int64), row)
            work.rows[miss] = row
            work.spare_misses[admitted], work.spare_hashes[admitted] = miss, evicted_uses
            admitted += 1
            lookups += work.sightings[miss] + work.reads[miss]
        elif remembers:
            history.put(remembered, found, h, size, count, step)
    return admitted, lookups, overflows


@compiled
def swap_ids(map_: Pointer, work: Work, admitted: int, log: Pointer, stride: int) -> int:
    """Write the new owners, log each move and remember the evicted ids. Returns their number."""
    ids, remembered = pointer(map_[probe.IDS], int64), pointer(map_[probe.HISTORY], int32)
    remembers, evictions = _remembers_evicted(map_), 0
    for i in range(admitted):
        miss, evicted_uses = work.spare_misses[i], work.spare_hashes[i]
        row, id_ = work.rows[miss], work.ids[miss]
        log[i], log[stride + i] = row, id_
        log[2 * stride + i], log[3 * stride + i] = evicted_uses, ids[row] if evicted_uses else 0
        if evicted_uses and remembers:
            h = probe.id_hash(ids[row])
            _, start, size = probe.locate(map_, h)
            prefetch(remembered, history.set_of(h, start, size))
            work.hashes[evictions], work.misses[evictions] = h, evicted_uses & MAX_COUNT
        ids[row] = id_
        evictions += evicted_uses != 0
    clocks = pointer(map_[probe.CLOCK], int64)
    for i in range(evictions if remembers else 0):
        h, count = work.hashes[i], work.misses[i]
        partition, start, size = probe.locate(map_, h)
        found = history.search(remembered, h, start, size)
        history.put(remembered, found, h, size, count, clocks[partition * CLOCK_FIELDS + STEP])
    return evictions
