"""Gives the fused optimizer's state dict the same keys on every rank, each with a tensor.

On a rank that lacks a table, `torch.distributed.checkpoint.load` mistakes the checkpoint for an old
one, and then fails on any dict that holds no tensor. TorchRec's optimizer state is such a dict
under SGD, and on a rank with no table.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec.optim.fused import EmptyFusedOptimizer
from torchrec.optim.keyed import CombinedOptimizer

from mc_modules.owners import everyones


def _outline(value: Any) -> Any:
    return value.metadata() if isinstance(value, ShardedTensor) else None


def complete_optimizer(child: Any, group: dist.ProcessGroup) -> CombinedOptimizer:
    """The fused optimizer of a sharded embedding collection, with other ranks' tables listed."""
    local, absent = child.fused_optimizer, EmptyFusedOptimizer()
    parameters, states = local.params, local.state
    outlines = {
        key: {name: _outline(value) for name, value in states[parameter].items()}
        for key, parameter in parameters.items()
    }
    weights = child.state_dict()
    for theirs in everyones(group, outlines):
        for key in sorted(theirs.keys() - parameters.keys() - absent.params.keys()):
            absent.params[key] = weights[key]
            absent.state[weights[key]] = {
                name: ShardedTensor._init_from_local_shards_and_global_metadata(
                    [], outline, process_group=group
                )
                for name, outline in theirs[key].items()
                if outline is not None
            }
    optimizer = CombinedOptimizer([("_embedding_module", local), ("_embedding_module", absent)])
    for state in optimizer.state.values():
        if not state:
            state["stateless"] = torch.zeros(1, device="cpu")
    return optimizer
