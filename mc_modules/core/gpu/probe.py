"""Where an id may lie. `hashing` has the formulas. Hashes are uint64, and all else is signed."""

import triton
import triton.language as tl

from .constants import BUCKET_ROWS, GOLDEN, MIX_1, MIX_2, SPREAD
from .job import FIRST_PARTITION, LOCAL_PARTITIONS, PARTITIONS


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 30)) * MIX_1
    x = (x ^ (x >> 27)) * MIX_2
    return x ^ (x >> 31)


@triton.jit
def id_hash(ids: tl.tensor) -> tl.tensor:
    return mix(ids.to(tl.uint64) + GOLDEN)


@triton.jit
def scale(draw: tl.tensor, size: tl.tensor) -> tl.tensor:
    """The low 32 bits of `draw`, scaled to [0, size)."""
    return ((draw.to(tl.uint32).to(tl.uint64) * size.to(tl.uint64)) >> 32).to(tl.int64)


@triton.jit
def position_in(map_: tl.tensor, h: tl.tensor) -> tl.tensor:
    """An id's local partition << 32 | how far into that partition's hashes its own lies.

    Clamped, so that another rank's id is merely not found.
    """
    position = (h >> 32).to(tl.int64) * tl.load(map_ + PARTITIONS)
    position -= tl.load(map_ + FIRST_PARTITION) << 32
    return tl.minimum(tl.maximum(position, 0), (tl.load(map_ + LOCAL_PARTITIONS) << 32) - 1)


@triton.jit
def tag_of(h: tl.tensor) -> tl.tensor:
    return tl.maximum((h & 0xFFFF).to(tl.int32), 1).to(tl.int16)


@triton.jit
def draws(h: tl.tensor) -> tl.tensor:
    return (h ^ (h >> 32)) * SPREAD


@triton.jit
def buckets(h: tl.tensor, usable: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first rows of an id's two buckets, counted within a partition of `usable` rows.

    The last bucket is moved back to end at the last usable row, so that it is full too.
    """
    g = draws(h)
    first = scale(g >> 32, usable) & -BUCKET_ROWS
    second = scale(g, usable) & -BUCKET_ROWS
    following = tl.where(first + BUCKET_ROWS < usable, first + BUCKET_ROWS, 0)
    second = tl.where(second == first, following, second)
    last = tl.maximum(usable - BUCKET_ROWS, 0)
    return tl.minimum(first, last), tl.minimum(second, last)
