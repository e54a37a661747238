"""A table's weights, with their optimizer state and the gradient that has not been applied.

`Weights` is what a table needs of them. `ModuleWeights` has them in an `nn.EmbeddingBag` or an
`nn.Embedding`; the `sharding` package has them in FBGEMM's kernels.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ..core.backends import Backend, RowReset
from .row_access import gather_rows, scatter_rows, start_fill

# Weights that no known optimizer trains, and that have not moved after this many backwards, are
# taken to have been left out of the optimizer. Their gradient, which nobody clears, holds no rows.
_MOST_STEPS_UNANSWERED = 64


class RowState(NamedTuple):
    """An optimizer's state for each row, and the value that it starts from."""

    tensor: torch.Tensor
    initial: float

    def restart(self) -> None:
        """Give every row the initial value."""
        if self.initial:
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
        for name, state in self.states().items():
            if name in states:
                scatter_rows(kernels, state.tensor, rows, states[name])

    def start_clearing(self, rows: torch.Tensor) -> list[RowReset]:
        """Reset the optimizer state and the pending gradient of `rows`, skipping negative ones.

        Returns what is left for the kernels, which do it for all tables in one launch.
        """
        resets = self.start_clearing_gradient(rows)
        for tensor, initial in self.states().values():
            resets += start_fill(tensor, rows, initial)
        return resets


class ModuleWeights(Weights):
    """The weights of `holders[name]`, which their user can move or replace at any time."""

    def __init__(self, name: str, holders: nn.ModuleDict) -> None:
        self._name, self._holders = name, holders
        self.attached: list[torch.optim.Optimizer] = []
        self._earliest: int | None = None
        self._version = 0  # of the parameter, at the latest backward
        self._steps_unanswered: float = 0  # those with a backward; -inf once any has been applied
        self._latest_step: int | None = None

    @property
    def holder(self) -> Any:
        """The `nn.EmbeddingBag` or `nn.Embedding`."""
        return self._holders._modules[self._name]

    @property
    def parameter(self) -> nn.Parameter:
        own = self.holder._parameters.get("weight")  # nn.Module's attribute lookup is slow
        return self.holder.weight if own is None else own

    @property
    def address(self) -> int:
        return self.parameter.data_ptr()

    @property
    def tensor(self) -> torch.Tensor:
        return self.parameter.data

    @property
    def learns(self) -> bool:
        return self.parameter.requires_grad

    @learns.setter
    def learns(self, value: bool) -> None:
        self.holder.requires_grad_(value)

    @property
    def has_optimizer(self) -> bool:
        return bool(self._optimizers())

    def is_trained_by(self, optimizer: torch.optim.Optimizer) -> bool:
        return any(p is self.parameter for group in optimizer.param_groups for p in group["params"])

    def check(self, shape: tuple[int, int], device: torch.device) -> None:
        weight = self.parameter
        own = self.holder._parameters.get("weight")
        if weight is not own or type(weight) not in (nn.Parameter, torch.Tensor):
            raise RuntimeError(
                f"Table '{self._name}' writes to its weights in place, so they must be a plain "
                "nn.Parameter. Remove any parametrization, and shard it only with "
                "sharding.default_sharders()."
            )
        if weight.device != device or weight.shape != shape or not weight.is_contiguous():
            raise RuntimeError(
                f"Table '{self._name}' needs contiguous weights of shape {list(shape)} on its "
                f"map's device, {device}, but they are {list(weight.shape)} on {weight.device}. "
                "Move the whole collection with .to(), and shard it only with "
                "sharding.default_sharders()."
            )

    def states(self) -> dict[str, RowState]:
        weight = self.parameter
        states: dict[str, RowState] = {}
        for index, (optimizer, group) in enumerate(self._optimizers()):
            for name, value in optimizer.state.get(weight, {}).items():
                if _has_rows(value, weight):
                    key = f"{name}.{index}" if name in states else name
                    states[key] = RowState(value, _initial_value(name, group))
        return states

    def state_widths(self) -> dict[str, int] | None:
        known = [o.state.get(self.parameter) or _is_stateless(o, g) for o, g in self._optimizers()]
        return super().state_widths() if known and all(known) else None

    def note_backward(self, step: int) -> None:
        # A table's second feature has the first one's step, and asking would wait for a GPU.
        earliest = step if self._earliest == step else self.pending_since()
        self._earliest = step if earliest is None else min(earliest, step)
        self._version = self.parameter._version
        self._steps_unanswered += step != self._latest_step
        self._latest_step = step

    def pending_since(self) -> int | None:
        if self._earliest is None:
            return None
        weight = self.parameter
        if weight._version != self._version:  # an optimizer has stepped
            self._earliest, self._steps_unanswered = None, -math.inf
        if self._steps_unanswered > _MOST_STEPS_UNANSWERED and not self.has_optimizer:
            return None
        return None if self._earliest is None or _is_cleared(weight.grad) else self._earliest

    def start_clearing_gradient(self, rows: torch.Tensor) -> list[RowReset]:
        gradient = self.parameter.grad
        return [] if gradient is None else start_fill(gradient, rows, 0.0)

    def drop_gradient(self) -> None:
        for parameter in self.holder.parameters():
            parameter.grad = None

    def can_adopt_state(self, source: Weights) -> bool:
        return isinstance(source, ModuleWeights) and (
            [type(o) for o, _ in source._optimizers()] == [type(o) for o, _ in self._optimizers()]
        )

    def adopt_state(self, source: Weights) -> None:
        if not isinstance(source, ModuleWeights) or not self.can_adopt_state(source):
            return
        for (theirs, _), (ours, _) in zip(source._optimizers(), self._optimizers(), strict=True):
            for name, value in theirs.state.get(source.parameter, {}).items():
                if _has_rows(value, source.parameter):
                    value = self.tensor.new_zeros((len(self.tensor), *value.shape[1:]))
                ours.state[self.parameter][name] = copy.deepcopy(value)

    def _optimizers(self) -> list[tuple[torch.optim.Optimizer, dict[str, Any]]]:
        """Those that train this table, each with the table's parameter group."""
        weight = self.parameter
        return [
            (optimizer, group)
            for optimizer in (*self.attached, *getattr(weight, "_in_backward_optimizers", ()))
            for group in optimizer.param_groups
            if any(parameter is weight for parameter in group["params"])
        ]


def nested_optimizers(optimizer: Any) -> Iterator[Any]:
    """The optimizers inside TorchRec's wrappers, and then each wrapper that can hold state."""
    if hasattr(optimizer, "optimizers"):
        for _, inner in optimizer.optimizers:
            yield from nested_optimizers(inner)
        return
    if hasattr(optimizer, "_optimizer"):
        yield from nested_optimizers(optimizer._optimizer)
    yield optimizer


def plain_optimizers(optimizer: Any) -> Iterator[torch.optim.Optimizer]:
    """Those of `nested_optimizers` that are no wrappers."""
    return (each for each in nested_optimizers(optimizer) if not hasattr(each, "_optimizer"))


def _has_rows(value: Any, weight: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and value.shape[:1] == weight.shape[:1]


def _initial_value(name: str, group: dict[str, Any]) -> float:
    if name == "sum":  # Adagrad and row-wise Adagrad
        return float(group.get("initial_accumulator_value", 0.0))
    return float(group["lr"]) if name == "step_size" else 0.0  # Rprop


def _is_stateless(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> bool:
    return isinstance(optimizer, torch.optim.SGD) and not group["momentum"]


def _is_cleared(gradient: torch.Tensor | None) -> bool:
    return gradient is None or not (gradient._values() if gradient.is_sparse else gradient).any()
