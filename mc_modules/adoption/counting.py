"""Counts the ids in any number of batches, in bounded memory, by way of temporary files."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from ..batch.features import Lookup, Outline, lookups_of
from ..batch.select import select
from ..core.hashing import id_hash
from ..tables.ranks import Delivery, Ranks
from ..tables.table import Table

HASH, ID, COUNT = range(3)  # the columns of an entry
WAITING_IDS = 1 << 21  # of all tables, before they are written
RUN_ENTRIES = 1 << 18  # that are merged at a time


class Tally:
    """One map's ids with their counts, in runs that are sorted by hash. An id can be in many runs.

    Whenever the file has doubled, the runs are merged. So its size follows the distinct ids.
    """

    def __init__(self, table: Table, path: Path) -> None:
        self._table, self._path = table, path
        self._runs: list[range] = []
        self._merged = 0  # the entries after the latest merge
        self.waiting: list[np.ndarray] = []

    def __len__(self) -> int:
        return self._runs[-1].stop if self._runs else 0

    def write(self) -> None:
        """Move the `waiting` ids to the file."""
        if not self.waiting:
            return
        ids, counts = np.unique(np.concatenate(self.waiting), return_counts=True)
        self.waiting.clear()
        hashes = id_hash(self.keys_of(torch.from_numpy(ids))).numpy()
        self._append(_summed(np.stack([hashes, ids, counts], axis=1)))
        if len(self) > 2 * self._merged + 4 * RUN_ENTRIES:
            self.merge(Ranks())

    def keys_of(self, ids: torch.Tensor) -> torch.Tensor:
        """Raw `ids` as the map knows them."""
        return self._table.hashed(ids.to(self._table.weight.device, copy=True)).cpu()

    def merge(self, ranks: Ranks, report: Callable[[int], object] = lambda _: None) -> None:
        """Leave each id in one entry, on one of `ranks`, with the sum of their counts."""
        count = max(ranks.gather(len(self))) // RUN_ENTRIES + 1
        edges = np.array([-(2**63) + 2**64 * at // count for at in range(count)])
        with ranks.together(slow=True):
            cuts = [
                run.start + np.append(self._read(run)[:, HASH].searchsorted(edges), len(run))
                for run in self._runs
            ]
        merged = Tally(self._table, self._path.with_suffix(".merged"))
        for at in range(count):
            with ranks.together():
                spans = (range(*own[at : at + 2]) for own in cuts)
                parts = [np.empty((0, 3), np.int64), *map(self._read, filter(None, spans))]
                entries = _summed(np.concatenate(parts))
            if ranks.size > 1:
                own = torch.from_numpy(entries).to(ranks.device)
                entries = Delivery(ranks, own[:, HASH] % ranks.size).send(own).cpu().numpy()
            with ranks.together():
                merged._append(_summed(entries) if ranks.size > 1 else entries)
            report(len(entries))
        merged._path.replace(self._path)
        self._runs, self._merged = merged._runs, len(merged)

    def chunks(self, size: int, ranks: Ranks) -> Iterator[torch.Tensor]:
        """The entries of a merged tally. All `ranks` get as many chunks, which may be empty."""
        for start in range(0, max(ranks.gather(len(self))), size):
            with ranks.together():
                entries = self._read(range(len(self))[start : start + size])
            yield torch.from_numpy(entries)

    def _append(self, entries: np.ndarray) -> None:
        with self._path.open("ab") as file:
            file.write(entries.tobytes())
        self._runs.append(range(len(self), len(self) + len(entries)))

    def _read(self, span: range) -> np.ndarray:
        return np.fromfile(self._path, np.int64, 3 * len(span), offset=24 * span.start).reshape(
            -1, 3
        )


def _summed(entries: np.ndarray) -> np.ndarray:
    """One entry for each hash, in order. Of ids that an `input_hash_func` joins, the least wins."""
    entries = entries[entries[:, HASH].argsort(kind="stable")]
    is_first = np.ones(len(entries), bool)
    is_first[1:] = entries[1:, HASH] != entries[:-1, HASH]
    starts = np.flatnonzero(is_first)
    summed = entries[starts]
    summed[:, ID] = np.minimum.reduceat(entries[:, ID], starts)
    summed[:, COUNT] = np.add.reduceat(entries[:, COUNT], starts)
    return summed


class Counting:
    """Adds each table's ids to its tally, and has `try_out` see its first ones."""

    def __init__(
        self, tallies: Mapping[Table, Tally], try_out: Callable[[Table, torch.Tensor], object]
    ) -> None:
        self._tallies, self._try_out, self._untried = tallies, try_out, set(tallies)
        self._lookups = [(table, own) for table in tallies for own in lookups_of([table.config])]
        self._seen, self._waiting = set[str](), 0

    def run(
        self, batches: Iterable[object], ranks: Ranks, report: Callable[[int], object]
    ) -> set[str]:
        """Returns the features that any rank has seen.

        The ranks take their batches in step, as in training, so a loader can make collectives.
        """
        with ranks.together():
            source = iter(batches)
        while True:
            with ranks.together():
                for batch in (own := list(islice(source, 1))):
                    self._add(batch)
            count, is_full = ranks.sum([len(own), int(self._waiting > WAITING_IDS)])
            if is_full or not count:
                with ranks.together(slow=True):
                    for tally in self._tallies.values():
                        tally.write()
                self._waiting = 0
            if not count:
                return set().union(*ranks.gather(self._seen))
            report(count)

    def _add(self, batch: object) -> None:
        if not (found := list(_features_in(batch, set()))):
            raise TypeError(
                f"A batch, of the type {type(batch).__name__}, holds no KeyedJaggedTensor. Pass "
                "batches that are one, or that have some among their fields or items."
            )
        for features in found:
            for table, ids in _ids_by_table(features, self._lookups):
                self._tallies[table].waiting.append(ids.numpy())
                self._waiting += len(ids) + 64  # the size of an array and its tensor themselves
                if table in self._untried and len(ids):
                    self._untried.remove(table)
                    self._try_out(table, ids)
            self._seen.update(features.keys())


def _ids_by_table(
    features: KeyedJaggedTensor, lookups: Sequence[tuple[Table, Lookup]]
) -> Iterator[tuple[Table, torch.Tensor]]:
    keys = set(features.keys())
    if present := [(table, lookup) for table, lookup in lookups if lookup.feature in keys]:
        tables, own = zip(*present, strict=True)
        batch = select(features, Outline(own), wait=True)
        # A copy, since a loader can use its buffer again.
        yield from zip(tables, batch.ids.to("cpu", copy=True).split(batch.sizes), strict=True)


def _features_in(value: object, visited: set[int]) -> Iterator[KeyedJaggedTensor]:
    if id(value) in visited or isinstance(value, torch.Tensor | str | int | float | type):
        return
    visited.add(id(value))
    if isinstance(value, KeyedJaggedTensor):
        yield value
        return
    if isinstance(value, Mapping):
        parts: Iterable[object] = value.values()
    elif isinstance(value, list | tuple):
        parts = value
    else:
        names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
        parts = [getattr(value, name, None) for name in names]
    for part in parts:
        yield from _features_in(part, visited)
