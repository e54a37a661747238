"""A new row's weights, as a function of the seed, the table's name and the id.

They are distributed as the rows of the plain table were: by the config's `init_fn`, unless the user
has initialised the weights in another way. That way is found once, before the first step, and the
map keeps it, since nothing else is left of it in a resumed job.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..core.backends import Pool, RowReset, Uniform
from ..core.hashing import derive_key
from .distributions import UNIFORM, Distribution, fit, is_like

if TYPE_CHECKING:
    from torchrec.modules.embedding_configs import BaseEmbeddingConfig

_POOL_ROWS = 1 << 14
_MOST_VALUES = 1 << 27  # that an `init_fn` is called on


def _uniform_of(init_fn: Callable[..., Any]) -> Distribution | None:
    """That of TorchRec's default `init_fn`, a partial of `uniform_`; None for any other."""
    keywords = getattr(init_fn, "keywords", {})
    if getattr(init_fn, "func", None) is torch.nn.init.uniform_ and keywords.keys() == {"a", "b"}:
        return Distribution(UNIFORM, keywords["a"], keywords["b"])
    return None


def _float32_at_most(value: float) -> float:
    nearest = np.float32(value)
    return float(nearest if float(nearest) <= value else np.nextafter(nearest, np.float32("-inf")))


@contextmanager
def _seeded(key: int) -> Iterator[None]:
    """Seed each generator that an `init_fn` may use, and put its state back afterwards."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(key)
            random.seed(key)
            np.random.seed(key % 2**32)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


class _Recording(TorchDispatchMode):
    """What an `init_fn` does in place to a table of some height. A call does it to any other."""

    def __init__(self, shape: tuple[int, int]) -> None:
        super().__init__()
        self._shape = shape
        self._calls: list[Callable[[torch.Tensor], object]] = []

    @classmethod
    def of(cls, init_fn: Callable[..., Any], height: int, dim: int) -> "_Recording":
        table = torch.empty(height, dim, device="meta")
        with cls((height, dim)) as recording:
            init_fn(table)
        if not recording._calls:
            raise NotImplementedError("it leaves a meta tensor alone")
        return recording

    def __call__(self, table: torch.Tensor) -> None:
        for call in self._calls:
            call(table)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            if not func._schema.is_mutable or args[0].shape != self._shape:
                raise NotImplementedError(func)
            self._calls.append(lambda table: func(table, *args[1:], **(kwargs or {})))
        return func(*args, **(kwargs or {}))


class Initializer:
    """Draws uniform weights by hash. For any others, it draws whole rows from a pool."""

    def __init__(self, config: "BaseEmbeddingConfig", seed: int) -> None:
        self._config, self._key = config, derive_key(seed, f"weights of {config.name}")
        self._word: int | None = None
        self._source: Uniform | Pool
        self._reference: torch.Tensor  # on the CPU, what the source's rows are like

    def follow(self, word: int) -> None:
        """Draw from a packed `Distribution` from now on, or if `word` is 0, as the config says."""
        if word == self._word:
            return
        known = Distribution.unpacked(word) if word else _uniform_of(self._config.init_fn)
        if known is None:
            pool = self._pool_of_config()
            self._source, self._reference = Pool(self._key, pool), pool[::4].clone()
        else:
            self._source, self._reference = self._source_of(known), known.quantiles()
        self._word = word

    def word_for(self, sample: torch.Tensor, word: int) -> int:
        """What to follow, where the map has `word` and an untrained table has these rows."""
        for candidate in dict.fromkeys((word, 0)):
            self.follow(candidate)
            if is_like(sample, self._reference):
                return candidate
        if (found := fit(sample)) is None:
            raise ValueError(
                f"Table '{self._config.name}': its weights are not as its config's init_fn makes "
                "them, and neither uniform, normal nor constant, so new ids cannot start alike. "
                "Put the initialisation in init_fn, and give ids vectors of their own with "
                "write_vectors(). reset_parameters() discards these weights."
            )
        return found.packed()

    def reset(self, weight: torch.Tensor, rows: torch.Tensor, ids: torch.Tensor) -> RowReset:
        """What sets `weight[rows]` for `ids`."""
        if isinstance(pool := self._source, Pool):
            self._source = Pool(pool.key, pool.rows.to(weight))
        return RowReset(weight, rows, self._source, ids)

    def _source_of(self, known: Distribution) -> Uniform | Pool:
        if known.kind == UNIFORM:  # rounded inwards, so that no weight leaves the range
            low = -_float32_at_most(-known.first)
            span = _float32_at_most(max(_float32_at_most(known.second) - low, 0.0))
            return Uniform(self._key, low, span)
        normal = partial(torch.nn.init.normal_, mean=known.first, std=known.second)
        return Pool(self._key, self._draw(normal, _POOL_ROWS))

    def _pool_of_config(self) -> torch.Tensor:
        """Rows as `init_fn` makes them in a table of this height."""
        init_fn, height = self._config.init_fn, self._config.num_embeddings
        try:
            pool = self._draw(init_fn, _POOL_ROWS)
        except RuntimeError as error:
            raise ValueError(
                f"Table '{self._config.name}': its init_fn must take a tensor of any height, since "
                f"ids have no fixed rows. Set ids' vectors with write_vectors(). ({error})"
            ) from error
        most = max(_MOST_VALUES // self._config.embedding_dim, 4 * _POOL_ROWS)
        tried = self._draw(init_fn, min(height, most))
        shared = min(height, _POOL_ROWS) // 2
        # If the height does not matter, tables of any size give an id the same weights.
        if tried[:shared].equal(pool[:shared]):
            return pool
        if height <= most:
            own = tried if height >= _POOL_ROWS else self._draw(init_fn, height, _POOL_ROWS)
            return own[torch.arange(_POOL_ROWS, device="cpu") * len(own) // _POOL_ROWS]
        if is_like(tried[:_POOL_ROWS], pool):
            return pool
        with suppress(Exception):  # the user's code can raise anything on a tensor with no memory
            return self._draw(
                _Recording.of(init_fn, height, self._config.embedding_dim), _POOL_ROWS
            )
        raise ValueError(
            f"Table '{self._config.name}': its init_fn depends on the table's height, and "
            f"{height:,} rows are too many to call it on. Give it the scale as a number, as in "
            "init_fn=functools.partial(torch.nn.init.normal_, std=0.01)."
        )

    def _draw(self, init_fn: Callable[..., Any], height: int, least: int = 1) -> torch.Tensor:
        """The rows of as many tables of this `height` as it takes to have `least`."""
        shape = (-(-least // height), height, self._config.embedding_dim)
        tables = torch.zeros(shape, dtype=torch.float32, device="cpu")
        with _seeded(self._key), torch.no_grad():
            for table in tables:
                if getattr(result := init_fn(table), "shape", None) == table.shape:
                    table.copy_(result)
        return tables.flatten(0, 1)
