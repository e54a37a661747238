"""Sharding plans, in which ranks own whole partitions.

`align_plan` fits any plan to that. `default_planner` has TorchRec's planner choose among such
shards in the first place, at what they cost.
"""

import copy
import logging
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean

import torch
from torch import nn
from torch.distributed._shard.sharding_spec import EnumerableShardingSpec, ShardMetadata
from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.constants import BATCH_SIZE
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator, get_partition_by_type
from torchrec.distributed.planner.shard_estimators import (
    EmbeddingPerfEstimator,
    EmbeddingStorageEstimator,
)
from torchrec.distributed.planner.types import ParameterConstraints, Shard, ShardingOption, Storage
from torchrec.distributed.types import ParameterSharding, ShardingEnv, ShardingEnv2D, ShardingType
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import mc_modules as mc
from mc_modules.collection import MapsByTable
from mc_modules.core.layout import Layout
from mc_modules.core.state import ROW_TENSORS

from .torchrec_internals import as_sequences

logger = logging.getLogger(__name__)

ROW_WISE, TABLE_WISE = ShardingType.ROW_WISE.value, ShardingType.TABLE_WISE.value
# Under fused_uvm_caching a row's true value can be in the cache, where no refresh would reach it.
FUSED, FUSED_UVM = EmbeddingComputeKernel.FUSED.value, EmbeddingComputeKernel.FUSED_UVM.value
_BYTES_PER_ROW = sum(dtype.itemsize for dtype in ROW_TENSORS.values())
_BYTES_PER_REMAP = 4 * 64  # the cache lines of two buckets' tags, an id and its uses

Plan = Mapping[str, ParameterSharding]  # by table
_Constraints = dict[str, ParameterConstraints] | None


def align_plan(maps: MapsByTable, plan: Plan, env: ShardingEnv, device: torch.device) -> None:
    """Move row-wise boundaries to partitions', in place, so that the plan tells what was built."""
    _check_plan(maps, plan, env)
    modules, moved_rows = maps.managed_collision_modules, [0] * env.world_size
    for config in maps.embedding_configs():
        entry, module = plan[config.name], modules.get(config.name)
        if device.type == "meta":  # a shard's tensor must be on the device that its plan names
            entry.sharding_spec.shards = [
                replace(shard, placement=f"rank:{shard.placement.rank()}/meta")
                for shard in entry.sharding_spec.shards
            ]
        if entry.sharding_type != ROW_WISE:
            continue
        shards = entry.sharding_spec.shards
        if module is None:
            spans = _planned_rows(shards)
        else:
            spans = _partition_rows(module.id_map.layout, env.world_size)
        placements = [shard.placement for shard in shards]
        if not all(spans):  # FBGEMM crashes on a rank that has no rows
            rank = moved_rows.index(min(moved_rows))
            moved_rows[rank] += config.num_embeddings
            _warn_of_too_few(config.name, module is not None)
            entry.sharding_type, entry.ranks = TABLE_WISE, [rank]
            spans, placements = [range(config.num_embeddings)], [placements[rank]]
        entry.sharding_spec = EnumerableShardingSpec(
            [
                ShardMetadata([span.start, 0], [len(span), config.embedding_dim], placement)
                for span, placement in zip(spans, placements, strict=True)
            ]
        )


def _partition_rows(layout: Layout, ranks: int) -> list[range]:
    """Each rank's rows of a row-wise table."""
    return [layout.rows(partitions) for partitions in layout.split(ranks)]


def _warn_of_too_few(table: str, is_managed: bool) -> None:
    logger.warning(
        "Table '%s' has fewer %s than there are ranks, so it is placed table-wise rather than "
        "row-wise.",
        table,
        "partitions (num_partitions)" if is_managed else "rows",
    )


