"""Turns a batch into requests, and requests into bags. A task takes one lookup.

Distinct ids are found by hashing, so the cheaper form of request is known exactly.
"""

from functools import partial

import numpy as np
import torch
from numba import float32, int32, int64, uint8, uint16

from .. import requests as wire
from ..bags import Bags, edges_of
from ..requests import Counted, Form, Unpacked
from . import probe
from .intrinsics import (
    address_of,
    advance,
    atomic_add,
    copy_bytes,
    pointer,
    shift_right,
    wrapping_multiply,
)
from .launch import ARGS, Kernel, Pointer, addresses, compiled, inlined, next_task, threads_for

# Between counting and writing, a lookup keeps these from its first id's place on: each id's number
# among its DISTINCT ids, how often each of those came, and the RANKS that own those or else all.
_LOOKUPS, _NUM_RANKS, _IDS, _OFFSETS, _SCALES, _RESULTS, _FORM = range(ARGS, ARGS + 7)
_NUMBERS, _DISTINCT, _TALLIES, _RANKS = range(ARGS + 7, ARGS + 11)
_SCRATCH, _WORKER_BYTES, _WORKERS = range(ARGS + 11, ARGS + 14)
_SEGMENTS, _WORDS, _FIRST_TERMS, _PICKS, _TERM_OFFSETS, _TERM_SCALES = range(ARGS + 14, ARGS + 20)
# A lookup's results. Each rank's number of ids follows, and then of requests.
_NUM_DISTINCT, _IS_BAD, _RESULT_FIELDS = range(3)
_BY_PART = -1  # in place of a number of distinct ids
_CHEAPER, _PARTS_ONLY, _SINGLY = map(int, (Form.CHEAPER, Form.BY_PART, Form.SINGLY))


@inlined
def _last_at_most(firsts: Pointer, count: int, key: int) -> int:
    """A binary search without branches on the key, which are unpredictable."""
    low = 0
    while count > 1:
        half = count >> 1
        low += half * (firsts[low + half] <= key)
        count -= half
    return low


@compiled
def _find_owners(
    lookup: Pointer, ranks: int, ids: Pointer, size: int, owners: Pointer, table: Pointer
) -> None:
    partitions, firsts = lookup[wire.PARTITIONS], advance(lookup, wire.LOOKUP_FIELDS)
    if lookup[wire.OWNERS] == 1:
        owner = _last_at_most(firsts, ranks, 0)
        for i in range(size):
            owners[i] = owner
    elif not partitions:
        for i in range(size):
            owners[i] = _last_at_most(firsts, ranks, ids[i])
    else:
        for partition in range(partitions):
            table[partition] = _last_at_most(firsts, ranks, partition)
        for i in range(size):
            owners[i] = probe.scale(shift_right(probe.id_hash(ids[i]), 32), partitions)
        for i in range(size):
            owners[i] = table[owners[i]]


@compiled
def _count_parts(
    offsets: Pointer, bags: int, owners: Pointer, ranks: int, counts: Pointer, last_bags: Pointer
) -> int:
    """Count each rank's ids and its parts of bags, and return the number of all parts."""
    for rank in range(ranks):
        last_bags[rank] = -1
    total = 0
    for bag in range(bags):
        for i in range(offsets[bag], offsets[bag + 1]):
            rank = owners[i]
            counts[rank] += (int64(last_bags[rank] != bag) << 32) + 1
            last_bags[rank] = bag
    for rank in range(ranks):
        counts[rank], counts[ranks + rank] = counts[rank] & 0xFFFFFFFF, counts[rank] >> 32
        total += counts[ranks + rank]
    return total


@inlined
def _has_long_bag(offsets: Pointer, bags: int) -> bool:
    longest = 0
    for bag in range(bags):
        longest = max(longest, offsets[bag + 1] - offsets[bag])
    return longest > 1


@inlined
def _bits_for(count: int) -> int:
    bits = 1
    while 1 << bits < count:
        bits += 1
    return bits


@inlined
def _slot(id_: int, bits: int) -> int:
    return shift_right(wrapping_multiply(id_ ^ shift_right(id_, 32), probe.GOLDEN), 64 - bits)


