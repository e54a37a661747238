"""Looks ids up. Tasks split the ids, and write nothing to the map but its counters, atomically."""

import numpy as np
import torch
from numba import int16, int64

from .. import jobs
from ..layout import BUCKET_ROWS
from ..state import FALLBACK_READS, HITS, LOOKUPS
from . import probe
from .intrinsics import (
    advance,
    atomic_add,
    lowest_bit,
    pointer,
    prefetch,
    stack_array,
    unlikely,
    wrapping_add,
)
from .launch import ARGS, Kernel, Pointer, compiled, next_task, threads_for

CHUNK = 512
# Loads in flight: how many ids ahead of its use a cache line is asked for.
_AHEAD = 32
_PADDED_CHUNK = CHUNK + _AHEAD
_BATCH, _ROWS, _COUNTS, _FALL_BACK, _PIECES, _MAPS = range(ARGS, ARGS + 6)


@compiled
def find_chunk(map_: Pointer, batch: Pointer, size: int, rows: Pointer, parts: Pointer) -> int:
    """Write the row or -1, and the partition, of up to CHUNK ids. Returns the number found."""
    tags, ids = pointer(map_[jobs.TAGS], int16), pointer(map_[jobs.IDS], int64)
    starts = pointer(map_[jobs.STARTS], int64)
    total, offset = map_[jobs.PARTITIONS], map_[jobs.FIRST_PARTITION]
    local = map_[jobs.LOCAL_PARTITIONS]
    first, second = stack_array(_PADDED_CHUNK), stack_array(_PADDED_CHUNK)
    hashes, widths, masks = stack_array(CHUNK), stack_array(CHUNK), stack_array(CHUNK)

    for i in range(size):
        hashes[i] = probe.id_hash(batch[i])
        parts[i] = probe.local_partition(hashes[i], total, offset, local)
    for i in range(size):
        start = starts[parts[i]]
        widths[i] = starts[parts[i] + 1] - start - 1
        first[i], second[i] = probe.buckets(hashes[i], start, widths[i])
    for i in range(_AHEAD):
        first[size + i] = second[size + i] = 0
        prefetch(tags, first[i])
        prefetch(tags, second[i])

    for i in range(size):
        prefetch(tags, first[i + _AHEAD])
        prefetch(tags, second[i + _AHEAD])
        tag = probe.tag_of(hashes[i])
        mask = probe.rows_with_tag(tags, first[i], widths[i], tag)
        mask |= probe.rows_with_tag(tags, second[i], widths[i], tag) << BUCKET_ROWS
        masks[i] = mask
        # No lane is lane 64, which the shifts turn into -1: a branch would fail at every miss.
        lane = lowest_bit(mask)
        row = probe.row_of(lane, first[i], second[i]) | -(lane >> 6)
        rows[i] = row
        prefetch(ids, row)

    found = 0
    for i in range(size):
        row = rows[i]
        # One test for both common cases, no tag and the right id: a branch on the first alone
        # would be mispredicted at every miss.
        if unlikely((ids[max(row, 0)] ^ batch[i]) & ~(row >> 63) != 0):
            mask, row = masks[i], -1
            while mask and row < 0:
                candidate = probe.row_of(lowest_bit(mask), first[i], second[i])
                row = candidate if ids[candidate] == batch[i] else -1
                mask &= wrapping_add(mask, -1)
            rows[i] = row
        found += row >= 0
    return found


@Kernel
def _find_kernel(job: Pointer) -> None:
    parts = stack_array(CHUNK)
    pieces = job[_PIECES]
    while True:
        task = next_task(job)
        if task < 0:
            return
        map_ = advance(pointer(job[_MAPS], int64), task // pieces * jobs.MAP_FIELDS)
        starts = pointer(map_[jobs.STARTS], int64)
        count = map_[jobs.END] - map_[jobs.BEGIN]
        begin = map_[jobs.BEGIN] + count * (task % pieces) // pieces
        end = map_[jobs.BEGIN] + count * (task % pieces + 1) // pieces
        lookups, hits = end - begin, 0
        for at in range(begin, end, CHUNK):
            size = min(CHUNK, end - at)
            rows = advance(pointer(job[_ROWS], int64), at)
            batch = advance(pointer(job[_BATCH], int64), at)
            found = find_chunk(map_, batch, size, rows, parts)
            if job[_COUNTS]:
                for i in range(size):
                    repeats = abs(probe.count_at(job[_COUNTS], at + i)) - 1
                    lookups += repeats
                    found += repeats if rows[i] >= 0 else 0
            hits += found
            if job[_FALL_BACK]:
                for i in range(size):
                    fallback = starts[parts[i] + 1] - 1
                    rows[i] = fallback if rows[i] < 0 else rows[i]
        if job[_FALL_BACK]:
            counters = pointer(map_[jobs.COUNTERS], int64)
            atomic_add(counters, LOOKUPS, lookups)
            atomic_add(counters, HITS, hits)
            atomic_add(counters, FALLBACK_READS, lookups - hits)


def _find_rows(
    maps: np.ndarray,
    ids: torch.Tensor,
    counts: torch.Tensor | None,
    rows: torch.Tensor,
    fall_back: bool,
) -> None:
    threads = threads_for(ids.numel())
    pieces = 1 if threads == 1 else -(-8 * threads // len(maps))
    args = (*probe.addresses(ids, rows, counts), fall_back, pieces, maps.ctypes.data)
    _find_kernel(args, len(maps) * pieces, threads)


def find(maps: np.ndarray, ids: torch.Tensor, rows: torch.Tensor) -> None:
    _find_rows(maps, ids, None, rows, fall_back=False)


def read(
    maps: np.ndarray, ids: torch.Tensor, counts: torch.Tensor | None, rows: torch.Tensor
) -> None:
    _find_rows(maps, ids, counts, rows, fall_back=True)
