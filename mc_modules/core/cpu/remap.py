"""A training step. Find and mark the hits, sort the misses, and place them.

A task owns whole partitions, and touches only their rows and their ids' outputs.
"""

from collections.abc import Callable

import numpy as np
import torch
from numba import int32, int64

from .. import jobs, state
from ..policies import BY_BALANCE, MAX_AGE
from ..state import CLOCK_FIELDS, COUNT_BITS, MAX_COUNT, RATE, RATE_SHIFT, RATE_WINDOW, STEP
from . import probe
from .history import remember_evicted
from .intrinsics import address_of, advance, atomic_add, pointer, prefetch, stack_array
from .launch import ARGS, Kernel, Pointer, addresses, compiled, inlined, next_task, threads_for
from .place import (
    MISS_LINES,
    Misses,
    misses_at,
    next_run,
    place_misses,
    sort_by_hash,
    sort_by_strength,
)
from .probe import CHUNK, find_chunk
from .rules import AGES, RETURNS, TALLY_FIELDS, settle_balances

# Each of the WORKERS has WORKER_WORDS of SCRATCH, which it uses again for each task: tallies for
# its partitions, a list of the misses, and the lines by which those are sorted.
_BATCH, _COUNTS, _ROWS, _LOG, _SCRATCH, _WORKER_WORDS = range(ARGS, ARGS + 6)
_WORKERS, _SIZE, _PIECES, _MAPS = range(ARGS + 6, ARGS + 10)


@compiled
def _select(
    job: Pointer, map_: Pointer, at: int, size: int, low: int, high: int, places: Pointer
) -> int:
    """List the places of a chunk's ids that are in partitions [low, high), and say how many."""
    batch, partitions, count = advance(pointer(job[_BATCH], int64), at), stack_array(CHUNK), 0
    total, offset = map_[jobs.PARTITIONS], map_[jobs.FIRST_PARTITION]
    local = map_[jobs.LOCAL_PARTITIONS]
    for i in range(size):
        partitions[i] = probe.local_partition(probe.id_hash(batch[i]), total, offset, local)
    for i in range(size):
        places[count] = at + i
        count += (partitions[i] >= low) & (partitions[i] < high)
    return count


@inlined
def _mark(
    map_: Pointer,
    size: int,
    rows: Pointer,
    partitions: Pointer,
    counts: int,
    step: int,
    missed: Pointer,
    tallies: Pointer,
) -> int:
    """Stamp and count a chunk's hits, tally them, and add all its sightings to the rates.

    Lists the misses' indices, and returns their number.
    """
    uses, clocks = pointer(map_[jobs.USES], int64), pointer(map_[jobs.CLOCK], int64)
    hits, num_hits, by_balance = stack_array(CHUNK), 0, map_[jobs.CONTESTS] == BY_BALANCE
    for i in range(size):
        row = rows[i]
        prefetch(uses, row)
        clocks[partitions[i] * CLOCK_FIELDS + RATE] += (
            max(probe.count_at(counts, i), 0) << RATE_SHIFT
        )
        hits[num_hits] = missed[i - num_hits] = i
        num_hits += row >= 0
    for i in range(num_hits):
        row, count = rows[hits[i]], max(probe.count_at(counts, hits[i]), 0)
        last, seen = uses[row] >> COUNT_BITS, uses[row] & MAX_COUNT
        uses[row] = step << COUNT_BITS | min(seen + count, MAX_COUNT)
        if by_balance:
            tally = advance(tallies, partitions[hits[i]] * TALLY_FIELDS)
            tally[AGES] += min(max(step - last, 0), MAX_AGE)
            tally[RETURNS] += (seen == 1) & (count > 0)
    return size - num_hits


