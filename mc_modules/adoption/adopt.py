"""Gives the ids in some batches rows of their own, with the vectors that they read when hashed."""

import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from tqdm import tqdm

from ..checkpoint.model import Model, is_object, ranks_sharing
from ..core.checks import as_ids
from ..core.lifecycle import steps_of
from ..core.policies import LFU
from ..core.refill import Pace
from ..core.shards import shards_of
from ..core.state import COUNT_BITS, MAX_COUNT
from ..store.records import Records
from ..tables import moving
from ..tables.ownership import claim, moments_of, reading_whole, refilling
from ..tables.ranks import Ranks
from ..tables.starting import draw_sample, free_sample_rows, start_tables
from ..tables.table import Columns, Table
from ..tables.table_set import tables_of
from .counting import COUNT, ID, RUN_ENTRIES, Tally, count
from .matching import Pairs, pair_up
from .reading import Reader, readers_of
from .states import States

RowOf = Callable[[str, torch.Tensor], torch.Tensor]
PROGRESS_SECONDS = 2.0  # shorter work shows none


class Adopted(NamedTuple):
    """Of a table's distinct ids, those that have a row or are stored, and those that are not."""

    taken: int
    left: int


@torch.no_grad()
def adopt(
    source: nn.Module, target: nn.Module, batches: Iterable[Any], *, row_of: RowOf | None = None
) -> dict[str, Adopted]:
    """Warm-start a managed model from a hashed one, which is left as it was.

    Each id in `batches` gets a row of its own, with the vector that it reads in `source`. A table
    that is too small takes the most frequent ids, and its store takes the rest. Ids that `target`
    has already keep their rows. Unmanaged tables and dense weights of the same names are copied. So
    is optimizer state, where both have an optimizer of one kind: build the target's first.

    Either can be sharded. Then every rank must call it, each with any number of batches. What is
    refused, is before anything changes.

    Args:
        source: An `EmbeddingBagCollection` or `EmbeddingCollection`, or a model that holds some.
        target: A managed collection with tables of the same names, or a model that holds some.
        batches: Read once. Each is a `KeyedJaggedTensor` of raw ids, or has some among its fields.
        row_of: The old hash. It takes a table's name and int64 ids on the CPU, and returns their
            rows in `source`. By default `ids % rows`.

    Returns:
        For each managed table, `(taken, left)`: how many distinct ids it took, and had no room for.
    """
    for model in (source, target):
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"adopt takes two models, and then batches, not {type(model).__name__}."
            )
    with (ranks := ranks_sharing(nn.ModuleList([source, target]), [])).call("adopt") as arguments:
        names = {table: name for name, table in tables_of(target).items()}
        if row_of is not None and not callable(row_of):
            raise TypeError(f"row_of is a function of a table's name and ids, not {row_of!r:.60}.")
        arguments += names.values()
    with ranks.together():  # apart, since FSDP gathers its state
        old, new = Model(source, ranks), Model(target, ranks)
    with ranks.together():
        pairs = pair_up(old, new)
    with tempfile.TemporaryDirectory(prefix="mc-modules-") as folder:
        report = _Adoption(old, new, pairs, row_of).run(batches, Path(folder))
    if left := {names[table]: own.left for table, own in report.items() if own.left}:
        warnings.warn(
            f"These tables had no room for this many of their rarest ids: {left}. To keep all, "
            "give each a store, or a ninth more rows than ids.",
            RuntimeWarning,
            stacklevel=3,
        )
    return {name: report[table] for table, name in names.items() if table in report}


@dataclass
class _Hashed:
    """A table of the source, and the ids that have been counted for it."""

    table: Table  # the target's
    weights: Reader
    row_of: RowOf | None
    tally: Tally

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
        self, states: Mapping[str, Reader], step: int, ranks: Ranks, bar: tqdm
    ) -> moving.Stream:
        """Its ids as if they had last been used in `step`."""

        def records(size: int, bare: bool = False) -> Iterator[Records]:
            for entries in self.tally.chunks(size, ranks):
                with ranks.together(slow=True):
                    ids = self.tally.keys_of(entries[:, ID])
                    rows = ids if bare else self.rows_of(entries[:, ID])
                uses = step << COUNT_BITS | entries[:, COUNT].clamp(max=MAX_COUNT)
                bar.update(len(ids))
                if bare:
                    yield Records.bare(ids, uses)
                    continue
                own = {
                    name: reader.read_folded(rows, self.weights.shape[0]).view(
                        len(ids), reader.width
                    )
                    for name, reader in states.items()
                }
                yield Records(ids, uses, self.weights.read(rows), own)

        widths = {name: reader.width for name, reader in states.items()}
        return moving.Stream(records, widths, lambda size: records(size, True), is_collective=True)


