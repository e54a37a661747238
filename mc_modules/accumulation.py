"""Holds the rows whose accumulated gradient has not been applied, since eviction would clear it.

Fused optimizers apply each gradient in its backward, so only unsharded tables need this.
"""

from collections.abc import Callable

import torch

from .core.policies import Rules
from .core.state import MAX_STEP
from .table import UnshardedTable


class PendingGradient:
    """Knows the earliest step whose rows may have a gradient in the table's `.grad`."""

    def __init__(self, table: UnshardedTable) -> None:
        self._table = table
        self._earliest: int | None = None
        self._version = 0  # of the weights, at the latest backward

    def hook(self) -> Callable[[torch.Tensor], None]:
        """For the outputs of the forward that has just run. It runs before `.grad` changes."""
        id_map = self._table.managed_map
        # Evaluation leaves no mark on the rows that it reads, so then it could be any row.
        step = id_map._activity.calls if id_map.training else -MAX_STEP

        def note_backward(gradient: torch.Tensor) -> None:
            earliest = self._pending_since()
            self._earliest = step if earliest is None else min(earliest, step)
            self._version = self._table.parameter._version

        return note_backward

    def rules(self) -> Rules:
        """The map's rules for its next step."""
        id_map = self._table.managed_map
        if (earliest := self._pending_since()) is None:
            return id_map._rules
        hold = min(id_map._activity.calls - earliest + 2, MAX_STEP)
        return id_map._rules._replace(hold=max(hold, id_map._rules.hold))

    def _pending_since(self) -> int | None:
        weight = self._table.parameter
        if self._earliest is not None and weight._version != self._version:
            self._earliest = None  # an optimizer has stepped
        return None if self._earliest is None or _is_cleared(weight.grad) else self._earliest


def _is_cleared(gradient: torch.Tensor | None) -> bool:
    return gradient is None or not (gradient._values() if gradient.is_sparse else gradient).any()
