"""What a collection looks up, and a batch of ids for those lookups. Needs no TorchRec."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.nn.functional import pad

if TYPE_CHECKING:
    from torchrec.modules.embedding_configs import BaseEmbeddingConfig


class Lookup(NamedTuple):
    """One feature looked up in one table."""

    table: str
    feature: str
    name: str  # its key in outputs: `feature`, or `feature@table` if several tables have it


def lookups_of(configs: Sequence["BaseEmbeddingConfig"]) -> list[Lookup]:
    """Every lookup of these tables, in the order of outputs. A table's are next to each other."""
    pairs = [(c.name, feature) for c in configs for feature in c.feature_names or [c.name]]
    uses = Counter(feature for _, feature in pairs)
    return [Lookup(table, f, f"{f}@{table}" if uses[f] > 1 else f) for table, f in pairs]


class Outline(NamedTuple):
    """What a collection takes and returns."""

    lookups: Sequence[Lookup]
    pooled: bool = False  # one vector for each bag, rather than for each id
    is_weighted: bool = False
    need_indices: bool = False  # sequences carry their ids as weights
    means: Sequence[str] = ()  # the tables whose sums are divided by the lengths of their bags

    @classmethod
    def of(
        cls,
        configs: Sequence["BaseEmbeddingConfig"],
        pooled: bool,
        is_weighted: bool = False,
        need_indices: bool = False,
    ) -> "Outline":
        means = [config.name for config in configs if pooled and config.pooling.name == "MEAN"]
        return cls(lookups_of(configs), pooled, is_weighted, need_indices, means)


@dataclass
class Batch:
    """Bags of ids, one lookup's after the other. Further along, `ids` holds their rows."""

    lookups: Sequence[Lookup]
    ids: torch.Tensor  # int64[n]
    sizes: list[int]  # each lookup's number of ids
    lengths: torch.Tensor  # int32[bags]
    bags: list[int]  # each lookup's number of bags
    scales: torch.Tensor | None = None  # float32[n]: each id's factor in its bag's sum
    counts: torch.Tensor | None = None  # int32[n]: how many of a sender's ids each stands for
    # The rest of what the user gave, for outputs:
    weights: torch.Tensor | None = None
    variable: bool = False  # whether the batch size was given for each feature
    inverse: torch.Tensor | None = None  # [lookups, samples]: each sample's bag
    written_out: list[int] | None = None  # each lookup's ids in all samples' bags, if known

    def spans(self) -> dict[str, slice]:
        """Where each table's ids are."""
        stops = {x.table: stop for x, stop in zip(self.lookups, self.offsets()[1:], strict=True)}
        starts = [0, *stops.values()]
        return {table: slice(starts[i], starts[i + 1]) for i, table in enumerate(stops)}

    def offsets(self) -> list[int]:
        """Where each lookup's ids start, then where the last one's end."""
        return [0, *accumulate(self.sizes)]

    def bags_of(self, places: torch.Tensor) -> torch.Tensor:
        """The bag, counted over all lookups, of the ids at `places`."""
        return torch.searchsorted(self.lengths.cumsum(0), places, right=True)

    def pick(self, positions: Sequence[int]) -> "Batch":
        """The bags of the lookups at these positions, without what only outputs need."""
        return Batch(
            [self.lookups[i] for i in positions],
            pick(self.ids, self.sizes, positions),
            [self.sizes[i] for i in positions],
            pick(self.lengths, self.bags, positions),
            [self.bags[i] for i in positions],
            None if self.scales is None else pick(self.scales, self.sizes, positions),
        )

    def only(self, keep: torch.Tensor) -> "Batch":
        """The same bags, with just the ids for which `keep` is true. It waits for the device."""
        before = pad(keep.cumsum(0), (1, 0))
        return replace(
            self,
            ids=self.ids[keep],
            sizes=before[self.offsets()].diff().tolist(),
            lengths=before[bag_offsets(self.lengths)].diff().int(),
            scales=None if self.scales is None else self.scales[keep],
        )

    def record_stream(self, stream: torch.Stream) -> None:
        for value in vars(self).values():
            if isinstance(value, torch.Tensor):
                value.record_stream(stream)


class Stored(NamedTuple):
    """Some ids of one table that have a vector in its store, and no row. They take no gradient."""

    places: torch.Tensor  # int64[n]: where they are in the batch, in ascending order
    vectors: torch.Tensor  # float32[n, dim]


def pick(values: torch.Tensor, sizes: Sequence[int], positions: Sequence[int]) -> torch.Tensor:
    """Of the pieces of `values` that have these sizes, those at `positions`, joined."""
    if list(positions) == list(range(len(sizes))):
        return values
    pieces = values.split(list(sizes))
    return torch.cat([pieces[position] for position in positions])


def bag_offsets(lengths: torch.Tensor) -> torch.Tensor:
    """Where each bag starts, then where the last ends."""
    return pad(lengths.cumsum(0), (1, 0))
