"""Lists a batch's distinct misses in the order of their hashes, which follows from the ids alone.

One occurrence of each id, its leader, stands for all. Hashes are uniform, so a counting sort into
bins of a few leaders each leaves little to compare. Unlike a sort of the whole batch, this costs
in proportion to the misses, whose number the host does not know: programs beyond them do nothing.

With contests, a partition has a run of bins for each strength, the strongest first. A strength
is known only once all sightings are summed, so a call with such a map takes one more launch.

Slots and links hold a place in the batch plus one, so that zeroed memory is empty.
"""

import triton
import triton.language as tl

from .balance import DISTINCT_MISSES, RETURNS, tally_of
from .blocks import BLOCK, any_of, load_counts
from .choose import strength
from .constants import STRENGTHS
from .history import load_sets, take
from .job import (
    BEGIN,
    CONTESTS,
    END,
    FIRST_BIN,
    HISTORY,
    MISSES,
    PARTITION_BINS,
    STARTS,
    block_of,
    tensor_at,
)
from .probe import draws, id_hash, position_in, scale

SLOTS_PER_ID = tl.constexpr(2)


@triton.jit
def end_of_misses(map_: tl.tensor) -> tl.tensor:
    return tl.load(map_ + BEGIN) + tl.load(map_ + MISSES)


@triton.jit
def column_of_bin(map_: tl.tensor, bin_ends: tl.tensor, bin_: tl.tensor) -> tl.tensor:
    """The column of the log at which the ids of a bin start."""
    before_map = tl.load(bin_ends + tl.load(map_ + FIRST_BIN) - 1)
    return tl.load(bin_ends + bin_ - 1) - before_map + tl.load(map_ + BEGIN)


