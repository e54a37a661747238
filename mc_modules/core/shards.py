"""One view of a plain tensor, a ShardedTensor and a DTensor: the whole, and this rank's parts."""

import math
from typing import Any, NamedTuple

import torch


class Shards(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    local: dict[tuple[int, ...], torch.Tensor]  # live views, by their offsets in the whole
    is_whole: bool = False  # whether each rank has all of it


def is_sharded(value: object) -> bool:
    """Whether it is a ShardedTensor or a DTensor."""
    return hasattr(value, "local_shards") or hasattr(value, "device_mesh")


def shards_of(value: Any) -> Shards:
    """Asking a ShardedTensor itself for its shape would print a deprecation warning."""
    if hasattr(value, "local_shards"):
        whole = value.metadata()
        local = {tuple(s.metadata.shard_offsets): s.tensor.detach() for s in value.local_shards()}
        return Shards(whole.size, whole.tensor_properties.dtype, local)
    if not is_sharded(value):
        return Shards(value.shape, value.dtype, {(0,) * value.dim(): value.detach()}, True)

    from torch.distributed.checkpoint.metadata import MetadataIndex  # servers never need it

    local = {
        tuple(chunk.offsets): value.__get_tensor_shard__(MetadataIndex("", chunk.offsets, at))
        for at, chunk in enumerate(value.__create_chunk_list__())
        if math.prod(chunk.sizes)
    }
    return Shards(value.shape, value.dtype, {at: own.detach() for at, own in local.items()})
