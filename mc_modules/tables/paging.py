"""Moves rows between tables and their stores, around the step of their maps."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..core.activity import Log
from ..core.memory import upload
from ..core.state import COUNT_BITS, MAX_COUNT
from ..store.records import Records
from ..store.table_store import start_reading
from .ownership import claim
from .ranks import Ranks
from .table import Table


class Missing(NamedTuple):
    """On the host, the ids of a batch that have no row."""

    places: np.ndarray  # int64[n]: where they are in the batch, in ascending order
    ids: np.ndarray

    @classmethod
    def among(cls, ids: torch.Tensor, rows: torch.Tensor) -> "Missing":
        """Those whose `rows` are negative."""
        if rows.is_cpu:
            places = np.flatnonzero(rows.numpy() < 0)
            return cls(places, ids.numpy()[places])
        found = (rows < 0).nonzero().view(-1)
        return cls(*torch.stack([found, ids[found]]).cpu().numpy())


class Found(NamedTuple):
    """The ids of a batch that have no row in their table and one in its store."""

    places: np.ndarray  # int64[n]: where each occurrence is in the batch
    picks: np.ndarray  # int64[n]: which of `records` it is
    records: Records

    def used_at(self, step: int, counts: torch.Tensor | None) -> Records:
        """The records, with the `uses` that rows would have after the batch's step.

        `counts` are the batch's, as the kernels take them.
        """
        picks, totals = torch.from_numpy(self.picks), self.records.uses & MAX_COUNT
        seen = torch.ones_like(picks) if counts is None else counts.cpu()[self.places].long()
        totals.index_add_(0, picks, seen.clamp(min=0))
        return self.records._replace(uses=step << COUNT_BITS | totals.clamp_(max=MAX_COUNT))


class Stored(NamedTuple):
    """The ids of one table that still have no row after a step. They take no gradient."""

    places: torch.Tensor  # int64[n]: where they are in the batch, in ascending order
    vectors: torch.Tensor  # float32[n, dim]


class Paging:
    """The stores' part in one step. Building it reads them, so it comes before any map changes.

    A store that fails does so then, on every rank. Memory does not, so its read goes on meanwhile.

    Args:
        tables: Those that have a store, by the number of their map in a stack, as all here goes.
        ranks: Those that take the step.
        missing: The ids to read.
        writing: The tables whose maps will change. They claim their stores.
        admits: Whether they change by a training step, and not by a write.
    """

    def __init__(
        self,
        tables: Mapping[int, Table],
        ranks: Ranks,
        missing: Mapping[int, Missing],
        writing: Collection[int],
        admits: bool = False,
    ) -> None:
        self._tables, self._missing, self._writing = tables, missing, writing
        stores = {i: table.store for i, table in tables.items() if table.store is not None}
        self._stores = stores
        self._asked = {i: np.unique(missing[i].ids, return_inverse=True) for i in stores}
        self._here = here = [i for i, store in stores.items() if store.id_map.partitions]
        self._found: dict[int, Found] | None = None
        self._evicted: dict[int, Records] = {}  # copied before their rows' reset
        self._unplaced: dict[int, np.ndarray] = {}  # a mask of the records that got no row
        while True:
            with ranks.together() as unclaimed:
                unclaimed.is_raised = not all(stores[i].is_owner for i in writing)
                if not unclaimed.is_raised:
                    for i in filter(writing.__contains__, here):
                        stores[i].prepare_to_write()
                        if admits:
                            stores[i].check_optimizer_state(learns=torch.is_grad_enabled())
                    reads = [(stores[i], self._asked[i][0], i in writing) for i in here]
                    self._wait = start_reading(reads)
                    if not all(stores[i].is_in_memory and i in writing for i in here):
                        self.found()
            if not unclaimed.is_raised:
                return
            claim([tables[i] for i in writing], ranks)

    def found(self) -> dict[int, Found]:
        """What the stores have of the missing ids. It waits for them."""
        if self._found is None:
            self._found = {
                i: _found(self._missing[i].places, *self._asked[i], records)
                for i, records in zip(self._here, self._wait(), strict=True)
                if records is not None
            }
        return self._found

    def save_evicted(self, log: Log, maps: Collection[int]) -> None:
        """Give the stores the rows that `maps` have evicted. A repeat gives the first's copies."""
        for i in filter(maps.__contains__, self._writing):
            table, admitted = self._tables[i], log.of(i)
            if i not in self._evicted and len(reused := admitted.evicted_uses.nonzero().view(-1)):
                columns = admitted.rows, admitted.evicted_ids, admitted.evicted_uses
                rows, ids, uses = (column.index_select(0, reused) for column in columns)
                vectors, states = table.weights.read(table.managed_map.kernels(rows), rows)
                if i not in self._evicted:  # or a signal's handler has just finished this step
                    self._evicted[i] = Records(ids, uses, vectors, states)
                    table.managed_map.counters.store_writes += len(ids)
            if i in self._evicted:
                self._stores[i].put(self._evicted[i])

    def restore(self, counts: torch.Tensor | None, maps: Collection[int]) -> None:
        """Write the stored ids that `maps` have admitted to their fresh rows.

        The others stay stored, and are stamped there by the batch's `counts` lest they expire.
        """
        for i in filter(maps.__contains__, found := self.found()):
            table, records = self._tables[i], found[i].records
            id_map = table.managed_map
            rows = id_map.find(records.ids.to(id_map.device))
            unplaced = self._unplaced[i] = rows.cpu().numpy() < 0
            if unplaced.any():
                left = found[i].used_at(id_map.steps(), counts).pick(torch.from_numpy(unplaced))
                self._stores[i].put(left)
                id_map.counters.store_writes += len(left.ids)
                rows, records = rows[rows >= 0], records.pick(torch.from_numpy(~unplaced))
            if len(rows):
                table.weights.write(id_map.kernels(rows), rows, records)

    def still_stored(self, readers: Sequence[Table], device: torch.device) -> list[Stored]:
        """Count the reads, and list the ids that are to read their vectors with no row.

        `readers` are the stack's own tables. One that shares only a map has no stored vectors.
        """
        stored = []
        for i, (places, picks, records) in self.found().items():
            readers[i].managed_map.counters.add_store_reads(len(records.ids), i in self._writing)
            own = self._unplaced[i][picks] if i in self._writing else np.ones(len(picks), bool)
            if own.any() and readers[i].store is not None:
                vectors = records.vectors[picks[own]].to(device).float()
                stored.append(Stored(upload(places[own], device), vectors))
        return stored


def _found(places: np.ndarray, ids: np.ndarray, copies: np.ndarray, records: Records) -> Found:
    """The batch has `ids[copies]` at `places`."""
    picks = np.full(len(ids), -1)
    picks[ids.searchsorted(records.ids.numpy())] = np.arange(len(records.ids))
    picks = picks[copies]
    return Found(places[picks >= 0], picks[picks >= 0], records)


def find_stored(table: Table, ids: torch.Tensor, writes: bool = False) -> Found | None:
    """What a table's store, if it has one, holds of those `ids` that have no row."""
    if table.store is None:
        return None
    missing = Missing.among(ids, table.managed_map.find(ids))
    return Paging({0: table}, table.ranks, {0: missing}, [0] * writes).found().get(0)
