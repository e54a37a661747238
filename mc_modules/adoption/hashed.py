"""A hashed table with the ids that were counted for it, as rows by id."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch

from ..core.checks import as_ids
from ..core.state import COUNT_BITS, MAX_COUNT
from ..store.records import Records
from ..tables import moving
from ..tables.ranks import Ranks
from ..tables.table import Table
from .counting import COUNT, ID, Tally
from .reading import Reader

RowOf = Callable[[str, torch.Tensor], torch.Tensor]


@dataclass
class Hashed:
    table: Table  # the target's
    weights: Reader  # the source's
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
        self, states: Mapping[str, Reader], step: int, ranks: Ranks, report: Callable[[int], object]
    ) -> moving.Stream:
        """Its ids as if they had last been used in `step`."""

        def records(size: int, bare: bool = False) -> Iterator[Records]:
            for entries in self.tally.chunks(size, ranks):
                with ranks.together(slow=True):
                    ids = self.tally.keys_of(entries[:, ID])
                    rows = ids if bare else self.rows_of(entries[:, ID])
                uses = step << COUNT_BITS | entries[:, COUNT].clamp(max=MAX_COUNT)
                report(len(ids))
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
