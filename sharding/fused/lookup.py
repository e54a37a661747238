"""Answers the requests that a rank got from its own rows, and trains those in the backward."""

from collections.abc import Sequence
from typing import Any

import torch

from mc_modules.batch.features import Batch
from mc_modules.batch.pooling import terms_of, without_stored
from mc_modules.core.guards import is_last_backward
from mc_modules.tables.step import Guard, Step
from mc_modules.tables.table_set import TableSet, stage

from ..exchange.exchange import Received
from .kernels import Reads, RowKernels
from .weights import PendingGradients


class FusedLookup:
    """The look-up of a sharded collection.

    Args:
        tables: The collection's.
        kernels: One for each FBGEMM module of this rank.
        pending: Where gradients wait for `step`.
        step_in_backward: Whether they are applied at once instead.
    """

    def __init__(
        self,
        tables: TableSet,
        kernels: Sequence[RowKernels],
        pending: PendingGradients,
        step_in_backward: bool,
    ) -> None:
        self._tables, self._kernels, self._pending = tables.tables, kernels, pending
        self._lookups, self._step_in_backward = tables.outline.lookups, step_in_backward
        # Every rank's replies must take part in the backward, also if it has no rows.
        self._anchor = torch.empty(0, device=tables.ranks.device, requires_grad=True)

    def __call__(self, step: Step, received: Received) -> list[torch.Tensor]:
        """The replies of each width."""
        batch = step.reads
        reads = Reads(without_stored(batch, step.stored) if step.stored else batch, received.places)
        if torch.is_grad_enabled() and (learning := self._learning()):
            read = _Read(self, reads, learning, Guard(self._tables, step))
            replies = list(_Differentiable.apply(self._anchor, read, received.shapes))
        else:
            replies, _ = self.read(reads, received.shapes, set())
        for stored in step.stored.values():
            bags, terms = terms_of(batch, stored)
            own = next(i for i, shape in enumerate(received.shapes) if shape[1] == terms.shape[1])
            replies[own] = replies[own].index_add(0, received.places[bags], terms)
        return replies

    def read(
        self, reads: Reads, shapes: list[tuple[int, int]], learning: set[str]
    ) -> tuple[list[torch.Tensor], list[Any]]:
        """The replies of each width, and what each of the kernels keeps for its update."""
        # A sequence's kernel writes nothing for a stored id, whose bag is empty.
        make = torch.zeros if len(reads.batch.ids) < len(reads.batch.lengths) else torch.empty
        replies = [make(shape, dtype=torch.float32, device=self._anchor.device) for shape in shapes]
        by_width, updated = _by_width(replies), learning if self._step_in_backward else set()
        return replies, [kernels.read(reads, by_width, updated) for kernels in self._kernels]

    def learn(self, read: "_Read", gradients: Sequence[torch.Tensor]) -> None:
        """Apply the gradients of one forward's replies, or keep them for `step`."""
        read.guard.check()
        reads, learning = self._without_removed(read), read.learning & self._learning()
        kept, read.kept = read.kept, []
        if reads is not read.reads or learning != read.learning or not kept:
            kept = [None] * len(self._kernels)
        by_width = _by_width([gradient.contiguous() for gradient in gradients])
        if self._step_in_backward:
            for kernels, own in zip(self._kernels, kept, strict=True):
                kernels.update(reads, by_width, learning, own)
            return
        for name in learning:
            read.guard.note_gradient(name)
        dims = {name: self._tables[name].config.embedding_dim for name in learning}
        for width, gradient in by_width.items():
            if positions := [i for i, x in enumerate(self._lookups) if dims.get(x.table) == width]:
                batch, places = reads.pick(positions)
                self._pending.add(batch, gradient[places])

    def step(self) -> None:
        """Apply the gradients that have been waiting, each row's at once."""
        rows, gradients = {}, {}
        for by_table, own in self._pending.take():
            first, gradients[own.shape[1]] = 0, own
            for name, part in by_table.items():
                rows[name] = part, torch.arange(first, first + len(part), device=part.device)
                first += len(part)
        if rows:
            lookups = list({x.table: x for x in self._lookups if x.table in rows}.values())
            parts = [rows[lookup.table] for lookup in lookups]
            ids, places = (torch.cat(column) for column in zip(*parts, strict=True))
            sizes, ones = [len(part) for part, _ in parts], torch.ones_like(ids, dtype=torch.int32)
            reads = Reads(Batch(lookups, ids, sizes, ones, sizes), places)
            for kernels in self._kernels:
                kernels.update(reads, gradients, self._learning() & rows.keys())
        self.zero_grad()

    def zero_grad(self) -> None:
        """Drop the gradients that have been waiting."""
        if not self._step_in_backward:
            self._pending.drop_all()
            for table in self._tables.values():
                table.weights.drop_gradient()

    def _learning(self) -> set[str]:
        return {name for name, table in self._tables.items() if table.weights.learns}

    def _without_removed(self, read: "_Read") -> Reads:
        batch, places = read.reads
        removed = {
            n: rows for n in self._tables if (rows := read.guard.removed_rows(n)) is not None
        }
        if not removed:
            return read.reads
        keep = torch.ones_like(batch.ids, dtype=torch.bool)
        for name, span in batch.spans().items():
            if name in removed:
                keep[span] = ~torch.isin(batch.ids[span], removed[name])
        return Reads(batch.only(keep), places)


class _Read:
    """One forward's reads, until its backward."""

    def __init__(self, lookup: FusedLookup, reads: Reads, learning: set[str], guard: Guard) -> None:
        self.lookup, self.reads, self.learning, self.guard = lookup, reads, learning, guard
        self.kept: list[Any] = []


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: torch.Tensor, read: _Read, shapes: list[tuple[int, int]]
    ) -> tuple[torch.Tensor, ...]:
        ctx.read = read
        replies, read.kept = read.lookup.read(read.reads, shapes, read.learning)
        return tuple(replies)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[None, None, None]:
        with stage("update"):
            ctx.read.lookup.learn(ctx.read, gradients)
        if is_last_backward():
            del ctx.read
        return None, None, None


def _by_width(tensors: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
    return {tensor.shape[1]: tensor for tensor in tensors}
