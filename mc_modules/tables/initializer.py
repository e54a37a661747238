"""A new row's weights, as a function of the seed, the table's name and the id."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..core.backends import Pool, RowReset, Uniform
from ..core.hashing import derive_key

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
        key = derive_key(seed, f"weights of {name}")
        self._source: Uniform | Pool
        if (bounds := _uniform_range(init_fn)) is not None:
            # Rounded inwards, so that no weight leaves the range.
            low = -_float32_at_most(-bounds[0])
            span = _float32_at_most(max(_float32_at_most(bounds[1]) - low, 0.0))
            self._source = Uniform(key, low, span)
            return
        pool = torch.zeros(_POOL_ROWS, dim, dtype=torch.float32, device="cpu")
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(key)
            result = init_fn(pool)
        is_returned = getattr(result, "shape", None) == pool.shape
        self._source = Pool(key, (result if is_returned else pool).detach().contiguous())

    def reset(self, weight: torch.Tensor, rows: torch.Tensor, ids: torch.Tensor) -> RowReset:
        """What sets `weight[rows]` for `ids`."""
        if isinstance(pool := self._source, Pool):
            self._source = Pool(pool.key, pool.rows.to(weight))
        return RowReset(weight, rows, self._source, ids)
