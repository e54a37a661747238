"""The Triton back end. `backends.Backend` describes these functions."""

from .devices import check_device
from .find import find, read
from .remap import remap
from .route import route
from .rows import fill_rows, gather_rows, init_rows, scatter_rows

__all__ = [
    "check_device",
    "fill_rows",
    "find",
    "gather_rows",
    "init_rows",
    "read",
    "remap",
    "route",
    "scatter_rows",
]