@compiled
def _surely_over(ids: Pointer, size: int, most: int, seen: Pointer) -> bool:
    """Whether the ids reach over `most` slots of a table: a tenth of the cost of counting them."""
    bits, reached = _bits_for(8 * most), 0
    for at in range(1 << bits):
        seen[at] = 0
    for i in range(size):
        at = _slot(ids[i], bits)
        reached += 1 - seen[at]
        seen[at] = 1
        if reached > most:
            return True
    return False


@compiled
def _find_distinct(job: Pointer, first: int, size: int, most: int, table: Pointer) -> int:
    """Number the distinct ids, and return how many; or _BY_PART once there are over `most`."""
    ids = pointer(job[_IDS] + 8 * first, int64)
    distinct = pointer(job[_DISTINCT] + 8 * first, int64)
    numbers = pointer(job[_NUMBERS] + 4 * first, int32)
    tallies = pointer(job[_TALLIES] + 4 * first, int32)
    if job[_FORM] == _SINGLY:
        for i in range(size):
            numbers[i], distinct[i], tallies[i] = i, ids[i], 1
        return size
    bits, count = _bits_for(2 * most + 2), 0
    for at in range(1 << bits):
        table[at] = -1
    for i in range(size):
        at = _slot(ids[i], bits)
        distinct[count], tallies[count] = ids[i], 0  # so that a new id needs no branch
        number = count if table[at] < 0 else table[at]
        while distinct[number] != ids[i]:
            at = (at + 1) & ((1 << bits) - 1)
            number = count if table[at] < 0 else table[at]
        table[at] = numbers[i] = number
        tallies[number] += 1
        count += number == count
        if count > most:
            return _BY_PART
    return count


@compiled
def _count(job: Pointer, lookup: Pointer, results: Pointer, scratch: Pointer) -> None:
    ranks, first, size = job[_NUM_RANKS], lookup[wire.FIRST], lookup[wire.SIZE]
    ids, owners = pointer(job[_IDS] + 8 * first, int64), pointer(job[_RANKS], uint16)
    offsets, bags = pointer(job[_OFFSETS] + 8 * lookup[wire.FIRST_BAG], int64), lookup[wire.BAGS]
    counts, most = advance(results, _RESULT_FIELDS), size
    for i in range(size if lookup[wire.NUM_ROWS] else 0):
        results[_IS_BAD] |= (ids[i] < 0) | (ids[i] >= lookup[wire.NUM_ROWS])
    results[_NUM_DISTINCT] = _BY_PART
    if job[_FORM] == _PARTS_ONLY or (job[_FORM] == _CHEAPER and _has_long_bag(offsets, bags)):
        _find_owners(lookup, ranks, ids, size, advance(owners, first), scratch)
        parts = _count_parts(offsets, bags, owners, ranks, counts, scratch)
        per_request, per_id = lookup[wire.REQUEST_BYTES], lookup[wire.ID_BYTES]
        most = (parts * per_request + size * per_id) // (per_request + per_id)
        seen = pointer(address_of(scratch), uint8)
        if job[_FORM] == _PARTS_ONLY or (most < size and _surely_over(ids, size, most, seen)):
            return
    distinct = results[_NUM_DISTINCT] = _find_distinct(job, first, size, most, scratch)
    if distinct != _BY_PART:
        ids, owners = pointer(job[_DISTINCT] + 8 * first, int64), advance(owners, first)
        _find_owners(lookup, ranks, ids, distinct, owners, scratch)
        for rank in range(ranks):
            counts[rank] = 0
        for i in range(distinct):
            counts[owners[i]] += 1
        for rank in range(ranks):
            counts[ranks + rank] = counts[rank]


