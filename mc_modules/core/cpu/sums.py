"""Sums rows into bags, spreads bags' gradients over rows, and takes SGD's and Adagrad's steps."""

import numpy as np
import torch
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import float32, int32, int64, void

from ..bags import (
    DIM,
    END_BAG,
    FIRST_BAG,
    PART_FIELDS,
    ROW_STRIDE,
    ROWS,
    STATE,
    STATE_DIM,
    SUM_STRIDE,
    SUMS,
    Bags,
)
from .intrinsics import (
    POINTER,
    advance,
    atomic_add,
    instruction,
    pointer,
    prefetch,
    shift_right,
    splat,
    wrapping_multiply,
)
from .launch import ARGS, FloatPointer, Kernel, Pointer, addresses, inlined, next_task, threads_for
from .probe import GOLDEN

_PICKS, _OFFSETS, _SCALES, _PLACES, _PARTS, _OPERATION, _PIECES = range(ARGS, ARGS + 7)
_FACTOR, _EPSILON, _SCRATCH, _WORKER_BYTES, _MOST_TERMS, _WORKERS = range(ARGS + 7, ARGS + 13)
_SUM, _SPREAD, _DOT, _ADAGRAD = range(4)
# Adagrad's, for each term: a distinct row, the term's number for its row, and a hash table.
_SCRATCH_BYTES = 8 + 4 + 16
_AHEAD = 32
_LANES = 8


@instruction(void, POINTER, POINTER, POINTER, int64, float32)
def _add_lanes(
    builder: IRBuilder, target: Value, base: Value, source: Value, at: Value, factor: Value
) -> None:
    """`target = base + factor * source`, for the eight floats from `at` on."""
    kind = ir.VectorType(ir.FloatType(), _LANES).as_pointer()
    target, base, source = (
        builder.bitcast(builder.gep(own, [at]), kind) for own in (target, base, source)
    )
    scaled = builder.fmul(builder.load(source, align=4), splat(builder, factor, _LANES))
    builder.store(builder.fadd(builder.load(base, align=4), scaled), target, align=4)


@inlined
def _add(
    target: FloatPointer, base: FloatPointer, source: FloatPointer, dim: int, factor: float
) -> None:
    """A loop that LLVM vectorises tests for overlap first, which takes as long as a short row."""
    at = 0
    while at + _LANES <= dim:
        _add_lanes(target, base, source, at, factor)
        at += _LANES
    while at < dim:
        target[at] = base[at] + factor * source[at]
        at += 1


@inlined
def _prefetch_line(base: FloatPointer, start: int, dim: int) -> None:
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
    line = pointer(job[_PLACES], int64)[bag] if job[_PLACES] else bag - part[FIRST_BAG]
    return line * part[SUM_STRIDE]


@inlined
def _pick(picks: int, part: Pointer, term: int) -> int:
    """Where a term's row starts."""
    row = pointer(picks, int64)[term] if picks else term - part[FIRST_BAG]
    return row * part[ROW_STRIDE]


@inlined
def _scale(scales: int, term: int) -> float:
    return pointer(scales, float32)[term] if scales else float32(1)


@inlined
def _float(bits: int) -> np.float32:
    return np.int32(bits).view(np.float32)


@inlined
def _is_mine(start: int, piece: int, pieces: int) -> bool:
    """A power of two of tasks split a part's rows, in runs that seldom share a cache line."""
    return (start >> 9) & (pieces - 1) == piece


@inlined
def _prefetch_first(picks: int, part: Pointer, term: int, last: int) -> None:
    """The rows that a loop which looks _AHEAD passes over. A small part has no others."""
    for early in range(term, min(term + _AHEAD, last + 1)):
        _prefetch_line(pointer(part[ROWS], float32), _pick(picks, part, early), part[DIM])


