"""Gives the ids in some batches rows of their own, with the vectors that they read when hashed."""

import copy
import sys
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from tqdm import tqdm

from ..checkpoint.model import Model, is_object, ranks_sharing
from ..core.policies import LFU
from ..core.refill import Pace
from ..core.shards import shards_of
from ..tables import moving
from ..tables.ownership import claim, moments_of, reading_whole, refilling
from ..tables.ranks import Ranks
from ..tables.starting import draw_sample, free_sample_rows, start_tables
from ..tables.table import Columns, Table
from ..tables.table_set import tables_of
from .counting import ID, RUN_ENTRIES, HashedTable, Progress, RowOf, Tally, tally_ids
from .matching import Pairs, pair_up
from .reading import ShardReader, readers_of
from .states import StateTransfer

PROGRESS_SECONDS = 2.0  # shorter work shows none


class Adopted(NamedTuple):
    """Of a table's distinct ids, those that have a row or are stored, and those that are not."""

    taken: int
    left: int


@torch.no_grad()
def adopt(
    source: nn.Module, target: nn.Module, batches: Iterable[object], *, row_of: RowOf | None = None
) -> dict[str, Adopted]:
    """Warm-start a managed model from a hashed one, which is left as it was.

    Each id in `batches` gets a row of its own, with the vector that it reads in `source`. A table
    that is too small takes the most frequent ids, and its store takes the rest. Ids that `target`
    has already keep their rows. Unmanaged tables and dense weights of the same names are copied. So
    is optimizer state, where both have an optimizer of one kind: build the target's first.

    Either can be sharded. Then every rank must call it, each with any number of batches. A refusal
    comes before anything changes.

    Tables are paired by name, and by their collection's path if several have one name. `row_of`
    gets the name alone, so adopt one collection at a time if two such tables had different hashes.
    A table that is managed in the source too moves whole, as under `resize`. Learning rates stay
    the target's.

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
    with (ranks := ranks_sharing(nn.ModuleList([source, target]))).call("adopt") as arguments:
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
        used = self._ranks.sum([int(not table.is_untrained) for table in self._managed])
        self._trained = list(compress(self._managed, used))  # whose ids stay

    def run(self, batches: Iterable[object], folder: Path) -> dict[Table, Adopted]:
        """All that can be refused without the batches is, before they are read."""
        ranks, tables, trained = self._ranks, list(self._managed), self._trained
        with ranks.together():
            self._check()
        states = StateTransfer(self._source, self._target, self._keys)
        with ranks.together():  # now, since a filter can turn the warning into a refusal
            self._warn(states)
        for table in (fresh := [table for table in tables if table not in trained]):
            self._forget_copied_weights(table)
        start_tables(fresh)
        hashed = self._count(batches, folder)
        with self._bar("adopt: moving ids", bar_format="{l_bar}{bar}| [{elapsed}]") as bar:
            self._merge(hashed, bar)
            claim(trained, ranks)
            kept = moments_of({table: table for table in trained}, ranks)
            with reading_whole(self._moved.values(), ranks), refilling(tables, ranks, kept=kept):
                self._copy_plain()
                columns = states.copy(set(self._managed.values()))
                report = self._fill(hashed, columns, bar.update)
                self._tell_modules()
        return report

    def _check(self) -> None:
        for table in self._managed:
            table.prepare(writes=True)
            if any(own.has_weights and own not in self._managed for own in table.shared_tables()):
                raise ValueError(
                    f"Table '{table.name}' shares its map with a collection outside the target. "
                    "Pass a model that holds both."
                )
        for table, theirs in self._moved.items():
            theirs.prepare(writes=False)
            signature = moving.hash_signature(theirs.hashed, theirs.weight.device)
            moving.refuse_other_hash(table, signature)
            if table in self._trained:
                raise ValueError(
                    f"Table '{table.name}' is managed in the source too, so its ids would replace "
                    "those that the target has. Adopt into a new model."
                )

    def _count(self, batches: Iterable[object], folder: Path) -> dict[Table, HashedTable]:
        """Tables that share a map share a tally."""
        tallies, hashed = dict[object, Tally](), dict[Table, HashedTable]()
        sets = {table: own for own in self._target.sets for table in own.tables.values()}
        for table, key in self._managed.items():
            if table not in self._moved:
                tally = tallies.setdefault(table.id_map, Tally(table, folder / str(len(hashed))))
                stored_in = sets[table] if table.store and table in self._trained else None
                weights = self._readers[self._keys[key]]
                hashed[table] = HashedTable(table, weights, self._row_of, tally, stored_in)
        with self._bar("adopt: counting ids", unit=" batches") as bar:
            tally_ids(list(hashed.values()), batches, self._ranks, bar.update)
        return hashed

    def _merge(self, hashed: Mapping[Table, HashedTable], bar: tqdm) -> None:
        """Add up the ranks' counts, and see that every id has a row in the source."""
        tallies = dict.fromkeys(own.tally for own in hashed.values())
        passes = 2 + (self._row_of is not None)  # to check, choose and write each id
        bar.total = sum(map(len, tallies)) * (1 + passes)
        for tally in tallies:
            tally.merge(self._ranks, bar.update)
        bar.total = bar.n + sum(len(own.tally) for own in hashed.values()) * passes
        with self._ranks.together(slow=True):
            for own in hashed.values() if self._row_of else ():
                for entries in own.tally.chunks(RUN_ENTRIES, Ranks()):
                    bar.update(len(own.rows_of(entries[:, ID])))

    def _warn(self, states: StateTransfer) -> None:
        names, sentences = {own.weight_key: own.table.name for own in self._pairs.tables}, []
        if behind := {names.get(k, k): own for k in self._keys if (own := states.left_behind(k))}:
            sentences.append(
                f"The optimizer state of {behind!s:.300} starts afresh. To keep it, give the "
                "target an optimizer of the same kind before the call."
            )
        if unmatched := self._pairs.unmatched:
            sentences.append(f"The source has no weights named {unmatched!s:.300}, so those stay.")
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
        """Unmanaged tables and dense weights, in place."""
        ours, by_id = self._target.state, set(self._managed.values())
        for key, found in self._keys.items():
            if found in self._readers and key not in by_id and self._target.is_first(key):
                if is_lazy(ours[key]):
                    ours[key].materialize(self._readers[found].shape)
                self._readers[found].copy_to(shards_of(ours[key]))

    def _tell_modules(self) -> None:
        state, pairs = copy.copy(self._target.state), self._pairs.dense.items()
        state.update({k: self._source.state[own] for k, own in pairs if own not in self._readers})
        self._target.finish_load(state)

    def _fill(
        self,
        hashed: Mapping[Table, HashedTable],
        columns: Mapping[str, Mapping[str, ShardReader]],
        report: Progress,
    ) -> dict[Table, Adopted]:
        """Tables can share a map, whose first table gives out the rows, and their weights too."""
        by_weights, placed = dict[str, Adopted](), set[object]()
        for table, key in self._managed.items():
            if key in by_weights:
                continue
            if table in self._moved:
                source, total = self._source_of(self._moved[table])
            else:
                source, total = self._source_for(hashed[table], columns[key], report)
            if table not in self._trained:
                left = (moving.follow if table.id_map in placed else moving.fill)(table, source)
            elif table.id_map in placed:
                left = moving.write(table, source.ranks, source.resident)
            else:
                left = moving.top_up(table, source)
            by_weights[key] = Adopted(total - left, left)
            placed.add(table.id_map)
        return {table: by_weights[key] for table, key in self._managed.items()}

    def _source_for(
        self, hashed: HashedTable, states: Mapping[str, ShardReader], report: Progress
    ) -> tuple[moving.TableContents, int]:
        """The counted ids, and their number. They are just too old for the next step to hold."""
        ranks, id_map = self._ranks, hashed.table.managed_map
        is_trained = hashed.table in self._trained
        now = max(ranks.gather(id_map.steps())) if is_trained else id_map.hold_steps
        stream = hashed.stream(states, max(now - id_map.hold_steps + 1, 1), ranks, report)
        return moving.TableContents(stream, ranks, Pace(now), ranking=LFU), ranks.sum(
            len(hashed.tally)
        )

    def _source_of(self, table: Table) -> tuple[moving.TableContents, int]:
        """All that a managed table holds, and its number of ids."""
        with table.ranks.together(slow=True):
            total = sum(len(chunk.ids) for chunk in table.scan(RUN_ENTRIES, Columns.NONE))
        return moving.source_of(table), table.ranks.sum(total)

    def _bar(self, description: str, **options: str) -> tqdm:
        interval = 0.2 if sys.stderr.isatty() else PROGRESS_SECONDS
        pace = {"delay": PROGRESS_SECONDS, "mininterval": interval, "miniters": 1}
        return tqdm(desc=description, disable=self._ranks.rank > 0, **pace, **options)
