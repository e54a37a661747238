"""Sharded embedding collections that take raw ids."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.types import NoWait, ParameterSharding, ShardingEnv
from torchrec.optim.fused import FusedOptimizerModule
from torchrec.optim.keyed import CombinedOptimizer
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor

import mc_modules as mc
from mc_modules.features import Batch
from mc_modules.interface import ManagedEmbeddings
from mc_modules.keeper import BackwardGuard, Keeper
from mc_modules.lookup import mean_tables
from mc_modules.outputs import pooled_output, pooling_weights, sequence_output
from mc_modules.stand_ins import StandIns

from . import torchrec_internals as internals
from .collection import Context, OwnsItsState, ShardedManagedCollisionCollection
from .deferred import Deferred
from .optimizer import complete_optimizer
from .placement import align_plan
from .pooled_sum import PooledSum
from .routing import as_features
from .stores import FetchingContext, ReadAhead, carry_over_stores
from .tables import fused_tables

Plan = Mapping[str, ParameterSharding]


class _ShardedEmbeddings(OwnsItsState, ManagedEmbeddings, FusedOptimizerModule):
    """TorchRec's sharded collection lends its kernels, output exchange, optimizer and state."""

    _embedding_module: Any
    _managed_collision_collection: ShardedManagedCollisionCollection

    def __init__(
        self,
        module: ManagedEmbeddings,
        embeddings: nn.Module,
        plan: Plan,
        embedding_sharder: Any,
        mc_sharder: Any,
        env: ShardingEnv,
        device: torch.device,
    ) -> None:
        super().__init__(embedding_sharder.qcomm_codecs_registry)
        align_plan(module._managed_collision_collection, plan, env)
        stores = carry_over_stores(module._keeper, env.process_group)
        child = embedding_sharder.shard(embeddings, plan, env=env, device=device)
        internals.retire_input_dist(child)
        maps = mc_sharder.shard(
            module._managed_collision_collection,
            plan,
            env=env,
            embedding_shardings=internals.shardings_of(child),
            device=device,
        )
        tables = fused_tables(child, maps, module._keeper.tables)
        maps._remapper = Keeper(maps._remapper, tables, stores)
        self._read_ahead = ReadAhead(maps, maps._remapper) if stores else None
        self._managed_collision_collection, self._embedding_module = maps, child
        self._return_remapped_features = module._return_remapped_features
        self._returns_bare_output = module._returns_bare_output
        self._optimizer = complete_optimizer(child, env.process_group)
        self._returns = list(internals.output_dists_of(child))
        self._unsharded_type, self.training = type(module), module.training
        module._keeper.sharded_at = module._keeper.steps

    def create_context(self) -> FetchingContext:
        return FetchingContext()

    def input_dist(
        self, ctx: FetchingContext, features: KeyedJaggedTensor
    ) -> KJTListSplitsAwaitable:
        sent = self._managed_collision_collection.input_dist(ctx, features, self._weights_of)
        return sent if self._read_ahead is None else self._read_ahead.on_arrival(ctx, sent)

    def compute(self, ctx: FetchingContext, dist_input: KJTList) -> list[torch.Tensor]:
        served: list[tuple[Batch, torch.Tensor, StandIns | None]]
        if self._read_ahead is None:
            remapped = self._managed_collision_collection.compute(ctx, dist_input)
            served = [(batch, rows, None) for batch, rows in remapped]
        else:
            served = self._read_ahead.compute(ctx, dist_input)
        kernels = internals.lookups_of(self._embedding_module)
        return [self._look_up(kernel, *part) for kernel, part in zip(kernels, served, strict=True)]

    def output_dist(self, ctx: Context, output: list[torch.Tensor]) -> Any:
        parts = zip(self._returns, output, ctx.sharding_contexts, strict=True)
        pending = [send(vectors, context) for send, vectors, context in parts]
        guard = BackwardGuard(self._keeper, ctx.served)

        def finish() -> Any:
            results = [awaitable.wait() for awaitable in pending]
            guard.watch(results)
            return self._assemble(ctx.sent, results)

        if self._returns_bare_output:
            return Deferred(finish)
        if self._return_remapped_features:
            return Deferred(finish), self._managed_collision_collection.output_dist(ctx, ctx.served)
        return Deferred(finish), NoWait(None)

    def _weights_of(self, batch: Batch) -> torch.Tensor | None:
        return None

    @abstractmethod
    def _look_up(
        self, kernel: nn.Module, batch: Batch, rows: torch.Tensor, stand_ins: StandIns | None
    ) -> torch.Tensor:
        """This rank's vectors for one exchange."""

    @abstractmethod
    def _assemble(self, batches: Sequence[Batch], results: Sequence[torch.Tensor]) -> Any:
        """The output, from what each exchange returned for this rank's samples."""

    def attach_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Does nothing: sharded tables are trained by their fused optimizer, which is known."""

    @property
    def fused_optimizer(self) -> CombinedOptimizer:
        return self._optimizer

    @property
    def unsharded_module_type(self) -> type[nn.Module]:
        return self._unsharded_type


class ShardedManagedCollisionEmbeddingBagCollection(_ShardedEmbeddings):
    """What the sharder makes of a `ManagedCollisionEmbeddingBagCollection`. Outputs are lazy."""

    def __init__(
        self,
        module: mc.ManagedCollisionEmbeddingBagCollection,
        table_name_to_parameter_sharding: Plan,
        ebc_sharder: Any,
        mc_sharder: Any,
        env: ShardingEnv,
        device: torch.device,
    ) -> None:
        # Means are taken after the ranks' sums have met, so that no plan changes them.
        bags, plan = (
            internals.summing_copy(module.embedding_module),
            table_name_to_parameter_sharding,
        )
        super().__init__(module, bags, plan, ebc_sharder, mc_sharder, env, device)
        self._configs, self._is_weighted = module.embedding_bag_configs(), module.is_weighted()
        self._means = mean_tables(self._configs)
        self._dims = {config.name: config.embedding_dim for config in self._configs}
        over_nccl = device.type == "cuda" and "nccl" in dist.get_backend(env.process_group)
        for index, exchange in enumerate(self._managed_collision_collection._exchanges):
            if exchange.is_row_wise and not over_nccl:
                dim = sum(self._dims[lookup.table] for lookup in exchange.lookups)
                codecs = self.qcomm_codecs_registry
                self._returns[index] = PooledSum(
                    self._returns[index], env.process_group, dim, device, codecs
                )

    @property
    def _embedding_bag_collection(self) -> nn.Module:
        return self._embedding_module

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._is_weighted

    def _weights_of(self, batch: Batch) -> torch.Tensor | None:
        return pooling_weights(batch, self._is_weighted)

    def _look_up(
        self, kernel: nn.Module, batch: Batch, rows: torch.Tensor, stand_ins: StandIns | None
    ) -> torch.Tensor:
        if stand_ins is None:
            return kernel(as_features(batch, rows))
        kept = stand_ins.without(rows, batch.weights)
        dims = [self._dims[lookup.table] for lookup in batch.lookups]
        sums = kernel(as_features(kept.batch, kept.rows)).split(dims, dim=1)
        return torch.cat(stand_ins.added_to(sums, batch.weights), dim=1)

    def _assemble(self, batches: Sequence[Batch], results: Sequence[torch.Tensor]) -> KeyedTensor:
        lookups, first = self._keeper.lookups, batches[0]
        dims = [[self._dims[lookup.table] for lookup in batch.lookups] for batch in batches]
        if (
            first.lookups == lookups
            and not (self._means or first.is_padded)
            and first.inverse is None
        ):
            return KeyedTensor([lookup.name for lookup in lookups], dims[0], results[0])
        parts = [
            (b, sums.split(d, dim=1)) for b, sums, d in zip(batches, results, dims, strict=True)
        ]
        return pooled_output(lookups, parts, self._means)


class ShardedManagedCollisionEmbeddingCollection(_ShardedEmbeddings):
    """What the sharder makes of a `ManagedCollisionEmbeddingCollection`. Outputs are lazy."""

    def __init__(
        self,
        module: mc.ManagedCollisionEmbeddingCollection,
        table_name_to_parameter_sharding: Plan,
        ec_sharder: Any,
        mc_sharder: Any,
        env: ShardingEnv,
        device: torch.device,
    ) -> None:
        sequences, plan = module.embedding_module, table_name_to_parameter_sharding
        super().__init__(module, sequences, plan, ec_sharder, mc_sharder, env, device)
        self._configs, self._dim = module.embedding_configs(), module.embedding_dim()
        self._need_indices = module.need_indices()

    @property
    def _embedding_collection(self) -> nn.Module:
        return self._embedding_module

    def embedding_configs(self) -> list[Any]:
        return self._configs

    def embedding_dim(self) -> int:
        return self._dim

    def need_indices(self) -> bool:
        return self._need_indices

    def _look_up(
        self, kernel: nn.Module, batch: Batch, rows: torch.Tensor, stand_ins: StandIns | None
    ) -> torch.Tensor:
        vectors = kernel(as_features(batch, rows)).view(-1, self._dim)
        if stand_ins is None:
            return vectors
        return torch.cat(stand_ins.put_in(vectors.split(batch.sizes)))

    def _assemble(self, batches: Sequence[Batch], results: Sequence[torch.Tensor]) -> Any:
        parts = [(b, vectors.split(b.sizes)) for b, vectors in zip(batches, results, strict=True)]
        return sequence_output(self._keeper.lookups, parts, self._need_indices)
