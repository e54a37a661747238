"""Groups a batch by partition, so that a step works on one cached part of a map at a time.

A map's ids are cut into slices that fit the cache, and each slice is sorted by group: a range of
partitions that gets about `_GROUP_IDS` ids. A group's ids are thus one stretch of every slice.
"""

from typing import NamedTuple

from numba import int32, int64

from . import probe
from .intrinsics import advance, pointer, shift_right, wrapping_multiply
from .launch import ARGS, Pointer, compiled, inlined

_SLICE_IDS = 16384
_GROUP_IDS = 512
_MAX_GROUPS = 1024

# A step's job: addresses, the batch's size, tasks for each map, the maps' address and a phase.
# GROUPED has the sorted ids and then their rows. ENDS has, from each slice's first place on, the
# places at which its groups end.
BATCH, COUNTS, ROWS, LOG, GROUPED, GROUPED_COUNTS, ENDS, WORK = range(ARGS, ARGS + 8)
SIZE, PIECES, MAPS, PHASE = range(ARGS + 8, ARGS + 12)


class Work(NamedTuple):
    """The scratch memory of one group: lines with an int64 for each of its entries."""

    # For each distinct id:
    ids: Pointer
    sightings: Pointer
    reads: Pointer  # by read-only features
    rows: Pointer
    # For each miss, in the order of placing:
    misses: Pointer  # its index among the distinct ids
    hashes: Pointer
    # Any function may use these while it runs.
    spare_misses: Pointer
    spare_hashes: Pointer
    slots: Pointer  # SLOTS_PER_ID int32 for each entry


SLOTS_PER_ID = 8
WORK_LINES = 8 + SLOTS_PER_ID // 2


@inlined
def work_at(address: int, size: int) -> Work:
    base = pointer(address, int64)
    return Work(
        base,
        advance(base, size),
        advance(base, 2 * size),
        advance(base, 3 * size),
        advance(base, 4 * size),
        advance(base, 5 * size),
        advance(base, 6 * size),
        advance(base, 7 * size),
        pointer(address + 8 * 8 * size, int32),
    )


@inlined
def slices_of(map_: Pointer) -> int:
    return (map_[probe.END] - map_[probe.BEGIN] + _SLICE_IDS - 1) // _SLICE_IDS


@inlined
def _slice_start(map_: Pointer, index: int) -> int:
    count = map_[probe.END] - map_[probe.BEGIN]
    return map_[probe.BEGIN] + count * index // max(slices_of(map_), 1)


@inlined
def groups_of(map_: Pointer) -> tuple[int, int]:
    """The number of groups, and the shift that turns a local partition into its group."""
    most = min(max((map_[probe.END] - map_[probe.BEGIN]) // _GROUP_IDS, 1), _MAX_GROUPS)
    last, shift = map_[probe.LOCAL_PARTITIONS] - 1, 0
    while last >> shift >= most:
        shift += 1
    return (last >> shift) + 1, shift


@compiled
def stretch_of(job: Pointer, map_: Pointer, index: int, low: int, high: int) -> tuple[int, int]:
    """The places of the groups from `low` to `high` in slice `index`."""
    start = _slice_start(map_, index)
    ends = advance(pointer(job[ENDS], int64), start)
    return ends[low - 1] if low else start, ends[high - 1] if high else start


@compiled
def size_of(job: Pointer, map_: Pointer, low: int, high: int) -> int:
    """How many of the batch's entries are in the groups from `low` to `high`."""
    size = 0
    for index in range(slices_of(map_)):
        begin, end = stretch_of(job, map_, index, low, high)
        size += end - begin
    return size


@inlined
def _sort_slice(job: Pointer, map_: Pointer, begin: int, end: int) -> None:
    """A counting sort, which leaves each entry's new place in `rows`."""
    batch, rows = pointer(job[BATCH], int64), pointer(job[ROWS], int64)
    grouped, ends = pointer(job[GROUPED], int64), advance(pointer(job[ENDS], int64), begin)
    total, offset = map_[probe.PARTITIONS], map_[probe.FIRST_PARTITION]
    local, (groups, shift) = map_[probe.LOCAL_PARTITIONS], groups_of(map_)
    for group in range(groups):
        ends[group] = 0
    for i in range(begin, end):
        rows[i] = probe.local_partition(probe.id_hash(batch[i]), total, offset, local) >> shift
    for i in range(begin, end):
        ends[rows[i]] += 1
    place = begin
    for group in range(groups):
        ends[group], place = place, place + ends[group]
    for i in range(begin, end):
        group = rows[i]
        place = ends[group]
        grouped[place], rows[i], ends[group] = batch[i], place, place + 1
    if job[COUNTS]:
        counts, grouped_counts = pointer(job[COUNTS], int32), pointer(job[GROUPED_COUNTS], int32)
        for i in range(begin, end):
            grouped_counts[rows[i]] = counts[i]


@compiled
def sort_slices(job: Pointer, map_: Pointer, low: int, high: int) -> None:
    for index in range(low, high):
        _sort_slice(job, map_, _slice_start(map_, index), _slice_start(map_, index + 1))


@compiled
def unsort_slices(job: Pointer, map_: Pointer, low: int, high: int) -> None:
    """Bring the rows in GROUPED back to the batch's order."""
    rows, grouped = pointer(job[ROWS], int64), pointer(job[GROUPED], int64)
    for i in range(_slice_start(map_, low), _slice_start(map_, high)):
        rows[i] = grouped[rows[i]]


@compiled
def merge_repeats(job: Pointer, map_: Pointer, group: int, size: int, work: Work) -> int:
    """List a group's distinct ids in `work`, with their counts, and return how many there are.

    Each of the group's `size` entries in GROUPED becomes its id's index in that list.
    """
    grouped, slots = pointer(job[GROUPED], int64), work.slots
    ids, sightings, reads = work.ids, work.sightings, work.reads
    counts = job[GROUPED_COUNTS] if job[COUNTS] else 0
    bits = 1
    while 2 << bits <= SLOTS_PER_ID * size:
        bits += 1
    for slot in range(1 << bits):
        slots[slot] = -1
    for i in range(size):
        sightings[i] = reads[i] = 0
    distinct = 0
    for index in range(slices_of(map_)):
        begin, end = stretch_of(job, map_, index, group, group + 1)
        for place in range(begin, end):
            id_ = ids[distinct] = grouped[place]
            slot = shift_right(wrapping_multiply(id_, probe.GOLDEN), 64 - bits)
            while True:
                # Whether the id is new is unpredictable, so nothing branches on it.
                new = int64(slots[slot]) >> 63
                own = slots[slot] + (new & (distinct + 1))
                if ids[own] == id_:
                    break
                slot = (slot + 1) & ((1 << bits) - 1)
            slots[slot], grouped[place] = own, own
            distinct -= new
        for place in range(begin, end):
            count = probe.count_at(counts, place)
            sightings[grouped[place]] += max(count, 0)
            if count < 0:
                reads[grouped[place]] -= count
    return distinct


@compiled
def hand_out_rows(job: Pointer, map_: Pointer, group: int, rows: Pointer) -> None:
    """Replace the indices that `merge_repeats` left in GROUPED with their `rows`."""
    grouped = pointer(job[GROUPED], int64)
    for index in range(slices_of(map_)):
        begin, end = stretch_of(job, map_, index, group, group + 1)
        for place in range(begin, end):
            grouped[place] = rows[grouped[place]]
