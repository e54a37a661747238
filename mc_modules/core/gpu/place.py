"""Gives rows to a partition's sorted misses, with the outcome of placing them one at a time.

One at a time, each would wait out several loads from memory. So a program decides a wave of them
at once, as if each came first, and keeps the decisions up to the first that an earlier one of the
wave could have changed. The next wave starts there.
"""

import triton
import triton.language as tl

from .balance import ARRIVALS, next_balance, tally_of
from .blocks import any_of, count_of
from .choose import admissible, beats, free_row, is_long_shot, victim
from .constants import (
    ADMISSIONS,
    AGE_SHIFT,
    BUCKET_ROWS,
    BY_BALANCE,
    CLOCK_FIELDS,
    CONTEST_SIGHTINGS,
    COUNT_BITS,
    EVICTIONS,
    FREQUENCY,
    HISTORY_WAYS,
    MAX_COUNT,
    MAX_TURNOVER,
    OCCUPIED,
    OVERFLOWS,
    RATE,
    RATE_SHIFT,
    RATE_WINDOW,
    STEP,
)
from .history import load_sets, put, store_sets, take
from .job import (
    CLOCK,
    CONTESTS,
    COUNTERS,
    FIRST_BIN,
    FIRST_TASK,
    HISTORY,
    IDS,
    OVERFLOWED,
    PARTITION_BINS,
    RANKING,
    SIGHTINGS,
    STARTS,
    TAGS,
    USES,
    add_to,
    share_of,
    tensor_at,
)
from .order import column_of_bin
from .probe import buckets, id_hash, tag_of

_WAVE = tl.constexpr(16)


