"""Resets, gathers and scatters rows of embedding tables or of optimizer state.

A program takes a tile: up to COLUMNS elements of each of ROWS entries of `rows`. The kernels that
write the table leave a tile of negative rows at once, since most of an admission log is padding.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from .. import jobs
from ..bags import edges_of
from ..jobs import RowReset
from .blocks import any_of, blocks_for, last_at_most, widen
from .constants import GOLDEN
from .devices import launching_on, upload
from .job import tensor_at
from .probe import mix

_TILE = 2048
_MAX_TILE_ROWS = 256

# A reset in a job: its line, then its first program. One kernel serves all widths, so a program
# walks its rows a tile at a time.
_TENSOR, _WIDTH, _WORD_BYTES, _ROWS, _IDS, _COUNT = map(tl.constexpr, range(jobs.KIND))
_KIND, _KEY, _FIRST, _SECOND = map(tl.constexpr, range(jobs.KIND, jobs.RESET_FIELDS))
_FIRST_PROGRAM, _RESET_FIELDS = map(tl.constexpr, (jobs.RESET_FIELDS, jobs.RESET_FIELDS + 1))
_CONSTANT, _POOL, _FLOAT16, _BFLOAT16, _FLOAT32 = map(tl.constexpr, range(jobs.FLOAT64))
_RESET_ROWS, _RESET_COLUMNS = tl.constexpr(32), tl.constexpr(32)


@triton.jit
def _tile(
    rows: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's indices into `rows`, those rows or -1, and its columns, all 64-bit."""
    program = widen(tl.program_id(0))
    index = program // ((WIDTH + COLUMNS - 1) // COLUMNS) * ROWS + tl.arange(0, ROWS)
    columns = program % ((WIDTH + COLUMNS - 1) // COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    return index, widen(tl.load(rows + index, index < count, other=-1)), columns[None, :]


@triton.jit
def _bfloat16_bits(value: tl.tensor) -> tl.tensor:
    """Rounds to nearest, ties to even. A cast does so on a GPU, but the interpreter truncates."""
    bits = value.to(tl.uint32, bitcast=True)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16)


@triton.jit
def _uniform_words(reset: tl.tensor, streams: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The bits of the drawn values in the tensor's dtype."""
    low = tl.load(reset + _FIRST).to(tl.float64, bitcast=True)
    span = tl.load(reset + _SECOND).to(tl.float64, bitcast=True)
    bits = mix(streams + columns.to(tl.uint64) * GOLDEN)
    fraction = (bits >> 40).to(tl.int32).to(tl.float64) * (1.0 / (1 << 24))
    value, kind = (fraction * span + low).to(tl.float32), tl.load(reset + _KIND)
    if kind == _FLOAT32:
        words = value.to(tl.int32, bitcast=True).to(tl.int64)
    elif kind == _FLOAT16:
        words = value.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int64)
    elif kind == _BFLOAT16:
        words = _bfloat16_bits(value).to(tl.int64)
    else:
        words = value.to(tl.float64).to(tl.int64, bitcast=True)
    return words


@triton.jit
def _reset_tiles(reset: tl.tensor, row: tl.tensor, streams: tl.tensor, WORD: tl.constexpr) -> None:
    kind, width = tl.load(reset + _KIND), widen(tl.load(reset + _WIDTH))
    start = widen(kind) * 0
    while start < width:
        columns = start + tl.arange(0, _RESET_COLUMNS)[None, :]
        at, mask = tensor_at(reset + _TENSOR, WORD) + (row * width + columns), row >= 0
        mask &= columns < width
        if kind == _CONSTANT:
            tl.store(at, tl.load(reset + _FIRST).to(WORD), mask)
        elif kind == _POOL:
            picks = streams.to(tl.int64) & tl.load(reset + _SECOND)
            pool = tensor_at(reset + _FIRST, WORD)
            tl.store(at, tl.load(pool + (picks * width + columns), mask, other=0), mask)
        else:
            tl.store(at, _uniform_words(reset, streams, columns).to(WORD), mask)
        start += _RESET_COLUMNS


