"""The sharders that tell TorchRec's planner and DistributedModelParallel about our collections."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embedding_types import BaseEmbeddingSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ModuleSharder, ShardingEnv

import mc_modules as mc

from .collection import ShardedManagedCollisionCollection
from .embedding import (
    Plan,
    ShardedManagedCollisionEmbeddingBagCollection,
    ShardedManagedCollisionEmbeddingCollection,
)
from .fused.options import ACCUMULATOR
from .placement import FUSED, FUSED_UVM, ROW_WISE, TABLE_WISE
from .processed import FeatureProcessedSharder
from .splitting import refuse_splitting
from .torchrec_internals import without


def _device_for(env: ShardingEnv, device: torch.device | None) -> torch.device:
    if device is not None:
        return torch.device(device)
    on_gpu = "nccl" in torch.distributed.get_backend(env.process_group)
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


class _Sharder(BaseEmbeddingSharder):
    def sharding_types(self, compute_device_type: str) -> list[str]:
        return [ROW_WISE, TABLE_WISE]

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        return [FUSED]


class ManagedCollisionCollectionSharder(_Sharder):
    """Shards a `ManagedCollisionCollection`, alone or for the sharders of embedding collections."""

    def __init__(
        self, qcomm_codecs_registry: Any = None, restore_dedup_feature_boundary: bool = True
    ) -> None:
        super().__init__(qcomm_codecs_registry=qcomm_codecs_registry)

    def shard(
        self,
        module: mc.ManagedCollisionCollection,
        params: Plan,
        env: ShardingEnv,
        embedding_shardings: Sequence[Any] | torch.device | None = None,
        device: torch.device | str | None = None,
        use_index_dedup: bool = False,
        module_fqn: str | None = None,
    ) -> ShardedManagedCollisionCollection:
        # TorchRec's sharder of this name takes shardings here, and DistributedModelParallel
        # passes every sharder a device and a path.
        if isinstance(embedding_shardings, torch.device):
            embedding_shardings, device = None, embedding_shardings
        place = _device_for(env, None if device is None else torch.device(device))
        return ShardedManagedCollisionCollection(
            module, params, env, place, embedding_shardings, self.qcomm_codecs_registry
        )

    def shardable_parameters(
        self, module: mc.ManagedCollisionCollection
    ) -> dict[str, nn.Parameter]:
        """Stand-ins with the tables' shapes, for a plan to be made from."""
        return {
            c.name: nn.Parameter(torch.empty(c.num_embeddings, c.embedding_dim, device="meta"))
            for c in module.embedding_configs()
        }

    @property
    def module_type(self) -> type[nn.Module]:
        return mc.ManagedCollisionCollection


class _EmbeddingsSharder(_Sharder):
    _sharded_type: type[nn.Module]

    def __init__(
        self, embedding_sharder: Any, mc_sharder: Any, fused_params: Any, step_in_backward: bool
    ) -> None:
        if fused_params is not None and embedding_sharder.fused_params != fused_params:
            raise ValueError(
                "Give fused_params to the embedding sharder that you pass, not beside it."
            )
        if not isinstance(mc_sharder, ManagedCollisionCollectionSharder | None):
            raise TypeError("mc_sharder must be sharding.ManagedCollisionCollectionSharder.")
        super().__init__(embedding_sharder.fused_params, embedding_sharder.qcomm_codecs_registry)
        self._embedding_sharder, self._step_in_backward = embedding_sharder, step_in_backward
        self._mc_sharder = mc_sharder or ManagedCollisionCollectionSharder()

    def shard(
        self,
        module: Any,
        params: Plan,
        env: ShardingEnv,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> nn.Module:
        refuse_splitting(module, module_fqn)
        sharders, place = (self._embedding_sharder, self._mc_sharder), _device_for(env, device)
        return self._sharded_type(module, params, *sharders, env, place, self._step_in_backward)

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        return [FUSED, FUSED_UVM] if compute_device_type == "cuda" else [FUSED]

    def shardable_parameters(self, module: Any) -> dict[str, nn.Parameter]:
        return self._embedding_sharder.shardable_parameters(module.embedding_module)


class ManagedCollisionEmbeddingBagCollectionSharder(_EmbeddingsSharder):
    """Shards a `ManagedCollisionEmbeddingBagCollection`, also one that `manage` made."""

    _sharded_type = ShardedManagedCollisionEmbeddingBagCollection

    def __init__(
        self,
        ebc_sharder: EmbeddingBagCollectionSharder | None = None,
        mc_sharder: ManagedCollisionCollectionSharder | None = None,
        fused_params: dict[str, Any] | None = None,
        qcomm_codecs_registry: Any = None,
        *,
        step_in_backward: bool = True,
    ) -> None:
        inner = ebc_sharder or EmbeddingBagCollectionSharder(fused_params, qcomm_codecs_registry)
        super().__init__(inner, mc_sharder, fused_params, step_in_backward)

    @property
    def module_type(self) -> type[nn.Module]:
        return mc.ManagedCollisionEmbeddingBagCollection


class ManagedCollisionEmbeddingCollectionSharder(_EmbeddingsSharder):
    """Shards a `ManagedCollisionEmbeddingCollection`, also one that `manage` made."""

    _sharded_type = ShardedManagedCollisionEmbeddingCollection

    def __init__(
        self,
        ec_sharder: EmbeddingCollectionSharder | None = None,
        mc_sharder: ManagedCollisionCollectionSharder | None = None,
        fused_params: dict[str, Any] | None = None,
        qcomm_codecs_registry: Any = None,
        *,
        step_in_backward: bool = True,
    ) -> None:
        inner = ec_sharder or EmbeddingCollectionSharder(fused_params, qcomm_codecs_registry)
        super().__init__(inner, mc_sharder, fused_params, step_in_backward)

    @property
    def module_type(self) -> type[nn.Module]:
        return mc.ManagedCollisionEmbeddingCollection


def default_sharders(
    fused_params: dict[str, Any] | None = None,
    qcomm_codecs_registry: Any = None,
    *,
    step_in_backward: bool = True,
) -> list[ModuleSharder]:
    """Our sharders and TorchRec's.

    Args:
        fused_params: FBGEMM's options, for plain embedding collections too. Managed ones also take
            `initial_accumulator_value`, which Adagrad's state of a new row starts from.
        qcomm_codecs_registry: TorchRec's quantised comms, for plain embedding collections too.
        step_in_backward: If false, the gradients of managed collections wait, summed by row, for
            `fused_optimizer.step()`, and `zero_grad()` drops them.
    """
    managed = None, None, fused_params, qcomm_codecs_registry
    plain = without(fused_params, [ACCUMULATOR]), qcomm_codecs_registry
    bags = ManagedCollisionEmbeddingBagCollectionSharder(
        *managed, step_in_backward=step_in_backward
    )
    sharders = [
        bags,
        ManagedCollisionEmbeddingCollectionSharder(*managed, step_in_backward=step_in_backward),
        EmbeddingBagCollectionSharder(*plain),
        EmbeddingCollectionSharder(*plain),
        ManagedCollisionCollectionSharder(),
        FeatureProcessedSharder(bags),
    ]
    taken = {sharder.module_type for sharder in sharders}
    return sharders + [other for other in get_default_sharders() if other.module_type not in taken]
