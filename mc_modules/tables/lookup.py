"""Reads a step's vectors, sharded or not. Their gradient passes a guard on its way back."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import torch

from ..batch.features import Reads
from ..core.state import MAX_STEP
from .paging import Stored
from .stack import Step
from .weights import NEVER


def look_up(step: Step, reads: Reads, pooled: bool) -> list[torch.Tensor]:
    """The float32 vectors of `reads`, as `WeightStack.read` gives them: sums if `pooled`."""
    weights, reads = step.stack.weights, replace(reads, ids=step.rows)
    assert weights is not None
    own = _without_stored(reads, step.stored) if step.stored and pooled else reads
    vectors = weights.read(own, Guard(step) if torch.is_grad_enabled() else None)
    for stored in step.stored:
        _put_stored(vectors, reads, stored, pooled)
    return vectors


def _without_stored(reads: Reads, stored: Sequence[Stored]) -> Reads:
    """`reads` with the stored ids taken out of their bags."""
    keep = torch.ones_like(reads.ids, dtype=torch.bool)
    for part in stored:
        keep[part.places] = False
    return reads.only(keep)


def _put_stored(vectors: list[torch.Tensor], reads: Reads, stored: Stored, pooled: bool) -> None:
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


class Guard:
    """Keeps the gradient of one step from any id but those that it read.

    It holds no collection alive, since it lives as long as the autograd graph does.
    """

    def __init__(self, step: Step) -> None:
        self._stack, self._spans = step.stack, step.spans
        self._ids, self._rows = step.ids, step.rows
        assert step.stack.weights is not None
        self._weights, self._removal = step.stack.weights, step.stack.weights.removal
        self._calls, self._resets = step.stack.versions()

    def admit(self, learning: np.ndarray, waits: bool) -> dict[int, torch.Tensor]:
        """Let a backward into the tables that are `learning`. If its gradient `waits`, hold rows.

        It raises, on every rank, if a row that the step read has gone to another id since.
        Returns, by table, the rows whose ids have been removed, which must take no gradient.
        """
        stack, removed = self._stack, self._removal.since()
        calls, resets = stack.versions()
        is_late = (resets != self._resets) | (calls - self._calls >= stack.holds)
        if late := np.flatnonzero(is_late).tolist():
            moved = stack.ranks.sum([self._count_moved(index, removed) for index in late])
            for index, count in zip(late, moved, strict=True):
                self._object(index, count, calls[index] - self._calls[index] + 1)
        stack.note_gradient(learning)
        if waits:
            # Evaluation leaves no mark on the rows that it reads, so then it could be any row.
            steps = np.full(len(learning), NEVER)
            steps[stack.places] = np.where(stack.maps.steps, self._calls, -MAX_STEP)
            self._weights.note_backward(np.where(learning, steps, NEVER))
        return removed

    def _count_moved(self, index: int, removed: dict[int, torch.Tensor]) -> int:
        table, span = self._stack.tables[index], slice(*self._spans[index])
        id_map, rows = table.managed_map, self._rows[span]
        moved = (id_map.ids[rows] != self._ids[span]) & (id_map.tags[rows] != 0)
        if table.weights.index in removed:
            moved &= ~torch.isin(rows, removed[table.weights.index])
        return int(moved.sum())

    def _object(self, index: int, moved: int, forwards: int) -> None:
        table = self._stack.tables[index]
        advice = (
            f"Raise hold_steps (now {table.managed_map.hold_steps}) to the number of training "
            "forwards that run before a backward"
        )
        if moved:
            raise RuntimeError(
                f"Table '{table.name}': this backward comes after rows that its forward read were "
                f"given to other ids. {advice}, and run evaluation under torch.no_grad()."
            )
        is_unheld = self._stack.maps.steps[index] and forwards > self._stack.holds[index]
        if is_unheld and not table.has_warned:
            table.has_warned = True
            warnings.warn(
                f"Table '{table.name}': {forwards} training forwards ran before this backward, so "
                "its rows were no longer held. Once the table is full, such a backward will raise. "
                f"{advice}.",
                RuntimeWarning,
                stacklevel=1,
            )
