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
    inlined,
    next_task,
    threads_for,
)
from mc_modules.core.cpu.probe import GOLDEN

_PICKS, _OFFSETS, _SCALES, _PLACES, _OPERATION, _PIECES, _FACTOR, _EPSILON = range(ARGS, ARGS + 8)
_SCRATCH, _WORKER_BYTES, _MOST_TERMS, _WORKERS, _PARTS = range(ARGS + 8, ARGS + 13)
_SUM, _SPREAD, _ADAGRAD = range(3)
# Adagrad's, for each term: a distinct row, the term's number for its row, and a hash table.
_SCRATCH_BYTES = 8 + 4 + 16
_ROWS, _DIM, _SUMS, _STRIDE, _FIRST_BAG, _END_BAG, _STATE, _STATE_DIM = range(8)
_PART_FIELDS = 8
_AHEAD = 32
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
    at = 0
    while at < min(dim, 128):
        prefetch(base, start + at)
        at += 16


@inlined
def _offset(offsets: int, bag: int) -> int:
    return pointer(offsets, int64)[bag] if offsets else bag


@inlined
def _line(job: Pointer, part: Pointer, bag: int) -> int:
    """Where a bag's sum starts."""
    line = pointer(job[_PLACES], int64)[bag] if job[_PLACES] else bag - part[_FIRST_BAG]
    return line * part[_STRIDE]


@inlined
def _scale(scales: int, term: int) -> float:
    return pointer(scales, float32)[term] if scales else float32(1)


@inlined
def _float(bits: int) -> Any:
    return np.int32(bits).view(np.float32)


@inlined
def _is_mine(row: int, piece: int, pieces: int) -> bool:
    """A power of two of tasks split a part's rows, in runs of 16 that share no cache line."""
    return (row >> 4) & (pieces - 1) == piece


@inlined
def _sum_bags(job: Pointer, part: Pointer, piece: int, dim: int) -> None:
    picks, offsets, scales = pointer(job[_PICKS], int64), job[_OFFSETS], job[_SCALES]
    rows, sums = pointer(part[_ROWS], float32), pointer(part[_SUMS], float32)
    count, zeros = part[_END_BAG] - part[_FIRST_BAG], pointer(job[_SCRATCH], float32)
    begin = part[_FIRST_BAG] + count * piece // job[_PIECES]
    end = part[_FIRST_BAG] + count * (piece + 1) // job[_PIECES]
    term, last = _offset(offsets, begin), _offset(offsets, end) - 1
    for bag in range(begin, end):
        _prefetch_line(sums, _line(job, part, min(bag + _AHEAD, end - 1)), dim)
        target, base, stop = advance(sums, _line(job, part, bag)), zeros, _offset(offsets, bag + 1)
        if term == stop:
            _add(target, zeros, zeros, dim, float32(0))
        while term < stop:
            _prefetch_line(rows, picks[min(term + _AHEAD, last)] * dim, dim)
            _add(target, base, advance(rows, picks[term] * dim), dim, _scale(scales, term))
            base, term = target, term + 1


@inlined
def _spread_bags(job: Pointer, part: Pointer, piece: int, dim: int) -> None:
    picks, offsets, scales = pointer(job[_PICKS], int64), job[_OFFSETS], job[_SCALES]
    rows, sums = pointer(part[_ROWS], float32), pointer(part[_SUMS], float32)
    pieces, factor, end = job[_PIECES], _float(job[_FACTOR]), part[_END_BAG]
    term, last = _offset(offsets, part[_FIRST_BAG]), _offset(offsets, end) - 1
    for bag in range(part[_FIRST_BAG], end):
        _prefetch_line(sums, _line(job, part, min(bag + _AHEAD, end - 1)), dim)
        source, stop = advance(sums, _line(job, part, bag)), _offset(offsets, bag + 1)
        while term < stop:
            later = picks[min(term + _AHEAD, last)]
            if _is_mine(later, piece, pieces):
                _prefetch_line(rows, later * dim, dim)
            if _is_mine(picks[term], piece, pieces):
                row = advance(rows, picks[term] * dim)
                _add(row, row, source, dim, factor * _scale(scales, term))
            term += 1


@inlined
def _number_rows(job: Pointer, part: Pointer, piece: int, scratch: int) -> int:
    """List the distinct rows, give each term its row's number or -1, and return how many."""
    picks, most, pieces = pointer(job[_PICKS], int64), job[_MOST_TERMS], job[_PIECES]
    first, end = _offset(job[_OFFSETS], part[_FIRST_BAG]), _offset(job[_OFFSETS], part[_END_BAG])
    distinct, numbers = pointer(scratch, int64), pointer(scratch + 8 * most, int32)
    table, bits, count = advance(numbers, most), 1, 0
    while 1 << bits < 2 * (end - first):
        bits += 1
    for at in range(1 << bits):
        table[at] = -1
    for term in range(first, end):
        row, numbers[term - first] = picks[term], -1
        if _is_mine(row, piece, pieces):
            at = shift_right(wrapping_multiply(row, GOLDEN), 64 - bits)
            distinct[count] = row  # so that a new row needs no branch
            number = count if table[at] < 0 else table[at]
            while distinct[number] != row:
                at = (at + 1) & ((1 << bits) - 1)
                number = count if table[at] < 0 else table[at]
            table[at] = numbers[term - first] = number
            count += number == count
    return count


