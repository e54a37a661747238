"""A rank's tables of one collection as one stack, which takes a step without looking at each.

All that can be known before a batch is found, and checked, when the stack is built. Its
fingerprint then tells whether anything has been moved, loaded or replaced since.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter

import numpy as np
import torch

from ..batch.features import Stored
from ..core.guards import refuse_recomputation
from ..core.memory import empty, upload
from ..core.stack import Log, MapStack
from ..core.state import MAX_STEP
from ..store.keys import distinct
from ..store.records import Records
from .paging import Found, find_stored, rowless
from .refreshing import FreshRows
from .starting import may_start_again, start_tables
from .table import Table
from .weights import NEVER, Revision


@dataclass
class Step:
    """One batch after its remap. Its dicts go by the number of a map in the stack."""

    stack: "Stack"
    ids: torch.Tensor  # as the maps were given them
    spans: np.ndarray  # [maps, 2]: of those
    counts: torch.Tensor | None
    rows: torch.Tensor  # of each id, counted from its table's first on this rank
    log: Log
    found: Callable[[], dict[int, Found]]  # waits for the stored rows of ids that may be admitted
    given: dict[int, tuple[torch.Tensor, np.ndarray]] = field(default_factory=dict)  # their rows
    evicted: dict[int, Records] = field(default_factory=dict)  # copied before their rows' reset
    stored: dict[str, Stored] = field(default_factory=dict)  # by table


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
        sharers = [table.sharers() for table in self.tables]
        self._changing = {i: own for i, own in enumerate(sharers) if steps[i]}
        start_tables([table for own in self._changing.values() for table in own])
        self._keepers = {i: own[0] for i, own in enumerate(sharers) if own[0].store is not None}
        self._writing = dict.fromkeys(index for index in self._keepers if steps[index])
        self._dry = [table for table in self.tables if table.dry_steps >= 0]
        rules = [
            table.rules(i in self._keepers, is_write) if steps[i] else None
            for i, table in enumerate(self.tables)
        ]
        self.maps = MapStack([table.managed_map for table in self.tables], rules)
        self.holds = np.array([1 if own is None else own.hold for own in rules], np.int64)
        self._resets = self.versions()[1]
        self._fresh = FreshRows(self._changing)
        # Another collection's tables can go at any time, and an untrained one be initialised.
        self.lasts = not any(
            own != [table] or (step and may_start_again(table))
            for table, own, step in zip(self.tables, sharers, steps, strict=True)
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
        self,
        ids: torch.Tensor,
        spans: np.ndarray,
        counts: torch.Tensor | None = None,
    ) -> Step:
        """Find the rows of each table's span of `ids`. `refresh` must follow.

        All that can fail comes before any map changes. `counts` are as the kernels take them.
        """
        spans = spans[self.places]
        found: Callable[[], dict[int, Found]] = dict
        if self._keepers:
            missing, admits = self._missing(ids, spans), not self._is_write
            found = find_stored(self._keepers, self.ranks, missing, self._writing, admits)
        rows = ids.clone() if self._has_unmanaged else empty(ids.shape, ids.dtype, ids.device)
        step = Step(self, ids, spans, counts, rows, self.maps.start_log(ids, spans), found)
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
        for index, found in step.found().items():
            self._note_stored(step, index, found)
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
        # A signal's handler may call this before the maps have stepped, so it keeps no rows.
        self._refresh(replace(step, given={}), FreshRows(changing), changing)

    def _refresh(self, step: Step, fresh: FreshRows, changing: Collection[int]) -> None:
        """Each stage can be repeated, so whatever interrupts it, a later call can finish it."""
        keepers = {i: keeper for i, keeper in self._keepers.items() if i in changing}
        for index, keeper in keepers.items():
            keeper.save_evicted(step.log.of(index), step.evicted, index)
        fresh.reset(step.log)
        for index, found in step.found().items():
            if index in keepers:
                self._restore(step, index, found)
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
        for index, (_, missing) in self._missing(ids, spans[self.places]).items():
            if (store := self._keepers[index].store) is not None and not store.is_in_memory:
                store.read_ahead(distinct(missing))

    def _missing(
        self, ids: torch.Tensor, spans: np.ndarray
    ) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """For each map that has a store: where its ids with no row are, and those ids."""
        places, missing = rowless(ids, self.maps.find(ids, spans))
        bounds = places.searchsorted(spans).tolist()
        return {i: (places[slice(*bounds[i])], missing[slice(*bounds[i])]) for i in self._keepers}

    def _rows_given(self, step: Step, index: int) -> tuple[torch.Tensor, np.ndarray]:
        """The row that each stored id of a table got in a step, or -1; and a mask of the latter."""
        if (given := step.given.get(index)) is None:
            id_map = self.tables[index].managed_map
            rows = id_map.find(step.found()[index].records.ids.to(id_map.device))
            given = step.given[index] = rows, rows.cpu().numpy() < 0
        return given

    def _restore(self, step: Step, index: int, found: Found) -> None:
        """Stored ids that got no row stay stored, and are stamped there lest they expire."""
        keeper, records = self._keepers[index], found.records
        id_map, (rows, unplaced) = keeper.managed_map, self._rows_given(step, index)
        if unplaced.any():
            assert keeper.store is not None
            left = found.used_at(id_map.steps(), step.counts).pick(torch.from_numpy(unplaced))
            keeper.store.put(left)
            id_map.counters.store_writes += len(left.ids)
            rows, records = rows[rows >= 0], records.pick(torch.from_numpy(~unplaced))
        if len(rows):
            keeper.weights.write(id_map.kernels(rows), rows, records.vectors, records.states)

    def _note_stored(self, step: Step, index: int, found: Found) -> None:
        """Stored ids that got no row are to read their vectors all the same."""
        table, unplaced = self.tables[index], self._rows_given(step, index)[1]
        table.managed_map.counters.add_store_reads(len(unplaced), index in self._changing)
        if unplaced.any() and table.store is not None:
            own, device = unplaced[found.picks], step.rows.device
            vectors = found.records.vectors[found.picks[own]].to(device).float()
            step.stored[table.name] = Stored(upload(found.places[own], device), vectors)
