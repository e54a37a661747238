"""This package's uses of TorchRec's and FBGEMM's private names. A test fails if one moves."""

import copy
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen as TableBatchedBags,
)
from torch import nn
from torch.utils import _foreach_utils
from torchrec.distributed.dist_data import KJTAllToAll
from torchrec.distributed.embedding_types import BaseEmbeddingSharder, ShardedEmbeddingModule
from torchrec.distributed.planner.types import ShardingOption
from torchrec.distributed.types import (
    Awaitable,
    QuantizedCommCodec,
    QuantizedCommCodecs,
    ShardedModule,
)
from torchrec.modules.embedding_configs import BaseEmbeddingConfig, PoolingType

from mc_modules.core.bags import edges_of
from mc_modules.core.memory import upload

FusedParams = dict[str, Any]  # FBGEMM's keyword arguments
Codecs = dict[str, QuantizedCommCodecs]  # by the name of a `CommOp`
_Tensor = TypeVar("_Tensor", bound=torch.Tensor)


class InputDist(nn.Module):
    """A pipeline fuses the exchange of each `_dist` that it finds under `_input_dists`."""

    def __init__(self, all_to_all: KJTAllToAll) -> None:
        super().__init__()
        self._dist = all_to_all

    def forward(self, features: object) -> Awaitable:
        return self._dist(features)


def offer_for_fusion(module: nn.Module, input_dists: list[InputDist]) -> None:
    """Let a pipeline find `module`'s exchanges."""
    vars(module).update(_input_dists=input_dists, _has_uninitialized_input_dist=False)


def mark_as_waited(exchange: Awaitable, features: object) -> None:
    """Have an exchange that we have waited for give the same `features` when TorchRec waits."""
    exchange.wait = lambda: features


def retire_input_dist(child: ShardedEmbeddingModule) -> None:
    """Make a sharded embedding collection, whose input dist we never call, report it ready."""
    child._has_uninitialized_input_dist = False


def copy_to_shard(embeddings: nn.Module, managed: Collection[str]) -> nn.Module:
    """An embedding collection with the same parameters, for TorchRec's sharder.

    Its bags pool by sum: means are taken after the ranks' sums have met, so that no plan changes
    them. Its `managed` tables have no `init_fn`, which TorchRec would call on each rank's share.
    """
    result, pooled = copy.copy(embeddings), hasattr(embeddings, "embedding_bags")
    name = "_embedding_bag_configs" if pooled else "_embedding_configs"
    summing = {"pooling": PoolingType.SUM} if pooled else {}
    vars(result)[name] = [
        replace(
            config, **summing, init_fn=torch.detach if config.name in managed else config.init_fn
        )
        for config in getattr(embeddings, name)
    ]
    return result


def as_sequences(option: ShardingOption, lengths: list[float]) -> ShardingOption:
    """A copy of a planner's `ShardingOption` that is not pooled, and has these input lengths."""
    result = copy.copy(option)
    result._is_pooled, result.input_lengths = False, lengths
    result.shards = [copy.copy(shard) for shard in option.shards]
    return result


def name_of_codec(codec: QuantizedCommCodec) -> str:
    """That of its `CommType`."""
    return getattr(getattr(codec, "_comm_precision", None), "name", type(codec).__name__)


def with_bags(processed: nn.Module, bags: nn.Module) -> nn.Module:
    """A `FeatureProcessedEmbeddingBagCollection` with the same processors, around other `bags`."""
    result = copy.copy(processed)
    result._modules = processed._modules | {"_embedding_bag_collection": bags}
    return result


def refuse_trackers(child: ShardedEmbeddingModule, tables: list[str]) -> None:
    """A delta tracker would attach to the sharded child, which is never called, and see nothing."""

    def refuse(_: object) -> NoReturn:
        raise RuntimeError(
            f"TorchRec's model delta tracker cannot follow the managed tables {tables}, whose rows "
            "change hands. Publish their changes with mc_modules.serving.export, and put "
            '"_embedding_module" in the tracker\'s fqns_to_skip to track the other tables.'
        )

    child.register_post_lookup_tracker_fn = refuse
    for lookup in child._lookups:
        lookup.register_optim_state_tracker_fn = refuse


def refuse_raw_id_tracker(maps: ShardedModule, configs: Sequence[BaseEmbeddingConfig]) -> None:
    """That tracker passes over all but the classes that it lists, so `maps` joins the list."""

    def refuse(_: object) -> NoReturn:
        raise RuntimeError(
            "TorchRec's raw id tracker cannot follow the managed tables "
            f"{[config.name for config in configs]}. Read last_changes() after each step, or put "
            "their names in the tracker's fqns_to_skip."
        )

    # DistributedModelParallel imports it, in the versions that have it.
    home = sys.modules.get("torchrec.distributed.model_tracker.trackers.raw_id_tracker")
    if home is not None and type(maps) not in home.SUPPORTED_TRACKING_MODULES:
        vars(home)["SUPPORTED_TRACKING_MODULES"] += (type(maps),)
    maps._table_name_to_config = {config.name: config for config in configs}
    maps.register_post_lookup_tracker_fn = refuse


