"""A rank's tables of one collection as one stack, which takes a step without looking at each.

All that can be known before a batch is found, and checked, when the stack is built. Its
fingerprint then tells whether anything has been moved, loaded or replaced since.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress, repeat, starmap
from operator import attrgetter, is_not
from typing import cast

import numpy as np
import torch

from ..batch.features import picked
from ..core import jobs
from ..core.activity import Log
from ..core.backends import backend_for
from ..core.guards import refuse_recomputation
from ..core.jobs import RowReset
from ..core.memory import empty
from ..core.stack import MapStack
from ..core.state import MAX_STEP, Admissions
from ..store.keys import distinct
from .paging import Missing, Paging, Stored
from .reused import ReusedRows
from .starting import may_start_again, start_tables
from .table import Table
from .weights import NEVER, Revision, WeightStack, fill_rows, suits_kernels

_LOG_BYTES = 8
_IS_CONTIGUOUS = torch.Tensor.is_contiguous


@dataclass
class Step:
    """One batch after its remap."""

    stack: "Stack"
    ids: torch.Tensor  # as the maps were given them
    spans: np.ndarray  # [maps, 2]: of those
    counts: torch.Tensor | None
    rows: torch.Tensor  # of each id, counted from its table's first on this rank
    log: Log
    paging: Paging | None  # if any table has a store
    stored: Sequence[Stored] = ()  # once it has been refreshed


class Stack:
    """Building it raises if the tables cannot be used.

    Args:
        tables: One collection's, or some of those.
        stepping: The names of those whose maps take training steps. The others are read.
        is_write: Whether its step is that of `write_vectors`.
    """

    def __init__(
        self, tables: Sequence[Table], stepping: Collection[str], is_write: bool = False
    ) -> None:
        self.ranks, self._is_write = tables[0].ranks, is_write
        self.weights = tables[0].weights.stack if tables[0].has_weights else None
        self.places = np.flatnonzero([table.id_map is not None for table in tables])
        self.tables = [tables[place] for place in self.places.tolist()]  # the managed ones
        self._has_unmanaged = len(self.tables) < len(tables)
        steps = [table.name in stepping for table in self.tables]
        if any(steps):  # here too, so that nothing is finished or started in a backward
            refuse_recomputation(self.tables[steps.index(True)].managed_map.label)
        for table in tables:
            table.prepare(table.name in stepping)
        behind = [table.shared_tables() for table in self.tables]  # each map
        self._changing = {i: own for i, own in enumerate(behind) if steps[i]}
        start_tables([table for own in self._changing.values() for table in own])
        self._with_stores = {i: own[0] for i, own in enumerate(behind) if own[0].store is not None}
        self._writing = dict.fromkeys(index for index in self._with_stores if steps[index])
        self._dry = [table for table in self.tables if table.dry_steps >= 0]
        rules = [
            table.rules(i in self._with_stores, is_write) if steps[i] else None
            for i, table in enumerate(self.tables)
        ]
        self.maps = MapStack([table.managed_map for table in self.tables], rules)
        self.holds = np.array([1 if own is None else own.hold for own in rules], np.int64)
        self._resets = self.versions()[1]
        self._fresh = _FreshRows(self._changing)
        # Another collection's tables can go at any time, and an untrained one be initialised.
        self.lasts = not any(
            own != [table] or (step and may_start_again(table))
            for table, own, step in zip(self.tables, behind, steps, strict=True)
        )
        self._fingerprint = self._current_fingerprint()

    def _current_fingerprint(self) -> object:
        weights = None if self.weights is None else self.weights.fingerprint()
        return Revision.latest, self.maps.fingerprint(), weights

    def is_current(self) -> bool:
        """Whether it is as it would be if it were built now."""
        return self._fingerprint == self._current_fingerprint()

    def versions(self) -> np.ndarray:
        """[2, maps]: the calls and the resets of each."""
        own = self.maps.activities
        return np.array([[*map(attrgetter(name), own)] for name in ("calls", "resets")], np.int64)

    def remap(
        self, ids: torch.Tensor, spans: np.ndarray, counts: torch.Tensor | None = None
    ) -> Step:
        """Find the rows of each table's span of `ids`. `refresh` must follow.

        All that can fail comes before any map changes. `counts` are as the kernels take them.
        """
        spans, paging = spans[self.places], None
        if self._with_stores:
            missing, admits = self._missing(ids, spans), not self._is_write
            paging = Paging(self._with_stores, self.ranks, missing, self._writing, admits)
        rows = ids.clone() if self._has_unmanaged else empty(ids.shape, ids.dtype, ids.device)
        step = Step(self, ids, spans, counts, rows, self.maps.start_log(ids, spans), paging)
        holds = self._holds_for_gradients()
        for table in self.tables if self._is_write else ():
            table.note_write()
        if self._changing:
            step.log.unfinished = partial(self._finish, step)
        self.maps.run(ids, spans, counts, rows, step.log, holds)
        return step

    def refresh(self, step: Step) -> None:
        """Bring the weights and the stores up to the step that the maps have taken."""
        if self._changing:
            self._refresh(step, self._fresh, self._changing)
        if step.paging is not None:
            step.stored = step.paging.still_stored(self.tables, step.rows.device)
        if self._changing and not self._is_write:  # which says for itself what it had no room for
            self.maps.warn_of_overflow()

    def note_gradient(self, learning: np.ndarray) -> None:
        """The tables of the collection that are `learning` are untrained no longer."""
        if self._dry:
            for table in self._dry:
                if learning[table.weights.index]:
                    table.shared.dry_since = None
            self._dry = [table for table in self._dry if table.dry_steps >= 0]

    def _finish(self, step: Step) -> None:
        """Refresh after an interrupt, since when tensors and whole maps may have been replaced."""
        same = self.versions()[1] == self._resets
        changing = {i: own for i, own in self._changing.items() if same[i]}
        self._refresh(step, _FreshRows(changing), changing)

    def _refresh(self, step: Step, fresh: "_FreshRows", maps: Collection[int]) -> None:
        """Each stage can be repeated, so whatever interrupts it, a later call can finish it.

        A signal's handler may even run it before the maps have stepped.
        """
        if step.paging is None:
            fresh.reset(step.log)
        else:
            step.paging.save_evicted(step.log, maps)
            fresh.reset(step.log)
            step.paging.restore(step.counts, maps)
        step.log.unfinished = None

    def _holds_for_gradients(self) -> np.ndarray | None:
        """For each map, the steps for which rows are held so that no waiting gradient is lost."""
        holds = None
        for weights, (maps, tables) in self._fresh.members.items():
            since = weights.pending_since()[tables]
            if since.min() < NEVER:
                holds = np.zeros_like(self.holds) if holds is None else holds
                steps = self.versions()[0, maps] - since + 2
                np.maximum.at(holds, maps, steps.clip(0, MAX_STEP))
        return holds

    def read_ahead(self, ids: torch.Tensor, spans: np.ndarray) -> None:
        """Have the stores start on the ids that have no row now. It changes no result."""
        for index, missing in self._missing(ids, spans[self.places]).items():
            if (store := self._with_stores[index].store) is not None and not store.is_in_memory:
                store.read_ahead(distinct(missing.ids))

    def _missing(self, ids: torch.Tensor, spans: np.ndarray) -> dict[int, Missing]:
        """For each map that has a store, its ids with no row."""
        places, missing = Missing.among(ids, self.maps.find(ids, spans))
        parts = [*starmap(slice, places.searchsorted(spans).tolist())]
        return {i: Missing(places[parts[i]], missing[parts[i]]) for i in self._with_stores}


class _FreshRows:
    """Makes the rows that changed hands in a step fresh, for all tables in one launch.

    It keeps addresses, so it holds only while no weight or state is replaced.

    Args:
        tables: By the number of a map in the stack, the tables whose rows that hands out.
    """

    def __init__(self, tables: Mapping[int, Sequence[Table]]) -> None:
        self._backend = "auto"
        members: dict[WeightStack, list[tuple[int, int]]] = {}
        resets: dict[int, tuple[int, RowReset]] = {}  # by address, since weights can be shared too
        self._others: list[tuple[int, torch.Tensor, float]] = []  # that kernels cannot write
        self._copying: list[tuple[int, Table]] = []  # with a state that starts as the weights
        self._bare: list[tuple[int, ReusedRows, int]] = []  # their user refreshes the rows
        for index, table in ((i, table) for i, own in tables.items() for table in reversed(own)):
            id_map = table.managed_map
            self._backend, no_rows = id_map.backend, id_map.ids[:0]
            if not table.has_weights:
                assert table.mapping is not None
                self._bare.append((index, table.mapping.reused, len(table.rows)))
                continue
            weights = table.weights
            members.setdefault(weights.stack, []).append((index, weights.index))
            if not table.rows:
                continue
            resets[weights.address] = index, table.initializer.reset(table.weight, no_rows, no_rows)
            for tensor, value in weights.fills():
                if suits_kernels(tensor, id_map.device):
                    resets[tensor.data_ptr()] = index, RowReset(tensor, no_rows, value)
                else:
                    self._others.append((index, tensor, value))
            if weights.has_copies:
                self._copying.append((index, table))
        # For the weights of each collection: some maps, and the table that each has there.
        self.members = {weights: np.array(own).T for weights, own in members.items()}
        self._maps = np.array([index for index, _ in resets.values()], np.int64)
        self._lines = jobs.describe_resets([reset for _, reset in resets.values()])
        self._sources = [reset.source for _, reset in resets.values()]  # a pool must stay

    def reset(self, log: Log) -> None:
        """Give the rows in `log` new weights and a new parameter's state, and no gradient."""
        if not (sizes := log.sizes()).any():
            return
        maps, lines, others = self._with_gradients()
        lines[:, jobs.COUNT] = sizes[maps]
        lines[:, jobs.ROWS] = log.columns.data_ptr() + _LOG_BYTES * log.begins[maps]
        lines[:, jobs.ROW_IDS] = lines[:, jobs.ROWS] + _LOG_BYTES * log.columns.shape[1]
        backend_for(self._backend, log.columns.device).launch_resets(lines, log.columns.device)
        begins, ends = log.begins, log.begins + sizes
        for index, tensor, value in others:
            fill_rows(tensor, log.columns[0, begins[index] : ends[index]], value)
        for index, table in self._copying:
            table.weights.copy_to_states(log.columns[0, begins[index] : ends[index]])
        for index, reused, rows in self._bare:
            reused.add(Admissions(log.columns, begins[index], ends[index]), rows)

    def _with_gradients(
        self,
    ) -> tuple[np.ndarray, np.ndarray, list[tuple[int, torch.Tensor, float]]]:
        """A parameter's gradient is another tensor in every step."""
        maps, lines, others = [self._maps], [self._lines], self._others
        for weights, (own, tables) in self.members.items():
            if not (gradients := weights.gradients()):
                continue
            gradients = picked(gradients, tables.tolist())
            exist = [*map(is_not, gradients, repeat(None))]
            own, found = own[exist], cast(list[torch.Tensor], [*compress(gradients, exist)])
            if any(map(attrgetter("is_sparse"), found)) or not all(map(_IS_CONTIGUOUS, found)):
                others = [*others, *zip(own.tolist(), found, repeat(0.0))]
            else:
                maps.append(own)
                lines.append(jobs.describe_zeroing(found))
        return np.concatenate(maps), np.concatenate(lines), others
