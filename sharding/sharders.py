"""The sharders that tell TorchRec's planner and DistributedModelParallel about our collections."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from torch import nn
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embedding_sharding import EmbeddingSharding
from torchrec.distributed.embedding_types import BaseEmbeddingSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ModuleSharder, ShardingEnv
from torchrec.distributed.utils import init_parameters
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import mc_modules as mc
from mc_modules.interface import ManagedEmbeddings
from mc_modules.tables.garbage import live_instances, still_holds
from mc_modules.tables.module_weights import ModuleWeights

from .collection import ShardedManagedCollisionCollection
from .embedding import (
    ShardedManagedCollisionEmbeddingBagCollection,
    ShardedManagedCollisionEmbeddingCollection,
)
from .fused.optimizer import ACCUMULATOR
from .plans import FUSED, FUSED_UVM, ROW_WISE, TABLE_WISE, Plan, managed_inside
from .torchrec_internals import Codecs, FusedParams, with_bags, without


def _device_for(env: ShardingEnv, device: torch.device | str | None) -> torch.device:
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
        self,
        qcomm_codecs_registry: Codecs | None = None,
        restore_dedup_feature_boundary: bool = True,
    ) -> None:
        super().__init__(qcomm_codecs_registry=qcomm_codecs_registry)

    def shard(
        self,
        module: mc.ManagedCollisionCollection,
        params: Plan,
        env: ShardingEnv,
        embedding_shardings: Sequence[EmbeddingSharding] | torch.device | None = None,
        device: torch.device | str | None = None,
        use_index_dedup: bool = False,
        module_fqn: str | None = None,
    ) -> ShardedManagedCollisionCollection:
        # TorchRec's sharder of this name takes shardings here, and DistributedModelParallel
        # passes every sharder a device and a path.
        if isinstance(embedding_shardings, torch.device):
            embedding_shardings, device = None, embedding_shardings
        place = _device_for(env, device)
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


def _refuse_splitting(collection: ManagedEmbeddings, path: str | None) -> None:
    """Raise if the collection at `path` in its model has a table in common with another module.

    Each of them would get a copy of its own.
    """
    tables = collection.table_set
    if path != tables.sharded_as and still_holds(tables.sharded_copy):
        raise ValueError(
            f"The collection of the tables {list(tables.tables)} is in the model twice, as "
            f"'{tables.sharded_as}' and '{path}', and sharding would make two of it. Keep it under "
            "one name, and pass its output to the modules that need it."
        )
    if still_holds(lambda: _shared_tables(collection)):
        raise ValueError(
            f"The tables {_shared_tables(collection)} share their maps or their weights with "
            "another module, and sharding would give each module a copy of its own. Give one "
            "collection all features of such a table. To read it both pooled and as a sequence, "
            "make that an EmbeddingCollection, and pool some of its sequences."
        )
    tables.sharded_as = path


def _shared_tables(collection: ManagedEmbeddings) -> list[str]:
    # A sharder is shown one module. Only the collector knows the model around it.
    parents: dict[int, list[nn.Module]] = defaultdict(list)
    holders: Counter[int] = Counter()
    for module in live_instances(nn.Module, [collection, *collection.parameters()]):
        holders.update(map(id, vars(module).get("_parameters", {}).values()))
        for child in vars(module).get("_modules", {}).values():
            parents[id(child)].append(module)

    def around(module: nn.Module) -> set[int]:
        """The modules that hold it other than through the collection."""
        found, waiting = set(), [module]
        while waiting:
            for parent in parents[id(waiting.pop())]:
                if parent is not collection and id(parent) not in found:
                    found.add(id(parent))
                    waiting.append(parent)
        return found

    model = around(collection)
    return [
        name
        for name, table in collection.table_set.tables.items()
        if isinstance(weights := table.weights, ModuleWeights)
        and (
            holders[id(weights.parameter)] > 1
            or model & around(weights.holder)
            or (table.id_map and len(table.shared_tables()) > 1)
        )
    ]


class _EmbeddingsSharder(_Sharder):
    _sharded_type: type[nn.Module]

    def __init__(
        self,
        embedding_sharder: BaseEmbeddingSharder,
        mc_sharder: ManagedCollisionCollectionSharder | None,
        fused_params: FusedParams | None,
        step_in_backward: bool,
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
        module: ManagedEmbeddings,
        params: Plan,
        env: ShardingEnv,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> nn.Module:
        _refuse_splitting(module, module_fqn)
        sharders, place = (self._embedding_sharder, self._mc_sharder), _device_for(env, device)
        return self._sharded_type(module, params, *sharders, env, place, self._step_in_backward)

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        return [FUSED, FUSED_UVM] if compute_device_type == "cuda" else [FUSED]

    def shardable_parameters(self, module: ManagedEmbeddings) -> dict[str, nn.Parameter]:
        return self._embedding_sharder.shardable_parameters(module.embedding_module)


class ManagedCollisionEmbeddingBagCollectionSharder(_EmbeddingsSharder):
    """Shards a `ManagedCollisionEmbeddingBagCollection`, also one that `manage` made."""

    _sharded_type = ShardedManagedCollisionEmbeddingBagCollection

    def __init__(
        self,
        ebc_sharder: EmbeddingBagCollectionSharder | None = None,
        mc_sharder: ManagedCollisionCollectionSharder | None = None,
        fused_params: FusedParams | None = None,
        qcomm_codecs_registry: Codecs | None = None,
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
        fused_params: FusedParams | None = None,
        qcomm_codecs_registry: Codecs | None = None,
        *,
        step_in_backward: bool = True,
    ) -> None:
        inner = ec_sharder or EmbeddingCollectionSharder(fused_params, qcomm_codecs_registry)
        super().__init__(inner, mc_sharder, fused_params, step_in_backward)

    @property
    def module_type(self) -> type[nn.Module]:
        return mc.ManagedCollisionEmbeddingCollection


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
        module: FeatureProcessedEmbeddingBagCollection,
        params: Plan,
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

    def shardable_parameters(
        self, module: FeatureProcessedEmbeddingBagCollection
    ) -> dict[str, nn.Parameter]:
        bags = managed_inside(module)
        self._planning_managed = bags is not None
        if bags is None:
            return super().shardable_parameters(module)
        return self._managed.shardable_parameters(bags)

    def sharding_types(self, compute_device_type: str) -> list[str]:
        sharder: ModuleSharder = self._managed if self._planning_managed else super()
        return sharder.sharding_types(compute_device_type)

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        sharder: ModuleSharder = self._managed if self._planning_managed else super()
        return sharder.compute_kernels(sharding_type, compute_device_type)


def default_sharders(
    fused_params: FusedParams | None = None,
    qcomm_codecs_registry: Codecs | None = None,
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
