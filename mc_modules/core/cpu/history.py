"""Counts of ids that have no row, in sets of 16 fingerprints. A full set forgets one at random."""

from numba import int64

from ..state import HISTORY_WAYS, MAX_REMEMBERED
from . import probe
from .intrinsics import lowest_bit, shift_right, unlikely
from .launch import Pointer, inlined
from .vectors import search_history

# An id's set: its first entry, and masks of those with the id's fingerprint and of the empty ones.
Search = tuple[int, int, int]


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


@inlined
def search(history: Pointer, h: int, first: int, size: int) -> Search:
    fingerprint = _fingerprint(h)
    if not unlikely(size < HISTORY_WAYS):
        same, empty = search_history(history, first, fingerprint)
        return first, same, empty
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
