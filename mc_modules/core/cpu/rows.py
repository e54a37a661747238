"""Resets, gathers and scatters rows of embedding tables or of optimizer state."""

import struct
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from numba import float32, float64, int32, int64, uint8

from ..backends import Pool, RowReset, Uniform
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

# A list of a tensor's rows in a job. What follows it depends on the kernel.
_TABLE, _ROW_BYTES, _ROWS, _WIDE_ROWS, _COUNT = range(5)
_VALUES, _GATHER = range(5, 7)
# The two arguments of a source are `low` and `span`, or a pool and its last row.
_IDS, _IS_UNIFORM, _KEY, _FIRST, _SECOND = range(5, 10)
_RESET_FIELDS = 10
_AHEAD = 8


@inlined
def _row(listed: Pointer, index: int) -> int:
    if listed[_WIDE_ROWS]:
        return pointer(listed[_ROWS], int64)[index]
    return int64(pointer(listed[_ROWS], int32)[index])


@inlined
def _row_address(listed: Pointer, index: int) -> int:
    """The address of the `index`-th row, or 0 to skip it. Prefetches a later row."""
    size = listed[_ROW_BYTES]
    later = max(_row(listed, min(index + _AHEAD, listed[_COUNT] - 1)), 0) * size
    for line in range(0, min(size, 512), 64):
        prefetch(pointer(listed[_TABLE], uint8), later + line)
    row = _row(listed, index)
    return listed[_TABLE] + row * size if row >= 0 else 0


@inlined
def _share(listed: Pointer, piece: int, pieces: int) -> tuple[int, int]:
    return listed[_COUNT] * piece // pieces, listed[_COUNT] * (piece + 1) // pieces


@Kernel
def _reset_kernel(job: Pointer) -> None:
    pieces = job[ARGS]
    while True:
        task = next_task(job)
        if task < 0:
            return
        reset = advance(job, ARGS + 1 + task // pieces * _RESET_FIELDS)
        ids, size = pointer(reset[_IDS], int64), reset[_ROW_BYTES]
        low = np.int64(reset[_FIRST]).view(np.float64)
        unit = np.int64(reset[_SECOND]).view(np.float64) / 2**24
        begin, end = _share(reset, task % pieces, pieces)
        for i in range(begin, end):
            address, stream = _row_address(reset, i), probe.mix(ids[i] ^ reset[_KEY])
            if address and reset[_IS_UNIFORM]:
                row = pointer(address, float32)
                for j in range(size // 4):
                    bits = probe.mix(wrapping_add(stream, wrapping_multiply(j, probe.GOLDEN)))
                    row[j] = low + unit * float64(int32(shift_right(bits, 40)))
            elif address:
                picked = reset[_FIRST] + (stream & reset[_SECOND]) * size
                copy_bytes(pointer(address, uint8), pointer(picked, uint8), size)


@Kernel
def _copy_kernel(job: Pointer) -> None:
    listed = advance(job, ARGS)
    size = listed[_ROW_BYTES]
    while True:
        task = next_task(job)
        if task < 0:
            return
        begin, end = _share(listed, task, job[1])
        for i in range(begin, end):
            other = advance(pointer(listed[_VALUES], uint8), i * size)
            address = _row_address(listed, i)
            if address and listed[_GATHER]:
                copy_bytes(other, pointer(address, uint8), size)
            elif address:
                copy_bytes(pointer(address, uint8), other, size)
            elif listed[_GATHER]:
                for j in range(size):
                    other[j] = 0


def _listed(table: torch.Tensor, rows: torch.Tensor) -> tuple[int, ...]:
    row_bytes = table.nbytes // max(table.shape[0], 1)
    return table.data_ptr(), row_bytes, rows.data_ptr(), rows.itemsize == 8, rows.numel()


@lru_cache(maxsize=256)
def _pool_of_one(value: float, row_bytes: int, dtype: torch.dtype) -> Pool:
    return Pool(0, torch.full((1, row_bytes // dtype.itemsize), value, dtype=dtype, device="cpu"))


def _reset_by_way_of_float32(reset: RowReset) -> None:
    """Numba has no 16-bit floats."""
    tensor, rows = reset.tensor, reset.rows
    values = tensor.new_empty((len(rows), tensor.shape[1]), dtype=torch.float32)
    reset_rows([reset._replace(tensor=values, rows=torch.arange(len(rows), device="cpu"))])
    scatter_rows(tensor, rows, values.to(tensor.dtype))


def reset_rows(resets: Sequence[RowReset]) -> None:
    fields: list[int] = []
    pools, total = [], 0  # the cache may drop a pool before the launch
    for reset in resets:
        tensor, rows, source, ids = reset
        if isinstance(source, Uniform) and tensor.dtype != torch.float32:
            _reset_by_way_of_float32(reset)
            continue
        listed = _listed(tensor, rows)
        fields += (*listed, (rows if ids is None else ids).data_ptr())
        total += listed[_COUNT]
        if isinstance(source, Uniform):
            bits = struct.unpack("qq", struct.pack("dd", source.low, source.span))
            fields += (True, source.key, *bits)
        else:
            if not isinstance(source, Pool):
                source = _pool_of_one(source, listed[_ROW_BYTES], tensor.dtype)
            pools.append(source)
            fields += (False, source.key, source.rows.data_ptr(), source.rows.shape[0] - 1)
    if total:
        threads = threads_for(4 * total)
        _reset_kernel((threads, *fields), len(fields) // _RESET_FIELDS * threads, threads)


def _copy(table: torch.Tensor, rows: torch.Tensor, values: torch.Tensor, gather: bool) -> None:
    threads = threads_for(4 * rows.numel())
    _copy_kernel((*_listed(table, rows), values.data_ptr(), gather), threads, threads)


def gather_rows(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    values = table.new_empty((len(rows), *table.shape[1:]))
    _copy(table, rows, values, gather=True)
    return values


def scatter_rows(table: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
    _copy(table, rows, values, gather=False)
