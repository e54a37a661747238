"""A training step: find, mark the hits, place the misses.

After the find, each task owns whole partitions and touches only their rows and their ids' outputs.
"""

from collections.abc import Sequence

import numpy as np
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
    OVERFLOWS,
    RATE,
    RATE_SHIFT,
    RATE_WINDOW,
    STEP,
    Admissions,
    MapState,
)
from . import probe
from .find import find_rows
from .intrinsics import advance, atomic_add, data, pointer, prefetch, stack_array
from .launch import ARGS, Array, Kernel, Pointer, compiled, next_task, threads_for
from .order import sort_by_hash
from .place import place_misses, swap_ids

_CHUNK = 512
_BATCH, _ROWS, _PARTITIONS, _COUNTS, _LOG, _SIZE, _PIECES, _MAPS = range(ARGS, ARGS + 8)


@compiled
def _mark_hits(job: Pointer, map_: Pointer, low: int, high: int, seen: Array, misses: Array) -> int:
    """Stamp and count the hits in partitions [low, high). Lists their misses, and says how many."""
    rows, partitions = pointer(job[_ROWS], int64), pointer(job[_PARTITIONS], int32)
    uses, counts = pointer(map_[probe.USES], int64), job[_COUNTS]
    stamp = (pointer(map_[probe.CLOCK], int64)[low * CLOCK_FIELDS + STEP] + 1) << COUNT_BITS
    hits, sightings = stack_array(_CHUNK), stack_array(_CHUNK)
    lookups = found = num_misses = 0
    for at in range(map_[probe.BEGIN], map_[probe.END], _CHUNK):
        size = 0
        for i in range(at, min(at + _CHUNK, map_[probe.END])):
            partition, row = partitions[i], rows[i]
            mine = (partition >= low) & (partition < high)
            count = probe.count_at(counts, i)
            seen[np.uint32(partition)] += max(count, 0)
            hits[size], sightings[size], misses[np.uint64(num_misses)] = row, max(count, 0), i
            lookups += abs(count) * mine
            found += abs(count) * (mine & (row >= 0))
            prefetch(uses, row & -int64(mine))
            size += mine & (row >= 0)
            num_misses += mine & (row < 0)
        for i in range(size):
            row = hits[i]
            uses[row] = stamp | min((uses[row] & MAX_COUNT) + sightings[i], MAX_COUNT)
    counters = pointer(map_[probe.COUNTERS], int64)
    atomic_add(counters, LOOKUPS, lookups)
    atomic_add(counters, HITS, found)
    return num_misses


@compiled
def _advance_clocks(clock: Pointer, low: int, high: int, seen: Array) -> None:
    for partition in range(low, high):
        fields = advance(clock, partition * CLOCK_FIELDS)
        fields[STEP] += 1
        window = min(max(fields[STEP], 1), RATE_WINDOW)
        fields[RATE] = (fields[RATE] * (window - 1) + (seen[partition] << RATE_SHIFT)) // window


@compiled
def _admit(job: Pointer, map_: Pointer, misses: Array, count: int) -> None:
    batch, rows = pointer(job[_BATCH], int64), pointer(job[_ROWS], int64)
    hashes, places = sort_by_hash(batch, misses, count)
    moves, done = np.empty(3 * count, np.int64), int64(0)
    admissions = evictions = fallback_reads = overflows = 0
    while done < count:
        done, admitted, fell_back, overflowed = place_misses(
            map_, data(hashes), data(places), done, count, job[_COUNTS], rows, data(moves)
        )
        column = map_[probe.BEGIN] + atomic_add(map_, probe.ADMITTED, admitted)
        log = advance(pointer(job[_LOG], int64), column)
        evictions += swap_ids(map_, batch, data(moves), admitted, log, job[_SIZE])
        admissions += admitted
        fallback_reads += fell_back
        overflows += overflowed
    counters = pointer(map_[probe.COUNTERS], int64)
    atomic_add(counters, ADMISSIONS, admissions)
    atomic_add(counters, EVICTIONS, evictions)
    atomic_add(counters, FALLBACK_READS, fallback_reads)
    atomic_add(counters, OVERFLOWS, overflows)
    atomic_add(map_, probe.OVERFLOWED, overflows)


@Kernel
def _remap_kernel(job: Pointer) -> None:
    pieces = job[_PIECES]
    while True:
        task = next_task(job)
        if task < 0:
            return
        map_ = advance(job, _MAPS + task // pieces * probe.MAP_FIELDS)
        local = map_[probe.LOCAL_PARTITIONS]
        low, high = local * (task % pieces) // pieces, local * (task % pieces + 1) // pieces
        if low == high:
            continue
        seen = np.zeros(local, np.int64)
        misses = np.empty(map_[probe.END] - map_[probe.BEGIN] + 1, np.int64)
        num_misses = _mark_hits(job, map_, low, high, seen, misses)
        _advance_clocks(pointer(map_[probe.CLOCK], int64), low, high, seen)
        if num_misses:
            _admit(job, map_, misses, num_misses)


def remap(
    maps: Sequence[MapState],
    ids: torch.Tensor,
    bounds: Sequence[int],
    counts: torch.Tensor | None,
    log: torch.Tensor | None = None,
) -> tuple[torch.Tensor, list[Admissions], list[int]]:
    size, described = ids.numel(), probe.describe(maps, bounds)
    partitions = torch.empty_like(ids, dtype=torch.int32)
    log = ids.new_empty((4, size)) if log is None else log
    rows = find_rows(described, ids, fall_back=False, partitions=partitions)
    threads = threads_for(size)
    # Each piece of a map scans all of that map's ids, so there are no more than threads need.
    pieces = 1 if len(maps) >= 4 * threads else threads
    addresses = probe.addresses(ids, rows, partitions, counts, log)
    job = _remap_kernel((*addresses, size, pieces, *described), len(maps) * pieces, threads)
    admitted = job[_MAPS + probe.ADMITTED :: probe.MAP_FIELDS]
    admissions = [Admissions(log, at, at + n) for at, n in zip(bounds, admitted, strict=False)]
    return rows, admissions, job[_MAPS + probe.OVERFLOWED :: probe.MAP_FIELDS].tolist()