@triton.jit
def _link(
    map_: tl.tensor,
    h: tl.tensor,
    rank: tl.tensor,
    place: tl.tensor,
    leads: tl.tensor,
    heads: tl.tensor,
    links: tl.tensor,
    bins_of: tl.tensor,
    bin_sizes: tl.tensor,
) -> None:
    """Add leaders to their bins' lists. A `rank` is 0 for the strongest, or without contests."""
    position, bins = position_in(map_, h), tl.load(map_ + PARTITION_BINS)
    run = tl.where(tl.load(map_ + CONTESTS) != 0, bins // STRENGTHS, bins)
    bin_ = tl.load(map_ + FIRST_BIN) + (position >> 32) * bins + rank * run + scale(position, run)
    tl.store(bins_of + place, bin_, leads)
    tl.atomic_add(bin_sizes + bin_, 1, mask=leads, sem="relaxed")
    following = tl.atomic_xchg(heads + bin_, place + 1, mask=leads, sem="relaxed")
    tl.store(links + place, following, leads)


@triton.jit
def _leaders_from(
    at: tl.tensor, end: tl.tensor, batch: tl.tensor, misses: tl.tensor, leaders: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For a block of the list of misses: their places, which of them lead, and those ids."""
    index = at + tl.arange(0, BLOCK)
    place = tl.load(misses + index, index < end, other=0)
    leads = tl.load(leaders + index, index < end, other=-1) == place
    return place, leads, tl.load(batch + place, leads, other=0)


@triton.jit
def _elect(
    map_: tl.tensor, slots: tl.tensor, batch: tl.tensor, place: tl.tensor, id_: tl.tensor
) -> tl.tensor:
    """The place of each id's leader: the first occurrence to claim a slot, by linear probing.

    Triton's compare-and-swap takes no mask. A lane that is done repeats its last, to no effect.
    """
    begin = tl.load(map_ + BEGIN)
    size = tl.minimum((tl.load(map_ + END) - begin) * SLOTS_PER_ID, tl.load(map_ + MISSES) * 8)
    slots += begin * SLOTS_PER_ID
    slot, empty = scale(draws(id_hash(id_)), size), tl.zeros([BLOCK], tl.int64)
    leader = empty - 1
    # The body reads every block that the loop carries: Triton 3.7's layout pass crashes otherwise.
    while any_of(leader < 0):
        holder = tl.atomic_cas(slots + slot, empty, place + 1, sem="relaxed")
        holder = tl.where(holder == 0, place, holder - 1)
        leader = tl.where(tl.load(batch + holder) == id_, holder, leader)
        slot = tl.where(leader < 0, tl.where(slot + 1 < size, slot + 1, 0), slot)
    return leader


@triton.jit(do_not_specialize=["maps", "batch", "counts"])
def merge_kernel(
    job: tl.tensor,
    maps: tl.int64,
    batch: tl.tensor,
    counts: tl.tensor,
    misses: tl.tensor,
    slots: tl.tensor,
    leaders: tl.tensor,
    sightings: tl.tensor,
    heads: tl.tensor,
    links: tl.tensor,
    bins_of: tl.tensor,
    bin_sizes: tl.tensor,
) -> None:
    """Finds each miss's leader, sums its sightings there, and links the leaders of each bin.

    No race: a slot is written once, by compare-and-swap, so all occurrences of an id agree on its
    leader. Sums are atomic, and so is the exchange that extends a bin's list. Which occurrence
    leads and the order of a list vary from run to run, and nothing later depends on either.
    """
    map_, at = block_of(job, maps)
    end = end_of_misses(map_)
    if at < end:
        index = at + tl.arange(0, BLOCK)
        valid = index < end
        place = tl.load(misses + tl.minimum(index, end - 1))  # spare lanes repeat the last miss
        id_ = tl.load(batch + place)
        leader = _elect(map_, slots, batch, place, id_)
        tl.store(leaders + index, leader, valid)
        entries = load_counts(counts, place, valid)
        tl.atomic_add(sightings + leader, entries, mask=entries > 0, sem="relaxed")
        leads = valid & (leader == place) & (tl.load(map_ + CONTESTS) == 0)
        _link(map_, id_hash(id_), 0, place, leads, heads, links, bins_of, bin_sizes)


@triton.jit(do_not_specialize=["maps", "batch"])
def contend_kernel(
    job: tl.tensor,
    maps: tl.int64,
    batch: tl.tensor,
    misses: tl.tensor,
    leaders: tl.tensor,
    sightings: tl.tensor,
    heads: tl.tensor,
    links: tl.tensor,
    bins_of: tl.tensor,
    bin_sizes: tl.tensor,
    tallies: tl.tensor,
) -> None:
    """Links the leaders of maps with contests by their sightings and counts, and tallies them.

    No race: the history is only read, sums are atomic, and lists grow as in `merge_kernel`.
    """
    map_, at = block_of(job, maps)
    end = end_of_misses(map_)
    if (at < end) & (tl.load(map_ + CONTESTS) != 0):
        place, leads, id_ = _leaders_from(at, end, batch, misses, leaders)
        h = id_hash(id_)
        partition = position_in(map_, h) >> 32
        starts = tensor_at(map_ + STARTS, tl.int64) + partition
        start = tl.load(starts)
        history = tensor_at(map_ + HISTORY, tl.int32) + start[:, None]
        _, entries = load_sets(history, h, tl.load(starts + 1) - start, leads)
        _, remembered = take(entries, h)
        seen, tally = tl.load(sightings + place, leads, other=0), tally_of(map_, tallies, partition)
        returned = (seen > 0) & (remembered < 2) & (seen + remembered >= 2)
        tl.atomic_add(tally + DISTINCT_MISSES, 1, mask=seen > 0, sem="relaxed")
        tl.atomic_add(tally + RETURNS, 1, mask=returned, sem="relaxed")
        rank = -strength(seen + remembered) + (STRENGTHS - 1)
        _link(map_, h, rank.to(tl.int64), place, leads, heads, links, bins_of, bin_sizes)


@triton.jit(do_not_specialize=["maps", "batch", "sorted_ids"])
def rank_kernel(
    job: tl.tensor,
    maps: tl.int64,
    batch: tl.tensor,
    misses: tl.tensor,
    leaders: tl.tensor,
    sightings: tl.tensor,
    heads: tl.tensor,
    links: tl.tensor,
    bins_of: tl.tensor,
    bin_ends: tl.tensor,
    columns: tl.tensor,
    sorted_ids: tl.tensor,
    sorted_counts: tl.tensor,
) -> None:
    """Gives each leader a column: its bin's first, plus the number of lower hashes in the bin.

    No race: distinct ids have distinct hashes and so distinct columns, and nothing that this
    kernel writes is read in it.
    """
    map_, at = block_of(job, maps)
    end = end_of_misses(map_)
    if at < end:
        place, leads, id_ = _leaders_from(at, end, batch, misses, leaders)
        h, bin_ = id_hash(id_), tl.load(bins_of + place, leads, other=1)
        column = column_of_bin(map_, bin_ends, bin_)
        link = tl.load(heads + bin_, leads, other=0)
        while any_of(link != 0):
            other = id_hash(tl.load(batch + link - 1, link != 0, other=0))
            column += ((link != 0) & (other < h)).to(tl.int64)
            link = tl.load(links + link - 1, link != 0, other=0)
        tl.store(columns + place, column, leads)
        tl.store(sorted_ids + column, id_, leads)
        tl.store(sorted_counts + column, tl.load(sightings + place, leads, other=0), leads)
