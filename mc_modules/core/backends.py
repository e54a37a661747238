"""The interface that kernels offer, and the choice between them."""

import importlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Literal, Protocol, cast

import numpy as np
import torch

from .bags import Bags
from .jobs import Pool, RowReset, Uniform
from .requests import Counted, Form, Unpacked

__all__ = ["Backend", "BackendName", "Pool", "RowReset", "Uniform", "backend_for"]

BackendName = Literal["auto", "numba", "triton"]


class Backend(Protocol):
    """Every back end gives the same results and leaves the same state.

    All tensors are contiguous and on one device. `maps` has the lines of `jobs.describe_maps`, and
    each map takes its own span of the int64 `ids`, whose results it writes to that of `rows`. Rows
    are counted from a map's own first row. The row kernels skip negative rows, and those that
    write need distinct ones. To gather and scatter, `rows` may be int32.

    `counts` is int32[n] with no zeros, or None for all ones. An entry of k > 0 stands for k
    sightings of its id, and -k for k lookups by a read-only feature, which hold the id's row but
    neither count nor admit it. State and counters are as if the entry had come k times.
    """

    # Whether it is a `SteppingBackend`. Otherwise FBGEMM reads and updates sharded rows.
    STEPS_ROWS: bool

    def find(self, maps: np.ndarray, ids: torch.Tensor, rows: torch.Tensor) -> None:
        """Each id's row, or -1. Changes no map."""

    def read(
        self, maps: np.ndarray, ids: torch.Tensor, counts: torch.Tensor | None, rows: torch.Tensor
    ) -> None:
        """Each id's row, or its fallback row. Changes the counters only."""

    def remap(
        self,
        maps: np.ndarray,
        ids: torch.Tensor,
        counts: torch.Tensor | None,
        rows: torch.Tensor,
        log: torch.Tensor,
    ) -> Callable[[], np.ndarray | None]:
        """One training step. `log` is the int64[4, n] of `Admissions`.

        Wherever the call ends, the LOGGED columns of `log` from a map's BEGIN on list exactly its
        rows that changed hands. The result gives how many ids each map turned away for want of a
        row, or None while that is not known without waiting for the device.
        """

    def launch_resets(self, resets: np.ndarray, device: torch.device) -> None:
        """Do those of `jobs.describe_resets` in one launch. Two that share a row must agree."""

    def reset_rows(self, resets: Sequence[RowReset]) -> None:
        """Describe and launch them."""

    def gather_rows(self, table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """`table[rows]`, with zeros for negative rows."""

    def scatter_rows(self, table: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
        """`table[rows] = values`, which have the table's dtype."""

    def count_requests(self, lookups: np.ndarray, bags: Bags, form: Form) -> Counted:
        """Work out the requests for `bags` of ids, on the lines that `requests` describes."""

    def unpack_requests(self, segments: np.ndarray, words: torch.Tensor, scaled: bool) -> Unpacked:
        """The requests in `words`, in the order of their `segments`."""

    def sum_rows(self, parts: np.ndarray, bags: Bags, device: torch.device) -> None:
        """Write each bag's sum."""

    def spread_sums(self, parts: np.ndarray, bags: Bags, device: torch.device) -> None:
        """Add each bag's sum to its rows, which start at zero. `Counted.write` made the `bags`."""

    def dot_rows(self, parts: np.ndarray, bags: Bags, dots: torch.Tensor) -> None:
        """Write the product of each term's row with its bag's sum."""


class SteppingBackend(Backend, Protocol):
    """One that `STEPS_ROWS`. The sums are the bags' gradients, and no two parts share a row."""

    def step_sgd(self, parts: np.ndarray, bags: Bags, rate: float) -> None: ...

    def step_adagrad(
        self, parts: np.ndarray, bags: Bags, most_terms: int, rate: float, epsilon: float
    ) -> None:
        """Step each row once, by its total gradient. No part has over `most_terms` picks."""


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
