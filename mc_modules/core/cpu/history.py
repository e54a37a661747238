"""Counts of ids that have no row, in sets of 16 fingerprints. A full set forgets one at random."""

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
def take(history: Pointer, h: int, start: int, size: int) -> int:
    """Remove an id's entry, and return its count, or 0."""
    first = set_of(h, start, size)
    same, _ = search_history(history, first, min(size, HISTORY_WAYS), _fingerprint(h))
    if not same:
        return 0
    entry = first + lowest_bit(same)
    count = history[entry] & MAX_REMEMBERED
    history[entry] = 0
    return count


@inlined
def put(history: Pointer, h: int, start: int, size: int, count: int, step: int) -> None:
    """Write a count over the id's own entry, else the first empty one, else one drawn by hash."""
    first, width = set_of(h, start, size), min(size, HISTORY_WAYS)
    same, empty = search_history(history, first, width, _fingerprint(h))
    mask = same if same else empty
    way = lowest_bit(mask) if mask else probe.scale(probe.mix(h ^ step), width)
    history[first + way] = _fingerprint(h) << 8 | min(max(count, 1), MAX_REMEMBERED)