@compiled
def _mark_hits(
    job: Pointer, map_: Pointer, low: int, high: int, step: int, listed: Pointer, tallies: Pointer
) -> int:
    """Find and mark the ids of partitions [low, high), and give the misses their fallback rows.

    Lists the misses' places, and returns their number.
    """
    batch, output = pointer(job[_BATCH], int64), pointer(job[_ROWS], int64)
    starts, whole = pointer(map_[jobs.STARTS], int64), high - low == map_[jobs.LOCAL_PARTITIONS]
    places, partitions, missed = stack_array(CHUNK), stack_array(CHUNK), stack_array(CHUNK)
    own_ids, own_rows, own_counts = stack_array(CHUNK), stack_array(CHUNK), stack_array(CHUNK)
    lookups = fallback_reads = num_misses = 0
    for at in range(map_[jobs.BEGIN], map_[jobs.END], CHUNK):
        size = min(CHUNK, map_[jobs.END] - at)
        ids, rows = advance(batch, at), advance(output, at)
        counts = job[_COUNTS] + 4 * at if job[_COUNTS] else 0
        if not whole:
            size, ids, rows = _select(job, map_, at, size, low, high, places), own_ids, own_rows
            for i in range(size):
                ids[i] = batch[places[i]]
            if counts:
                counts = address_of(own_counts)
                for i in range(size):
                    pointer(counts, int32)[i] = probe.count_at(job[_COUNTS], places[i])
        find_chunk(map_, ids, size, rows, partitions)
        if counts:
            misses = _mark(map_, size, rows, partitions, counts, step, missed, tallies)
        else:  # a copy of the same code, compiled for ones
            misses = _mark(map_, size, rows, partitions, 0, step, missed, tallies)
        for i in range(size):
            lookups += abs(probe.count_at(counts, i))
        for miss in range(misses):
            i = missed[miss]
            rows[i] = starts[partitions[i] + 1] - 1
            listed[num_misses + miss] = at + i if whole else places[i]
            fallback_reads += abs(probe.count_at(counts, i))
        num_misses += misses
        for i in range(0 if whole else size):
            output[places[i]] = rows[i]
    counters = pointer(map_[jobs.COUNTERS], int64)
    atomic_add(counters, state.LOOKUPS, lookups)
    atomic_add(counters, state.HITS, lookups - fallback_reads)
    atomic_add(counters, state.FALLBACK_READS, fallback_reads)
    return num_misses


@compiled
def _hand_over(
    job: Pointer, map_: Pointer, misses: Misses, end: int, admitted: int, step: int
) -> None:
    """Give a run's admissions their rows: in the map, the log and the output."""
    ids, batch = pointer(map_[jobs.IDS], int64), pointer(job[_BATCH], int64)
    rows, counts, stride = pointer(job[_ROWS], int64), job[_COUNTS], job[_SIZE]
    column = map_[jobs.BEGIN] + atomic_add(map_, jobs.LOGGED, admitted)
    log, evictions, lookups = advance(pointer(job[_LOG], int64), column), 0, 0
    for i in range(admitted):
        at, row, evicted_uses = misses.winners[i], misses.rows[i], misses.evicted_uses[i]
        h, id_ = misses.hashes[at], batch[misses.places[at]]
        log[i], log[stride + i] = row, id_
        log[2 * stride + i], log[3 * stride + i] = evicted_uses, ids[row] if evicted_uses else 0
        ids[row] = id_
        evictions += evicted_uses != 0
        while at < end and misses.hashes[at] == h:
            rows[misses.places[at]] = row
            lookups += abs(probe.count_at(counts, misses.places[at]))
            at += 1
    if evictions:
        remember_evicted(map_, advance(log, 3 * stride), misses.evicted_uses, admitted, step)
    counters = pointer(map_[jobs.COUNTERS], int64)
    atomic_add(counters, state.ADMISSIONS, admitted)
    atomic_add(counters, state.EVICTIONS, evictions)
    atomic_add(counters, state.FALLBACK_READS, -lookups)