@contextmanager
def taking_options(
    sharder: BaseEmbeddingSharder, embeddings: nn.Module, names: Collection[str]
) -> Iterator[tuple[BaseEmbeddingSharder, dict[str, FusedParams]]]:
    """Hide the optimizer's options of these `names` from FBGEMM while TorchRec builds the tables.

    Gives a sharder without them, and all of each table's options: from `fused_params`, or from the
    optimizer that `apply_optimizer_in_backward` gave its weights.
    """
    common, plain = sharder.fused_params or {}, copy.copy(sharder)
    plain._fused_params = without(sharder.fused_params, names)
    by_table = {}
    with ExitStack() as restore:
        for name, weight in sharder.shardable_parameters(embeddings).items():
            options = getattr(weight, "_optimizer_kwargs", [{}])
            by_table[name] = common | options[0]
            if not options[0].keys().isdisjoint(names):
                restore.callback(setattr, weight, "_optimizer_kwargs", options)
                weight._optimizer_kwargs = [without(own, names) for own in options]
        yield plain, by_table


def without(options: FusedParams | None, names: Collection[str]) -> FusedParams | None:
    return options and {name: value for name, value in options.items() if name not in names}


@contextmanager
def without_a_step(module: TableBatchedBags) -> Iterator[None]:
    """FBGEMM counts each forward as a step of Adam and its like, also one that nothing follows."""
    before = int(getattr(module, "iter_cpu", 0))
    yield
    if int(getattr(module, "iter_cpu", 0)) != before:
        module.iter_cpu.sub_(1)
        module.iter.sub_(1)


class Slots:
    """Gives a module's features, which are its slots, other tables from call to call.

    FBGEMM's kernels know a feature only by its entry in some tensors, which `feature_table_map`
    picks from the tables' when the module is built. This picks them anew. It also has the module
    give float32 sums, whatever it was built for.
    """

    def __init__(self, module: TableBatchedBags) -> None:
        self._module = module
        module.pooling_mode, module.is_nobag = PoolingMode.SUM, False
        module.output_dtype = SparseType.FP32.as_int()
        count = len(module.feature_table_map)
        features = np.unique(module.feature_table_map, return_index=True)[1]
        self._dims = np.diff(module.D_offsets.tolist())[features]
        self._all_rows, self._values = module.hash_size_cumsum.tolist()[-1], {}
        for name, own in module._buffers.items():
            is_listed = name.endswith(("_offsets", "_placements")) or name == "rows_per_table"
            if (is_listed and len(own) == count) or name == "hash_size_cumsum":
                self._values[name] = own.cpu().numpy()[features]

    def assign(self, tables: np.ndarray, device: torch.device) -> None:
        """Have slot `s` look up in table `tables[s]`. These ascend."""
        values = {name: own[tables] for name, own in self._values.items()}
        values["hash_size_cumsum"] = np.append(values["hash_size_cumsum"], self._all_rows)
        values["D_offsets"] = edges_of(self._dims[tables]).astype(np.int32)
        words = np.zeros((len(values), 2 * len(tables) + 2 + -(2 * len(tables) + 2) % 4), np.int32)
        for line, own in zip(words, values.values(), strict=True):
            line[: own.nbytes // 4] = own.view(np.int32)
        buffers = self._module._buffers
        for line, (name, own) in zip(upload(words, device), values.items(), strict=True):
            buffers[name] = line[: own.nbytes // 4].view(buffers[name].dtype)
        # A backward packs a bag's number and its slot's into 32 bits.
        bits, total = 32 - max(len(tables).bit_length(), 6), int(values["D_offsets"][-1])
        vars(self._module).update(total_D=total, info_B_num_bits=bits, info_B_mask=(1 << bits) - 1)


def mark_as_fused(parameter: nn.Parameter) -> nn.Parameter:
    """Have `in_backward_optimizer_filter` keep it from a dense optimizer."""
    vars(parameter).update(_in_backward_optimizers=[], is_stand_in=True)
    return parameter


def allow_foreach(kind: type[_Tensor]) -> type[_Tensor]:
    """Or one gradient of this `kind` would have clipping take all the others one at a time."""
    _foreach_utils._foreach_supported_types.append(kind)
    return kind


def _optimizer_states(tbe: TableBatchedBags) -> list[dict[str, torch.Tensor]]:
    try:
        return tbe.get_optimizer_state()
    except NotImplementedError:  # FBGEMM has no names for LARS's state
        states = tbe.split_optimizer_states()
        return [{f"momentum{i}": state for i, state in enumerate(own, 1)} for own in states]


class FbgemmModule(NamedTuple):
    """One of FBGEMM's table-batched modules on this rank."""

    module: TableBatchedBags
    options: FusedParams  # those that it was built with
    tables: dict[str, tuple[torch.Tensor, dict[str, torch.Tensor]]]  # live weights and state


def fbgemm_modules(child: ShardedEmbeddingModule) -> Iterator[FbgemmModule]:
    """The FBGEMM modules that a sharded embedding collection has on this rank."""
    for lookup in child._lookups:
        for kernel in lookup._emb_modules:
            module, config = kernel.emb_module, kernel.config
            weights, states = module.split_embedding_weights(), _optimizer_states(module)
            tables = {
                table.name: (weights[index], states[index] if states else {})
                for index, table in enumerate(config.embedding_tables)
            }
            yield FbgemmModule(module, config.fused_params or {}, tables)
