"""Gives rows to ids, one after the other: to a step's misses, or to refill a map.

Misses are sorted first, so that the ids alone decide the order of their placing.
"""

from typing import NamedTuple

import torch
from numba import int16, int32, int64

from .. import jobs
from ..layout import BUCKET_ROWS
from ..policies import BY_BALANCE, CONTEST_SIGHTINGS, CONTESTS, STRENGTHS
from ..state import CLOCK_FIELDS, COUNT_BITS, MAX_COUNT, MAX_REMEMBERED, OCCUPIED
from . import history, probe, rules
from .intrinsics import advance, count_bits, lowest_bit, pointer, prefetch, shift_right, stack_array
from .launch import ARGS, Kernel, Pointer, compiled, inlined

_SIGN = -(2**63)
# With up to this many bins for each miss, few share one, and the last pass seldom mispredicts.
_BINS_PER_MISS = 2
# Misses placed before their rows get owners: few enough for the cache, enough to hide its latency.
_RUN = 96
# Misses whose addresses are worked out together, in vectors, and how far ahead lines are fetched.
_CHUNK, _AHEAD = 256, 2
_PADDED_CHUNK = _CHUNK + _AHEAD
_BATCH, _USES, _MAP = range(ARGS, ARGS + 3)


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
        tally = advance(tallies, misses.partitions[i] * rules.TALLY_FIELDS)
        tally[rules.MISSES] += 1
        tally[rules.RETURNS] += (before < 2) & (seen >= 2)
        ranks[i] = STRENGTHS - 1 - (rules.logarithm(seen) >> rules.MANTISSA_BITS)
    for i in range(distinct):
        ends[ranks[i]] += 1
    total = 0
    for rank in range(STRENGTHS):
        ends[rank], total = total, total + ends[rank]
    for i in range(distinct):
        misses.order[ends[ranks[i]]] = i
        ends[ranks[i]] += 1


@inlined
def _free_row(tags: Pointer, first: int, second: int, width: int) -> int:
    """The lowest free row of the emptier bucket, the first if they tie; or -1."""
    in_first = probe.rows_with_tag(tags, first, width, 0)
    in_second = probe.rows_with_tag(tags, second, width, 0)
    if not in_first | in_second:
        return -1
    if count_bits(in_second) > count_bits(in_first):
        return second + lowest_bit(in_second)
    return first + lowest_bit(in_first)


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
    remembers = history.remembers_evicted(map_) or map_[jobs.SIGHTINGS] > 1
    contests, starts = map_[jobs.CONTESTS], pointer(map_[jobs.STARTS], int64)
    admitted = overflows = 0
    current, turnover, ranks = -1, 1, True
    hashes, drawn = stack_array(_PADDED_CHUNK), stack_array(_PADDED_CHUNK)
    partitions, sizes = stack_array(_PADDED_CHUNK), stack_array(_PADDED_CHUNK)
    firsts, seconds = stack_array(_PADDED_CHUNK), stack_array(_PADDED_CHUNK)
    for at in range(0, distinct, _CHUNK):
        known = min(_PADDED_CHUNK, distinct - at)
        for i in range(known):
            hashes[i] = misses.hashes[misses.starts[misses.order[at + i]]]
        for i in range(known):
            partitions[i], start, sizes[i] = probe.locate(map_, hashes[i])
            firsts[i], seconds[i] = probe.buckets(hashes[i], start, sizes[i] - 1)
            drawn[i] = history.drawn_way(hashes[i], sizes[i], step)
        for i in range(min(_CHUNK, known)):
            h, miss, size = hashes[i], misses.order[at + i], sizes[i]
            clock = advance(clocks, partitions[i] * CLOCK_FIELDS)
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
                contests == BY_BALANCE and uses[starts[partitions[i] + 1] - 1] <= 0
            )
            ranks = not contested or count >= CONTEST_SIGHTINGS
            tries = ranks or (contests == BY_BALANCE and rules.is_long_shot(h, step))
            if (tries or free) and rules.is_admissible(map_, h, count, step):
                first, second, width = firsts[i], seconds[i], min(size - 1, BUCKET_ROWS)
                row = _free_row(tags, first, second, width) if free else -1
                if row >= 0:
                    clock[OCCUPIED] += 1
                elif tries:
                    if partitions[i] != current:
                        current, turnover = partitions[i], rules.turnover_of(clock, size)
                    row = rules.weakest_row(map_, first, second, width, step, turnover)
                    if row < 0:
                        overflows += ranks
                    elif contested and not rules.beats(count, uses[row], step, turnover):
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
def _make_room(map_: Pointer, first: int, second: int, start: int, usable: int) -> int:
    """Free a row of two full buckets by moving its owner to that id's other bucket; or -1."""
    tags, ids = pointer(map_[jobs.TAGS], int16), pointer(map_[jobs.IDS], int64)
    uses, width = pointer(map_[jobs.USES], int64), min(usable, BUCKET_ROWS)
    for bucket in (first, second):
        for row in range(bucket, bucket + width):
            its_first, its_second = probe.buckets(probe.id_hash(ids[row]), start, usable)
            target = _free_row(tags, its_first, its_second, width)
            if target >= 0:
                tags[target], ids[target], uses[target] = tags[row], ids[row], uses[row]
                return row
    return -1


@Kernel
def _pack_kernel(job: Pointer) -> None:
    map_, batch = pointer(job[_MAP], int64), pointer(job[_BATCH], int64)
    tags, ids = pointer(map_[jobs.TAGS], int16), pointer(map_[jobs.IDS], int64)
    uses, clock = pointer(map_[jobs.USES], int64), pointer(map_[jobs.CLOCK], int64)
    for i in range(map_[jobs.END]):
        h = probe.id_hash(batch[i])
        partition, start, size = probe.locate(map_, h)
        if clock[partition * CLOCK_FIELDS + OCCUPIED] == size - 1:
            continue
        first, second = probe.buckets(h, start, size - 1)
        row = _free_row(tags, first, second, min(size - 1, BUCKET_ROWS))
        if row < 0:
            row = _make_room(map_, first, second, start, size - 1)
        if row >= 0:
            tags[row], ids[row] = probe.tag_of(h), batch[i]
            uses[row] = pointer(job[_USES], int64)[i]
            clock[partition * CLOCK_FIELDS + OCCUPIED] += 1


def pack(state: jobs.MapState, ids: torch.Tensor, uses: torch.Tensor) -> None:
    """Give rows to distinct `ids`, as tightly as it can, until none is left. Evicts nobody."""
    line = jobs.describe_maps([state], (0, len(ids)))
    _pack_kernel((ids.data_ptr(), uses.data_ptr(), line.ctypes.data))
