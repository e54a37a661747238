"""The maps of several tables, spread over ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.sharding.sequence_sharding import SequenceShardingContext
from torchrec.distributed.types import ParameterSharding, ShardedModule, ShardingEnv
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.streamable import Multistreamable

from mc_modules.collection import ManagedCollisionCollection, MapsByTable
from mc_modules.core.stats import Stats
from mc_modules.features import Batch, Lookup, remapped_features, select
from mc_modules.remapper import Remapper

from .deferred import Deferred
from .placement import ROW_WISE, TABLE_WISE, align_plan, owners
from .routing import Exchange
from .state import ShardedMapState
from .torchrec_internals import offer_for_fusion


@dataclass
class Context(Multistreamable):
    """One batch on its way. Each list has an entry for each exchange."""

    sharding_contexts: list[SequenceShardingContext] = field(default_factory=list)
    sent: list[Batch] = field(default_factory=list)  # this rank's samples
    served: list[tuple[Batch, torch.Tensor]] = field(default_factory=list)  # others' ids, and rows

    def record_stream(self, stream: torch.Stream) -> None:
        for part in (*self.sharding_contexts, *self.sent):
            part.record_stream(stream)


class OwnsItsState(ShardedModule):
    """A sharded module none of whose tensors DDP may broadcast or reduce."""

    def create_context(self) -> Context:
        return Context()

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)

    @torch.compiler.disable
    def compute_and_output_dist(self, ctx: Context, input: KJTList) -> Any:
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
        embedding_shardings: Those of the embeddings behind the maps, whose order features take.
    """

    def __init__(
        self,
        module: ManagedCollisionCollection,
        table_name_to_parameter_sharding: Mapping[str, ParameterSharding],
        env: ShardingEnv,
        device: torch.device,
        embedding_shardings: Sequence[Any] | None = None,
        qcomm_codecs_registry: Any = None,
        use_index_dedup: bool = False,
        restore_dedup_feature_boundary: bool = True,
    ) -> None:
        super().__init__(qcomm_codecs_registry)
        plan = table_name_to_parameter_sharding
        align_plan(module, plan, env)
        self.training, self._group, self._device = module.training, env.process_group, device
        self._embedding_configs = module.embedding_configs()
        whole = module.managed_collision_modules
        layouts = {name: m.id_map._layout for name, m in whole.items()}
        self._owners = {
            c.name: owners(plan[c.name], layouts.get(c.name), env.world_size)
            for c in self._embedding_configs
        }
        shards = {name: m._shard(self._owners[name][env.rank], device) for name, m in whole.items()}
        self._managed_collision_modules = nn.ModuleDict(shards)
        self._remapper = Remapper(shards, module._remapper.lookups, module.need_preprocess)
        self._states = {
            f"_managed_collision_modules.{name}.id_map.": ShardedMapState(
                shard.id_map,
                self._owners[name],
                [planned.placement for planned in plan[name].sharding_spec.shards],
                self._group,
            )
            for name, shard in shards.items()
        }
        self._register_state_dict_hook(_wrap_state)
        self.register_load_state_dict_pre_hook(_unwrap_state)
        groups = _group_lookups(self._remapper.lookups, plan, embedding_shardings)
        self._exchanges = [self._exchange(lookups, plan) for lookups in groups]
        offer_for_fusion(self, [exchange.input_dist for exchange in self._exchanges])

    def _exchange(self, lookups: list[Lookup], plan: Mapping[str, ParameterSharding]) -> Exchange:
        ranks, modules = range(self._group.size()), self.managed_collision_modules
        per_rank = [sum(bool(self._owners[x.table][rank]) for x in lookups) for rank in ranks]
        routes = None
        if plan[lookups[0].table].sharding_type == ROW_WISE:
            routes = {
                name: [modules[name].buckets() if name in modules else 0, *(s.start for s in spans)]
                for name, spans in self._owners.items()
            }
        backend = next((module.id_map._backend for module in modules.values()), "auto")
        return Exchange(lookups, routes, per_rank, self._group, self._device, backend)

    def input_dist(
        self,
        ctx: Context,
        features: KeyedJaggedTensor,
        weights_of: Callable[[Batch], torch.Tensor | None] | None = None,
    ) -> KJTListSplitsAwaitable:
        """Route ids. A pipeline runs this a batch ahead, so it changes nothing."""
        with torch.no_grad():
            ctx.sent = [select(features, exchange.lookups) for exchange in self._exchanges]
            weights = [weights_of and weights_of(batch) for batch in ctx.sent]
            awaitables = []
            for exchange, batch, own in zip(self._exchanges, ctx.sent, weights, strict=True):
                awaitable, context = exchange.send(self._remapper.preprocess(batch), own)
                awaitables.append(awaitable)
                ctx.sharding_contexts.append(context)
        return KJTListSplitsAwaitable(awaitables, ctx)

    def _begin_step(self, ctx: Context, dist_input: KJTList) -> list[Batch]:
        """The ids that this rank owns, for each exchange."""
        self._remapper.count_step()
        parts = zip(self._exchanges, dist_input, ctx.sharding_contexts, strict=True)
        return [exchange.received(features, context) for exchange, features, context in parts]

    def compute(self, ctx: Context, dist_input: KJTList) -> list[tuple[Batch, torch.Tensor]]:
        """Remap the ids that this rank owns, to its local rows."""
        batches = self._begin_step(ctx, dist_input)
        ctx.served = [(batch, self._remapper.remap(batch)) for batch in batches]
        return ctx.served

    def output_dist(self, ctx: Context, output: list[tuple[Batch, torch.Tensor]]) -> Deferred:
        """Return the rows to the ranks that asked."""
        parts = zip(self._exchanges, output, ctx.sharding_contexts, strict=True)
        waits = [e.send_back(self._global_rows(*served), context) for e, served, context in parts]

        def finish() -> KeyedJaggedTensor:
            parts = [(batch, wait()) for batch, wait in zip(ctx.sent, waits, strict=True)]
            return remapped_features(self._remapper.lookups, parts)

        return Deferred(finish)

    def _global_rows(self, batch: Batch, local_rows: torch.Tensor) -> torch.Tensor:
        rows = local_rows.clone()
        for table, id_map, start, stop in self._remapper.spans(batch):
            owned = self._owners[table][self._group.rank()] if id_map is None else id_map._rows
            rows[start:stop] += owned.start
        return rows

    def stats(self, *, all_ranks: bool = False) -> dict[str, Stats]:
        local = super().stats()
        if not all_ranks or not local:
            return local
        counts = torch.tensor([astuple(stats) for stats in local.values()], device=self._device)
        dist.all_reduce(counts, group=self._group)
        return {name: Stats(*sums) for name, sums in zip(local, counts.tolist(), strict=True)}

    @property
    def unsharded_module_type(self) -> type[nn.Module]:
        return ManagedCollisionCollection


def _group_lookups(
    lookups: list[Lookup], plan: Mapping[str, ParameterSharding], shardings: Sequence[Any] | None
) -> list[list[Lookup]]:
    """The lookups of each exchange."""
    if shardings is not None:
        by_name = {lookup.name: lookup for lookup in lookups}
        return [[by_name[name] for name in sharding.embedding_names()] for sharding in shardings]
    by_rank = sorted(lookups, key=lambda lookup: plan[lookup.table].ranks[0])
    groups = (
        [lookup for lookup in by_rank if plan[lookup.table].sharding_type == sharding_type]
        for sharding_type in (ROW_WISE, TABLE_WISE)
    )
    return [group for group in groups if group]


def _wrap_state(module: ShardedManagedCollisionCollection, state: Any, prefix: str, _: Any) -> None:
    for path, map_state in module._states.items():
        map_state.wrap(state, prefix + path)


def _unwrap_state(
    module: ShardedManagedCollisionCollection, state: Any, prefix: str, *_: Any
) -> None:
    if any(key.startswith(prefix) for key in state):
        for path, map_state in module._states.items():
            map_state.unwrap(state, prefix + path)
