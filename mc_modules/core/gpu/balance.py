"""The balance that tells `admission="auto"` whether to hold contests. `policies` has the rule."""

import triton
import triton.language as tl

from .constants import (
    AGE_SHIFT,
    BALANCE_TURNOVERS,
    BALANCE_UNIT,
    CREDIT_PER_ROW,
    DEMAND_COST,
    MISS_COST,
    MOST_DEMAND,
)
from .job import FIRST_TASK

# What a step sums for each partition. A tally fills a 32-byte sector: atomics on one queue up.
ARRIVALS, AGES, RETURNS, DISTINCT_MISSES = map(tl.constexpr, range(4))
TALLY_FIELDS = tl.constexpr(4)
_ONE_STEP = tl.constexpr(1 << AGE_SHIFT.value)


@triton.jit
def tally_of(map_: tl.tensor, tallies: tl.tensor, partition: tl.tensor) -> tl.tensor:
    return tallies + (tl.load(map_ + FIRST_TASK) + partition) * TALLY_FIELDS


@triton.jit
def next_balance(
    old: tl.tensor, tally: tl.tensor, size: tl.tensor, occupied: tl.tensor, turnover: tl.tensor
) -> tl.tensor:
    """A partition's balance after a step with this `tally`."""
    misses = tl.load(tally + DISTINCT_MISSES)
    demand = tl.minimum(tl.load(tally + AGES) + misses, size * MOST_DEMAND)
    cost = demand * DEMAND_COST // size + MISS_COST
    old = tl.minimum(old, tl.where(occupied == size - 1, size * CREDIT_PER_ROW, 0))
    faded = (tl.abs(old) << AGE_SHIFT) // (turnover * BALANCE_TURNOVERS + _ONE_STEP)
    kept = tl.where(old > 0, old - faded, old + faded)
    return kept + tl.load(tally + RETURNS) * BALANCE_UNIT - cost * misses