class _Adoption:
    def __init__(self, source: Model, target: Model, pairs: Pairs, row_of: RowOf | None) -> None:
        self._source, self._target, self._pairs, self._row_of = source, target, pairs, row_of
        self._ranks = target.ranks
        self._keys = {own.weight_key: key for own, key in pairs.tables.items()} | pairs.dense
        tensors = {key: source.state[key] for key in self._keys.values()}
        self._readers = readers_of(
            {key: shards_of(own) for key, own in tensors.items() if not is_object(key, own)},
            self._ranks,
        )
        # The target's managed tables, with their keys, and those that the source manages already.
        self._managed = {own.table: own.weight_key for own in pairs.tables if own.table.id_map}
        theirs = {own.weight_key: own.table for own in source.tables if own.table.id_map}
        self._moved = {
            table: theirs[self._keys[key]]
            for table, key in self._managed.items()
            if self._keys[key] in theirs
        }

    def run(self, batches: Iterable[Any], folder: Path) -> dict[Table, Adopted]:
        ranks, tables = self._ranks, list(self._managed)
        used = ranks.sum([int(not table.is_untrained) for table in tables])
        trained = [table for table, own in zip(tables, used, strict=True) if own]
        fresh = [table for table in tables if table not in trained]
        with ranks.together():
            self._check(trained)
        hashed = self._count(batches, folder)
        states = States(self._source, self._target, self._keys)
        with ranks.together():  # now, since a filter can turn the warning into a refusal
            self._warn(states)
        with self._bar("adopt: moving ids", " ids") as bar:
            self._merge(hashed, bar)
            for table in fresh:
                self._forget_copied_weights(table)
            start_tables(fresh)
            claim(trained, ranks)
            kept = moments_of({table: table for table in trained}, ranks)
            with reading_whole(self._moved.values(), ranks), refilling(tables, ranks, kept=kept):
                self._copy_plain()
                columns = states.copy(set(self._managed.values()))
                return self._fill(hashed, columns, trained, bar)

    def _check(self, trained: list[Table]) -> None:
        for table in self._managed:
            table.prepare(writes=True)
            if any(own.has_weights and own not in self._managed for own in table.sharers()):
                raise ValueError(
                    f"Table '{table.name}' shares its map with a collection outside the target. "
                    "Pass a model that holds both."
                )
        for table, theirs in self._moved.items():
            theirs.prepare(writes=False)
            signature = moving.hash_signature(theirs.hashed, theirs.weight.device)
            moving.refuse_other_hash(table, signature)
            if table in trained:
                raise ValueError(
                    f"Table '{table.name}' is managed in the source too, so its ids would replace "
                    "those that the target has. Adopt into a new model."
                )

    def _count(self, batches: Iterable[Any], folder: Path) -> dict[Table, _Hashed]:
        """Tables that share a map share a tally."""
        tallies, hashed = dict[object, Tally](), dict[Table, _Hashed]()
        for table, key in self._managed.items():
            if table not in self._moved:
                tally = tallies.setdefault(table.id_map, Tally(table, folder / str(len(hashed))))
                hashed[table] = _Hashed(table, self._readers[self._keys[key]], self._row_of, tally)
        with self._ranks.together(slow=True):
            listed = [batches] if isinstance(batches, KeyedJaggedTensor) else batches
            with self._bar("adopt: counting ids", " batches", listed) as shown:
                by_table = {table: own.tally for table, own in hashed.items()}
                seen = count(shown, by_table, lambda table, ids: hashed[table].rows_of(ids))
        seen = set().union(*self._ranks.gather(seen))
        for table in hashed:
            if lacking := [f for f in table.config.feature_names or [table.name] if f not in seen]:
                given = f"they have only {sorted(seen)!s:.200}" if seen else "there were none"
                raise KeyError(
                    f"Table '{table.name}' needs the features {lacking}, which no batch has: "
                    f"{given}. Add each, with lengths of 0 if it has no ids."
                )
        return hashed

    def _merge(self, hashed: Mapping[Table, _Hashed], bar: tqdm) -> None:
        """Add up the ranks' counts, and see that every id has a row in the source."""
        for tally in {id(own.tally): own.tally for own in hashed.values()}.values():
            tally.merge(self._ranks, bar.update)
        with self._ranks.together(slow=True):
            for own in hashed.values() if self._row_of else ():
                for entries in own.tally.chunks(RUN_ENTRIES, Ranks()):
                    bar.update(len(own.rows_of(entries[:, ID])))

    def _warn(self, states: States) -> None:
        sentences = []
        behind = {
            t.name: kinds for t, k in self._managed.items() if (kinds := states.left_behind(k))
        }
        if behind:
            sentences.append(
                f"The optimizer state of the tables {behind} starts afresh. To keep it, give the "
                "target an optimizer of the same kind before the call."
            )
        inside = {own.weight_key for own in self._source.tables} | set(self._pairs.tables.values())
        if self._pairs.unmatched and set(self._source.state) - inside:
            sentences.append(
                f"The source has no weights named {self._pairs.unmatched!s:.300}, so those stay."
            )
        if sentences:
            warnings.warn(" ".join(sentences), RuntimeWarning, stacklevel=5)

    def _forget_copied_weights(self, table: Table) -> None:
        """A copy of the source has trained weights, which are no pattern for new ids."""
        weights = self._readers[self._keys[self._managed[table]]]
        if weights.shape[0] == table.config.num_embeddings:
            rows = free_sample_rows(table)
            theirs = weights.read(rows + table.rows.start).to(table.weight)
            if len(rows) and theirs.equal(table.weight[rows]):
                table.managed_map.initial_weights = 0
                draw_sample(table)

    def _copy_plain(self) -> None:
        """Unmanaged tables and dense weights."""
        ours, theirs, loaded = self._target.state, self._source.state, {}
        by_id = set(self._managed.values())
        for key, found in self._keys.items():
            if key in self._pairs.dense:
                loaded[key] = ours[key] if found in self._readers else theirs[found]
            if found in self._readers and key not in by_id and self._target.is_first(key):
                if is_lazy(ours[key]):
                    ours[key].materialize(self._readers[found].shape)
                self._readers[found].copy_to(shards_of(ours[key]))
        with self._target.unwrapped() as module:  # most of the tensors are its own already
            module.load_state_dict(loaded, strict=False)
        for _, parameter in self._target.parameters():
            parameter.grad = None
        for own in self._target.sets:
            own.drop_gradients()

    def _fill(
        self,
        hashed: Mapping[Table, _Hashed],
        columns: Mapping[str, Mapping[str, Reader]],
        trained: list[Table],
        bar: tqdm,
    ) -> dict[Table, Adopted]:
        ranks, report = self._ranks, dict[Table, Adopted]()
        by_weights: dict[str, Adopted] = {}
        for table, key in self._managed.items():
            if key not in by_weights:
                if table in self._moved:
                    source, total = self._source_of(self._moved[table])
                else:
                    # As old as a row must be to be evicted, so that the next step finds none held.
                    hold, total = table.managed_map.hold_steps, ranks.sum(len(hashed[table].tally))
                    now = (
                        max(ranks.gather(steps_of(table.managed_map))) if table in trained else hold
                    )
                    stream = hashed[table].stream(columns[key], max(now - hold + 1, 1), ranks, bar)
                    source = moving.Source(stream, ranks, Pace(now), ranking=LFU)
                is_placed = any(own.id_map is table.id_map for own in report)
                if table not in trained:
                    left = (moving.follow if is_placed else moving.fill)(table, source)
                elif is_placed:
                    left = moving.write(table, ranks, source.resident)
                else:
                    left = moving.top_up(table, source)
                by_weights[key] = Adopted(total - left, left)
            report[table] = by_weights[key]
        return report

    def _source_of(self, table: Table) -> tuple[moving.Source, int]:
        """All that a managed table holds, and its number of ids."""
        with table.ranks.together(slow=True):
            total = sum(len(chunk.ids) for chunk in table.scan(RUN_ENTRIES, Columns.NONE))
        return moving.source_of(table), table.ranks.sum(total)

    def _bar(self, description: str, unit: str, items: Iterable[Any] | None = None) -> tqdm:
        interval = 0.2 if sys.stderr.isatty() else PROGRESS_SECONDS
        options = {"delay": PROGRESS_SECONDS, "mininterval": interval, "unit_scale": True}
        return tqdm(items, description, unit=unit, disable=self._ranks.rank > 0, **options)
