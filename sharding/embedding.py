"""Sharded embedding collections that take raw ids."""

import weakref
from functools import reduce

import torch
from torch import nn
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.embedding_types import (
    BaseEmbeddingSharder,
    KJTList,
    ShardedEmbeddingModule,
)
from torchrec.distributed.types import (
    CommOp,
    ModuleSharder,
    NoWait,
    QuantizedCommCodecs,
    ShardingEnv,
)
from torchrec.modules.embedding_configs import (
    DataType,
    EmbeddingBagConfig,
    EmbeddingConfig,
    data_type_to_dtype,
)
from torchrec.optim.fused import FusedOptimizerModule
from torchrec.optim.keyed import CombinedOptimizer
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

import mc_modules as mc
from mc_modules.interface import ManagedEmbeddings
from mc_modules.settings import check_sharding
from mc_modules.store.locations import AnyStore
from mc_modules.tables.lookup import look_up
from mc_modules.tables.ranks import Ranks
from mc_modules.tables.starting import start_tables
from mc_modules.tables.table_set import TableSet, stage

from . import torchrec_internals as internals
from .collection import LazyOutput, OwnsItsState, ShardedManagedCollisionCollection
from .exchange import Context, Exchange, ReadingAhead
from .fused import optimizer
from .fused.weights import fused_tables
from .plans import ROW_WISE, TABLE_WISE, Plan, align_plan


