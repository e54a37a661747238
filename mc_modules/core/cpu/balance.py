"""The balance that tells `admission="auto"` whether to hold contests. `policies` has the rule."""

from numba import int64

from .. import jobs
from ..policies import (
    AGE_SHIFT,
    BALANCE_TURNOVERS,
    BALANCE_UNIT,
    CREDIT_PER_ROW,
    DEMAND_COST,
    MISS_COST,
    MOST_DEMAND,
)
from ..state import CLOCK_FIELDS, OCCUPIED
from .intrinsics import pointer
from .launch import Pointer, inlined

# What a step sums for each partition, in scratch memory.
AGES, RETURNS, MISSES = range(3)
TALLY_FIELDS = 3


@inlined
def settle(map_: Pointer, tally: Pointer, partition: int, turnover: int) -> None:
    """Move a step's sums from a partition's `tally` into its balance."""
    starts, uses = pointer(map_[jobs.STARTS], int64), pointer(map_[jobs.USES], int64)
    size, fallback = starts[partition + 1] - starts[partition], starts[partition + 1] - 1
    cost = MISS_COST + DEMAND_COST * min(tally[AGES] + tally[MISSES], MOST_DEMAND * size) // size
    is_full = pointer(map_[jobs.CLOCK], int64)[partition * CLOCK_FIELDS + OCCUPIED] == size - 1
    old = min(uses[fallback], CREDIT_PER_ROW * size * is_full)
    faded = (abs(old) << AGE_SHIFT) // (BALANCE_TURNOVERS * turnover + (1 << AGE_SHIFT))
    kept = old - faded if old > 0 else old + faded
    uses[fallback] = kept + BALANCE_UNIT * tally[RETURNS] - cost * tally[MISSES]
