"""Finds the stored rows of a batch's ids, before the map's step that may admit them."""

from typing import NamedTuple

import numpy as np
import torch

from ..core.state import COUNT_BITS, MAX_COUNT, Admissions
from .keys import Rows, distinct, ids_of
from .raw_table import Request
from .records import Records
from .table_store import TableStore


class Found(NamedTuple):
    """The ids of a batch that have no row in the table and one in the store."""

    places: torch.Tensor  # int64[n]: where each occurrence is in the batch, on its device
    picks: torch.Tensor  # int64[n]: which of `records` it is, on the CPU
    records: Records  # in ascending order of id

    def admitted(self, admissions: Admissions) -> tuple[torch.Tensor, Records]:
        """The rows that these ids were admitted to, and the record for each."""
        rows, ids = admissions.rows.cpu().numpy(), admissions.ids.cpu().numpy()
        rows, ids = rows[rows >= 0], ids[rows >= 0]  # a GPU pads its log
        which, picks = _matches(ids, self.records.ids.numpy())
        taken = torch.from_numpy(rows[which]).to(admissions.log.device)
        return taken, self.records.pick(torch.from_numpy(picks))

    def used_at(self, step: int, counts: torch.Tensor | None) -> Records:
        """The records of the batch's ids, with the `uses` that rows would have after its step.

        `counts` are the batch's, as the kernels take them.
        """
        picks, inverse = self.picks.unique(return_inverse=True)
        seen = torch.ones_like(inverse) if counts is None else counts[self.places].cpu().long()
        records = self.records.pick(picks)
        totals = (records.uses & MAX_COUNT).index_add_(0, inverse, seen.clamp(min=0))
        return records._replace(uses=step << COUNT_BITS | totals.clamp_(max=MAX_COUNT))

    def distinct(self) -> int:
        """The number of rows that the batch reads."""
        return int(np.count_nonzero(np.bincount(self.picks.numpy())))


class Fetch:
    """The read of those of `ids` that have no row. It changes nothing, so it may start early."""

    def __init__(self, store: TableStore, ids: torch.Tensor, background: bool = False) -> None:
        self.store, self._ids = store, ids
        self._requests: list[Request] = []
        self._asked = np.empty(0, np.int64)
        self._ask(background)

    def _map_version(self) -> tuple[int, int]:
        return self.store.id_map.calls, self.store.id_map.resets

    def _ask(self, background: bool) -> None:
        self._version = self._map_version()
        rows = self.store.id_map.find(self._ids)
        if rows.is_cpu:
            self._places = np.flatnonzero(rows.numpy() < 0)
            self._missing = self._ids.numpy()[self._places]
        else:
            places = (rows < 0).nonzero().view(-1)
            self._places, self._missing = torch.stack([places, self._ids[places]]).cpu().numpy()
        wanted = distinct(self._missing)
        if len(self._asked):
            wanted = wanted[~np.isin(wanted, self._asked)]
        if len(wanted):
            self._requests.append(self.store.request(wanted, background))
            self._asked = np.concatenate([self._asked, wanted])

    def finish(self, started_early: bool = False) -> Found | None:
        """What the store has of the ids that have no row now; None if nothing."""
        if not (rows := self._rows(started_early)):
            return None
        records = self.store.decode(rows)
        which, picks = _matches(self._missing, records.ids.numpy())
        places = torch.from_numpy(self._places[which]).to(self._ids.device)
        return Found(places, torch.from_numpy(picks), records)

    def stored_places(self) -> torch.Tensor:
        """The `places` that `finish` would give. It decodes no row, so a damaged one counts."""
        places = self._places[:0]
        if rows := self._rows(started_early=False):
            places = self._places[_matches(self._missing, np.sort(ids_of(rows)))[0]]
        return torch.from_numpy(places).to(self._ids.device)

    def _rows(self, started_early: bool) -> Rows:
        # On a GPU, an early look ran on another stream, maybe before the latest step's kernels.
        if self._version != self._map_version() or (started_early and not self._ids.is_cpu):
            self._ask(background=False)
        rows: Rows = {}
        for request in self._requests:
            rows |= self.store.answer(request)
        return rows


def _matches(ids: np.ndarray, ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of `ids` are among the `ordered` ones, of which there are some, and where."""
    index = np.minimum(ordered.searchsorted(ids), len(ordered) - 1)
    which = np.flatnonzero(ordered[index] == ids)
    return which, index[which]
