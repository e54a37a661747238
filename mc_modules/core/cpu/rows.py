"""Resets, gathers and scatters rows of embedding tables or of optimizer state."""

from collections.abc import Sequence

import numpy as np
import torch
from numba import float32, float64, int16, int32, int64, uint8

from .. import jobs
from ..jobs import RowReset
from . import probe
from .intrinsics import (
    address_of,
    advance,
    copy_bytes,
    pointer,
    prefetch,
    shift_right,
    wrapping_add,
    wrapping_multiply,
)
from .launch import ARGS, Kernel, Pointer, inlined, next_task, threads_for

_RESETS, _PIECES = range(ARGS, ARGS + 2)
_TABLE, _ROW_BYTES, _ROWS, _WIDE_ROWS, _COUNT, _VALUES, _GATHER = range(ARGS, ARGS + 7)
_AHEAD = 8


@inlined
def _address(base: int, index: int, size: int, word: int) -> int:
    """That of line `index`, where each has `size` elements of `word` bytes."""
    return base + index * size * word


@inlined
def _prefetch_row(table: int, row: int, size: int) -> None:
    for line in range(0, min(size, 512), 64):
        prefetch(pointer(table, uint8), max(row, 0) * size + line)


@inlined
def _draw(reset: Pointer, stream: int, column: int) -> float:
    low, span = np.int64(reset[jobs.FIRST]), np.int64(reset[jobs.SECOND])
    bits = probe.mix(wrapping_add(stream, wrapping_multiply(column, probe.GOLDEN)))
    unit = span.view(np.float64) / 2**24
    return float32(low.view(np.float64) + unit * float64(int32(shift_right(bits, 40))))


@inlined
def _rounded(bits: int, dropped: int) -> int:
    """`bits >> dropped`, to nearest with ties to even."""
    return (bits + (1 << dropped - 1) - 1 + (bits >> dropped & 1)) >> dropped


@inlined
def _narrow_bits(value: float, kind: int) -> int:
    """Numba has no 16-bit floats."""
    bits = int64(np.float32(value).view(np.uint32))
    if kind == jobs.BFLOAT16:
        return _rounded(bits, 16)
    sign, exponent = bits >> 16 & 0x8000, (bits >> 23 & 0xFF) - 112
    if exponent > 0:
        return sign | min(_rounded(exponent << 23 | bits & 0x7FFFFF, 13), 0x7C00)
    return sign | _rounded(1 << 23 | bits & 0x7FFFFF, min(14 - exponent, 32))


@inlined
def _reset_row(reset: Pointer, address: int, id_: int) -> None:
    kind, width, word = reset[jobs.KIND], reset[jobs.WIDTH], reset[jobs.WORD_BYTES]
    stream = probe.mix(id_ ^ reset[jobs.SOURCE_KEY])
    if kind == jobs.FLOAT32:
        for j in range(width):
            pointer(address, float32)[j] = _draw(reset, stream, j)
    elif kind == jobs.CONSTANT and word == 4:
        for j in range(width):
            pointer(address, int32)[j] = reset[jobs.FIRST]
    elif kind == jobs.CONSTANT:
        value = pointer(address_of(advance(reset, jobs.FIRST)), uint8)
        for j in range(width * word):
            pointer(address, uint8)[j] = value[j & (word - 1)]
    elif kind == jobs.POOL:
        picked = reset[jobs.FIRST] + (stream & reset[jobs.SECOND]) * width * word
        copy_bytes(pointer(address, uint8), pointer(picked, uint8), width * word)
    elif kind == jobs.FLOAT64:
        for j in range(width):
            pointer(address, float64)[j] = _draw(reset, stream, j)
    else:
        for j in range(width):
            pointer(address, int16)[j] = _narrow_bits(_draw(reset, stream, j), kind)


@Kernel
def _reset_kernel(job: Pointer) -> None:
    pieces = job[_PIECES]
    while True:
        task = next_task(job)
        if task < 0:
            return
        reset = advance(pointer(job[_RESETS], int64), task // pieces * jobs.RESET_FIELDS)
        rows, count, piece = pointer(reset[jobs.ROWS], int64), reset[jobs.COUNT], task % pieces
        table, size = reset[jobs.TENSOR], reset[jobs.WIDTH] * reset[jobs.WORD_BYTES]
        for i in range(count * piece // pieces, count * (piece + 1) // pieces):
            _prefetch_row(table, rows[min(i + _AHEAD, count - 1)], size)
            if rows[i] >= 0:
                address = _address(table, rows[i], reset[jobs.WIDTH], reset[jobs.WORD_BYTES])
                _reset_row(reset, address, pointer(reset[jobs.ROW_IDS], int64)[i])


@inlined
def _row(job: Pointer, index: int) -> int:
    if job[_WIDE_ROWS]:
        return pointer(job[_ROWS], int64)[index]
    return int64(pointer(job[_ROWS], int32)[index])


@Kernel
def _copy_kernel(job: Pointer) -> None:
    table, size, count = job[_TABLE], job[_ROW_BYTES], job[_COUNT]
    while True:
        task = next_task(job)
        if task < 0:
            return
        for i in range(count * task // job[1], count * (task + 1) // job[1]):
            _prefetch_row(table, _row(job, min(i + _AHEAD, count - 1)), size)
            row, other = _row(job, i), pointer(_address(job[_VALUES], i, size, 1), uint8)
            if row >= 0 and job[_GATHER]:
                copy_bytes(other, pointer(_address(table, row, size, 1), uint8), size)
            elif row >= 0:
                copy_bytes(pointer(_address(table, row, size, 1), uint8), other, size)
            elif job[_GATHER]:
                for j in range(size):
                    other[j] = 0


def launch_resets(resets: np.ndarray, device: torch.device) -> None:
    if total := int(resets[:, jobs.COUNT].sum()):
        threads = threads_for(4 * total)
        _reset_kernel((resets.ctypes.data, threads), len(resets) * threads, threads)


def reset_rows(resets: Sequence[RowReset]) -> None:
    launch_resets(jobs.describe_resets(resets), torch.device("cpu"))


def _copy(table: torch.Tensor, rows: torch.Tensor, values: torch.Tensor, gather: bool) -> None:
    threads, row_bytes = threads_for(4 * rows.numel()), table.nbytes // max(len(table), 1)
    listed = table.data_ptr(), row_bytes, rows.data_ptr(), rows.itemsize == 8, rows.numel()
    _copy_kernel((*listed, values.data_ptr(), gather), threads, threads)


def gather_rows(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    values = table.new_empty((len(rows), *table.shape[1:]))
    _copy(table, rows, values, gather=True)
    return values


def scatter_rows(table: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
    _copy(table, rows, values, gather=False)
