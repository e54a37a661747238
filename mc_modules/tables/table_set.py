"""The tables of one collection, which take a batch's step together, sharded or not."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import nn

from ..batch.features import Batch, Outline, Stored
from ..core.checks import require
from ..core.guards import refuse_recomputation
from ..core.id_map import map_ids
from ..core.state import Admissions
from ..store.base import Store
from ..store.paging import Fetch, Found
from ..store.table_store import TableStore
from .sharing import claim_weights, still_holds
from .starting import start_tables
from .step import Step
from .table import Table

# The scratch memory of a longer launch would be mapped, and faulted in, anew in every step.
_IDS_PER_CPU_LAUNCH = 1 << 17


def stage(name: str) -> AbstractContextManager[object]:
    """A profiler range for one stage of a batch's path. With no profiler, it costs nothing."""
    if torch.compiler.is_compiling() or not torch.autograd._profiler_enabled():
        return nullcontext()
    return torch.profiler.record_function(f"mc_modules::{name}")


class TableSet(nn.Module):
    """Has no state of its own. As a module, it can be a traced graph's argument, and it sees loads.

    Args:
        tables: In the order of the outline's lookups.
        outline: What the collection takes and returns.
        stores: The store of each table that has one.
        recipe: Takes the stores, and builds this set again. Copies and pickles hold only that.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        outline: Outline,
        stores: Mapping[str, Store] | None = None,
        recipe: "partial[TableSet] | None" = None,
    ) -> None:
        super().__init__()
        self.tables = {table.name: table for table in tables}
        self.outline, self.ranks, self.recipe = outline, tables[0].ranks, recipe
        self.stores: dict[str, TableStore] = {}
        self.attached: list[Any] = []  # an optimizer that its user may hold no longer
        self.sharded_copy: Callable[[], object] = lambda: None  # until this is loaded again
        self.sharded_as: str | None = None  # that copy's path in its model
        for name, store in (stores or {}).items():
            table = self.tables[name]
            table.store = TableStore(store, name, table.managed_map, table.weights)
            self.stores[name] = table.store
        self._managed = [table for table in tables if table.id_map is not None]
        self._plain = [table for table in tables if table.id_map is None and table.has_weights]
        self._hashes = any(table.mapping and table.mapping.input_hash for table in tables)
        self._read_only = [
            (mapping := self.tables[lookup.table].mapping) is not None
            and mapping.is_read_only(lookup.feature)
            for lookup in outline.lookups
        ]
        for table in tables:
            table.join(self)

    def __getitem__(self, name: str) -> Table:
        if name not in self.tables:
            raise KeyError(f"There is no table '{name}', only {list(self.tables)}.")
        return self.tables[name]

    def preprocess(self, batch: Batch, wait: bool = False) -> Batch:
        """`batch` with the ids that are routed and remapped. A plain table's must be its rows."""
        if not (self._hashes or self._plain):
            return batch
        pieces = []
        for lookup, ids in zip(batch.lookups, batch.ids.split(batch.sizes), strict=True):
            table = self.tables[lookup.table]
            if table.id_map is None and table.has_weights:
                rows = table.config.num_embeddings
                message = f"Table '{table.name}' is not managed, so it takes rows under {rows:,}."
                require(((ids >= 0) & (ids < rows)).all(), message, wait)
            pieces.append(table.hashed(ids))
        return replace(batch, ids=torch.cat(pieces)) if self._hashes else batch

    def is_traceable(self) -> bool:
        """Whether a call now would change nothing and need no store, so a graph can hold it."""
        return not self.stores and not any(
            table.managed_map.is_learning or table.shared.unfinished for table in self._managed
        )

    def fetch(self, batch: Batch, early: bool = False) -> dict[str, Fetch]:
        """Start to read from the stores the ids that have no row. It changes nothing."""
        return self._fetch(batch, {table.name: table.sharers() for table in self._managed}, early)

    def remap(self, batch: Batch, fetches: Mapping[str, Fetch] | None = None) -> Step:
        """Find each id's row: one step of each map that is learning. `refresh` must follow.

        All that can fail comes before any map changes. `fetches` were started early.
        """
        if torch.compiler.is_compiling():
            return self._traced_remap(batch)
        learning = [table.name for table in self._managed if table.managed_map.is_learning]
        return self.step(batch, set(learning), self._counts(batch), fetches)

    def step(
        self,
        batch: Batch,
        stepping: Collection[str],
        counts: torch.Tensor | None = None,
        fetches: Mapping[str, Fetch] | None = None,
        is_write: bool = False,
    ) -> Step:
        """Step the maps named in `stepping`, whatever their mode, and only read the others.

        `counts` are as the kernels take them. `is_write` says that it is no training step.
        """
        self.refuse_if_sharded()
        spans = batch.spans()
        tables = [self.tables[name] for name in spans]
        for name in list(stepping)[:1]:  # here too, so that no store is asked
            refuse_recomputation(self.tables[name].managed_map.label)
        for table in tables:
            table.prepare(table.name in stepping)
        sharers = {table.name: table.sharers() for table in tables if table.id_map is not None}
        start_tables(
            [own for name, theirs in sharers.items() if name in stepping for own in theirs]
        )
        found = self._find_stored(batch, sharers, stepping, fetches)
        most = _IDS_PER_CPU_LAUNCH if batch.ids.is_cpu else len(batch.ids) + 1

        def launch_of(table: Table) -> tuple[bool, str, int] | None:
            if table.id_map is None:
                return None
            return table.name in stepping, table.id_map.backend, spans[table.name].start // most

        def remap(run: list[Table], is_step: bool) -> torch.Tensor:
            start, stop = spans[run[0].name].start, spans[run[-1].name].stop
            ids, bounds = batch.ids[start:stop], [0, *(spans[t.name].stop - start for t in run)]
            maps, own_counts = [t.managed_map for t in run], _part(counts, slice(start, stop))
            if not is_step:
                return map_ids(maps, ids, bounds, own_counts)[0]
            log, rules, handovers = ids.new_empty((4, len(ids))), [], []
            log[0] = -1
            for table, (begin, end) in zip(run, pairwise(bounds), strict=True):
                own, stored = sharers[table.name], found.get(table.name)
                seen = None if stored is None else _part(counts, spans[table.name])
                rules.append(table.rules(own, is_write))
                share = Admissions(log, begin, end)
                handovers.append(table.begin_step(own, stored, seen, share, is_write))
            rows, admissions = map_ids(maps, ids, bounds, own_counts, rules, log)
            for handover, admitted in zip(handovers, admissions, strict=True):
                handover.admissions = admitted
            step.handovers += zip(run, handovers, strict=True)
            return rows

        step, pieces = Step(batch, batch.ids), []
        for launch, run in groupby(tables, launch_of):
            if launch is None:
                pieces += [batch.ids[spans[table.name]] - table.rows.start for table in run]
            else:
                pieces.append(remap(list(run), is_step=launch[0]))
        step.rows = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        for name, own in found.items():
            self.tables[name].managed_map.counters.add_store_reads(own.distinct(), name in stepping)
            self._note_rowless(step, self.tables[name], sharers[name][0], own, spans[name].start)
        return step

    def refresh(self, step: Step) -> None:
        """Bring the weights and the stores up to the step that the maps have taken."""
        if step.handovers:  # a graph has none, and could not hold this
            Table.refresh([handover for _, handover in step.handovers])
        for table, _ in step.handovers:  # last, since a warning can be an error
            table.managed_map.warn_of_overflow()

    def finish_step(self) -> None:
        """Refresh the rows of a step that was interrupted, if there is one."""
        for table in self._managed:
            table.finish_step()

    def refuse_if_sharded(self) -> None:
        """Raise if a sharded copy has taken this set's place, and would not see the call."""
        if still_holds(self.sharded_copy):
            raise RuntimeError(
                f"This collection of the tables {list(self.tables)} was sharded, and it is the "
                "sharded copy that trains. Reach that through the model's `module` attribute, and "
                "keep it under one name there. To go on unsharded too, shard a copy.deepcopy()."
            )

    def refuse_rivals(self) -> None:
        """Raise if a table's weights hold the ids of another map, before they are overwritten."""
        for table in self.tables.values():
            if table.has_weights:
                claim_weights(table, writes=False)

    def flush(self) -> None:
        """Return once the stores have every row that this rank evicted."""
        self.finish_step()
        for store in self.stores.values():
            store.flush()

    def _traced_remap(self, batch: Batch) -> Step:
        if self.stores:
            raise RuntimeError(
                f"The tables {list(self.stores)} have a store, which an exported program could not "
                "read. Publish them with mc_modules.serving, which includes stored rows, or move "
                "them into tables that hold every id with mc_modules.resize() and export those."
            )
        pieces = []
        for lookup, ids in zip(batch.lookups, batch.ids.split(batch.sizes), strict=True):
            id_map = self.tables[lookup.table].id_map
            pieces.append(ids if id_map is None else id_map.traced_forward(ids))
        return Step(batch, torch.cat(pieces))

    def _counts(self, batch: Batch) -> torch.Tensor | None:
        """The batch's counts as the kernels take them: negative in a read-only feature."""
        if not any(self._read_only):
            return batch.counts
        given = batch.counts
        counts = torch.ones_like(batch.ids, dtype=torch.int32) if given is None else given.clone()
        for piece, read_only in zip(counts.split(batch.sizes), self._read_only, strict=True):
            if read_only:
                piece.neg_()
        return counts

    def _fetch(
        self, batch: Batch, sharers: Mapping[str, list[Table]], early: bool
    ) -> dict[str, Fetch]:
        fetches: dict[str, Fetch] = {}
        for name, span in batch.spans().items():
            if name in sharers and (store := sharers[name][0].store) is not None:
                # The caller does the first read itself, unless it has other work to do.
                fetches[name] = Fetch(store, batch.ids[span], background=early or bool(fetches))
        return fetches

    def _find_stored(
        self,
        batch: Batch,
        sharers: Mapping[str, list[Table]],
        stepping: Collection[str],
        early: Mapping[str, Fetch] | None,
    ) -> dict[str, Found]:
        """What the stores have of the batch. A store that fails does so here, on every rank."""
        if not any(tables[0].store for tables in sharers.values()):
            return {}
        with self.ranks.together():
            fetches = early or self._fetch(batch, sharers, early=False)
            for name, fetch in fetches.items():
                if name in stepping and self.tables[name].rows:
                    fetch.store.prepare_to_evict(learns=torch.is_grad_enabled())
            found = {name: fetch.finish(bool(early)) for name, fetch in fetches.items()}
        return {name: own for name, own in found.items() if own is not None}

    @staticmethod
    def _note_rowless(step: Step, table: Table, keeper: Table, found: Found, start: int) -> None:
        if table.has_weights and table.weights.is_same(keeper.weights):
            places = found.places + start
            rowless = table.managed_map.tags[step.rows[places]] == 0
            if rowless.any():
                vectors = found.records.vectors[found.picks[rowless.cpu()]]
                step.stored[table.name] = Stored(places[rowless], vectors.to(places.device).float())

    def _save_to_state_dict(self, *args: Any) -> None:
        self.flush()  # a checkpoint is whole only together with its stores

    def _load_from_state_dict(self, *args: Any) -> None:
        """This set comes after the maps in its collection, so they have been loaded."""
        self.sharded_copy = lambda: None
        for table in self._managed:
            table.note_load()
        for store in self.stores.values():
            store.warn_unless_in_step()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.recipe is None:
            raise TypeError("A sharded collection cannot be copied or pickled. Use state_dict().")
        self.flush()
        stores = {name: own.store for name, own in self.stores.items()}
        return self.recipe.func, (*self.recipe.args, stores)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TableSet":
        build, (*parts, stores) = self.__reduce__()
        twin = memo[id(self)] = build(*copy.deepcopy(parts, memo), stores)
        for store in twin.stores.values():
            store.note_copy()
        return twin


def _part(counts: torch.Tensor | None, span: slice) -> torch.Tensor | None:
    return None if counts is None else counts[span]


def table_sets(model: nn.Module) -> list[TableSet]:
    """The table set of every managed embedding collection in `model`."""
    sets = [module for module in model.modules() if isinstance(module, TableSet)]
    for own in sets:
        own.refuse_if_sharded()
    return [own for own in sets if all(table.has_weights for table in own.tables.values())]


def tables_of(model: nn.Module) -> dict[str, Table]:
    """The tables of every managed embedding collection in `model`, by name."""
    tables: dict[str, Table] = {}
    for own in table_sets(model):
        if repeated := sorted(tables.keys() & own.tables.keys()):
            raise ValueError(f"Two collections have the tables {repeated}. Pass one at a time.")
        for table in own.tables.values():
            table.prepare(writes=False)
        tables |= own.tables
    if not tables:
        raise ValueError(f"{type(model).__name__} holds no embedding collection of mc_modules.")
    return tables
