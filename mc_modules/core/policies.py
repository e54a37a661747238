"""Eviction and admission options, and the integers that kernels take for them."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from .checks import whole_number
from .hashing import derive_key, id_hash, mix
from .state import COUNT_BITS, MAX_COUNT, MAX_REMEMBERED, MAX_STEP

# Rankings: what makes one row a better victim than another.
FREQUENCY, LRU, LFU = range(3)
# Ages are compared up to this many steps; all older rows are equally old.
MAX_AGE = (1 << 26) - 1
# The frequency score is min(count, MAX_REMEMBERED) / ((age + near) * (age + far)). `near` and
# `far` are multiples of a turnover: the steps in which a partition sees as many ids as it has rows.
NEAR_TURNOVERS, FAR_TURNOVERS = 2, 24
# Ages and turnovers enter that score in sixteenths of a step, as a batch can exceed the table.
AGE_SHIFT = 4
MAX_TURNOVER = 1 << 25
# An admission threshold that every 32-bit draw is under.
ALWAYS = 1 << 32
# A chance of `ByCount` is a share of this many equally likely draws, as many as `torch.rand` has.
DRAWS = 1 << 24
# Under "contested", an id evicts only once it has been seen this often, and if its frequency score
# at age 0 is about 1.4 times the victim's: half a doubling, which is 2^23 in a float32's bits.
CONTEST_SIGHTINGS, CONTEST_MARGIN = 2, 1 << 22
# A flood of strangers overruns the history, so that a regular id is never seen twice. So under
# "auto" one first sighting in LONG_SHOTS contests too, and wins with 64 times the victim's score.
LONG_SHOTS, LONG_SHOT_MARGIN = 8, 6 << 23
# Contenders are placed by falling strength: the floor of log2(min(count, MAX_REMEMBERED)).
STRENGTHS = MAX_REMEMBERED.bit_length()
# When an id must win a contest: never, always, or while its partition's balance is not positive.
NO_CONTESTS, CONTESTS, BY_BALANCE = range(3)
# The balance weighs what newcomers are worth against what they displace. In each step it gains a
# unit for each id that is seen for the second time, and for each distinct miss it loses
# MISS_COST + DEMAND_COST * demand. The demand is the sum of the ages of the rows that were hit,
# plus the misses, over the partition's size: on average, the share of its rows that are wanted.
BALANCE_UNIT = 1 << 16
MISS_COST, DEMAND_COST = BALANCE_UNIT // 8, BALANCE_UNIT // 3
MOST_DEMAND = 64  # in one step, as after a long pause
# A balance fades over this many turnovers. A full partition carries over at most this much for
# each row, and any other no credit at all, so that a flood of strangers cannot spend an old one.
BALANCE_TURNOVERS, CREDIT_PER_ROW = 4, BALANCE_UNIT // 32


@dataclass(frozen=True)
class TimeToLive:
    """Eviction: a row may be reused once its id has not been seen for `steps` training calls."""

    steps: int

    def __post_init__(self) -> None:
        whole_number("TimeToLive's steps", self.steps, 1, MAX_STEP)


@dataclass(frozen=True)
class AfterSightings:
    """Admission: an id gets a row in the batch where it is seen for the `count`-th time.

    With an `interval`, the counts of ids that have no row restart every that many steps.
    """

    count: int
    interval: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        whole_number("AfterSightings' count", self.count, 1, MAX_REMEMBERED)
        if self.interval is not None:
            whole_number("AfterSightings' interval", self.interval, 1, 2**63 - 1)


@dataclass(frozen=True)
class WithProbability:
    """Admission: in each step that has it, an id gets a row with this probability."""

    probability: float

    def __post_init__(self) -> None:
        if not isinstance(self.probability, int | float) or not 0 <= self.probability <= 1:
            raise ValueError(f"probability must be between 0 and 1, not {self.probability!r}.")


@dataclass(frozen=True, eq=False)
class ByCount:
    """Admission: an id seen at least `counts[i]` times in a step gets a row with `chances[i]`.

    The last entry that applies wins. TorchRec's filters become such a rule. The kernels do not know
    it: `withhold` applies it.
    """

    counts: torch.Tensor = field(repr=False)  # int64, ascending from 1
    chances: torch.Tensor = field(repr=False)  # int64, out of DRAWS
    period: int = 1  # an id draws once in this many steps

    def withhold(
        self, ids: torch.Tensor, counts: torch.Tensor, missing: torch.Tensor, salt: torch.Tensor
    ) -> None:
        """Make read-only, by negating their `counts`, the `missing` ids that are not admitted.

        A draw follows from the id and `salt` alone, so neither order nor ranks change it.
        """
        places = (missing & (counts > 0)).nonzero().squeeze(1)
        distinct, owners = ids[places].unique(return_inverse=True)
        own = counts[places]
        totals = torch.zeros_like(distinct).index_add_(0, owners, own.long())
        entries = torch.searchsorted(self.counts.to(ids.device), totals, right=True) - 1
        draws = mix(id_hash(distinct) ^ salt) & (DRAWS - 1)
        admitted = draws < self.chances.to(ids.device)[entries]
        counts[places] = torch.where(admitted[owners], own, -own)


Eviction = Literal["frequency", "lru", "lfu", "none"] | TimeToLive
Admission = Literal["auto", "always", "contested"] | AfterSightings | WithProbability | ByCount

_RANKINGS = {"frequency": FREQUENCY, "lru": LRU, "lfu": LFU, "none": LRU}


class Rules(NamedTuple):
    """Every policy, reduced to six integers."""

    ranking: int
    hold: int  # a row can be evicted once it is this many steps old
    sightings: int  # an id is admitted once it has been seen this often ...
    threshold: int  # ... and its 32-bit draw for the step is under this
    key: int  # seeds the draws
    contests: int = NO_CONTESTS  # when an id must beat its victim

    @classmethod
    def of(cls, eviction: Eviction, admission: Admission, hold_steps: int, seed: int) -> "Rules":
        """The checked rules for a map's options."""
        hold = whole_number("hold_steps", hold_steps, 1, MAX_STEP)
        if isinstance(eviction, TimeToLive):
            ranking, hold = LRU, max(hold, int(eviction.steps))
        elif isinstance(eviction, str) and eviction in _RANKINGS:
            ranking, hold = _RANKINGS[eviction], MAX_STEP if eviction == "none" else hold
        else:
            raise ValueError(
                f"eviction must be one of {', '.join(map(repr, _RANKINGS))} or "
                f"TimeToLive(steps), not {eviction!r}."
            )
        sightings, threshold, contests = 1, ALWAYS, NO_CONTESTS
        if isinstance(admission, AfterSightings):
            sightings = int(admission.count)
        elif isinstance(admission, WithProbability):
            threshold = round(admission.probability * ALWAYS)
        elif isinstance(admission, ByCount):
            sightings = 0  # the kernels admit all that `IdMap.screen` lets through
        elif admission == "contested":
            contests = CONTESTS
        elif admission == "auto":  # an eviction by age alone has said when a row is to be given up
            contests = NO_CONTESTS if ranking == LRU else BY_BALANCE
        elif admission != "always":
            raise ValueError(
                "admission must be 'auto', 'always', 'contested', AfterSightings(count) or "
                f"WithProbability(probability), not {admission!r}."
            )
        seed = whole_number("seed", seed, -(2**63), 2**64 - 1)
        key = derive_key(seed, "admission")
        return cls(ranking, hold, sightings, threshold, key, contests)

    def admitting_all(self) -> "Rules":
        """The same eviction, with `admission="always"`."""
        return self._replace(sightings=1, threshold=ALWAYS, contests=NO_CONTESTS)

    def with_store(self) -> "Rules":
        """The same where an eviction loses nothing, so that `"auto"` admits every id."""
        return self.admitting_all() if self.contests == BY_BALANCE else self


def best_first(uses: torch.Tensor, ranking: int, step: int, turnover: float) -> torch.Tensor:
    """The order of rows with these `uses`, from the most worth keeping to the least."""
    age, count = step - (uses >> COUNT_BITS), uses & MAX_COUNT
    order = age.argsort(stable=True)
    if ranking == LRU:
        return order
    score = count.double()
    if ranking == FREQUENCY:
        near, far = NEAR_TURNOVERS * turnover, FAR_TURNOVERS * turnover
        score = score.clamp(max=MAX_REMEMBERED) / ((age.double() + near) * (age.double() + far))
    return order[score[order].argsort(descending=True, stable=True)]
