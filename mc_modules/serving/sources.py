"""Reads a rank's rows of a live table and of its store in a snapshot's order, a slice at a time."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch

from ..table import Table
from . import order
from .encoding import Encoding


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
    """One table on one rank. Temporary files go to `folder`, and are closed by `cleanup`."""

    def __init__(self, table: Table, encoding: Encoding, folder: Path, cleanup: ExitStack) -> None:
        self._table, self._encoding, self._folder, self._cleanup = table, encoding, folder, cleanup
        self.positions, self.partitions = table.rows, range(0)
        if (id_map := table.id_map) is not None:
            self.partitions = id_map._partitions
            self.positions = order.positions_of_partitions(self.partitions, id_map.num_partitions)
        self._stored_ids = np.empty(0, np.int64)
        self._stored_rows = np.empty((0, encoding.row_bytes), np.uint8)

    def slices(self, other_ids: int) -> Iterator[tuple[range, Held]]:
        """Consecutive ranges of positions with their ids, small enough for `other_ids` too."""
        self._spool_store()
        total = len(self._table.rows) + len(self._stored_ids)
        ranges = list(order.slices(self.positions, max(total, other_ids)))
        for positions, held, stored in zip(
            ranges, self._in_table(ranges), self._in_store(ranges), strict=True
        ):
            if len(stored.ids):
                held = _joined(held, stored)  # the table's row wins
                held = held.pick(order.first_of_each(held.keys))
            yield positions, held

    def encoded(self, rows: np.ndarray) -> np.ndarray:
        """uint8[n, row_bytes] for the `rows` of a `Held`."""
        live = rows >= 0
        if live.all():
            return self._encode(torch.from_numpy(rows))
        result = np.empty((len(rows), self._encoding.row_bytes), np.uint8)
        result[live] = self._encode(torch.from_numpy(rows[live]))
        result[~live] = self._stored_rows[~rows[~live]]
        return result

    def fallback_rows(self) -> np.ndarray:
        """uint8[len(partitions), row_bytes]."""
        if self._table.id_map is None:
            return self.encoded(np.empty(0, np.int64))
        return self._encode(self._table.id_map._fallback_rows())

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
        waiting, done = self._in_rows(0, 0), self.partitions.start
        for positions in ranges:
            needed = (positions[-1] * id_map.num_partitions >> 32) + 1
            if needed > done:
                rows = id_map._layout.rows(range(done, needed))
                more = self._in_rows(rows.start - first_row, rows.stop - first_row)
                waiting, done = _joined(waiting, more), needed
            end = int(waiting.keys.searchsorted(np.uint64((positions.stop << 32) - 1), "right"))
            yield waiting.pick(slice(end))
            waiting = waiting.pick(slice(end, None))

    def _in_rows(self, start: int, stop: int) -> Held:
        id_map = self._table.managed_map
        rows = np.flatnonzero(id_map.tags[start:stop].cpu().numpy())
        ids = id_map.ids[start:stop].cpu().numpy()[rows]
        keys = order.keys_of(ids, True)
        return Held(ids, keys, rows + start).pick(keys.argsort())

    def _temporary(self) -> IO[bytes]:
        return self._cleanup.enter_context(tempfile.TemporaryFile(dir=self._folder))

    def _spool_store(self) -> None:
        """A store yields its rows in any order, so they wait on disk to be read in ours."""
        if self._table.stored is None:
            return
        ids, rows = self._temporary(), self._temporary()
        for chunk in self._table.stored.scan(self._encoding.chunk_rows):
            ids.write(chunk.ids.numpy().tobytes())
            rows.write(self._encoding.encode(chunk.vectors, self._table.name).tobytes())
        if count := ids.tell() // 8:
            ids.flush()
            rows.flush()
            self._stored_ids = np.memmap(ids, np.int64, "r", shape=count)
            self._stored_rows = np.memmap(
                rows, np.uint8, "r", shape=(count, self._encoding.row_bytes)
            )

    def _in_store(self, ranges: Sequence[range]) -> Iterator[Held]:
        """A counting sort by range, on disk."""
        edges = np.array([positions.start for positions in ranges] + [self.positions.stop])
        counts = np.zeros(len(ranges), np.int64)
        for _, owners in self._stored_owners(edges):
            counts += np.bincount(owners, minlength=len(ranges))
        starts, file = counts.cumsum() - counts, self._temporary()
        file.write(bytes(8))  # an empty file cannot be mapped
        for at in range(0, len(self._stored_ids), order.IDS_PER_SLICE):
            # Written out, since a hole in a mapped file ends the process when the disk is full.
            file.write(self._stored_ids[at : at + order.IDS_PER_SLICE].tobytes())
        file.flush()
        sorted_rows, filled = np.memmap(file, np.int64, "r+"), starts.copy()
        for at, owners in self._stored_owners(edges):
            rows, sizes = owners.argsort(), np.bincount(owners, minlength=len(ranges))
            places = (filled - (sizes.cumsum() - sizes))[owners[rows]] + np.arange(len(rows))
            sorted_rows[places] = rows + at
            filled += sizes
        for start, stop in zip(starts, filled, strict=True):
            rows = np.array(sorted_rows[start:stop])
            ids = np.array(self._stored_ids[rows])
            yield Held(ids, order.keys_of(ids, True), ~rows)

    def _stored_owners(self, edges: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """In chunks: the first row, and the range that each stored id lies in."""
        for at in range(0, len(self._stored_ids), order.IDS_PER_SLICE):
            keys = order.keys_of(self._stored_ids[at : at + order.IDS_PER_SLICE], True)
            owners = edges.searchsorted(order.positions_of(keys), "right") - 1
            if owners.min() < 0 or owners.max() >= len(edges) - 1:
                raise RuntimeError(f"Table '{self._table.name}': its store gave another rank's id.")
            yield at, owners
