"""Turns a batch into requests, a lookup to a task. `exchange.layout` describes the result.

A lookup writes from its own offset in the batch on, so no task depends on another's counts.
"""

import numpy as np
import torch
from numba import float32, int32, int64, uint8

from mc_modules.batch.features import Batch
from mc_modules.core.cpu import probe
from mc_modules.core.cpu.intrinsics import (
    advance,
    atomic_add,
    pointer,
    shift_right,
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

from ..exchange.layout import Costs, Requests, Routes

_IDS, _LENGTHS, _SCALES, _SENT, _KINDS, _SENT_SCALES, _CODES, _TERMS = range(ARGS, ARGS + 8)
_LOOKUPS, _RANKS, _PER_ID, _SCRATCH, _MOST_IDS, _WORKERS = range(ARGS + 8, ARGS + 14)
# A lookup: its ids, its bags, its table, a result, and then some arrays of one entry a rank.
_FIRST, _SIZE, _FIRST_BAG, _BAGS, _PARTITIONS, _PER_REQUEST, _BY_ID = range(7)
_FIELDS = 7
_FIRSTS, _SIZES, _ASKS, _STARTS, _CURSORS, _MARKS = range(6)
_ARRAYS = 6
# Scratch words for each id: its rank, a distinct id's place and count, and a hash table.
_SCRATCH_WORDS = 7


@inlined
def _by_rank(lookup: Pointer, which: int, ranks: int) -> Pointer:
    return advance(lookup, _FIELDS + which * ranks)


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
    lookup: Pointer, ranks: int, ids: Pointer, owners: Pointer, table: Pointer
) -> None:
    size, partitions = lookup[_SIZE], lookup[_PARTITIONS]
    firsts = _by_rank(lookup, _FIRSTS, ranks)
    if not partitions:
        for i in range(size):
            owners[i] = _last_at_most(firsts, ranks, ids[i])
        return
    for partition in range(partitions):
        table[partition] = _last_at_most(firsts, ranks, partition)
    if table[0] == table[partitions - 1]:
        for i in range(size):
            owners[i] = table[0]
        return
    for i in range(size):
        owners[i] = probe.scale(shift_right(probe.id_hash(ids[i]), 32), partitions)
    for i in range(size):
        owners[i] = table[owners[i]]


@compiled
def _count_parts(lookup: Pointer, ranks: int, lengths: Pointer, owners: Pointer) -> int:
    """Count each rank's ids, and return the number of the bags' non-empty parts."""
    sizes, last_bags = _by_rank(lookup, _SIZES, ranks), _by_rank(lookup, _MARKS, ranks)
    at = parts = 0
    for bag in range(1, lookup[_BAGS] + 1):
        for i in range(at, at + lengths[bag - 1]):
            rank = owners[i]
            sizes[rank] += 1
            parts += last_bags[rank] != bag
            last_bags[rank] = bag
        at += lengths[bag - 1]
    return parts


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
def _find_distinct(
    ids: Pointer,
    size: int,
    most: int,
    slots: Pointer,
    places: Pointer,
    counts: Pointer,
    table: Pointer,
) -> int:
    """Number the distinct ids in `slots`, and return how many; or -1 once there are over `most`."""
    bits = _bits_for(2 * most)
    mask, distinct = (1 << bits) - 1, 0
    for i in range(mask + 1):
        table[i] = -1
    for i in range(size):
        at = _slot(ids[i], bits)
        while table[at] >= 0 and ids[places[table[at]]] != ids[i]:
            at = (at + 1) & mask
        if table[at] < 0:
            if distinct == most:
                return -1
            table[at], places[distinct], counts[distinct] = distinct, i, 0
            distinct += 1
        slots[i] = table[at]
        counts[table[at]] += 1
    return distinct


@compiled
def _start_cursors(lookup: Pointer, ranks: int) -> None:
    """A rank's ids and its requests' kinds both start where the ids of the ranks before it end."""
    at = lookup[_FIRST]
    for rank in range(ranks):
        for which in (_STARTS, _CURSORS, _MARKS):
            _by_rank(lookup, which, ranks)[rank] = at
        at += _by_rank(lookup, _SIZES, ranks)[rank]


