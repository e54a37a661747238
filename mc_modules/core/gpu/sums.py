"""Sums rows into bags. A program takes a tile of one part's bags, and adds their terms in order.

A negative pick is no term. Nothing is added atomically, so every run gives the same bits.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from .. import bags as fields
from ..bags import Bags, edges_of
from .blocks import last_at_most, widen
from .devices import launching_on, upload
from .job import tensor_at

_ROWS, _ROW_STRIDE, _SUMS, _SUM_STRIDE, _DIM, _FIRST_BAG, _END_BAG = map(
    tl.constexpr, range(fields.STATE)
)
_FIRST_PROGRAM, _PART_FIELDS = map(tl.constexpr, (fields.PART_FIELDS, fields.PART_FIELDS + 1))
_BAGS, _COLUMNS = tl.constexpr(16), tl.constexpr(64)
_ANY_VALUE = ["count", "picks", "offsets", "scales", "places"]


@triton.jit
def _tile(
    parts: tl.tensor, count: tl.tensor, offsets: tl.tensor, places: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's part, which lanes have a bag, its first term and its length, and its sum."""
    program = widen(tl.program_id(0))
    part = parts + last_at_most(parts + _FIRST_PROGRAM, count, program, _PART_FIELDS) * _PART_FIELDS
    place = (program - tl.load(part + _FIRST_PROGRAM)) * _BAGS + tl.arange(0, _BAGS)
    bag = tl.load(part + _FIRST_BAG) + place
    valid = bag < tl.load(part + _END_BAG)
    first, length = bag, valid.to(tl.int64)
    if offsets is not None:
        first = tl.load(offsets + bag, valid, other=0)
        length = tl.load(offsets + bag + 1, valid, other=0) - first
    if places is not None:
        place = tl.load(places + bag, valid, other=0)
    sums = tensor_at(part + _SUMS, tl.float32) + place * tl.load(part + _SUM_STRIDE)
    return part, valid, first, length, sums


@triton.jit
def _rows_of(
    part: tl.tensor, picks: tl.tensor, term: tl.tensor, wanted: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """Some columns of each lane's row, or zeros."""
    pick = tl.where(wanted, term - tl.load(part + _FIRST_BAG), -1)
    if picks is not None:
        pick = tl.load(picks + term, wanted, other=-1)
    rows = tensor_at(part + _ROWS, tl.float32) + pick * tl.load(part + _ROW_STRIDE)
    mask = (pick >= 0)[:, None] & (columns < tl.load(part + _DIM))
    return tl.load(rows[:, None] + columns, mask, other=0.0)


@triton.jit(do_not_specialize=_ANY_VALUE)
def _sum_kernel(
    parts: tl.tensor,
    count: tl.int64,
    picks: tl.tensor,
    offsets: tl.tensor,
    scales: tl.tensor,
    places: tl.tensor,
) -> None:
    """No race: rows are only read, and no two bags have the same place."""
    part, valid, first, length, sums = _tile(parts, count, offsets, places)
    dim, longest = tl.load(part + _DIM), tl.max(length, 0)
    start = dim * 0
    while start < dim:
        columns = start + tl.arange(0, _COLUMNS)[None, :]
        total, k = tl.zeros([_BAGS, _COLUMNS], tl.float32), dim * 0
        while k < longest:
            rows = _rows_of(part, picks, first + k, k < length, columns)
            if scales is not None:
                rows *= tl.load(scales + first + k, k < length, other=0.0)[:, None]
            total += rows
            k += 1
        tl.store(sums[:, None] + columns, total, valid[:, None] & (columns < dim))
        start += _COLUMNS


@triton.jit(do_not_specialize=_ANY_VALUE)
def _dot_kernel(
    parts: tl.tensor,
    count: tl.int64,
    picks: tl.tensor,
    offsets: tl.tensor,
    scales: tl.tensor,
    places: tl.tensor,
) -> None:
    """Writes to `scales`. No race: a term is in one bag."""
    part, valid, first, length, sums = _tile(parts, count, offsets, places)
    dim, longest = tl.load(part + _DIM), tl.max(length, 0)
    k = dim * 0
    while k < longest:
        total, start = tl.zeros([_BAGS, _COLUMNS], tl.float32), dim * 0
        while start < dim:
            columns = start + tl.arange(0, _COLUMNS)[None, :]
            line = tl.load(sums[:, None] + columns, valid[:, None] & (columns < dim), other=0.0)
            total += line * _rows_of(part, picks, first + k, k < length, columns)
            start += _COLUMNS
        tl.store(scales + first + k, tl.sum(total, 1), k < length)
        k += 1


def _launch(kernel: Any, parts: np.ndarray, bags: Bags, device: torch.device) -> None:
    programs = edges_of(-((parts[:, fields.FIRST_BAG] - parts[:, fields.END_BAG]) // _BAGS.value))
    if programs[-1]:
        with launching_on(device):
            job = upload(np.column_stack([parts, programs[:-1]]), device)
            kernel[(int(programs[-1]),)](job, len(parts), *bags[:4])


def sum_rows(parts: np.ndarray, bags: Bags, device: torch.device) -> None:
    _launch(_sum_kernel, parts, bags, device)


def spread_sums(parts: np.ndarray, bags: Bags, device: torch.device) -> None:
    assert bags.by_row is not None
    by_row, edges = bags.by_row
    rows, row_stride, sums, sum_stride, dims = parts.T[: fields.DIM + 1]
    sum_rows(fields.parts_of(sums, sum_stride, rows, row_stride, dims, edges), by_row, device)


def dot_rows(parts: np.ndarray, bags: Bags, dots: torch.Tensor) -> None:
    _launch(_dot_kernel, parts, bags._replace(scales=dots), dots.device)
