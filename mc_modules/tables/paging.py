"""Finds the stored rows of ids that have no row, before the map's step that may admit them."""

from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from ..core.state import COUNT_BITS, MAX_COUNT
from ..store.records import Records
from ..store.table_store import start_reading
from .ownership import claim
from .ranks import Ranks
from .table import Table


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


def rowless(ids: torch.Tensor, rows: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """On the host: where `rows` are negative, and the `ids` that are there."""
    if rows.is_cpu:
        places = np.flatnonzero(rows.numpy() < 0)
        return places, ids.numpy()[places]
    found = (rows < 0).nonzero().view(-1)
    return tuple(torch.stack([found, ids[found]]).cpu().numpy())


def find_stored(
    tables: Mapping[int, Table],
    ranks: Ranks,
    missing: Mapping[int, tuple[np.ndarray, np.ndarray]],
    writing: Collection[int],
    admits: bool = False,
) -> Callable[[], dict[int, Found]]:
    """The result gives what stores have of their tables' `missing` ids, as `rowless` lists those.

    Those that are `writing` become their owners, in a step that `admits` ids or in a write. A store
    that fails does so here, on every rank. Memory does not, so its read goes on meanwhile.
    """
    stores = {key: table.store for key, table in tables.items() if table.store is not None}
    asked = {key: np.unique(missing[key][1], return_inverse=True) for key in stores}
    keys = [key for key, store in stores.items() if store.id_map.partitions]

    @cache
    def found() -> dict[int, Found]:
        answers = zip(keys, wait(), strict=True)
        return {k: _found(missing[k][0], *asked[k], own) for k, own in answers if own is not None}

    while True:
        with ranks.together() as flag:
            flag.is_raised = not all(stores[key].is_owner for key in writing)
            if not flag.is_raised:
                for key in filter(writing.__contains__, keys):
                    stores[key].prepare_to_write()
                    if admits:
                        stores[key].mind_stored_state(learns=torch.is_grad_enabled())
                wait = start_reading([(stores[k], asked[k][0], k in writing) for k in keys])
                if not all(stores[key].is_in_memory and key in writing for key in keys):
                    found()
        if not flag.is_raised:
            return found
        claim([tables[key] for key in writing], ranks)


def _found(places: np.ndarray, ids: np.ndarray, copies: np.ndarray, records: Records) -> Found:
    """The batch has `ids[copies]` at `places`."""
    picks = np.full(len(ids), -1)
    picks[ids.searchsorted(records.ids.numpy())] = np.arange(len(records.ids))
    picks = picks[copies]
    return Found(places[picks >= 0], picks[picks >= 0], records)


def find_ids(table: Table, ids: torch.Tensor, writes: bool = False) -> Found | None:
    """`find_stored` for one table, which need not have a store."""
    if table.store is None:
        return None
    missing = rowless(ids, table.managed_map.find(ids))
    return find_stored({0: table}, table.ranks, {0: missing}, [0] * writes)().get(0)
