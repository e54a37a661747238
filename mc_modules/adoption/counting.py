"""Counts the ids in any number of batches, in bounded memory, by way of temporary files."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from ..batch.features import Lookup, Outline, lookups_of
from ..batch.select import select
from ..core.checks import as_ids
from ..core.hashing import id_hash
from ..core.state import COUNT_BITS, MAX_COUNT
from ..store.records import Records
from ..tables import by_id, moving
from ..tables.ranks import Delivery, Ranks
from ..tables.table import Table
from ..tables.table_set import TableSet
from .reading import ShardReader

RowOf = Callable[[str, torch.Tensor], torch.Tensor]
Progress = Callable[[int], object]  # told how much more is done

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

    def merge(self, ranks: Ranks, report: Progress = lambda _: None) -> None:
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
        values = np.fromfile(self._path, np.int64, 3 * len(span), offset=24 * span.start)
        return values.reshape(-1, 3)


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


@dataclass(eq=False)
class HashedTable:
    """A table of the source with the ids that were counted for it, as rows by id."""

    table: Table  # the target's
    weights: ShardReader  # the source's
    row_of: RowOf | None
    tally: Tally
    stored_in: TableSet | None  # the target's tables, if this one's store may have ids already

    def rows_of(self, ids: torch.Tensor) -> torch.Tensor:
        height, owner = self.weights.shape[0], f"Table '{self.table.name}': row_of"
        if self.row_of is None or not len(ids):
            return ids % height
        rows = as_ids(torch.as_tensor(self.row_of(self.table.name, ids.clone())), owner).cpu()
        if rows.shape != ids.shape:
            raise ValueError(f"{owner} must return one row for each id, not {list(rows.shape)}.")
        if (is_bad := (rows < 0) | (rows >= height)).any():
            raise ValueError(
                f"{owner} gives the id {ids[is_bad][0]} the row {rows[is_bad][0]}, and the source "
                f"has {height:,} rows. Pass the hash that the source was trained with."
            )
        return rows

    def stream(
        self, states: Mapping[str, ShardReader], step: int, ranks: Ranks, report: Progress
    ) -> moving.Stream:
        """Its new ids as if they had last been used in `step`."""

        def records(size: int, bare: bool = False) -> Iterator[Records]:
            for entries in self.tally.chunks(size, ranks):
                with ranks.together(slow=True):
                    ids = self.tally.keys_of(entries[:, ID])
                    rows = ids if bare else self.rows_of(entries[:, ID])
                uses = self._uses(entries, step)
                report(len(ids))
                if bare:
                    yield Records.bare(ids, uses)
                    continue
                own = {
                    name: reader.read_folded(rows, height).view(len(ids), reader.width)
                    for name, reader in states.items()
                }
                yield Records(ids, uses, self.weights.read(rows), own)

        height = self.weights.shape[0]
        widths = {name: reader.width for name, reader in states.items()}
        return moving.Stream(records, widths, lambda size: records(size, True), is_collective=True)

    def _uses(self, entries: torch.Tensor, step: int) -> torch.Tensor:
        """An id that the target has already keeps its own, in a store as it does in a row."""
        uses = step << COUNT_BITS | entries[:, COUNT].clamp(max=MAX_COUNT)
        if self.stored_in is None:
            return uses
        counts, steps = by_id.usage(self.stored_in, self.table.name, entries[:, ID].clone())
        known = (steps << COUNT_BITS | counts).cpu()
        return known.where(known != 0, uses)


def tally_ids(
    tables: Sequence[HashedTable], batches: Iterable[object], ranks: Ranks, report: Progress
) -> None:
    """Add each table's ids to its tally. A wrong `row_of` may show at the first of them.

    The ranks take their batches in step, as in training, so a loader can make collectives.
    """
    lookups = [(own, lookup) for own in tables for lookup in lookups_of([own.table.config])]
    untried, seen, waiting = set(tables), set[str](), 0
    with ranks.together():
        source = iter([batches] if isinstance(batches, KeyedJaggedTensor) else batches)
    while True:
        with ranks.together():
            taken = list(map(_features_of, islice(source, 1)))
            for features in chain.from_iterable(taken):
                seen.update(features.keys())
                for own, ids in _ids_by_table(features, lookups):
                    own.tally.waiting.append(ids.numpy())
                    waiting += len(ids) + 64  # the size of an array and its tensor themselves
                    if own in untried and len(ids):
                        untried.remove(own)
                        own.rows_of(ids)
        count, is_full = ranks.sum([len(taken), int(waiting > WAITING_IDS)])
        if is_full or not count:
            with ranks.together(slow=True):
                for own in tables:
                    own.tally.write()
            waiting = 0
        if not count:
            break
        report(count)
    _check_features(tables, set().union(*ranks.gather(seen)))


def _check_features(tables: Sequence[HashedTable], seen: set[str]) -> None:
    for table in (own.table for own in tables):
        if lacking := [x.feature for x in lookups_of([table.config]) if x.feature not in seen]:
            given = f"they have only {sorted(seen)!s:.200}" if seen else "there were none"
            raise KeyError(
                f"Table '{table.name}' needs the features {lacking}, which no batch has: "
                f"{given}. Add each, with lengths of 0 if it has no ids."
            )


def _ids_by_table(
    features: KeyedJaggedTensor, lookups: Sequence[tuple[HashedTable, Lookup]]
) -> Iterator[tuple[HashedTable, torch.Tensor]]:
    keys = set(features.keys())
    if present := [(table, lookup) for table, lookup in lookups if lookup.feature in keys]:
        tables, own = zip(*present, strict=True)
        batch = select(features, Outline(own), wait=True)
        # A copy, since a loader can use its buffer again.
        yield from zip(tables, batch.ids.to("cpu", copy=True).split(batch.sizes), strict=True)


def _features_of(batch: object) -> list[KeyedJaggedTensor]:
    if not (found := list(_features_in(batch, set()))):
        raise TypeError(
            f"A batch, of the type {type(batch).__name__}, holds no KeyedJaggedTensor. Pass "
            "batches that are one, or that have some among their fields or items."
        )
    return found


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
