"""What a launch is told of each map and of each tensor whose rows it resets: a line of int64.

Lines hold addresses, so whoever keeps them also makes sure that those tensors are still there. A
step copies them and fills in a few columns, which costs the same for any number of tables.
"""

import math
import struct
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from .policies import Rules

# A map: addresses, layout, rules, its share of the batch, and two results.
TAGS, IDS, USES, HISTORY, CLOCK, COUNTERS, STARTS = range(7)
PARTITIONS, FIRST_PARTITION, LOCAL_PARTITIONS = range(7, 10)
RANKING, HOLD, SIGHTINGS, THRESHOLD, KEY, CONTESTS = range(10, 16)
BEGIN, END, LOGGED, OVERFLOWED = range(16, 20)
MAP_FIELDS = 20

# A reset: a tensor, a list of its rows and of their ids, and what they get. The two arguments of
# that are a word; a pool and its last row; or `low` and `span`.
TENSOR, WIDTH, WORD_BYTES, ROWS, ROW_IDS, COUNT, KIND, SOURCE_KEY, FIRST, SECOND = range(10)
RESET_FIELDS = 10
CONSTANT, POOL, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = range(6)
_UNIFORM_KINDS = {
    torch.float16: FLOAT16,
    torch.bfloat16: BFLOAT16,
    torch.float32: FLOAT32,
    torch.float64: FLOAT64,
}
# Elements are moved as integers, which keeps every bit and serves every dtype.
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class MapState(NamedTuple):
    """What a kernel needs of one map, or of the consecutive partitions that one rank holds."""

    tags: torch.Tensor
    ids: torch.Tensor
    uses: torch.Tensor
    history: torch.Tensor
    clock: torch.Tensor
    counters: torch.Tensor
    starts: torch.Tensor  # see layout.local_starts
    num_partitions: int  # of the whole table
    first_partition: int
    rules: Rules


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


def describe_maps(maps: Sequence[MapState], bounds: Sequence[int] | None = None) -> np.ndarray:
    """The lines on which `maps[t]` takes the ids from `bounds[t]` to `bounds[t + 1]`."""
    lines = [
        (
            *map(torch.Tensor.data_ptr, state[:7]),
            *(state.num_partitions, state.first_partition, len(state.starts) - 1, *state.rules),
            *(bounds[t : t + 2] if bounds else (0, 0)),
            *(0, 0),
        )
        for t, state in enumerate(maps)
    ]
    return np.array(lines, np.int64).reshape(-1, MAP_FIELDS)


def describe_resets(resets: Sequence[RowReset]) -> np.ndarray:
    lines = [
        (
            *(tensor.data_ptr(), math.prod(tensor.shape[1:]), tensor.itemsize),
            *(rows.data_ptr(), (rows if ids is None else ids).data_ptr(), len(rows)),
            *_describe_source(source, tensor.dtype),
        )
        for tensor, rows, source, ids in resets
    ]
    return np.array(lines, np.int64).reshape(-1, RESET_FIELDS)


def describe_zeroing(tensors: Sequence[torch.Tensor]) -> np.ndarray:
    """Resets to zero of matrices, with no rows listed yet."""
    lines = np.zeros((len(tensors), RESET_FIELDS), np.int64)
    lines[:, TENSOR] = list(map(torch.Tensor.data_ptr, tensors))
    lines[:, WIDTH] = list(map(torch.Tensor.size, tensors, [1] * len(tensors)))
    lines[:, WORD_BYTES] = list(map(torch.Tensor.element_size, tensors))
    return lines


def _describe_source(source: float | Uniform | Pool, dtype: torch.dtype) -> tuple[int, ...]:
    if isinstance(source, Pool):
        return POOL, source.key, source.rows.data_ptr(), len(source.rows) - 1
    if isinstance(source, Uniform):
        bits = struct.unpack("qq", struct.pack("dd", source.low, source.span))
        return _UNIFORM_KINDS[dtype], source.key, *bits
    return CONSTANT, 0, _word_of(source, dtype), 0


@cache
def _word_of(value: float, dtype: torch.dtype) -> int:
    return int(torch.full((1,), value, dtype=dtype, device="cpu").view(WORDS[dtype.itemsize]))