@compiled
def _ask_by_id(
    job: Pointer, lookup: Pointer, distinct: int, owners: Pointer, places: Pointer, counts: Pointer
) -> None:
    ranks, first = job[_RANKS], lookup[_FIRST]
    sizes, asks = _by_rank(lookup, _SIZES, ranks), _by_rank(lookup, _ASKS, ranks)
    for rank in range(ranks):
        sizes[rank] = 0
    for slot in range(distinct):
        sizes[owners[places[slot]]] += 1
    for rank in range(ranks):
        asks[rank] = sizes[rank]
    _start_cursors(lookup, ranks)
    cursors, ids = _by_rank(lookup, _CURSORS, ranks), advance(pointer(job[_IDS], int64), first)
    for slot in range(distinct):
        rank = owners[places[slot]]
        at = cursors[rank]
        cursors[rank] = at + 1
        pointer(job[_SENT], int64)[at] = ids[places[slot]]
        pointer(job[_KINDS], int32)[at] = counts[slot]
        counts[slot] = at - first
        if job[_SCALES]:
            pointer(job[_SENT_SCALES], float32)[at] = 1.0
    codes = advance(pointer(job[_CODES], int64), first)
    for i in range(lookup[_SIZE]):
        codes[i] = int64(owners[i]) << 32 | counts[codes[i]]
    for bag in range(lookup[_FIRST_BAG], lookup[_FIRST_BAG] + lookup[_BAGS]):
        pointer(job[_TERMS], int32)[bag] = pointer(job[_LENGTHS], int32)[bag]


@compiled
def _ask_by_part(job: Pointer, lookup: Pointer, owners: Pointer) -> None:
    ranks, first = job[_RANKS], lookup[_FIRST]
    _start_cursors(lookup, ranks)
    starts, asks = _by_rank(lookup, _STARTS, ranks), _by_rank(lookup, _ASKS, ranks)
    cursors, marks = _by_rank(lookup, _CURSORS, ranks), _by_rank(lookup, _MARKS, ranks)
    ids, sent = advance(pointer(job[_IDS], int64), first), pointer(job[_SENT], int64)
    codes, scales = advance(pointer(job[_CODES], int64), first), job[_SCALES]
    at = terms = 0
    for bag in range(lookup[_FIRST_BAG], lookup[_FIRST_BAG] + lookup[_BAGS]):
        before, length = terms, pointer(job[_LENGTHS], int32)[bag]
        for i in range(at, at + length):
            place = cursors[owners[i]]
            cursors[owners[i]] = place + 1
            sent[place] = ids[i]
            if scales:
                pointer(job[_SENT_SCALES], float32)[place] = pointer(scales, float32)[first + i]
        # This form is chosen where bags are longer than there are ranks.
        for rank in range(ranks if length else 0):
            if cursors[rank] > marks[rank]:
                ask = starts[rank] + asks[rank]
                pointer(job[_KINDS], int32)[ask] = marks[rank] - cursors[rank]
                codes[terms] = rank << 32 | ask - first
                marks[rank] = cursors[rank]
                asks[rank] += 1
                terms += 1
        pointer(job[_TERMS], int32)[bag] = terms - before
        at += length


@Kernel
def _plan_kernel(job: Pointer) -> None:
    """Leaves each term a code: its rank << 32 | its request's place from the lookup's first."""
    ranks, most_ids = job[_RANKS], job[_MOST_IDS]
    worker = atomic_add(job, _WORKERS, -1) - 1
    scratch = job[_SCRATCH] + 4 * worker * most_ids * _SCRATCH_WORDS
    owners, table = pointer(scratch, int32), pointer(scratch + 12 * most_ids, int32)
    places, counts = advance(owners, most_ids), advance(owners, 2 * most_ids)
    while worker >= 0:
        task = next_task(job)
        if task < 0:
            return
        lookup = advance(pointer(job[_LOOKUPS], int64), task * (_FIELDS + _ARRAYS * ranks))
        ids, size = advance(pointer(job[_IDS], int64), lookup[_FIRST]), lookup[_SIZE]
        _find_owners(lookup, ranks, ids, owners, table)
        most, per_request = size, lookup[_PER_REQUEST]
        if per_request:
            lengths = advance(pointer(job[_LENGTHS], int32), lookup[_FIRST_BAG])
            parts = _count_parts(lookup, ranks, lengths, owners)
            most = (parts * per_request + size * job[_PER_ID]) // (per_request + job[_PER_ID])
        slots, distinct = advance(pointer(job[_CODES], int64), lookup[_FIRST]), -1
        if most == size or not _surely_over(
            ids, size, most, pointer(scratch + 12 * most_ids, uint8)
        ):
            distinct = _find_distinct(ids, size, most, slots, places, counts, table)
        lookup[_BY_ID] = distinct >= 0
        if distinct >= 0:
            _ask_by_id(job, lookup, distinct, owners, places, counts)
        else:
            _ask_by_part(job, lookup, owners)