class _ShardedEmbeddings(OwnsItsState, ManagedEmbeddings, FusedOptimizerModule):
    """The path of a batch over ranks is `input_dist`, `compute` and `output_dist`.

    TorchRec's sharded collection is a child that is never called. It lends FBGEMM's modules, their
    optimizer and their state dict.
    """

    _embedding_module: ShardedEmbeddingModule
    _managed_collision_collection: ShardedManagedCollisionCollection

    def __init__(
        self,
        module: ManagedEmbeddings,
        plan: Plan,
        sharders: tuple[BaseEmbeddingSharder, ModuleSharder],
        env: ShardingEnv,
        device: torch.device,
        step_in_backward: bool,
    ) -> None:
        embedding_sharder, mc_sharder = sharders
        super().__init__(embedding_sharder.qcomm_codecs_registry)
        whole, ranks = module.table_set, Ranks(env.process_group, device)
        with ranks.call("shard", list(whole.tables), step_in_backward) as arguments:
            check_sharding(module.managed_collision_collection, module.embedding_module, whole)
            align_plan(module.managed_collision_collection, plan, env, device)
            whole.finish_step()
            arguments += [
                (table.config.num_embeddings, plan[name].ranks)
                for name, table in whole.tables.items()
            ]
        if device.type != "meta":
            with ranks.together():  # judged whole, so that no plan changes the result
                start_tables([table for table in whole.tables.values() if not table.is_meta])
        stores = _carry_over_stores(whole, ranks)
        hidden = optimizer.NOT_FOR_FBGEMM
        managed = module.managed_collision_collection.managed_collision_modules
        embeddings = internals.copy_to_shard(module.embedding_module, managed)
        with internals.taking_options(embedding_sharder, embeddings, hidden) as (sharder, by_table):
            optimizer.refuse_unsupported(by_table)
            child = sharder.shard(embeddings, plan, env=env, device=device)
        internals.retire_input_dist(child)
        internals.refuse_trackers(child, list(whole.tables))
        maps = mc_sharder.shard(module.managed_collision_collection, plan, env=env, device=device)
        internals.offer_for_fusion(maps, [])
        self._managed_collision_collection, self._embedding_module = maps, child
        accumulators = optimizer.accumulators(by_table)
        self._tables, self._weights = fused_tables(
            whole, maps.table_set, child, stores, accumulators, step_in_backward
        )
        self._optimizer = optimizer.fused_optimizer(child, self._weights, ranks)

        self._return_remapped_features = module.returns_remapped_features
        self._exchange = Exchange(
            self._tables,
            self._return_remapped_features,
            _codecs(plan, whole.outline.pooled, sharder.qcomm_codecs_registry or {}),
            _output_dtype(plan, sharder.fused_params or {}),
            optimizer.gradient_limits(by_table),
        )
        self._reads_ahead = not all(store.is_in_memory for store in self._tables.stores)
        internals.offer_for_fusion(self, [] if self._reads_ahead else [self._exchange.input_dist])
        self.returns_pair, self.training = module.returns_pair, module.training
        self._unsharded_type, whole.sharded_copy = type(module), weakref.ref(self)

    def input_dist(self, ctx: Context, features: KeyedJaggedTensor) -> KJTListSplitsAwaitable:
        with stage("route"):
            sending = self._exchange.send(ctx, features)
        if self._reads_ahead:
            sending = ReadingAhead(self._exchange, ctx, sending)
        return KJTListSplitsAwaitable([sending], ctx)

    def compute(self, ctx: Context, dist_input: KJTList) -> list[torch.Tensor]:
        with stage("remap"):
            self._weights.wait_for_update()
            ctx.received = self._exchange.receive(ctx, dist_input[0])
            ctx.step = self._tables.remap(ctx.received.reads)
        with stage("refresh"):
            self._tables.refresh(ctx.step)
        with stage("look_up"):
            return look_up(ctx.step, ctx.received.reads, pooled=True)

    def output_dist(self, ctx: Context, output: list[torch.Tensor]) -> LazyOutput:
        with stage("return"):
            result = self._exchange.reply(ctx, output[0])
            if self._return_remapped_features:
                return result, self._exchange.reply_with_rows(ctx, ctx.step.rows)
            return (result, NoWait(None)) if self.returns_pair else result

    def _load_from_state_dict(
        self,
        state_dict: dict[str, torch.Tensor],
        prefix: str,
        metadata: dict[str, object],
        strict: bool,
        missing: list[str],
        *args: list[str],
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *args)
        # TorchRec's sharded EmbeddingCollection fails on a missing key, whatever `strict` is.
        own = self._embedding_module.state_dict(prefix=f"{prefix}_embedding_module.")
        missing += (absent := [key for key in own if key not in state_dict])
        state_dict.update({key: own[key] for key in absent})

    def attach_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Does nothing: sharded tables are trained by their fused optimizer, which is known."""

    def requires_grad_(self, requires_grad: bool = True) -> "_ShardedEmbeddings":
        """Stop or restart the learning of every table. Unlike `freeze`, it still admits ids."""
        for table in self._tables.tables.values():
            table.weights.learns = requires_grad
        return self

    @property
    def fused_optimizer(self) -> CombinedOptimizer:
        return self._optimizer

    @property
    def unsharded_module_type(self) -> type[nn.Module]:
        return self._unsharded_type


def _carry_over_stores(unsharded: TableSet, ranks: Ranks) -> dict[str, AnyStore]:
    """The stores of a collection that is being sharded, once it has flushed and let go of them."""
    stores = unsharded.own_stores
    if not stores:
        return stores
    with ranks.together():
        unsharded.flush()
        for own in unsharded.stores:
            own.disconnect()
        own_places = {own.name: own.place() for own in unsharded.stores}
    gathered = ranks.gather(own_places)
    for name in stores:
        if len(places := {str(theirs.get(name)) for theirs in gathered}) > 1:
            raise ValueError(
                f"Table '{name}': its ranks have different stores, {sorted(places)}, so another "
                "plan would not find its rows. Give all ranks one folder, or one Redis database if "
                "they are on several machines."
            )
    return stores


def _codecs(plan: Plan, pooled: bool, registry: internals.Codecs) -> QuantizedCommCodecs | None:
    """Those that TorchRec would take under this plan; the row-wise ones if it mixes both kinds."""
    kinds = {entry.sharding_type for entry in plan.values()}
    wanted = [
        (CommOp.SEQUENCE_EMBEDDINGS_ALL_TO_ALL, not pooled),
        (CommOp.POOLED_EMBEDDINGS_REDUCE_SCATTER, pooled and ROW_WISE in kinds),
        (CommOp.POOLED_EMBEDDINGS_ALL_TO_ALL, pooled and TABLE_WISE in kinds),
    ]
    return next((registry[op.name] for op, used in wanted if used and op.name in registry), None)


def _output_dtype(plan: Plan, fused_params: internals.FusedParams) -> torch.dtype:
    """The widest that any table is to give, by its plan or else by `fused_params`."""
    wanted = [entry.output_dtype or fused_params.get("output_dtype") for entry in plan.values()]
    dtypes = [
        data_type_to_dtype(own) if isinstance(own, DataType) else own.as_dtype()
        for own in wanted
        if own
    ]
    return reduce(torch.promote_types, dtypes) if all(wanted) else torch.float32


class ShardedManagedCollisionEmbeddingBagCollection(_ShardedEmbeddings):
    """What the sharder makes of a `ManagedCollisionEmbeddingBagCollection`. Outputs are lazy."""

    def __init__(
        self,
        module: mc.ManagedCollisionEmbeddingBagCollection,
        table_name_to_parameter_sharding: Plan,
        ebc_sharder: BaseEmbeddingSharder,
        mc_sharder: ModuleSharder,
        env: ShardingEnv,
        device: torch.device,
        step_in_backward: bool = True,
    ) -> None:
        plan, sharders = table_name_to_parameter_sharding, (ebc_sharder, mc_sharder)
        super().__init__(module, plan, sharders, env, device, step_in_backward)
        self._configs = module.embedding_bag_configs()

    @property
    def _embedding_bag_collection(self) -> nn.Module:
        return self._embedding_module

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._tables.outline.is_weighted


class ShardedManagedCollisionEmbeddingCollection(_ShardedEmbeddings):
    """What the sharder makes of a `ManagedCollisionEmbeddingCollection`. Outputs are lazy."""

    def __init__(
        self,
        module: mc.ManagedCollisionEmbeddingCollection,
        table_name_to_parameter_sharding: Plan,
        ec_sharder: BaseEmbeddingSharder,
        mc_sharder: ModuleSharder,
        env: ShardingEnv,
        device: torch.device,
        step_in_backward: bool = True,
    ) -> None:
        plan, sharders = table_name_to_parameter_sharding, (ec_sharder, mc_sharder)
        super().__init__(module, plan, sharders, env, device, step_in_backward)
        self._configs, self._dim = module.embedding_configs(), module.embedding_dim()

    @property
    def _embedding_collection(self) -> nn.Module:
        return self._embedding_module

    def embedding_configs(self) -> list[EmbeddingConfig]:
        return self._configs

    def embedding_dim(self) -> int:
        return self._dim

    def need_indices(self) -> bool:
        return self._tables.outline.need_indices
