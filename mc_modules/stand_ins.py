"""Puts stored vectors in a lookup's output, for ids that have no row in the table.

They replace the fallback row's vector, and take no gradient.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch

from .features import Batch


class Kept(NamedTuple):
    """What is left of a batch for the table to pool."""

    batch: Batch
    rows: torch.Tensor
    weights: torch.Tensor | None


class StandIns:
    """`parts` has, for some tables in order, ascending places in the batch and their vectors."""

    def __init__(self, batch: Batch, parts: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        self._batch = batch
        self._places = torch.cat([places for places, _ in parts])
        self._by_lookup: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        offsets = self._places.new_tensor(batch.offsets)
        for places, vectors in parts:
            edges = torch.searchsorted(places, offsets).tolist()
            for i, (start, stop) in enumerate(pairwise(edges)):
                if start < stop:
                    self._by_lookup[i] = places[start:stop], vectors[start:stop]
        self._before = torch.searchsorted(self._places, offsets).tolist()

    def _bags(self, lookup: int, places: torch.Tensor) -> torch.Tensor:
        ends = self._batch.lengths[lookup].cumsum(0)
        return torch.searchsorted(ends, places - self._batch.offsets[lookup], right=True)

    def without(self, rows: torch.Tensor, weights: torch.Tensor | None) -> Kept:
        """The batch with these ids taken out of their bags."""
        batch = self._batch
        keep, lengths = torch.ones_like(rows, dtype=torch.bool), batch.lengths.clone()
        keep[self._places] = False
        for i, (places, _) in self._by_lookup.items():
            lengths[i].index_add_(0, self._bags(i, places), lengths.new_ones(len(places)), alpha=-1)
        offsets = [at - taken for at, taken in zip(batch.offsets, self._before, strict=True)]
        rows, weights = rows[keep], None if weights is None else weights[keep]
        shorter = replace(batch, ids=rows, offsets=offsets, lengths=lengths, weights=weights)
        return Kept(shorter, rows, weights)

    def added_to(
        self, sums: Sequence[torch.Tensor], weights: torch.Tensor | None
    ) -> list[torch.Tensor]:
        """Each lookup's sums over whole bags, from its [bags, dim] sums `without` these ids."""
        results = list(sums)
        for i, (places, vectors) in self._by_lookup.items():
            terms = vectors.float() if weights is None else vectors.float() * weights[places, None]
            results[i] = sums[i].index_add(0, self._bags(i, places), terms.to(sums[i].dtype))
        return results

    def put_in(self, sequences: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Each lookup's [ids, dim] vectors, with these in place of the fallback rows'."""
        results = list(sequences)
        for i, (places, vectors) in self._by_lookup.items():
            within = places - self._batch.offsets[i]
            results[i] = sequences[i].index_copy(0, within, vectors.to(sequences[i].dtype))
        return results
