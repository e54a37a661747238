"""What a rank writes of a live table and its store: all, or what differs from the published.

Rows are compared by their stored bytes. Stamps would miss what changes a row without using it:
momentum, weight decay, an optimizer step after the export, a loaded checkpoint, a direct write.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np
import torch

from ...core.hashing import partition_of
from ...tables.table import Columns, Table
from .. import order
from ..encoding import Encoding, differ
from ..manifest import TableSpec
from ..mapped_table import Chunk, MappedTable, differences
from ..order import NO_ENTRIES, NO_IDS, Entries
from ..segments import count_ids
from .table_files import TableSection


class StoreSpool(NamedTuple):
    """A store yields its rows in any order, so they wait in mapped temporary files."""

    ids: np.ndarray
    rows: np.ndarray  # uint8[len(ids), row_bytes]
    sorted_keys: np.ndarray
    row_of_key: np.ndarray

    def entries(self, positions: range) -> Entries:
        """Row `r` has the location `~r`, which tells it from a row of the table."""
        span = order.within(self.sorted_keys, positions)
        rows = self.row_of_key[span]
        return Entries(self.ids[rows], self.sorted_keys[span], ~rows)


def spool_of(table: Table, encoding: Encoding, folder: Path) -> StoreSpool | None:
    """This rank's stored rows of ids that are not in the table, encoded; None if there are none."""
    if table.store is None:
        return None
    with ExitStack() as stack:
        files = [stack.enter_context(TemporaryFile(dir=folder)) for _ in StoreSpool._fields]
        for chunk in table.scan(encoding.chunk_rows, Columns.VECTORS, in_rows=False):
            ids, rows = chunk.ids.numpy(), encoding.encode(chunk.vectors, table.name)
            # Zeros, and not a hole: writing to a mapped one ends the process if the disk is full.
            columns = ids, rows, order.sort_keys(ids, True), np.zeros_like(ids)
            for file, column in zip(files, columns, strict=True):
                file.write(column.tobytes())
                file.flush()
        if not files[0].tell():
            return None
        # The arrays outlive the files, and the disk space is freed with them.
        ids, rows, keys, row_of_key = (
            np.asarray(np.memmap(file, dtype, "r+"))
            for file, dtype in zip(files, ("i8", "u1", "u8", "i8"), strict=True)
        )
    keys.sort()  # in place, unlike an argsort, whose result would be in memory
    for first in range(0, len(ids), order.IDS_PER_SLICE):
        own = order.sort_keys(ids[first : first + order.IDS_PER_SLICE], True)
        by_key = own.argsort()  # a search for ascending keys misses the cache less
        row_of_key[keys.searchsorted(own[by_key])] = first + by_key
    return StoreSpool(ids, rows.reshape(-1, encoding.row_bytes), keys, row_of_key)


class LiveTable:
    """One table on one rank, read a slice at a time. Temporary files go to `folder`."""

    def __init__(self, table: Table, spec: TableSpec, encoding: Encoding, folder: Path) -> None:
        self._table, self._spec, self._encoding, self._folder = table, spec, encoding, folder
        self._positions, self._partitions = table.rows, range(0)
        if table.id_map is not None:
            own = self._partitions = table.id_map.partitions
            edges = (order.first_position(at, spec.num_partitions) for at in (own.start, own.stop))
            self._positions = range(*edges)
        self.num_ids = 0  # changed or not; it is counted as the section is written

    def section(self, name: str, published: MappedTable | None) -> TableSection:
        id_map, partitions = self._table.id_map, np.array(self._partitions, np.int64)
        rows = self._encode(torch.from_numpy(NO_IDS) if id_map is None else id_map.fallback_rows())
        if published and published.spec.num_partitions == self._spec.num_partitions:
            changed = differ(rows, published.fallback_rows()[partitions])
            partitions, rows = partitions[changed], rows[changed]
        spec, encoding, chunks = self._spec, self._encoding, self._chunks(published)
        return TableSection(name, spec, encoding, self._positions, chunks, partitions, rows)

    def _chunks(self, published: MappedTable | None) -> Iterator[Chunk]:
        spool = spool_of(self._table, self._encoding, self._folder)
        if spool and order.within(spool.sorted_keys, self._positions) != slice(0, len(spool.ids)):
            raise RuntimeError(f"Table '{self._table.name}': its store gave another rank's id.")
        # The ids for each position outside the table, which must fit in a slice too.
        density = max(
            len(spool.ids) / len(self._positions) if spool else 0,
            count_ids(published.layers) / len(published.positions) if published else 0,
        )
        for run, in_rows in self._runs():
            for positions in order.slices(run, max(len(in_rows.ids), int(density * len(run)))):
                new = in_rows.within(positions)
                if spool:
                    new = order.merged([new, spool.entries(positions)])
                self.num_ids += len(new.ids)
                old = published.entries(positions) if published else NO_ENTRIES
                yield from differences(old, new, partial(self._rows_at, spool), self._encoding)

    def _runs(self) -> Iterator[tuple[range, Entries]]:
        """Consecutive ranges of positions, with the ids that have rows there, and perhaps more."""
        table, start, end = self._table, self._positions.start, self._positions.stop
        if table.id_map is None:
            for run in order.slices(self._positions, len(self._positions)):
                ids = np.arange(run.start, run.stop)
                yield run, Entries(ids, order.sort_keys(ids, False), ids - start)
            return
        # The scan has partitions in order, and each is a range of positions.
        waiting, count = [], self._spec.num_partitions
        for chunk in table.scan(order.IDS_PER_SLICE, Columns.NONE, in_store=False):
            ids, rows = chunk.ids.cpu().numpy(), table.id_map.find(chunk.ids).cpu().numpy()
            waiting.append(Entries(ids, order.sort_keys(ids, True), rows))
            last = int(partition_of(chunk.ids[-1:], count))  # it may go on in the next chunk
            if (stop := order.first_position(last, count)) > start:
                yield range(start, stop), (entries := _sorted(waiting))
                start, waiting = stop, [entries.within(range(stop, end))]
        yield range(start, end), _sorted(waiting)

    def _rows_at(self, spool: StoreSpool | None, locations: np.ndarray) -> np.ndarray:
        if spool is None:
            return self._encode(torch.from_numpy(locations))
        is_stored = locations < 0
        rows = np.empty((len(locations), self._encoding.row_bytes), np.uint8)
        rows[~is_stored] = self._encode(torch.from_numpy(locations[~is_stored]))
        rows[is_stored] = spool.rows[~locations[is_stored]]
        return rows

    def _encode(self, rows: torch.Tensor) -> np.ndarray:
        weight, name = self._table.weight, self._table.name
        return self._encoding.encode(weight.index_select(0, rows.to(weight.device)), name)


def _sorted(pieces: list[Entries]) -> Entries:
    entries = order.joined(pieces)
    return entries.pick(entries.keys.argsort())
