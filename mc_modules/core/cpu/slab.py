"""Rows by id in host memory that grows and shrinks, for a store.

Rows lie side by side in chunks, with no gaps, and each begins with its id. The index is a hash
table with linear probing, whose entries are 24 bits of an id's hash and its row's number plus 1.
"""

import mmap
from collections.abc import Sequence

import numpy as np
import torch
from numba import int64, uint8

from ..memory import HUGE_PAGE, mapped
from . import probe
from .intrinsics import address_of, advance, copy_bytes, pointer, prefetch
from .launch import ARGS, Kernel, Pointer, inlined

_MODE, _INDEX, _MASK, _CHUNKS, _WIDTH, _ROWS = range(ARGS, ARGS + 6)
_IDS, _COUNT, _FOUND, _COLUMNS = range(ARGS + 6, ARGS + 10)  # then each one's address and bytes
_GET, _PUT, _REMOVE, _INDEX_ALL = range(4)
_CHUNK_BITS, _AHEAD, _MOST_LOAD = 10, 12, 0.7
_NUMBER = (1 << 40) - 1


@inlined
def _row(job: Pointer, number: int) -> int:
    """Its address."""
    within = number & (1 << _CHUNK_BITS) - 1
    return pointer(job[_CHUNKS], int64)[number >> _CHUNK_BITS] + within * job[_WIDTH]


@inlined
def _id_in(job: Pointer, entry: int) -> int:
    return pointer(_row(job, (entry & _NUMBER) - 1), int64)[0]


@inlined
def _place(job: Pointer, id_: int) -> int:
    """Where an id's entry is in the index, or else the free place where it would be."""
    index, h = pointer(job[_INDEX], int64), probe.id_hash(id_)
    at = h & job[_MASK]
    while index[at] and ((index[at] ^ h) & ~_NUMBER or _id_in(job, index[at]) != id_):
        at = at + 1 & job[_MASK]
    return at


@inlined
def _look_ahead(job: Pointer, i: int) -> None:
    """Fetch the entry of a later id, and the likely row of a nearer one."""
    ids, index, last = pointer(job[_IDS], int64), pointer(job[_INDEX], int64), job[_COUNT] - 1
    prefetch(index, probe.id_hash(ids[min(i + 2 * _AHEAD, last)]) & job[_MASK])
    h = probe.id_hash(ids[min(i + _AHEAD, last)])
    at = h & job[_MASK]
    while index[at] and (index[at] ^ h) & ~_NUMBER:
        at = at + 1 & job[_MASK]
    if index[at]:
        for line in range(0, min(job[_WIDTH] + 63, 576), 64):
            prefetch(pointer(_row(job, (index[at] & _NUMBER) - 1), uint8), line)


@inlined
def _copy(job: Pointer, row: int, line: int, to_row: bool) -> None:
    for column in range(job[_COLUMNS]):
        size = job[_COLUMNS + 2 + 2 * column]
        other = pointer(job[_COLUMNS + 1 + 2 * column] + line * size, uint8)
        if to_row:
            copy_bytes(pointer(row, uint8), other, size)
        else:
            copy_bytes(other, pointer(row, uint8), size)
        row += size


