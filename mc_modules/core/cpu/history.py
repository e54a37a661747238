"""Counts of ids that have no row, in sets of 16 fingerprints. A full set forgets one at random."""

from numba import int64

from ..state import HISTORY_WAYS, MAX_REMEMBERED
from . import probe
from .intrinsics import lowest_bit, shift_right
from .launch import Pointer, inlined
from .vectors import search_history


@inlined
def set_of(h: int, start: int, size: int) -> int:
    """The first entry of an id's set, in a partition of `size` rows from `start` on."""
    first = probe.scale(shift_right(probe.draws(h), 32), size) & -HISTORY_WAYS
    return start + min(first, max(size - HISTORY_WAYS, 0))


@inlined
def _fingerprint(h: int) -> int:
    return (h >> 8) & 0x7FFFFF


@inlined
def _search(history: Pointer, first: int, size: int, fingerprint: int) -> tuple[int, int]:
    """Masks of a set's entries that have this fingerprint, and of its empty ones."""
    if size >= HISTORY_WAYS:
        return search_history(history, first, fingerprint)
    same = empty = 0
    for way in range(size):
        entry = history[first + way]
        same |= (entry != 0 and entry >> 8 == fingerprint) << way
        empty |= (entry == 0) << way
    return same, empty


@inlined
def take(history: Pointer, h: int, start: int, size: int) -> int:
    """Remove an id's entry, and return its count, or 0."""
    first = set_of(h, start, size)
    same, _ = _search(history, first, size, _fingerprint(h))
    # Whether there is one is unpredictable, so nothing branches on it.
    entry, present = first + lowest_bit(same) % HISTORY_WAYS, -int64(same != 0)
    count = history[entry] & MAX_REMEMBERED & present
    history[entry] &= ~present
    return count


@inlined
def put(history: Pointer, h: int, start: int, size: int, count: int, step: int) -> None:
    """Write a count over the id's own entry, else the first empty one, else one drawn by hash."""
    first, width = set_of(h, start, size), min(size, HISTORY_WAYS)
    same, empty = _search(history, first, size, _fingerprint(h))
    drawn = 1 << probe.scale(probe.mix(h ^ step), width)
    way = lowest_bit(same | empty << HISTORY_WAYS | drawn << 2 * HISTORY_WAYS) % HISTORY_WAYS
    history[first + way] = _fingerprint(h) << 8 | min(max(count, 1), MAX_REMEMBERED)
