"""Gives rows to a run of sorted misses, one after the other."""

from numba import int16, int32, int64

from .. import jobs
from ..layout import BUCKET_ROWS
from ..policies import (
    AGE_SHIFT,
    ALWAYS,
    BY_BALANCE,
    CONTEST_SIGHTINGS,
    CONTESTS,
    FREQUENCY,
    LONG_SHOTS,
    MAX_TURNOVER,
)
from ..state import CLOCK_FIELDS, COUNT_BITS, MAX_COUNT, OCCUPIED, RATE, RATE_SHIFT
from . import history, probe
from .intrinsics import advance, pointer, prefetch, shift_right, stack_array, wrapping_add
from .launch import Pointer, compiled, inlined
from .order import Misses
from .victims import beats, free_row, weakest_row

# Misses whose addresses are worked out together, in vectors, and how far ahead lines are fetched.
_CHUNK, _AHEAD = 256, 2
_PADDED_CHUNK = _CHUNK + _AHEAD


@inlined
def _admissible(map_: Pointer, h: int, count: int, step: int) -> bool:
    if count < map_[jobs.SIGHTINGS]:
        return False
    if map_[jobs.THRESHOLD] == ALWAYS:
        return True
    draw = probe.mix(wrapping_add(probe.mix(h ^ map_[jobs.KEY]), step))
    return shift_right(draw, 32) < map_[jobs.THRESHOLD]


@inlined
def _is_long_shot(h: int, step: int) -> bool:
    return probe.mix(h ^ step) & (LONG_SHOTS - 1) == 0


@inlined
def _remembers_evicted(map_: Pointer) -> bool:
    return map_[jobs.RANKING] == FREQUENCY or map_[jobs.CONTESTS] != 0


@inlined
def turnover_of(clock: Pointer, size: int) -> int:
    """In sixteenths of a step, for a partition of `size` rows."""
    return min(max((size << (AGE_SHIFT + RATE_SHIFT)) // max(clock[RATE], 1), 1), MAX_TURNOVER)


@compiled
def place_misses(
    map_: Pointer, misses: Misses, distinct: int, step: int, batch: Pointer, rows: Pointer
) -> tuple[int, int]:
    """Give rows to those of a run's ids that can have one, and list them as its admissions.

    Returns the numbers of admissions, and of ids for which no row was left. `batch` and `rows`
    are only prefetched.
    """
    tags, uses = pointer(map_[jobs.TAGS], int16), pointer(map_[jobs.USES], int64)
    remembered, clocks = pointer(map_[jobs.HISTORY], int32), pointer(map_[jobs.CLOCK], int64)
    remembers = _remembers_evicted(map_) or map_[jobs.SIGHTINGS] > 1
    contests, starts = map_[jobs.CONTESTS], pointer(map_[jobs.STARTS], int64)
    admitted = overflows = 0
    current, turnover, ranks = -1, 1, True
    hashes, drawn = stack_array(_PADDED_CHUNK), stack_array(_PADDED_CHUNK)
    parts, sizes = stack_array(_PADDED_CHUNK), stack_array(_PADDED_CHUNK)
    firsts, seconds = stack_array(_PADDED_CHUNK), stack_array(_PADDED_CHUNK)
    for at in range(0, distinct, _CHUNK):
        known = min(_PADDED_CHUNK, distinct - at)
        for i in range(known):
            hashes[i] = misses.hashes[misses.starts[misses.order[at + i]]]
        for i in range(known):
            parts[i], start, sizes[i] = probe.locate(map_, hashes[i])
            firsts[i], seconds[i] = probe.buckets(hashes[i], start, sizes[i] - 1)
            drawn[i] = history.drawn_way(hashes[i], sizes[i], step)
        for i in range(min(_CHUNK, known)):
            h, miss, size = hashes[i], misses.order[at + i], sizes[i]
            clock = advance(clocks, parts[i] * CLOCK_FIELDS)
            free, later = size - 1 - clock[OCCUPIED], min(i + _AHEAD, known - 1)
            if free:
                prefetch(tags, firsts[later])
                prefetch(tags, seconds[later])
            if ranks and free < size >> 4:
                for line in range(0, BUCKET_ROWS, 8):
                    prefetch(uses, firsts[later] + line)
                    prefetch(uses, seconds[later] + line)

            count, found, row, evicted_uses = misses.sightings[miss], (0, 0, 0), -1, 0
            if remembers:
                found = history.search(remembered, h, misses.sets[miss], size)
                count += history.count_in(remembered, found)
                found = history.remove(remembered, found)
            contested = contests == CONTESTS or (
                contests == BY_BALANCE and uses[starts[parts[i] + 1] - 1] <= 0
            )
            ranks = not contested or count >= CONTEST_SIGHTINGS
            tries = ranks or (contests == BY_BALANCE and _is_long_shot(h, step))
            if (tries or free) and _admissible(map_, h, count, step):
                first, second, width = firsts[i], seconds[i], min(size - 1, BUCKET_ROWS)
                row = free_row(tags, first, second, width) if free else -1
                if row >= 0:
                    clock[OCCUPIED] += 1
                elif tries:
                    if parts[i] != current:
                        current, turnover = parts[i], turnover_of(clock, size)
                    row = weakest_row(map_, first, second, width, step, turnover)
                    if row < 0:
                        overflows += ranks
                    elif contested and not beats(count, uses[row], step, turnover):
                        row = -1
                    else:
                        evicted_uses = max(uses[row], 1)
            if row >= 0:
                tags[row], uses[row] = probe.tag_of(h), step << COUNT_BITS | min(count, MAX_COUNT)
                misses.winners[admitted], misses.rows[admitted] = misses.starts[miss], row
                misses.evicted_uses[admitted] = evicted_uses
                admitted += 1
                prefetch(pointer(map_[jobs.IDS], int64), row)
                prefetch(batch, misses.places[misses.starts[miss]])
                prefetch(rows, misses.places[misses.starts[miss]])
            elif remembers:
                history.put(remembered, found, h, count, drawn[i])
    return admitted, overflows


@compiled
def remember_evicted(map_: Pointer, ids: Pointer, uses: Pointer, count: int, step: int) -> None:
    """Put the counts of evicted `ids` into the history. Where `uses` is 0, nobody was evicted."""
    remembered, hashes, sets = (
        pointer(map_[jobs.HISTORY], int32),
        stack_array(_CHUNK),
        stack_array(_CHUNK),
    )
    sizes, drawn = stack_array(_CHUNK), stack_array(_CHUNK)
    for at in range(0, count if _remembers_evicted(map_) else 0, _CHUNK):
        known = min(_CHUNK, count - at)
        for i in range(known):
            hashes[i] = probe.id_hash(ids[at + i])
            _, start, sizes[i] = probe.locate(map_, hashes[i])
            sets[i] = history.set_of(hashes[i], start, sizes[i])
            drawn[i] = history.drawn_way(hashes[i], sizes[i], step)
        for i in range(known):
            prefetch(remembered, sets[min(i + 8 * _AHEAD, known - 1)])
            if uses[at + i]:
                found = history.search(remembered, hashes[i], sets[i], sizes[i])
                history.put(remembered, found, hashes[i], uses[at + i] & MAX_COUNT, drawn[i])