@triton.jit(do_not_specialize=["resets"])
def _reset_kernel(job: tl.tensor, resets: tl.int64) -> None:
    """No race: a row that is listed twice gets the same values, and pools are only read."""
    program = widen(tl.program_id(0))
    reset = job + last_at_most(job + _FIRST_PROGRAM, resets, program, _RESET_FIELDS) * _RESET_FIELDS
    index = (program - tl.load(reset + _FIRST_PROGRAM)) * _RESET_ROWS + tl.arange(0, _RESET_ROWS)
    listed = index < tl.load(reset + _COUNT)
    row = widen(tl.load(tensor_at(reset + _ROWS, tl.int64) + index, listed, other=-1))
    if any_of(row >= 0):
        ids = tl.load(tensor_at(reset + _IDS, tl.int64) + index, row >= 0, other=0)
        streams = mix((ids ^ tl.load(reset + _KEY)).to(tl.uint64))[:, None]
        word_bytes = tl.load(reset + _WORD_BYTES)
        if word_bytes == 4:
            _reset_tiles(reset, row[:, None], streams, tl.int32)
        elif word_bytes == 2:
            _reset_tiles(reset, row[:, None], streams, tl.int16)
        elif word_bytes == 8:
            _reset_tiles(reset, row[:, None], streams, tl.int64)
        else:
            _reset_tiles(reset, row[:, None], streams, tl.int8)


@triton.jit(do_not_specialize=["rows", "count"])
def _gather_kernel(
    table: tl.tensor,
    rows: tl.tensor,
    count: tl.int64,
    values: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """No race: the table is only read, and a program writes its own tile of `values`."""
    index, row, columns = _tile(rows, count, WIDTH, ROWS, COLUMNS)
    mask = (index[:, None] < count) & (columns < WIDTH)
    words = tl.load(table + (row[:, None] * WIDTH + columns), mask & (row[:, None] >= 0), other=0)
    tl.store(values + (index[:, None] * WIDTH + columns), words, mask)


@triton.jit(do_not_specialize=["rows", "count"])
def _scatter_kernel(
    table: tl.tensor,
    rows: tl.tensor,
    count: tl.int64,
    values: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """No race: the rows are distinct, so tiles do not overlap."""
    index, row, columns = _tile(rows, count, WIDTH, ROWS, COLUMNS)
    if any_of(row >= 0):
        mask = (row[:, None] >= 0) & (columns < WIDTH)
        words = tl.load(values + (index[:, None] * WIDTH + columns), mask, other=0)
        tl.store(table + (row[:, None] * WIDTH + columns), words, mask)


def _as_words(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view(jobs.WORDS[tensor.itemsize])


def _launch(kernel: Any, table: torch.Tensor, rows: torch.Tensor, *args: object) -> None:
    count, width = rows.numel(), math.prod(table.shape[1:])
    if count and width:
        columns = min(1 << (width - 1).bit_length(), _TILE)
        tile_rows = min(_TILE // columns, _MAX_TILE_ROWS)
        grid = (blocks_for(count, tile_rows) * blocks_for(width, columns),)
        with launching_on(rows.device):
            kernel[grid](table, rows, count, *args, width, tile_rows, columns)


def launch_resets(resets: np.ndarray, device: torch.device) -> None:
    programs = edges_of(-(-resets[:, jobs.COUNT] // _RESET_ROWS.value))
    if programs[-1]:
        with launching_on(device):
            job = upload(np.column_stack([resets, programs[:-1]]), device)
            _reset_kernel[(int(programs[-1]),)](job, len(resets))


def reset_rows(resets: Sequence[RowReset]) -> None:
    if resets:
        launch_resets(jobs.describe_resets(resets), resets[0].rows.device)


def gather_rows(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    values = table.new_empty((len(rows), *table.shape[1:]))
    _launch(_gather_kernel, _as_words(table), rows, _as_words(values))
    return values


def scatter_rows(table: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
    _launch(_scatter_kernel, _as_words(table), rows, _as_words(values))
