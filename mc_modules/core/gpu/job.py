"""Describes a call's maps in one int64 tensor, so that one launch serves them all."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..policies import STRENGTHS
from ..state import MapState
from .blocks import BLOCK, blocks_for, last_at_most, widen
from .devices import keep_for_stream, upload

# A map in a job: addresses, layout, rules, its share of the batch and of the grids, and two sums.
TAGS, IDS, USES, HISTORY, CLOCK, COUNTERS, STARTS = map(tl.constexpr, range(7))
PARTITIONS, FIRST_PARTITION, LOCAL_PARTITIONS = map(tl.constexpr, range(7, 10))
RANKING, HOLD, SIGHTINGS, THRESHOLD, KEY, CONTESTS = map(tl.constexpr, range(10, 16))
BEGIN, END, FIRST_BLOCK, FIRST_TASK, FIRST_BIN, PARTITION_BINS = map(tl.constexpr, range(16, 22))
MISSES, OVERFLOWED = map(tl.constexpr, range(22, 24))
MAP_FIELDS = tl.constexpr(24)

_IDS_PER_BIN = 4


class Job(NamedTuple):
    """The maps' fields on the device, and the totals that size grids and scratch memory."""

    fields: torch.Tensor
    maps: int
    blocks: int  # of ids; a block has one map's ids only
    tasks: int  # one for each partition
    bins: int  # ranges of strengths and hashes, by which misses are sorted; bin 0 stays empty


def describe(maps: Sequence[MapState], bounds: Sequence[int], device: torch.device) -> Job:
    """The job in which `maps[t]` takes the ids from `bounds[t]` to `bounds[t + 1]`."""
    fields: list[int] = []
    blocks, tasks, bins = 0, 0, 1
    for state, begin, end in zip(maps, bounds, bounds[1:], strict=False):
        local = state.starts.numel() - 1
        partition_bins = (end - begin) // (local * _IDS_PER_BIN) + 1
        partition_bins *= STRENGTHS if state.rules.contests else 1
        fields += (
            state.tags.data_ptr(),
            state.ids.data_ptr(),
            state.uses.data_ptr(),
            state.history.data_ptr(),
            state.clock.data_ptr(),
            state.counters.data_ptr(),
            state.starts.data_ptr(),
            state.num_partitions,
            state.first_partition,
            local,
            *state.rules,
            begin,
            end,
            blocks,
            tasks,
            bins,
            partition_bins,
            0,
            0,
        )
        blocks += blocks_for(end - begin)
        tasks += local
        bins += local * partition_bins
    # `starts` comes from a cache that all streams share, and that can drop it at any time.
    keep_for_stream([state.starts for state in maps], device)
    return Job(upload(fields, device), len(maps), blocks, tasks, bins)


@triton.jit
def tensor_at(field: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The pointer that a field holds."""
    return tl.load(field).to(tl.pointer_type(DTYPE))


@triton.jit
def share_of(job: tl.tensor, maps: tl.tensor, FIRST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's map, and its number among that map's programs, which start at field FIRST."""
    program = widen(tl.program_id(0))
    map_ = job + last_at_most(job + FIRST, maps, program, MAP_FIELDS) * MAP_FIELDS
    return map_, program - tl.load(map_ + FIRST)


@triton.jit
def block_of(job: tl.tensor, maps: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's map, and where in the batch its block of ids starts."""
    map_, block = share_of(job, maps, FIRST_BLOCK)
    return map_, tl.load(map_ + BEGIN) + block * BLOCK


@triton.jit
def add_to(total: tl.tensor, amount: tl.tensor) -> None:
    """Add to a sum that several programs share."""
    tl.atomic_add(total, amount, mask=amount != 0, sem="relaxed")
