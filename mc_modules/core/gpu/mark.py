"""The first pass of a training step: stamps and counts the hits, and lists the misses."""

import triton
import triton.language as tl

from .blocks import BLOCK, count_of, load_counts, lookups_in
from .constants import COUNT_BITS, HITS, LOOKUPS, MAX_COUNT, STEP
from .find import look_up
from .job import (
    BEGIN,
    CLOCK,
    COUNTERS,
    END,
    FIRST_TASK,
    MISSES,
    USES,
    add_to,
    block_of,
    tensor_at,
)

# Each partition's count of ids has a 32-byte sector to itself: atomics on one sector queue up.
SEEN_STRIDE = tl.constexpr(4)


@triton.jit
def _mark_used(uses: tl.tensor, step: tl.tensor, hit: tl.tensor, sightings: tl.tensor) -> None:
    """`uses = step << 24 | min(old count + sightings, MAX_COUNT)`, however sightings interleave.

    Each sighting stamps before it adds. Stamping is a maximum, so only the first has any effect:
    a later one offers no more than the word holds. An add that carries out of the count is
    followed by a minimum that takes it back, so the last of those leaves the word at its cap.
    """
    stamp = step << COUNT_BITS
    old = tl.load(uses, hit, other=0, volatile=True)  # other programs are changing it
    tl.atomic_max(uses, stamp | (old & MAX_COUNT), mask=hit & (old < stamp), sem="relaxed")
    tl.debug_barrier()
    adds, added, cap = hit & (sightings > 0), tl.minimum(sightings, MAX_COUNT), stamp | MAX_COUNT
    before = tl.atomic_add(uses, added, mask=adds, sem="relaxed")
    tl.atomic_min(uses, cap, mask=adds & (before + added > cap), sem="relaxed")


@triton.jit(do_not_specialize=["maps", "batch", "counts", "size"])
def mark_kernel(
    job: tl.tensor,
    maps: tl.int64,
    batch: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    misses: tl.tensor,
    seen: tl.tensor,
    log: tl.tensor,
    size: tl.int64,
) -> None:
    """Writes each id's row or fallback row, and pads its column of the log.

    No race: tags, ids and clocks are only read. `uses`, `seen` and the counters change by atomics
    whose order does not matter. A program reserves its stretch of `misses` by an atomic add; the
    order of that list varies from run to run, and `order` sorts it.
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
    task = tl.load(map_ + FIRST_TASK) + partition
    tl.atomic_add(seen + task * SEEN_STRIDE, entries, mask=entries > 0, sem="relaxed")
    step = tl.load(tensor_at(map_ + CLOCK, tl.int64) + STEP) + 1
    _mark_used(tensor_at(map_ + USES, tl.int64) + row, step, hit, entries)

    counters = tensor_at(map_ + COUNTERS, tl.int64)
    add_to(counters + LOOKUPS, lookups_in(entries, valid))
    add_to(counters + HITS, lookups_in(entries, hit))
    num_misses = count_of(miss)
    if num_misses > 0:
        first = tl.load(map_ + BEGIN) + tl.atomic_add(map_ + MISSES, num_misses, sem="relaxed")
        tl.store(misses + first + tl.cumsum(miss.to(tl.int32), 0) - 1, places, miss)
