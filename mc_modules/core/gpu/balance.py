"""The balance that tells `admission="auto"` whether to hold contests. `policies` has the rule."""

import triton
import triton.language as tl

from .constants import AGE_SHIFT, BALANCE_TURNOVERS, BALANCE_UNIT, LIVE_COST, MISS_COST, MOST_LIVE
from .job import FIRST_TASK

# What a step sums for each partition. A tally fills a 32-byte sector: atomics on one queue up.
ARRIVALS, AGES, RETURNS, DISTINCT_MISSES = map(tl.constexpr, range(4))
TALLY_FIELDS = tl.constexpr(4)


@triton.jit
def tally_of(map_: tl.tensor, tallies: tl.tensor, partition: tl.tensor) -> tl.tensor:
    return tallies + (tl.load(map_ + FIRST_TASK) + partition) * TALLY_FIELDS


@triton.jit
def next_balance(
    old: tl.tensor, tally: tl.tensor, size: tl.tensor, turnover: tl.tensor
) -> tl.tensor:
    """A partition's balance after a step with this `tally`."""
    cost = tl.minimum(tl.load(tally + AGES), size * MOST_LIVE) * LIVE_COST // size + MISS_COST
    faded = (tl.abs(old) << AGE_SHIFT) // (turnover * BALANCE_TURNOVERS + (1 << AGE_SHIFT))
    kept = tl.where(old > 0, old - faded, old + faded)
    return kept + tl.load(tally + RETURNS) * BALANCE_UNIT - cost * tl.load(tally + DISTINCT_MISSES)
