"""Keeps rows and ids together: stores and refreshes reused rows, and refuses a late backward."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist

from .core.guards import refuse_recomputation
from .features import Batch
from .remapper import Remapper, Span
from .signals import uninterrupted
from .stand_ins import StandIns
from .store.base import Store
from .store.paging import Fetch, Found, restore, save_evicted, start_fetches
from .store.table_store import TableStore
from .table import HasTables, Table


class Keeper(Remapper, HasTables):
    """The remapper of a collection that has embeddings."""

    def __init__(
        self, remapper: Remapper, tables: Sequence[Table], stores: Mapping[str, Store] | None = None
    ) -> None:
        super().__init__(remapper.by_table, remapper.lookups, remapper.hashes)
        self.tables = {table.name: table for table in tables}
        self.group = tables[0].group
        # Counts the calls that can reuse rows. It is the same on every rank.
        self.steps = 0
        self.sharded_at: int | None = None  # `steps` when a sharded copy was made
        self.stores = {name: TableStore(s, self.tables[name]) for name, s in (stores or {}).items()}
        for name, store in self.stores.items():
            self.tables[name].stored = store
        self._returning: dict[str, Found | None] = {}  # for the training step under way

    def is_training(self) -> bool:
        return any(id_map.training for id_map in self.id_maps.values())

    def count_step(self) -> None:
        if self.is_training():
            # Here too, so that ranks that hold no rows raise with the others.
            refuse_recomputation(next(iter(self.id_maps.values()))._label)
            self.steps += 1

    def prepare(self, writes: bool) -> None:
        """Call before using rows."""

    def loads(self) -> int:
        """How often a map's contents have been replaced. It is the same on every rank."""
        return sum(id_map._activity.loads for id_map in self.id_maps.values())

    def remap(self, batch: Batch) -> torch.Tensor:
        return self.serve([batch])[0][0]

    def start_fetches(self, batch: Batch, early: bool) -> dict[str, Fetch]:
        """Start to read the ids that have no row from their tables' stores. Changes nothing."""
        spans = [span for span in self.spans(batch) if span.table in self.stores]
        return start_fetches(
            ((self.stores[s.table], batch.ids[s.start : s.stop]) for s in spans), early
        )

    def serve(
        self, batches: Sequence[Batch], early: Mapping[str, Fetch] | None = None
    ) -> list[tuple[torch.Tensor, StandIns | None]]:
        """Remap batches of distinct tables. Returns their rows, and stored ids that got none.

        A store that fails does so before any map has changed.
        """
        if not self.stores:
            return [(self._remap_whole(batch), None) for batch in batches]
        found = self._fetch(batches, early)
        served = []
        for batch in batches:
            rows = self._remap_whole(batch)
            served.append((rows, self._stand_ins(batch, rows, found)))
        return served

    def _remap_whole(self, batch: Batch) -> torch.Tensor:
        with uninterrupted() if self.is_training() else nullcontext():
            return super().remap(batch)

    def _fetch(
        self, batches: Sequence[Batch], early: Mapping[str, Fetch] | None
    ) -> dict[str, Found | None]:
        fetches = dict(early or {})
        for batch in batches if early is None else ():
            fetches |= self.start_fetches(batch, early=False)
        training = [name for name in fetches if self.id_maps[name].training]
        for name in training:
            self.stores[name].prepare_to_evict(learns=torch.is_grad_enabled())
        found = {name: fetch.finish(early is not None) for name, fetch in fetches.items()}
        self._returning.update((name, found[name]) for name in training)
        return found

    def _stand_ins(
        self, batch: Batch, rows: torch.Tensor, found: Mapping[str, Found | None]
    ) -> StandIns | None:
        parts = []
        for name, _, start, _ in self.spans(batch):
            if (stored := found.get(name)) is not None:
                places = stored.places + start
                rowless = self.id_maps[name].tags[rows[places]] == 0
                if rowless.any():
                    vectors = stored.records.vectors[stored.picks[rowless.cpu()]]
                    parts.append((places[rowless], vectors.to(rows.device)))
        return StandIns(batch, parts) if parts else None

    def _after_step(self, spans: Sequence[Span]) -> None:
        tables = [self.tables[span.table] for span in spans]
        stores = [self.stores[span.table] for span in spans if span.table in self.stores]
        for store in stores:
            save_evicted(store)
        for table in tables:
            table.refresh()
        for store in stores:
            restore(store, self._returning.pop(store.table.name))
        for table in tables:
            table.warn_of_misuse()

    def _save_to_state_dict(self, *args: Any) -> None:
        for store in self.stores.values():  # a checkpoint is whole only together with its stores
            store.flush()
        super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, *args: Any) -> None:
        for store in self.stores.values():
            store.note_load()
        super()._load_from_state_dict(*args)


class BackwardGuard:
    """Raises in the backward of one forward if a row that it read has gone to another id since."""

    def __init__(self, keeper: Keeper, reads: Sequence[tuple[Batch, torch.Tensor]]) -> None:
        self._keeper, self._reads = keeper, reads
        maps = keeper.id_maps.values()
        # Evaluation holds no rows.
        held = min((m._rules.hold if m.training else 1 for m in maps), default=1)
        self._safe_until, self._loads = keeper.steps + held - 1, keeper.loads()

    def watch(self, outputs: Sequence[torch.Tensor]) -> None:
        """Check before any gradient passes through `outputs`."""
        for output in outputs:
            if output.requires_grad:
                output.register_hook(self._check)

    def _check(self, gradient: torch.Tensor) -> None:
        if self._keeper.steps <= self._safe_until and self._keeper.loads() == self._loads:
            return
        names = list(self._keeper.by_table)
        stale = gradient.new_zeros(len(names), dtype=torch.int64)
        for batch, all_rows in self._reads:
            for name, id_map, start, stop in self._keeper.spans(batch):
                if id_map is not None:
                    rows, ids = all_rows[start:stop], batch.ids[start:stop]
                    moved = (id_map.ids[rows] != ids) & (id_map.tags[rows] != 0)
                    stale[names.index(name)] += moved.sum()
        if self._keeper.group is not None:  # so that all ranks raise, and none is left waiting
            dist.all_reduce(stale, group=self._keeper.group)
        for name, count in zip(names, stale.tolist(), strict=True):
            if count:
                hold = self._keeper.by_table[name].id_map._hold_steps
                raise RuntimeError(
                    f"Table '{name}': this backward comes after rows that its forward read were "
                    f"given to other ids. Raise hold_steps (now {hold}) to the number of training "
                    "forwards that run before a backward, and run evaluation under torch.no_grad()."
                )
        self._safe_until = self._keeper.steps
