"""Picks the row that a newcomer takes from among its two buckets."""

import numpy as np
from numba import int64

from .. import jobs
from ..layout import BUCKET_ROWS
from ..policies import (
    AGE_SHIFT,
    CONTEST_MARGIN,
    CONTEST_SIGHTINGS,
    FAR_TURNOVERS,
    FREQUENCY,
    LFU,
    LONG_SHOT_MARGIN,
    LRU,
    MAX_AGE,
    NEAR_TURNOVERS,
)
from ..state import COUNT_BITS, MAX_COUNT, MAX_REMEMBERED
from . import probe
from .intrinsics import count_bits, lowest_bit, pointer, unlikely
from .launch import Pointer, compiled, inlined
from .vectors import FLOAT_ONE, INT32_MAX, weakest_lane


@inlined
def free_row(tags: Pointer, first: int, second: int, width: int) -> int:
    """The lowest free row of the emptier bucket, the first if they tie; or -1."""
    in_first = probe.rows_with_tag(tags, first, width, 0)
    in_second = probe.rows_with_tag(tags, second, width, 0)
    if not in_first | in_second:
        return -1
    if count_bits(in_second) > count_bits(in_first):
        return second + lowest_bit(in_second)
    return first + lowest_bit(in_first)


@inlined
def logarithm(value: int) -> int:
    """The bits of a float32 are a piecewise linear logarithm, and the same on every back end."""
    return int64(np.float32(value).view(np.int32)) - FLOAT_ONE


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
    margin = CONTEST_MARGIN if count >= CONTEST_SIGHTINGS else LONG_SHOT_MARGIN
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


@inlined
def weakest_row(
    map_: Pointer, first: int, second: int, width: int, step: int, turnover: int
) -> int:
    """Of the rows not held, the one with the lowest score, then the oldest, then the lowest."""
    lower, upper = min(first, second), max(first, second)
    if unlikely(width < BUCKET_ROWS or step >= INT32_MAX):
        return _weakest_one_by_one(map_, lower, upper, width, step, turnover)
    uses, hold = pointer(map_[jobs.USES], int64), min(map_[jobs.HOLD], INT32_MAX)
    terms = (step, hold, NEAR_TURNOVERS * turnover, FAR_TURNOVERS * turnover)
    if map_[jobs.RANKING] == FREQUENCY:
        lane = weakest_lane(FREQUENCY, uses, (lower, upper), terms)
    elif map_[jobs.RANKING] == LFU:
        lane = weakest_lane(LFU, uses, (lower, upper), terms)
    else:
        lane = weakest_lane(LRU, uses, (lower, upper), terms)
    return -1 if lane < 0 else probe.row_of(lane, lower, upper)
