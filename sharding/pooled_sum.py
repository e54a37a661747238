"""Sums the ranks' partial bags on gloo, where TorchRec's backward fails if batch sizes differ."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.dist_data import PooledEmbeddingsAllToAll
from torchrec.distributed.types import CommOp

from .deferred import Deferred


class PooledSum(nn.Module):
    """Wraps a row-wise output dist. Unequal batches take an all-to-all, which is slower."""

    def __init__(
        self,
        stock: nn.Module,
        group: dist.ProcessGroup,
        dim: int,
        device: torch.device,
        codecs: Any,
    ) -> None:
        super().__init__()
        self._stock, self._dim = stock, dim
        codec = (codecs or {}).get(CommOp.POOLED_EMBEDDINGS_REDUCE_SCATTER.name)
        self._all_to_all = PooledEmbeddingsAllToAll(
            group, [dim] * group.size(), device, None, codec
        )

    def forward(self, partial_sums: torch.Tensor, context: Any) -> Any:
        if len(set(context.batch_size_per_rank)) == 1:
            return self._stock(partial_sums, context)
        pending = self._all_to_all(partial_sums, batch_size_per_rank=context.batch_size_per_rank)
        return Deferred(lambda: pending.wait().unflatten(1, (-1, self._dim)).sum(dim=1))
