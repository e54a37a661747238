"""Small operations on blocks that several kernels use."""

import triton
import triton.language as tl

# Ids that one program takes: one for each thread of Triton's default four warps.
BLOCK = tl.constexpr(128)


def blocks_for(count: int, block: int = BLOCK.value) -> int:
    """How many programs cover `count` items."""
    return -(-count // block)


@triton.jit
def widen(index: tl.tensor) -> tl.tensor:
    """Every program id and loaded index passes through here before it is multiplied."""
    return index.to(tl.int64)


@triton.jit
def any_of(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32), 0) != 0


@triton.jit
def count_of(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32), 0).to(tl.int64)


@triton.jit
def load_counts(counts: tl.tensor, places: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """Entries of a call's `counts` as int64: 1 if it has none, and 0 in invalid lanes."""
    entries = valid.to(tl.int64)
    if counts is not None:
        entries = tl.load(counts + places, valid, other=0).to(tl.int64)
    return entries


@triton.jit
def lookups_in(entries: tl.tensor, flags: tl.tensor) -> tl.tensor:
    """How many lookups the flagged entries of `counts` stand for."""
    return tl.sum(tl.where(flags, tl.abs(entries), 0), 0)


@triton.jit
def first_lane(flags: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """The first true column in each line of `flags`, or LANES."""
    return tl.min(tl.where(flags, tl.arange(0, LANES)[None, :], LANES), 1)


@triton.jit
def last_at_most(
    firsts: tl.tensor, count: tl.tensor, key: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    """The last of `count` ascending entries that is at most `key`, or 0. Never reads entry 0."""
    low = key.to(tl.int64) * 0
    left = count.to(tl.int64)
    while left > 1:
        half = left >> 1
        low = tl.where(tl.load(firsts + (low + half) * stride) <= key, low + half, low)
        left -= half
    return low
