"""Has TorchRec's planner choose among the shards that we build, at what those cost."""

import copy
from dataclasses import replace
from statistics import fmean
from typing import Any

from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.constants import BATCH_SIZE
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator, get_partition_by_type
from torchrec.distributed.planner.shard_estimators import (
    EmbeddingPerfEstimator,
    EmbeddingStorageEstimator,
)
from torchrec.distributed.planner.types import Shard, ShardingOption, Storage

from mc_modules.core.layout import Layout
from mc_modules.core.state import ROW_TENSORS

from .placement import ROW_WISE, TABLE_WISE, partition_rows, warn_of_too_few
from .processed import managed_inside
from .torchrec_internals import as_sequences

_BYTES_PER_ROW = sum(dtype.itemsize for dtype in ROW_TENSORS.values())
_BYTES_PER_REMAP = 4 * 64  # the cache lines of two buckets' tags, an id and its uses


def _maps_of(option: ShardingOption) -> Any:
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

    def __init__(self, topology: Topology, *args: Any, **kwargs: Any) -> None:
        super().__init__(topology, *args, **kwargs)
        self._on_cpu = topology.compute_device == "cpu"

    def estimate(self, sharding_options: list[ShardingOption], *args: Any, **kwargs: Any) -> None:
        super().estimate(exchanged := list(map(_as_exchanged, sharding_options)), *args, **kwargs)
        for option, twin in zip(sharding_options, exchanged, strict=True):
            for shard, priced in zip(option.shards, twin.shards, strict=True):
                size = shard.size[0] * _BYTES_PER_ROW * (_layout_of(option) is not None)
                shard.storage = priced.storage + Storage(
                    *((0, size) if self._on_cpu else (size, 0))
                )


class _PerfEstimator(EmbeddingPerfEstimator):
    """A shard of ours does its share of a table-wise table's work and of the remap.

    Its traffic is that share too, times the replies that a bag gets.
    """

    def __init__(self, topology: Topology, constraints: Any) -> None:
        super().__init__(topology, constraints)
        on_cpu = topology.compute_device == "cpu"
        bandwidth = topology.ddr_mem_bw if on_cpu else topology.hbm_mem_bw
        self._time_per_id = topology.world_size * _BYTES_PER_REMAP / bandwidth

    def estimate(self, sharding_options: list[ShardingOption], *args: Any, **kwargs: Any) -> None:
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
                    spans, dim = partition_rows(layout, len(option.shards)), option.tensor.shape[1]
                    option.shards = [Shard([len(span), dim], [span.start, 0]) for span in spans]
                if not all(shard.size[0] for shard in option.shards):
                    if option.fqn in whole:
                        continue
                    warn_of_too_few(option.name, layout is not None)
                    option = _as_table_wise(option)
            kept.append(option)
        sharding_options[:] = kept
        super().populate_estimates(sharding_options)


def default_planner(
    topology: Topology, batch_size: int = BATCH_SIZE, constraints: Any = None, **options: Any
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
