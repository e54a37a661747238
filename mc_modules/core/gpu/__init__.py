"""The Triton back end. `backends.Backend` describes these functions.

Triton compiles a kernel anew when an integer's divisibility or a tensor's alignment changes. So
sizes, and tensors that can be slices of a batch or a log, are marked `do_not_specialize`.
"""

from .devices import check_device
from .find import find, read
from .remap import remap
from .rows import gather_rows, reset_rows, scatter_rows

__all__ = [
    "check_device",
    "find",
    "gather_rows",
    "read",
    "remap",
    "reset_rows",
    "scatter_rows",
]