@triton.jit
def _touches(first: tl.tensor, written: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[i, j]: whether lane j writes one of the WIDTH rows from `first[i]` on; -1 is no write."""
    distance = written.to(tl.int32)[None, :] - first.to(tl.int32)[:, None]
    return (distance >= 0) & (distance < WIDTH)


@triton.jit
def _shares_set(first: tl.tensor, reads: tl.tensor, writes: tl.tensor) -> tl.tensor:
    """[i, j]: whether lane j writes a history set that overlaps the one lane i reads."""
    distance = first.to(tl.int32)[None, :] - first.to(tl.int32)[:, None]
    return reads[:, None] & writes[None, :] & (tl.abs(distance) < HISTORY_WAYS)


@triton.jit
def _undisturbed(disturbs: tl.tensor) -> tl.tensor:
    """How many lanes come before the first that an earlier lane disturbs: one at least."""
    lanes = tl.arange(0, _WAVE)
    late = tl.where(disturbs & (lanes[None, :] < lanes[:, None]), lanes[:, None], _WAVE)
    return tl.min(tl.min(late, 1), 0)


@triton.jit
def _remembers_evicted(map_: tl.tensor) -> tl.tensor:
    return (tl.load(map_ + RANKING) == FREQUENCY) | (tl.load(map_ + CONTESTS) != 0)


@triton.jit
def _place_wave(
    map_: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    step: tl.tensor,
    turnover: tl.tensor,
    contested: tl.tensor,
    log: tl.tensor,
    stride: tl.tensor,
    counts: tl.tensor,
    left: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Settle some of the `left` misses at `log`.

    Returns how many were settled, and the lanes that were admitted, evicted and overflowed.
    """
    tags = tensor_at(map_ + TAGS, tl.int16) + start
    ids = tensor_at(map_ + IDS, tl.int64) + start
    uses = tensor_at(map_ + USES, tl.int64) + start
    history = tensor_at(map_ + HISTORY, tl.int32) + start
    lanes = tl.arange(0, _WAVE)
    id_ = tl.load(log + stride + lanes, lanes < left, other=0)
    count = tl.load(counts + lanes, lanes < left, other=0)
    h, counted = id_hash(id_), count > 0

    remembers = _remembers_evicted(map_) | (tl.load(map_ + SIGHTINGS) > 1)
    set_, old_entries = load_sets(history, h, size, counted & remembers)
    first, second = buckets(h, size - 1)
    row = free_row(tags, first, second, size - 1, counted)
    entries, remembered = take(old_entries, h)
    count += remembered
    asks = counted & admissible(map_, h, count, step)
    ranks = ~contested | (count >= CONTEST_SIGHTINGS)
    full = asks & (row < 0) & (ranks | is_long_shot(map_, h, step))
    row = tl.where(asks, row, -1)
    if any_of(full):
        row = tl.where(full, victim(map_, uses, first, second, size - 1, step, turnover, full), row)
    reuses, overflows = full & (row >= 0), full & ranks & (row < 0)
    old_id, old_use = tl.load(ids + row, reuses, other=0), tl.load(uses + row, reuses, other=0)
    loses = reuses & contested & ~beats(count, old_use, step, turnover)
    row, reuses = tl.where(loses, -1, row), reuses & ~loses
    entries = put(entries, h, size, count, step, counted & remembers & (row < 0))

    disturbs = _touches(first, row, BUCKET_ROWS) | _touches(second, row, BUCKET_ROWS)
    disturbs &= asks[:, None]
    changes_set = tl.max((entries != old_entries).to(tl.int32), 1) != 0
    settled = _undisturbed(disturbs | _shares_set(set_, counted, changes_set))
    keep = lanes < settled
    admitted, evicted = keep & (row >= 0), keep & reuses

    tl.debug_barrier()
    store_sets(history, set_, old_entries, entries, keep)
    tl.store(tags + row, tag_of(h), admitted)
    tl.store(ids + row, id_, admitted)
    tl.store(uses + row, (step << COUNT_BITS) | tl.minimum(count, MAX_COUNT), admitted)
    tl.store(log + lanes, start + row, admitted)
    tl.store(log + stride * 2 + lanes, tl.maximum(old_use, 1), evicted)
    tl.store(log + stride * 3 + lanes, old_id, evicted)
    tl.debug_barrier()
    return settled, admitted, evicted, keep & overflows


@triton.jit
def _remember_wave(
    history: tl.tensor,
    size: tl.tensor,
    step: tl.tensor,
    log: tl.tensor,
    stride: tl.tensor,
    left: tl.tensor,
) -> tl.tensor:
    """Put the ids that some of the `left` columns at `log` evicted into the history."""
    lanes = tl.arange(0, _WAVE)
    old_use = tl.load(log + stride * 2 + lanes, lanes < left, other=0)
    evicted, count = old_use != 0, old_use & MAX_COUNT
    h = id_hash(tl.load(log + stride * 3 + lanes, lanes < left, other=0))
    set_, old_entries = load_sets(history, h, size, evicted)
    entries = put(old_entries, h, size, count, step, evicted)
    settled = _undisturbed(_shares_set(set_, evicted, evicted))
    tl.debug_barrier()
    store_sets(history, set_, old_entries, entries, lanes < settled)
    tl.debug_barrier()
    return settled


@triton.jit(do_not_specialize=["maps", "log_stride"])
def place_kernel(
    job: tl.tensor,
    maps: tl.int64,
    tallies: tl.tensor,
    bin_ends: tl.tensor,
    counts: tl.tensor,
    log: tl.tensor,
    log_stride: tl.int64,
) -> None:
    """Advances one partition's clock and balance, places its misses, and remembers the evicted.

    No race: a program alone touches its partition's rows, clock and columns of the log, and it
    adds to the counters atomically. The lanes that a wave keeps write different places. Threads
    read what others of their program write, so a barrier stands on each side of a wave's stores.
    """
    map_, partition = share_of(job, maps, FIRST_TASK)
    starts = tensor_at(map_ + STARTS, tl.int64) + partition
    start = tl.load(starts)
    size, stride = tl.load(starts + 1) - start, log_stride.to(tl.int64)

    clock = tensor_at(map_ + CLOCK, tl.int64) + partition * CLOCK_FIELDS
    step, occupied = tl.load(clock + STEP) + 1, tl.load(clock + OCCUPIED)
    window = tl.minimum(tl.maximum(step, 1), RATE_WINDOW)
    tally = tally_of(map_, tallies, partition)
    arrivals = tl.load(tally + ARRIVALS)
    rate = (tl.load(clock + RATE) * (window - 1) + (arrivals << RATE_SHIFT)) // window
    turnover = (size << (AGE_SHIFT + RATE_SHIFT)) // tl.maximum(rate, 1)
    turnover = tl.minimum(tl.maximum(turnover, 1), MAX_TURNOVER)
    contests, kept_at = (
        tl.load(map_ + CONTESTS),
        tensor_at(map_ + USES, tl.int64) + start + size - 1,
    )
    balance = next_balance(tl.load(kept_at), tally, size, occupied, turnover)
    contested = tl.where(contests == BY_BALANCE, balance <= 0, contests != 0)

    bins = tl.load(map_ + PARTITION_BINS)
    first_bin = tl.load(map_ + FIRST_BIN) + partition * bins
    begin = column_of_bin(map_, bin_ends, first_bin)
    end = column_of_bin(map_, bin_ends, first_bin + bins)
    at, admissions, evictions, overflows = begin, begin * 0, begin * 0, begin * 0
    while at < end:
        settled, admitted, evicted, overflowed = _place_wave(
            map_, start, size, step, turnover, contested, log + at, stride, counts + at, end - at
        )
        at += settled
        admissions += count_of(admitted)
        evictions += count_of(evicted)
        overflows += count_of(overflowed)
    if (evictions > 0) & _remembers_evicted(map_):
        history = tensor_at(map_ + HISTORY, tl.int32) + start
        at = begin
        while at < end:
            at += _remember_wave(history, size, step, log + at, stride, end - at)

    tl.debug_barrier()
    tl.store(clock + STEP, step)
    tl.store(clock + OCCUPIED, occupied + admissions - evictions)
    tl.store(clock + RATE, rate)
    tl.store(kept_at, balance, contests == BY_BALANCE)
    counters = tensor_at(map_ + COUNTERS, tl.int64)
    add_to(counters + ADMISSIONS, admissions)
    add_to(counters + EVICTIONS, evictions)
    add_to(counters + OVERFLOWS, overflows)
    add_to(map_ + OVERFLOWED, overflows)
