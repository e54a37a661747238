"""Lets TorchRec's planner count the memory of the maps."""

from typing import Any

from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.constants import BATCH_SIZE
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.shard_estimators import (
    EmbeddingPerfEstimator,
    EmbeddingStorageEstimator,
)
from torchrec.distributed.planner.types import ShardingOption, Storage

from mc_modules.core.state import ROW_TENSORS

from .processed import managed_inside

_BYTES_PER_ROW = sum(dtype.itemsize for dtype in ROW_TENSORS.values())


class ManagedCollisionStorageEstimator(EmbeddingStorageEstimator):
    """TorchRec's storage estimate, plus the map of each shard of a managed table."""

    def __init__(self, topology: Topology, *args: Any, **kwargs: Any) -> None:
        super().__init__(topology, *args, **kwargs)
        self._on_cpu = topology.compute_device == "cpu"

    def estimate(self, sharding_options: list[ShardingOption], *args: Any, **kwargs: Any) -> None:
        super().estimate(sharding_options, *args, **kwargs)
        for option in sharding_options:
            module = managed_inside(option.module[1]) or option.module[1]
            maps = getattr(module, "managed_collision_collection", module)
            if option.name in getattr(maps, "managed_collision_modules", ()):
                for shard in option.shards:
                    size = shard.size[0] * _BYTES_PER_ROW
                    shard.storage += Storage(0, size) if self._on_cpu else Storage(size, 0)


def default_planner(
    topology: Topology, batch_size: int = BATCH_SIZE, constraints: Any = None, **options: Any
) -> EmbeddingShardingPlanner:
    """An `EmbeddingShardingPlanner` with that estimator. `options` are its other arguments."""
    estimators = [
        EmbeddingPerfEstimator(topology, constraints),
        ManagedCollisionStorageEstimator(topology, constraints),
    ]
    enumerator = EmbeddingEnumerator(topology, batch_size, constraints, estimators)
    return EmbeddingShardingPlanner(
        topology, batch_size, enumerator=enumerator, constraints=constraints, **options
    )