@inlined
def _total_rows(job: Pointer, part: Pointer, numbers: Pointer, totals: Pointer, dim: int) -> None:
    offsets, scales, sums = job[_OFFSETS], job[_SCALES], pointer(part[_SUMS], float32)
    first, last = _offset(offsets, part[_FIRST_BAG]), _offset(offsets, part[_END_BAG]) - 1
    term = first
    for bag in range(part[_FIRST_BAG], part[_END_BAG]):
        source, stop = advance(sums, _line(job, part, bag)), _offset(offsets, bag + 1)
        while term < stop:
            _prefetch_line(totals, numbers[min(term + _AHEAD, last) - first] * dim, dim)
            if numbers[term - first] >= 0:
                total = advance(totals, numbers[term - first] * dim)
                _add(total, total, source, dim, _scale(scales, term))
            term += 1


@inlined
def _mean_square(values: Pointer, dim: int) -> float:
    first = second = third = fourth = float32(0)  # four sums, so that the additions overlap
    for j in range(0, dim - 3, 4):
        first += values[j] * values[j]
        second += values[j + 1] * values[j + 1]
        third += values[j + 2] * values[j + 2]
        fourth += values[j + 3] * values[j + 3]
    for j in range(dim & -4, dim):
        first += values[j] * values[j]
    return (first + second + (third + fourth)) / float32(dim)


@inlined
def _step_adagrad(job: Pointer, part: Pointer, piece: int, scratch: int, dim: int) -> None:
    most, width = job[_MOST_TERMS], part[_STATE_DIM]
    rate, epsilon = _float(job[_FACTOR]), _float(job[_EPSILON])
    count, distinct = _number_rows(job, part, piece, scratch), pointer(scratch, int64)
    totals = pointer(scratch + _SCRATCH_BYTES * most, float32)
    for j in range(count * dim):
        totals[j] = 0
    _total_rows(job, part, pointer(scratch + 8 * most, int32), totals, dim)
    rows, states = pointer(part[_ROWS], float32), pointer(part[_STATE], float32)
    for i in range(count):
        later = distinct[min(i + _AHEAD, count - 1)]
        _prefetch_line(rows, later * dim, dim)
        _prefetch_line(states, later * width, width)
        row, state = advance(rows, distinct[i] * dim), advance(states, distinct[i] * width)
        gradient = advance(totals, i * dim)
        if width == dim:
            for j in range(width):
                state[j] += gradient[j] * gradient[j]
                row[j] += rate * gradient[j] / (np.sqrt(state[j]) + epsilon)
        else:
            state[0] += _mean_square(gradient, dim)
            _add(row, row, gradient, dim, rate / (np.sqrt(state[0]) + epsilon))


@Kernel
def _rows_kernel(job: Pointer) -> None:
    worker = atomic_add(job, _WORKERS, -1) - 1
    scratch = job[_SCRATCH] + worker * job[_WORKER_BYTES]
    while worker >= 0:
        task = next_task(job)
        if task < 0:
            return
        part, piece = (
            advance(job, _PARTS + task // job[_PIECES] * _PART_FIELDS),
            task % job[_PIECES],
        )
        if job[_OPERATION] == _SUM:
            _sum_bags(job, part, piece, part[_DIM])
        elif job[_OPERATION] == _SPREAD:
            _spread_bags(job, part, piece, part[_DIM])
        else:
            _step_adagrad(job, part, piece, scratch, part[_DIM])


def _launch(
    operation: int,
    bags: Bags,
    parts: Sequence[Part],
    factor: float = 1.0,
    epsilon: float = 0.0,
    most_terms: int = 0,
) -> None:
    threads, dim = threads_for(2 * len(bags.picks)), max(part.rows.shape[1] for part in parts)
    pieces = 1 if len(parts) >= 2 * threads else 1 << (threads - 1).bit_length()
    most_rows = min(most_terms, max(len(part.rows) for part in parts))
    words = -(-(_SCRATCH_BYTES * most_terms + 4 * dim * most_rows) // 8)
    # A sum starts from a row of zeros.
    scratch = (
        bags.picks.new_zeros(dim) if operation == _SUM else bags.picks.new_empty(threads * words)
    )
    args = [0 if tensor is None else tensor.data_ptr() for tensor in bags]
    args += (operation, pieces, *np.array([factor, epsilon], np.float32).view(np.int32).tolist())
    args += (scratch.data_ptr(), 8 * words, most_terms, threads)
    for span, rows, sums, state in parts:
        args += (rows.data_ptr(), rows.shape[1], sums.data_ptr(), sums.stride(0))
        args += (span.start, span.stop)
        args += (0, 0) if state is None else (state.data_ptr(), state.shape[1:].numel())
    _rows_kernel(args, len(parts) * pieces, threads)


def sum_rows(bags: Bags, parts: Sequence[Part]) -> None:
    """Write each bag's sum."""
    _launch(_SUM, bags, parts)


def spread_over_rows(bags: Bags, parts: Sequence[Part], factor: float) -> None:
    """Add `factor` times each bag's gradient to its rows. No two parts may pick the same row."""
    _launch(_SPREAD, bags, parts, factor)


def step_adagrad(
    bags: Bags, parts: Sequence[Part], most_terms: int, rate: float, epsilon: float
) -> None:
    """Step each row once, by its total gradient. No part has over `most_terms` picks."""
    _launch(_ADAGRAD, bags, parts, -rate, epsilon, most_terms + 1)