@inlined
def _remove(job: Pointer, at: int) -> None:
    """Later entries close up in the index, and the last row fills the gap."""
    index, mask = pointer(job[_INDEX], int64), job[_MASK]
    number, later = (index[at] & _NUMBER) - 1, at + 1 & mask
    while index[later]:
        if later - probe.id_hash(_id_in(job, index[later])) & mask >= later - at & mask:
            index[at], at = index[later], later
        later = later + 1 & mask
    index[at] = 0
    job[_ROWS] -= 1
    last = pointer(_row(job, job[_ROWS]), int64)
    if number != job[_ROWS]:
        index[_place(job, last[0])] += number - job[_ROWS]
        copy_bytes(pointer(_row(job, number), uint8), pointer(address_of(last), uint8), job[_WIDTH])
    for word in range(job[_WIDTH] // 8):
        advance(last, word)[0] = 0


@Kernel
def _slab_kernel(job: Pointer) -> None:
    ids, index, mode = pointer(job[_IDS], int64), pointer(job[_INDEX], int64), job[_MODE]
    found = 0
    for i in range(job[_COUNT]):
        _look_ahead(job, i)
        at = _place(job, ids[i])
        if not index[at] and mode in (_PUT, _INDEX_ALL):
            job[_ROWS] += 1
            index[at] = probe.id_hash(ids[i]) & ~_NUMBER | job[_ROWS]
        if not index[at] or mode == _INDEX_ALL:
            continue
        if mode == _REMOVE:
            _remove(job, at)
        else:
            _copy(job, _row(job, (index[at] & _NUMBER) - 1), found, mode == _PUT)
        pointer(job[_FOUND], uint8)[i] = 1
        found += 1


class Slab:
    """Its columns are CPU tensors with a line for each row, like `model`'s. The first is the ids.

    One thread uses it at a time. A call that runs out of memory changes no row.
    """

    def __init__(self, model: Sequence[torch.Tensor]) -> None:
        self._forms = [(column.shape[1:], column.dtype) for column in model]
        self._sizes = [shape.numel() * dtype.itemsize for shape, dtype in self._forms]
        self.width, self._rows = -(-sum(self._sizes) // 8) * 8, 0
        # Pages, an offset and a number of chunks. Arrays that last would fragment malloc's heap.
        self._blocks: list[tuple[mmap.mmap, int, int]] = []
        self._addresses, self._index = np.empty(0, np.int64), np.zeros(1, np.int64)

    def __len__(self) -> int:
        return self._rows

    def ids(self) -> np.ndarray:
        firsts = [self._words(block)[:, 0] for block in self._blocks]
        return np.concatenate([np.empty(0, np.int64), *firsts])[: self._rows]

    def get(self, ids: np.ndarray) -> tuple[list[torch.Tensor], np.ndarray]:
        """The columns of those of `ids` that it has, in their order, and a mask of which."""
        columns = [
            torch.from_numpy(np.empty((len(ids), *shape), f"i{dtype.itemsize}")).view(dtype)
            for shape, dtype in self._forms
        ]
        found = self._run(_GET, ids, columns)
        count = np.count_nonzero(found)
        return [column[:count] for column in columns], found

    def put(self, columns: Sequence[torch.Tensor]) -> None:
        """Set rows. If an id comes again, its last row counts."""
        columns = [column.contiguous() for column in columns]
        self._fit(self._rows + len(columns[0]))
        self._run(_PUT, columns[0].numpy(), columns)

    def remove(self, ids: np.ndarray) -> None:
        self._run(_REMOVE, ids, ())
        self._fit(self._rows)

    def _fit(self, rows: int) -> None:
        """Have room for so many `rows`, and not for many more."""
        if not len(self._index) * _MOST_LOAD / 3 <= max(rows, 1) < len(self._index) * _MOST_LOAD:
            ids = self.ids()
            size = 1 << int(max(rows, 1) / _MOST_LOAD).bit_length()
            index = np.ndarray(size, np.int64, *mapped(8 * size))
            self._index, self._rows = index, 0
            self._run(_INDEX_ALL, ids, ())
        wanted, chunk_bytes = -(-rows >> _CHUNK_BITS), self.width << _CHUNK_BITS
        while (held := len(self._addresses)) < wanted:
            # Enough chunks for a huge page, but few beside those that it has.
            chunks = max(min(held, -(-HUGE_PAGE // chunk_bytes)), held // 32, 1)
            start = self._words(block := (*mapped(chunks * chunk_bytes), chunks)).ctypes.data
            self._addresses = np.append(self._addresses, start + chunk_bytes * np.arange(chunks))
            self._blocks.append(block)
        while self._blocks and len(self._addresses) - self._blocks[-1][2] > wanted:
            self._addresses = self._addresses[: -self._blocks.pop()[2]]

    def _words(self, block: tuple[mmap.mmap, int, int]) -> np.ndarray:
        pages, offset, chunks = block
        return np.ndarray((chunks << _CHUNK_BITS, self.width // 8), np.int64, pages, offset)

    def _run(self, mode: int, ids: np.ndarray, columns: Sequence[torch.Tensor]) -> np.ndarray:
        ids, found = np.ascontiguousarray(ids), np.zeros(len(ids), bool)
        index, chunks = self._index.ctypes.data, self._addresses.ctypes.data
        job = [mode, index, len(self._index) - 1, chunks, self.width, self._rows]
        job += ids.ctypes.data, len(ids), found.ctypes.data, len(columns)
        for column, size in zip(columns, self._sizes, strict=False):
            job += column.data_ptr(), size
        self._rows = _slab_kernel(job)[_ROWS]
        return found
