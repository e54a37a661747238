"""Reads a step's vectors, sharded or not. Their gradient passes a guard on its way back."""

from dataclasses import replace

import numpy as np
import torch

from ..batch.features import Reads
from ..batch.pooling import put_stored, without_stored
from ..core.state import MAX_STEP
from .stack import Step
from .weights import NEVER


def look_up(step: Step, reads: Reads, pooled: bool) -> list[torch.Tensor]:
    """The float32 vectors of `reads`, as `WeightStack.read` gives them: sums if `pooled`."""
    weights, reads = step.stack.weights, replace(reads, ids=step.rows)
    assert weights is not None
    own = without_stored(reads, step.stored) if step.stored and pooled else reads
    vectors = weights.read(own, Guard(step) if torch.is_grad_enabled() else None)
    for stored in step.stored.values():
        put_stored(vectors, reads, stored, pooled)
    return vectors


class Guard:
    """Keeps the gradient of one step from any id but those that it read.

    It holds no collection alive, since it lives as long as the autograd graph does.
    """

    def __init__(self, step: Step) -> None:
        self._stack, self._ids, self._rows, self._spans = (
            step.stack,
            step.ids,
            step.rows,
            step.spans,
        )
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
        late = np.flatnonzero(
            (resets != self._resets) | (calls - self._calls >= stack.holds)
        ).tolist()
        if late:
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
        if self._stack.maps.steps[index] and forwards > self._stack.holds[index]:
            table.warn_once(
                f"{forwards} training forwards ran before this backward, so its rows were no "
                f"longer held. Once the table is full, such a backward will raise. {advice}.",
            )
