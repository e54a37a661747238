"""Brings each call's overflow to the host without waiting for it, and so a call or more late."""

from collections import deque
from collections.abc import Sequence

from torch.utils.weak import WeakTensorKeyDictionary

from ..state import MapState
from .devices import Download
from .job import MAP_FIELDS, OVERFLOWED, Job

# For each map, known by its counters: the copies under way, oldest first.
_pending = WeakTensorKeyDictionary()


def arrived_overflows(maps: Sequence[MapState], job: Job) -> list[int]:
    """Each map's overflow in the calls that have finished and were not reported yet."""
    download, overflows = Download(job.fields), []
    for index, state in enumerate(maps):
        copies = _pending.setdefault(state.counters, deque())
        copies.append((download, index * MAP_FIELDS.value + OVERFLOWED.value))
        overflow = 0
        while copies and (fields := copies[0][0].values()) is not None:
            overflow += fields[copies.popleft()[1]]
        overflows.append(overflow)
    return overflows
