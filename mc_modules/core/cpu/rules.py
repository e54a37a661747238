"""Who is admitted and who is evicted: the rules that `policies` states, compiled."""

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import int64, types
from numba.core.typing import Context
from numba.extending import intrinsic

from .. import jobs, policies
from ..layout import BUCKET_ROWS
from ..policies import AGE_SHIFT, FAR_TURNOVERS, FREQUENCY, LFU, LRU, MAX_AGE, NEAR_TURNOVERS
from ..state import CLOCK_FIELDS, COUNT_BITS, MAX_COUNT, MAX_REMEMBERED, OCCUPIED, RATE, RATE_SHIFT
from . import probe
from .intrinsics import (
    I32,
    I64,
    Definition,
    advance,
    call_llvm,
    load_vector,
    pointer,
    shift_right,
    splat,
    unlikely,
    wrapping_add,
)
from .launch import Pointer, compiled, inlined

# What a step sums for each partition's balance, in scratch memory.
AGES, RETURNS, MISSES = range(3)
TALLY_FIELDS = 3
MANTISSA_BITS = 23
_FLOAT_ONE = 127 << MANTISSA_BITS
_INT32_MAX = 2**31 - 1
# The order in which one AVX2 shuffle takes the low halves of eight int64.
_SHUFFLED = [8 * (i // 8) + (0, 1, 4, 5, 2, 3, 6, 7)[i % 8] for i in range(2 * BUCKET_ROWS)]


@inlined
def is_admissible(map_: Pointer, h: int, count: int, step: int) -> bool:
    if count < map_[jobs.SIGHTINGS]:
        return False
    if map_[jobs.THRESHOLD] == policies.ALWAYS:
        return True
    draw = probe.mix(wrapping_add(probe.mix(h ^ map_[jobs.KEY]), step))
    return shift_right(draw, 32) < map_[jobs.THRESHOLD]


@inlined
def is_long_shot(h: int, step: int) -> bool:
    return probe.mix(h ^ step) & (policies.LONG_SHOTS - 1) == 0


@inlined
def turnover_of(clock: Pointer, size: int) -> int:
    """In sixteenths of a step, for a partition of `size` rows."""
    turnover = (size << (AGE_SHIFT + RATE_SHIFT)) // max(clock[RATE], 1)
    return min(max(turnover, 1), policies.MAX_TURNOVER)


@inlined
def logarithm(value: int) -> int:
    """The bits of a float32 are a piecewise linear logarithm, and the same on every back end."""
    return int64(np.float32(value).view(np.int32)) - _FLOAT_ONE


@inlined
def _frequency_score(count: int, age: int, turnover: int) -> int:
    fine_age = min(age, MAX_AGE) << AGE_SHIFT
    near, far = fine_age + NEAR_TURNOVERS * turnover, fine_age + FAR_TURNOVERS * turnover
    return logarithm(min(count, MAX_REMEMBERED)) - logarithm(near) - logarithm(far)


@inlined
def beats(count: int, victims_use: int, step: int, turnover: int) -> bool:
    """Whether an id seen `count` times wins a contest for a row whose `uses` are `victims_use`."""
    victims = _frequency_score(
        victims_use & MAX_COUNT, step - (victims_use >> COUNT_BITS), turnover
    )
    is_regular = count >= policies.CONTEST_SIGHTINGS
    margin = policies.CONTEST_MARGIN if is_regular else policies.LONG_SHOT_MARGIN
    return _frequency_score(count, 0, turnover) > victims + margin


@compiled
def _weakest_one_by_one(
    map_: Pointer, lower: int, upper: int, width: int, step: int, turnover: int
) -> int:
    uses = pointer(map_[jobs.USES], int64)
    weakest, lowest = -1, (0, 0)
    for bucket in (lower, upper):
        for row in range(bucket, bucket + width):
            age, score = step - (uses[row] >> COUNT_BITS), uses[row] & MAX_COUNT
            if age < map_[jobs.HOLD]:
                continue
            age = min(age, MAX_AGE)
            if map_[jobs.RANKING] == FREQUENCY:
                score = _frequency_score(score, age, turnover)
            key = (0 if map_[jobs.RANKING] == LRU else score, -age)
            if weakest < 0 or key < lowest:
                weakest, lowest = row, key
    return weakest


@intrinsic(prefer_literal=True)
def _weakest_lane(
    _: Context, ranking: types.Type, uses: types.Type, buckets: types.Type, terms: types.Type
) -> Definition | None:
    """`weakest_row` for two full buckets and a step under 2^31 - 1: 0 to 63, or -1.

    `terms` is (step, hold, near, far), each an int32.
    """
    if not isinstance(ranking, types.IntegerLiteral):
        return None
    lanes = 2 * BUCKET_ROWS
    vector = ir.VectorType(I32, lanes)

    def emit(_context: object, builder: IRBuilder, _signature: object, args: list[Value]) -> Value:
        def every(value: int) -> Value:
            return vector([value] * lanes)

        def at_most(values: Value, limit: int) -> Value:
            return call_llvm(builder, f"llvm.smin.v{lanes}i32", vector, values, every(limit))

        def least(values: Value, kind: str) -> Value:
            return call_llvm(builder, f"llvm.vector.reduce.{kind}.v{lanes}i32", I32, values)

        def logarithm(values: Value) -> Value:
            floats = builder.sitofp(values, ir.VectorType(ir.FloatType(), lanes))
            return builder.bitcast(floats, vector)

        def field(first_bit: int) -> Value:
            """32 bits of each row's uses. It reads past the bucket, but a row always follows."""
            starts = (builder.extract_value(args[2], index) for index in range(2))
            halves = [load_vector(builder, args[1], at, vector, first_bit // 8) for at in starts]
            return builder.shuffle_vector(*halves, vector([2 * lane for lane in _SHUFFLED]))

        step, hold, near, far = (
            splat(builder, builder.trunc(builder.extract_value(args[3], index), I32), lanes)
            for index in range(4)
        )
        ages = builder.sub(step, field(COUNT_BITS))
        losers = builder.icmp_signed("<", ages, hold)
        ages = at_most(ages, MAX_AGE)
        nobody = None
        if ranking.literal_value != LRU:
            scores = builder.and_(field(0), every(MAX_COUNT))
            if ranking.literal_value == FREQUENCY:
                fine_ages = builder.shl(ages, every(AGE_SHIFT))
                scores = logarithm(at_most(scores, MAX_REMEMBERED))
                for term in (near, far):
                    scores = builder.sub(scores, logarithm(builder.add(fine_ages, term)))
            # Frequency scores are all under -1 and over -2^32, so they keep their order unsigned.
            scores = builder.or_(scores, builder.sext(losers, vector))
            lowest = least(scores, "umin")
            nobody = builder.icmp_signed("==", lowest, I32(-1))
            losers = builder.icmp_signed("!=", scores, splat(builder, lowest, lanes))
        keys = builder.or_(builder.shl(ages, every(6)), vector([63 - i for i in _SHUFFLED]))
        oldest = least(builder.select(losers, every(0), keys), "umax")
        nobody = nobody or builder.icmp_signed("==", oldest, I32(0))
        lane = builder.zext(builder.and_(builder.not_(oldest), I32(63)), I64)
        return builder.select(nobody, I64(-1), lane)

    pair, four = (types.UniTuple(int64, size) for size in (2, 4))
    return int64(ranking, uses, pair, four), emit


@inlined
def weakest_row(
    map_: Pointer, first: int, second: int, width: int, step: int, turnover: int
) -> int:
    """Of the rows not held, the one with the lowest score, then the oldest, then the lowest."""
    lower, upper = min(first, second), max(first, second)
    if unlikely(width < BUCKET_ROWS or step >= _INT32_MAX):
        return _weakest_one_by_one(map_, lower, upper, width, step, turnover)
    uses, hold = pointer(map_[jobs.USES], int64), min(map_[jobs.HOLD], _INT32_MAX)
    terms = (step, hold, NEAR_TURNOVERS * turnover, FAR_TURNOVERS * turnover)
    if map_[jobs.RANKING] == FREQUENCY:
        lane = _weakest_lane(FREQUENCY, uses, (lower, upper), terms)
    elif map_[jobs.RANKING] == LFU:
        lane = _weakest_lane(LFU, uses, (lower, upper), terms)
    else:
        lane = _weakest_lane(LRU, uses, (lower, upper), terms)
    return -1 if lane < 0 else probe.row_of(lane, lower, upper)


@compiled
def settle_balances(map_: Pointer, tallies: Pointer, low: int, high: int) -> None:
    """Move a step's `tallies` into the balances of partitions [low, high), if the map has any."""
    starts, uses = pointer(map_[jobs.STARTS], int64), pointer(map_[jobs.USES], int64)
    for partition in range(low, high if map_[jobs.CONTESTS] == policies.BY_BALANCE else low):
        clock = advance(pointer(map_[jobs.CLOCK], int64), partition * CLOCK_FIELDS)
        tally = advance(tallies, partition * TALLY_FIELDS)
        size, fallback = starts[partition + 1] - starts[partition], starts[partition + 1] - 1
        demand = min(tally[AGES] + tally[MISSES], policies.MOST_DEMAND * size)
        cost = policies.MISS_COST + policies.DEMAND_COST * demand // size
        old = min(uses[fallback], policies.CREDIT_PER_ROW * size * (clock[OCCUPIED] == size - 1))
        lifetime = policies.BALANCE_TURNOVERS * turnover_of(clock, size) + (1 << AGE_SHIFT)
        faded = (abs(old) << AGE_SHIFT) // lifetime
        kept = old - faded if old > 0 else old + faded
        uses[fallback] = kept + policies.BALANCE_UNIT * tally[RETURNS] - cost * tally[MISSES]