_FROM, _TO, _SPANS, _SHIFTS, _NUM_LOOKUPS, _NUM_RANKS = range(ARGS, ARGS + 6)


@Kernel
def _picks_kernel(job: Pointer) -> None:
    """Joins the lookups' codes, and turns each into the place of its reply."""
    codes, picks, at = pointer(job[_FROM], int64), pointer(job[_TO], int64), 0
    spans = pointer(job[_SPANS], int64)
    for lookup in range(job[_NUM_LOOKUPS]):
        shifts = advance(pointer(job[_SHIFTS], int64), lookup * job[_NUM_RANKS])
        for i in range(spans[2 * lookup], spans[2 * lookup] + spans[2 * lookup + 1]):
            picks[at] = shifts[codes[i] >> 32] + (codes[i] & 0xFFFFFFFF)
            at += 1


def _describe(batch: Batch, routes: Routes, costs: Costs | None) -> np.ndarray:
    lookups, ranks = routes.firsts.shape
    fields = np.zeros((lookups, _FIELDS + _ARRAYS * ranks), np.int64)
    fields[:, _SIZE], fields[:, _BAGS] = batch.sizes, batch.bags
    fields[1:, _FIRST], fields[1:, _FIRST_BAG] = fields[:-1, [_SIZE, _BAGS]].cumsum(axis=0).T
    fields[:, _PARTITIONS] = routes.partitions
    fields[:, _PER_REQUEST] = 0 if costs is None else costs.per_request
    fields[:, _FIELDS : _FIELDS + ranks] = routes.firsts
    return fields


def plan_on_cpu(batch: Batch, routes: Routes, costs: Costs | None) -> Requests:
    """What `exchange.requests.plan_requests` returns, by hashing rather than sorting."""
    (lookups, ranks), size, most = (
        routes.firsts.shape,
        len(batch.ids),
        max(*batch.sizes, int(routes.partitions.max()), 1),
    )
    fields, threads = _describe(batch, routes, costs), min(threads_for(size), lookups)
    words = batch.lengths.new_empty(size * (3 if batch.scales is None else 4))
    codes, lengths = torch.empty_like(batch.ids), torch.empty_like(batch.lengths)
    scratch, base = batch.lengths.new_empty(threads * most * _SCRATCH_WORDS), words.data_ptr()
    _plan_kernel(
        (
            batch.ids.data_ptr(),
            batch.lengths.data_ptr(),
            0 if batch.scales is None else batch.scales.data_ptr(),
            *(base, base + 8 * size, base + 12 * size, codes.data_ptr(), lengths.data_ptr()),
            *(fields.ctypes.data, ranks, 0 if costs is None else costs.per_id),
            *(scratch.data_ptr(), most, threads),
        ),
        lookups,
        threads,
    )
    by_rank = fields[:, _FIELDS:].reshape(lookups, _ARRAYS, ranks)
    sizes, asks, first = by_rank[:, _SIZES], by_rank[:, _ASKS], fields[:, _FIRST, None]
    own = by_rank[:, _STARTS]
    starts = [2 * own, 2 * size + own, 3 * size + own]

    terms = np.where(fields[:, _BY_ID], batch.sizes, asks.sum(axis=1))
    spans, picks = np.stack([first[:, 0], terms], axis=1), codes.new_empty(int(terms.sum()))
    shifts = np.ascontiguousarray(routes.reply_starts(asks) - (own - first))
    addresses = codes.data_ptr(), picks.data_ptr(), spans.ctypes.data, shifts.ctypes.data
    _picks_kernel((*addresses, lookups, ranks))
    by_id = fields[:, _BY_ID].astype(bool).tolist()
    return Requests(words, np.stack(starts), sizes, asks, by_id, picks, lengths)
