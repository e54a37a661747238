"""The Triton back end. `backends.Backend` describes these functions.

Triton compiles a kernel anew when an integer's divisibility or a tensor's alignment changes. So
sizes, and tensors that can be slices of a batch or a log, are marked `do_not_specialize`.
"""

from .devices import check_device
from .find import find, read
from .remap import remap
from .requests import count_requests, unpack_requests
from .rows import gather_rows, launch_resets, reset_rows, scatter_rows
from .sums import dot_rows, spread_sums, sum_rows

STEPS_ROWS = False

__all__ = [
    "check_device",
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
    "sum_rows",
    "unpack_requests",
]