@compiled
def _admit(
    job: Pointer,
    map_: Pointer,
    listed: Pointer,
    count: int,
    step: int,
    tallies: Pointer,
    settled: int,
) -> int:
    """Place the misses. Balances are settled as their partitions come up, from `settled` on.

    Returns the first partition whose balance is left to settle.
    """
    batch, rows = pointer(job[_BATCH], int64), pointer(job[_ROWS], int64)
    misses, end = misses_at(advance(listed, count), count), int64(0)
    sort_by_hash(batch, listed, count, misses)
    while end < count:
        end, distinct = next_run(map_, misses, end, count, job[_COUNTS])
        if map_[jobs.CONTESTS] and distinct:
            sort_by_strength(map_, misses, distinct, tallies)
            settle_balances(map_, tallies, settled, misses.partitions[distinct - 1] + 1)
            settled = misses.partitions[distinct - 1] + 1
        admitted, overflows = place_misses(map_, misses, distinct, step, batch, rows)
        _hand_over(job, map_, misses, end, admitted, step)
        atomic_add(pointer(map_[jobs.COUNTERS], int64), state.OVERFLOWS, overflows)
        atomic_add(map_, jobs.OVERFLOWED, overflows)
    return settled


@inlined
def _step(job: Pointer, map_: Pointer, low: int, high: int, scratch: Pointer) -> None:
    clocks = pointer(map_[jobs.CLOCK], int64)
    step = clocks[low * CLOCK_FIELDS + STEP] + 1
    window = min(max(step, 1), RATE_WINDOW)
    # A rate is a moving mean. While the sightings are added to it, it is a sum over the window.
    for partition in range(low, high):
        clocks[partition * CLOCK_FIELDS + STEP] += 1
        clocks[partition * CLOCK_FIELDS + RATE] *= window - 1
    tallies = advance(scratch, -low * TALLY_FIELDS)
    listed = advance(tallies, high * TALLY_FIELDS)
    for i in range(low * TALLY_FIELDS, high * TALLY_FIELDS):
        tallies[i] = 0
    num_misses = _mark_hits(job, map_, low, high, step, listed, tallies)
    for partition in range(low, high):
        clocks[partition * CLOCK_FIELDS + RATE] //= window
    settled = _admit(job, map_, listed, num_misses, step, tallies, low) if num_misses else low
    settle_balances(map_, tallies, settled, high)


@Kernel
def _remap_kernel(job: Pointer) -> None:
    pieces, worker = job[_PIECES], atomic_add(job, _WORKERS, -1) - 1
    scratch = advance(pointer(job[_SCRATCH], int64), worker * job[_WORKER_WORDS])
    while worker >= 0:
        task = next_task(job)
        if task < 0:
            return
        map_ = advance(pointer(job[_MAPS], int64), task // pieces * jobs.MAP_FIELDS)
        local, piece = map_[jobs.LOCAL_PARTITIONS], task % pieces
        low, high = local * piece // pieces, local * (piece + 1) // pieces
        if low < high:
            _step(job, map_, low, high, scratch)


def remap(
    maps: np.ndarray,
    ids: torch.Tensor,
    counts: torch.Tensor | None,
    rows: torch.Tensor,
    log: torch.Tensor,
) -> Callable[[], np.ndarray]:
    threads = threads_for(len(ids))
    # Each piece of a map scans all of that map's ids, so there are no more than threads need.
    pieces = 1 if len(maps) >= 4 * threads else threads
    needs = (maps[:, jobs.END] - maps[:, jobs.BEGIN]) * (1 + MISS_LINES)
    words = int((needs + maps[:, jobs.LOCAL_PARTITIONS] * TALLY_FIELDS).max())
    scratch = np.empty(threads * words, np.int64)
    args = (*addresses(ids, counts, rows, log), scratch.ctypes.data, words, threads)
    _remap_kernel((*args, len(ids), pieces, maps.ctypes.data), len(maps) * pieces, threads)
    return lambda: maps[:, jobs.OVERFLOWED]
