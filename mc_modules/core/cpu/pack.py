"""Fills an empty map with given ids, best first, as tightly as it can. For moving trained state."""

import torch
from numba import int16, int64

from .. import jobs
from ..layout import BUCKET_ROWS
from ..state import CLOCK_FIELDS, OCCUPIED, MapState
from . import probe
from .intrinsics import pointer
from .launch import ARGS, Kernel, Pointer, compiled
from .victims import free_row

_BATCH, _USES, _MAP = range(ARGS, ARGS + 3)


@compiled
def _make_room(map_: Pointer, first: int, second: int, start: int, usable: int) -> int:
    """Free a row of two full buckets by moving its owner to that id's other bucket; or -1."""
    tags, ids = pointer(map_[jobs.TAGS], int16), pointer(map_[jobs.IDS], int64)
    uses, width = pointer(map_[jobs.USES], int64), min(usable, BUCKET_ROWS)
    for bucket in (first, second):
        for row in range(bucket, bucket + width):
            its_first, its_second = probe.buckets(probe.id_hash(ids[row]), start, usable)
            target = free_row(tags, its_first, its_second, width)
            if target >= 0:
                tags[target], ids[target], uses[target] = tags[row], ids[row], uses[row]
                return row
    return -1


@Kernel
def _pack_kernel(job: Pointer) -> None:
    map_, batch = pointer(job[_MAP], int64), pointer(job[_BATCH], int64)
    tags, ids = pointer(map_[jobs.TAGS], int16), pointer(map_[jobs.IDS], int64)
    uses, clock = pointer(map_[jobs.USES], int64), pointer(map_[jobs.CLOCK], int64)
    for i in range(map_[jobs.END]):
        h = probe.id_hash(batch[i])
        partition, start, size = probe.locate(map_, h)
        if clock[partition * CLOCK_FIELDS + OCCUPIED] == size - 1:
            continue
        first, second = probe.buckets(h, start, size - 1)
        row = free_row(tags, first, second, min(size - 1, BUCKET_ROWS))
        if row < 0:
            row = _make_room(map_, first, second, start, size - 1)
        if row >= 0:
            tags[row], ids[row] = probe.tag_of(h), batch[i]
            uses[row] = pointer(job[_USES], int64)[i]
            clock[partition * CLOCK_FIELDS + OCCUPIED] += 1


def pack(state: MapState, ids: torch.Tensor, uses: torch.Tensor) -> None:
    """Give rows to distinct `ids` until none is left for them. Evicts nobody."""
    line = jobs.describe_maps([state], (0, len(ids)))
    _pack_kernel((ids.data_ptr(), uses.data_ptr(), line.ctypes.data))
