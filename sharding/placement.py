"""Fits a sharding plan to the maps: ranks own whole partitions."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch.distributed._shard.sharding_spec import EnumerableShardingSpec, ShardMetadata
from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.distributed.types import ParameterSharding, ShardingEnv, ShardingEnv2D, ShardingType

from mc_modules.collection import MapsByTable
from mc_modules.core.layout import Layout

logger = logging.getLogger(__name__)

ROW_WISE, TABLE_WISE = ShardingType.ROW_WISE.value, ShardingType.TABLE_WISE.value
# Under fused_uvm_caching a row's true value can be in the cache, where no refresh would reach it.
FUSED, FUSED_UVM = EmbeddingComputeKernel.FUSED.value, EmbeddingComputeKernel.FUSED_UVM.value


def align_plan(
    maps: MapsByTable, plan: Mapping[str, ParameterSharding], env: ShardingEnv, device: torch.device
) -> None:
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
            spans = partition_rows(module.id_map.layout, env.world_size)
        placements = [shard.placement for shard in shards]
        if not all(spans):  # FBGEMM crashes on a rank that has no rows
            rank = moved_rows.index(min(moved_rows))
            moved_rows[rank] += config.num_embeddings
            warn_of_too_few(config.name, module is not None)
            entry.sharding_type, entry.ranks = TABLE_WISE, [rank]
            spans, placements = [range(config.num_embeddings)], [placements[rank]]
        entry.sharding_spec = EnumerableShardingSpec(
            [
                ShardMetadata([span.start, 0], [len(span), config.embedding_dim], placement)
                for span, placement in zip(spans, placements, strict=True)
            ]
        )


def partition_rows(layout: Layout, ranks: int) -> list[range]:
    """Each rank's rows of a row-wise table."""
    return [layout.rows(partitions) for partitions in layout.split(ranks)]


def warn_of_too_few(table: str, is_managed: bool) -> None:
    logger.warning(
        "Table '%s' has fewer %s than there are ranks, so it is placed table-wise rather than "
        "row-wise.",
        table,
        "partitions (num_partitions)" if is_managed else "rows",
    )


def _check_plan(maps: MapsByTable, plan: Mapping[str, ParameterSharding], env: ShardingEnv) -> None:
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
