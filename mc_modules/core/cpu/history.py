"""Counts of ids that have no row, in sets of 16 fingerprints. A full set forgets one at random."""

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import int32, int64

from .. import jobs
from ..policies import FREQUENCY
from ..state import HISTORY_WAYS, MAX_COUNT, MAX_REMEMBERED
from . import probe
from .intrinsics import (
    I32,
    I64,
    POINTER,
    equal_lanes,
    instruction,
    load_vector,
    lowest_bit,
    pointer,
    prefetch,
    shift_right,
    stack_array,
    unlikely,
)
from .launch import Pointer, compiled, inlined

# An id's set: its first entry, and masks of those with the id's fingerprint and of the empty ones.
Search = tuple[int, int, int]
# Ids whose addresses are worked out together, in vectors, and how far ahead sets are fetched.
_CHUNK, _AHEAD = 256, 16


@inlined
def set_of(h: int, start: int, size: int) -> int:
    """The first entry of an id's set, in a partition of `size` rows from `start` on."""
    first = probe.scale(shift_right(probe.draws(h), 32), size) & -HISTORY_WAYS
    return start + min(first, max(size - HISTORY_WAYS, 0))


@inlined
def _fingerprint(h: int) -> int:
    return (h >> 8) & 0x7FFFFF


@inlined
def drawn_way(h: int, size: int, step: int) -> int:
    """The entry of a full set that an id takes in this step."""
    return probe.scale(probe.mix(h ^ step), min(size, HISTORY_WAYS))


@instruction(int64, POINTER, int64, int64)
def _with_fingerprint(builder: IRBuilder, history: Value, first: Value, wanted: Value) -> Value:
    entries = load_vector(builder, history, first, ir.VectorType(I32, HISTORY_WAYS))
    return equal_lanes(builder, builder.lshr(entries, entries.type([8] * HISTORY_WAYS)), wanted)


@instruction(int64, POINTER, int64)
def _empty_entries(builder: IRBuilder, history: Value, first: Value) -> Value:
    entries = load_vector(builder, history, first, ir.VectorType(I32, HISTORY_WAYS))
    return equal_lanes(builder, entries, I64(0))


@inlined
def search(history: Pointer, h: int, first: int, size: int) -> Search:
    fingerprint = _fingerprint(h)
    if not unlikely(size < HISTORY_WAYS):
        empty = _empty_entries(history, first)
        return first, _with_fingerprint(history, first, fingerprint) & ~empty, empty
    same = empty = 0
    for way in range(size):
        entry = history[first + way]
        same |= (entry != 0 and entry >> 8 == fingerprint) << way
        empty |= (entry == 0) << way
    return first, same, empty


@inlined
def count_in(history: Pointer, found: Search) -> int:
    """The id's count, or 0. Whether it has one is unpredictable, so nothing branches on that."""
    first, same, _ = found
    return history[first + lowest_bit(same) % HISTORY_WAYS] & MAX_REMEMBERED & -int64(same != 0)


@inlined
def remove(history: Pointer, found: Search) -> Search:
    """Clear the id's entry, if it has one. Returns what a new search would."""
    first, same, empty = found
    history[first + lowest_bit(same) % HISTORY_WAYS] &= -int64(same == 0)
    return first, same & (same - 1), empty | (same & -same)


@inlined
def put(history: Pointer, found: Search, h: int, count: int, drawn: int) -> None:
    """Write a count over the id's own entry, else the first empty one, else the `drawn` one."""
    first, same, empty = found
    way = lowest_bit(same | empty << HISTORY_WAYS | 1 << drawn + 2 * HISTORY_WAYS) % HISTORY_WAYS
    history[first + way] = _fingerprint(h) << 8 | min(max(count, 1), MAX_REMEMBERED)


@inlined
def remembers_evicted(map_: Pointer) -> bool:
    return map_[jobs.RANKING] == FREQUENCY or map_[jobs.CONTESTS] != 0


@compiled
def remember_evicted(map_: Pointer, ids: Pointer, uses: Pointer, count: int, step: int) -> None:
    """Put in the counts of evicted `ids`. Where `uses` is 0, nobody was evicted."""
    history = pointer(map_[jobs.HISTORY], int32)
    hashes, sets = stack_array(_CHUNK), stack_array(_CHUNK)
    sizes, drawn = stack_array(_CHUNK), stack_array(_CHUNK)
    for at in range(0, count if remembers_evicted(map_) else 0, _CHUNK):
        known = min(_CHUNK, count - at)
        for i in range(known):
            hashes[i] = probe.id_hash(ids[at + i])
            _, start, sizes[i] = probe.locate(map_, hashes[i])
            sets[i] = set_of(hashes[i], start, sizes[i])
            drawn[i] = drawn_way(hashes[i], sizes[i], step)
        for i in range(known):
            prefetch(history, sets[min(i + _AHEAD, known - 1)])
            if uses[at + i]:
                found = search(history, hashes[i], sets[i], sizes[i])
                put(history, found, hashes[i], uses[at + i] & MAX_COUNT, drawn[i])
