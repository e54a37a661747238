"""A rank's part of a map in a state dict, and the whole of a table that is gathered from one."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed import _state_dict_utils
from torch.distributed._shard.sharded_tensor import (
    Shard,
    ShardedTensor,
    ShardedTensorMetadata,
    ShardMetadata,
    TensorProperties,
)

from mc_modules.core.id_map import IdMap
from mc_modules.core.shards import shards_of
from mc_modules.core.state import ROW_BUFFERS


class ShardedMapState:
    """Shows a rank's part of a map as ShardedTensors with its weights' boundaries, and loads it.

    `owners` has each rank's partitions, and `planned` the weights' shard of each rank with any.
    """

    def __init__(
        self,
        id_map: IdMap,
        owners: list[range],
        planned: list[ShardMetadata],
        group: dist.ProcessGroup,
    ) -> None:
        self._planned, self._group = planned, group
        rows = [id_map.layout.rows(partitions) for partitions in owners]
        self._spans = {**dict.fromkeys(ROW_BUFFERS, rows), "clock": owners}

    def wrap(self, state: dict[str, torch.Tensor], prefix: str) -> None:
        """Replace the map's local tensors in `state`. No rank waits for another."""
        for name, spans in self._spans.items():
            local = state[prefix + name]
            rest = list(local.shape[1:])
            held = [(rank, span) for rank, span in enumerate(spans) if span]
            shards = {
                rank: ShardMetadata(
                    [span.start] + [0] * len(rest), [len(span), *rest], own.placement
                )
                for (rank, span), own in zip(held, self._planned, strict=True)
            }
            size = torch.Size([sum(map(len, spans)), *rest])
            mine = shards.get(self._group.rank())
            state[prefix + name] = ShardedTensor._init_from_local_shards_and_global_metadata(
                [] if mine is None else [Shard(local, mine)],
                ShardedTensorMetadata(list(shards.values()), size, TensorProperties(local.dtype)),
                process_group=self._group,
            )

    def unwrap(self, state: dict[str, torch.Tensor], prefix: str) -> None:
        """Replace the map's sharded or whole tensors in a checked `state` with this rank's part."""
        for name, spans in self._spans.items():
            shape, dtype, local, is_whole = shards_of(state[prefix + name])
            (own,) = local.values() or [torch.empty((0, *shape[1:]), dtype=dtype)]
            span = spans[self._group.rank()]
            state[prefix + name] = own[span.start : span.stop] if is_whole else own


def repair_gathering() -> None:
    """Make `get_model_state_dict(full_state_dict=True)` right for shards of unequal sizes.

    PyTorch gathers a ShardedTensor as if every rank held `ceil(rows / ranks)` rows. A managed table
    is cut at its partitions, or lies on one rank, so its rows would come back shifted, or ranks
    would hang. PyTorch has no hook for this, so its function is wrapped, once in a process. Even
    shards still go through it.
    """
    theirs = _state_dict_utils._all_gather_sharded_tensor
    if getattr(theirs, "func", None) is not _gather:
        _state_dict_utils._all_gather_sharded_tensor = partial(_gather, theirs)


def _gather(
    theirs: Callable[..., torch.Tensor],
    tensor: ShardedTensor,
    pg: dist.ProcessGroup | None = None,
    device: torch.device | None = None,
) -> torch.Tensor:
    if _is_even(tensor, dist.get_process_group_ranks(pg or dist.group.WORLD)):
        return theirs(tensor, pg, device)
    group, local = tensor._process_group, shards_of(tensor).local
    on_gpu = "nccl" in dist.get_backend(group)
    whole = torch.empty(
        tensor.size(), dtype=tensor.dtype, device=device or ("cuda" if on_gpu else "cpu")
    )
    for shard in tensor.metadata().shards_metadata:
        spans = zip(shard.shard_offsets, shard.shard_sizes, strict=True)
        part = whole[tuple(slice(start, start + size) for start, size in spans)]
        if part.numel() and shard.placement is not None:
            own = local.get(tuple(shard.shard_offsets))
            sent = part.contiguous() if own is None else part.copy_(own).contiguous()
            dist.broadcast(sent.view(-1).view(torch.uint8), shard.placement.rank(), group)
            part.copy_(sent)
    return whole


def _is_even(tensor: ShardedTensor, ranks: list[int]) -> bool:
    """Whether each of these ranks holds one run of whole rows, where PyTorch expects it."""
    (rows, *rest), shards = tensor.size(), tensor.metadata().shards_metadata
    each = -(-rows // len(ranks))
    return len(shards) == len(ranks) and all(
        shard.placement is not None
        and (shard.placement.rank(), shard.shard_offsets[0]) == (rank, min(index * each, rows))
        and shard.shard_sizes[1:] == rest
        for index, (rank, shard) in enumerate(zip(ranks, shards, strict=True))
    )
