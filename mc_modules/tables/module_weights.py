"""The weights of an unsharded collection, which autograd and `torch.optim` train.

Each is a parameter of its own, so it takes an op of its own, as in a plain collection.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress
from operator import attrgetter, itemgetter
from typing import TypeGuard, cast

import numpy as np
import torch
from torch import nn
from torch.nn.functional import embedding
from torch.optim import Optimizer
from torch.utils._pytree import tree_map

from ..batch.features import Outline, Reads, picked
from ..core.backends import Backend
from ..store.records import Records
from .initial_state import InitialState, initial_state
from .optimizers import (
    Known,
    call_before_steps,
    group_of,
    known_optimizers,
    state_addresses,
    state_holders,
    tensors_in,
)
from .weights import NEVER, Guarding, Revision, RowState, Weights, WeightStack, fill_rows

Holder = nn.EmbeddingBag | nn.Embedding
_Gradients = tuple[torch.Tensor | None, ...]

# Weights that no known optimizer trains, and that have not moved after this many backwards, are
# taken to have been left out of the optimizer. Their gradient, which nobody clears, holds no rows.
_MOST_STEPS_UNANSWERED = 64
_WEIGHT, _FORM = attrgetter("weight"), attrgetter("shape", "dtype")


class ModuleStack(WeightStack):
    """Those in `holders`, which their user can move or replace at any time."""

    def __init__(self, holders: nn.ModuleDict, outline: Outline) -> None:
        self.names = list(dict.fromkeys(map(itemgetter(0), outline.lookups)))
        super().__init__(len(self.names))
        self.holders, self._pooled = holders, outline.pooled
        self._table_of = [self.names.index(lookup.table) for lookup in outline.lookups]
        self.follows_lr = False  # whether a new row's optimizer state does
        self._versions = np.zeros(len(self.names), np.int64)  # at the latest backward
        self._latest = np.full(len(self.names), NEVER)  # that backward's step
        self._unanswered = np.zeros(len(self.names))  # backwards; -inf once any has been applied

    def _holders(self) -> list[Holder]:
        return picked(self.holders._modules, self.names)  # type: ignore[arg-type]

    def _parameters(self) -> list[torch.Tensor]:
        return list(map(_WEIGHT, self._holders()))

    def fingerprint(self) -> object:
        weights = self._parameters()
        addresses = [*map(id, weights), *map(torch.Tensor.data_ptr, weights)]
        states = object() if self.follows_lr else state_addresses(weights)
        return addresses, [*map(_FORM, weights)], states

    def gradients(self) -> list[torch.Tensor | None]:
        return list(map(attrgetter("grad"), self._parameters()))

    def note_backward(self, steps: np.ndarray) -> None:
        noted = steps < NEVER
        self.earliest[noted] = np.minimum(self.pending_since(), steps)[noted]
        self._versions[noted] = self._versions_of(noted)
        self._unanswered += noted & (steps != self._latest)
        self._latest[noted] = steps[noted]

    def pending_since(self) -> np.ndarray:
        waiting = self.earliest < NEVER
        if not waiting.any():
            return self.earliest
        stepped = np.flatnonzero(waiting)[self._versions_of(waiting) != self._versions[waiting]]
        self.earliest[stepped], self._unanswered[stepped] = NEVER, -math.inf
        since, weights = self.earliest.copy(), self._parameters()
        for index in np.flatnonzero(since < NEVER):
            weight, is_left_out = weights[index], self._unanswered[index] > _MOST_STEPS_UNANSWERED
            if (is_left_out and not known_optimizers(weight)) or _is_cleared(weight):
                since[index] = NEVER
        return since

    def _versions_of(self, wanted: np.ndarray) -> list[int]:
        """An optimizer's step changes them."""
        return list(map(attrgetter("_version"), compress(self._parameters(), wanted)))

    def read(self, reads: Reads, guard: Guarding | None) -> list[torch.Tensor]:
        holders = picked(self._holders(), self._table_of)
        weights = [holder.weight for holder in holders]
        rows, offsets, scales = cast(
            tuple[Sequence[torch.Tensor], ...], reads.by_lookup(self._pooled)
        )
        if reads.scales is not None:
            scales = [own.to(weight.dtype) for own, weight in zip(scales, weights, strict=True)]
        parts, bag = zip(weights, rows, offsets, scales, holders, strict=True), torch.embedding_bag
        if self._pooled:
            vectors = [bag(w, r, o, False, 0, h.sparse, s, True)[0] for w, r, o, s, h in parts]
        else:
            vectors = [_embed(weight, own, holder) for weight, own, _, _, holder in parts]
        if guard is not None:
            backward = _Backward(guard, self._parameters())
            lookups = zip(self._table_of, vectors, strict=True)
            for table, own in compress(lookups, map(attrgetter("requires_grad"), vectors)):
                own.grad_fn.register_hook(partial(backward.pass_on, table))  # type: ignore[union-attr]
        return list(map(torch.Tensor.float, vectors))


