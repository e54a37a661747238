"""Looks rows up in one process, a lookup at a time: a sum for each bag, or a vector for each id.

An embedding collection's own forward finds features by name, so it could not give one feature
different rows in different tables.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise

import torch
from torch.nn.functional import embedding_bag, pad

from .features import Batch, Lookup, Stored, bag_offsets

# Takes a lookup, its rows, its bags' offsets (None for a sequence) and its scales, to vectors.
Reader = Callable[[Lookup, torch.Tensor, torch.Tensor | None, torch.Tensor | None], torch.Tensor]


def read_bags(
    batch: Batch, read: Reader, pooled: bool, stored: Mapping[str, Stored] | None = None
) -> list[torch.Tensor]:
    """Each lookup's float32 vectors, for a batch of rows. `stored` ids do not read their row."""
    own = without_stored(batch, stored) if stored and pooled else batch
    scales = [None] * len(own.sizes) if own.scales is None else own.scales.split(own.sizes)
    offsets = _offsets_by_lookup(own) if pooled else [None] * len(own.sizes)
    parts = zip(own.lookups, own.ids.split(own.sizes), offsets, scales, strict=True)
    vectors = [read(*part).float() for part in parts]
    for part in stored.values() if stored else ():
        _put_stored(vectors, batch, part, pooled)
    return vectors


def sum_bags(
    weight: torch.Tensor,
    rows: torch.Tensor,
    offsets: torch.Tensor,
    scales: torch.Tensor | None,
    sparse: bool = False,
) -> torch.Tensor:
    """[bags, dim]: each bag's sum of `weight`'s rows."""
    scales = None if scales is None else scales.to(weight.dtype)
    return embedding_bag(
        rows,
        weight,
        offsets,
        mode="sum",
        sparse=sparse,
        per_sample_weights=scales,
        include_last_offset=True,
    )


def without_stored(batch: Batch, stored: Mapping[str, Stored]) -> Batch:
    """`batch` with the stored ids taken out of their bags."""
    keep = torch.ones_like(batch.ids, dtype=torch.bool)
    for part in stored.values():
        keep[part.places] = False
    return batch.only(keep)


def terms_of(batch: Batch, stored: Stored) -> tuple[torch.Tensor, torch.Tensor]:
    """The bag of each stored id, counted over all lookups, and what it adds to that bag's sum."""
    places, vectors = stored
    terms = vectors if batch.scales is None else vectors * batch.scales[places, None]
    return batch.bags_of(places), terms


def _offsets_by_lookup(batch: Batch) -> Sequence[torch.Tensor | None]:
    if batch.variable or torch.compiler.is_compiling():
        return [bag_offsets(lengths) for lengths in batch.lengths.split(batch.bags)]
    return pad(batch.lengths.view(len(batch.bags), batch.bags[0]).cumsum(1), (1, 0)).unbind()


def _put_stored(vectors: list[torch.Tensor], batch: Batch, stored: Stored, pooled: bool) -> None:
    targets, terms = terms_of(batch, stored) if pooled else stored
    firsts: Sequence[int] = [0, *accumulate(batch.bags if pooled else batch.sizes)]
    edges = torch.searchsorted(targets, targets.new_tensor(firsts)).tolist()
    put = torch.index_add if pooled else torch.index_copy
    for i, (start, stop) in enumerate(pairwise(edges)):
        if start < stop:
            vectors[i] = put(vectors[i], 0, targets[start:stop] - firsts[i], terms[start:stop])
