"""Turns one of TorchRec's threshold filters into an admission rule, by trying it on many counts.

A filter takes each id's count and returns `(mask, threshold)`. It is only called here: a map keeps
what it answered, so a lambda needs no pickling, and its random draws become the map's seeded ones.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .core.policies import DRAWS, Admission, AfterSightings, ByCount, WithProbability
from .core.state import MAX_REMEMBERED

Filter = Callable[[torch.Tensor], tuple[torch.Tensor, object]]

# Every count up to this one is tried. Above it they are 1% apart, and closer around a jump.
_DENSE, _SPARSE, _LARGEST = 4096, 1400, 2**31
_JUMP, _TOLERANCE = DRAWS // 64, DRAWS // 1000
_SAMPLE_DRAWS = (0, DRAWS // 7, DRAWS // 2, DRAWS - DRAWS // 5, DRAWS - 1)


def admission_for(threshold_filter: Filter | None, interval: int) -> Admission | None:
    """The rule of a filter that TorchRec would call once in `interval` steps; None for no rule."""
    if threshold_filter is None:
        return None
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        counts, chances = _tabulate(threshold_filter)
        if len(counts) == 1 and chances[0] == DRAWS:
            return None
        if len(counts) == 1 and (interval == 1 or chances[0] == 0):
            return WithProbability(int(chances[0]) / DRAWS)
        # If each sighting has its own chance, it does not matter how they are spread over steps.
        memoryless = (chances - _compounded(int(chances[0]) / DRAWS, counts)).abs() < _TOLERANCE
    if interval == 1 or (len(counts) > 1 and memoryless.all()):
        return ByCount(counts, chances)
    if len(counts) == 1:
        return ByCount(counts, chances, interval)
    if chances.tolist() == [0, DRAWS] and counts[1] <= MAX_REMEMBERED:
        return AfterSightings(int(counts[1]), interval=interval)
    raise ValueError(
        f"threshold_filtering_func={_name(threshold_filter)} cannot be given an id's count over "
        f"eviction_interval={interval} steps: over several steps, a map counts only up to a plain "
        f"threshold of {MAX_REMEMBERED} sightings. Pass eviction_interval=1 with a filter of one "
        "step's counts, or admission=mc_modules.AfterSightings(count, interval=steps)."
    )


def each_sighting(probability: float) -> ByCount:
    """The rule under which each occurrence of an id admits it with this probability."""
    with torch.device("cpu"):
        counts = _counts_to_try()
        return ByCount(*_without_repeats(counts, _compounded(probability, counts)))


def _compounded(probability: float, counts: torch.Tensor) -> torch.Tensor:
    return ((1 - (1 - probability) ** counts.double()) * DRAWS).round().long()


def _counts_to_try() -> torch.Tensor:
    sparse = _DENSE * (_LARGEST / _DENSE) ** torch.linspace(0, 1, _SPARSE, dtype=torch.float64)
    return torch.cat([torch.arange(1, _DENSE), sparse.round().long()])


def _without_repeats(
    counts: torch.Tensor, chances: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    changes = chances.diff(prepend=chances[:1] - 1) != 0
    return counts[changes], chances[changes]


def _tabulate(threshold_filter: Filter) -> tuple[torch.Tensor, torch.Tensor]:
    """The counts at which the filter's chance changes, and its chance from each of them on."""
    counts = _counts_to_try()
    _refuse_comparisons(threshold_filter, counts)
    chances = _chances(threshold_filter, counts)
    while (wide := (counts.diff() > 1) & (chances.diff().abs() > _JUMP)).any():
        middles = (counts[:-1][wide] + counts[1:][wide]) // 2
        counts, order = torch.cat([counts, middles]).sort()
        chances = torch.cat([chances, _chances(threshold_filter, middles)])[order]
    return _without_repeats(counts, chances)


