"""The options among `fused_params` that a managed collection applies itself, or refuses."""

from collections.abc import Iterator, Mapping
from typing import Any

from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import LearningRateMode

ByTable = Mapping[str, Mapping[str, Any]]

ACCUMULATOR = "initial_accumulator_value"  # FBGEMM has no such option
# FBGEMM would clip a gradient that a rank has already summed over its samples.
NOT_FOR_FBGEMM = (ACCUMULATOR, "gradient_clipping", "max_gradient")


def refuse_unsupported(options: ByTable) -> None:
    """Raise for an option that would mean something else in a managed table."""
    for table, own in options.items():
        for name, advice in _unsupported(own):
            raise ValueError(f"Table '{table}' is managed, so it cannot take {name}. {advice}")


def _unsupported(options: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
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


def _needs_largest_count(counter: Any) -> bool:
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
