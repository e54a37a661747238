"""Where an id may lie. `hashing` has the formulas."""

import torch
from numba import int32, int64

from .. import hashing
from ..jobs import FIRST_PARTITION, LOCAL_PARTITIONS, PARTITIONS, STARTS
from ..layout import BUCKET_ROWS
from .intrinsics import pointer, shift_right, unlikely, wrapping_add, wrapping_multiply
from .launch import Pointer, inlined
from .vectors import equal_tags

GOLDEN, _MIX_1, _MIX_2, _SPREAD = map(
    hashing.signed, (hashing.GOLDEN, hashing.MIX_1, hashing.MIX_2, hashing.SPREAD)
)


def addresses(*tensors: torch.Tensor | None) -> list[int]:
    """Each tensor's address, or 0 for None."""
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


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
    starts = pointer(map_[STARTS], int64)
    partition = local_partition(h, map_[PARTITIONS], map_[FIRST_PARTITION], map_[LOCAL_PARTITIONS])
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


@inlined
def rows_with_tag(tags: Pointer, bucket: int, width: int, tag: int) -> int:
    """A mask of the bucket's rows that have `tag`. Only tiny partitions have narrow buckets."""
    if not unlikely(width < BUCKET_ROWS):
        return equal_tags(tags, bucket, tag)
    mask = 0
    for lane in range(width):
        if tags[bucket + lane] & 0xFFFF == tag:
            mask |= 1 << lane
    return mask
