"""The first pass of a training step: stamps and counts the hits, and lists the misses."""

import triton
import triton.language as tl

from .balance import AGES, ARRIVALS, RETURNS, tally_of
from .blocks import BLOCK, count_of, load_counts, lookups_in
from .constants import BY_BALANCE, COUNT_BITS, HITS, LOOKUPS, MAX_AGE, MAX_COUNT, STEP
from .find import look_up
from .job import (
    BEGIN,
    CLOCK,
    CONTESTS,
    COUNTERS,
    END,
    MISSES,
    USES,
    add_to,
    block_of,
    tensor_at,
)


@triton.jit
def _mark_used(
    uses: tl.tensor, step: tl.tensor, hit: tl.tensor, sightings: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """`uses = step << 24 | min(old count + sightings, MAX_COUNT)`, however sightings interleave.

    Each sighting stamps before it adds. Stamping is a maximum, so only the first has any effect:
    a later one offers no more than the word holds. An add that carries out of the count is
    followed by a minimum that takes it back, so the last of those leaves the word at its cap.

    Returns a row's age in the one lane that stamped it, and which lanes raised a count from 1.
    """
    stamp = step << COUNT_BITS
    old = tl.load(uses, hit, other=0, volatile=True)  # other programs are changing it
    stamps = hit & (old < stamp)
    was = tl.atomic_max(uses, stamp | (old & MAX_COUNT), mask=stamps, sem="relaxed")
    tl.debug_barrier()
    adds, added, cap = hit & (sightings > 0), tl.minimum(sightings, MAX_COUNT), stamp | MAX_COUNT
    before = tl.atomic_add(uses, added, mask=adds, sem="relaxed")
    tl.atomic_min(uses, cap, mask=adds & (before + added > cap), sem="relaxed")
    age = tl.where(stamps & (was < stamp), tl.minimum(step - (was >> COUNT_BITS), MAX_AGE), 0)
    return age, adds & (before == stamp + 1)


@triton.jit(do_not_specialize=["maps", "batch", "counts", "size"])
def mark_kernel(
    job: tl.tensor,
    maps: tl.int64,
    batch: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    misses: tl.tensor,
    tallies: tl.tensor,
    log: tl.tensor,
    size: tl.int64,
) -> None:
    """Writes each id's row or fallback row, and pads its column of the log.

    No race: tags, ids and clocks are only read. `uses`, `tallies` and the counters change by
    atomics whose order does not matter. A program reserves its stretch of `misses` by an atomic
    add; the order of that list varies from run to run, and `order` sorts it.
    """
    map_, at = block_of(job, maps)
    places = at + tl.arange(0, BLOCK)
    valid = places < tl.load(map_ + END)
    row, partition, fallback = look_up(map_, tl.load(batch + places, valid, other=0), valid)
    hit, miss = row >= 0, valid & (row < 0)
    tl.store(rows + places, tl.where(hit, row, fallback), valid)
    for line in tl.static_range(4):
        tl.store(log + size.to(tl.int64) * line + places, -1 if line == 0 else 0, valid)

    entries = load_counts(counts, places, valid)
    tally = tally_of(map_, tallies, partition)
    tl.atomic_add(tally + ARRIVALS, entries, mask=entries > 0, sem="relaxed")
    step = tl.load(tensor_at(map_ + CLOCK, tl.int64) + STEP) + 1
    age, returned = _mark_used(tensor_at(map_ + USES, tl.int64) + row, step, hit, entries)
    by_balance = tl.load(map_ + CONTESTS) == BY_BALANCE
    tl.atomic_add(tally + AGES, age, mask=by_balance & (age > 0), sem="relaxed")
    tl.atomic_add(tally + RETURNS, 1, mask=by_balance & returned, sem="relaxed")

    counters = tensor_at(map_ + COUNTERS, tl.int64)
    add_to(counters + LOOKUPS, lookups_in(entries, valid))
    add_to(counters + HITS, lookups_in(entries, hit))
    num_misses = count_of(miss)
    if num_misses > 0:
        first = tl.load(map_ + BEGIN) + tl.atomic_add(map_ + MISSES, num_misses, sem="relaxed")
        tl.store(misses + first + tl.cumsum(miss.to(tl.int32), 0) - 1, places, miss)
