"""Every use of TorchRec's private names in this package. A test fails if one of them moves."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torchrec.distributed.dist_data import KJTAllToAll
from torchrec.modules.embedding_configs import PoolingType


class InputDist(nn.Module):
    """A pipeline fuses the exchange of each `_dist` that it finds under `_input_dists`."""

    def __init__(self, all_to_all: KJTAllToAll) -> None:
        super().__init__()
        self._dist = all_to_all

    def forward(self, features: Any) -> Any:
        return self._dist(features)


def offer_for_fusion(module: nn.Module, input_dists: list[InputDist]) -> None:
    """Let a pipeline find `module`'s exchanges."""
    vars(module).update(_input_dists=input_dists, _has_uninitialized_input_dist=False)


def mark_as_waited(exchange: Any, features: Any) -> None:
    """TorchRec takes the splits from this very awaitable, and then waits for it again."""
    exchange.wait = lambda: features


def retire_input_dist(child: Any) -> None:
    """Make a sharded embedding collection, whose input dist we never call, report it ready."""
    child._has_uninitialized_input_dist = False


def summing_copy(bags: Any) -> Any:
    """An `EmbeddingBagCollection` with the same parameters, all of whose tables pool by sum."""
    result = copy.copy(bags)
    result._embedding_bag_configs = [
        replace(config, pooling=PoolingType.SUM) for config in bags.embedding_bag_configs()
    ]
    return result


def shardings_of(child: Any) -> list[Any]:
    """A sharded embedding collection's `EmbeddingSharding`s, in the order of its lookups."""
    if hasattr(child, "_embedding_shardings"):
        return list(child._embedding_shardings)
    return list(child._sharding_type_to_sharding.values())


def lookups_of(child: Any) -> list[nn.Module]:
    """For each sharding, the module that takes local rows to embeddings."""
    return child._lookups


def output_dists_of(child: Any) -> list[nn.Module]:
    """For each sharding, the module that returns embeddings to the ranks that asked."""
    return child._output_dists


def _optimizer_states(tbe: Any) -> list[dict[str, torch.Tensor]]:
    try:
        return tbe.get_optimizer_state()
    except NotImplementedError:  # FBGEMM has no names for LARS's state
        states = tbe.split_optimizer_states()
        return [{f"momentum{i}": state for i, state in enumerate(own, 1)} for own in states]


def local_tables(child: Any) -> Iterator[tuple[str, torch.Tensor, dict[str, torch.Tensor]]]:
    """The name, live weights and live optimizer state of each table that this rank has rows of."""
    for lookup in child._lookups:
        for kernel in lookup._emb_modules:
            tbe = kernel.emb_module
            weights, states = tbe.split_embedding_weights(), _optimizer_states(tbe)
            for index, config in enumerate(kernel.config.embedding_tables):
                yield config.name, weights[index], states[index] if states else {}
