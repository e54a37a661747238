"""A sharded collection's fused optimizer.

Its state dict has the same keys on every rank, each with a tensor. On a rank that lacks a table,
`torch.distributed.checkpoint.load` mistakes the checkpoint for an old one, and then fails on any
dict that holds no tensor. TorchRec's optimizer state is such a dict under SGD, and on a rank with
no table.
"""

from typing import Any

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec.optim.fused import EmptyFusedOptimizer
from torchrec.optim.keyed import CombinedOptimizer

from mc_modules.tables.ranks import Ranks

from .waiting import STAND_IN
from .weights import FusedStack


class _FusedOptimizer(CombinedOptimizer):
    """TorchRec's optimizers pass on the learning rate. Waiting gradients are the stack's."""

    def __init__(self, optimizers: list[Any], weights: FusedStack) -> None:
        super().__init__(optimizers)
        self._weights = weights

    def step(self, closure: Any = None) -> None:
        super().step(closure)
        self._weights.step()

    def zero_grad(self, set_to_none: bool = False) -> None:
        super().zero_grad(set_to_none)
        self._weights.zero_grad()


def _outline(value: Any) -> Any:
    return value.metadata() if isinstance(value, ShardedTensor) else None


def fused_optimizer(child: Any, stack: FusedStack, ranks: Ranks) -> CombinedOptimizer:
    """The fused optimizer of a sharded embedding collection, with other ranks' tables listed."""
    local, absent = child.fused_optimizer, EmptyFusedOptimizer()
    parameters, states = local.params, local.state
    outlines = {
        key: {name: _outline(value) for name, value in states[parameter].items()}
        for key, parameter in parameters.items()
    }
    weights = child.state_dict()
    for theirs in ranks.gather(outlines):
        for key in sorted(theirs.keys() - parameters.keys() - absent.params.keys()):
            absent.params[key] = weights[key]
            absent.state[weights[key]] = {
                name: ShardedTensor._init_from_local_shards_and_global_metadata(
                    [], outline, process_group=ranks.group
                )
                for name, outline in theirs[key].items()
                if outline is not None
            }
    parts = [("_embedding_module", own) for own in (local, absent)]
    if stack.waiting is not None:
        parts.append(("_tables", holder := EmptyFusedOptimizer()))
        holder.params[STAND_IN] = stack.waiting.stand_in
        if not local.param_groups:
            holder.param_groups = [{"params": [], "lr": 0.0}]
        # In a group that is there anyway, so that a scheduler's state has the same length.
        (local.param_groups or holder.param_groups)[0]["params"].append(stack.waiting.stand_in)
    optimizer = _FusedOptimizer(parts, stack)
    for state in optimizer.state.values():
        if not state:
            state["stateless"] = torch.zeros(1, device="cpu")
    return optimizer
