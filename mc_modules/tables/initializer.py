"""A new row's weights, as a function of the seed, the table's name and the id.

They are distributed as the rows of the plain table were: by the config's `init_fn`, unless the user
has initialised the weights in another way. That way is found once, before the first step, and the
map keeps it, since nothing else is left of it in a resumed job.
"""

import math
import random
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..core.backends import Pool, RowReset, Uniform
from ..core.hashing import derive_key

if TYPE_CHECKING:
    from torchrec.modules.embedding_configs import BaseEmbeddingConfig

_POOL_ROWS = 1 << 14
_MOST_VALUES = 1 << 27  # that an `init_fn` is called on
_UNIFORM, _NORMAL = 1, 2
_QUANTILES = 4096
# Kolmogorov and Smirnov's statistic passes this by chance once in thirty million tries.
_CRITICAL = 3.0
_LEAST_GAP = 0.02  # one that rounding to 16 bits, or clipping a normal's tails, does not make

InitFn = Callable[[torch.Tensor], torch.Tensor | None]


class Distribution(NamedTuple):
    """Uniform from `first` to `second`, or normal with that mean and deviation."""

    kind: int
    first: float
    second: float

    def packed(self) -> int:
        """An int64 that is never 0: the two as float32, with the kind in the lowest two bits."""
        return struct.unpack("<q", struct.pack("<ff", *self[1:]))[0] & ~3 | self.kind

    @classmethod
    def unpacked(cls, word: int) -> "Distribution":
        numbers = struct.unpack("<ff", struct.pack("<q", word & ~3))
        return cls(word & 3, *(float(f"{number:.6g}") for number in numbers))

    def quantiles(self) -> torch.Tensor:
        """[n, 1]: evenly spread values, which stand for any number of independent columns."""
        places = torch.arange(_QUANTILES, dtype=torch.float64, device="cpu")
        even = (places[:, None] + 0.5) / _QUANTILES
        if self.kind == _UNIFORM:
            return self.first + (self.second - self.first) * even
        return self.first + self.second * torch.special.ndtri(even)


def _is_like(sample: torch.Tensor, reference: torch.Tensor) -> bool:
    """Whether the rows of `sample` could be drawn as those of `reference` were."""
    sample, reference = sample.float(), reference.to(sample.dtype).float()
    if not sample.isfinite().all():
        return False
    if reference.shape[1] == 1:
        ours, theirs = sample, reference
    else:  # its columns may depend on each other, so a row counts once: by its spread, rounded
        spreads = ((rows - reference.mean(0)).abs().mean(1) for rows in (sample, reference))
        ours, theirs = (spread.bfloat16().float() for spread in spreads)
    return _agree(ours.view(1, -1), theirs.view(1, -1)) and _agree(
        sample.t(), reference.t().expand(sample.shape[1], -1)
    )


def _agree(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Kolmogorov and Smirnov's test, of each line of one against that line of the other."""
    ours, theirs = ours.contiguous().sort().values, theirs.contiguous().sort().values
    gap = 0.0
    for right in (False, True):
        below = [
            torch.searchsorted(own, ours, right=right) / own.shape[1] for own in (ours, theirs)
        ]
        gap = max(gap, float((below[0] - below[1]).abs().max()))
    return gap <= max(_CRITICAL * math.sqrt(1 / ours.shape[1] + 1 / theirs.shape[1]), _LEAST_GAP)


def _fit(sample: torch.Tensor) -> Distribution | None:
    """The likelier of a uniform and a normal distribution for `sample`, unless neither has it.

    Its numbers are the roundest that the sample allows, so that the draw seldom changes them.
    """
    values, count = sample.double(), sample.numel()
    if not values.isfinite().all():
        return None
    low, high = float(values.min()), float(values.max())
    mean, deviation = float(values.mean()), float(values.std(correction=0))
    rounding = torch.finfo(sample.dtype).eps * max(-low, high)
    if high - low <= deviation * math.sqrt(2 * math.pi * math.e) or high == low:
        error = min(8 / count, 0.1) * (high - low) + rounding
        found = Distribution(_UNIFORM, _roundest(low, error), _roundest(high, error))
    else:
        error = min(3 / math.sqrt(count), 0.1) * deviation
        found = Distribution(
            _NORMAL, _roundest(mean, error + rounding), _roundest(deviation, error)
        )
    found = Distribution.unpacked(found.packed())
    return found if low == high or _is_like(sample, found.quantiles()) else None


def _roundest(value: float, error: float) -> float:
    """The number with the fewest digits within `error` of `value`."""
    candidates = (0.0, *(float(f"{value:.{digits}g}") for digits in range(1, 7)))
    return next((each for each in candidates if abs(each - value) <= error), value)


def _uniform_of(init_fn: InitFn) -> Distribution | None:
    """That of TorchRec's default `init_fn`, a partial of `uniform_`; None for any other."""
    keywords = getattr(init_fn, "keywords", {})
    if getattr(init_fn, "func", None) is torch.nn.init.uniform_ and keywords.keys() == {"a", "b"}:
        return Distribution(_UNIFORM, keywords["a"], keywords["b"])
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
    def of(cls, init_fn: InitFn, height: int, dim: int) -> "_Recording":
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
            if _is_like(sample, self._reference):
                return candidate
        if (found := _fit(sample)) is None:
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
        if known.kind == _UNIFORM:  # rounded inwards, so that no weight leaves the range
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
        if _is_like(tried[:_POOL_ROWS], pool):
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

    def _draw(self, init_fn: InitFn, height: int, least: int = 1) -> torch.Tensor:
        """The rows of as many tables of this `height` as it takes to have `least`."""
        shape = (-(-least // height), height, self._config.embedding_dim)
        tables = torch.zeros(shape, dtype=torch.float32, device="cpu")
        with _seeded(self._key), torch.no_grad():
            for table in tables:
                result = init_fn(table)
                if result is not None and getattr(result, "shape", None) == table.shape:
                    table.copy_(result)
        return tables.flatten(0, 1)
