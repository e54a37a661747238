"""The Triton back end. `backends.Backend` describes these functions.

Triton compiles a kernel anew when an integer's divisibility or a tensor's alignment changes. So
sizes, and tensors that can be slices of a batch or a log, are marked `do_not_specialize`.
"""

from .devices import check_device
from .find import find, read
from .remap import remap
from .rows import fill_rows, gather_rows, init_rows, scatter_rows

__all__ = [
    "check_device",
    "fill_rows",
    "find",
    "gather_rows",
    "init_rows",
    "read",
    "remap",
    "scatter_rows",
]
