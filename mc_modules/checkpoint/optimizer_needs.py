"""Learns what state an optimizer needs for a parameter, from a twin of it on a small one."""

import torch

from ..core.shards import shards_of
from ..core.state_dicts import CheckpointError
from ..tables.initial_state import FirstStep, first_step, twin_of
from .model import Model
from .optimizer_state import map_leaves, options_of
from .optimizers import Options, Slot, State

_SIDES = (3, 5, 7, 2, 4, 6)  # of a small parameter, whose state shows which side is which


class Needs:
    """Those of a model's optimizers. Parameters that are alike share one twin's first step."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._first_steps: dict[object, FirstStep | None] = {}

    def state(self, slot: Slot, group: Options, shape: torch.Size) -> State | None:
        """The state that `slot` would need at this `shape`, in meta tensors; None if unknown."""
        if slot.is_fused:
            state, sides = slot.state, {shards_of(self._model.state[slot.key]).shape[0]: shape[0]}
        elif (first := self._first_step(slot, group, len(shape))) is not None:
            state, sides = first.state, dict(zip(_SIDES, shape, strict=False))
        else:
            return None

        def form(_: str, value: object) -> object:
            if not torch.is_tensor(value):
                return value
            whole, dtype = shards_of(value)[:2]
            count = 1 if slot.is_fused else len(whole)
            size = [*(sides.get(side, side) for side in whole[:count]), *whole[count:]]
            return torch.empty(size, dtype=dtype, device="meta")

        return map_leaves(state, form)

    def counters(self, slot: Slot) -> Options:
        """The options that the optimizer changes, which are state, with their first values."""
        is_plain = slot.is_fused or not slot.group or slot.package in ("torch", "torchrec")
        first = None if is_plain else self._first_step(slot, {}, 2)
        return {} if first is None else first.counters

    def _first_step(self, slot: Slot, group: Options, dims: int) -> FirstStep | None:
        key = id(slot.optimizer), repr(options_of(group)), dims, slot.parameter.dtype
        if key not in self._first_steps:
            try:
                self._first_steps[key] = first_step(slot.optimizer, group, _small(slot, dims))
            except Exception:  # the optimizer's own code can raise anything
                self._first_steps[key] = None
        return self._first_steps[key]


def new_state(slot: Slot, parameter: torch.Tensor) -> State:
    """What a new optimizer like the slot's has for `parameter` before its first step."""
    return slot.state_in(twin_of(slot.optimizer, slot.group, parameter).state, parameter)


def is_eager(slot: Slot) -> bool:
    """Whether a new optimizer like the slot's has state before its first step."""
    try:
        return bool(new_state(slot, _small(slot, slot.parameter.dim())))
    except Exception as error:  # the optimizer's own code can raise anything
        raise CheckpointError(
            f"The {slot.kind} state of '{slot.key}' would have to start afresh, and another such "
            "optimizer cannot be built to see how. Build it after the load."
        ) from error


def _small(slot: Slot, dims: int) -> torch.Tensor:
    return torch.ones(_SIDES[:dims], dtype=slot.parameter.dtype, device=slot.parameter.device)
