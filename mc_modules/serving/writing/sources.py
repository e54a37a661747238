"""Reads a rank's rows of a live table and of its store in a snapshot's order, a slice at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ...core.hashing import partition_of
from ...tables.table import Columns, Table
from ..storage import order
from ..storage.encoding import Encoding
from .store_spool import StoreSpool, spool_of


class Held(NamedTuple):
    """Ids in the order of their keys. A row `r < 0` is row `~r` of the store's spool."""

    ids: np.ndarray
    keys: np.ndarray
    rows: np.ndarray

    def pick(self, index: np.ndarray | slice) -> "Held":
        return Held(*(column[index] for column in self))


def _joined(*parts: Held) -> Held:
    return Held(*(np.concatenate(column) for column in zip(*parts, strict=True)))


class Source:
    """One table on one rank. Temporary files go to `folder`."""

    def __init__(self, table: Table, encoding: Encoding, folder: Path) -> None:
        self._table, self._encoding, self._folder = table, encoding, folder
        self._spool: StoreSpool | None = None
        self.positions, self.partitions = table.rows, range(0)
        if (id_map := table.id_map) is not None:
            self.partitions = id_map.partitions
            self.positions = order.positions_of_partitions(self.partitions, id_map.num_partitions)

    def slices(self, other_ids: int) -> Iterator[tuple[range, Held]]:
        """Consecutive ranges of positions with their ids, small enough for `other_ids` too."""
        spool = self._spool = spool_of(self._table, self._encoding, self._folder)
        total = len(self._table.rows) + (len(spool.ids) if spool else 0)
        ranges = list(order.slices(self.positions, max(total, other_ids)))
        in_store = spool.rows_in(ranges) if spool else iter(())
        for positions, held in zip(ranges, self._in_table(ranges), strict=True):
            if spool is not None:
                rows = next(in_store)
                ids = spool.ids[rows]
                held = _joined(held, Held(ids, order.keys_of(ids, True), ~rows))
                held = held.pick(order.first_of_each(held.keys))
            yield positions, held
        self._spool = None  # frees its disk space before the next table

    def encoded(self, rows: np.ndarray) -> np.ndarray:
        """uint8[n, row_bytes] for the `rows` of the latest slice."""
        if self._spool is None:
            return self._encode(torch.from_numpy(rows))
        live, result = rows >= 0, np.empty((len(rows), self._encoding.row_bytes), np.uint8)
        result[live] = self._encode(torch.from_numpy(rows[live]))
        result[~live] = self._spool.rows[~rows[~live]]
        return result

    def fallback_rows(self) -> np.ndarray:
        """uint8[len(partitions), row_bytes]."""
        if self._table.id_map is None:
            return self.encoded(np.empty(0, np.int64))
        return self._encode(self._table.id_map.fallback_rows())

    def _encode(self, rows: torch.Tensor) -> np.ndarray:
        weight = self._table.weight
        return self._encoding.encode(
            weight.index_select(0, rows.to(weight.device)), self._table.name
        )

    def _in_table(self, ranges: Sequence[range]) -> Iterator[Held]:
        id_map, first_row = self._table.id_map, self._table.rows.start
        if id_map is None:
            for positions in ranges:
                ids = np.arange(positions.start, positions.stop)
                yield Held(ids, order.keys_of(ids, False), ids - first_row)
            return
        # The scan has partitions in order, and each is a range of positions.
        chunks = self._table.scan(max(order.IDS_PER_SLICE // 4, 1), Columns.NONE, in_store=False)
        waiting, whole = self._held(id_map.ids[:0]), 0  # it has the positions under `whole`
        count = id_map.num_partitions
        for positions in ranges:
            more = []
            while whole < positions.stop and (chunk := next(chunks, None)) is not None:
                more.append(self._held(chunk.ids))
                last = int(partition_of(chunk.ids[-1:], count))  # it may go on in the next chunk
                whole = order.positions_of_partitions(range(last, last), count).start
            waiting = _joined(waiting, *more)
            is_due = waiting.keys <= np.uint64((positions.stop << 32) - 1)
            due = np.flatnonzero(is_due)
            yield waiting.pick(due[waiting.keys[due].argsort()])
            waiting = waiting.pick(np.flatnonzero(~is_due))

    def _held(self, ids: torch.Tensor) -> Held:
        own, rows = ids.cpu().numpy(), self._table.managed_map.find(ids).cpu().numpy()
        return Held(own, order.keys_of(own, True), rows)
