"""What a remap returns, and the guard that its backward passes."""

from dataclasses import dataclass, field, replace

import torch

from ..batch.features import Batch, Stored
from ..core.state import MAX_STEP
from .table import Handover, Table


@dataclass
class Step:
    """One batch after its remap."""

    batch: Batch  # with the ids that the maps were given
    rows: torch.Tensor  # of each id, counted from its table's first on this rank
    handovers: list[tuple[Table, Handover]] = field(default_factory=list)
    stored: dict[str, Stored] = field(default_factory=dict)  # by table

    @property
    def reads(self) -> Batch:
        """The batch with rows for ids."""
        return replace(self.batch, ids=self.rows)


class Guard:
    """Keeps the gradient of one step from any id but those that it read.

    It holds no collection alive, since it lives as long as the autograd graph does.
    """

    def __init__(self, tables: dict[str, Table], step: Step) -> None:
        self._ids, self._rows, self._spans = step.batch.ids, step.rows, step.batch.spans()
        self._tables = {name: table for name, table in tables.items() if table.id_map is not None}
        self._stepped = {table.name for table, _ in step.handovers}
        self._seen = self._versions()
        self._checked: int | None = None
        self._removals = {name: table.removal for name, table in self._tables.items()}

    def _versions(self) -> dict[str, tuple[int, int]]:
        return {n: (t.managed_map.calls, t.managed_map.resets) for n, t in self._tables.items()}

    def check(self) -> None:
        """Raise, on every rank, if a row that the step read has gone to another id since."""
        backward = torch._C._current_graph_task_id()  # each table's gradient asks, in one backward
        if backward == self._checked:
            return
        now = self._versions()
        late = [name for name in self._tables if self._is_late(name, *now[name])]
        if late:
            moved = self._tables[late[0]].ranks.sum([self._count_moved(name) for name in late])
            for name, count in zip(late, moved, strict=True):
                self._object(name, count, now[name][0] - self._seen[name][0] + 1)
        self._checked = backward

    def note_gradient(self, name: str) -> None:
        """Hold the rows that the step read in table `name` until their gradient is applied."""
        if name in self._tables:
            # Evaluation leaves no mark on the rows that it reads, so then it could be any row.
            step = self._seen[name][0] if name in self._stepped else -MAX_STEP
            self._tables[name].weights.note_backward(step)
            self._tables[name].shared.dry_steps = -1

    def removed_rows(self, name: str) -> torch.Tensor | None:
        """The rows of table `name` whose ids have been removed since the step, if any."""
        parts, link = [], self._removals.get(name)
        while link is not None and (link := link.later) is not None and link.rows is not None:
            parts.append(link.rows)
        return torch.cat(parts).unique() if parts else None

    def _held_steps(self, name: str) -> int:
        return self._tables[name].managed_map.rules.hold if name in self._stepped else 1

    def _is_late(self, name: str, calls: int, resets: int) -> bool:
        calls_then, resets_then = self._seen[name]
        return resets != resets_then or calls - calls_then >= self._held_steps(name)

    def _count_moved(self, name: str) -> int:
        id_map, span = self._tables[name].managed_map, self._spans[name]
        rows = self._rows[span]
        moved = (id_map.ids[rows] != self._ids[span]) & (id_map.tags[rows] != 0)
        if (removed := self.removed_rows(name)) is not None:
            moved &= ~torch.isin(rows, removed)
        return int(moved.sum())

    def _object(self, name: str, moved: int, forwards: int) -> None:
        table = self._tables[name]
        advice = (
            f"Raise hold_steps (now {table.managed_map.hold_steps}) to the number of training "
            "forwards that run before a backward"
        )
        if moved:
            raise RuntimeError(
                f"Table '{name}': this backward comes after rows that its forward read were given "
                f"to other ids. {advice}, and run evaluation under torch.no_grad()."
            )
        if name in self._stepped and forwards > self._held_steps(name):
            table.warn_once(
                f"{forwards} training forwards ran before this backward, so its rows were no "
                f"longer held. Once the table is full, such a backward will raise. {advice}.",
            )