def _check_plan(maps: MapsByTable, plan: Plan, env: ShardingEnv) -> None:
    if env.process_group is None or isinstance(env, ShardingEnv2D):
        raise ValueError(
            "Managed tables need one process group and one copy of each row: replicas would give "
            "a row to different ids. Use DistributedModelParallel, not DMPCollection."
        )
    for config in maps.embedding_configs():
        entry, owner = plan.get(config.name), f"Table '{config.name}'"
        if entry is None:
            raise ValueError(f"{owner} is not in the sharding plan. Add it.")
        if entry.sharding_type not in (ROW_WISE, TABLE_WISE):
            raise ValueError(
                f"{owner} cannot be sharded {entry.sharding_type} in a managed collection. "
                "Use row_wise or table_wise."
            )
        if entry.compute_kernel not in (FUSED, FUSED_UVM):
            raise ValueError(
                f"{owner}: rows of the {entry.compute_kernel} kernel cannot be refreshed. "
                'Plan it with compute_kernel="fused", or "fused_uvm" for host memory.'
            )
        if entry.sharding_type == ROW_WISE and len(entry.sharding_spec.shards) != env.world_size:
            raise ValueError(f"{owner}: a row-wise plan needs one shard for each rank.")


def _planned_rows(shards: list[ShardMetadata]) -> list[range]:
    return [range(s.shard_offsets[0], s.shard_offsets[0] + s.shard_sizes[0]) for s in shards]


def owners(entry: ParameterSharding, layout: Layout | None, world_size: int) -> list[range]:
    """Each rank's partitions under an aligned plan; with no layout, its rows."""
    rows = _planned_rows(entry.sharding_spec.shards)
    if entry.sharding_type == ROW_WISE:
        return rows if layout is None else layout.split(world_size)
    whole = rows[0] if layout is None else range(layout.num_partitions)
    return [whole if rank == entry.ranks[0] else range(0) for rank in range(world_size)]


def managed_inside(module: nn.Module) -> mc.ManagedCollisionEmbeddingBagCollection | None:
    """The managed collection that `module` puts feature processors in front of, if it does."""
    if not isinstance(module, FeatureProcessedEmbeddingBagCollection):
        return None
    bags = module.split()[1]
    return bags if isinstance(bags, mc.ManagedCollisionEmbeddingBagCollection) else None


def _maps_of(option: ShardingOption) -> Mapping[str, mc.ManagedCollisionModule] | None:
    """The modules by table, if the option's table is in a collection of ours."""
    module = managed_inside(option.module[1]) or option.module[1]
    maps = getattr(module, "managed_collision_collection", module)
    return getattr(maps, "managed_collision_modules", None)


def _layout_of(option: ShardingOption) -> Layout | None:
    module = (_maps_of(option) or {}).get(option.name)
    return None if module is None else module.id_map.layout


def _replies(option: ShardingOption) -> list[float]:
    """For a bag of each feature: one from each rank that holds any of its ids."""
    ranks = len(option.shards)
    return [min(n, ranks * (1 - (1 - 1 / ranks) ** n)) for n in option.input_lengths]


def _as_exchanged(option: ShardingOption) -> ShardingOption:
    """An option that TorchRec gives the buffers that `option` has with us.

    Its row-wise bags get a vector from every rank, and ours as many as a sequence of their replies.
    """
    is_same = _maps_of(option) is None or option.sharding_type != ROW_WISE or not option.is_pooled
    return option if is_same else as_sequences(option, _replies(option))


def _as_table_wise(option: ShardingOption) -> ShardingOption:
    whole = copy.copy(option)
    whole.sharding_type, whole.shards = TABLE_WISE, [Shard(list(option.tensor.shape), [0, 0])]
    whole.partition_by = get_partition_by_type(TABLE_WISE)
    return whole


