"""A saved table as rows by id: for a table of another size, and for a store."""

from collections.abc import Iterator, Mapping

import torch

from ..core.lifecycle import digest_from
from ..core.refill import Pace, pace_of
from ..store import worker
from ..store.journal import Journal
from ..store.keys import Share
from ..store.ledger import Moment
from ..store.records import Records, decode_sound
from ..store.table_store import TableStore
from ..tables.moving import Source, Stream, ranges_of
from .model import PlacedTable
from .saved import Saved
from .stored_rows import Base, read_rows

_SCORED_ROWS = 1 << 18


class SavedTable:
    """The rows of a saved table that may belong to this rank's share of `placed`, which is managed.

    Partitions are ranges of one hash in a table of any size, so those rows are one range.
    """

    def __init__(self, saved: Saved, placed: PlacedTable) -> None:
        self._saved, self._placed, self.stored = saved, placed, saved.stored(placed)
        id_map, layout = placed.table.managed_map, saved.layout(placed.map_prefix)
        assert layout is not None
        self._layout = layout
        self.stored_states = (self.stored and self.stored.header.states) or {}
        self._share = Share(id_map.partitions.start, id_map.partitions.stop, id_map.num_partitions)

    def source(self, columns: Mapping[str, str]) -> Source:
        """The table's own rows. `columns` has the saved key of each state that they are to have."""
        tensors, layout = self._saved.tensors, self._layout
        partitions = self._share.among(layout.num_partitions)
        ends = torch.tensor([layout.start(p + 1) - 1 for p in partitions], device="cpu").long()

        def read(rows: range) -> Records:
            states = {
                n: tensors.rows(k, rows).view(len(rows), widths[n]) for n, k in columns.items()
            }
            vectors = self._saved.rows(self._placed.weight_key, rows)
            return Records(self._of_map("ids", rows), self._of_map("uses", rows), vectors, states)

        def records(size: int) -> Iterator[Records]:
            for rows in ranges_of(self._rows(self._share), size):
                chunk, is_here = read(rows), (ends >= rows.start) & (ends < rows.stop)
                for kept, column in zip(own.columns(), chunk.columns(), strict=True):
                    kept[is_here] = column[ends[is_here] - rows.start]
                yield chunk.pick(self._used(rows))

        def fallback() -> Records:
            gathered = self._placed.table.ranks.gather((partitions, own))
            places = {p: at for at, p in enumerate(p for theirs, _ in gathered for p in theirs)}
            order = torch.tensor([places[p] for p in range(layout.num_partitions)], device="cpu")
            return Records.joined([part for theirs, part in gathered if theirs]).pick(order)

        widths = {name: tensors.entries[key].size[1:].numel() for name, key in columns.items()}
        first = self._rows(self._share).start
        own = read(range(first, first + 1)).pick(0 * ends)  # to be this rank's fallback rows
        return Source(Stream(records, widths, self._scores), pace=self._pace(), fallback=fallback)

    def moment(self, share: Share) -> Moment:
        """That of some of its partitions."""
        digest = sum(digest_from(c.ids, c.uses) for c in self._scores(_SCORED_ROWS, share))
        return Moment(self._pace().step, digest % 2**64)

    def restore(self, store: TableStore, columns: Mapping[str, str]) -> None:
        """Fill an emptied store. `columns` has the saved name of each state that rows are to have.

        The next save can share the checkpoint's files, if this rank's were one part of it.
        """
        if self.stored is None or not store.id_map.partitions:
            return
        header, manifest = self.stored.header, self._saved.manifest
        widths = self.stored_states
        store.prepare_to_write({name: widths[own] for name, own in columns.items()})
        assert store.header is not None and manifest is not None
        is_alike = columns == {name: name for name in widths} and store.header.dtype == header.dtype
        if not is_alike or (widths and store.header.states != widths):
            for chunk in self._stored_records(columns):
                store.put_moved(chunk)
            return
        for ids, values in read_rows(self._saved.files, self.stored, self._share):
            worker.call(store.table.restore, ids, values)
        for share, files in self.stored.parts:
            if share == self._share:
                checksums = {file.name: manifest.files[file.name] for file in files}
                store.journal = Journal(Base(self._saved.folder, files, checksums))

    def only_stored(self, columns: Mapping[str, str]) -> Stream | None:
        """The rows that were in the table's store only, for a table that has none."""
        weights = self._placed.table.weights
        widths = weights.widths_now()

        def records(_: int) -> Iterator[Records]:
            parts = [chunk.ids for chunk in self._scores(_SCORED_ROWS)]
            resident = torch.cat([torch.tensor([2**63 - 1], device="cpu"), *parts]).sort().values
            for chunk in self._stored_records(columns):
                chunk = chunk if chunk.states else weights.with_states(chunk, widths)
                places = torch.searchsorted(resident, chunk.ids)
                yield chunk.pick((resident[places] != chunk.ids) | (places == len(resident) - 1))

        return Stream(records, widths) if self.stored else None

    def _stored_records(self, columns: Mapping[str, str]) -> Iterator[Records]:
        assert self.stored is not None
        for ids, values in read_rows(self._saved.files, self.stored, self._share):
            chunk = decode_sound(ids, values, self.stored.header)
            states = {name: chunk.states[own] for name, own in columns.items() if chunk.states}
            yield chunk._replace(states=states)

    def _pace(self) -> Pace:
        return pace_of(self._of_map("clock", range(self._layout.num_partitions)))

    def _rows(self, share: Share) -> range:
        return self._layout.rows(share.among(self._layout.num_partitions))

    def _of_map(self, name: str, rows: range) -> torch.Tensor:
        return self._saved.rows(self._placed.map_prefix + name, rows)

    def _used(self, rows: range) -> torch.Tensor:
        return self._of_map("tag_bytes", rows).any(dim=1).bool()

    def _scores(self, size: int, share: Share | None = None) -> Iterator[Records]:
        for rows in ranges_of(self._rows(self._share if share is None else share), size):
            chunk = Records.bare(self._of_map("ids", rows), self._of_map("uses", rows))
            yield chunk.pick(self._used(rows))
