"""Weights, with their optimizer state and the gradient that has not been applied.

`Weights` is what one table needs of them, and `WeightStack` what a step needs of a collection's.
Unsharded they are in `nn.EmbeddingBag`s or `nn.Embedding`s, and sharded in FBGEMM's modules.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch

from ..batch.features import Reads
from ..core.backends import Backend
from ..store.records import Records, state_dtype

NEVER = 1 << 62  # in place of a step


class Revision:
    """Counts, for all tables, the rare changes that a stack's fingerprint would not show."""

    latest = object()

    @classmethod
    def advance(cls) -> None:
        cls.latest = object()


@dataclass
class Removal:
    """A link in the chain of a collection's removals. A backward follows it from its forward's."""

    later: "tuple[int, torch.Tensor, Removal] | None" = None  # a table, its rows, and the next

    def since(self) -> dict[int, torch.Tensor]:
        """By table, the rows whose ids have been removed after this link was the latest."""
        parts: dict[int, list[torch.Tensor]] = {}
        link = self
        while link.later is not None:
            table, rows, link = link.later
            parts.setdefault(table, []).append(rows)
        return {table: torch.cat(own) for table, own in parts.items()}


class Guarding(Protocol):
    def admit(self, learning: np.ndarray, waits: bool) -> dict[int, torch.Tensor]:
        """See `lookup.Guard`."""


class WeightStack(ABC):
    """Those of all of a collection's tables. Its arrays have an entry for each table."""

    def __init__(self, tables: int) -> None:
        self.earliest = np.full(tables, NEVER)
        self.removal = Removal()  # the latest link

    @abstractmethod
    def read(self, reads: Reads, guard: Guarding | None) -> list[torch.Tensor]:
        """The vectors of some rows: each lookup's, or one flat tensor if `reads` has places.

        With a `guard` they take a gradient, which that must admit before any table gets it.
        """

    def fingerprint(self) -> object:
        """Differs once a weight or an optimizer's state has been moved or replaced."""
        return None

    def gradients(self) -> list[torch.Tensor | None]:
        """Each parameter's `grad`, where autograd keeps them."""
        return []

    def note_backward(self, steps: np.ndarray) -> None:
        """Record that the rows read in these calls of the maps are getting a gradient."""
        self.earliest = np.minimum(self.earliest, steps)

    def pending_since(self) -> np.ndarray:
        """The earliest step whose gradient has not been applied or dropped. Equal on all ranks."""
        return self.earliest

    def recount(self) -> None:  # noqa: B027
        """Every rank calls it after some of the waiting gradient may have been dropped."""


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

    stack: WeightStack
    index: int  # of the table in it
    has_copies = False  # whether a state starts as the weights, as far as `states` has seen
    learns: bool  # false for a frozen table, whose rows take no gradient

    @property
    @abstractmethod
    def tensor(self) -> torch.Tensor:
        """[rows, dim]. Writes to it do not trip autograd's version check."""

    @abstractmethod
    def states(self) -> dict[str, RowState]:
        """The optimizer state that exists now, by the names that `torch.optim` uses."""

    @abstractmethod
    def clear_gradient(self, rows: torch.Tensor) -> None:
        """Forget the pending gradient of `rows`."""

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
        """`widths_now`; None while more states may come."""
        return self.widths_now()

    def widths_now(self) -> dict[str, int]:
        """Each state's values per row, in order of name."""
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

    def optimizer_steps(self) -> int:
        """The optimizer's count of steps, by which Adam corrects its moments; 0 if none is here."""
        return 0

    def adopt_steps(self, steps: int) -> None:  # noqa: B027
        """Set that count, where it is not a part of the state that `adopt_state` takes."""

    def read(
        self, kernels: Backend, rows: torch.Tensor
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """Copies of the vectors of `rows`, and of their optimizer state."""
        states = {name: _gather_rows(kernels, s.tensor, rows) for name, s in self.states().items()}
        return kernels.gather_rows(self.tensor, rows), states

    def write(self, kernels: Backend, rows: torch.Tensor, records: Records) -> None:
        """Set the vectors of freshly cleared `rows`, and what is given of their state."""
        scatter_rows(kernels, self.tensor, rows, records.vectors)
        self.copy_to_states(rows)
        for name, state in self.states().items():
            if name in records.states:
                scatter_rows(kernels, state.tensor, rows, records.states[name])

    def with_states(self, records: Records, widths: Mapping[str, int]) -> Records:
        """Records that have no optimizer state, with a new row's, or zeros if that is unknown."""
        known, wide = self.states(), records.vectors.to(state_dtype(records.vectors.dtype))
        starts = {name: known[name].initial if name in known else 0.0 for name in widths}
        states = {
            name: wide
            if torch.is_tensor(first)
            else wide.new_full((len(wide), widths[name]), first)
            for name, first in starts.items()
        }
        return records._replace(states=states)

    def fills(self) -> list[tuple[torch.Tensor, float]]:
        """The tensors beside the weights in which a new id's row gets a number, with that."""
        states = self.states().values()
        return [(own, 0.0 if isinstance(first, torch.Tensor) else first) for own, first in states]

    def wipe(self, rows: torch.Tensor) -> None:
        """Zero `rows`, whose ids have been removed, and keep any backward under way from them."""
        latest, self.stack.removal = self.stack.removal, Removal()
        latest.later = self.index, rows, self.stack.removal
        self.clear_gradient(rows)
        for tensor, value in [(self.tensor, 0.0), *self.fills()]:
            fill_rows(tensor, rows, value)

    def copy_to_states(self, rows: torch.Tensor) -> None:
        """Give the new vectors of `rows` to the states that start as the weights."""
        for tensor, initial in self.states().values() if self.has_copies else ():
            if isinstance(initial, torch.Tensor):
                own = rows[rows >= 0]
                tensor.data[own.to(tensor.device)] = initial[own].to(tensor)


def suits_kernels(tensor: torch.Tensor, device: torch.device) -> bool:
    """Whether they can take it. Any other that autograd or an optimizer leaves needs PyTorch."""
    is_dense = type(tensor) is torch.Tensor and not tensor.is_sparse
    return is_dense and tensor.device == device and tensor.is_contiguous()


def fill_rows(tensor: torch.Tensor, rows: torch.Tensor, value: float) -> None:
    """`tensor[rows] = value`, skipping negative rows."""
    if tensor.is_sparse:
        tensor._values()[torch.isin(tensor._indices()[0], rows)] = value
    else:
        tensor.data[rows[rows >= 0].to(tensor.device)] = value


def _gather_rows(kernels: Backend, tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """`tensor[rows]`, as [rows, width]."""
    if tensor.is_sparse:
        values = tensor.coalesce().index_select(0, rows).to_dense()
    elif suits_kernels(tensor, rows.device):
        values = kernels.gather_rows(tensor, rows)
    else:
        values = tensor[rows.to(tensor.device)]
    return values.reshape(len(rows), -1)


def scatter_rows(
    kernels: Backend, tensor: torch.Tensor, rows: torch.Tensor, values: torch.Tensor
) -> None:
    """`tensor[rows] = values`. A sparse tensor's rows must have been zeroed."""
    values = values.to(tensor.device, tensor.dtype).view(len(rows), *tensor.shape[1:])
    if tensor.is_sparse:
        tensor.add_(
            torch.sparse_coo_tensor(rows[None], values, tensor.shape, check_invariants=True)
        )
    elif suits_kernels(tensor, rows.device):
        kernels.scatter_rows(tensor, rows, values)
    else:
        tensor.data[rows.to(tensor.device)] = values
