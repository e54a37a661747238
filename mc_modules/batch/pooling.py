"""Sums bags in PyTorch's ops, a lookup at a time."""

from collections.abc import Callable, Sequence

import torch

from .features import Batch, Lookup, Reads, bag_offsets

# Takes a lookup, its rows, its bags' offsets (None for a sequence) and its scales, to vectors.
Reader = Callable[[Lookup, torch.Tensor, torch.Tensor | None, torch.Tensor | None], torch.Tensor]
_Pieces = Sequence[torch.Tensor | None]


def by_lookup(reads: Reads, pooled: bool) -> tuple[Sequence[torch.Tensor], _Pieces, _Pieces]:
    """Each lookup's ids, its bags' offsets if they are `pooled`, and its scales."""
    nothing = [None] * len(reads.sizes)
    scales = nothing if reads.scales is None else reads.scales.split(reads.sizes)
    return reads.ids.split(reads.sizes), _offsets_by_lookup(reads) if pooled else nothing, scales


def read_bags(reads: Reads, read: Reader, pooled: bool) -> list[torch.Tensor]:
    """Each lookup's float32 vectors."""
    parts = zip(reads.lookups, *by_lookup(reads, pooled), strict=True)
    return [read(*part).float() for part in parts]


def sum_bags(
    weight: torch.Tensor,
    rows: torch.Tensor,
    offsets: torch.Tensor,
    scales: torch.Tensor | None,
) -> torch.Tensor:
    """[bags, dim]: each bag's sum of `weight`'s rows."""
    scales = None if scales is None else scales.to(weight.dtype)
    return torch.embedding_bag(weight, rows, offsets, False, 0, False, scales, True)[0]


def _offsets_by_lookup(reads: Reads) -> _Pieces:
    if torch.compiler.is_compiling() or not min(reads.bags) == max(reads.bags) > 0:
        lengths = reads.lengths if isinstance(reads, Batch) else reads.offsets.diff()
        return [bag_offsets(own) for own in lengths.split(reads.bags)]
    offsets = reads.offsets.unfold(0, reads.bags[0] + 1, reads.bags[0])
    return (offsets - offsets[:, :1]).contiguous().unbind()
