"""A rank's rows in FBGEMM's tensors. They answer its requests, and learn in the backward."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torchrec.distributed.embedding_types import ShardedEmbeddingModule
from torchrec.modules.embedding_configs import data_type_to_dtype

from mc_modules.batch.features import Reads
from mc_modules.core.bags import edges_of
from mc_modules.core.guards import is_last_backward
from mc_modules.core.memory import empty
from mc_modules.store.locations import AnyStore
from mc_modules.tables.optimizers import set_fused_steps
from mc_modules.tables.starting import draw_sample
from mc_modules.tables.table import Table
from mc_modules.tables.table_set import TableSet, stage
from mc_modules.tables.weights import NEVER, Guarding, RowState, Weights, WeightStack

from ..torchrec_internals import fbgemm_modules
from .kernels import Forward, RowKernels, row_kernels
from .waiting import WaitingGradients

_COPIED_VALUES = 1 << 24  # at once, since a copy to a device can go by way of a temporary there


class FusedStack(WeightStack):
    """The weights of a sharded collection.

    Args:
        kernels: One for each FBGEMM module of this rank.
        tables: The number of each lookup's table.
        dims: Each lookup's width.
        waiting: Where gradients wait for `step`; None to apply them in the backward.
        device: This rank's.
    """

    def __init__(
        self,
        kernels: Sequence[RowKernels],
        tables: np.ndarray,
        dims: np.ndarray,
        waiting: WaitingGradients | None,
        device: torch.device,
    ) -> None:
        super().__init__(int(tables.max()) + 1)
        self.kernels, self.waiting, self._tables, self._dims = kernels, waiting, tables, dims
        self.learning = np.ones(len(self.earliest), bool)
        # Every rank's replies must take part in the backward, also if it has no rows.
        self._anchor = torch.empty(0, device=device, requires_grad=True)
        self.storages: set[torch.UntypedStorage] = set()  # of the weights and states: a few
        self._updated: torch.Event | None = None

    def fingerprint(self) -> object:
        return [storage.data_ptr() for storage in self.storages]  # share_memory_() moves them

    def read(self, reads: Reads, guard: Guarding | None) -> list[torch.Tensor]:
        if guard is None or not self.learning.any():
            return [self._sums(reads, np.zeros_like(self.learning))[0]]
        return [_Read.apply(self._anchor, self, reads, guard)]

    def _sums(
        self, reads: Reads, learning: np.ndarray
    ) -> tuple[torch.Tensor, list[Forward | None]]:
        """The replies, and what each of the kernels keeps for its update."""
        sums = empty((reads.extent,), torch.float32, self._anchor.device)
        if self._dims @ reads.bags < reads.extent:  # padded for a codec
            sums.zero_()
        updated = learning[self._tables] & (self.waiting is None)
        return sums, [kernels.read(reads, sums, updated) for kernels in self.kernels]

    def _learn(self, ctx: Any, gradient: torch.Tensor) -> None:
        """Apply the gradient of one forward's replies, or keep it for `step`."""
        reads, learning, kept, ctx.kept = ctx.reads, ctx.learning & self.learning, ctx.kept, None
        if removed := ctx.guard.admit(learning, waits=self.waiting is not None):
            keep, edges = torch.ones_like(reads.ids, dtype=torch.bool), edges_of(reads.sizes)
            for lookup in np.flatnonzero(np.isin(self._tables, list(removed))):
                span = slice(*edges[lookup : lookup + 2])
                keep[span] = ~torch.isin(reads.ids[span], removed[self._tables[lookup]])
            reads = reads.only(keep)
        if self.waiting is not None:
            self.earliest[learning] = self.earliest[learning].clip(max=NEVER - 1)  # unmanaged ones
            self.waiting.add(reads, gradient, learning[self._tables])
            return
        if removed or kept is None or (learning != ctx.learning).any():
            kept = [None] * len(self.kernels)
        for kernels, own in zip(self.kernels, kept, strict=True):
            kernels.update(reads, gradient, learning[self._tables], own)

    def step(self) -> None:
        """Apply the gradients that have been waiting, each row's at once."""
        if self.waiting is not None:
            with self._in_order():
                if (taken := self.waiting.take()) is not None:
                    learning = (self.learning & (self.earliest < NEVER))[self._tables]
                    for kernels in self.kernels:
                        kernels.update(*taken, learning)
            self.zero_grad()

    def zero_grad(self) -> None:
        """Drop the gradients that have been waiting."""
        if self.waiting is not None:
            with self._in_order():
                self.waiting.clear()
            self.earliest[:] = NEVER

    def pending_since(self) -> np.ndarray:
        if self.waiting is not None and self.waiting.was_cleared():
            self.zero_grad()
        return self.earliest

    def note_backward(self, steps: np.ndarray) -> None:
        self.earliest = np.minimum(self.pending_since(), steps)

    def recount(self) -> None:
        if self.waiting is not None and self.earliest.min() < NEVER:
            self.waiting.recount()

    def wait_for_update(self) -> None:
        """Order this stream's next work after the latest update, whichever stream that ran on."""
        if self._updated is not None:
            self._stream().wait_event(self._updated)

    @contextmanager
    def _in_order(self) -> Iterator[None]:
        self.wait_for_update()
        yield
        self._updated = self._stream().record_event()

    def _stream(self) -> torch.Stream:
        device = self._anchor.device
        return torch.get_device_module(device).current_stream(device)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: torch.Tensor, weights: FusedStack, reads: Reads, guard: Guarding
    ) -> torch.Tensor:
        ctx.weights, ctx.reads, ctx.guard = weights, reads, guard
        ctx.learning = weights.learning.copy()
        sums, ctx.kept = weights._sums(reads, ctx.learning)
        return sums

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, ...]:
        with stage("update"), ctx.weights._in_order():
            ctx.weights._learn(ctx, gradient.contiguous())
        if is_last_backward():
            del ctx.weights, ctx.reads, ctx.guard
        return None, None, None, None