class _Backward:
    """Comes between each lookup's backward and the gradient of its table."""

    def __init__(self, guard: Guarding, parameters: Sequence[torch.Tensor]) -> None:
        self._guard = guard
        self._learning = np.array([*map(attrgetter("requires_grad"), parameters)])
        self._task: int | None = None
        self._removed: dict[int, torch.Tensor] = {}

    def pass_on(self, table: int, gradients: _Gradients, _: object) -> _Gradients | None:
        if self._task != (task := torch._C._current_graph_task_id()):
            self._removed, self._task = self._guard.admit(self._learning, waits=True), task
        return _without(gradients, self._removed[table]) if table in self._removed else None


def _without(gradients: _Gradients, rows: torch.Tensor) -> _Gradients | None:
    if gradients[0] is None:
        return None
    own = gradients[0].clone()  # a sparse one shares its values with the output's gradient
    fill_rows(own, rows, 0.0)
    return own, *gradients[1:]


def _embed(weight: torch.Tensor, rows: torch.Tensor, holder: Holder) -> torch.Tensor:
    by_frequency = holder.scale_grad_by_freq
    return embedding(rows, weight, holder.padding_idx, None, 2.0, by_frequency, holder.sparse)


def _is_cleared(weight: torch.Tensor) -> bool:
    gradient = weight.grad
    return gradient is None or not (gradient._values() if gradient.is_sparse else gradient).any()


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
    def holder(self) -> Holder:
        return cast(Holder, self.stack.holders._modules[self._name])

    @property
    def parameter(self) -> torch.Tensor:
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

    def optimizers(self) -> list[Optimizer]:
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

    def write(self, kernels: Backend, rows: torch.Tensor, records: Records) -> None:
        super().write(kernels, rows, records)
        if records.states and self._changed is not None and self.states():
            self._changed[rows] = 0

    def before_step(self, optimizer: Optimizer) -> bool:
        """At this table's first step, reset the rows that changed hands. Says if that is past."""
        if self._changed is not None:
            if all(own.optimizer() is not optimizer for own in known_optimizers(self.parameter)):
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

        def adopted(value: object) -> object:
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


def _is_of_rows(value: object, weight: torch.Tensor) -> TypeGuard[torch.Tensor]:
    """Whether a value of an optimizer's state tells of single rows, in any layout."""
    return (
        isinstance(value, torch.Tensor)
        and (value.shape[:1] == weight.shape[:1] or value.numel() >= weight.numel())
        and (value.is_sparse or value.data_ptr() != weight.data_ptr())  # not the weights themselves
    )


def _is_stateless(optimizer: Optimizer, weight: torch.Tensor) -> bool:
    return isinstance(optimizer, torch.optim.SGD) and not group_of(optimizer, weight)["momentum"]
