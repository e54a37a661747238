"""An unsharded table's weights, with the state that its optimizers keep for each row."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map

from ..core.backends import Backend, RowReset
from .initial_state import InitialState, initial_state
from .optimizers import (
    Known,
    call_before_steps,
    group_of,
    known_optimizers,
    state_holders,
    tensors_in,
)
from .row_access import fill_rows, start_fill
from .weights import RowState, Weights

# Weights that no known optimizer trains, and that have not moved after this many backwards, are
# taken to have been left out of the optimizer. Their gradient, which nobody clears, holds no rows.
_MOST_STEPS_UNANSWERED = 64


class ModuleWeights(Weights):
    """The weights of `holders[name]`, which their user can move or replace at any time."""

    def __init__(self, name: str, holders: nn.ModuleDict) -> None:
        self._name, self._holders = name, holders
        self._initial: dict[Known, InitialState] = {}  # by the optimizer that holds the state
        # Until an optimizer steps, state that is older than the map can still be loaded into it.
        self._has_stepped = False
        self._changed: torch.Tensor | None = None  # the rows that have changed hands meanwhile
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
        return bool(known_optimizers(self.parameter))

    def optimizers(self) -> list[Any]:
        """Those that train this table and hold their own state, the oldest first."""
        return [known.optimizer() for known in state_holders(self.parameter)]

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
        for index, holder in enumerate(state_holders(weight)):
            own = tensors_in(holder.optimizer().state.get(weight, {}))
            if tensors := {name: value for name, value in own if _is_of_rows(value, weight)}:
                starts = self._starts(holder, tensors)
                for name, tensor in tensors.items():
                    key, start = f"{name}.{index}" if name in states else name, starts[name]
                    states[key] = RowState(tensor, weight.data if start is None else start)
        return states

    def state_widths(self) -> dict[str, int] | None:
        weight = self.parameter
        known = [o.state.get(weight) or _is_stateless(o, weight) for o in self.optimizers()]
        return super().state_widths() if known and all(known) else None

    def start_clearing(self, rows: torch.Tensor) -> list[RowReset]:
        resets = super().start_clearing(rows)
        if self._has_stepped:
            return resets
        if self._changed is None:
            self._changed = rows.new_zeros(len(self.tensor), dtype=torch.uint8)
            call_before_steps(self)
        self._changed = self._changed.to(rows.device)
        return [*resets, RowReset(self._changed, rows, 1)]

    def write(
        self,
        kernels: Backend,
        rows: torch.Tensor,
        vectors: torch.Tensor,
        states: Mapping[str, torch.Tensor],
    ) -> None:
        super().write(kernels, rows, vectors, states)
        if states and self._changed is not None and self.states():
            self._changed[rows] = 0

    def copy_to_states(self, rows: torch.Tensor) -> None:
        if any(None in own.values.values() for own in self._initial.values()):  # few optimizers do
            super().copy_to_states(rows)

    def before_step(self, optimizer: Any) -> bool:
        """At this table's first step, reset the rows that changed hands. Says if that is past."""
        if self._changed is not None:
            if not any(
                known.optimizer() is optimizer for known in known_optimizers(self.parameter)
            ):
                return False
            rows = self._changed.nonzero().view(-1).to(self.tensor.device)
            for tensor, initial in self.states().values():
                fill_rows(tensor, rows, 0.0 if isinstance(initial, torch.Tensor) else initial)
            self.copy_to_states(rows)
            self._has_stepped, self._changed = True, None
        return True

    def note_load(self) -> None:
        self._has_stepped, self._changed = False, None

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
            list(map(type, source.optimizers())) == list(map(type, self.optimizers()))
        )

    def adopt_state(self, source: Weights) -> None:
        if not isinstance(source, ModuleWeights) or not self.can_adopt_state(source):
            return

        def adopted(value: Any) -> Any:
            if _is_of_rows(value, source.parameter):
                return self.tensor.new_zeros((len(self.tensor), *value.shape[1:]))
            return copy.deepcopy(value)

        for theirs, ours in zip(source.optimizers(), self.optimizers(), strict=True):
            if state := theirs.state.get(source.parameter):
                ours.state[self.parameter].update(tree_map(adopted, state))

    def _starts(self, holder: Known, states: Mapping[str, torch.Tensor]) -> dict[str, float | None]:
        """What each of an optimizer's `states` starts from. Raises if that cannot be told."""
        weight, optimizer = self.parameter, holder.optimizer()
        values, lr = self._initial.get(holder) or InitialState({})
        if states.keys() <= values.keys() and (
            lr is None or lr == group_of(optimizer, weight)["lr"]
        ):
            return values
        by_row = [name for name, state in states.items() if state.shape[:1] == weight.shape[:1]]
        (values, lr), failure = initial_state(holder, weight, self.holder.sparse, by_row)
        if unknown := [name for name in states if name not in values]:
            raise RuntimeError(
                f"Table '{self._name}' cannot give a new id the state {unknown} of "
                f"{type(optimizer).__name__}. It can if it can build another such optimizer, and "
                "each state has a line for each row, which starts as one number or as a copy of "
                "the weights. Train the table with such an optimizer, as Adagrad is."
            ) from failure
        self._initial = {k: v for k, v in self._initial.items() if k.optimizer() is not None}
        self._initial[holder] = InitialState(values, lr)
        return values


def _is_of_rows(value: Any, weight: torch.Tensor) -> bool:
    """Whether a value of an optimizer's state tells of single rows, in any layout."""
    return (
        isinstance(value, torch.Tensor)
        and (value.shape[:1] == weight.shape[:1] or value.numel() >= weight.numel())
        and (value.is_sparse or value.data_ptr() != weight.data_ptr())  # not the weights themselves
    )


def _is_stateless(optimizer: Any, weight: torch.Tensor) -> bool:
    return isinstance(optimizer, torch.optim.SGD) and not group_of(optimizer, weight)["momentum"]


def _is_cleared(gradient: torch.Tensor | None) -> bool:
    return gradient is None or not (gradient._values() if gradient.is_sparse else gradient).any()