class FusedWeights(Weights):
    """FBGEMM's own row reset covers one optimizer, on CUDA only, so we write to its tensors.

    Args:
        stack: The collection's.
        index: The table's number in that.
        tensor: This rank's rows, which may be none.
        states: FBGEMM's optimizer state for the table, by name.
        accumulator: What Adagrad's sum of squares starts from.
    """

    stack: FusedStack

    def __init__(
        self,
        stack: FusedStack,
        index: int,
        tensor: torch.Tensor,
        states: Mapping[str, torch.Tensor],
        accumulator: float,
    ) -> None:
        self.stack, self.index, self._tensor = stack, index, tensor.data
        self._states = {
            key: RowState(state.data, accumulator if key == "sum" else 0.0)
            for key, state in states.items()
            if state.shape[:1] == tensor.shape[:1] and key != "iter"
        }
        held = tensor, *(state.tensor for state in self._states.values())
        stack.storages |= {own.untyped_storage() for own in held if own.numel()}
        if accumulator and "sum" in self._states:
            self._states["sum"].tensor.fill_(accumulator)

    @property
    def learns(self) -> bool:
        return bool(self.stack.learning[self.index])

    @learns.setter
    def learns(self, value: bool) -> None:
        self.stack.learning[self.index] = value

    @property
    def tensor(self) -> torch.Tensor:
        return self._tensor

    def states(self) -> dict[str, RowState]:
        return self._states

    def state_widths(self) -> dict[str, int] | None:
        return super().state_widths() if len(self._tensor) else None

    def check(self, shape: tuple[int, int], device: torch.device) -> None:
        self.stack.wait_for_update()

    def note_load(self) -> None:
        self.stack.zero_grad()

    def optimizer_steps(self) -> int:
        return max((int(own.module.iter) for own in self.stack.kernels), default=0)

    def adopt_steps(self, steps: int) -> None:
        for own in self.stack.kernels:
            set_fused_steps(own.module, steps)

    def clear_gradient(self, rows: torch.Tensor) -> None:
        if self.stack.waiting is not None:
            self.stack.waiting.drop(self.index, rows)

    def drop_gradient(self) -> None:
        if self.stack.waiting is not None and self.stack.earliest[self.index] < NEVER:
            self.stack.waiting.drop(self.index)
            self.stack.earliest[self.index] = NEVER
            if self.stack.earliest.min() == NEVER:
                self.stack.zero_grad()


def fused_tables(
    whole: TableSet,
    maps: TableSet,
    child: ShardedEmbeddingModule,
    stores: Mapping[str, AnyStore],
    accumulators: Mapping[str, float],
    step_in_backward: bool,
) -> tuple[TableSet, FusedStack]:
    """The tables of a sharded embedding collection, and their weights.

    Args:
        whole: The tables of the unsharded collection, whose weights are carried over.
        maps: The tables of the sharded maps.
        child: TorchRec's sharded embedding collection.
        stores: By table.
        accumulators: By table, what Adagrad's sum of squares starts from.
        step_in_backward: Whether gradients are applied at once.
    """
    modules, names, ranks = list(fbgemm_modules(child)), list(whole.tables), maps.ranks
    local = {name: own for module in modules for name, own in module.tables.items()}
    # A step's lookups are in the order of FBGEMM's tables, so each module takes one run of them.
    order = {name: place for place, name in enumerate(dict.fromkeys([*local, *names]))}
    lookups = sorted(whole.outline.lookups, key=lambda lookup: order[lookup.table])
    places, kernels = np.array([order[lookup.table] for lookup in lookups]), []
    for module in modules if ranks.device.type != "meta" else ():
        first = order[next(iter(module.tables))]
        start, stop = np.searchsorted(places, [first, first + len(module.tables)]).tolist()
        kernels.append(row_kernels(maps.kernels, module, places[start:stop] - first, start))
    numbers = np.array([names.index(lookup.table) for lookup in lookups])
    dims = np.array([whole[lookup.table].config.embedding_dim for lookup in lookups])
    rows = [len(maps[name].rows) for name in names]
    waiting = None if step_in_backward else WaitingGradients(lookups, numbers, dims, rows, ranks)
    stack, tables = FusedStack(kernels, numbers, dims, waiting, ranks.device), []
    for index, (name, source) in enumerate(whole.tables.items()):
        config, dtype = source.config, data_type_to_dtype(source.config.data_type)
        nothing = torch.empty(0, config.embedding_dim, dtype=dtype, device=ranks.device)
        weights = FusedWeights(stack, index, *local.get(name, (nothing, {})), accumulators[name])
        weights.learns = source.weights.learns
        tables.append(Table(config, maps[name].mapping, weights, ranks, maps[name].owners))
        _carry_over(source, tables[-1])
    own = TableSet(tables, whole.outline, stores, lookups=lookups)
    if waiting is not None:
        waiting.shown_in = own._parameters  # which are in no state dict
    return own, stack


def _carry_over(source: Table, table: Table) -> None:
    """TorchRec initialises CPU tables anew."""
    if source.weight.is_meta:
        draw_sample(table)
    else:
        size = max(_COPIED_VALUES // table.config.embedding_dim, 1)
        given = source.weight[table.rows.start : table.rows.stop]
        for target, rows in zip(table.weight.split(size), given.split(size), strict=True):
            target.copy_(rows)
    table.zero_fallback_rows()
