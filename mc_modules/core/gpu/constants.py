"""The format's constants as `tl.constexpr`, the only kind of global that a kernel may read."""

from triton.language import constexpr

from .. import hashing, layout, policies, state

GOLDEN = constexpr(hashing.GOLDEN)
MIX_1 = constexpr(hashing.MIX_1)
MIX_2 = constexpr(hashing.MIX_2)
SPREAD = constexpr(hashing.SPREAD)

BUCKET_ROWS = constexpr(layout.BUCKET_ROWS)

FREQUENCY = constexpr(policies.FREQUENCY)
LFU = constexpr(policies.LFU)
MAX_AGE = constexpr(policies.MAX_AGE)
AGE_SHIFT = constexpr(policies.AGE_SHIFT)
NEAR_TURNOVERS = constexpr(policies.NEAR_TURNOVERS)
FAR_TURNOVERS = constexpr(policies.FAR_TURNOVERS)
MAX_TURNOVER = constexpr(policies.MAX_TURNOVER)
CONTEST_SIGHTINGS = constexpr(policies.CONTEST_SIGHTINGS)
CONTEST_MARGIN = constexpr(policies.CONTEST_MARGIN)
LONG_SHOTS = constexpr(policies.LONG_SHOTS)
LONG_SHOT_MARGIN = constexpr(policies.LONG_SHOT_MARGIN)
STRENGTHS = constexpr(policies.STRENGTHS)
BY_BALANCE = constexpr(policies.BY_BALANCE)
BALANCE_UNIT = constexpr(policies.BALANCE_UNIT)
BALANCE_TURNOVERS = constexpr(policies.BALANCE_TURNOVERS)
MISS_COST = constexpr(policies.MISS_COST)
DEMAND_COST = constexpr(policies.DEMAND_COST)
CREDIT_PER_ROW = constexpr(policies.CREDIT_PER_ROW)
MOST_DEMAND = constexpr(policies.MOST_DEMAND)

COUNT_BITS = constexpr(state.COUNT_BITS)
MAX_COUNT = constexpr(state.MAX_COUNT)
HISTORY_WAYS = constexpr(state.HISTORY_WAYS)
MAX_REMEMBERED = constexpr(state.MAX_REMEMBERED)

STEP = constexpr(state.STEP)
OCCUPIED = constexpr(state.OCCUPIED)
RATE = constexpr(state.RATE)
CLOCK_FIELDS = constexpr(state.CLOCK_FIELDS)
RATE_SHIFT = constexpr(state.RATE_SHIFT)
RATE_WINDOW = constexpr(state.RATE_WINDOW)

LOOKUPS = constexpr(state.LOOKUPS)
HITS = constexpr(state.HITS)
ADMISSIONS = constexpr(state.ADMISSIONS)
EVICTIONS = constexpr(state.EVICTIONS)
FALLBACK_READS = constexpr(state.FALLBACK_READS)
OVERFLOWS = constexpr(state.OVERFLOWS)
