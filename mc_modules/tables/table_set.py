"""The tables of one collection, which take a batch's step together, sharded or not."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ..batch.features import Batch, Lookup, Outline, Reads
from ..core.backends import Backend, backend_for
from ..core.bags import edges_of
from ..core.checks import require
from ..core.memory import repeat
from ..store.locations import AnyStore
from ..store.memory_store import MemoryStore
from ..store.table_store import TableStore
from .garbage import still_holds
from .ranks import Ranks
from .stack import Stack, Step
from .table import Table
from .wrappers import by_prefix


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
        lookups: The outline's in the order in which steps get them, if that is another.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        outline: Outline,
        stores: Mapping[str, AnyStore] | None = None,
        recipe: "partial[TableSet] | None" = None,
        lookups: Sequence[Lookup] | None = None,
    ) -> None:
        super().__init__()
        self.tables = {table.name: table for table in tables}
        self.outline, self.ranks, self.recipe = outline, tables[0].ranks, recipe
        self.own_stores = dict(stores or {})
        self.attached: list[torch.optim.Optimizer] = []  # its user may hold it no longer
        self.sharded_copy: Callable[[], object] = lambda: None  # until this is loaded again
        self.is_loading = False  # whether the latest state dict had any of these tables
        self.sharded_as: str | None = None  # that copy's path in its model
        for name, store in self.own_stores.items():
            table = self.tables[name]
            table.own_store = TableStore(store, name, table.managed_map, table.weights)
        self._managed = [table for table in tables if table.id_map is not None]
        self._hashes = any(table.mapping and table.mapping.input_hash for table in tables)
        self.weights = tables[0].weights.stack if tables[0].has_weights else None
        self._stacks: dict[bool, Stack] = {}  # by mode
        self.checked_settings: object = None  # see `settings.check_modules`
        self.lookups = outline.lookups if lookups is None else lookups
        own = [self.tables[lookup.table] for lookup in self.lookups]
        self._plain = [(i, t) for i, t in enumerate(own) if t.id_map is None and t.has_weights]
        spans = {table: (own.index(table), i + 1) for i, table in enumerate(own)}
        self._lookup_spans = np.array([spans[table] for table in tables])
        read_only = [
            table.mapping is not None and table.mapping.is_read_only(lookup.feature)
            for table, lookup in zip(own, self.lookups, strict=True)
        ]
        self._signs = np.where(read_only, -1, 1).astype(np.int32) if any(read_only) else None
        for table in tables:
            table.join(self)

    def __getitem__(self, name: str) -> Table:
        if name not in self.tables:
            raise KeyError(f"There is no table '{name}', only {list(self.tables)}.")
        return self.tables[name]

    @property
    def stores(self) -> list[TableStore]:
        """Those that have the evicted vectors of these tables."""
        return [store for table in self._managed if (store := table.store) is not None]

    @property
    def kernels(self) -> Backend:
        """The back end for what belongs to no one table: that of the first map."""
        name = self._managed[0].managed_map.backend if self._managed else "auto"
        return backend_for(name, self.ranks.device)

    def hashed(self, batch: Batch) -> Batch:
        """`batch` with the ids that are routed and remapped."""
        if not self._hashes:
            return batch
        pairs = zip(batch.lookups, batch.ids.split(batch.sizes), strict=True)
        return replace(batch, ids=torch.cat([self.tables[x.table].hashed(ids) for x, ids in pairs]))

    def refuse_bad_rows(self, batch: Batch) -> None:
        """Raise unless the ids of each table that is not managed are its rows."""
        pieces = batch.ids.split(batch.sizes) if self._plain else ()
        for position, table in self._plain:
            fits = (pieces[position] >= 0) & (pieces[position] < table.config.num_embeddings)
            require(fits.all(), table.rows_wanted)

    def is_traceable(self) -> bool:
        """Whether a call now would change nothing and need no store, so a graph can hold it."""
        maps = [table.managed_map for table in self._managed]
        return not self._with_stores() and not any(
            own.is_learning or own.activity.log.unfinished is not None for own in maps
        )

    def _with_stores(self) -> list[str]:
        """As `stores`, in code that `torch.compile` can follow."""
        return [own.name for own in self._managed if own.has_weights and own.shared.has_store]

    def read_ahead(self, reads: Reads) -> None:
        """Start to read from the stores the ids that have no row. It changes nothing."""
        stack = self._stacks.get(self.training)
        if stack is not None and stack.is_current():
            stack.read_ahead(reads.ids, self._spans(reads))

    def _spans(self, reads: Reads) -> np.ndarray:
        """[tables, 2]: where each one's ids are."""
        return edges_of(reads.sizes)[self._lookup_spans]

    def remap(self, reads: Reads) -> Step:
        """Find each id's row: one step of each map that is learning. `refresh` must follow."""
        self.refuse_if_sharded()
        stack = self._stacks.get(self.training)
        if stack is None or not stack.is_current():
            self._stacks.pop(self.training, None)
            learning = {table.name for table in self._managed if table.managed_map.is_learning}
            stack = Stack(list(self.tables.values()), learning)
            if stack.lasts:
                self._stacks[self.training] = stack
        counts = reads.counts
        if self._signs is not None:  # the kernels take a read-only feature's counts negated
            signs = repeat(self._signs, reads.sizes, reads.ids.device)
            counts = signs if counts is None else counts * signs
        return stack.remap(reads.ids, self._spans(reads), counts)

    def refresh(self, step: Step) -> None:
        """Bring the weights and the stores up to the step that the maps have taken."""
        step.stack.refresh(step)

    def finish_step(self) -> None:
        """Refresh the rows of a step that was interrupted, if there is one."""
        for table in self._managed:
            table.finish_step()

    def call(self, name: str, table: str) -> AbstractContextManager[list[object]]:
        """Open a call on one table, which every rank makes. See `Ranks.call`."""
        self.refuse_if_sharded()
        return self.ranks.call(name, table)

    def refuse_if_sharded(self) -> None:
        """Raise if a sharded copy has taken this set's place, and would not see the call."""
        if still_holds(self.sharded_copy):
            raise RuntimeError(
                f"This collection of the tables {list(self.tables)} was sharded, and it is the "
                "sharded copy that trains. Reach that through the model's `module` attribute, and "
                "keep it under one name there. To go on unsharded too, shard a copy.deepcopy()."
            )

    def refuse_tied_weights(self) -> None:
        """Raise if a table's weights hold the ids of another map, before they are overwritten."""
        for table in self.tables.values():
            if table.has_weights:
                table.claim_weights(writes=False)

    def flush(self) -> None:
        """Return once the stores have every row that this rank evicted. It waits for no other."""
        self.finish_step()
        for store in self.stores:
            store.flush()

    def traced_rows(self, batch: Batch) -> torch.Tensor:
        """The rows that `batch` reads in evaluation, in ops that a graph can hold."""
        if names := self._with_stores():
            raise RuntimeError(
                f"The tables {names} have a store, which an exported program could not "
                "read. Publish them with mc_modules.serving, which includes stored rows, or move "
                "them into tables that hold every id with mc_modules.resize() and export those."
            )
        pieces = []
        for lookup, ids in zip(batch.lookups, batch.ids.split(batch.sizes), strict=True):
            id_map = self.tables[lookup.table].id_map
            pieces.append(ids if id_map is None else id_map.traced_forward(ids))
        return torch.cat(pieces)

    def _apply(self, fn: object, recurse: bool = True) -> "TableSet":
        self._stacks.clear()  # they would keep the maps' old tensors
        return self

    def _save_to_state_dict(self, *args: object) -> None:
        self.flush()  # a checkpoint is whole only together with its stores

    def _load_from_state_dict(self, *args: object) -> None:
        """This set comes after the maps in its collection, so they have been loaded."""
        self.sharded_copy = lambda: None
        for table in self._managed:
            table.note_load()
        if self.is_loading:
            self.drop_gradients()

    def drop_gradients(self) -> None:
        """Forget every gradient that waits. Sharded, every rank calls it."""
        if self.weights is not None:
            for table in self.tables.values():
                table.weights.drop_gradient()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.recipe is None:
            raise TypeError("A sharded collection cannot be copied or pickled. Use state_dict().")
        self.flush()
        stores = {own.name: own.store for own in self.stores if own.name in self.tables}
        return self.recipe.func, (*self.recipe.args, stores)

    def __deepcopy__(self, memo: dict[int, object]) -> "TableSet":
        build, (*parts, stores) = self.__reduce__()
        stores = {
            name: copy.deepcopy(store, memo) if isinstance(store, MemoryStore) else store
            for name, store in stores.items()
        }
        twin = memo[id(self)] = build(*copy.deepcopy(parts, memo), stores)
        for store in twin.stores:
            store.note_copy()
        return twin


