"""Sums bags in PyTorch's ops, a lookup at a time, and puts the vectors of stored ids in place."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise

import torch

from .features import Batch, Lookup, Reads, Stored, bag_offsets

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


def without_stored(reads: Reads, stored: Mapping[str, Stored]) -> Reads:
    """`reads` with the stored ids taken out of their bags."""
    keep = torch.ones_like(reads.ids, dtype=torch.bool)
    for part in stored.values():
        keep[part.places] = False
    return reads.only(keep)


def put_stored(vectors: list[torch.Tensor], reads: Reads, stored: Stored, pooled: bool) -> None:
    """Add stored ids to the sums that were read without them, or put them in their sequences."""
    targets, terms = stored
    if pooled:
        terms = terms if reads.scales is None else terms * reads.scales[targets, None]
        targets = reads.bags_of(targets)
    if reads.places is not None:
        places = reads.places[targets, None] + torch.arange(terms.shape[1], device=terms.device)
        vectors[0] = vectors[0].index_add(0, places.view(-1), terms.reshape(-1))
        return
    firsts: Sequence[int] = [0, *accumulate(reads.bags if pooled else reads.sizes)]
    edges = torch.searchsorted(targets, targets.new_tensor(firsts)).tolist()
    put = torch.index_add if pooled else torch.index_copy
    for i, (start, stop) in enumerate(pairwise(edges)):
        if start < stop:
            vectors[i] = put(vectors[i], 0, targets[start:stop] - firsts[i], terms[start:stop])


def _offsets_by_lookup(reads: Reads) -> _Pieces:
    if torch.compiler.is_compiling() or not min(reads.bags) == max(reads.bags) > 0:
        lengths = reads.lengths if isinstance(reads, Batch) else reads.offsets.diff()
        return [bag_offsets(own) for own in lengths.split(reads.bags)]
    offsets = reads.offsets.unfold(0, reads.bags[0] + 1, reads.bags[0])
    return (offsets - offsets[:, :1]).contiguous().unbind()
