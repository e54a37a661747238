"""Where an id may lie, for which `hashing` has the formulas, and the lookup that goes there.

Tasks split the ids, and write nothing to the map but its counters, atomically.
"""

import numpy as np
import torch
from llvmlite import ir
from numba import int16, int32, int64

from .. import hashing, jobs
from ..layout import BUCKET_ROWS
from ..state import FALLBACK_READS, HITS, LOOKUPS
from .intrinsics import (
    I16,
    POINTER,
    advance,
    atomic_add,
    equal_lanes,
    instruction,
    load_vector,
    lowest_bit,
    pointer,
    prefetch,
    shift_right,
    stack_array,
    unlikely,
    wrapping_add,
    wrapping_multiply,
)
from .launch import ARGS, Kernel, Pointer, addresses, compiled, inlined, next_task, threads_for

GOLDEN, _MIX_1, _MIX_2, _SPREAD = map(
    hashing.signed, (hashing.GOLDEN, hashing.MIX_1, hashing.MIX_2, hashing.SPREAD)
)
CHUNK = 512
# Loads in flight: how many ids ahead of its use a cache line is asked for.
_AHEAD = 32
_PADDED_CHUNK = CHUNK + _AHEAD
_BATCH, _ROWS, _COUNTS, _FALL_BACK, _PIECES, _MAPS = range(ARGS, ARGS + 6)


@inlined
def count_at(counts: int, place: int) -> int:
    """An entry of the `counts` at this address, where address 0 stands for all ones."""
    return int64(pointer(counts, int32)[place]) if counts else 1


@inlined
def mix(x: int) -> int:
    x = wrapping_multiply(x ^ shift_right(x, 30), _MIX_1)
    x = wrapping_multiply(x ^ shift_right(x, 27), _MIX_2)
    return x ^ shift_right(x, 31)


@inlined
def id_hash(id_: int) -> int:
    return mix(wrapping_add(id_, GOLDEN))


@inlined
def scale(draw: int, size: int) -> int:
    """A 32-bit draw, scaled to [0, size)."""
    return shift_right(wrapping_multiply(draw & 0xFFFFFFFF, size & 0xFFFFFFFF), 32)


@inlined
def local_partition(h: int, partitions: int, first: int, count: int) -> int:
    """Clamped, so that another rank's id is merely not found."""
    return min(max(scale(shift_right(h, 32), partitions) - first, 0), count - 1)


@inlined
def locate(map_: Pointer, h: int) -> tuple[int, int, int]:
    """An id's local partition, its first row and its size."""
    starts, total = pointer(map_[jobs.STARTS], int64), map_[jobs.PARTITIONS]
    partition = local_partition(h, total, map_[jobs.FIRST_PARTITION], map_[jobs.LOCAL_PARTITIONS])
    return partition, starts[partition], starts[partition + 1] - starts[partition]


@inlined
def tag_of(h: int) -> int:
    return max(h & 0xFFFF, 1)


@inlined
def draws(h: int) -> int:
    return wrapping_multiply(h ^ shift_right(h, 32), _SPREAD)


@inlined
def buckets(h: int, start: int, usable: int) -> tuple[int, int]:
    """The first rows of an id's two buckets, among the `usable` rows from `start` on.

    The last bucket is moved back to end at the last usable row, so that it is full too.
    """
    g = draws(h)
    first = scale(shift_right(g, 32), usable) & -BUCKET_ROWS
    second = scale(g, usable) & -BUCKET_ROWS
    following = first + BUCKET_ROWS if first + BUCKET_ROWS < usable else 0
    second = following if second == first else second
    last = max(usable - BUCKET_ROWS, 0)
    return start + min(first, last), start + min(second, last)


@inlined
def row_of(lane: int, first: int, second: int) -> int:
    """The row of a lane, 0 to 63, of two buckets."""
    return (second if lane & BUCKET_ROWS else first) + (lane & (BUCKET_ROWS - 1))


