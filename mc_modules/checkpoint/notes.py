"""What a checkpoint says of one parameter's state in one optimizer.

`optimizer.notes` has the fields of each `Note`, and `optimizer.state.<parameter>.<name>` each of
the state's tensors. A parameter's name gets a + for each earlier optimizer that it has.
"""

import copy
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from ..core.checkpoint import CheckpointError
from ..core.shards import Shards, shards_of
from ..tables.optimizers import nested_optimizers, tensors_in
from .model import Model
from .optimizers import Optimizers, Slot, is_zero

STATE, NOTES = "optimizer.state.", "optimizer.notes"
# These say which parameters a group has, and which kernels step them on this machine.
_NOT_SAVED = {"params", "param_names", "foreach", "fused", "capturable"}
_USUAL_STATE_DICTS = {"torch.optim.optimizer", "torchrec.optim.keyed"}
_PLAIN = Number | str | torch.Tensor | torch.dtype | np.generic | np.ndarray | None


@dataclass
class Note:
    key: str  # the parameter's
    kind: str | None  # the optimizer's; None if the checkpoint does not say
    is_fused: bool = False
    state: dict[Any, Any] = field(default_factory=dict)  # with each tensor's key in its place
    options: dict[str, Any] = field(default_factory=dict)  # those of its group
    kernel: dict[str, float] = field(default_factory=dict)  # FBGEMM's own lr and max_counter
    package: str | None = None  # that of the optimizer's class
    columns: dict[str, str] = field(default_factory=dict)  # a store's name for each tensor's key


def own_columns(state: Mapping[str, Any]) -> dict[str, str]:
    """A note's `columns` where the checkpoint does not say: a store has the states' own names."""
    return {key: name for name, key in state.items() if isinstance(key, str)}


def mapped(state: Any, change: Callable[[str, Any], Any], name: str = "") -> Any:
    """A copy of a parameter's state, with each leaf changed. They are named as by `tensors_in`."""
    if not isinstance(state, dict | list | tuple | deque) or isinstance(state, torch.Size):
        return change(name.removeprefix("."), state)
    items = state.items() if isinstance(state, dict) else enumerate(state)
    changed = {key: mapped(value, change, f"{name}.{key}") for key, value in items}
    if isinstance(state, tuple):
        return getattr(state, "_make", tuple)(changed.values())
    result = copy.copy(state)
    for key, value in changed.items():
        result[key] = value
    return result


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are saved. A function or an object is left as the optimizer was built with it."""
    return {
        name: value
        for name, value in group.items()
        if name not in _NOT_SAVED and all(isinstance(own, _PLAIN) for own in tree_leaves(value))
    }


def columns_of(model: Model, slot: Slot) -> dict[str, str]:
    """For each state of a table's rows, by its name in `slot`, what the table calls it."""
    table = next((own.table for own in model.tables if own.weight_key == slot.key), None)
    if table is None:
        return {}
    if slot.is_fused:
        by_address = {own.tensor.data_ptr(): name for name, own in table.weights.states().items()}
        return {
            name: by_address[shard.data_ptr()]
            for name, tensor in tensors_in(slot.state)
            for shard in shards_of(tensor).local.values()
        }
    by_id = {id(own.tensor): name for name, own in table.weights.states().items()}
    return {name: by_id[id(own)] for name, own in tensors_in(slot.state) if id(own) in by_id}


def describe(model: Model, optimizers: Optimizers) -> tuple[dict[str, Note], dict[str, Shards]]:
    """This rank's notes, and the tensors that they name."""
    _refuse_other_state(optimizers)
    notes, tensors, seen = {}, {}, Counter[str]()
    for slot in optimizers.slots:
        name = slot.key + "+" * seen[slot.key]
        seen[slot.key] += 1
        if not slot.is_here:
            continue
        own = {path: f"{STATE}{name}.{path}" for path, _ in tensors_in(slot.state)}
        for path, tensor in tensors_in(slot.state):
            is_sparse = type(tensor) is torch.Tensor and tensor.is_sparse
            tensors[own[path]] = slot.shards(path, tensor.to_dense() if is_sparse else tensor)
        note = notes[name] = Note(slot.key, slot.kind, slot.is_fused, mapped(slot.state, own.get))
        note.options, note.package = options_of(slot.group), slot.package
        note.columns = {own[path]: column for path, column in columns_of(model, slot).items()}
        if (kernel := slot.kernel) is not None:
            note.state["step"], note.kernel = int(kernel.iter), {"lr": kernel.get_learning_rate()}
            if hasattr(kernel, "max_counter"):
                note.kernel["max_counter"] = float(kernel.max_counter)
    return notes, tensors


def merged(notes: Sequence[Mapping[str, Note]]) -> dict[str, dict[str, Any]]:
    """`optimizer.notes`, from all ranks'."""
    return {name: vars(note) for theirs in reversed(notes) for name, note in theirs.items()}


def _refuse_other_state(optimizers: Optimizers) -> None:
    """Raise for an optimizer whose `state_dict` has more than its state and its groups."""
    spread = {id(own.optimizer) for own in optimizers.unflattened}
    held = {id(own) for slot in optimizers.slots for _, own in tensors_in(slot.state)}
    for each in optimizers.given:
        if any(is_zero(own) or id(own) in spread for own in nested_optimizers(each)):
            continue  # a trainer's wrapper would gather their state for it
        method = getattr(type(each), "state_dict", None)
        is_own = method is not None and method.__module__ not in _USUAL_STATE_DICTS
        is_own |= bool(vars(each).get("_optimizer_state_dict_post_hooks"))
        if is_own and (names := list(_other_state(each.state_dict(), held))):
            raise CheckpointError(
                f"{type(each).__name__} has state of its own that a load could not put back: "
                f"{names!s:.200}. Save its state_dict() in extra, and pass only the optimizer "
                "that it wraps, if any."
            )


def _other_state(state: Mapping[Any, Any], held: set[int]) -> Iterator[Any]:
    for name, value in state.items():
        if name in ("state", "param_groups"):
            continue
        for own in value if isinstance(value, list | tuple) else [value]:
            if isinstance(own, Mapping):
                yield from _other_state(own, held)
            elif isinstance(own, Number | torch.Tensor) and id(own) not in held:
                yield name
