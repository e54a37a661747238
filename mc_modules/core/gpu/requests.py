"""Turns a batch into requests by one sort, and requests into bags.

The host picks each lookup's form beforehand, from the mean length of its bags. Ids are then sorted
by segment, and within one by hash or by bag, so that each request is a run of them.
"""

from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl

from .. import requests as wire
from ..bags import Bags, edges_of
from ..requests import Counted, Form, Unpacked
from .blocks import BLOCK, blocks_for, last_at_most, widen
from .devices import launching_on, upload
from .probe import id_hash, scale

# A lookup in a job: its line, then its form and whether it is bad, then a total for each rank.
_PARTITIONS, _NUM_ROWS, _FIRST, _FIRST_BAG, _FIRSTS = map(
    tl.constexpr, (wire.PARTITIONS, wire.NUM_ROWS, wire.FIRST, wire.FIRST_BAG, wire.LOOKUP_FIELDS)
)
_IDS, _REQUESTS, _IDS_AT, _SCALES_AT, _KINDS_AT, _REPLIES_AT, _DIM = map(tl.constexpr, range(7))
_FIRST_ID, _FIRST_REQUEST, _BASE, _SEGMENT_FIELDS = map(tl.constexpr, range(7, 11))
# A key is `segment << _HASH_BITS | hash`, where a part's hash is 0 and an id's is odd. Two ids with
# the same hash can interleave, which only makes more requests.
_HASH_BITS = tl.constexpr(40)
# A total counts requests in its low word, and the ids that are sent in its high one.
_LOW_WORD = tl.constexpr(0xFFFFFFFF)
# One lane adds up a request's gradient, so a hot id has a request for each this many occurrences.
_LONGEST_RUN = 128


