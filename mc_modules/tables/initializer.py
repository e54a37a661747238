"""A new row's weights, as a function of the seed, the table's name and the id."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..core.backends import Backend
from ..core.hashing import derive_key, mix

_POOL_ROWS = 1 << 14


def _uniform_range(init_fn: Callable[..., Any]) -> tuple[float, float] | None:
    """The range of TorchRec's default `init_fn`, a partial of `uniform_`; None for any other."""
    keywords = getattr(init_fn, "keywords", {})
    if getattr(init_fn, "func", None) is torch.nn.init.uniform_ and keywords.keys() == {"a", "b"}:
        return keywords["a"], keywords["b"]
    return None


def _float32_at_most(value: float) -> float:
    nearest = np.float32(value)
    return float(nearest if float(nearest) <= value else np.nextafter(nearest, np.float32("-inf")))


class Initializer:
    """Draws uniform weights by hash. With a custom `init_fn`, it draws whole rows from a pool."""

    def __init__(self, name: str, dim: int, init_fn: Callable[..., Any], seed: int) -> None:
        self._key = derive_key(seed, f"weights of {name}")
        self._pool: torch.Tensor | None = None
        if (bounds := _uniform_range(init_fn)) is not None:
            # Rounded inwards, so that no weight leaves the range.
            self._low = -_float32_at_most(-bounds[0])
            self._span = _float32_at_most(max(_float32_at_most(bounds[1]) - self._low, 0.0))
            return
        pool = torch.zeros(_POOL_ROWS, dim, dtype=torch.float32, device="cpu")
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(self._key)
            result = init_fn(pool)
        self._pool = result if getattr(result, "shape", None) == pool.shape else pool

    def write(
        self, kernels: Backend, weight: torch.Tensor, rows: torch.Tensor, ids: torch.Tensor
    ) -> None:
        """Set `weight[rows]` for `ids`."""
        if self._pool is None:
            kernels.init_rows(weight, rows, ids, self._key, self._low, self._span)
            return
        if (self._pool.device, self._pool.dtype) != (weight.device, weight.dtype):
            self._pool = self._pool.to(weight)
        kernels.scatter_rows(weight, rows, self._pool[mix(ids ^ self._key) & (_POOL_ROWS - 1)])
