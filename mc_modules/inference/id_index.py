"""Finds the rows of a fixed set of ids with PyTorch's own ops, for all tables at once.

Each table has a perfect hash. An id's hash picks a bucket of about two ids. The bucket's pilot is a
number that was tried out so that, mixed with their hashes, it sends each to a slot of its own. So a
lookup reads one pilot and one slot, where a binary search would take twenty cache misses.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from ..core import hashing

# The row of a value that an unmanaged table does not have. No lookup takes it.
NO_ROW = 1 << 48
_MOST_PILOTS = 1 << 16  # that a bucket tries; it takes a few hundred at worst


class TableIds(NamedTuple):
    """A table has some `rows`, and then a fallback row for each partition."""

    hashes: torch.Tensor  # `id_hash` of each row's id, on the CPU; empty if it is not managed
    rows: int
    partitions: int  # 0 if the table is not managed, so that it takes row numbers
    input_hash_func: hashing.InputHashFunc | None = None
    input_size: int = 0  # that function's second argument


def _bucket_of(hashes: torch.Tensor, buckets: int | torch.Tensor) -> torch.Tensor:
    return ((hashes & 0xFFFFFFFF) * buckets) >> 32


def _slot_of(
    hashes: torch.Tensor, pilots: int | torch.Tensor, slots: int | torch.Tensor
) -> torch.Tensor:
    return hashing.partition_of_hash((hashes ^ pilots) * hashing.signed(hashing.SPREAD), slots)


def _perfect_hash(table: TableIds) -> tuple[torch.Tensor, torch.Tensor]:
    """Each bucket's pilot, and each slot's `(hash, row)`. The largest buckets choose first."""
    if not len(hashes := table.hashes):  # the hash 0 reads the first fallback row
        return hashes.new_zeros(1), hashes.new_tensor([[0, table.rows]])
    pilots = hashes.new_zeros(len(hashes) // 2 + 1)
    rows = hashes.new_full((len(hashes) * 5 // 4 + 8,), -1)
    buckets, order = _bucket_of(hashes, len(pilots)).sort()
    sizes = buckets.bincount()[buckets]
    for size in sizes.bincount().nonzero().view(-1).flip(0).tolist():
        waiting = order[sizes == size].view(-1, size)  # a line of rows for each bucket
        for attempt in range(_MOST_PILOTS):
            pilot = hashing.derive_key(attempt, "pilot")
            slots = _slot_of(hashes[waiting], pilot, len(rows))
            fits = (rows[slots] < 0).all(1)
            slots, claims = slots[fits], waiting[fits]
            rows.scatter_reduce_(0, slots.view(-1), claims.view(-1), "amax")
            has_won = (rows[slots] == claims).all(1)
            rows[slots[~has_won]] = -1
            rows[slots[has_won]] = claims[has_won]
            pilots[_bucket_of(hashes[claims[has_won, 0]], len(pilots))] = pilot
            if not len(waiting := torch.cat([waiting[~fits], claims[~has_won]])):
                break
        else:
            raise RuntimeError("A table has one id in two rows.")
    rows.clamp_(min=0)  # a free slot repeats an entry, which is as true there
    return pilots, torch.stack([hashes[rows], rows], dim=1)


@torch.fx.wrap
def split_by(values: torch.Tensor, sizes: torch.Tensor) -> list[torch.Tensor]:
    listed: list[int] = sizes.tolist()
    return list(values.split(listed))


class IdIndex(nn.Module):
    """It takes 24 bytes an id. fx can trace through it.

    Args:
        tables: The collection's.
        table_of: The number of each lookup's table.
    """

    pilots: torch.Tensor
    slots: torch.Tensor
    # A line for each lookup: its table's first pilot, number of pilots, first slot, number of
    # slots, rows and partitions.
    lookups: torch.Tensor

    def __init__(self, tables: Sequence[TableIds], table_of: Sequence[int]) -> None:
        super().__init__()
        self.has_unmanaged = not all(table.partitions for table in tables)
        self._functions = [(tables[t].input_hash_func, tables[t].input_size) for t in table_of]
        pilots, slots = zip(*map(_perfect_hash, tables), strict=True)
        lines, first_pilot, first_slot = [], 0, 0
        for table, buckets, size in zip(tables, map(len, pilots), map(len, slots), strict=True):
            lines.append((first_pilot, buckets, first_slot, size, table.rows, table.partitions))
            first_pilot, first_slot = first_pilot + buckets, first_slot + size
        self.register_buffer("pilots", torch.cat(pilots))
        self.register_buffer("slots", torch.cat(slots))
        self.register_buffer("lookups", self.pilots.new_tensor([lines[t] for t in table_of]))

    def forward(self, ids: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
        """Each id's row in its table. `sizes` has each lookup's number of the int64 `ids`."""
        if any(function for function, _ in self._functions):
            ids = self._hashed(split_by(ids, sizes))
        lines = torch.repeat_interleave(self.lookups, sizes, dim=0, output_size=ids.size(0))
        first_pilot, buckets, first_slot, size, count, partitions = (
            lines.select(1, column) for column in range(6)
        )
        hashes = hashing.id_hash(ids)
        pilots = torch.index_select(self.pilots, 0, first_pilot + _bucket_of(hashes, buckets))
        slots = torch.index_select(self.slots, 0, first_slot + _slot_of(hashes, pilots, size))
        fallback = count + hashing.partition_of_hash(hashes, partitions)
        rows = torch.where(slots.select(1, 0) == hashes, slots.select(1, 1), fallback)
        if not self.has_unmanaged:
            return rows
        given = torch.where((ids >= 0) & (ids < count), ids, NO_ROW)
        return torch.where(partitions > 0, rows, given)

    def _hashed(self, pieces: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat(
            [
                function(pieces[at], size).to(torch.int64) if function else pieces[at]
                for at, (function, size) in enumerate(self._functions)
            ]
        )