@triton.jit
def _block(size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    places = widen(tl.program_id(0)) * BLOCK + tl.arange(0, BLOCK)
    return places, places < size


@triton.jit(do_not_specialize=["lookups", "ranks", "ids", "size", "offsets", "num_bags"])
def _key_kernel(
    job: tl.tensor,
    lookups: tl.int64,
    ranks: tl.int64,
    ids: tl.tensor,
    size: tl.int64,
    offsets: tl.tensor,
    num_bags: tl.int64,
    keys: tl.tensor,
    lines: tl.tensor,
) -> None:
    """Writes each id's key, and its bag's number in its lookup.

    No race: a program writes its own ids' entries, and all that find a lookup bad write the same.
    """
    places, valid = _block(size)
    stride = _FIRSTS + 2 + 2 * widen(ranks)
    number = last_at_most(job + _FIRST, lookups, places, stride)
    lookup, id_ = job + number * stride, tl.load(ids + places, valid, other=0)
    h, partitions, rows = id_hash(id_), tl.load(lookup + _PARTITIONS), tl.load(lookup + _NUM_ROWS)
    position = tl.where(partitions > 0, scale(h >> 32, partitions), id_)
    segment = number * ranks + last_at_most(lookup + _FIRSTS, ranks, position, 1)
    by_id = tl.load(lookup + _FIRSTS + ranks) != 0
    hashed = tl.where(by_id, (h >> (64 - _HASH_BITS)).to(tl.int64) | 1, 0)
    tl.store(keys + places, (segment << _HASH_BITS) + hashed, valid)
    tl.store(lookup + _FIRSTS + ranks + 1, 1, valid & (rows > 0) & ((id_ < 0) | (id_ >= rows)))
    line = places - tl.load(lookup + _FIRST)
    if offsets is not None:
        line = last_at_most(offsets, num_bags, places, 1) - tl.load(lookup + _FIRST_BAG)
    tl.store(lines + places, line, valid)


@triton.jit
def _total_of(job: tl.tensor, ranks: tl.tensor, segment: tl.tensor) -> tl.tensor:
    return (
        job + segment // ranks * (_FIRSTS + 2 + 2 * ranks) + _FIRSTS + ranks + 2 + segment % ranks
    )


@triton.jit(do_not_specialize=["ranks", "ids", "size", "longest"])
def _flag_kernel(
    job: tl.tensor,
    ranks: tl.int64,
    ids: tl.tensor,
    size: tl.int64,
    keys: tl.tensor,
    order: tl.tensor,
    lines: tl.tensor,
    longest: tl.int64,
    flags: tl.tensor,
) -> None:
    """Flags each sorted id that begins a request or is sent, and totals those for each segment.

    No race: a program writes its own flags, and adds integers atomically.
    """
    places, valid = _block(size)
    follows = valid & (places > 0)
    key, before = tl.load(keys + places, valid, other=0), tl.load(keys + places - 1, follows, -1)
    by_id = (key & 1) != 0
    at, last = tl.load(order + places, valid, other=0), tl.load(order + places - 1, follows, 0)
    other_id = tl.load(ids + at, valid & by_id, 0) != tl.load(ids + last, valid & by_id, 0)
    other_bag = tl.load(lines + at, valid & ~by_id, 0) != tl.load(lines + last, valid & ~by_id, 0)
    begins = valid & ((key != before) | other_id | other_bag | (by_id & (places % longest == 0)))
    flag = begins.to(tl.int64) + ((begins | (valid & ~by_id)).to(tl.int64) << 32)
    tl.store(flags + places, flag, valid)

    # Only the lanes at which a segment's share of this block begins or ends add to its total.
    lanes, segment, running = tl.arange(0, BLOCK), key >> _HASH_BITS, tl.cumsum(flag, 0)
    after = tl.load(keys + places + 1, places + 1 < size, other=-1)
    total = _total_of(job, widen(ranks), segment)
    opens = valid & (before >> _HASH_BITS != segment)
    tl.atomic_add(total, flag - running, mask=opens, sem="relaxed")
    closes = valid & ((after >> _HASH_BITS != segment) | (lanes == BLOCK - 1))
    tl.atomic_add(total, running, mask=closes, sem="relaxed")


@triton.jit(do_not_specialize=["ids", "size", "scales"])
def _write_kernel(
    segments: tl.tensor,
    ids: tl.tensor,
    size: tl.int64,
    scales: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    lines: tl.tensor,
    totals: tl.tensor,
    words: tl.tensor,
    picks: tl.tensor,
    term_scales: tl.tensor,
    row_picks: tl.tensor,
    row_offsets: tl.tensor,
    row_scales: tl.tensor,
    row_places: tl.tensor,
) -> None:
    """Writes the words, which start as zeros, and the terms both by bag and by request.

    No race: `order` lists an id once, one lane begins a request, and counts are added atomically.
    """
    places, valid = _block(size)
    key, at = tl.load(keys + places, valid, other=0), tl.load(order + places, valid, other=0)
    total = tl.load(totals + places, valid, other=0)
    begins = valid & (((total - tl.load(totals + places - 1, valid & (places > 0), 0)) & 1) != 0)
    by_id, segment = (key & 1) != 0, segments + (key >> _HASH_BITS) * _SEGMENT_FIELDS
    request = (total & _LOW_WORD) - 1
    number = request - tl.load(segment + _FIRST_REQUEST)
    index, is_sent = (total >> 32) - 1 - tl.load(segment + _FIRST_ID), begins | (valid & ~by_id)

    sent = (words + tl.load(segment + _IDS_AT)).to(tl.pointer_type(tl.int64))
    tl.store(sent + index, tl.load(ids + at, is_sent, other=0), is_sent)
    is_term, kind = begins | (valid & by_id), tl.where(by_id, 1, -index).to(tl.int32)
    tl.atomic_add(words + tl.load(segment + _KINDS_AT) + number, kind, mask=is_term, sem="relaxed")

    reply = tl.load(segment + _REPLIES_AT) + number * tl.load(segment + _DIM)
    tl.store(picks + at, tl.where(is_term, reply, -1), valid)
    tl.store(row_picks + places, tl.load(lines + at, is_term, other=-1), valid)
    tl.store(row_offsets + request, places, begins)
    tl.store(row_offsets + request + 1, places + 1, places == size - 1)
    tl.store(row_places + request, reply, begins)
    if scales is not None:  # an owner scales the ids that it sums
        factor = tl.load(scales + at, valid, other=0.0)
        bits = tl.where(by_id, 1.0, factor).to(tl.int32, bitcast=True)
        tl.store(words + tl.load(segment + _SCALES_AT) + index, bits, is_sent)
        tl.store(term_scales + at, tl.where(by_id, factor, 1.0), valid)
        tl.store(row_scales + places, tl.where(by_id, factor, 1.0), valid)


@triton.jit(do_not_specialize=["count", "size", "requests"])
def _unpack_kernel(
    segments: tl.tensor,
    count: tl.int64,
    words: tl.tensor,
    size: tl.int64,
    requests: tl.int64,
    ids: tl.tensor,
    counts: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    places: tl.tensor,
) -> None:
    """No race: a lane writes one id and one request."""
    at, valid = _block(size)
    number = last_at_most(segments + _FIRST_ID, count, at, _SEGMENT_FIELDS)
    segment = segments + number * _SEGMENT_FIELDS
    index = at - tl.load(segment + _FIRST_ID)
    sent = (words + tl.load(segment + _IDS_AT)).to(tl.pointer_type(tl.int64))
    tl.store(ids + at, tl.load(sent + index, valid, other=0) - tl.load(segment + _BASE), valid)
    has_kind = valid & (index < tl.load(segment + _REQUESTS))
    kind = tl.load(words + tl.load(segment + _KINDS_AT) + index, has_kind, other=1)
    tl.store(counts + at, tl.maximum(kind, 1), valid)
    if scales is not None:
        bits = tl.load(words + tl.load(segment + _SCALES_AT) + index, valid, other=0)
        tl.store(scales + at, bits.to(tl.float32, bitcast=True), valid)

    number = last_at_most(segments + _FIRST_REQUEST, count, at, _SEGMENT_FIELDS)
    segment, valid = segments + number * _SEGMENT_FIELDS, at < requests
    index = at - tl.load(segment + _FIRST_REQUEST)
    kind = tl.load(words + tl.load(segment + _KINDS_AT) + index, valid, other=0)
    first = tl.load(segment + _FIRST_ID) + tl.where(kind > 0, index, -widen(kind))
    tl.store(offsets + at, tl.where(valid, first, size), at <= requests)
    tl.store(places + at, tl.load(segment + _REPLIES_AT) + index * tl.load(segment + _DIM), valid)


def _by_id(lookups: np.ndarray, form: Form) -> np.ndarray:
    """Parts are taken to be cheaper where there would be under half as many as there are ids."""
    if form != Form.CHEAPER:
        return np.full(len(lookups), form != Form.BY_PART)
    length, owners = lookups[:, wire.SIZE] / lookups[:, wire.BAGS].clip(1), lookups[:, wire.OWNERS]
    return 2 * owners * (1 - (1 - 1 / owners) ** length) >= length


def count_requests(lookups: np.ndarray, bags: Bags, form: Form) -> Counted:
    ids, (count, ranks) = bags.picks, lookups[:, wire.LOOKUP_FIELDS :].shape
    assert ids is not None
    size, grid = len(ids), (blocks_for(len(ids)),)
    num_bags = 0 if bags.offsets is None else len(bags.offsets) - 1
    fields = np.column_stack([lookups, _by_id(lookups, form), np.zeros((count, 1 + ranks), int)])
    with launching_on(ids.device):
        job, keys, lines = upload(fields, ids.device), torch.empty_like(ids), torch.empty_like(ids)
        _key_kernel[grid](job, count, ranks, ids, size, bags.offsets, num_bags, keys, lines)
        flags, (keys, order) = keys, keys.sort(stable=True)
        longest = 1 if form == Form.SINGLY else _LONGEST_RUN
        _flag_kernel[grid](job, ranks, ids, size, keys, order, lines, longest, flags)
    sorted_ids = keys, order, lines, flags.cumsum(0)
    fields = job.cpu().numpy()
    counts = np.stack([fields[:, -ranks:] >> 32, fields[:, -ranks:] & _LOW_WORD.value])
    return Counted(counts, fields[:, -ranks - 1], partial(_write, ids, bags, sorted_ids))


def _write(
    ids: torch.Tensor,
    bags: Bags,
    sorted_ids: tuple[torch.Tensor, ...],
    segments: np.ndarray,
    words: torch.Tensor,
) -> Bags:
    edges = edges_of(segments[:, :, wire.REQUESTS].sum(1))
    scales, row_scales = (
        None if bags.scales is None else torch.empty_like(bags.scales) for _ in range(2)
    )
    picks, requests = torch.empty_like(ids), int(edges[-1])
    by_row = Bags(
        torch.empty_like(ids), ids.new_empty(requests + 1), row_scales, ids.new_empty(requests)
    )
    with launching_on(ids.device):
        given = upload(segments, ids.device), ids, len(ids), bags.scales, *sorted_ids
        _write_kernel[(blocks_for(len(ids)),)](*given, words.zero_(), picks, scales, *by_row[:4])
    return Bags(picks, bags.offsets, scales, by_row=(by_row, edges))


def unpack_requests(segments: np.ndarray, words: torch.Tensor, scaled: bool) -> Unpacked:
    result = Unpacked.allocate(segments, scaled, words.device)
    size, count = len(result.ids), segments.size // wire.SEGMENT_FIELDS
    with launching_on(words.device):
        given = upload(segments, words.device), count, words, size, len(result.places)
        _unpack_kernel[(blocks_for(size + 1),)](*given, *result)
    return result
