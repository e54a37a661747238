"""Tells from a sample of a table's weights how its user initialised them."""

import math
import struct
from typing import NamedTuple

import torch

UNIFORM, NORMAL = 1, 2
_QUANTILES = 4096
# Kolmogorov and Smirnov's statistic passes this by chance once in thirty million tries.
_CRITICAL = 3.0
_LEAST_GAP = 0.02  # one that rounding to 16 bits, or clipping a normal's tails, does not make


class Distribution(NamedTuple):
    """Uniform from `first` to `second`, or normal with that mean and deviation."""

    kind: int
    first: float
    second: float

    def packed(self) -> int:
        """An int64 that is never 0: the two as float32, with the kind in the lowest two bits."""
        return struct.unpack("<q", struct.pack("<ff", *self[1:]))[0] & ~3 | self.kind

    @classmethod
    def unpacked(cls, word: int) -> "Distribution":
        numbers = struct.unpack("<ff", struct.pack("<q", word & ~3))
        return cls(word & 3, *(float(f"{number:.6g}") for number in numbers))

    def quantiles(self) -> torch.Tensor:
        """[n, 1]: evenly spread values, which stand for any number of independent columns."""
        even = (
            torch.arange(_QUANTILES, dtype=torch.float64, device="cpu")[:, None] + 0.5
        ) / _QUANTILES
        if self.kind == UNIFORM:
            return self.first + (self.second - self.first) * even
        return self.first + self.second * torch.special.ndtri(even)


def is_like(sample: torch.Tensor, reference: torch.Tensor) -> bool:
    """Whether the rows of `sample` could be drawn as those of `reference` were."""
    sample, reference = sample.float(), reference.to(sample.dtype).float()
    if not sample.isfinite().all():
        return False
    if reference.shape[1] == 1:
        ours, theirs = sample, reference
    else:  # its columns may depend on each other, so a row counts once: by its spread, rounded
        spreads = ((rows - reference.mean(0)).abs().mean(1) for rows in (sample, reference))
        ours, theirs = (spread.bfloat16().float() for spread in spreads)
    return _agree(ours.view(1, -1), theirs.view(1, -1)) and _agree(
        sample.t(), reference.t().expand(sample.shape[1], -1)
    )


def _agree(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Kolmogorov and Smirnov's test, of each line of one against that line of the other."""
    ours, theirs = ours.contiguous().sort().values, theirs.contiguous().sort().values
    gap = 0.0
    for right in (False, True):
        below = [
            torch.searchsorted(own, ours, right=right) / own.shape[1] for own in (ours, theirs)
        ]
        gap = max(gap, float((below[0] - below[1]).abs().max()))
    return gap <= max(_CRITICAL * math.sqrt(1 / ours.shape[1] + 1 / theirs.shape[1]), _LEAST_GAP)


def fit(sample: torch.Tensor) -> Distribution | None:
    """The likelier of a uniform and a normal distribution for `sample`, unless neither has it.

    Its numbers are the roundest that the sample allows, so that the draw seldom changes them.
    """
    values, count = sample.double(), sample.numel()
    if not values.isfinite().all():
        return None
    low, high = float(values.min()), float(values.max())
    mean, deviation = float(values.mean()), float(values.std(correction=0))
    rounding = torch.finfo(sample.dtype).eps * max(-low, high)
    if high - low <= deviation * math.sqrt(2 * math.pi * math.e) or high == low:
        error = min(8 / count, 0.1) * (high - low) + rounding
        found = Distribution(UNIFORM, _roundest(low, error), _roundest(high, error))
    else:
        error = min(3 / math.sqrt(count), 0.1) * deviation
        found = Distribution(NORMAL, _roundest(mean, error + rounding), _roundest(deviation, error))
    found = Distribution.unpacked(found.packed())
    return found if low == high or is_like(sample, found.quantiles()) else None


def _roundest(value: float, error: float) -> float:
    """The number with the fewest digits within `error` of `value`."""
    candidates = (0.0, *(float(f"{value:.{digits}g}") for digits in range(1, 7)))
    return next((each for each in candidates if abs(each - value) <= error), value)
