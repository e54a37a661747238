"""What a map reports of itself, and the counters behind it."""

import operator
from collections.abc import Iterable
from dataclasses import KW_ONLY, InitVar, astuple, dataclass, fields, replace
from typing import NamedTuple

import torch

from .state import HITS, LOOKUPS, NUM_COUNTERS


@dataclass(frozen=True)
class Stats:
    """Counts since the map was built, and its occupancy now.

    `training` and `evaluation` are the counts of each mode alone. `+` sums stats, as over ranks,
    and `later - earlier` gives an interval's. `==`, `repr`, `astuple` and `asdict` cover the eight
    fields from `lookups` to `capacity`, and no others.
    """

    lookups: int = 0  # ids given to the map, in training and evaluation, repeats included
    hits: int = 0  # lookups whose id had a row before the call
    admissions: int = 0
    evictions: int = 0
    fallback_reads: int = 0  # lookups that read a fallback row
    overflows: int = 0  # times an id was turned away because no row could be reused
    occupancy: int = 0  # rows that have an id
    capacity: int = 0  # rows that can have one: all but the fallback rows
    # No fields, so that a table's stats are equal with a store and without.
    _: KW_ONLY
    store_reads: InitVar[int] = 0  # rows that batches read from the store
    store_writes: InitVar[int] = 0  # rows that were written to it
    _evaluation_lookups: InitVar[int] = 0
    _evaluation_hits: InitVar[int] = 0
    _evaluation_store_reads: InitVar[int] = 0

    def __post_init__(self, *counts: int) -> None:
        vars(self).update(zip(_ATTRIBUTES, counts, strict=True))

    @property
    def hit_rate(self) -> float:
        """`hits / lookups`, or 0 before the first lookup."""
        return self.hits / max(self.lookups, 1)

    @property
    def evaluation(self) -> "Stats":
        """The counts of the calls that were no training steps, with the same occupancy."""
        lookups, hits, reads = numbers_of(self)[-3:]
        whole = [lookups, hits, 0, 0, lookups - hits, 0, self.occupancy, self.capacity, reads, 0]
        return stats_from([*whole, lookups, hits, reads])

    @property
    def training(self) -> "Stats":
        """The counts of the training steps, with the same occupancy."""
        return self - self.evaluation

    def __add__(self, other: "Stats") -> "Stats":
        return stats_from(map(operator.add, numbers_of(self), numbers_of(other)))

    def __sub__(self, earlier: "Stats") -> "Stats":
        """The counts since `earlier`. The occupancy and the capacity are the later ones."""
        if not isinstance(earlier, Stats):
            return NotImplemented
        counts = stats_from(map(operator.sub, numbers_of(self), numbers_of(earlier)))
        return replace(counts, occupancy=self.occupancy, capacity=self.capacity)


_FIELDS = [field.name for field in fields(Stats)]
_ATTRIBUTES = [name for name in Stats.__annotations__ if name not in (*_FIELDS, "_")]


def numbers_of(stats: Stats) -> list[int]:
    """All that `stats` holds."""
    return [*astuple(stats), *(getattr(stats, name) for name in _ATTRIBUTES)]


def stats_from(numbers: Iterable[int]) -> Stats:
    """The reverse of `numbers_of`."""
    return Stats(**dict(zip([*_FIELDS, *_ATTRIBUTES], numbers, strict=True)))


class Counters:
    """What a map has counted. The kernels add to the two tensors, which stay on its device.

    They are no buffers: DDP would broadcast those, and torch.export would treat them as state.
    """

    def __init__(self, device: torch.device) -> None:
        self.training = torch.zeros(NUM_COUNTERS, dtype=torch.int64, device=device)
        self.evaluation = torch.zeros_like(self.training)
        self.store_reads = self.store_writes = self.evaluation_store_reads = 0

    def move_to(self, device: torch.device) -> None:
        self.training, self.evaluation = (
            torch.zeros_like(own, device=device) if own.is_meta else own.to(device)
            for own in (self.training, self.evaluation)
        )

    def add_store_reads(self, count: int, in_training: bool) -> None:
        self.store_reads += count
        self.evaluation_store_reads += 0 if in_training else count

    def stats(self, occupancy: int, capacity: int) -> Stats:
        both, read = torch.stack([self.training + self.evaluation, self.evaluation]).tolist()
        whole = [*both, occupancy, capacity, self.store_reads, self.store_writes]
        return stats_from([*whole, read[LOOKUPS], read[HITS], self.evaluation_store_reads])


class Changes(NamedTuple):
    """The ids that one training call admitted and evicted, each in the order of their rows."""

    admitted_ids: torch.Tensor
    admitted_rows: torch.Tensor
    evicted_ids: torch.Tensor
    evicted_rows: torch.Tensor
