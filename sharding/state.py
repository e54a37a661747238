"""Shows a rank's part of a map as ShardedTensors with the weights' boundaries, and loads it."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import (
    Shard,
    ShardedTensor,
    ShardedTensorMetadata,
    ShardMetadata,
    TensorProperties,
)

from mc_modules.core.id_map import IdMap
from mc_modules.core.state import ROW_BUFFERS


class ShardedMapState:
    """`owners` has each rank's partitions, and `placements` one entry for each rank with any."""

    def __init__(
        self, id_map: IdMap, owners: list[range], placements: list[Any], group: dist.ProcessGroup
    ) -> None:
        self._placements, self._group = placements, group
        rows = [id_map.layout.rows(partitions) for partitions in owners]
        self._spans = {**dict.fromkeys(ROW_BUFFERS, rows), "clock": owners}

    def wrap(self, state: dict[str, Any], prefix: str) -> None:
        """Replace the map's local tensors in `state`. No rank waits for another."""
        for name, spans in self._spans.items():
            local = state[prefix + name]
            rest = list(local.shape[1:])
            held = [(rank, span) for rank, span in enumerate(spans) if span]
            shards = {
                rank: ShardMetadata([span.start] + [0] * len(rest), [len(span), *rest], placement)
                for (rank, span), placement in zip(held, self._placements, strict=True)
            }
            size = torch.Size([sum(map(len, spans)), *rest])
            mine = shards.get(self._group.rank())
            state[prefix + name] = ShardedTensor._init_from_local_shards_and_global_metadata(
                [] if mine is None else [Shard(local, mine)],
                ShardedTensorMetadata(list(shards.values()), size, TensorProperties(local.dtype)),
                process_group=self._group,
            )

    def unwrap(self, state: dict[str, Any], prefix: str) -> None:
        """Replace the map's sharded or whole tensors in a checked `state` with this rank's part."""
        for name, spans in self._spans.items():
            value, span = state[prefix + name], spans[self._group.rank()]
            if not isinstance(value, ShardedTensor):
                value = value[span.start : span.stop]
            elif span:
                value = value.local_tensor()
            else:
                whole = value.metadata()
                value = torch.empty((0, *whole.size[1:]), dtype=whole.tensor_properties.dtype)
            state[prefix + name] = value