@compiled
def _write_by_id(
    job: Pointer, lookup: Pointer, segments: Pointer, distinct: int, term: int, cursors: Pointer
) -> None:
    first, words = lookup[wire.FIRST], job[_WORDS]
    ids, owners = pointer(job[_DISTINCT] + 8 * first, int64), pointer(job[_RANKS], uint16)
    for i in range(distinct):
        rank = owners[first + i]
        segment, at = advance(segments, rank * wire.SEGMENT_FIELDS), cursors[rank]
        cursors[rank] = at + 1
        pointer(words + 4 * segment[wire.IDS_AT], int64)[at] = ids[i]
        tally = pointer(job[_TALLIES], int32)[first + i]
        pointer(words, int32)[segment[wire.KINDS_AT] + at] = tally
        if job[_SCALES]:
            pointer(words, float32)[segment[wire.SCALES_AT] + at] = 1.0
        ids[i] = segment[wire.REPLIES_AT] + at * segment[wire.DIM]
    numbers, picks = pointer(job[_NUMBERS] + 4 * first, int32), pointer(job[_PICKS], int64)
    for i in range(lookup[wire.SIZE]):
        picks[term + i] = ids[numbers[i]]
    if job[_SCALES]:
        target, source = job[_TERM_SCALES] + 4 * term, job[_SCALES] + 4 * first
        copy_bytes(pointer(target, uint8), pointer(source, uint8), 4 * lookup[wire.SIZE])
    if job[_TERM_OFFSETS] != job[_OFFSETS]:
        offsets, term_offsets = pointer(job[_OFFSETS], int64), pointer(job[_TERM_OFFSETS], int64)
        for bag in range(lookup[wire.FIRST_BAG], lookup[wire.FIRST_BAG] + lookup[wire.BAGS]):
            term_offsets[bag] = offsets[bag] - first + term


@compiled
def _write_by_part(
    job: Pointer, lookup: Pointer, segments: Pointer, term: int, cursors: Pointer
) -> None:
    ranks, words, scales = job[_NUM_RANKS], job[_WORDS], job[_SCALES]
    ids, offsets = pointer(job[_IDS], int64), pointer(job[_OFFSETS], int64)
    owners, picks = pointer(job[_RANKS], uint16), pointer(job[_PICKS], int64)
    marks, requests = advance(cursors, ranks), advance(cursors, 2 * ranks)
    for bag in range(lookup[wire.FIRST_BAG], lookup[wire.FIRST_BAG] + lookup[wire.BAGS]):
        pointer(job[_TERM_OFFSETS], int64)[bag] = term
        for i in range(offsets[bag], offsets[bag + 1]):
            segment, at = advance(segments, owners[i] * wire.SEGMENT_FIELDS), cursors[owners[i]]
            cursors[owners[i]] = at + 1
            pointer(words + 4 * segment[wire.IDS_AT], int64)[at] = ids[i]
            if scales:
                pointer(words, float32)[segment[wire.SCALES_AT] + at] = pointer(scales, float32)[i]
        length = offsets[bag + 1] - offsets[bag]
        for i in range(min(ranks, length)):
            rank = i if ranks <= length else int64(owners[offsets[bag] + i])
            if cursors[rank] > marks[rank]:
                segment = advance(segments, rank * wire.SEGMENT_FIELDS)
                pointer(words, int32)[segment[wire.KINDS_AT] + requests[rank]] = -marks[rank]
                picks[term] = segment[wire.REPLIES_AT] + requests[rank] * segment[wire.DIM]
                if scales:  # the owner scales the ids that it sums
                    pointer(job[_TERM_SCALES], float32)[term] = 1.0
                marks[rank] = cursors[rank]
                requests[rank] += 1
                term += 1


@inlined
def _work(job: Pointer, writes: bool) -> None:
    ranks, worker = job[_NUM_RANKS], atomic_add(job, _WORKERS, -1) - 1
    scratch = pointer(job[_SCRATCH] + worker * job[_WORKER_BYTES], int32)
    while worker >= 0:
        task = next_task(job)
        if task < 0:
            return
        lookup = advance(pointer(job[_LOOKUPS], int64), task * (wire.LOOKUP_FIELDS + ranks))
        results = advance(pointer(job[_RESULTS], int64), task * (_RESULT_FIELDS + 2 * ranks))
        if not writes:
            _count(job, lookup, results, scratch)
            continue
        segments = advance(pointer(job[_SEGMENTS], int64), task * ranks * wire.SEGMENT_FIELDS)
        term = pointer(job[_FIRST_TERMS], int64)[task]
        for i in range(3 * ranks):
            scratch[i] = 0
        if results[_NUM_DISTINCT] == _BY_PART:
            _write_by_part(job, lookup, segments, term, scratch)
        else:
            _write_by_id(job, lookup, segments, results[_NUM_DISTINCT], term, scratch)


@Kernel
def _count_kernel(job: Pointer) -> None:
    _work(job, False)


@Kernel
def _write_kernel(job: Pointer) -> None:
    _work(job, True)


