"""Moves rows between a table and its store, around one step of its map.

Whatever can fail or wait comes first, in `Fetch.finish`. Then the map takes its step,
`save_evicted` copies the rows that it reused, they are made fresh, and `restore` overwrites those
whose ids have returned.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from ..row_access import gather_rows, scatter_rows
from .channel import Rows
from .records import Records
from .table_store import Request, TableStore


class Found(NamedTuple):
    """The ids of a batch that have no row in the table and one in the store."""

    places: torch.Tensor  # int64[n]: where each occurrence is in the batch, on its device
    picks: torch.Tensor  # int64[n]: which of `records` it is, on the CPU
    records: Records  # in ascending order of id


class Fetch:
    """The read of those of `ids` that have no row. It changes nothing, so it may start early."""

    def __init__(self, store: TableStore, ids: torch.Tensor, background: bool = False) -> None:
        self.store, self._ids = store, ids
        self._requests: list[Request] = []
        self._asked = np.empty(0, np.int64)
        self._ask(background)

    def _map_version(self) -> tuple[int, int]:
        activity = self.store.table.managed_map._activity
        return activity.calls, activity.loads

    def _ask(self, background: bool) -> None:
        self._version = self._map_version()
        rows = self.store.table.managed_map.find(self._ids)
        if rows.is_cpu:
            self._places = np.flatnonzero(rows.numpy() < 0)
            self._missing = self._ids.numpy()[self._places]
        else:
            places = (rows < 0).nonzero().view(-1)
            self._places, self._missing = torch.stack([places, self._ids[places]]).cpu().numpy()
        wanted = _distinct(self._missing)
        if len(self._asked):
            wanted = wanted[~np.isin(wanted, self._asked)]
        if len(wanted):
            self._requests.append(self.store.request(wanted, background))
            self._asked = np.concatenate([self._asked, wanted])

    def finish(self, started_early: bool = False) -> Found | None:
        """What the store has of the ids that have no row now; None if nothing."""
        # On a GPU, an early look ran on another stream, maybe before the latest step's kernels.
        if self._version != self._map_version() or (started_early and not self._ids.is_cpu):
            self._ask(background=False)
        rows: Rows = {}
        for request in self._requests:
            rows |= self.store.answer(request)
        if not rows:
            return None
        records = self.store.decode(rows)
        which, picks = _matches(self._missing, records.ids.numpy())
        places = torch.from_numpy(self._places[which]).to(self._ids.device)
        return Found(places, torch.from_numpy(picks), records)


def _distinct(ids: np.ndarray) -> np.ndarray:
    """In ascending order. `np.unique` hashes first, which takes several times as long."""
    ordered = np.sort(ids)
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return ordered[is_first]


def _matches(ids: np.ndarray, ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of `ids` are among the `ordered` ones, of which there are some, and where."""
    index = np.minimum(ordered.searchsorted(ids), len(ordered) - 1)
    which = np.flatnonzero(ordered[index] == ids)
    return which, index[which]


def save_evicted(store: TableStore) -> None:
    """Queue the rows that the latest step reused, before they are made fresh."""
    table = store.table
    admissions = table.managed_map._activity.admissions
    if not admissions or not len(reused := admissions.reused.nonzero().view(-1)):
        return
    rows, ids = (
        admissions.rows.index_select(0, reused),
        admissions.evicted_ids.index_select(0, reused),
    )
    kernels, states = table.managed_map._kernels(rows), table.optimizer_state().items()
    saved = {name: gather_rows(kernels, state.tensor, rows) for name, state in states}
    store.put(Records(ids, store.stamps(ids), kernels.gather_rows(table.weight, rows), saved))


def restore(store: TableStore, found: Found | None) -> None:
    """Give the ids that the latest step admitted their stored rows, after those were made fresh."""
    table = store.table
    admissions = table.managed_map._activity.admissions
    if found is None or not admissions:
        return
    admitted, ids, records = (
        admissions.rows.cpu().numpy(),
        admissions.ids.cpu().numpy(),
        found.records,
    )
    admitted, ids = admitted[admitted >= 0], ids[admitted >= 0]  # a GPU pads its log
    which, picks = _matches(ids, records.ids.numpy())
    if not len(which):
        return
    rows, index = torch.from_numpy(admitted[which]).to(table.weight.device), torch.from_numpy(picks)
    kernels = table.managed_map._kernels(rows)
    scatter_rows(kernels, table.weight, rows, records.vectors.index_select(0, index))
    for name, state in table.optimizer_state().items():
        if name in records.states:
            scatter_rows(kernels, state.tensor, rows, records.states[name].index_select(0, index))


def start_fetches(
    wanted: Iterable[tuple[TableStore, torch.Tensor]], early: bool
) -> dict[str, Fetch]:
    """A fetch for each table. Unless it is `early`, the caller will do the first read itself."""
    return {
        store.table.name: Fetch(store, ids, background=early or position > 0)
        for position, (store, ids) in enumerate(wanted)
    }
