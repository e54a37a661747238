"""The options among `fused_params` that a managed collection applies itself, or refuses."""

from collections.abc import Mapping
from typing import Any

ByTable = Mapping[str, Mapping[str, Any]]

ACCUMULATOR = "initial_accumulator_value"  # FBGEMM has no such option
# FBGEMM would clip a gradient that a rank has already summed over its samples.
NOT_FOR_FBGEMM = (ACCUMULATOR, "gradient_clipping", "max_gradient")

_REFUSED = {
    "enable_raw_embedding_streaming": "Publish its changes with mc_modules.serving.export.",
    "use_writeback_bwd_prehook": "Set vectors with write_vectors.",
}


def refuse_unsupported(options: ByTable) -> None:
    """Raise for an option that needs FBGEMM to see each sample's rows, as it does not here."""
    for table, own in options.items():
        for name, advice in _REFUSED.items():
            if own.get(name):
                raise ValueError(f"Table '{table}' is managed, so it cannot take {name}. {advice}")


def accumulators(options: ByTable) -> dict[str, float]:
    """What Adagrad's sum of squares starts from in each table."""
    return {table: float(own.get(ACCUMULATOR, 0.0)) for table, own in options.items()}


def gradient_limits(options: ByTable) -> dict[str, float]:
    """The largest value in the gradient of a sample's vector, for the tables that clip it."""
    clipped = {table: own for table, own in options.items() if own.get("gradient_clipping")}
    return {table: float(own.get("max_gradient", 1.0)) for table, own in clipped.items()}
