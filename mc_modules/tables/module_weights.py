"""An unsharded table's weights, with the state that its optimizers keep for each row."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map

from ..core.backends import Backend
from .initial_state import InitialState, initial_state
from .module_stack import ModuleStack
from .optimizers import (
    Known,
    call_before_steps,
    group_of,
    known_optimizers,
    state_holders,
    tensors_in,
)
from .row_access import fill_rows
from .weights import Revision, RowState, Weights


class ModuleWeights(Weights):
    """The weights of one table of a `stack`."""

    stack: ModuleStack

    def __init__(self, stack: ModuleStack, name: str) -> None:
        self.stack, self.index, self._name = stack, stack.names.index(name), name
        self._initial: dict[Known, InitialState] = {}  # by the optimizer that holds the state
        # Until an optimizer steps, state that is older than the map can still be loaded into it.
        self._has_stepped = False
        self._changed: torch.Tensor | None = None  # the rows that have changed hands meanwhile

    @property
    def holder(self) -> Any:
        """The `nn.EmbeddingBag` or `nn.Embedding`."""
        return self.stack.holders._modules[self._name]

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

    def fills(self) -> list[tuple[torch.Tensor, float]]:
        if self._has_stepped:
            return super().fills()
        device = self.tensor.device
        if self._changed is None or self._changed.device != device:
            new = torch.zeros(len(self.tensor), dtype=torch.uint8, device=device)
            self._mark_in(new if self._changed is None else self._changed.to(device))
            call_before_steps(self)
        return [*super().fills(), (self._changed, 1)]  # type: ignore[list-item]

    def _mark_in(self, changed: torch.Tensor | None, has_stepped: bool = False) -> None:
        self._changed, self._has_stepped = changed, has_stepped
        Revision.advance()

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
        if self.has_copies:  # few optimizers do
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
            self._mark_in(None, has_stepped=True)
        return True

    def note_load(self) -> None:
        self._mark_in(None)

    def clear_gradient(self, rows: torch.Tensor) -> None:
        if self.parameter.grad is not None:
            fill_rows(self.parameter.grad, rows, 0.0)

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

    def optimizer_steps(self) -> int:
        states = (own.state.get(self.parameter, {}) for own in self.optimizers())
        return max((int(state.get("step", 0)) for state in states), default=0)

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
        self.has_copies |= None in values.values()
        self.stack.follows_lr |= lr is not None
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
