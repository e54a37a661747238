"""A table's weights, with their optimizer state and the gradient that has not been applied.

`Weights` is what a table needs of them. `ModuleWeights` has them in an `nn.EmbeddingBag` or an
`nn.Embedding`; the `sharding` package has them in FBGEMM's kernels.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import torch

from ..core.backends import Backend, RowReset
from .row_access import gather_rows, scatter_rows, start_fill


class RowState(NamedTuple):
    """An optimizer's state for each row, and what it starts from: a number, or the weights."""

    tensor: torch.Tensor
    initial: float | torch.Tensor

    def restart(self) -> None:
        """Give every row the initial value."""
        if isinstance(self.initial, torch.Tensor):
            self.tensor.data.copy_(self.initial)
        elif self.initial:
            self.tensor.fill_(self.initial)
        else:
            self.tensor.zero_()  # a sparse tensor has no fill_


class Weights(ABC):
    """The rows that this rank holds, counted from its first."""

    learns: bool  # false for a frozen table, whose rows take no gradient

    @property
    @abstractmethod
    def tensor(self) -> torch.Tensor:
        """[rows, dim]. Writes to it do not trip autograd's version check."""

    @abstractmethod
    def states(self) -> dict[str, RowState]:
        """The optimizer state that exists now, by the names that `torch.optim` uses."""

    @abstractmethod
    def note_backward(self, step: int) -> None:
        """Record that the rows read in the map's call number `step` are getting a gradient."""

    @abstractmethod
    def pending_since(self) -> int | None:
        """The earliest step whose gradient has not been applied or dropped. Equal on all ranks."""

    @abstractmethod
    def start_clearing_gradient(self, rows: torch.Tensor) -> list[RowReset]:
        """Forget the pending gradient of `rows`. Returns what is left for the kernels to do."""

    @abstractmethod
    def drop_gradient(self) -> None:
        """Forget all of the pending gradient."""

    @property
    def address(self) -> int:
        """Where the rows are in memory; 0 on the meta device, or if there are none."""
        return self.tensor.data_ptr()

    @property
    def has_optimizer(self) -> bool:
        """Whether the optimizer that trains these weights is known."""
        return True

    def is_same(self, other: "Weights") -> bool:
        """Whether both are the same rows in memory, or will be once they leave the meta device."""
        return self.tensor.untyped_storage() is other.tensor.untyped_storage() and (
            self.tensor.storage_offset() == other.tensor.storage_offset()
        )

    def state_widths(self) -> dict[str, int] | None:
        """Each state's values per row, in order of name; None while more may come."""
        states = sorted(self.states().items())
        return {name: math.prod(state.tensor.shape[1:]) for name, state in states}

    def check(self, shape: tuple[int, int], device: torch.device) -> None:  # noqa: B027
        """Refuse weights that the kernels cannot write as a `shape` on `device`."""

    def note_load(self) -> None:  # noqa: B027
        """The table's contents have been replaced."""

    def can_adopt_state(self, source: "Weights") -> bool:
        """Whether `adopt_state` would give these weights optimizer state like `source`'s."""
        return False

    def adopt_state(self, source: "Weights") -> None:  # noqa: B027
        """Take over step counts, and create the row state that an optimizer makes lazily."""

    def read(
        self, kernels: Backend, rows: torch.Tensor
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """Copies of the vectors of `rows`, and of their optimizer state."""
        states = {name: gather_rows(kernels, s.tensor, rows) for name, s in self.states().items()}
        return kernels.gather_rows(self.tensor, rows), states

    def write(
        self,
        kernels: Backend,
        rows: torch.Tensor,
        vectors: torch.Tensor,
        states: Mapping[str, torch.Tensor],
    ) -> None:
        """Set the vectors of freshly cleared `rows`, and what is given of their state."""
        scatter_rows(kernels, self.tensor, rows, vectors)
        self.copy_to_states(rows)
        for name, state in self.states().items():
            if name in states:
                scatter_rows(kernels, state.tensor, rows, states[name])

    def start_clearing(self, rows: torch.Tensor) -> list[RowReset]:
        """Reset the optimizer state and the pending gradient of `rows`, skipping negative ones.

        Returns what is left for the kernels, which do it for all tables in one launch.
        """
        resets = self.start_clearing_gradient(rows)
        for tensor, initial in self.states().values():
            resets += start_fill(
                tensor, rows, 0.0 if isinstance(initial, torch.Tensor) else initial
            )
        return resets

    def copy_to_states(self, rows: torch.Tensor) -> None:
        """Give the new vectors of `rows` to the states that start as the weights."""
        for tensor, initial in self.states().values():
            if isinstance(initial, torch.Tensor):
                own = rows[rows >= 0]
                tensor.data[own.to(tensor.device)] = initial[own].to(tensor)
