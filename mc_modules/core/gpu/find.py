"""Looks ids up, a block of them in each program."""

import numpy as np
import torch
import triton
import triton.language as tl

from .blocks import BLOCK, any_of, load_counts, lookups_in
from .constants import BUCKET_ROWS, FALLBACK_READS, HITS, LOOKUPS
from .devices import launching_on
from .job import COUNTERS, END, IDS, STARTS, TAGS, add_to, block_of, describe, tensor_at
from .probe import buckets, id_hash, position_in, tag_of

# Unaligned tags are read this many at a time. Each needs an address, and registers are few.
_PIECE = tl.constexpr(8)


@triton.jit
def _to_bits(flags: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    bits = tl.full([1, 1], 1, tl.uint32) << lanes.to(tl.uint32)
    return tl.sum(tl.where(flags, bits, 0), 1).to(tl.uint64)


@triton.jit
def _lowest_bit(mask: tl.tensor) -> tl.tensor:
    """The index of the lowest set bit, read from the exponent of that power of two."""
    power = (mask ^ (mask & (mask - 1))).to(tl.float32)
    return (power.to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def _aligned_tags(address: tl.tensor, lanes: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The tags of full, aligned buckets, read 16 bytes at a time."""
    bucket = tl.multiple_of((address & -16).to(tl.pointer_type(tl.int16)), 16)
    return tl.load(bucket[:, None] + lanes, wanted[:, None], other=0)


@triton.jit
def _ragged_matches(
    bucket: tl.tensor, lanes: tl.tensor, tag: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """Which `lanes` have `tag` in other buckets: a partition's last, or a small partition's."""
    tags = tl.load(bucket[:, None] + lanes, lanes < width[:, None], other=0)
    return _to_bits(tags == tag[:, None], lanes)


@triton.jit
def _candidates(
    first: tl.tensor, second: tl.tensor, tag: tl.tensor, usable: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    """A mask of the 64 rows of two buckets, given as pointers, that have `tag`."""
    first_address, second_address = first.to(tl.int64), second.to(tl.int64)
    ragged = (((first_address | second_address) & 15) != 0) | (usable < BUCKET_ROWS)
    lanes = tl.arange(0, BUCKET_ROWS)[None, :]
    # Both loads come before either is used, so that they wait for memory together.
    first_tags = _aligned_tags(first_address, lanes, valid & ~ragged)
    second_tags = _aligned_tags(second_address, lanes, valid & ~ragged)
    mask = _to_bits(first_tags == tag[:, None], lanes)
    mask |= _to_bits(second_tags == tag[:, None], lanes) << BUCKET_ROWS
    if any_of(valid & ragged):
        width = tl.where(valid & ragged, tl.minimum(usable, BUCKET_ROWS), 0).to(tl.int32)
        for lane in tl.range(0, BUCKET_ROWS, _PIECE, num_stages=1):
            piece = tl.arange(0, _PIECE)[None, :] + lane
            mask |= _ragged_matches(first, piece, tag, width)
            mask |= _ragged_matches(second, piece, tag, width) << BUCKET_ROWS
    return mask


@triton.jit
def look_up(
    map_: tl.tensor, batch: tl.tensor, valid: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each id's row or -1, its local partition, and that partition's fallback row."""
    h = id_hash(batch)
    partition = position_in(map_, h) >> 32
    starts = tensor_at(map_ + STARTS, tl.int64) + partition
    start, fallback = tl.load(starts), tl.load(starts + 1) - 1
    first, second = buckets(h, fallback - start)
    first, second = first + start, second + start
    tags, ids = tensor_at(map_ + TAGS, tl.int16), tensor_at(map_ + IDS, tl.int64)
    mask = _candidates(tags + first, tags + second, tag_of(h), fallback - start, valid)
    row = tl.full([BLOCK], -1, tl.int64)
    while any_of(mask != 0):  # nearly always once: a wrong id has the same tag once in 2^16
        lane = _lowest_bit(mask)
        candidate = tl.where(lane < BUCKET_ROWS, first, second - BUCKET_ROWS) + lane
        found = (mask != 0) & (tl.load(ids + candidate, mask != 0, other=0) == batch)
        row = tl.where(found, candidate, row)
        mask = tl.where(found, 0, mask & (mask - 1))
    return row, partition, fallback


@triton.jit(do_not_specialize=["maps", "batch", "counts", "rows"])
def _find_kernel(
    job: tl.tensor,
    maps: tl.int64,
    batch: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    FALL_BACK: tl.constexpr,
) -> None:
    """No race: a program writes its own ids' rows, and adds to the counters atomically."""
    map_, at = block_of(job, maps)
    places = at + tl.arange(0, BLOCK)
    valid = places < tl.load(map_ + END)
    row, _, fallback = look_up(map_, tl.load(batch + places, valid, other=0), valid)
    if FALL_BACK:
        counters = tensor_at(map_ + COUNTERS, tl.int64)
        entries = load_counts(counts, places, valid)
        lookups, hits = lookups_in(entries, valid), lookups_in(entries, row >= 0)
        add_to(counters + LOOKUPS, lookups)
        add_to(counters + HITS, hits)
        add_to(counters + FALLBACK_READS, lookups - hits)
        row = tl.where(row < 0, fallback, row)
    tl.store(rows + places, row, valid)


def _find_rows(
    maps: np.ndarray,
    ids: torch.Tensor,
    counts: torch.Tensor | None,
    rows: torch.Tensor,
    fall_back: bool,
) -> None:
    if ids.numel():
        with launching_on(ids.device):
            job = describe(maps, ids.device)
            _find_kernel[(job.blocks,)](job.fields, job.maps, ids, counts, rows, fall_back)


def find(maps: np.ndarray, ids: torch.Tensor, rows: torch.Tensor) -> None:
    _find_rows(maps, ids, None, rows, fall_back=False)


def read(
    maps: np.ndarray, ids: torch.Tensor, counts: torch.Tensor | None, rows: torch.Tensor
) -> None:
    _find_rows(maps, ids, counts, rows, fall_back=True)
