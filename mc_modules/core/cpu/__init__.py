"""The Numba back end. `backends.Backend` describes these functions."""

from .probe import find, read
from .remap import remap
from .requests import count_requests, unpack_requests
from .rows import gather_rows, launch_resets, reset_rows, scatter_rows
from .sums import dot_rows, spread_sums, step_adagrad, step_sgd, sum_rows

STEPS_ROWS = True

__all__ = [
    "count_requests",
    "dot_rows",
    "find",
    "gather_rows",
    "launch_resets",
    "read",
    "remap",
    "reset_rows",
    "scatter_rows",
    "spread_sums",
    "step_adagrad",
    "step_sgd",
    "sum_rows",
    "unpack_requests",
]
