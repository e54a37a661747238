"""A training step. For each group of partitions: merge repeats, mark the hits, place the misses.

A task owns whole partitions, and touches only their rows and their entries of the grouped batch.
"""

from array import array
from collections.abc import Sequence

import torch
from numba import int32, int64

from ..state import (
    ADMISSIONS,
    CLOCK_FIELDS,
    COUNT_BITS,
    EVICTIONS,
    FALLBACK_READS,
    HITS,
    LOOKUPS,
    MAX_COUNT,
    NUM_COUNTERS,
    OVERFLOWS,
    RATE,
    RATE_SHIFT,
    RATE_WINDOW,
    STEP,
    Admissions,
    MapState,
)
from . import group, history, probe
from .find import CHUNK, find_chunk
from .group import WORK_LINES, Work
from .intrinsics import advance, atomic_add, pointer, prefetch, stack_array
from .launch import Kernel, Pointer, compiled, inlined, next_task, threads_for
from .order import sort_by_hash, sort_by_strength
from .place import place_misses, swap_ids

_SORT, _STEP, _UNSORT = _PHASES = range(3)


@inlined
def _window(clock: Pointer) -> int:
    return min(max(clock[STEP], 1), RATE_WINDOW)


@compiled
def _mark_hits(map_: Pointer, work: Work, distinct: int, step: int, sums: Pointer) -> int:
    """Stamp and count the hits, give the others fallback rows, and add sightings to the rates.

    Lists the misses that have sightings in `spare_misses`, and returns their number.
    """
    uses, clocks = pointer(map_[probe.USES], int64), pointer(map_[probe.CLOCK], int64)
    starts, parts, hits = pointer(map_[probe.STARTS], int64), stack_array(CHUNK), stack_array(CHUNK)
    lookups = found = num_misses = 0
    for at in range(0, distinct, CHUNK):
        size, rows, num_hits = min(CHUNK, distinct - at), advance(work.rows, at), 0
        find_chunk(map_, advance(work.ids, at), size, rows, parts, map_[probe.USES])
        for i in range(size):
            sightings, missed = work.sightings[at + i], rows[i] >> 63
            clocks[parts[i] * CLOCK_FIELDS + RATE] += sightings << RATE_SHIFT
            lookups += sightings + work.reads[at + i]
            found += (sightings + work.reads[at + i]) & ~missed
            rows[i] += starts[parts[i] + 1] & missed
            hits[num_hits] = work.spare_misses[num_misses] = at + i
            num_hits += 1 + missed
            num_misses += (sightings > 0) & missed
        for i in range(num_hits):
            row, sightings = work.rows[hits[i]], work.sightings[hits[i]]
            uses[row] = step << COUNT_BITS | min((uses[row] & MAX_COUNT) + sightings, MAX_COUNT)
    sums[LOOKUPS] += lookups
    sums[HITS] += found
    sums[FALLBACK_READS] += lookups - found
    return num_misses


@compiled
def _admit(job: Pointer, map_: Pointer, work: Work, count: int, sums: Pointer) -> None:
    for i in range(count):
        h = work.spare_hashes[i] = probe.id_hash(work.ids[work.spare_misses[i]])
        _, start, size = probe.locate(map_, h)
        prefetch(pointer(map_[probe.HISTORY], int32), history.set_of(h, start, size))
    sort_by_hash(work, count)
    if map_[probe.CONTESTED]:
        sort_by_strength(map_, work, count)
    admitted, lookups, overflows = place_misses(map_, work, count)
    column = map_[probe.BEGIN] + atomic_add(map_, probe.ADMITTED, admitted)
    log = advance(pointer(job[group.LOG], int64), column)
    sums[EVICTIONS] += swap_ids(map_, work, admitted, log, job[group.SIZE])
    sums[ADMISSIONS] += admitted
    sums[FALLBACK_READS] -= lookups
    sums[OVERFLOWS] += overflows


