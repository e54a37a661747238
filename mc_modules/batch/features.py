"""What a collection looks up, and a batch of ids for those lookups. Needs no TorchRec."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import torch
from torch.nn.functional import pad

from ..core.bags import Bags, edges_of

if TYPE_CHECKING:
    from torchrec.modules.embedding_configs import BaseEmbeddingConfig

T = TypeVar("T")
_Pieces = Sequence[torch.Tensor | None]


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
class Reads:
    """Bags of ids, one lookup's after the other. Further along, `ids` holds their rows."""

    lookups: Sequence[Lookup]
    ids: torch.Tensor  # int64[n]
    sizes: list[int]  # each lookup's number of ids
    offsets: torch.Tensor  # int64: where each bag starts, then where the last ends
    bags: list[int]  # each lookup's number of bags
    scales: torch.Tensor | None = None  # float32[n]: each id's factor in its bag's sum
    # Of a rank's requests: where each bag's sum starts among the replies, the floats that those
    # take, and how many of a sender's ids each id stands for, as int32.
    places: torch.Tensor | None = None
    extent: int = 0
    counts: torch.Tensor | None = None

    def for_kernels(self) -> Bags:
        return Bags(self.ids, self.offsets, self.scales, self.places)

    def bags_of(self, places: torch.Tensor) -> torch.Tensor:
        """The bag, counted over all lookups, of the ids at `places`."""
        return torch.searchsorted(self.offsets[1:], places, right=True)

    def by_lookup(self, pooled: bool) -> tuple[Sequence[torch.Tensor], _Pieces, _Pieces]:
        """Each lookup's ids, its bags' offsets if they are `pooled`, and its scales."""
        nothing = [None] * len(self.sizes)
        scales = nothing if self.scales is None else self.scales.split(self.sizes)
        return self.ids.split(self.sizes), self._offsets_by_lookup() if pooled else nothing, scales

    def _offsets_by_lookup(self) -> _Pieces:
        if torch.compiler.is_compiling() or not min(self.bags) == max(self.bags) > 0:
            lengths = self.lengths if isinstance(self, Batch) else self.offsets.diff()
            return [bag_offsets(own) for own in lengths.split(self.bags)]
        offsets = self.offsets.unfold(0, self.bags[0] + 1, self.bags[0])
        return (offsets - offsets[:, :1]).contiguous().unbind()

    def pick(self, positions: np.ndarray) -> "Reads":
        """The bags of the lookups at some ascending positions."""
        listed, first = positions.tolist(), int(edges_of(self.bags)[positions[0]])
        bags = picked(self.bags, listed)
        if listed[-1] - listed[0] < len(listed):
            offsets = self.offsets[first : first + sum(bags) + 1]
            offsets = offsets - offsets[0] if first else offsets
        else:
            offsets = bag_offsets(pick(self.offsets.diff(), self.bags, listed))
        return Reads(
            picked(self.lookups, listed),
            pick(self.ids, self.sizes, listed),
            picked(self.sizes, listed),
            offsets,
            bags,
            None if self.scales is None else pick(self.scales, self.sizes, listed),
            None if self.places is None else pick(self.places, self.bags, listed),
        )

    def only(self, keep: torch.Tensor) -> "Reads":
        """The same bags, with just the ids for which `keep` is true. It waits for the device."""
        before, scales = bag_offsets(keep), None if self.scales is None else self.scales[keep]
        sizes, offsets = before[edges_of(self.sizes).tolist()].diff().tolist(), before[self.offsets]
        ids, places = self.ids[keep], self.places
        return Reads(self.lookups, ids, sizes, offsets, self.bags, scales, places, self.extent)


@dataclass
class Batch(Reads):
    """With the rest of what the user gave, for outputs."""

    lengths: torch.Tensor = field(kw_only=True)  # int32[bags]
    weights: torch.Tensor | None = None
    variable: bool = False  # whether the batch size was given for each feature
    inverse: torch.Tensor | None = None  # [lookups, samples]: each sample's bag
    written_out: list[int] | None = None  # each lookup's ids in all samples' bags, if known

    def record_stream(self, stream: torch.Stream) -> None:
        for value in vars(self).values():
            if isinstance(value, torch.Tensor):
                value.record_stream(stream)


def picked(values: Sequence[T], positions: Sequence[int]) -> list[T]:
    return list(map(values.__getitem__, positions))


def pick(values: torch.Tensor, sizes: list[int], positions: list[int]) -> torch.Tensor:
    """Of the pieces of `values` that have these sizes, those at `positions`, joined."""
    first, count = positions[0], len(positions)
    if positions == list(range(len(sizes))):
        return values
    if positions == list(range(first, first + count)) and not torch.compiler.is_compiling():
        return values.narrow(0, sum(sizes[:first]), sum(sizes[first : first + count]))
    return torch.cat(picked(values.split(sizes), positions))


def bag_offsets(lengths: torch.Tensor) -> torch.Tensor:
    """Where each bag starts, then where the last ends."""
    return pad(lengths.cumsum(0), (1, 0))


def sum_bags(
    weight: torch.Tensor, rows: torch.Tensor, offsets: torch.Tensor, scales: torch.Tensor | None
) -> torch.Tensor:
    """[bags, dim]: each bag's sum of `weight`'s rows."""
    scales = None if scales is None else scales.to(weight.dtype)
    return torch.embedding_bag(weight, rows, offsets, False, 0, False, scales, True)[0]
