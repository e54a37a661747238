"""One table at one version: a base, and the deltas on top of it."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from ..errors import SnapshotError
from ..manifest import MANIFEST, Manifest
from ..storage import order
from ..storage.encoding import Encoding
from ..storage.parts import REMOVED, Entries, Part, entries_in, merged
from ..storage.tensor_files import MappedFile, address_of
from . import kernels
from .overlay import Overlay

_CPU = torch.device("cpu")


class _Index(NamedTuple):
    """What a process builds for lookups. Its size follows the deltas', not the base's."""

    address: int  # of the plan, which points into the rest
    plan: np.ndarray
    changes: Overlay
    fallback: np.ndarray


class Contents:
    """Never changes what it returns, so threads share it without a lock."""

    def __init__(
        self, name: str, manifest: Manifest, exports: Sequence[Sequence[MappedFile]], where: str
    ) -> None:
        """`exports` has the files of each export, and `where` names the manifest in errors."""
        self.name, self.spec, self.num_ids = name, manifest.tables[name], manifest.num_ids[name]
        self.encoding = Encoding(manifest.dtype, self.spec.dim)
        self.positions = order.all_positions(self.spec)
        held = [[f for f in files if f"{name}/positions" in f.metadata] for files in exports]
        self.files = [file for files in held for file in files]
        # For each export, its written parts and its removed ones.
        self.layers = [[part for file in files for part in self._parts(file)] for files in held]
        self._base = [part for part in self.layers[0] if part.vectors is not None]
        self._base.sort(key=lambda part: part.positions.start)
        self._index: _Index | None = None
        self._check_fit(where)

    @property
    def num_entries(self) -> int:
        """The ids in all files, superseded and removed ones included."""
        return sum(len(part.ids) for layer in self.layers for part in layer)

    def lookup(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The vectors of contiguous int64 ids on the CPU, and which ids have their own."""
        self.check_sizes()
        index = self.index()
        vectors = torch.empty(*ids.shape, self.spec.dim, dtype=torch.float32, device=_CPU)
        found = torch.empty_like(ids, dtype=torch.bool)
        while fault := kernels.look_up(index.address, ids, vectors, found):
            self.clear_fault(fault, ids.numpy().reshape(-1))
        return vectors, found

    def index(self) -> _Index:
        """What the kernel reads. Its caller holds it for as long as that runs."""
        return self._index or self.build_index()

    def clear_fault(self, fault: int, ids: np.ndarray) -> None:
        """Check the spans that `ids` lead to, or raise for a row that is out of range."""
        if self.spec.managed:
            positions = order.positions_of(order.keys_of(ids, True))
        elif fault & kernels.MISSING:
            worst = ids[((ids < 0) | (ids >= self.spec.num_rows)).argmax()]
            raise IndexError(
                f"Table '{self.name}' is not managed, so it takes row numbers from 0 to "
                f"{self.spec.num_rows - 1:,}, not {worst:,}."
            )
        else:
            positions = ids.clip(0, self.positions[-1])
        for part in self._base:
            part.check_positions(positions)

    def entries(self, positions: range) -> Entries:
        """The ids that the table has within `positions`."""
        self.check_sizes()
        latest = merged(entries_in(self.layers, positions))
        return latest.pick(latest.addresses != REMOVED)

    def rows(self, addresses: np.ndarray) -> np.ndarray:
        """The stored bytes of some of `entries`."""
        return kernels.copy_rows(addresses, self.encoding.row_bytes)

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """All ids in order, with their stored bytes."""
        return ((chunk.ids, self.rows(chunk.addresses)) for chunk in self._entry_chunks())

    def scan_vectors(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """All ids in order, with the vectors that `lookup` gives."""
        for chunk in self._entry_chunks():
            ids = torch.from_numpy(chunk.ids.copy())
            yield ids, self.lookup(ids)[0]

    def fallback_rows(self) -> np.ndarray:
        """uint8[partitions, row_bytes]. A delta that changes the partition count has them all."""
        self.check_sizes()
        encoding, count = self.encoding, self.spec.num_partitions
        rows, given = np.zeros((count, encoding.row_bytes), np.uint8), np.zeros(count, bool)
        for file in filter(self._has_our_partitions, self.files):
            prefix = f"{self.name}/fallback_"
            partitions = file.check(file.tensor(f"{prefix}partitions", "<i8"))
            vectors = file.check(
                file.tensor(f"{prefix}vectors", encoding.element, [encoding.width])
            )
            if len(partitions) != len(vectors) or ((partitions < 0) | (partitions >= count)).any():
                raise file.refusal(f"has fallback rows of '{self.name}' that do not fit")
            rows[partitions], given[partitions] = vectors.view(np.uint8), True
        if not given.all():
            raise self.files[0].refusal(f"lacks fallback rows of '{self.name}' that {MANIFEST} has")
        return rows

    def verify(self) -> None:
        """Do all the checks that lookups would do."""
        self.check_sizes()
        for part in self._base:
            part.check_all()
        if self._index is None:
            self.build_index()

    def inherit(self, earlier: "Contents") -> None:
        """Start from the checks and the index of a version whose exports this one begins with."""
        for ours, theirs in zip(self._base, earlier._base, strict=True):
            ours.ready = theirs.ready
        if earlier._index is not None:
            self.check_sizes()
            self.build_index(self.layers[len(earlier.layers) :], earlier._index.changes)

    def build_index(
        self, deltas: Sequence[Sequence[Part]] | None = None, known: Overlay | None = None
    ) -> _Index:
        """Merge the deltas' ids, so that a lookup searches twice however many deltas there are."""
        deltas = self.layers[1:] if deltas is None else deltas
        changes = Overlay(self.spec, deltas, known)
        fallback = self.fallback_rows()
        plan = kernels.make_plan(
            self.encoding, self.spec.num_partitions, self.positions, fallback, changes, self._base
        )
        index = self._index = _Index(address_of(plan), plan, changes, fallback)
        return index

    def check_sizes(self) -> None:
        """Call it before reading `layers`: a file that was cut short would end the process."""
        for file in self.files:
            file.check_size()

    def _entry_chunks(self) -> Iterator[Entries]:
        step = self.encoding.chunk_rows
        for positions in order.slices(self.positions, self.num_entries):
            entries = self.entries(positions)
            for at in range(0, len(entries.ids), step):
                yield entries.pick(slice(at, at + step))

    def _parts(self, file: MappedFile) -> list[Part]:
        try:
            start, stop = map(int, file.metadata[f"{self.name}/positions"].split())
        except (ValueError, AttributeError):
            start = stop = 0
        if not 0 <= start < stop <= self.positions.stop:
            raise file.refusal(f"has positions of '{self.name}' that do not fit {MANIFEST}")
        return [
            Part(file, f"{self.name}/", self.spec, range(start, stop), self.encoding),
            Part(file, f"{self.name}/removed_", self.spec, range(start, stop), None),
        ]

    def _has_our_partitions(self, file: MappedFile) -> bool:
        return file.metadata.get(f"{self.name}/num_partitions") == str(self.spec.num_partitions)

    def _check_fit(self, manifest: str) -> None:
        spans = [range(0), *(part.positions for part in self._base)]
        if spans[-1].stop != self.positions.stop or any(
            before.stop != after.start for before, after in pairwise(spans)
        ):
            raise SnapshotError(f"{manifest}: its base's files do not cover table '{self.name}'.")
        if not self._has_our_partitions(self.files[-1]):
            raise SnapshotError(f"{manifest}: num_partitions of '{self.name}' is not its files'.")
        in_base = sum(len(part.ids) for part in self._base)
        if abs(self.num_ids - in_base) > self.num_entries - in_base or self.num_ids < 0:
            raise SnapshotError(f"{manifest}: num_ids of '{self.name}' does not fit its files.")
