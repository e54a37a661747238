"""Whether a miss is admitted, and which row it takes. Rows are counted within the partition."""

import triton
import triton.language as tl

from .blocks import first_lane
from .constants import (
    AGE_SHIFT,
    BUCKET_ROWS,
    BY_BALANCE,
    CONTEST_MARGIN,
    CONTEST_SIGHTINGS,
    COUNT_BITS,
    FAR_TURNOVERS,
    FREQUENCY,
    LFU,
    LONG_SHOT_MARGIN,
    LONG_SHOTS,
    MAX_AGE,
    MAX_COUNT,
    MAX_REMEMBERED,
    NEAR_TURNOVERS,
)
from .job import CONTESTS, HOLD, KEY, RANKING, SIGHTINGS, THRESHOLD
from .probe import mix

_HELD = tl.constexpr(2**63 - 1)


@triton.jit
def admissible(map_: tl.tensor, h: tl.tensor, count: tl.tensor, step: tl.tensor) -> tl.tensor:
    draw = mix(mix(h ^ tl.load(map_ + KEY).to(tl.uint64)) + step.to(tl.uint64))
    drawn = (draw >> 32).to(tl.int64) < tl.load(map_ + THRESHOLD)
    return drawn & (count >= tl.load(map_ + SIGHTINGS))


@triton.jit
def is_long_shot(map_: tl.tensor, h: tl.tensor, step: tl.tensor) -> tl.tensor:
    draw = mix(h ^ step.to(tl.uint64)).to(tl.int32) & (LONG_SHOTS - 1)
    return (draw == 0) & (tl.load(map_ + CONTESTS) == BY_BALANCE)


@triton.jit
def _free_in(
    tags: tl.tensor, bucket: tl.tensor, usable: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """How many of a bucket's rows are free, and the lowest of them."""
    lanes = tl.arange(0, BUCKET_ROWS)[None, :]
    free = tl.load(tags + bucket[:, None] + lanes, wanted[:, None] & (lanes < usable), other=1) == 0
    return tl.sum(free.to(tl.int32), 1), bucket + first_lane(free, BUCKET_ROWS)


@triton.jit
def free_row(
    tags: tl.tensor, first: tl.tensor, second: tl.tensor, usable: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """The lowest free row of the emptier bucket, the first if they tie; or -1."""
    in_first, first_row = _free_in(tags, first, usable, wanted)
    in_second, second_row = _free_in(tags, second, usable, wanted)
    return tl.where(in_second > in_first, second_row, tl.where(in_first > 0, first_row, -1))


@triton.jit
def _logarithm(x: tl.tensor) -> tl.tensor:
    """The bits of a float32 are a piecewise linear logarithm of its value, exact everywhere."""
    return x.to(tl.float32).to(tl.int32, bitcast=True)


@triton.jit
def _frequency_score(count: tl.tensor, age: tl.tensor, turnover: tl.tensor) -> tl.tensor:
    near = _logarithm((age << AGE_SHIFT) + (turnover * NEAR_TURNOVERS).to(tl.int32)) - (127 << 23)
    far = _logarithm((age << AGE_SHIFT) + (turnover * FAR_TURNOVERS).to(tl.int32)) - (127 << 23)
    return _logarithm(tl.minimum(count, MAX_REMEMBERED)) - near - far


@triton.jit
def strength(count: tl.tensor) -> tl.tensor:
    """The floor of log2 of a count, taken between 1 and MAX_REMEMBERED."""
    return (_logarithm(tl.minimum(tl.maximum(count, 1), MAX_REMEMBERED)) >> 23) - 127


@triton.jit
def beats(
    count: tl.tensor, victims_use: tl.tensor, step: tl.tensor, turnover: tl.tensor
) -> tl.tensor:
    """Whether an id seen `count` times wins a contest for a row whose `uses` are `victims_use`."""
    age = tl.minimum(step - (victims_use >> COUNT_BITS), MAX_AGE).to(tl.int32)
    victims = _frequency_score(victims_use & MAX_COUNT, age, turnover)
    margin = tl.where(count >= CONTEST_SIGHTINGS, CONTEST_MARGIN, LONG_SHOT_MARGIN)
    return _frequency_score(count, tl.zeros_like(age), turnover) > victims + margin


@triton.jit
def _weakest_in(
    map_: tl.tensor,
    uses: tl.tensor,
    bucket: tl.tensor,
    usable: tl.tensor,
    step: tl.tensor,
    turnover: tl.tensor,
    wanted: tl.tensor,
) -> tl.tensor:
    """The least `score << 32 | (MAX_AGE - age) << 5 | lane` in a bucket, or _HELD if all are."""
    lanes, ranking = tl.arange(0, BUCKET_ROWS)[None, :], tl.load(map_ + RANKING)
    present = wanted[:, None] & (lanes < usable)
    words = tl.load(uses + bucket[:, None] + lanes, present, other=0)
    full_age, count = step - (words >> COUNT_BITS), (words & MAX_COUNT).to(tl.int32)
    age = tl.minimum(full_age, MAX_AGE).to(tl.int32)
    score = tl.where(ranking == LFU, count, 0)
    score = tl.where(ranking == FREQUENCY, _frequency_score(count, age, turnover), score)
    key = (score.to(tl.int64) << 32) | (((-age + MAX_AGE) << 5) | lanes).to(tl.int64)
    return tl.min(tl.where(present & (full_age >= tl.load(map_ + HOLD)), key, _HELD), 1)


@triton.jit
def victim(
    map_: tl.tensor,
    uses: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    usable: tl.tensor,
    step: tl.tensor,
    turnover: tl.tensor,
    wanted: tl.tensor,
) -> tl.tensor:
    """Of the rows not held, that with the lowest score, then the oldest, then the lowest; or -1."""
    lower, upper = tl.minimum(first, second), tl.maximum(first, second)
    in_lower = _weakest_in(map_, uses, lower, usable, step, turnover, wanted)
    in_upper = _weakest_in(map_, uses, upper, usable, step, turnover, wanted)
    upper_wins = (in_upper >> 5) < (in_lower >> 5)
    row = tl.where(upper_wins, upper + (in_upper & 31), lower + (in_lower & 31))
    return tl.where(tl.minimum(in_lower, in_upper) == _HELD, -1, row)