def _chances(threshold_filter: Filter, counts: torch.Tensor) -> torch.Tensor:
    """How many of the draws admit each count: those on one side of a point found by halving."""
    low, high = torch.zeros_like(counts), torch.full_like(counts, DRAWS - 1)
    at_low, at_high = _mask(threshold_filter, counts, low), _mask(threshold_filter, counts, high)
    while ((at_low != at_high) & (high - low > 1)).any():
        middle = (low + high) // 2
        as_low = _mask(threshold_filter, counts, middle) == at_low
        low, high = torch.where(as_low, middle, low), torch.where(as_low, high, middle)
    for draw in _SAMPLE_DRAWS[1:-1]:
        expected = torch.where(draw < high, at_low, at_high)
        if not torch.equal(_mask(threshold_filter, counts, draw), expected):
            raise _too_random(threshold_filter)
    return high * at_low + (DRAWS - high) * at_high


def _refuse_comparisons(threshold_filter: Filter, counts: torch.Tensor) -> None:
    """An id's answer must be the same among rare ids, among common ones, and in another order."""
    everyone = torch.arange(len(counts))
    crowded = torch.cat([everyone[:_DENSE], everyone.new_zeros(_DENSE)])
    for draw in _SAMPLE_DRAWS:
        answers = _mask(threshold_filter, counts, draw)
        if not torch.equal(_mask(threshold_filter, counts, draw), answers):
            raise _too_random(threshold_filter)
        for some in (crowded, everyone.flip(0), everyone[-64:], everyone[:64], everyone[:1]):
            if not torch.equal(_mask(threshold_filter, counts[some], draw), answers[some]):
                raise ValueError(
                    f"threshold_filtering_func={_name(threshold_filter)} compares an id with the "
                    "others on its rank, so its result would depend on the world size. Leave it "
                    'out. The nearest policy is admission="contested", under which a new id must '
                    "be more frequent than the one that it evicts; for a fixed threshold, pass "
                    "admission=mc_modules.AfterSightings(count)."
                )


def _mask(
    threshold_filter: Filter, counts: torch.Tensor, draws: torch.Tensor | int
) -> torch.Tensor:
    """The filter's answer for each count, if its random number for that count is the draw."""
    with _GivenDraws(draws / DRAWS) as given:
        result = threshold_filter(counts.clone())
    if given.calls > 1:
        raise _too_random(threshold_filter)
    mask = result[0] if isinstance(result, tuple | list) and len(result) == 2 else None
    if not isinstance(mask, torch.Tensor) or (mask.dtype, mask.shape) != (torch.bool, counts.shape):
        raise TypeError(
            f"threshold_filtering_func={_name(threshold_filter)} must return (mask, threshold), "
            "where the mask has one bool for each count."
        )
    return mask


class _GivenDraws(TorchFunctionMode):
    """Has PyTorch's uniform random functions return what follows from `uniform`, in [0, 1)."""

    def __init__(self, uniform: torch.Tensor | float) -> None:
        super().__init__()
        self._uniform, self.calls = torch.as_tensor(uniform, dtype=torch.float64), 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, uniform = func(*args, **(kwargs or {})), self._uniform
        if func in (torch.rand, torch.rand_like):
            drawn = uniform
        elif func is torch.Tensor.uniform_ and not kwargs:
            low, high = [*args[1:], 1.0][:2] if len(args) > 1 else (0.0, 1.0)
            drawn = low + (high - low) * uniform
        elif func in (torch.bernoulli, torch.Tensor.bernoulli) and len(args) == 1:
            drawn = uniform < args[0]
        elif func in (torch.randint, torch.randint_like) and (ends := _whole_numbers(args)):
            low, high = (0, *ends)[-2:]
            drawn = low + ((high - low) * uniform).floor()
        else:
            return result
        self.calls += 1
        return result.copy_(drawn) if result.numel() >= drawn.numel() else drawn.to(result.dtype)


def _whole_numbers(values: tuple[object, ...]) -> list[int]:
    return [value for value in values if isinstance(value, int)]


def _too_random(threshold_filter: Filter) -> ValueError:
    return ValueError(
        f"threshold_filtering_func={_name(threshold_filter)} is random in a way that cannot be "
        "made the same on every rank. Draw once, with torch.rand(counts.shape), and compare that "
        "with each id's chance; or pass admission=mc_modules.WithProbability(probability)."
    )


def _name(threshold_filter: Filter) -> str:
    function = getattr(threshold_filter, "func", threshold_filter)
    return getattr(function, "__name__", repr(function))