@inlined
def _sum_bags(job: Pointer, part: Pointer, piece: int, dim: int) -> None:
    picks, offsets, scales = job[_PICKS], job[_OFFSETS], job[_SCALES]
    rows, sums = pointer(part[ROWS], float32), pointer(part[SUMS], float32)
    count, zeros = part[END_BAG] - part[FIRST_BAG], pointer(job[_SCRATCH], float32)
    begin = part[FIRST_BAG] + count * piece // job[_PIECES]
    end = part[FIRST_BAG] + count * (piece + 1) // job[_PIECES]
    term, last = _offset(offsets, begin), _offset(offsets, end) - 1
    _prefetch_first(picks, part, term, last)
    for bag in range(begin, end):
        _prefetch_line(sums, _line(job, part, min(bag + _AHEAD, end - 1)), dim)
        target, base, stop = advance(sums, _line(job, part, bag)), zeros, _offset(offsets, bag + 1)
        if term == stop:
            _add(target, zeros, zeros, dim, float32(0))
        while term < stop:
            _prefetch_line(rows, _pick(picks, part, min(term + _AHEAD, last)), dim)
            _add(target, base, advance(rows, _pick(picks, part, term)), dim, _scale(scales, term))
            base, term = target, term + 1


@inlined
def _spread_bags(job: Pointer, part: Pointer, piece: int, dim: int) -> None:
    picks, offsets, scales = job[_PICKS], job[_OFFSETS], job[_SCALES]
    rows, sums = pointer(part[ROWS], float32), pointer(part[SUMS], float32)
    pieces, factor, end = job[_PIECES], _float(job[_FACTOR]), part[END_BAG]
    term, last = _offset(offsets, part[FIRST_BAG]), _offset(offsets, end) - 1
    _prefetch_first(picks, part, term, last)
    for bag in range(part[FIRST_BAG], end):
        _prefetch_line(sums, _line(job, part, min(bag + _AHEAD, end - 1)), dim)
        source, stop = advance(sums, _line(job, part, bag)), _offset(offsets, bag + 1)
        while term < stop:
            later, start = _pick(picks, part, min(term + _AHEAD, last)), _pick(picks, part, term)
            if _is_mine(later, piece, pieces):
                _prefetch_line(rows, later, dim)
            if _is_mine(start, piece, pieces):
                row = advance(rows, start)
                _add(row, row, source, dim, factor * _scale(scales, term))
            term += 1


@inlined
def _dot_bags(job: Pointer, part: Pointer, piece: int, dim: int) -> None:
    rows, sums = pointer(part[ROWS], float32), pointer(part[SUMS], float32)
    for bag in range(part[FIRST_BAG] + piece, part[END_BAG], job[_PIECES]):
        line = advance(sums, _line(job, part, bag))
        for term in range(_offset(job[_OFFSETS], bag), _offset(job[_OFFSETS], bag + 1)):
            row, total = advance(rows, _pick(job[_PICKS], part, term)), float32(0)
            for j in range(dim):
                total += row[j] * line[j]
            pointer(job[_SCRATCH], float32)[term] = total


@inlined
def _number_rows(job: Pointer, part: Pointer, piece: int, scratch: int) -> int:
    """List the distinct rows, give each term its row's number or -1, and return how many."""
    picks, most, pieces = pointer(job[_PICKS], int64), job[_MOST_TERMS], job[_PIECES]
    first, end = _offset(job[_OFFSETS], part[FIRST_BAG]), _offset(job[_OFFSETS], part[END_BAG])
    distinct, numbers = pointer(scratch, int64), pointer(scratch + 8 * most, int32)
    table, bits, count = advance(numbers, most), 1, 0
    while 1 << bits < 2 * (end - first):
        bits += 1
    for at in range(1 << bits):
        table[at] = -1
    for term in range(first, end):
        row, numbers[term - first] = picks[term], -1
        if _is_mine(row * part[DIM], piece, pieces):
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
def _total_rows(
    job: Pointer, part: Pointer, numbers: Pointer, totals: FloatPointer, dim: int
) -> None:
    offsets, scales, sums = job[_OFFSETS], job[_SCALES], pointer(part[SUMS], float32)
    first, last = _offset(offsets, part[FIRST_BAG]), _offset(offsets, part[END_BAG]) - 1
    term = first
    for bag in range(part[FIRST_BAG], part[END_BAG]):
        source, stop = advance(sums, _line(job, part, bag)), _offset(offsets, bag + 1)
        while term < stop:
            _prefetch_line(totals, numbers[min(term + _AHEAD, last) - first] * dim, dim)
            if numbers[term - first] >= 0:
                total = advance(totals, numbers[term - first] * dim)
                _add(total, total, source, dim, _scale(scales, term))
            term += 1


