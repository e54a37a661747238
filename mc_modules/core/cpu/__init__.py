"""The Numba back end. `backends.Backend` describes these functions."""

from .find import find, read
from .remap import remap
from .rows import gather_rows, reset_rows, scatter_rows

__all__ = [
    "find",
    "gather_rows",
    "read",
    "remap",
    "reset_rows",
    "scatter_rows",
]
