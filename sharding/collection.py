"""The maps of several tables, spread over ranks."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn
from torchrec.distributed.embedding_sharding import EmbeddingSharding, KJTListSplitsAwaitable
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.types import Awaitable, ShardedModule, ShardingEnv
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from mc_modules.batch.features import Outline
from mc_modules.collection import ManagedCollisionCollection, MapsByTable
from mc_modules.core.lifecycle import digest_of
from mc_modules.tables.ranks import Ranks
from mc_modules.tables.table import Table
from mc_modules.tables.table_set import TableSet

from .exchange import Context, Exchange
from .plans import Plan, align_plan, owners
from .state_dicts import ShardedMapState, repair_gathering
from .torchrec_internals import Codecs, offer_for_fusion, refuse_raw_id_tracker
from .transport import Deferred

# The second of a pair gives the remapped features, or None.
LazyOutput = Deferred | tuple[Deferred, Awaitable]


class OwnsItsState(ShardedModule):
    """A sharded module none of whose tensors DDP may broadcast or reduce."""

    def create_context(self) -> Context:
        return Context()

    @torch.compiler.disable
    def forward(self, *args: KeyedJaggedTensor, **kwargs: KeyedJaggedTensor) -> LazyOutput:
        return super().forward(*args, **kwargs)

    @torch.compiler.disable
    def compute_and_output_dist(self, ctx: Context, input: KJTList) -> LazyOutput:
        """What a pipeline calls in place of `forward`."""
        return super().compute_and_output_dist(ctx, input)

    def sharded_parameter_names(self, prefix: str = "") -> Iterator[str]:
        for name, _ in (*self.named_parameters(prefix), *self.named_buffers(prefix)):
            yield name


class ShardedManagedCollisionCollection(OwnsItsState, MapsByTable):
    """Takes a rank's features to the same with rows of the whole tables in place of ids.

    Args:
        module: The unsharded collection. Ids that it holds are carried over.
        table_name_to_parameter_sharding: The plan. Row-wise boundaries are moved to partitions'.
        env: The ranks.
        device: This rank's device.

    The other arguments are TorchRec's, and have no effect.
    """

    def __init__(
        self,
        module: ManagedCollisionCollection,
        table_name_to_parameter_sharding: Plan,
        env: ShardingEnv,
        device: torch.device,
        embedding_shardings: Sequence[EmbeddingSharding] | None = None,
        qcomm_codecs_registry: Codecs | None = None,
        use_index_dedup: bool = False,
        restore_dedup_feature_boundary: bool = True,
    ) -> None:
        super().__init__(qcomm_codecs_registry)
        plan = table_name_to_parameter_sharding
        align_plan(module, plan, env, device)
        repair_gathering()
        self.training, self._embedding_configs = module.training, module.embedding_configs()
        ranks, whole = Ranks(env.process_group, device), module.table_set
        whole.finish_step()
        if device.type != "meta":
            _refuse_unequal_copies(whole, ranks)
        shards, tables, self._states = {}, [], {}
        for name, table in whole.tables.items():
            layout = None if table.id_map is None else table.id_map.layout
            spans = owners(plan[name], layout, env.world_size)
            mapping = None
            if table.mapping is not None:
                shards[name] = module.managed_collision_modules[name].shard(spans[env.rank], device)
                mapping = shards[name].table_map(table.mapping.input_hash is not None)
                self._states[f"_managed_collision_modules.{name}.id_map."] = ShardedMapState(
                    mapping.id_map, spans, plan[name].sharding_spec.shards, env.process_group
                )
            tables.append(Table(table.config, mapping, None, ranks, spans))
        self._managed_collision_modules = nn.ModuleDict(shards)
        self._tables = TableSet(tables, Outline(whole.outline.lookups))
        self._register_state_dict_hook(_wrap_state)
        self.register_load_state_dict_pre_hook(_unwrap_state)
        self._exchange = Exchange(self._tables, needs_rows=True)
        offer_for_fusion(self, [self._exchange.input_dist])
        refuse_raw_id_tracker(self, self._embedding_configs)

    def input_dist(self, ctx: Context, features: KeyedJaggedTensor) -> KJTListSplitsAwaitable:
        """Send ids to their owners. A pipeline runs this a batch ahead, so it changes nothing."""
        return KJTListSplitsAwaitable([self._exchange.send(ctx, features)], ctx)

    def compute(self, ctx: Context, dist_input: KJTList) -> torch.Tensor:
        """Remap the ids that this rank owns, to its local rows."""
        ctx.received = self._exchange.receive(ctx, dist_input[0])
        ctx.step = self._tables.remap(ctx.received.reads)
        self._tables.refresh(ctx.step)
        return ctx.step.rows

    def output_dist(self, ctx: Context, output: torch.Tensor) -> Deferred:
        """Return the rows to the ranks that asked."""
        return self._exchange.reply_with_rows(ctx, output)

    @property
    def unsharded_module_type(self) -> type[nn.Module]:
        return ManagedCollisionCollection


def _refuse_unequal_copies(whole: TableSet, ranks: Ranks) -> None:
    """Each rank keeps a part of its own copy, so an id that only another's has would be lost."""
    digests = {
        name: 0 if table.is_untrained else digest_of(own, own.partitions)
        for name, table in whole.tables.items()
        if (own := table.id_map) is not None and not own.ids.is_meta
    }
    gathered = ranks.gather(digests)
    known = sorted(set().union(*gathered))
    if names := [name for name in known if len({own.get(name, 0) for own in gathered}) > 1]:
        raise ValueError(
            f"The tables {names} hold other ids on each rank, and sharding them would lose some. "
            "Shard the model first and fill it then, or give every rank's copy the same ids."
        )


def _wrap_state(
    module: ShardedManagedCollisionCollection,
    state: dict[str, torch.Tensor],
    prefix: str,
    _: object,
) -> None:
    for path, map_state in module._states.items():
        map_state.wrap(state, prefix + path)


def _unwrap_state(
    module: ShardedManagedCollisionCollection,
    state: dict[str, torch.Tensor],
    prefix: str,
    *_: object,
) -> None:
    for path, map_state in module._states.items():
        if f"{prefix}{path}ids" in state:
            map_state.unwrap(state, prefix + path)
