"""Keeps rows and ids together: refreshes reused rows, and refuses a backward that is too late."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from .features import Batch
from .remapper import Remapper, Span
from .table import HasTables, Table, refresh_tables


class Keeper(Remapper, HasTables):
    """The remapper of a collection that has embeddings."""

    def __init__(self, remapper: Remapper, tables: Sequence[Table]) -> None:
        super().__init__(remapper.by_table, remapper.lookups, remapper.hashes)
        self.tables = {table.name: table for table in tables}
        self.group = tables[0].group
        # Counts the calls that can reuse rows. It is the same on every rank.
        self.steps = 0

    def count_step(self) -> None:
        """Call once for each forward of the collection."""
        if any(id_map.training for id_map in self.id_maps.values()):
            self.steps += 1

    def _after_step(self, spans: Sequence[Span]) -> None:
        tables = [self.tables[span.table] for span in spans]
        refresh_tables(tables)
        for table in tables:
            table.warn_of_misuse()


class BackwardGuard:
    """Raises in the backward of one forward if a row that it read has gone to another id since."""

    def __init__(self, keeper: Keeper, reads: Sequence[tuple[Batch, torch.Tensor]]) -> None:
        self._keeper, self._reads = keeper, reads
        maps = keeper.id_maps.values()
        # Evaluation holds no rows.
        held = min((m._rules.hold if m.training else 1 for m in maps), default=1)
        self._safe_until = keeper.steps + held - 1

    def watch(self, outputs: Sequence[torch.Tensor]) -> None:
        """Check before any gradient passes through `outputs`."""
        for output in outputs:
            if output.requires_grad:
                output.register_hook(self._check)

    def _check(self, gradient: torch.Tensor) -> None:
        if self._keeper.steps <= self._safe_until:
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
