"""Initialises, fills, gathers and scatters rows of an embedding table or of optimizer state.

A program takes a tile: up to COLUMNS elements of each of ROWS entries of `rows`. The kernels that
write the table leave a tile of negative rows at once, since most of an admission log is padding.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from .blocks import any_of, blocks_for, widen
from .constants import GOLDEN
from .devices import launching_on
from .probe import mix

_TILE = 2048
_MAX_TILE_ROWS = 256
# Copies move elements as integers, which keeps every bit and serves every dtype.
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_INITIALISED_IN_PLACE = (torch.float32, torch.float16, torch.bfloat16)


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


@triton.jit(do_not_specialize=["rows", "count", "ids", "key"])
def _init_kernel(
    table: tl.tensor,
    rows: tl.tensor,
    count: tl.int64,
    ids: tl.tensor,
    key: tl.int64,
    low: tl.float32,
    span: tl.float32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """No race: the rows are distinct, so tiles do not overlap."""
    index, row, columns = _tile(rows, count, WIDTH, ROWS, COLUMNS)
    if any_of(row >= 0):
        stream = mix((tl.load(ids + index, row >= 0, other=0) ^ key).to(tl.uint64))
        bits = mix(stream[:, None] + columns.to(tl.uint64) * GOLDEN)
        fraction = (bits >> 40).to(tl.int32).to(tl.float64) * (1.0 / (1 << 24))
        value = (fraction * tl.cast(span, tl.float64) + tl.cast(low, tl.float64)).to(tl.float32)
        if table.dtype.element_ty == tl.bfloat16:
            value = _bfloat16_bits(value).to(tl.bfloat16, bitcast=True)
        mask = (row[:, None] >= 0) & (columns < WIDTH)
        tl.store(table + (row[:, None] * WIDTH + columns), value, mask)


@triton.jit(do_not_specialize=["rows", "count", "word"])
def _fill_kernel(
    table: tl.tensor,
    rows: tl.tensor,
    count: tl.int64,
    word: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """No race: the rows are distinct, so tiles do not overlap."""
    _, row, columns = _tile(rows, count, WIDTH, ROWS, COLUMNS)
    if any_of(row >= 0):
        mask = (row[:, None] >= 0) & (columns < WIDTH)
        tl.store(table + (row[:, None] * WIDTH + columns), word, mask)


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
    return tensor.detach().view(_WORDS[tensor.itemsize])


def _launch(kernel: Any, table: torch.Tensor, rows: torch.Tensor, *args: object) -> None:
    count, width = rows.numel(), math.prod(table.shape[1:])
    if count and width:
        columns = min(1 << (width - 1).bit_length(), _TILE)
        tile_rows = min(_TILE // columns, _MAX_TILE_ROWS)
        grid = (blocks_for(count, tile_rows) * blocks_for(width, columns),)
        with launching_on(rows.device):
            kernel[grid](table, rows, count, *args, width, tile_rows, columns)


def init_rows(
    table: torch.Tensor, rows: torch.Tensor, ids: torch.Tensor, key: int, low: float, span: float
) -> None:
    if table.dtype in _INITIALISED_IN_PLACE:
        _launch(_init_kernel, table.detach(), rows, ids, key, float(low), float(span))
    else:
        values = table.new_empty((len(rows), table.shape[1]), dtype=torch.float32)
        init_rows(values, torch.arange(len(rows), device=rows.device), ids, key, low, span)
        scatter_rows(table, rows, values.to(table.dtype))


def fill_rows(table: torch.Tensor, rows: torch.Tensor, value: float) -> None:
    word = _as_words(torch.full((1,), value, dtype=table.dtype, device="cpu")).item()
    _launch(_fill_kernel, _as_words(table), rows, word)


def gather_rows(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    values = table.new_empty((len(rows), *table.shape[1:]))
    _launch(_gather_kernel, _as_words(table), rows, _as_words(values))
    return values


def scatter_rows(table: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
    _launch(_scatter_kernel, _as_words(table), rows, _as_words(values))
