"""Replays a log through the real id map."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from ...core.id_map import IdMap
from ..errors import CommandError
from .results import Replay


@dataclass(frozen=True, kw_only=True)
class Replayer:
    ids: torch.Tensor
    distinct_ids: int
    batch_size: int
    hold_steps: int
    dim: int
    progress: Any  # a tqdm bar, or None

    def __call__(self, rows: int, eviction: Any) -> Replay:
        try:
            id_map = IdMap(rows, eviction=eviction, hold_steps=self.hold_steps, device="cpu")
        except RuntimeError as error:  # how torch reports a failed allocation
            raise CommandError(f"a map of {rows:,} rows does not fit in memory.") from error
        if self.progress is not None:
            self.progress.set_description(f"Replaying {rows:,} rows, {eviction}", refresh=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "IdMap is full")  # reported as fallback reads
            for start in range(0, len(self.ids), self.batch_size):
                replayed = id_map(self.ids[start : start + self.batch_size])
                if self.progress is not None:
                    self.progress.update(replayed.numel())
        stats = id_map.stats()
        return Replay(
            rows=rows,
            eviction=eviction,
            hit_rate=stats.hit_rate,
            evictions=stats.evictions,
            fallback_reads=stats.fallback_reads,
            map_bytes=sum(buffer.nbytes for buffer in id_map.buffers()),
            weight_bytes=rows * self.dim * torch.float32.itemsize,
            hashing_collision_rate=collision_rate(self.distinct_ids, rows),
        )


def collision_rate(ids: int, rows: int) -> float:
    """The expected share of ids that have company under a uniform hash: 1 - (1 - 1/m)^(n - 1)."""
    return abs(math.expm1((ids - 1) * math.log1p(-1 / rows)))
