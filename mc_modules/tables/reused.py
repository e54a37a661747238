"""Remembers which rows changed hands, for a module's `evict()`."""

import torch

from ..core.state import Admissions

_MOST_PENDING_STEPS = 8


def _as_reused(rows: torch.Tensor) -> Admissions:
    return Admissions(torch.stack([rows, rows, rows + 1, rows]), 0, len(rows))


class ReusedRows:
    """The rows reused since they were last taken. For users who never ask, one byte a row."""

    def __init__(self, rows: torch.Tensor | None = None) -> None:
        self._steps: list[Admissions] = []
        self._marks: torch.Tensor | None = None  # one more than rows: padding marks the last
        if rows is not None:
            self._steps.append(_as_reused(rows))

    def add_rows(self, rows: torch.Tensor, num_rows: int) -> None:
        self.add(_as_reused(rows), num_rows)

    def add(self, admissions: Admissions, num_rows: int) -> None:
        if len(admissions):
            self._steps.append(admissions)
        if len(self._steps) > _MOST_PENDING_STEPS or self._marks is not None:
            for step in self._steps:
                self._mark(step, num_rows)
            self._steps = []

    def _mark(self, step: Admissions, num_rows: int) -> None:
        if self._marks is None:
            self._marks = step.log.new_zeros(num_rows + 1, dtype=torch.bool)
        if step.log.is_cpu and self._marks.is_cpu:  # NumPy's calls cost a fifth of PyTorch's
            log, span = step.log.numpy(), slice(step.start, step.stop)
            self._marks.numpy()[log[0, span].compress(log[2, span])] = True
        else:
            self._marks = self._marks.to(step.log.device)
            rows = torch.where(step.evicted_uses != 0, step.rows, num_rows)
            self._marks.index_fill_(0, rows, True)

    def take(self) -> torch.Tensor | None:
        """The rows, if there are any, which are then forgotten."""
        rows = self.peek()
        self._steps, self._marks = [], None
        return rows

    def peek(self) -> torch.Tensor | None:
        if self._marks is not None:
            rows = self._marks[:-1].nonzero().squeeze(1)
        elif self._steps:
            parts = [step.rows.masked_select(step.evicted_uses != 0) for step in self._steps]
            rows = parts[0] if len(parts) == 1 else torch.cat(parts).unique()
        else:
            return None
        return rows if len(rows) else None