@inlined
def _mean_square(values: FloatPointer, dim: int) -> float:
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
    most, width = job[_MOST_TERMS], part[STATE_DIM]
    rate, epsilon = _float(job[_FACTOR]), _float(job[_EPSILON])
    count, distinct = _number_rows(job, part, piece, scratch), pointer(scratch, int64)
    rows, states = pointer(part[ROWS], float32), pointer(part[STATE], float32)
    for i in range(min(count, _AHEAD)):
        _prefetch_line(rows, distinct[i] * dim, dim)
        _prefetch_line(states, distinct[i] * width, width)
    totals = pointer(scratch + _SCRATCH_BYTES * most, float32)
    for j in range(count * dim):
        totals[j] = 0
    _total_rows(job, part, pointer(scratch + 8 * most, int32), totals, dim)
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
        part = advance(pointer(job[_PARTS], int64), task // job[_PIECES] * PART_FIELDS)
        piece = task % job[_PIECES]
        if job[_OPERATION] == _SUM:
            _sum_bags(job, part, piece, part[DIM])
        elif job[_OPERATION] == _SPREAD:
            _spread_bags(job, part, piece, part[DIM])
        elif job[_OPERATION] == _DOT:
            _dot_bags(job, part, piece, part[DIM])
        else:
            _step_adagrad(job, part, piece, scratch, part[DIM])


def _launch(
    operation: int,
    parts: np.ndarray,
    bags: Bags,
    scratch: int = 0,
    factors: tuple[float, float] = (1.0, 0.0),
    most_terms: int = 0,
) -> None:
    work = parts[-1, END_BAG] if bags.picks is None else len(bags.picks)
    threads, worker_bytes = threads_for(2 * int(work)), 0
    pieces = 1 if len(parts) >= 2 * threads else 1 << (threads - 1).bit_length()
    if operation == _ADAGRAD:
        worker_bytes = -(-(_SCRATCH_BYTES + 4 * int(parts[:, DIM].max())) * most_terms // 8) * 8
        memory = np.empty(threads * worker_bytes, np.uint8)
        scratch = memory.ctypes.data
    args = (*addresses(*bags[:4]), parts.ctypes.data, operation, pieces)
    args += (*np.array(factors, np.float32).view(np.int32).tolist(), scratch, worker_bytes)
    _rows_kernel((*args, most_terms, threads), len(parts) * pieces, threads)


def sum_rows(parts: np.ndarray, bags: Bags, device: torch.device) -> None:
    zeros = np.zeros(parts[:, DIM].max(), np.float32)  # what a sum starts from
    _launch(_SUM, parts, bags, zeros.ctypes.data)


def spread_sums(parts: np.ndarray, bags: Bags, device: torch.device) -> None:
    _launch(_SPREAD, parts, bags)


def dot_rows(parts: np.ndarray, bags: Bags, dots: torch.Tensor) -> None:
    _launch(_DOT, parts, bags, dots.data_ptr())


def step_sgd(parts: np.ndarray, bags: Bags, rate: float) -> None:
    _launch(_SPREAD, parts, bags, factors=(-rate, 0.0))


def step_adagrad(
    parts: np.ndarray, bags: Bags, most_terms: int, rate: float, epsilon: float
) -> None:
    _launch(_ADAGRAD, parts, bags, factors=(-rate, epsilon), most_terms=most_terms + 1)
