"""Reads any rows of a tensor, however it is cut up among the ranks."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

import torch

from ..core.shards import Shards
from ..tables.ranks import Delivery, Ranks

CHUNK_VALUES = 1 << 21  # that all ranks copy at a time
_Box = tuple[tuple[int, ...], tuple[int, ...]]  # a shard's offsets and sizes
Key = TypeVar("Key", bound=Hashable)


class ShardReader:
    """Every rank makes each call, with any rows.

    Args:
        holders: The ranks that have each shard.
        local: This rank's shards, by their offsets.
    """

    def __init__(
        self,
        shape: torch.Size,
        dtype: torch.dtype,
        holders: Mapping[_Box, list[int]],
        local: Mapping[tuple[int, ...], torch.Tensor],
        ranks: Ranks,
    ) -> None:
        self.shape, self.dtype, self.local = shape, dtype, local
        is_replicated = all(len(own) == ranks.size for own in holders.values())
        self.ranks, self._everyone = Ranks() if is_replicated else ranks, ranks
        # For each band of columns: where its shards start, with a rank that has each.
        self._bands: dict[_Box, list[tuple[int, int]]] = defaultdict(list)
        for (offsets, sizes), own in sorted(holders.items()):
            self._bands[offsets[1:], sizes[1:]].append((sum(offsets[:1]), own[0]))

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    def read(self, rows: torch.Tensor) -> torch.Tensor:
        """Copies of `rows`, on the CPU."""
        result = torch.empty(len(rows), *self.shape[1:], dtype=self.dtype, device="cpu")
        rows = rows.to(self.ranks.device)
        for (offsets, sizes), shards in self._bands.items():
            starts, holders = rows.new_tensor(shards).t().contiguous()
            delivery = Delivery(
                self.ranks, holders[torch.searchsorted(starts, rows, right=True) - 1]
            )
            asked = delivery.send(rows)
            values = asked.new_empty((len(asked), *sizes), dtype=self.dtype)
            for (first, *band), shard in self.local.items():
                if tuple(band) == offsets:
                    is_here = (asked >= first) & (asked < first + len(shard))
                    own = shard.index_select(0, (asked[is_here] - first).to(shard.device))
                    values[is_here] = own.to_dense().to(values.device)
            result[_columns(offsets, sizes)] = delivery.reply(values)
        return result

    def read_folded(self, rows: torch.Tensor, height: int) -> torch.Tensor:
        """`read`, for the optimizer state of a table of this `height`.

        Cut by column, each piece of a table has a row-wise state of its own. TorchRec lists these
        one after the other, and their mean is the state that the whole row would have.
        """
        parts = [self.read(rows + start) for start in range(0, self.shape[0], height)]
        return parts[0] if len(parts) == 1 else torch.stack(parts).mean(0)

    def copy_to(self, target: Shards | None, height: int | None = None) -> None:
        """Fill this rank's part of a tensor, if it has one. `height` is a state's table's."""
        local = target.local if target else {}
        if not self.shape:
            value = next(
                filter(len, self._everyone.gather([own.cpu() for own in self.local.values()]))
            )
            for own in local.values():
                own.copy_(value[0])
            return
        step = max(CHUNK_VALUES // max(self.width, 1) // self.ranks.size, 1)
        pieces = [
            (first + start, band, shard[start : start + step])
            for (first, *band), shard in local.items()
            for start in range(0, len(shard), step)
        ]
        is_alike = height and target is not None and target.shape[0] == self.shape[0]
        if height and any(self._everyone.gather(is_alike)):
            height = None  # both are cut alike
        for at in range(max(self.ranks.gather(len(pieces)))):
            first, band, piece = pieces[at] if at < len(pieces) else (0, [], torch.empty(0))
            rows = torch.arange(first, first + len(piece), device="cpu")
            values = self.read_folded(rows % height, height) if height else self.read(rows)
            if values.numel() > piece.numel():
                values = values[_columns(band, piece.shape[1:])]
            piece.copy_(values.reshape(piece.shape))


def _columns(offsets: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    return slice(None), *(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))


def readers_of(tensors: Mapping[Key, Shards], ranks: Ranks) -> dict[Key, ShardReader]:
    """One for each tensor that any rank has a part of, in the same order on all."""
    outlines = {
        key: (shape, dtype, [(at, tuple(own.shape)) for at, own in local.items() if own.numel()])
        for key, (shape, dtype, local, _) in tensors.items()
    }
    forms: dict[Key, tuple[torch.Size, torch.dtype]] = {}
    holders: dict[Key, dict[_Box, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, theirs in enumerate(ranks.gather(outlines)):
        for key, (shape, dtype, boxes) in theirs.items():
            forms[key] = shape, dtype
            for box in boxes:
                holders[key][box].append(rank)
    return {
        key: ShardReader(*form, holders[key], tensors[key].local if key in tensors else {}, ranks)
        for key, form in forms.items()
    }
