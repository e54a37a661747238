"""One table at one version, read from mapped files: a base, and the deltas on top of it."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch

from ..batch.features import Reads
from ..core.checks import as_ids
from ..core.guards import refuse_recording
from ..core.hashing import InputHashFunc
from . import kernels, order
from .encoding import Encoding, differ
from .manifest import MANIFEST, Manifest, SnapshotError
from .order import NO_IDS, Entries, merged
from .segments import DeltaIndex, Segment, count_ids, entries_in, live
from .tensor_files import MappedFile, check_sizes

_CPU = torch.device("cpu")


class Chunk(NamedTuple):
    """Some ids with their stored rows, and some removed ones. Keys ascend from chunk to chunk."""

    ids: np.ndarray
    rows: np.ndarray  # uint8[len(ids), row_bytes]
    removed: np.ndarray = NO_IDS


class MappedTable:
    """Never changes what it returns, so threads share it without a lock.

    Args:
        exports: The files of each export.
        where: Names the manifest in errors.
    """

    def __init__(
        self,
        name: str,
        manifest: Manifest,
        exports: Sequence[Sequence[MappedFile]],
        where: str,
        input_hash_func: InputHashFunc | None,
    ) -> None:
        self.name, self.spec, self.num_ids = name, manifest.tables[name], manifest.num_ids[name]
        self.input_hash_func, self._owner = input_hash_func, f"Table '{name}'"
        self.encoding = Encoding(manifest.dtype, self.spec.dim)
        self.positions = order.all_positions(self.spec)
        held = [[f for f in files if f"{name}/positions" in f.metadata] for files in exports]
        self.files = [file for files in held for file in files]
        self.layers = [[own for file in files for own in self._segments(file)] for files in held]
        self._base = [segment for segment in self.layers[0] if segment.vectors is not None]
        self._base.sort(key=lambda segment: segment.positions.start)
        self._view: kernels.TableView | None = None
        self._check_fit(where)

    def lookup(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The vectors of raw ids on any device, and which ids have their own."""
        refuse_recording(self._owner)
        ids = as_ids(ids, self._owner)
        if self.input_hash_func is not None:
            ids = self.hashed(ids)
        if ids.is_cpu:
            return self._read(ids)
        vectors, found = self._read(ids.cpu())
        return vectors.to(ids.device), found.to(ids.device)

    def hashed(self, ids: torch.Tensor) -> torch.Tensor:
        """int64 `ids` after the table's `input_hash_func`, if it has one."""
        if self.input_hash_func is None or self.spec.input_hash is None:
            return ids
        result = self.input_hash_func(ids.reshape(-1), self.spec.input_hash.size)
        return as_ids(result, f"{self._owner}: its input_hash_func").to(ids.device).view(ids.shape)

    def _read(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        check_sizes(self.files)
        view, dim = self._view or self.view(), self.spec.dim
        vectors = torch.empty(*ids.shape, dim, dtype=torch.float32, device=_CPU)
        found = torch.empty_like(ids, dtype=torch.bool)
        while fault := kernels.look_up(view.address, ids, dim, vectors, found):
            self.clear_fault(fault, ids.numpy().reshape(-1))
        return vectors, found

    def view(self) -> kernels.TableView:
        """What the kernel reads. The first call checks and indexes the deltas."""
        return self._view or self._build_view(0, None)

    def inherit(self, earlier: "MappedTable") -> None:
        """Start from the checks and the index of a version whose exports this one begins with."""
        for ours, theirs in zip(self._base, earlier._base, strict=True):
            ours.ready = theirs.ready
        if earlier._view is not None:
            self._build_view(len(earlier.layers) - 1, earlier._view.deltas)

    def _build_view(self, num_indexed: int, index: DeltaIndex | None) -> kernels.TableView:
        check_sizes(self.files)
        deltas = DeltaIndex(self.spec, self.layers[1 + num_indexed :], index)
        view = kernels.TableView(self.spec, self.encoding, self._base, deltas, self.fallback_rows())
        self._view = view
        return view

    def clear_fault(self, fault: int, ids: np.ndarray) -> None:
        """Check the spans that `ids` lead to, or raise for a row that is out of range."""
        if self.spec.managed:
            positions = order.positions_of(order.sort_keys(ids, True))
        elif fault & kernels.MISSING:
            worst = ids[((ids < 0) | (ids >= self.spec.num_rows)).argmax()]
            raise IndexError(
                f"Table '{self.name}' is not managed, so it takes row numbers from 0 to "
                f"{self.spec.num_rows - 1:,}, not {worst:,}."
            )
        else:
            positions = ids.clip(0, self.positions[-1])
        for segment in self._base:
            segment.check_positions(positions)

    def verify(self) -> None:
        """Do all the checks that lookups would do."""
        check_sizes(self.files)
        for segment in self._base:
            segment.check_all()
        self.view()

    def entries(self, positions: range) -> Entries:
        """The ids that the table has within `positions`."""
        check_sizes(self.files)
        return live(merged(entries_in(self.layers, positions)))

    def rows(self, addresses: np.ndarray) -> np.ndarray:
        """The stored bytes of some of `entries`."""
        return kernels.copy_rows(addresses, self.encoding.row_bytes)

    def chunks(self) -> Iterator[Chunk]:
        """All ids in order, with their stored bytes."""
        return (Chunk(own.ids, self.rows(own.locations)) for own in self._entry_chunks())

    def scan_vectors(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """All ids in order, with the vectors that `lookup` gives."""
        for chunk in self._entry_chunks():
            ids = torch.from_numpy(chunk.ids.copy())
            yield ids, self._read(ids)[0]

    def fallback_rows(self) -> np.ndarray:
        """uint8[partitions, row_bytes]. A delta that changes the partition count has them all."""
        check_sizes(self.files)
        encoding, count = self.encoding, self.spec.num_partitions
        rows, given = np.zeros((count, encoding.row_bytes), np.uint8), np.zeros(count, bool)
        for file in filter(self._has_our_partitions, self.files):
            prefix = f"{self.name}/fallback_"
            partitions = file.check(file.rows(f"{prefix}partitions", "<i8"))
            vectors = file.check(file.rows(f"{prefix}vectors", encoding.element, [encoding.width]))
            if len(partitions) != len(vectors) or ((partitions < 0) | (partitions >= count)).any():
                raise file.refusal(f"has fallback rows of '{self.name}' that do not fit")
            rows[partitions], given[partitions] = vectors.view(np.uint8), True
        if not given.all():
            raise self.files[0].refusal(f"lacks fallback rows of '{self.name}' that {MANIFEST} has")
        return rows

    def _entry_chunks(self) -> Iterator[Entries]:
        step = self.encoding.chunk_rows
        for positions in order.slices(self.positions, count_ids(self.layers)):
            entries = self.entries(positions)
            for at in range(0, len(entries.ids), step):
                yield entries.pick(slice(at, at + step))

    def _segments(self, file: MappedFile) -> list[Segment]:
        """That of the ids that the file writes, and that of those that it removes."""
        try:
            start, stop = map(int, file.metadata[f"{self.name}/positions"].split())
        except (ValueError, AttributeError):
            start = stop = 0
        if not 0 <= start < stop <= self.positions.stop:
            raise file.refusal(f"has positions of '{self.name}' that do not fit {MANIFEST}")
        return [
            Segment(file, f"{self.name}/", self.spec, range(start, stop), self.encoding),
            Segment(file, f"{self.name}/removed_", self.spec, range(start, stop), None),
        ]

    def _has_our_partitions(self, file: MappedFile) -> bool:
        return file.metadata.get(f"{self.name}/num_partitions") == str(self.spec.num_partitions)

    def _check_fit(self, manifest: str) -> None:
        spans = [range(0), *(segment.positions for segment in self._base)]
        if spans[-1].stop != self.positions.stop or any(
            before.stop != after.start for before, after in pairwise(spans)
        ):
            raise SnapshotError(f"{manifest}: its base's files do not cover table '{self.name}'.")
        if not self._has_our_partitions(self.files[-1]):
            raise SnapshotError(f"{manifest}: num_partitions of '{self.name}' is not its files'.")
        in_base = sum(len(segment.ids) for segment in self._base)
        if abs(self.num_ids - in_base) > count_ids(self.layers) - in_base or self.num_ids < 0:
            raise SnapshotError(f"{manifest}: num_ids of '{self.name}' does not fit its files.")


class BatchedLookup:
    """Reads all of a collection's features in one launch. `tables` has each lookup's table."""

    def __init__(self, tables: Sequence[MappedTable]) -> None:
        self._tables, self._views = tables, [table.view() for table in tables]
        self._files = list({file: None for table in tables for file in table.files})
        self._has_input_hashes = any(table.spec.input_hash for table in tables)
        self.dims = [table.spec.dim for table in tables]
        *columns, self._width = accumulate(self.dims, initial=0)
        means = [table.spec.pooling == "mean" for table in tables]
        self._lookups = [*(view.address for view in self._views), *columns, *means]

    def read(self, reads: Reads, pooled: bool) -> torch.Tensor:
        """Each id's vector; or each lookup's bags side by side, padded to the most of any."""
        ids, offsets, scales, sizes = reads.ids, None, None, reads.sizes
        if self._has_input_hashes:
            ids = torch.cat(list(map(MappedTable.hashed, self._tables, ids.split(sizes))))
        ids = ids.cpu()
        if pooled:
            offsets, sizes = reads.offsets.cpu(), reads.bags
            scales = None if reads.scales is None else reads.scales.cpu()
        shape = (max(sizes), self._width) if pooled else (ids.numel(), self.dims[0])
        vectors = torch.empty(shape, dtype=torch.float32, device=_CPU)
        check_sizes(self._files)
        while any(
            faults := kernels.look_up_all(self._lookups, sizes, ids, vectors, offsets, scales)
        ):
            for table, fault, own in zip(self._tables, faults, ids.split(reads.sizes), strict=True):
                if fault:
                    table.clear_fault(fault, own.numpy())
        return vectors.to(reads.ids.device)


def differences(
    old: Entries, new: Entries, rows_at: Callable[[np.ndarray], np.ndarray], encoding: Encoding
) -> Iterator[Chunk]:
    """What turns a mapped table's `old` entries into the `new`, whose rows `rows_at` encodes."""
    places = old.keys.searchsorted(new.keys)
    known = places < len(old.keys)
    known[known] = old.keys[places[known]] == new.keys[known]
    removed = np.delete(old.ids, places[known])
    yield Chunk(NO_IDS, np.empty((0, encoding.row_bytes), np.uint8), removed)
    for at in range(0, len(new.ids), encoding.chunk_rows):
        chunk = slice(at, at + encoding.chunk_rows)
        ids, rows, kept = new.ids[chunk], rows_at(new.locations[chunk]), known[chunk]
        if kept.any():
            before = kernels.copy_rows(old.locations[places[chunk][kept]], encoding.row_bytes)
            changed = ~kept
            changed[kept] = differ(rows if kept.all() else rows[kept], before)
            ids, rows = ids[changed], rows[changed]
        yield Chunk(ids, rows)
