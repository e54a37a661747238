"""Shards a managed collection inside TorchRec's `FeatureProcessedEmbeddingBagCollection`."""

from typing import Any

import torch
from torch import nn
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.types import ModuleSharder, ShardingEnv
from torchrec.distributed.utils import init_parameters
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import mc_modules as mc

from .torchrec_internals import with_bags


def managed_inside(module: nn.Module) -> mc.ManagedCollisionEmbeddingBagCollection | None:
    """The managed collection that `module` puts feature processors in front of, if it does."""
    if not isinstance(module, FeatureProcessedEmbeddingBagCollection):
        return None
    bags = module.split()[1]
    return bags if isinstance(bags, mc.ManagedCollisionEmbeddingBagCollection) else None


class FeatureProcessedSharder(FeatureProcessedEmbeddingBagCollectionSharder):
    """Around a managed collection, the processors stay dense layers that run before the exchange.

    Around a plain collection, this is TorchRec's sharder.
    """

    def __init__(self, managed: ModuleSharder) -> None:
        super().__init__()
        self._managed = managed
        # A planner asks for a module's parameters, and then, without naming it, for their options.
        self._planning_managed = False

    def shard(
        self,
        module: Any,
        params: Any,
        env: ShardingEnv,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> nn.Module:
        if (bags := managed_inside(module)) is None:
            return super().shard(module, params, env, device, module_fqn)
        sharded = self._managed.shard(bags, params, env, device, module_fqn)
        processors = module.split()[0]
        if any(parameter.is_meta for parameter in processors.parameters()):
            init_parameters(processors, sharded.table_set.ranks.device)
        processors.to(sharded.table_set.ranks.device)
        return with_bags(module, sharded)

    def shardable_parameters(self, module: Any) -> dict[str, nn.Parameter]:
        bags = managed_inside(module)
        self._planning_managed = bags is not None
        if bags is None:
            return super().shardable_parameters(module)
        return self._managed.shardable_parameters(bags)

    def sharding_types(self, compute_device_type: str) -> list[str]:
        sharder: Any = self._managed if self._planning_managed else super()
        return sharder.sharding_types(compute_device_type)

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        sharder: Any = self._managed if self._planning_managed else super()
        return sharder.compute_kernels(sharding_type, compute_device_type)
