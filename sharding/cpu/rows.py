"""Sums rows into bags, spreads bags' gradients over rows, and takes Adagrad's steps. All float32.

A job has one part for each table, or lookup, and every part reads its own range of the bags.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import float32, int32, int64, types
from numba.extending import intrinsic

from mc_modules.core.cpu.intrinsics import (
    advance,
    atomic_add,
    pointer,
    prefetch,
    shift_right,
    splat,
    wrapping_multiply,
)
from mc_modules.core.cpu.launch import (
    ARGS,
    Kernel,
    Pointer,
    compiled,
    inlined,
    next_task,
    threads_for,
)
from mc_modules.core.cpu.probe import GOLDEN

_PICKS, _OFFSETS, _SCALES, _PLACES, _PIECES, _FACTOR, _EPSILON = range(ARGS, ARGS + 7)
_SCRATCH, _MOST_ROWS, _MOST_DIM, _WORKERS, _PARTS = range(ARGS + 7, ARGS + 12)
_ROWS, _DIM, _SUMS, _STRIDE, _FIRST_BAG, _END_BAG, _STATE, _STATE_DIM = range(8)
_PART_FIELDS = 8
_AHEAD = 12
_LANES = 8


class Bags(NamedTuple):
    """Bag `b` sums the rows `picks[offsets[b]:offsets[b + 1]]`, each times its scale."""

    picks: torch.Tensor  # int64
    offsets: torch.Tensor | None  # int64; None if each bag has one
    scales: torch.Tensor | None = None
    places: torch.Tensor | None = None  # int64: each bag's line of its sums; None for in order


class Part(NamedTuple):
    """Some consecutive bags, the rows that they read, and their sums or those sums' gradient."""

    bags: range
    rows: torch.Tensor  # contiguous
    sums: torch.Tensor  # its lines are contiguous
    state: torch.Tensor | None = None  # Adagrad's: a value for each row, or for each weight


@intrinsic
def _add_lanes(_: Any, target: Any, base: Any, source: Any, at: Any, factor: Any) -> Any:
    """`target = base + factor * source`, for the eight floats from `at` on."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind = ir.VectorType(ir.FloatType(), _LANES).as_pointer()
        to, first, second = (builder.bitcast(builder.gep(p, [args[3]]), kind) for p in args[:3])
        scaled = builder.fmul(builder.load(second, align=4), splat(builder, args[4], _LANES))
        builder.store(builder.fadd(builder.load(first, align=4), scaled), to, align=4)
        return context.get_dummy_value()

    return types.void(target, base, source, types.int64, types.float32), emit


@inlined
def _add(target: Pointer, base: Pointer, source: Pointer, dim: int, factor: float) -> None:
    """A loop that LLVM vectorises tests for overlap first, which takes as long as a short row."""
    at = 0
    while at + _LANES <= dim:
        _add_lanes(target, base, source, at, factor)
        at += _LANES
    while at < dim:
        target[at] = base[at] + factor * source[at]
        at += 1


@inlined
def _prefetch_line(base: Pointer, start: int, dim: int) -> None:
    for at in range(start, start + min(dim, 128), 16):
        prefetch(base, at)


@inlined
def _offset(job: Pointer, bag: int) -> int:
    return pointer(job[_OFFSETS], int64)[bag] if job[_OFFSETS] else bag


@inlined
def _line(job: Pointer, part: Pointer, bag: int) -> int:
    """Where a bag's sum starts."""
    line = pointer(job[_PLACES], int64)[bag] if job[_PLACES] else bag - part[_FIRST_BAG]
    return line * part[_STRIDE]


@inlined
def _scale(job: Pointer, term: int) -> float:
    return pointer(job[_SCALES], float32)[term] if job[_SCALES] else float32(1)


@inlined
def _float(bits: int) -> Any:
    return np.int32(bits).view(np.float32)


@inlined
def _is_mine(row: int, piece: int, pieces: int) -> bool:
    """Tasks split a part's rows in runs of 16, so that they share no cache line."""
    return pieces == 1 or (row >> 4) % pieces == piece