def table_sets(model: nn.Module) -> list[TableSet]:
    """The table set of every managed embedding collection in `model`."""
    sets = [module for module in model.modules() if isinstance(module, TableSet)]
    for own in sets:
        own.refuse_if_sharded()
    return [own for own in sets if all(table.has_weights for table in own.tables.values())]


def ranks_of(*models: object) -> Ranks:
    """Those of the first sharded collection in these `models`, which may be anything."""
    modules = (own for model in models if isinstance(model, nn.Module) for own in model.modules())
    return next((own.ranks for own in modules if isinstance(own, TableSet) and own.ranks), Ranks())


def named_tables(model: nn.Module) -> dict[TableSet, dict[str, Table]]:
    """The tables of each managed embedding collection in `model`, under names that differ.

    Where several collections have a table of one name, the collection's path goes before it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a model, an nn.Module, not {type(model).__name__}.")
    if not (sets := table_sets(model)):
        raise ValueError(
            f"{type(model).__name__} holds no embedding collection of mc_modules. Pass the result "
            "of manage(), or a model that holds it."
        )
    paths = {own: path.removesuffix("_tables.") for path, own in reversed([*by_prefix(model)])}
    uses = Counter(name for own in sets for name in own.tables)
    return {
        own: {paths[own] * (uses[name] > 1) + name: table for name, table in own.tables.items()}
        for own in sets
    }


def tables_of(model: nn.Module) -> dict[str, Table]:
    """All of the `named_tables`, ready to be read."""
    tables = {name: table for own in named_tables(model).values() for name, table in own.items()}
    for table in tables.values():
        table.prepare(writes=False)
    return tables
