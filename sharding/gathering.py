"""Makes `get_model_state_dict(full_state_dict=True)` right for shards of unequal sizes.

PyTorch gathers a ShardedTensor as if every rank held `ceil(rows / ranks)` rows. A managed table is
cut at its partitions, or lies on one rank, so its rows would come back shifted, or ranks would
hang. PyTorch has no hook for this, so its function is wrapped. Even shards still go through it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import _state_dict_utils
from torch.distributed._shard.sharded_tensor import ShardedTensor


def mend_gathering() -> None:
    """Wrap PyTorch's function, once in a process."""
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
    group: Any = tensor._process_group
    local = {tuple(own.metadata.shard_offsets): own.tensor for own in tensor.local_shards()}
    on_gpu = "nccl" in dist.get_backend(group)
    whole = torch.empty(
        tensor.size(), dtype=tensor.dtype, device=device or ("cuda" if on_gpu else "cpu")
    )
    for shard in tensor.metadata().shards_metadata:
        spans = zip(shard.shard_offsets, shard.shard_sizes, strict=True)
        part = whole[tuple(slice(start, start + size) for start, size in spans)]
        if part.numel():
            own = local.get(tuple(shard.shard_offsets))
            sent = part.contiguous() if own is None else part.copy_(own.detach()).contiguous()
            owner: Any = shard.placement
            dist.broadcast(sent.view(-1).view(torch.uint8), owner.rank(), group)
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
