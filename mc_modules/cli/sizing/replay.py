"""Replays a log through the real id map."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...core.id_map import IdMap
from ..errors import CommandError
from .forgetting import Forgetting, Lookups
from .results import Replay


@dataclass(kw_only=True)
class Replayer:
    """Measures what a table forgets only once some table has had room for every id."""

    ids: torch.Tensor
    distinct_ids: int
    batch_size: int
    hold_steps: int
    dim: int
    admission: Any
    progress: Any  # a tqdm bar, or None
    lookups: Lookups | None = None

    def __call__(self, rows: int, eviction: Any) -> Replay:
        options = {"eviction": eviction, "admission": self.admission, "hold_steps": self.hold_steps}
        try:
            id_map = IdMap(rows, device="cpu", **options)
        except RuntimeError as error:  # how torch reports a failed allocation
            raise CommandError(f"a map of {rows:,} rows does not fit in memory.") from error
        if self.progress is not None:
            self.progress.set_description(f"Replaying {rows:,} rows, {eviction}", refresh=False)
        if self.lookups is None:
            self._feed(id_map, (lookups := Lookups(len(self.ids), rows, self.hold_steps)).add)
            lost = forgotten = 0.0
        else:
            self._feed(id_map, (forgetting := Forgetting(self.lookups, id_map.tags.numpy())).add)
            lost, forgotten = forgetting.rates()
        stats = id_map.stats()
        if self.lookups is None and not (stats.evictions or stats.fallback_reads):
            self.lookups = lookups
        return Replay(
            rows=rows,
            eviction=eviction,
            admission=self.admission,
            hit_rate=stats.hit_rate,
            evictions=stats.evictions,
            fallback_reads=stats.fallback_reads,
            lost_vector_rate=lost,
            forgotten_rate=forgotten,
            kept_rate=stats.occupancy / self.distinct_ids,
            map_bytes=sum(buffer.nbytes for buffer in id_map.buffers()),
            weight_bytes=rows * self.dim * torch.float32.itemsize,
            hashing_collision_rate=collision_rate(self.distinct_ids, rows),
        )

    def _feed(self, id_map: IdMap, observe: Callable[[slice, np.ndarray], None]) -> None:
        for start in range(0, len(self.ids), self.batch_size):
            batch = slice(start, start + self.batch_size)
            observe(batch, rows := id_map(self.ids[batch]).numpy())
            if self.progress is not None:
                self.progress.update(len(rows))


def compile_kernels() -> None:
    """Do this before a progress bar starts, or it would take the wait for the replay's speed."""
    IdMap(2, device="cpu")(torch.zeros(1, dtype=torch.int64))


def collision_rate(ids: int, rows: int) -> float:
    """The expected share of ids that have company under a uniform hash: 1 - (1 - 1/m)^(n - 1)."""
    return abs(math.expm1((ids - 1) * math.log1p(-1 / rows)))
