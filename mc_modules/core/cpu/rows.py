"""Initialises, fills, gathers and scatters rows of an embedding table or of optimizer state."""

import struct
from functools import lru_cache

import numpy as np
import torch
from numba import float32, float64, int32, int64, uint8

from . import probe
from .intrinsics import (
    advance,
    copy_bytes,
    pointer,
    prefetch,
    shift_right,
    wrapping_add,
    wrapping_multiply,
)
from .launch import ARGS, Kernel, Pointer, inlined, next_task, threads_for

_TABLE, _ROW_BYTES, _ROWS, _WIDE_ROWS, _COUNT, _OTHER = range(ARGS, ARGS + 6)
_KEY, _LOW, _SPAN = range(_OTHER + 1, _OTHER + 4)
_OTHER_STRIDE, _GATHER = range(_OTHER + 1, _OTHER + 3)
_AHEAD = 8


@inlined
def _row(job: Pointer, index: int) -> int:
    if job[_WIDE_ROWS]:
        return pointer(job[_ROWS], int64)[index]
    return int64(pointer(job[_ROWS], int32)[index])


@inlined
def _row_address(job: Pointer, index: int) -> int:
    """The address of the `index`-th row, or 0 to skip it. Prefetches a later row."""
    size = job[_ROW_BYTES]
    later = max(_row(job, min(index + _AHEAD, job[_COUNT] - 1)), 0) * size
    for line in range(0, min(size, 512), 64):
        prefetch(pointer(job[_TABLE], uint8), later + line)
    row = _row(job, index)
    return job[_TABLE] + row * size if row >= 0 else 0


@inlined
def _share(job: Pointer, task: int) -> tuple[int, int]:
    return job[_COUNT] * task // job[1], job[_COUNT] * (task + 1) // job[1]


@Kernel
def _init_kernel(job: Pointer) -> None:
    ids, width = pointer(job[_OTHER], int64), job[_ROW_BYTES] // 4
    low = np.int64(job[_LOW]).view(np.float64)
    unit = np.int64(job[_SPAN]).view(np.float64) / 2**24
    while True:
        task = next_task(job)
        if task < 0:
            return
        begin, end = _share(job, task)
        for i in range(begin, end):
            address = _row_address(job, i)
            if address:
                row, stream = pointer(address, float32), probe.mix(ids[i] ^ job[_KEY])
                for j in range(width):
                    bits = probe.mix(wrapping_add(stream, wrapping_multiply(j, probe.GOLDEN)))
                    row[j] = low + unit * float64(int32(shift_right(bits, 40)))


@Kernel
def _copy_kernel(job: Pointer) -> None:
    while True:
        task = next_task(job)
        if task < 0:
            return
        begin, end = _share(job, task)
        for i in range(begin, end):
            other = advance(pointer(job[_OTHER], uint8), i * job[_OTHER_STRIDE])
            address = _row_address(job, i)
            if address and job[_GATHER]:
                copy_bytes(other, pointer(address, uint8), job[_ROW_BYTES])
            elif address:
                copy_bytes(pointer(address, uint8), other, job[_ROW_BYTES])
            elif job[_GATHER]:
                for j in range(job[_ROW_BYTES]):
                    other[j] = 0


def _row_bytes(table: torch.Tensor) -> int:
    return table.nbytes // max(table.shape[0], 1)


def _launch(kernel: Kernel, table: torch.Tensor, rows: torch.Tensor, *args: int) -> None:
    count = rows.numel()
    threads = threads_for(4 * count)
    common = (table.data_ptr(), _row_bytes(table), rows.data_ptr(), rows.itemsize == 8, count)
    kernel((*common, *args), threads, threads)


def init_rows(
    table: torch.Tensor, rows: torch.Tensor, ids: torch.Tensor, key: int, low: float, span: float
) -> None:
    if table.dtype == torch.float32:
        bits = struct.unpack("qq", struct.pack("dd", low, span))
        _launch(_init_kernel, table, rows, ids.data_ptr(), key, *bits)
    else:  # Numba has no 16-bit floats
        values = table.new_empty((len(rows), table.shape[1]), dtype=torch.float32)
        init_rows(values, torch.arange(len(rows), device="cpu"), ids, key, low, span)
        scatter_rows(table, rows, values.to(table.dtype))


@lru_cache(maxsize=256)
def _constant_row(row_bytes: int, dtype: torch.dtype, value: float) -> torch.Tensor:
    return torch.full((row_bytes // dtype.itemsize,), value, dtype=dtype, device="cpu")


def fill_rows(table: torch.Tensor, rows: torch.Tensor, value: float) -> None:
    row = _constant_row(_row_bytes(table), table.dtype, value)
    _launch(_copy_kernel, table, rows, row.data_ptr(), 0, False)


def gather_rows(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    values = table.new_empty((len(rows), *table.shape[1:]))
    _launch(_copy_kernel, table, rows, values.data_ptr(), _row_bytes(table), True)
    return values


def scatter_rows(table: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
    _launch(_copy_kernel, table, rows, values.data_ptr(), _row_bytes(table), False)
