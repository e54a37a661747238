"""The interface that kernels offer, and the choice between them."""

import importlib
from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple, Protocol, cast

import torch

from .state import Admissions, MapState

BackendName = Literal["auto", "numba", "triton"]


class Uniform(NamedTuple):
    """An id's column `j` is `low + span * (mix(mix(id ^ key) + j * GOLDEN) >> 40) / 2^24`.

    `low` and `span` are float32 values, so that in float64 the product is exact, and a fused
    multiply-add changes nothing. The sum is rounded to float32, then to the tensor's dtype.
    """

    key: int
    low: float
    span: float


class Pool(NamedTuple):
    """An id's row is `rows[mix(id ^ key) % len(rows)]`."""

    key: int
    rows: torch.Tensor  # a power of two of them, with the width and dtype of those that they set


class RowReset(NamedTuple):
    """Sets `tensor[rows]` to a constant, or to what `source` gives for each of `ids`."""

    tensor: torch.Tensor
    rows: torch.Tensor  # int64[n]
    source: float | Uniform | Pool
    ids: torch.Tensor | None = None  # int64[n]


class Backend(Protocol):
    """Every back end gives the same results and leaves the same state.

    All tensors are contiguous and on one device. `ids` is int64[n], and `maps[t]` takes
    `ids[bounds[t]:bounds[t + 1]]`. Rows are counted from a map's own first row. The row kernels
    skip negative rows, and those that write need distinct ones. To gather and scatter, `rows` may
    be int32.

    `counts` is int32[n] with no zeros, or None for all ones. An entry of k > 0 stands for k
    sightings of its id, and -k for k lookups by a read-only feature, which hold the id's row but
    neither count nor admit it. State and counters are as if the entry had come k times.
    """

    def find(
        self, maps: Sequence[MapState], ids: torch.Tensor, bounds: Sequence[int]
    ) -> torch.Tensor:
        """Each id's row, or -1. Writes nothing."""

    def read(
        self,
        maps: Sequence[MapState],
        ids: torch.Tensor,
        bounds: Sequence[int],
        counts: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Each id's row, or its fallback row. Writes the counters only."""

    def remap(
        self,
        maps: Sequence[MapState],
        ids: torch.Tensor,
        bounds: Sequence[int],
        counts: torch.Tensor | None,
        log: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, list[Admissions], list[int]]:
        """One training step: each id's row, and each map's admissions and overflow.

        A map's overflow is positive if it turned an id away for want of a row. A back end that
        would need a host sync to know may report it in a later call.

        A caller that must survive an interrupt passes the int64[4, n] `log` of `Admissions`, with
        line 0 filled with -1. Wherever the call ends, the columns from `bounds[t]` to
        `bounds[t + 1]` whose row is not -1 are exactly the rows of `maps[t]` that changed hands.
        The other columns hold arbitrary values in lines 1 to 3.
        """

    def reset_rows(self, resets: Sequence[RowReset]) -> None:
        """Do all `resets`, of any widths and dtypes, in one launch. No two may share a row."""

    def gather_rows(self, table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """`table[rows]`, with zeros for negative rows."""

    def scatter_rows(self, table: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
        """`table[rows] = values`, which have the table's dtype."""


def check_backend_name(name: str) -> None:
    """Refuse a name that is no back end's."""
    if name not in ("auto", "numba", "triton"):
        raise ValueError(f"backend must be 'auto', 'numba' or 'triton', not {name!r}.")


@cache
def backend_for(name: str, device: torch.device) -> Backend:
    """The kernels that `name` means on `device`, imported at first use."""
    if device.type == "meta":
        raise RuntimeError(
            "The id map is on the meta device. Shard the model with sharding.default_sharders(), "
            "or call to_empty(device=...) on it first."
        )
    if name == "auto":
        name = "numba" if device.type == "cpu" else "triton"
    if name == "numba":
        if device.type != "cpu":
            raise ValueError(f"backend='numba' runs on the CPU, not on {device}. Use 'auto'.")
        return cast(Backend, importlib.import_module(".cpu", __package__))
    try:
        gpu = importlib.import_module(".gpu", __package__)
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise ImportError("The Triton back end needs Triton: pip install triton") from error
    gpu.check_device(device)
    return cast(Backend, gpu)
