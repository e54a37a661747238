"""Streams the dense tensors that are sharded, such as TorchRec's plain tables, to rank 0."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ...core.shards import shards_of
from ...tables.ranks import Ranks
from ..storage import encoding
from ..storage.extra import Stream


class Box(NamedTuple):
    """Where a piece lies in the whole tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    def within(self, start: int, stop: int) -> "Box":
        """Its part of the rows from `start` to `stop`, which may be empty."""
        first, end = max(self.offsets[0], start), min(self.offsets[0] + self.sizes[0], stop)
        return Box((first, *self.offsets[1:]), (max(end - first, 0), *self.sizes[1:]))


def gathered(name: str, value: Any, ranks: Ranks) -> Stream:
    """Every rank must call it, and then exhaust the chunks, of which only rank 0 gets any."""
    shape, dtype, local, _ = shards_of(value)
    pieces = {  # a scalar counts as one row
        Box(at or (0,), tuple(own.shape) or (1,)): own if at else own.view(1)
        for at, own in local.items()
    }
    holders = {box: rank for rank, own in enumerate(ranks.gather(list(pieces))) for box in own}
    if sum(math.prod(box.sizes) for box in holders) != math.prod(shape):
        raise ValueError(
            f"The model's '{name}' is sharded over other ranks than its managed collections. "
            "Export a base of only those, and pass the rest, gathered on rank 0, as extra."
        )
    return Stream(dtype, shape, _bands(pieces, holders, tuple(shape) or (1,), dtype, ranks))


def _bands(
    pieces: dict[Box, torch.Tensor],
    holders: dict[Box, int],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    ranks: Ranks,
) -> Iterator[torch.Tensor]:
    """A few whole rows at a time, each put together from the ranks' parts of it."""
    step = max(encoding.CHUNK_BYTES // max(math.prod(shape[1:]) * dtype.itemsize, 1), 1)
    boxes = sorted(holders, key=holders.__getitem__)  # the order in which their values arrive
    for start in range(0, shape[0], step):
        stop = min(start + step, shape[0])
        parts = {box: part for box in boxes if (part := box.within(start, stop)).sizes[0]}
        own, counts = [torch.empty(0, dtype=dtype, device=ranks.device)], [0] * ranks.size
        for box, part in parts.items():
            counts[holders[box]] += math.prod(part.sizes) * dtype.itemsize
            if holders[box] == ranks.rank:
                rows = pieces[box].narrow(0, part.offsets[0] - box.offsets[0], part.sizes[0])
                own.append(rows.reshape(-1).to(ranks.device))
        data, nothing = torch.cat(own).view(torch.uint8), [0] * ranks.size
        if ranks:
            data = ranks.all_to_all(
                data, [len(data), *nothing[1:]], nothing if ranks.rank else counts
            )
        if ranks.rank:
            continue
        band = torch.empty((stop - start, *shape[1:]), dtype=dtype, device="cpu")
        sizes = [math.prod(part.sizes) for part in parts.values()]
        for part, values in zip(parts.values(), data.view(dtype).split(sizes), strict=True):
            offsets = (part.offsets[0] - start, *part.offsets[1:])
            place = tuple(slice(at, at + n) for at, n in zip(offsets, part.sizes, strict=True))
            band[place] = values.view(part.sizes)
        yield band