@Kernel
def _sum_kernel(job: Pointer) -> None:
    picks, pieces = pointer(job[_PICKS], int64), job[_PIECES]
    while True:
        task = next_task(job)
        if task < 0:
            return
        part, piece = advance(job, _PARTS + task // pieces * _PART_FIELDS), task % pieces
        rows, sums, dim = pointer(part[_ROWS], float32), pointer(part[_SUMS], float32), part[_DIM]
        count, zeros = part[_END_BAG] - part[_FIRST_BAG], pointer(job[_SCRATCH], float32)
        begin = part[_FIRST_BAG] + count * piece // pieces
        end = part[_FIRST_BAG] + count * (piece + 1) // pieces
        last = _offset(job, end) - 1
        for bag in range(begin, end):
            _prefetch_line(sums, _line(job, part, min(bag + _AHEAD, end - 1)), dim)
            target, base = advance(sums, _line(job, part, bag)), zeros
            first, stop = _offset(job, bag), _offset(job, bag + 1)
            if first == stop:
                _add(target, zeros, zeros, dim, float32(0))
            for term in range(first, stop):
                _prefetch_line(rows, picks[min(term + _AHEAD, last)] * dim, dim)
                _add(target, base, advance(rows, picks[term] * dim), dim, _scale(job, term))
                base = target


@Kernel
def _spread_kernel(job: Pointer) -> None:
    picks, pieces, factor = pointer(job[_PICKS], int64), job[_PIECES], _float(job[_FACTOR])
    while True:
        task = next_task(job)
        if task < 0:
            return
        part, piece = advance(job, _PARTS + task // pieces * _PART_FIELDS), task % pieces
        rows, sums, dim = pointer(part[_ROWS], float32), pointer(part[_SUMS], float32), part[_DIM]
        end = part[_END_BAG]
        last = _offset(job, end) - 1
        for bag in range(part[_FIRST_BAG], end):
            _prefetch_line(sums, _line(job, part, min(bag + _AHEAD, end - 1)), dim)
            source = advance(sums, _line(job, part, bag))
            for term in range(_offset(job, bag), _offset(job, bag + 1)):
                later = picks[min(term + _AHEAD, last)]
                if _is_mine(later, piece, pieces):
                    _prefetch_line(rows, later * dim, dim)
                if _is_mine(picks[term], piece, pieces):
                    row = advance(rows, picks[term] * dim)
                    _add(row, row, source, dim, factor * _scale(job, term))


@compiled
def _sum_by_row(
    job: Pointer, part: Pointer, piece: int, distinct: Pointer, table: Pointer, totals: Pointer
) -> int:
    """List the distinct rows with the total gradient of each, and return their number."""
    picks, dim, sums = pointer(job[_PICKS], int64), part[_DIM], pointer(part[_SUMS], float32)
    terms, bits = _offset(job, part[_END_BAG]) - _offset(job, part[_FIRST_BAG]), 1
    while 1 << bits < 2 * min(terms, job[_MOST_ROWS]):
        bits += 1
    for at in range(1 << bits):
        table[at] = -1
    count = 0
    for bag in range(part[_FIRST_BAG], part[_END_BAG]):
        source = advance(sums, _line(job, part, bag))
        for term in range(_offset(job, bag), _offset(job, bag + 1)):
            row = picks[term]
            if not _is_mine(row, piece, job[_PIECES]):
                continue
            at = shift_right(wrapping_multiply(row, GOLDEN), 64 - bits)
            while table[at] >= 0 and distinct[table[at]] != row:
                at = (at + 1) & ((1 << bits) - 1)
            if table[at] < 0:
                table[at], distinct[count] = count, row
                for j in range(dim):
                    totals[count * dim + j] = 0
                count += 1
            total = advance(totals, table[at] * dim)
            _add(total, total, source, dim, _scale(job, term))
    return count


@compiled
def _step(job: Pointer, part: Pointer, count: int, distinct: Pointer, totals: Pointer) -> None:
    rate, epsilon, dim, width = (
        _float(job[_FACTOR]),
        _float(job[_EPSILON]),
        part[_DIM],
        part[_STATE_DIM],
    )
    rows, states = pointer(part[_ROWS], float32), pointer(part[_STATE], float32)
    for i in range(count):
        later = distinct[min(i + _AHEAD, count - 1)]
        _prefetch_line(rows, later * dim, dim)
        _prefetch_line(states, later * width, width)
        row, state = advance(rows, distinct[i] * dim), advance(states, distinct[i] * width)
        gradient = advance(totals, i * dim)
        if width == dim:
            for j in range(dim):
                state[j] += gradient[j] * gradient[j]
                row[j] += rate * gradient[j] / (np.sqrt(state[j]) + epsilon)
        else:
            first = second = third = fourth = float32(0)  # four sums, so that additions overlap
            for j in range(0, dim - 3, 4):
                first += gradient[j] * gradient[j]
                second += gradient[j + 1] * gradient[j + 1]
                third += gradient[j + 2] * gradient[j + 2]
                fourth += gradient[j + 3] * gradient[j + 3]
            for j in range(dim & -4, dim):
                first += gradient[j] * gradient[j]
            state[0] += (first + second + (third + fourth)) / float32(dim)
            _add(row, row, gradient, dim, rate / (np.sqrt(state[0]) + epsilon))


@Kernel
def _adagrad_kernel(job: Pointer) -> None:
    most, pieces = job[_MOST_ROWS], job[_PIECES]
    worker = atomic_add(job, _WORKERS, -1) - 1
    scratch = job[_SCRATCH] + worker * most * 8 * (3 + (job[_MOST_DIM] + 1) // 2)
    distinct, table = pointer(scratch, int64), pointer(scratch + 8 * most, int32)
    totals = pointer(scratch + 24 * most, float32)
    while worker >= 0:
        task = next_task(job)
        if task < 0:
            return
        part = advance(job, _PARTS + task // pieces * _PART_FIELDS)
        count = _sum_by_row(job, part, task % pieces, distinct, table, totals)
        _step(job, part, count, distinct, totals)


def _launch(
    kernel: Kernel,
    bags: Bags,
    parts: Sequence[Part],
    factor: float = 1.0,
    epsilon: float = 0.0,
    scratch: Sequence[int] = (0, 0, 0),
) -> None:
    threads = _threads(bags)
    pieces = 1 if len(parts) >= 2 * threads else threads
    args = [0 if tensor is None else tensor.data_ptr() for tensor in bags]
    args += (pieces, *np.array([factor, epsilon], np.float32).view(np.int32).tolist())
    args += (*scratch, threads)
    for span, rows, sums, state in parts:
        args += (rows.data_ptr(), rows.shape[1], sums.data_ptr(), sums.stride(0))
        args += (span.start, span.stop)
        args += (0, 0) if state is None else (state.data_ptr(), state.shape[1:].numel())
    kernel(args, len(parts) * pieces, threads)


def _threads(bags: Bags) -> int:
    return threads_for(2 * len(bags.picks))


def sum_rows(bags: Bags, parts: Sequence[Part]) -> None:
    """Write each bag's sum."""
    zeros = np.zeros(max(part.rows.shape[1] for part in parts), np.float32)
    _launch(_sum_kernel, bags, parts, scratch=(zeros.ctypes.data, 0, 0))


def spread_over_rows(bags: Bags, parts: Sequence[Part], factor: float) -> None:
    """Add `factor` times each bag's gradient to its rows. No two parts may pick the same row."""
    _launch(_spread_kernel, bags, parts, factor)


def step_adagrad(
    bags: Bags, parts: Sequence[Part], most_picks: int, rate: float, epsilon: float
) -> None:
    """Step each row once, by its total gradient. No part has over `most_picks` terms."""
    most = max(min(most_picks, max(len(part.rows) for part in parts)), 1)
    dim = max(part.rows.shape[1] for part in parts)
    scratch = bags.picks.new_empty(_threads(bags) * most * (3 + (dim + 1) // 2))
    _launch(_adagrad_kernel, bags, parts, -rate, epsilon, (scratch.data_ptr(), most, dim))
