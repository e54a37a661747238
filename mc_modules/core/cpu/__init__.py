"""The Numba back end. `backends.Backend` describes these functions."""

from .find import find, read
from .remap import remap
from .rows import fill_rows, gather_rows, init_rows, scatter_rows

__all__ = [
    "fill_rows",
    "find",
    "gather_rows",
    "init_rows",
    "read",
    "remap",
    "scatter_rows",
]
