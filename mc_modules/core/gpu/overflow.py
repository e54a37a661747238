"""Brings each call's overflow to the host without waiting for it, and so a call or more late."""

from collections import deque
from collections.abc import Sequence

from torch.utils.weak import WeakTensorKeyDictionary

from ..state import MapState
from .devices import download
from .job import MAP_FIELDS, OVERFLOWED, Job

# For each map, known by its counters: the copies under way, oldest first.
_pending = WeakTensorKeyDictionary()


def arrived_overflows(maps: Sequence[MapState], job: Job) -> list[int]:
    """Each map's overflow in the calls that have finished and were not reported yet."""
    host, has_arrived = download(job.fields)
    fields, overflows = host.numpy(), []
    for index, state in enumerate(maps):
        copies = _pending.setdefault(state.counters, deque())
        copies.append((has_arrived, fields, index * MAP_FIELDS.value + OVERFLOWED.value))
        overflow = 0
        while copies and copies[0][0]():
            _, arrived, field = copies.popleft()
            overflow += int(arrived[field])
        overflows.append(overflow)
    return overflows