def count_requests(lookups: np.ndarray, bags: Bags, form: Form) -> Counted:
    count, ranks = len(lookups), lookups.shape[1] - wire.LOOKUP_FIELDS
    size = int(lookups[-1, wire.FIRST] + lookups[-1, wire.SIZE])
    threads = min(threads_for(size), count)
    most = max(lookups[:, wire.SIZE].max(), lookups[:, wire.PARTITIONS].max(), ranks)
    worker_bytes = 16 * (int(most) + 1)
    results = np.zeros((count, _RESULT_FIELDS + 2 * ranks), np.int64)
    memory = np.empty(threads * worker_bytes + 18 * size, np.uint8)
    kept = memory.ctypes.data + threads * worker_bytes
    args = (
        *(lookups.ctypes.data, ranks, *addresses(*bags[:3]), results.ctypes.data, form),
        *(kept + 8 * size, kept, kept + 12 * size, kept + 16 * size),
        *(memory.ctypes.data, worker_bytes, threads),
    )
    _count_kernel(args, count, threads)
    counts = results[:, _RESULT_FIELDS:].reshape(count, 2, ranks).swapaxes(0, 1)
    by_part = results[:, _NUM_DISTINCT] == _BY_PART
    terms = np.where(by_part, counts[1].sum(1), lookups[:, wire.SIZE])
    write = partial(_write, args, (lookups, results, memory), bags, terms, by_part.any())
    return Counted(counts, results[:, _IS_BAD], write)


def _write(
    args: tuple[int, ...],
    keep_alive: object,
    bags: Bags,
    terms: np.ndarray,
    has_parts: bool,
    segments: np.ndarray,
    words: torch.Tensor,
) -> Bags:
    firsts, offsets = edges_of(terms), bags.offsets
    total = int(firsts[-1])
    picks = words.new_empty(total, dtype=torch.int64)
    scales = None if bags.scales is None else words.new_empty(total, dtype=torch.float32)
    if has_parts and offsets is not None:
        offsets = torch.full_like(offsets, total)
    more = segments.ctypes.data, words.data_ptr(), firsts.ctypes.data
    _write_kernel((*args, *more, *addresses(picks, offsets, scales)), len(terms), args[-1])
    return Bags(picks, offsets, scales)


_FROM, _SEGMENT_LINES = range(ARGS, ARGS + 2)
_TO_IDS, _TO_COUNTS, _TO_SCALES, _TO_OFFSETS, _TO_PLACES = range(ARGS + 2, ARGS + 7)


@Kernel
def _unpack_kernel(job: Pointer) -> None:
    while True:
        task = next_task(job)
        if task < 0:
            return
        segment = advance(pointer(job[_SEGMENT_LINES], int64), task * wire.SEGMENT_FIELDS)
        size, first, base = segment[wire.IDS], segment[wire.FIRST_ID], segment[wire.BASE]
        sent = pointer(job[_FROM] + 4 * segment[wire.IDS_AT], int64)
        kinds = pointer(job[_FROM] + 4 * segment[wire.KINDS_AT], int32)
        ids = pointer(job[_TO_IDS] + 8 * first, int64)
        counts = pointer(job[_TO_COUNTS] + 4 * first, int32)
        by_id = size > 0 and kinds[0] > 0
        for i in range(size):
            ids[i] = sent[i] - base
        for i in range(size):
            counts[i] = kinds[i] if by_id else 1
        if job[_TO_SCALES]:
            source = pointer(job[_FROM] + 4 * segment[wire.SCALES_AT], uint8)
            copy_bytes(pointer(job[_TO_SCALES] + 4 * first, uint8), source, 4 * size)
        offsets = pointer(job[_TO_OFFSETS] + 8 * segment[wire.FIRST_REQUEST], int64)
        places = pointer(job[_TO_PLACES] + 8 * segment[wire.FIRST_REQUEST], int64)
        start, dim = segment[wire.REPLIES_AT], segment[wire.DIM]
        for i in range(segment[wire.REQUESTS]):
            offsets[i], places[i] = first + (i if by_id else -kinds[i]), start + i * dim
        if task == job[1] - 1:
            offsets[segment[wire.REQUESTS]] = first + size


def unpack_requests(segments: np.ndarray, words: torch.Tensor, scaled: bool) -> Unpacked:
    result = Unpacked.allocate(segments, scaled, words.device)
    args = words.data_ptr(), segments.ctypes.data, *addresses(*result)
    _unpack_kernel(args, segments.size // wire.SEGMENT_FIELDS, threads_for(len(result.ids) // 8))
    return result
