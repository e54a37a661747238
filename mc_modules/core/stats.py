"""What a map reports of itself."""

from dataclasses import astuple, dataclass
from typing import NamedTuple

import torch


@dataclass(frozen=True)
class Stats:
    """Counts since the map was built, and its occupancy now. `+` sums them, as over ranks."""

    lookups: int = 0  # ids given to the map, in training and evaluation, repeats included
    hits: int = 0  # lookups whose id had a row before the call
    admissions: int = 0
    evictions: int = 0
    fallback_reads: int = 0  # lookups that read a fallback row
    overflows: int = 0  # times an id was turned away because no row could be reused
    occupancy: int = 0  # rows that have an id
    capacity: int = 0  # rows that can have one: all but the fallback rows

    @property
    def hit_rate(self) -> float:
        """`hits / lookups`, or 0 before the first lookup."""
        return self.hits / max(self.lookups, 1)

    def __add__(self, other: "Stats") -> "Stats":
        return Stats(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


class Changes(NamedTuple):
    """The ids that one training call admitted and evicted, each in the order of their rows."""

    admitted_ids: torch.Tensor
    admitted_rows: torch.Tensor
    evicted_ids: torch.Tensor
    evicted_rows: torch.Tensor
