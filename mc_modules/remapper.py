"""Remaps a batch of several tables in one launch. Sharded and unsharded collections share it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import torch
from torch import nn

from .core.id_map import IdMap, map_ids
from .core.policies import Rules
from .features import Batch, Lookup
from .module import ManagedCollisionModule, counted_ids


class Span(NamedTuple):
    """A table's share of a batch's ids. A table that is not managed has no map."""

    table: str
    id_map: IdMap | None
    start: int
    stop: int


def _launch_of(span: Span) -> tuple[bool, str] | None:
    return None if span.id_map is None else (span.id_map.training, span.id_map._backend)


class Remapper(nn.Module):
    """Holds no state. It is a module so that a traced graph can take it as an argument."""

    def __init__(
        self, modules: Mapping[str, ManagedCollisionModule], lookups: list[Lookup], hashes: bool
    ) -> None:
        super().__init__()
        self.by_table = dict(modules)
        self.id_maps = {name: module.id_map for name, module in modules.items()}
        self.lookups = lookups
        self.hashes = hashes and any(m._input_hash is not None for m in modules.values())
        self._read_only = {
            lookup
            for lookup in lookups
            if lookup.table in modules
            and lookup.feature in modules[lookup.table]._read_only_features
        }

    def count_step(self) -> None:
        """Call once for each forward of a sharded collection, before its exchanges are remapped."""

    def hashed(self, table: str, ids: torch.Tensor) -> torch.Tensor:
        """`ids` after the table's `input_hash_func`."""
        return self.by_table[table]._hashed(ids) if self.hashes and table in self.by_table else ids

    def preprocess(self, batch: Batch) -> Batch:
        """`batch` with the ids that are routed and remapped."""
        if not self.hashes:
            return batch
        parts = zip(batch.lookups, batch.ids.split(batch.sizes), strict=True)
        return replace(batch, ids=torch.cat([self.hashed(look.table, ids) for look, ids in parts]))

    def spans(self, batch: Batch) -> list[Span]:
        """The batch by table. A table's lookups are always next to each other."""
        stops = {
            lookup.table: stop
            for lookup, stop in zip(batch.lookups, batch.offsets[1:], strict=True)
        }
        spans, start = [], 0
        for table, stop in stops.items():
            spans.append(Span(table, self.id_maps.get(table), start, stop))
            start = stop
        return spans

    def remap(self, batch: Batch) -> torch.Tensor:
        """The row of each id; one training step for each table that is in training mode."""
        spans = self.spans(batch)
        rows = self._rows(batch, spans, self._rules())
        stepped = [(s, s.id_map) for s in spans if s.id_map is not None and s.id_map.training]
        self._after_step([span for span, _ in stepped])
        for _, id_map in stepped:
            id_map._warn_of_overflow()
        return rows

    def _rules(self) -> Mapping[str, Rules]:
        """The tables whose rules differ from their own for this step."""
        return {}

    def _after_step(self, spans: Sequence[Span]) -> None:
        for span in spans:
            self.by_table[span.table]._log_reused_rows(self.id_maps[span.table])

    def _rows(
        self, batch: Batch, spans: Sequence[Span], rules: Mapping[str, Rules]
    ) -> torch.Tensor:
        counted, pieces = None, []
        if self._read_only:
            flags = [lookup in self._read_only for lookup in batch.lookups]
            counted = counted_ids(batch.sizes, flags, batch.ids)
        for _, group in groupby(spans, _launch_of):
            run = list(group)
            start, stop = run[0].start, run[-1].stop
            ids = batch.ids[start:stop]
            if maps := [span.id_map for span in run if span.id_map is not None]:
                bounds = [0, *(span.stop - start for span in run)]
                special = None
                if rules and maps[0].training:
                    special = [rules.get(s.table, m._rules) for s, m in zip(run, maps, strict=True)]
                ids = map_ids(
                    maps, ids, bounds, None if counted is None else counted[start:stop], special
                )
            pieces.append(ids)
        return pieces[0] if len(pieces) == 1 else torch.cat([batch.ids[:0], *pieces])
