"""A store yields its rows in any order, so they wait in temporary files to be read in ours."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from ...tables.table import Columns, Table
from ..storage import order
from ..storage.encoding import Encoding


def _mapped(file: IO[bytes], dtype: Any) -> np.ndarray:
    """The array outlives `file`, and the disk space is freed with it."""
    file.flush()
    return np.asarray(np.memmap(file, dtype, "r+"))


@dataclass
class StoreSpool:
    table: str
    folder: Path
    ids: np.ndarray
    rows: np.ndarray  # uint8[len(ids), row_bytes]

    def rows_in(self, ranges: Sequence[range]) -> Iterator[np.ndarray]:
        """For each of consecutive ranges of positions, the rows in it. A counting sort on disk."""
        edges = np.array([ranges[0].start, *(positions.stop for positions in ranges)])
        counts = np.zeros(len(ranges), np.int64)
        with tempfile.TemporaryFile(dir=self.folder) as file:
            for _, owners in self._owners(edges):
                counts += np.bincount(owners, minlength=len(ranges))
                # Not a hole: writing to a mapped one ends the process when the disk is full.
                file.write(bytes(owners.nbytes))
            by_range = _mapped(file, np.int64)
        starts = counts.cumsum() - counts
        filled = starts.copy()
        for first, owners in self._owners(edges):
            rows, sizes = owners.argsort(), np.bincount(owners, minlength=len(ranges))
            shifts = filled - (sizes.cumsum() - sizes)
            by_range[shifts[owners[rows]] + np.arange(len(rows))] = first + rows
            filled += sizes
        for start, stop in zip(starts, filled, strict=True):
            yield by_range[start:stop]

    def _owners(self, edges: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """In chunks: the first row, and the range that each id lies in."""
        for first in range(0, len(self.ids), order.IDS_PER_SLICE):
            keys = order.keys_of(self.ids[first : first + order.IDS_PER_SLICE], True)
            owners = edges.searchsorted(order.positions_of(keys), "right") - 1
            if owners.min() < 0 or owners.max() >= len(edges) - 1:
                raise RuntimeError(f"Table '{self.table}': its store gave another rank's id.")
            yield first, owners


def spool_of(table: Table, encoding: Encoding, folder: Path) -> StoreSpool | None:
    """This rank's stored rows of ids that are not in the table, encoded; None if there are none."""
    if table.store is None:
        return None
    with tempfile.TemporaryFile(dir=folder) as ids, tempfile.TemporaryFile(dir=folder) as rows:
        for chunk in table.scan(encoding.chunk_rows, Columns.VECTORS, in_rows=False):
            ids.write(chunk.ids.numpy().tobytes())
            rows.write(encoding.encode(chunk.vectors, table.name).tobytes())
        if not ids.tell():
            return None
        encoded = _mapped(rows, np.uint8).reshape(-1, encoding.row_bytes)
        return StoreSpool(table.name, folder, _mapped(ids, np.int64), encoded)
