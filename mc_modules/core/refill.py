"""Replaces the contents of a map with ids that were trained elsewhere."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .id_map import IdMap
from .policies import best_first
from .state import RATE, RATE_SHIFT, STEP


class Pace(NamedTuple):
    """A map's clock, apart from its partitions."""

    step: int = 0
    ids_per_step: float = 0.0

    @classmethod
    def of_whole(cls, shards: Sequence["Pace"]) -> "Pace":
        return cls(max(s.step for s in shards), sum(s.ids_per_step for s in shards))


def pace_of(id_map: IdMap) -> Pace:
    steps = id_map.clock[:, STEP].tolist()
    return Pace(max(steps, default=0), int(id_map.clock[:, RATE].sum()) / (1 << RATE_SHIFT))


def refill(id_map: IdMap, ids: torch.Tensor, uses: torch.Tensor, pace: Pace) -> torch.Tensor:
    """Make `id_map` hold the best of the distinct `ids`. Returns their rows, -1 if left out."""
    from .cpu.pack import pack  # Numba is imported only by those who run it

    ids, uses, cpu = ids.cpu(), uses.cpu(), torch.device("cpu")
    packed = id_map.shard(id_map.partitions, cpu, empty=True)
    packed.backend = "numba"
    packed.clock[:, STEP] = pace.step
    packed.clock[:, RATE] = round(pace.ids_per_step * (1 << RATE_SHIFT) / id_map.num_partitions)
    turnover = id_map.num_rows / max(pace.ids_per_step, 1.0)
    by_id = ids.argsort()  # ties must not depend on which rank an id came from
    order = by_id[best_first(uses[by_id], id_map.rules.ranking, pace.step, turnover)]
    if len(ids):
        pack(packed.state(), ids[order], uses[order])
    id_map.load_state_dict(packed.state_dict())
    return packed.find(ids).to(id_map.device)
