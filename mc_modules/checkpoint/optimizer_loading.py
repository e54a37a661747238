"""Gives optimizers the state and the options that a `Matching` has chosen."""

from collections.abc import Iterable
from typing import Any

import torch

from ..core.shards import Shards, shards_of
from ..tables.initial_state import ABSENT, twin_of
from ..tables.optimizers import set_fused_steps, tensors_in
from .model import Model, PlacedTable
from .notes import columns_of, mapped
from .optimizer_matching import Choice, Matching
from .optimizers import Optimizers, Slot


def prepare(model: Model, matching: Matching) -> list[tuple[str, Shards]]:
    """Restart or shape all state. Returns the tensors to read into, with their saved keys.

    The rows of a table that has another size are left to `saved_columns`.
    """
    targets = []
    for slot, choice in matching.choices.items():
        if not slot.is_here:
            continue
        if not choice.state:
            _restart(model, slot, choice)
        elif not slot.is_fused:
            _shape(slot, choice, matching.saved_form(slot).shape)
        by_id = columns_of(model, slot) if slot.key in matching.resized else {}
        targets += [
            (choice.tensors[name][0], slot.shards(name, tensor))
            for name, tensor in tensors_in(slot.state)
            if name in choice.tensors and name not in by_id
        ]
    return targets


def saved_columns(model: Model, matching: Matching, placed: PlacedTable) -> dict[str, str]:
    """After `prepare`, the saved key of each state of a table's rows that has one."""
    return {
        column: choice.tensors[name][0]
        for slot, choice in matching.choices.items()
        if slot.key == placed.weight_key
        for name, column in columns_of(model, slot).items()
        if name in choice.tensors
    }


def stored_columns(
    model: Model, matching: Matching, placed: PlacedTable, saved: Iterable[str]
) -> dict[str, str]:
    """After `prepare`, which of the `saved` states of stored rows each of a table's is.

    With no optimizer they stay as they are, for one that is built later.
    """
    choices = [own for slot, own in matching.choices.items() if slot.key == placed.weight_key]
    if not choices:
        return {name: name for name in saved if matching.takes_state}
    names = {key: name for own in choices if own.note for key, name in own.note.columns.items()}
    keys = saved_columns(model, matching, placed)
    columns = {column: names.get(key, "") for column, key in keys.items()}
    return columns if set(saved).issuperset(columns.values()) else {}


def finish(optimizers: Optimizers, matching: Matching) -> None:
    """Set the options and the step counts. Every rank calls it, once the tensors have been read."""
    for own in optimizers.unflattened:
        own.write_back()
    for own in optimizers.given:
        getattr(own, "post_load_state_dict", lambda: None)()
    for group, options in matching.groups:
        for name, value in options.items():
            if value is ABSENT:
                group.pop(name, None)
            elif isinstance(old := group.get(name), torch.Tensor):
                group[name] = torch.as_tensor(value, dtype=old.dtype, device=old.device).clone()
            else:
                group[name] = value
    for kernel, steps in matching.steps:
        set_fused_steps(kernel, steps)
    for slot, choice in matching.choices.items():
        if slot.kernel is not None and choice.note is not None:
            _set_kernel(slot, choice.note.kernel, choice.options.get("lr"))


def _restart(model: Model, slot: Slot, choice: Choice) -> None:
    if not slot.is_fused:
        slot.assign({})
        if choice.is_eager:
            own = torch.ones(2, 2) if slot.parameter is None else slot.parameter
            slot.assign(slot.state_in(twin_of(slot.optimizer, slot.group, own).state, own))
        return
    for _, tensor in tensors_in(slot.state):
        for shard in shards_of(tensor).local.values():
            shard.zero_()
    for placed in model.tables:
        if placed.weight_key == slot.key:
            for state in placed.table.weights.states().values():
                state.restart()


def _shape(slot: Slot, choice: Choice, was: torch.Size) -> None:
    """Give an optimizer the form of state that was saved for a parameter of the shape `was`."""
    old, parameter = dict(tensors_in(slot.state)), slot.parameter
    steps_on_device = any(map(slot.group.get, ("capturable", "fused")))

    def made(name: str, value: Any) -> Any:
        is_on_host = not slot.group or (name == "step" and not steps_on_device)
        device = "cpu" if is_on_host else parameter.device
        if name not in choice.tensors:
            return value.to(device) if isinstance(value, torch.Tensor) else value
        shape, dtype = choice.tensors[name][1].shape, choice.tensors[name][1].dtype
        if slot.group and shape and shape[:1] == was[:1]:  # this rank may have other rows
            shape = parameter.shape if shape == was else parameter.shape[:1] + shape[1:]
        own = old.get(name)
        if own is not None and (own.shape, own.dtype, own.is_sparse) == (shape, dtype, False):
            return own
        if not shape or not slot.group:
            return torch.zeros(shape, dtype=dtype, device=device)
        if shape == parameter.shape:
            return torch.zeros_like(parameter, dtype=dtype)
        return parameter.new_zeros(shape, dtype=dtype)

    slot.assign(mapped(choice.state, made))


def _set_kernel(slot: Slot, saved: dict[str, float], rate: float | None) -> None:
    if "max_counter" in saved and hasattr(slot.kernel, "max_counter"):
        slot.kernel.max_counter.fill_(saved["max_counter"])
    if rate is not None:  # FBGEMM hears of a scheduler's change only at its optimizer's next call
        own = slot.group["lr"]
        slot.kernel.set_learning_rate(float(saved.get("lr", own) if own == rate else own))