class ManagedCollisionStorageEstimator(EmbeddingStorageEstimator):
    """TorchRec's storage estimate, with our exchange's buffers, and each managed shard's map."""

    def __init__(self, topology: Topology, *args: object, **kwargs: object) -> None:
        super().__init__(topology, *args, **kwargs)
        self._on_cpu = topology.compute_device == "cpu"

    def estimate(
        self, sharding_options: list[ShardingOption], *args: object, **kwargs: object
    ) -> None:
        super().estimate(exchanged := list(map(_as_exchanged, sharding_options)), *args, **kwargs)
        for option, twin in zip(sharding_options, exchanged, strict=True):
            for shard, priced in zip(option.shards, twin.shards, strict=True):
                size = shard.size[0] * _BYTES_PER_ROW * (_layout_of(option) is not None)
                hbm, ddr = (0, size) if self._on_cpu else (size, 0)
                shard.storage = priced.storage + Storage(hbm, ddr)


class _PerfEstimator(EmbeddingPerfEstimator):
    """A shard of ours does its share of a table-wise table's work and of the remap.

    Its traffic is that share too, times the replies that a bag gets.
    """

    def __init__(self, topology: Topology, constraints: _Constraints) -> None:
        super().__init__(topology, constraints)
        on_cpu = topology.compute_device == "cpu"
        bandwidth = topology.ddr_mem_bw if on_cpu else topology.hbm_mem_bw
        self._time_per_id = topology.world_size * _BYTES_PER_REMAP / bandwidth

    def estimate(
        self, sharding_options: list[ShardingOption], *args: object, **kwargs: object
    ) -> None:
        ours = [option for option in sharding_options if _maps_of(option) is not None]
        wholes = list(map(_as_table_wise, ours))
        super().estimate(sharding_options + wholes, *args, **kwargs)
        for option, whole in zip(ours, wholes, strict=True):
            ids = sum(option.input_lengths) * option.batch_size * (_layout_of(option) is not None)
            replies = max(fmean(_replies(option)), 1) if option.is_pooled else 1
            perf = whole.shards[0].perf
            for shard in option.shards:
                share = shard.size[0] / len(option.tensor)
                shard.perf = replace(
                    shard.perf,
                    fwd_compute=share * (perf.fwd_compute + ids * self._time_per_id),
                    bwd_compute=share * perf.bwd_compute,
                    fwd_comms=share * replies * perf.fwd_comms,
                    bwd_comms=share * replies * perf.bwd_comms,
                )


class _Enumerator(EmbeddingEnumerator):
    """Cuts our tables where the sharder will: at partitions, and only if each rank gets rows."""

    def populate_estimates(self, sharding_options: list[ShardingOption]) -> None:
        whole = {own.fqn for own in sharding_options if own.sharding_type == TABLE_WISE}
        kept = []
        for option in sharding_options:
            if _maps_of(option) is not None and option.sharding_type == ROW_WISE:
                if (layout := _layout_of(option)) is not None:
                    spans, dim = _partition_rows(layout, len(option.shards)), option.tensor.shape[1]
                    option.shards = [Shard([len(span), dim], [span.start, 0]) for span in spans]
                if not all(shard.size[0] for shard in option.shards):
                    if option.fqn in whole:
                        continue
                    _warn_of_too_few(option.name, layout is not None)
                    option = _as_table_wise(option)
            kept.append(option)
        sharding_options[:] = kept
        super().populate_estimates(sharding_options)


def default_planner(
    topology: Topology,
    batch_size: int = BATCH_SIZE,
    constraints: _Constraints = None,
    **options: object,
) -> EmbeddingShardingPlanner:
    """An `EmbeddingShardingPlanner` that prices our maps and exchange, and whose plans stand.

    `options` are its other arguments.
    """
    estimators = [
        _PerfEstimator(topology, constraints),
        ManagedCollisionStorageEstimator(topology, constraints),
    ]
    enumerator = _Enumerator(topology, batch_size, constraints, estimators)
    return EmbeddingShardingPlanner(
        topology, batch_size, enumerator=enumerator, constraints=constraints, **options
    )
