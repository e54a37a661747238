"""Counts of ids that have no row. Each line of an `entries` block is a copy of one id's set."""

import triton
import triton.language as tl

from .blocks import first_lane
from .constants import HISTORY_WAYS, MAX_REMEMBERED
from .probe import draws, mix, scale


@triton.jit
def load_sets(
    history: tl.tensor, h: tl.tensor, size: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Where each id's set starts in a partition of `size` rows, and its entries.

    `history` and `size` are those of one partition, or of each id's.
    """
    first = scale(draws(h) >> 32, size) & -HISTORY_WAYS
    first = tl.minimum(first, tl.maximum(size - HISTORY_WAYS, 0))
    ways = tl.arange(0, HISTORY_WAYS)[None, :]
    return first, tl.load(
        history + first[:, None] + ways, wanted[:, None] & (ways < (size - first)[:, None]), other=0
    )


@triton.jit
def store_sets(
    history: tl.tensor, first: tl.tensor, old: tl.tensor, new: tl.tensor, wanted: tl.tensor
) -> None:
    """Write the entries that changed, and no others."""
    ways = tl.arange(0, HISTORY_WAYS)[None, :]
    tl.store(history + first[:, None] + ways, new, wanted[:, None] & (new != old))


@triton.jit
def _fingerprint(h: tl.tensor) -> tl.tensor:
    return ((h >> 8) & 0x7FFFFF).to(tl.int32)


@triton.jit
def _own_way(entries: tl.tensor, h: tl.tensor) -> tl.tensor:
    return first_lane(((entries >> 8) == _fingerprint(h)[:, None]) & (entries != 0), HISTORY_WAYS)


@triton.jit
def take(entries: tl.tensor, h: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The sets without each id's entry, and that entry's count, or 0."""
    own = tl.arange(0, HISTORY_WAYS)[None, :] == _own_way(entries, h)[:, None]
    return tl.where(own, 0, entries), tl.max(tl.where(own, entries & MAX_REMEMBERED, 0), 1)


@triton.jit
def put(
    entries: tl.tensor,
    h: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    step: tl.tensor,
    wanted: tl.tensor,
) -> tl.tensor:
    """The sets with a count over the id's own entry, else the first empty one, else a drawn one."""
    ways, width = tl.arange(0, HISTORY_WAYS)[None, :], tl.minimum(size, HISTORY_WAYS)
    way = _own_way(entries, h)
    way = tl.where(way < width, way, first_lane(entries == 0, HISTORY_WAYS))
    way = tl.where(way < width, way, scale(mix(h ^ step.to(tl.uint64)), width).to(tl.int32))
    entry = (_fingerprint(h) << 8) | tl.minimum(tl.maximum(count, 1), MAX_REMEMBERED).to(tl.int32)
    return tl.where(wanted[:, None] & (ways == way[:, None]), entry[:, None], entries)
