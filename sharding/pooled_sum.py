"""Sums the ranks' partial bags with an all-to-all, for gloo.

Gloo runs a reduce-scatter as an all-reduce, and its backward fails when batch sizes differ.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.dist_data import PooledEmbeddingsAllToAll
from torchrec.distributed.types import CommOp

from .deferred import Deferred


class PooledSum(nn.Module):
    """Stands in for a row-wise sharding's output dist."""

    def __init__(
        self, group: dist.ProcessGroup, dim: int, device: torch.device, codecs: Any
    ) -> None:
        super().__init__()
        self._dim = dim
        codec = (codecs or {}).get(CommOp.POOLED_EMBEDDINGS_REDUCE_SCATTER.name)
        self._all_to_all = PooledEmbeddingsAllToAll(
            group, [dim] * group.size(), device, None, codec
        )

    def forward(self, partial_sums: torch.Tensor, context: Any) -> Deferred:
        pending = self._all_to_all(partial_sums, batch_size_per_rank=context.batch_size_per_rank)
        return Deferred(lambda: pending.wait().unflatten(1, (-1, self._dim)).sum(dim=1))
