"""A training step: mark the hits, sort the misses, place them, and hand out their rows."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl

from .. import jobs
from .balance import TALLY_FIELDS
from .blocks import BLOCK, load_counts, lookups_in
from .constants import FALLBACK_READS
from .devices import Download, launching_on
from .job import COUNTERS, add_to, block_of, describe, tensor_at
from .mark import mark_kernel
from .order import SLOTS_PER_ID, contend_kernel, end_of_misses, merge_kernel, rank_kernel
from .place import place_kernel


@triton.jit(do_not_specialize=["maps", "counts"])
def _answer_kernel(
    job: tl.tensor,
    maps: tl.int64,
    counts: tl.tensor,
    misses: tl.tensor,
    leaders: tl.tensor,
    columns: tl.tensor,
    log: tl.tensor,
    rows: tl.tensor,
) -> None:
    """Gives each miss the row that its leader got, if any. The others keep their fallback rows.

    No race: a place in the batch is listed once, and the counter is added to atomically.
    """
    map_, at = block_of(job, maps)
    end = end_of_misses(map_)
    if at < end:
        index = at + tl.arange(0, BLOCK)
        valid = index < end
        column = tl.load(columns + tl.load(leaders + index, valid, other=0), valid, other=0)
        row = tl.load(log + column, valid, other=-1)
        place = tl.load(misses + index, valid, other=0)
        tl.store(rows + place, row, row >= 0)
        fallback_reads = lookups_in(load_counts(counts, place, valid), row < 0)
        add_to(tensor_at(map_ + COUNTERS, tl.int64) + FALLBACK_READS, fallback_reads)


def _aligned(*sizes: int) -> list[int]:
    """Even sizes, so that int64 pieces start on 16 bytes: Triton compiles anew for each mix."""
    return [size + size % 2 for size in sizes]


def remap(
    maps: np.ndarray,
    ids: torch.Tensor,
    counts: torch.Tensor | None,
    rows: torch.Tensor,
    log: torch.Tensor,
) -> Callable[[], np.ndarray | None]:
    size = ids.numel()
    with launching_on(ids.device):
        job = describe(maps, ids.device)
        sizes = _aligned(
            job.tasks * TALLY_FIELDS.value, size * SLOTS_PER_ID.value, size, job.bins, job.bins
        )
        tallies, slots, sightings, heads, bin_sizes = ids.new_zeros(sum(sizes)).split(sizes)
        misses, leaders, links, bins_of, columns, totals = ids.new_empty(
            (6, *_aligned(size))
        ).unbind()
        blocks, call = (job.blocks,), (job.fields, job.maps)

        mark_kernel[blocks](*call, ids, counts, rows, misses, tallies, log, size)
        maps[:, jobs.LOGGED] = maps[:, jobs.END] - maps[:, jobs.BEGIN]  # now that it is padded
        lists = (leaders, sightings, heads, links, bins_of)
        merge_kernel[blocks](*call, ids, counts, misses, slots, *lists, bin_sizes)
        if maps[:, jobs.CONTESTS].any():
            contend_kernel[blocks](*call, ids, misses, *lists, bin_sizes, tallies)
        bin_ends = bin_sizes.cumsum(0)
        rank_kernel[blocks](*call, ids, misses, *lists, bin_ends, columns, log[1], totals)
        place_kernel[(job.tasks,)](*call, tallies, bin_ends, totals, log, size)
        _answer_kernel[blocks](*call, counts, misses, leaders, columns, log, rows)
        return partial(Download(job.fields).column, jobs.OVERFLOWED)