@inlined
def _step_group(job: Pointer, map_: Pointer, index: int, scratch: int, sums: Pointer) -> None:
    (_, shift), clocks = group.groups_of(map_), pointer(map_[probe.CLOCK], int64)
    low, high = index << shift, min((index + 1) << shift, map_[probe.LOCAL_PARTITIONS])
    size = group.size_of(job, map_, index, index + 1)
    work = group.work_at(scratch, size)
    distinct = group.merge_repeats(job, map_, index, size, work) if size else 0
    # A rate is a moving mean: it is a sum while the sightings are added.
    for partition in range(low, high):
        clock = advance(clocks, partition * CLOCK_FIELDS)
        clock[STEP] += 1
        clock[RATE] *= _window(clock) - 1
    num_misses = _mark_hits(map_, work, distinct, clocks[low * CLOCK_FIELDS + STEP], sums)
    for partition in range(low, high):
        clock = advance(clocks, partition * CLOCK_FIELDS)
        clock[RATE] //= _window(clock)
    if num_misses:
        _admit(job, map_, work, num_misses, sums)
    group.hand_out_rows(job, map_, index, work.rows)


@compiled
def _step_groups(job: Pointer, map_: Pointer, low: int, high: int) -> None:
    sums = stack_array(NUM_COUNTERS)
    for counter in range(NUM_COUNTERS):
        sums[counter] = 0
    # These groups take turns in the scratch memory that goes with all of their entries.
    before = map_[probe.BEGIN] + group.size_of(job, map_, int64(0), low)
    for index in range(low, high):
        _step_group(job, map_, index, job[group.WORK] + 8 * WORK_LINES * before, sums)
    for counter in range(NUM_COUNTERS):
        atomic_add(pointer(map_[probe.COUNTERS], int64), counter, sums[counter])
    atomic_add(map_, probe.OVERFLOWED, sums[OVERFLOWS])


@Kernel
def _remap_kernel(job: Pointer) -> None:
    """One kernel for all phases, so that nothing is left to compile once the map has changed."""
    phase, pieces = job[group.PHASE], job[group.PIECES]
    while True:
        task = next_task(job)
        if task < 0:
            return
        map_ = advance(pointer(job[group.MAPS], int64), task // pieces * probe.MAP_FIELDS)
        count = group.groups_of(map_)[0] if phase == _STEP else group.slices_of(map_)
        low, high = count * (task % pieces) // pieces, count * (task % pieces + 1) // pieces
        if phase == _SORT:
            group.sort_slices(job, map_, low, high)
        elif phase == _STEP:
            _step_groups(job, map_, low, high)
        else:
            group.unsort_slices(job, map_, low, high)


def remap(
    maps: Sequence[MapState],
    ids: torch.Tensor,
    bounds: Sequence[int],
    counts: torch.Tensor | None,
    log: torch.Tensor | None = None,
) -> tuple[torch.Tensor, list[Admissions], list[int]]:
    size, described = ids.numel(), array("q", probe.describe(maps, bounds))
    rows, scratch = torch.empty_like(ids), ids.new_empty((3 + WORK_LINES, size))
    log = ids.new_empty((4, size)) if log is None else log
    threads = threads_for(size)
    pieces = 1 if threads == 1 else -(-4 * threads // len(maps))
    lines = [scratch.data_ptr() + 8 * size * line for line in range(4)]
    args = (
        *probe.addresses(ids, counts, rows, log),
        *lines,
        size,
        pieces,
        described.buffer_info()[0],
    )
    for phase in _PHASES:
        _remap_kernel((*args, phase), len(maps) * pieces, threads)
    admitted = described[probe.ADMITTED :: probe.MAP_FIELDS]
    admissions = [Admissions(log, at, at + n) for at, n in zip(bounds, admitted, strict=False)]
    return rows, admissions, described[probe.OVERFLOWED :: probe.MAP_FIELDS].tolist()
