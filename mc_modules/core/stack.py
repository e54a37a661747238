"""Takes several maps through one call, in one launch for those that share a mode and a back end."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np
import torch

from . import guards, jobs
from .activity import Activity, Log
from .backends import Backend, backend_for
from .buffers import MapBuffers
from .jobs import MapState
from .memory import empty
from .policies import Rules
from .state import ROW_BUFFERS

_BUFFERS = itemgetter(*ROW_BUFFERS, "clock")
_FULL = (
    "{} is full: some ids found every row they could take in use, and read a fallback row. Give "
    "it more rows, or let it evict sooner. A row is also in use while its gradient waits for the "
    "optimizer's step() or zero_grad(). stats().overflows counts them; this warning comes once."
)


class _Launch(NamedTuple):
    kernels: Backend
    steps: bool
    indices: np.ndarray
    lines: np.ndarray
    maps: list[weakref.ref[MapBuffers]]
    first: Activity


class MapStack:
    """It holds while its `fingerprint` stays the same.

    Args:
        maps: All on one device.
        rules: For each map that is to take training steps, under which. None has it read.
    """

    def __init__(self, maps: Sequence[MapBuffers], rules: Sequence[Rules | None]) -> None:
        self.maps, self.activities = maps, [id_map.activity for id_map in maps]
        self.steps = np.array([own is not None for own in rules], bool)
        self._stepping = [(i, self.activities[i]) for i in np.flatnonzero(self.steps).tolist()]
        self._screening = [
            (i, maps[i], rule)
            for i, rule in enumerate(rules)
            if rule is not None and maps[i].partitions and maps[i].screens_ids
        ]
        groups: dict[tuple[Backend, bool], dict[int, MapState]] = {}
        for index, (id_map, own) in enumerate(zip(maps, rules, strict=True)):
            if id_map.partitions:  # a rank may hold none
                kernels, state = backend_for(id_map.backend, id_map.device), id_map.state(own)
                if own is None:
                    state = state._replace(counters=id_map.counters.evaluation)
                groups.setdefault((kernels, own is not None), {})[index] = state
        self._by_device = {id_map.device: id_map for id_map in reversed(maps)}
        self._states = groups  # so that no other tensor gets one of their addresses
        self._launches = [
            _Launch(
                *key,
                np.array(list(states)),
                jobs.describe_maps(list(states.values())),
                [weakref.ref(maps[index]) for index in states],
                self.activities[min(states)],
            )
            for key, states in groups.items()
        ]
        self._buffers = [id_map._buffers for id_map in maps]
        self._versioned = [id_map.ids for id_map in maps if not id_map.ids.is_inference()]

    def fingerprint(self) -> object:
        """Differs once a map has been moved, written to, replaced or put in another mode."""
        buffers = chain.from_iterable(map(_BUFFERS, self._buffers))
        return [
            *map(torch.Tensor.data_ptr, buffers),
            *map(attrgetter("_version"), self._versioned),
            *map(attrgetter("training"), self.maps),
            *map(attrgetter("frozen"), self.maps),
            *map(attrgetter("resets"), self.activities),
            *map(attrgetter("log.unfinished"), self.activities),
        ]

    def run(
        self,
        ids: torch.Tensor,
        spans: np.ndarray,
        counts: torch.Tensor | None,
        rows: torch.Tensor,
        log: Log,
        holds: np.ndarray | None = None,
    ) -> None:
        """Write the `rows` of each map's span of `ids`. Steps hold rows for at least `holds`.

        `Backend` explains the rest.
        """
        for id_map in self._by_device.values():
            id_map.refuse_call(ids)
        if self._stepping:
            first = self.maps[self._stepping[0][0]]
            guards.refuse_recomputation(first.label)
            if not first.is_shard:
                guards.refuse_replicas(first, first.label, first.activity.is_replicated)
        if self._screening:
            counts = torch.ones_like(ids, dtype=torch.int32) if counts is None else counts.clone()
            for index, id_map, rules in self._screening:
                own = slice(*spans[index].tolist())
                id_map.screen(ids[own], counts[own], rules)
        for index, activity in self._stepping:
            activity.log, activity.index, activity.calls = log, index, activity.calls + 1
        for launch in self._launches:
            lines = launch.lines.copy()
            lines[:, jobs.BEGIN : jobs.END + 1] = spans[launch.indices]
            if not launch.steps:
                launch.kernels.read(lines, ids, counts, rows)
                continue
            if holds is not None:
                lines[:, jobs.HOLD] = np.maximum(lines[:, jobs.HOLD], holds[launch.indices])
            log.launched.append((launch.indices, lines))
            overflows = launch.kernels.remap(lines, ids, counts, rows, log.columns)
            launch.first.overflows.append((overflows, launch.maps))

    def find(self, ids: torch.Tensor, spans: np.ndarray) -> torch.Tensor:
        """The row of each id in a map's span, or -1. Other ids get 0, and nothing changes."""
        for id_map in self._by_device.values():
            id_map.refuse_call(ids)
        rows = torch.zeros_like(ids)
        for launch in self._launches:
            lines = launch.lines.copy()
            lines[:, jobs.BEGIN : jobs.END + 1] = spans[launch.indices]
            launch.kernels.find(lines, ids, rows)
        return rows

    def start_log(self, ids: torch.Tensor, spans: np.ndarray) -> Log:
        """An empty one, for a `run`."""
        return Log(
            empty((4, len(ids) if self._stepping else 0), ids.dtype, ids.device), spans[:, 0]
        )

    def warn_of_overflow(self) -> None:
        """Call it last in a step: a warning can be an error."""
        for launch in self._launches:
            waiting = launch.first.overflows
            while launch.steps and waiting and (overflows := waiting[0][0]()) is not None:
                maps = waiting.popleft()[1]
                for index in overflows.nonzero()[0].tolist():
                    if (id_map := maps[index]()) is not None and not id_map.activity.warned:
                        id_map.activity.warned = True
                        warnings.warn(_FULL.format(id_map.label), RuntimeWarning, stacklevel=2)


def map_ids(
    maps: Sequence[MapBuffers],
    ids: torch.Tensor,
    bounds: Sequence[int],
    counts: torch.Tensor | None = None,
    after: Callable[[Log], None] | None = None,
) -> tuple[torch.Tensor, Log]:
    """One call of maps outside a collection, where `maps[t]` takes `ids[bounds[t]:bounds[t + 1]]`.

    `after` is called before any warning.
    """
    stack = MapStack(maps, [own.rules if own.is_learning else None for own in maps])
    for id_map in maps:
        if id_map.is_learning and id_map.activity.owner is not None:
            id_map.activity.owner.before_step()
    spans, rows = np.array([bounds[:-1], bounds[1:]]).T, torch.empty_like(ids)
    stack.run(ids, spans, counts, rows, log := stack.start_log(ids, spans))
    if after is not None:
        after(log)
    stack.warn_of_overflow()
    return rows, log
