"""Puts a call's maps in one int64 tensor on the device, so that one launch serves them all."""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from .. import jobs
from ..policies import STRENGTHS
from .blocks import BLOCK, last_at_most, widen
from .devices import upload

# A map in a job: its line, then its share of the grids, and the number of its misses.
TAGS, IDS, USES, HISTORY, CLOCK, COUNTERS, STARTS = map(tl.constexpr, range(7))
PARTITIONS, FIRST_PARTITION, LOCAL_PARTITIONS = map(tl.constexpr, range(7, 10))
RANKING, HOLD, SIGHTINGS, THRESHOLD, KEY, CONTESTS = map(tl.constexpr, range(10, 16))
BEGIN, END, OVERFLOWED = map(tl.constexpr, (jobs.BEGIN, jobs.END, jobs.OVERFLOWED))
FIRST_BLOCK, FIRST_TASK, FIRST_BIN, PARTITION_BINS, MISSES, MAP_FIELDS = map(
    tl.constexpr, range(jobs.MAP_FIELDS, jobs.MAP_FIELDS + 6)
)

_IDS_PER_BIN = 4


class Job(NamedTuple):
    """The maps' fields on the device, and the totals that size grids and scratch memory."""

    fields: torch.Tensor
    maps: int
    blocks: int  # of ids; a block has one map's ids only
    tasks: int  # one for each partition
    bins: int  # ranges of strengths and hashes, by which misses are sorted; bin 0 stays empty


def describe(maps: np.ndarray, device: torch.device) -> Job:
    """The job of the `maps` on these lines."""
    sizes, local = maps[:, jobs.END] - maps[:, jobs.BEGIN], maps[:, jobs.LOCAL_PARTITIONS]
    partition_bins = sizes // (local * _IDS_PER_BIN) + 1
    partition_bins[maps[:, jobs.CONTESTS] != 0] *= STRENGTHS
    shares = np.stack([-(-sizes // BLOCK.value), local, local * partition_bins], axis=1)
    ends = shares.cumsum(0) + np.array([0, 0, 1])
    fields = np.column_stack([maps, ends - shares, partition_bins, np.zeros_like(local)])
    return Job(upload(fields, device), len(maps), *ends[-1].tolist())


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
