"""A sharded collection's fused optimizer, and the options that we apply ourselves or refuse."""

from collections.abc import Callable, Iterator, Mapping

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    CounterBasedRegularizationDefinition,
    LearningRateMode,
)
from torch.distributed._shard.sharded_tensor import ShardedTensor, ShardedTensorMetadata
from torchrec.distributed.embedding_types import ShardedEmbeddingModule
from torchrec.optim.fused import EmptyFusedOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizer

from mc_modules.tables.ranks import Ranks

from ..torchrec_internals import FusedParams
from .waiting import STAND_IN
from .weights import FusedStack

ByTable = Mapping[str, FusedParams]

ACCUMULATOR = "initial_accumulator_value"  # FBGEMM has no such option
# FBGEMM would clip a gradient that a rank has already summed over its samples.
NOT_FOR_FBGEMM = (ACCUMULATOR, "gradient_clipping", "max_gradient")


def refuse_unsupported(options: ByTable) -> None:
    """Raise for an option that would mean something else in a managed table."""
    for table, own in options.items():
        for name, advice in _unsupported(own):
            raise ValueError(f"Table '{table}' is managed, so it cannot take {name}. {advice}")


def _unsupported(options: FusedParams) -> Iterator[tuple[str, str]]:
    # These two need FBGEMM to see each sample's rows.
    if options.get("enable_raw_embedding_streaming"):
        yield "enable_raw_embedding_streaming", "Publish changes with mc_modules.serving.export."
    writeback = "use_writeback_bwd_prehook"
    if options.get(writeback) or getattr(options.get("extra_optimizer_config"), writeback, False):
        yield writeback, "Set vectors with write_vectors."
    if options.get("optimizer") == EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD:
        yield (
            "ENSEMBLE_ROWWISE_ADAGRAD",
            "A late id's moving average would start from zero. Use EXACT_ROWWISE_ADAGRAD.",
        )
    if options.get("optimizer") == EmbOptimType.NONE:
        yield (
            "the optimizer NONE",
            "Use EXACT_SGD or another; with step_in_backward=False, its gradients wait for step().",
        )
    if (counter := options.get("counter_based_regularization")) and _needs_largest_count(counter):
        yield (
            "a learning_rate_mode or tail_id_threshold that goes by the largest count",
            "That is each shard's own, so the plan would change the result. Use the mode EQUAL, or "
            "COUNTER_SGD with a threshold that is no ratio.",
        )


def _needs_largest_count(counter: CounterBasedRegularizationDefinition) -> bool:
    if counter.learning_rate_mode == LearningRateMode.COUNTER_SGD:
        return counter.tail_id_threshold.is_ratio
    return counter.learning_rate_mode != LearningRateMode.EQUAL


def accumulators(options: ByTable) -> dict[str, float]:
    """What Adagrad's sum of squares starts from in each table."""
    return {table: float(own.get(ACCUMULATOR, 0.0)) for table, own in options.items()}


def gradient_limits(options: ByTable) -> dict[str, float]:
    """The largest value in the gradient of a sample's vector, for the tables that clip it."""
    clipped = {table: own for table, own in options.items() if own.get("gradient_clipping")}
    return {table: float(own.get("max_gradient", 1.0)) for table, own in clipped.items()}


class _FusedOptimizer(CombinedOptimizer):
    """TorchRec's optimizers pass on the learning rate. Waiting gradients are the stack's."""

    def __init__(self, optimizers: list[tuple[str, KeyedOptimizer]], weights: FusedStack) -> None:
        super().__init__(optimizers)
        self._weights = weights

    def step(self, closure: Callable[[], float] | None = None) -> None:
        super().step(closure)
        self._weights.step()

    def zero_grad(self, set_to_none: bool = False) -> None:
        super().zero_grad(set_to_none)
        self._weights.zero_grad()


def _outline(value: torch.Tensor) -> ShardedTensorMetadata | None:
    return value.metadata() if isinstance(value, ShardedTensor) else None


def fused_optimizer(
    child: ShardedEmbeddingModule, stack: FusedStack, ranks: Ranks
) -> CombinedOptimizer:
    """The fused optimizer of a sharded embedding collection, with other ranks' tables listed.

    Its state dict has the same keys on every rank, each with a tensor. On a rank that lacks a
    table, `torch.distributed.checkpoint.load` mistakes the checkpoint for an old one, and then
    fails on any dict that holds no tensor. TorchRec's optimizer state is such a dict under SGD, and
    on a rank with no table.
    """
    local, absent = child.fused_optimizer, EmptyFusedOptimizer()
    parameters, states = local.params, local.state
    outlines = {
        key: {name: _outline(value) for name, value in states[parameter].items()}
        for key, parameter in parameters.items()
    }
    weights = child.state_dict()
    for theirs in ranks.gather(outlines):
        for key in sorted(theirs.keys() - parameters.keys() - absent.params.keys()):
            absent.params[key] = weights[key]
            absent.state[weights[key]] = {
                name: ShardedTensor._init_from_local_shards_and_global_metadata(
                    [], outline, process_group=ranks.group
                )
                for name, outline in theirs[key].items()
                if outline is not None
            }
    parts = [("_embedding_module", own) for own in (local, absent)]
    if stack.waiting is not None:
        parts.append(("_tables", holder := EmptyFusedOptimizer()))
        holder.params[STAND_IN] = stack.waiting.stand_in
        if not local.param_groups:
            holder.param_groups = [{"params": [], "lr": 0.0}]
        # In a group that is there anyway, so that a scheduler's state has the same length.
        (local.param_groups or holder.param_groups)[0]["params"].append(stack.waiting.stand_in)
    optimizer = _FusedOptimizer(parts, stack)
    for state in optimizer.state.values():
        if not state:
            state["stateless"] = torch.zeros(1, device="cpu")
    return optimizer
