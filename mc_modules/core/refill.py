"""Replaces the contents of a map with ids that were trained elsewhere."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .hashing import partition_of
from .id_map import IdMap
from .policies import best_first
from .state import RATE, RATE_SHIFT, ROW_BUFFERS, STEP

_GROUP_ROWS, _GROUPS = 1 << 18, 64
_TRIED = 2  # so many ids for each row are enough to fill a partition


class Pace(NamedTuple):
    """A map's clock, apart from its partitions."""

    step: int = 0
    ids_per_step: float = 0.0

    @classmethod
    def of_whole(cls, shards: Sequence["Pace"]) -> "Pace":
        return cls(max(s.step for s in shards), sum(s.ids_per_step for s in shards))


def pace_of(clock: torch.Tensor) -> Pace:
    """That of a map's `clock`, or of a part of one."""
    steps = clock[:, STEP].tolist()
    return Pace(max(steps, default=0), int(clock[:, RATE].sum()) / (1 << RATE_SHIFT))


class Refill:
    """Takes offers of ids in any order, and then gives rows to the best of them.

    It keeps 16 bytes for each id that could get a row, and sorts a few partitions at a time. The
    result does not depend on the order of the offers, or on how the map is sharded.
    """

    def __init__(self, id_map: IdMap, pace: Pace, ranking: int | None = None) -> None:
        """The best are those that `ranking` would evict last; by default, the map's own."""
        self._map, self._pace = id_map, pace
        self._ranking = id_map.rules.ranking if ranking is None else ranking
        self._partition_rows = -(-id_map.num_rows // id_map.num_partitions)
        by_size, by_count = _GROUP_ROWS // self._partition_rows, len(id_map.partitions) // _GROUPS
        self._group_size = max(by_size, by_count, 1)
        self._offers: dict[int, list[torch.Tensor]] = defaultdict(list)  # [n, 2]: ids and uses

    def offer(self, ids: torch.Tensor, uses: torch.Tensor) -> None:
        """Add candidates that belong to this map's partitions and have no row. Changes nothing."""
        pairs = torch.stack([ids, uses], dim=1).cpu()
        partitions = partition_of(pairs[:, 0], self._map.num_partitions)
        groups = (partitions - self._map.partitions.start) // self._group_size
        ordered = pairs[groups.argsort(stable=True)]
        for group, piece in enumerate(ordered.split(groups.bincount(minlength=1).tolist())):
            if len(piece):
                pieces = self._offers[group]
                pieces.append(piece.clone())
                if sum(map(len, pieces)) > 2 * _TRIED * self._group_size * self._partition_rows:
                    pieces[:] = [self._best(torch.cat(pieces))]

    def empty(self) -> None:
        """Drop the map's ids, and set its clock."""
        id_map, pace = self._map, self._pace
        initial_weights = id_map.initial_weights if id_map.partitions else 0
        for name in (*ROW_BUFFERS, "clock"):
            getattr(id_map, name).data.zero_()
        id_map.initial_weights = initial_weights
        id_map.clock[:, STEP] = pace.step
        id_map.clock[:, RATE] = round(pace.ids_per_step * (1 << RATE_SHIFT) / id_map.num_partitions)
        self.announce()

    def announce(self) -> None:
        """Have whatever watches the map notice that its rows have changed hands."""
        self._map.load_state_dict(self._map.state_dict())

    def place(self, move: Callable[[torch.Tensor, torch.Tensor], None] | None = None) -> None:
        """Give free rows to the ids offered since the last call, the best first.

        To make room, ids that have a row can get another. `move` takes their old and new rows.
        """
        from .cpu.place import pack  # Numba is imported only by those who run it

        id_map = self._map
        while self._offers:
            group, pieces = self._offers.popitem()
            ids, uses = self._best(torch.cat(pieces)).t().contiguous()
            own = slice(group * self._group_size, (group + 1) * self._group_size)
            part = id_map.shard(id_map.partitions[own], torch.device("cpu"), empty=True)
            rows = slice(part.rows.start - id_map.rows.start, part.rows.stop - id_map.rows.start)
            spans = {**dict.fromkeys(ROW_BUFFERS, rows), "clock": own}
            for name, span in spans.items():
                getattr(part, name).data.copy_(getattr(id_map, name)[span])
            had_owner, owners = part.tags != 0, part.ids.clone()
            pack(part.state(), ids, uses)
            for name, span in spans.items():
                getattr(id_map, name).data[span] = getattr(part, name)
            if move and len(old := (had_owner & (part.ids != owners)).nonzero().view(-1)):
                new = id_map.find(owners[old].to(id_map.device))
                move((old + rows.start).to(new.device), new)

    def _best(self, pairs: torch.Tensor) -> torch.Tensor:
        """The distinct ids that are worth a try in each partition, the best first."""
        id_map, pace = self._map, self._pace
        pairs = pairs[pairs[:, 0].argsort(stable=True)]  # so that ties go by id
        pairs = pairs[pairs[:, 0].unique_consecutive(return_counts=True)[1].cumsum(0) - 1]
        turnover = id_map.num_rows / max(pace.ids_per_step, 1.0)
        pairs = pairs[best_first(pairs[:, 1], self._ranking, pace.step, turnover)]
        partitions, order = partition_of(pairs[:, 0], id_map.num_partitions).sort(stable=True)
        places = torch.arange(len(order), device="cpu") - torch.searchsorted(partitions, partitions)
        return pairs[order[places < _TRIED * self._partition_rows].sort().values]
