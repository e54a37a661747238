"""A rank's rows of one table in FBGEMM's tensors, and the gradients that wait for a step."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from mc_modules.batch.features import Batch, bag_offsets
from mc_modules.batch.pooling import sum_bags
from mc_modules.core.backends import RowReset
from mc_modules.tables.weights import RowState, Weights

from ..exchange.segments import ROW_BITS, repeat


class _Sums(NamedTuple):
    keys: torch.Tensor  # int64[n], ascending: the table's number << ROW_BITS | the row
    gradients: torch.Tensor  # [n, width]


class PendingGradients:
    """The gradients of a collection's tables, summed by row. Tables of one width share tensors."""

    def __init__(self, dims: Mapping[str, int]) -> None:
        self._dims = dims
        self._firsts = {name: number << ROW_BITS for number, name in enumerate(dims)}
        self._by_width: dict[int, _Sums] = {}

    def add(self, reads: Batch, gradients: torch.Tensor) -> None:
        """Add the [bags, width] `gradients` of some bags of rows. It waits for the device."""
        width, firsts = gradients.shape[1], [self._firsts[x.table] for x in reads.lookups]
        keys = reads.ids + repeat(np.array(firsts), np.array(reads.sizes), gradients.device)
        old = self._by_width.get(width) or _Sums(keys[:0], gradients[:0])
        keys, slots = torch.cat([old.keys, keys]).unique(return_inverse=True)
        with torch.enable_grad():  # this backward adds in a fixed order on any device
            rows = gradients.new_zeros((len(keys), width), requires_grad=True)
            bags = sum_bags(rows, slots[len(old.keys) :], bag_offsets(reads.lengths), reads.scales)
            (totals,) = torch.autograd.grad(bags, rows, gradients)
        totals[slots[: len(old.keys)]] += old.gradients
        self._by_width[width] = _Sums(keys, totals)

    def take(self) -> Iterator[tuple[dict[str, torch.Tensor], torch.Tensor]]:
        """For each width, each table's rows and the gradient of all of those. Forgets them."""
        pending, self._by_width = self._by_width, {}
        for width, (keys, gradients) in pending.items():
            names = [name for name, dim in self._dims.items() if dim == width]
            starts = torch.searchsorted(keys, keys.new_tensor([self._firsts[n] for n in names]))
            rows = (keys & ((1 << ROW_BITS) - 1)).tensor_split(starts.tolist()[1:])
            yield dict(zip(names, rows, strict=True)), gradients

    def clearing(self, name: str, rows: torch.Tensor) -> list[RowReset]:
        """What zeroes the gradient of some rows of a table, skipping negative ones."""
        if (own := self._by_width.get(self._dims[name])) is None or not len(own.keys):
            return []
        wanted = rows + self._firsts[name]
        slots = torch.searchsorted(own.keys, wanted).clamp_(max=len(own.keys) - 1)
        return [RowReset(own.gradients, slots.masked_fill_(own.keys[slots] != wanted, -1), 0.0)]

    def drop_all(self) -> None:
        self._by_width = {}

    def drop(self, name: str) -> None:
        """Forget the gradient of a table."""
        if (own := self._by_width.pop(self._dims[name], None)) is not None:
            others = own.keys >> ROW_BITS != self._firsts[name] >> ROW_BITS
            self._by_width[self._dims[name]] = _Sums(own.keys[others], own.gradients[others])


class FusedWeights(Weights):
    """FBGEMM's own row reset covers one optimizer, on CUDA only, so we write to its tensors.

    Args:
        name: The table's.
        tensor: This rank's rows, which may be none.
        states: FBGEMM's optimizer state for the table, by name.
        accumulator: What Adagrad's sum of squares starts from.
        pending: The collection's.
    """

    def __init__(
        self,
        name: str,
        tensor: torch.Tensor,
        states: Mapping[str, torch.Tensor],
        accumulator: float,
        pending: PendingGradients,
    ) -> None:
        self._name, self._tensor, self._pending = name, tensor.data, pending
        self._states = {
            key: RowState(state.data, accumulator if key == "sum" else 0.0)
            for key, state in states.items()
            if state.shape[:1] == tensor.shape[:1] and key != "iter"
        }
        if accumulator and "sum" in self._states:
            self._states["sum"].tensor.fill_(accumulator)
        self.learns = True
        self._earliest: int | None = None

    @property
    def tensor(self) -> torch.Tensor:
        return self._tensor

    def states(self) -> dict[str, RowState]:
        return self._states

    def state_widths(self) -> dict[str, int] | None:
        return super().state_widths() if len(self._tensor) else None

    def note_backward(self, step: int) -> None:
        self._earliest = step if self._earliest is None else min(self._earliest, step)

    def pending_since(self) -> int | None:
        return self._earliest

    def start_clearing_gradient(self, rows: torch.Tensor) -> list[RowReset]:
        return self._pending.clearing(self._name, rows)

    def drop_gradient(self) -> None:
        self._earliest = None
        self._pending.drop(self._name)