@instruction(int64, POINTER, int64, int64)
def _equal_tags(builder: ir.IRBuilder, tags: ir.Value, bucket: ir.Value, tag: ir.Value) -> ir.Value:
    vector = load_vector(builder, tags, bucket, ir.VectorType(I16, BUCKET_ROWS))
    return equal_lanes(builder, vector, tag)


@inlined
def rows_with_tag(tags: Pointer, bucket: int, width: int, tag: int) -> int:
    """A mask of the bucket's rows that have `tag`. Only tiny partitions have narrow buckets."""
    if not unlikely(width < BUCKET_ROWS):
        return _equal_tags(tags, bucket, tag)
    mask = 0
    for lane in range(width):
        if tags[bucket + lane] & 0xFFFF == tag:
            mask |= 1 << lane
    return mask


@compiled
def find_chunk(map_: Pointer, batch: Pointer, size: int, rows: Pointer, partitions: Pointer) -> int:
    """Write the row or -1, and the partition, of up to CHUNK ids. Returns the number found."""
    tags, ids = pointer(map_[jobs.TAGS], int16), pointer(map_[jobs.IDS], int64)
    starts = pointer(map_[jobs.STARTS], int64)
    total, offset = map_[jobs.PARTITIONS], map_[jobs.FIRST_PARTITION]
    local = map_[jobs.LOCAL_PARTITIONS]
    first, second = stack_array(_PADDED_CHUNK), stack_array(_PADDED_CHUNK)
    hashes, widths, masks = stack_array(CHUNK), stack_array(CHUNK), stack_array(CHUNK)

    for i in range(size):
        hashes[i] = id_hash(batch[i])
        partitions[i] = local_partition(hashes[i], total, offset, local)
    for i in range(size):
        start = starts[partitions[i]]
        widths[i] = starts[partitions[i] + 1] - start - 1
        first[i], second[i] = buckets(hashes[i], start, widths[i])
    for i in range(_AHEAD):
        first[size + i] = second[size + i] = 0
        prefetch(tags, first[i])
        prefetch(tags, second[i])

    for i in range(size):
        prefetch(tags, first[i + _AHEAD])
        prefetch(tags, second[i + _AHEAD])
        tag = tag_of(hashes[i])
        mask = rows_with_tag(tags, first[i], widths[i], tag)
        mask |= rows_with_tag(tags, second[i], widths[i], tag) << BUCKET_ROWS
        masks[i] = mask
        # No lane is lane 64, which the shifts turn into -1: a branch would fail at every miss.
        lane = lowest_bit(mask)
        row = row_of(lane, first[i], second[i]) | -(lane >> 6)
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
                candidate = row_of(lowest_bit(mask), first[i], second[i])
                row = candidate if ids[candidate] == batch[i] else -1
                mask &= wrapping_add(mask, -1)
            rows[i] = row
        found += row >= 0
    return found


@Kernel
def _find_kernel(job: Pointer) -> None:
    partitions = stack_array(CHUNK)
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
            found = find_chunk(map_, batch, size, rows, partitions)
            if job[_COUNTS]:
                for i in range(size):
                    repeats = abs(count_at(job[_COUNTS], at + i)) - 1
                    lookups += repeats
                    found += repeats if rows[i] >= 0 else 0
            hits += found
            if job[_FALL_BACK]:
                for i in range(size):
                    fallback = starts[partitions[i] + 1] - 1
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
    args = (*addresses(ids, rows, counts), fall_back, pieces, maps.ctypes.data)
    _find_kernel(args, len(maps) * pieces, threads)


def find(maps: np.ndarray, ids: torch.Tensor, rows: torch.Tensor) -> None:
    _find_rows(maps, ids, None, rows, fall_back=False)


def read(
    maps: np.ndarray, ids: torch.Tensor, counts: torch.Tensor | None, rows: torch.Tensor
) -> None:
    _find_rows(maps, ids, counts, rows, fall_back=True)
