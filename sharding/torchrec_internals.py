"""Every use of TorchRec's private names in this package. A test fails if one of them moves."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torchrec.distributed.dist_data import KJTAllToAll
from torchrec.modules.embedding_configs import PoolingType

ACCUMULATOR = "initial_accumulator_value"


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
    """Have an exchange that we have waited for give the same `features` when TorchRec waits."""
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


@contextmanager
def taking_accumulators(sharder: Any, embeddings: Any) -> Iterator[tuple[Any, dict[str, float]]]:
    """FBGEMM has no `initial_accumulator_value`, so it is hidden while TorchRec builds the tables.

    Gives a sharder without it, and each table's value: from `fused_params`, or from the optimizer
    that `apply_optimizer_in_backward` gave its weights.
    """
    common, plain = (sharder.fused_params or {}).get(ACCUMULATOR, 0.0), copy.copy(sharder)
    plain._fused_params = without_accumulator(sharder.fused_params)
    values = {}
    with ExitStack() as restore:
        for name, weight in sharder.shardable_parameters(embeddings).items():
            options = getattr(weight, "_optimizer_kwargs", [{}])
            values[name] = float(options[0].get(ACCUMULATOR, common))
            if ACCUMULATOR in options[0]:
                restore.callback(setattr, weight, "_optimizer_kwargs", options)
                weight._optimizer_kwargs = [without_accumulator(own) for own in options]
        yield plain, values


def without_accumulator(options: dict[str, Any] | None) -> dict[str, Any] | None:
    return options and {name: value for name, value in options.items() if name != ACCUMULATOR}


@contextmanager
def without_a_step(module: Any) -> Iterator[None]:
    """FBGEMM counts each forward as a step of Adam and its like, also one that nothing follows."""
    before = int(getattr(module, "iter_cpu", 0))
    yield
    if int(getattr(module, "iter_cpu", 0)) != before:
        module.iter_cpu.sub_(1)
        module.iter.sub_(1)


def _optimizer_states(tbe: Any) -> list[dict[str, torch.Tensor]]:
    try:
        return tbe.get_optimizer_state()
    except NotImplementedError:  # FBGEMM has no names for LARS's state
        states = tbe.split_optimizer_states()
        return [{f"momentum{i}": state for i, state in enumerate(own, 1)} for own in states]


class FbgemmModule(NamedTuple):
    """One of FBGEMM's table-batched modules on this rank."""

    module: Any
    options: dict[str, Any]  # the `fused_params` that it was built with
    tables: dict[str, tuple[torch.Tensor, dict[str, torch.Tensor]]]  # live weights and state


def fbgemm_modules(child: Any) -> Iterator[FbgemmModule]:
    """Those of a sharded embedding collection."""
    for lookup in child._lookups:
        for kernel in lookup._emb_modules:
            module, config = kernel.emb_module, kernel.config
            weights, states = module.split_embedding_weights(), _optimizer_states(module)
            tables = {
                table.name: (weights[index], states[index] if states else {})
                for index, table in enumerate(config.embedding_tables)
            }
            yield FbgemmModule(module, config.fused_params or {}, tables)
