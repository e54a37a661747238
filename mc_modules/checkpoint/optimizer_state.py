"""What a checkpoint says of one parameter's state in one optimizer.

`optimizer.notes` has the fields of each `SavedState`, and `optimizer.state.<parameter>.<name>` each
of its tensors. A parameter's name gets a + for each earlier optimizer that it has.
"""

import copy
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from ..core.shards import Shards
from ..core.state_dicts import CheckpointError
from ..tables.optimizers import nested_optimizers, tensors_in
from .model import Model
from .optimizers import Optimizers, Options, Slot, State, fused_state, is_zero
from .tensors import SavedTensors

STATE, STATE_METADATA = "optimizer.state.", "optimizer.notes"
# These say which parameters a group has, and which kernels step them on this machine.
_NOT_SAVED = {"params", "param_names", "foreach", "fused", "capturable"}
_USUAL_STATE_DICTS = {"torch.optim.optimizer", "torchrec.optim.keyed"}
_PLAIN = Number | str | torch.Tensor | torch.dtype | np.generic | np.ndarray | None
_DCP_STATE = re.compile(r"((?:.*?\.)??)state\.(.+)")
_DCP_OPTION = re.compile(r"((?:.*?\.)??)param_groups\.(.+)\.(\w+)")


@dataclass
class SavedState:
    """The names of its fields are a part of the format."""

    key: str  # the parameter's
    kind: str | None  # the optimizer's; None if the checkpoint does not say
    is_fused: bool = False
    state: State = field(default_factory=dict)  # with each tensor's key in its place
    options: Options = field(default_factory=dict)  # those of its group
    kernel: dict[str, float] = field(default_factory=dict)  # FBGEMM's own lr and max_counter
    package: str | None = None  # that of the optimizer's class
    columns: dict[str, str] | None = None  # a store's name for each tensor's key

    def column_names(self) -> dict[str, str]:
        """Where the checkpoint has no `columns`, a store has the states' own names."""
        if self.columns is not None:
            return self.columns
        return {key: name for name, key in self.state.items() if isinstance(key, str)}

    def is_of_class(self, slot: Slot) -> bool:
        """Several libraries have an AdamW."""
        return self.kind == slot.kind and self.package in (None, slot.package)

    def in_words(self) -> str:
        if names := sorted(map(str, names_in(self.state))):
            return f"{self.kind or 'other'} state {names}"
        return f"{self.kind or 'another optimizer'}, with no state"


def names_in(state: State) -> set[object]:
    """Without the step count, which FBGEMM has for a module and not for each table."""
    return {name for name, value in state.items() if name != "step" and value is not None}


def map_leaves(state: object, change: Callable[[str, object], object], name: str = "") -> Any:
    """A copy of a parameter's state, with each leaf changed. They are named as by `tensors_in`."""
    if not isinstance(state, dict | list | tuple | deque) or isinstance(state, torch.Size):
        return change(name.removeprefix("."), state)
    items = state.items() if isinstance(state, dict) else enumerate(state)
    changed = {key: map_leaves(value, change, f"{name}.{key}") for key, value in items}
    if isinstance(state, tuple):
        return getattr(state, "_make", tuple)(changed.values())
    result = copy.copy(state)
    for key, value in changed.items():
        result[key] = value
    return result


def options_of(group: Options) -> Options:
    """Those that are saved. A function or an object is left as the optimizer was built with it."""
    return {
        name: value
        for name, value in group.items()
        if name not in _NOT_SAVED and all(isinstance(own, _PLAIN) for own in tree_leaves(value))
    }


def states_to_save(
    model: Model, optimizers: Optimizers
) -> tuple[dict[str, dict[str, object]], dict[str, Shards]]:
    """This rank's part of `optimizer.notes`, and the tensors that it names."""
    _refuse_other_state(optimizers)
    fields, tensors, seen = {}, {}, Counter[str]()
    for slot in optimizers.slots:
        name = slot.key + "+" * seen[slot.key]
        seen[slot.key] += 1
        if not slot.is_here:
            continue
        keys = {}
        for path, tensor in tensors_in(slot.state):
            is_sparse = type(tensor) is torch.Tensor and tensor.is_sparse
            keys[path] = f"{STATE}{name}.{path}"
            tensors[keys[path]] = slot.shards(path, tensor.to_dense() if is_sparse else tensor)
        saved = SavedState(slot.key, slot.kind, slot.is_fused, map_leaves(slot.state, keys.get))
        saved.options, saved.package = options_of(slot.group), slot.package
        saved.columns = {keys[path]: column for path, column in slot.columns(model).items()}
        if (kernel := slot.kernel) is not None:
            saved.state["step"], saved.kernel["lr"] = int(kernel.iter), kernel.get_learning_rate()
            if hasattr(kernel, "max_counter"):
                saved.kernel["max_counter"] = float(kernel.max_counter)
        fields[name] = vars(saved)
    return fields, tensors


def _refuse_other_state(optimizers: Optimizers) -> None:
    """Raise for an optimizer whose `state_dict` has more than its state and its groups."""
    spread = {id(own.optimizer) for own in optimizers.fsdp_states}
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


def _other_state(state: Mapping[str, object], held: set[int]) -> Iterator[str]:
    for name, value in state.items():
        if name in ("state", "param_groups"):
            continue
        for own in value if isinstance(value, list | tuple) else [value]:
            if isinstance(own, Mapping):
                yield from _other_state(own, held)
            elif isinstance(own, Number | torch.Tensor) and id(own) not in held:
                yield name


def states_in_dcp(
    tensors: SavedTensors, keys: list[str], model: Model, slots: list[Slot], by_position: bool
) -> list[SavedState]:
    """What a folder of `dcp.save` has for `slots`, in the `state_dict()` of any optimizers.

    `torch.optim` numbers the parameters. That is followed, as it would be by `load_state_dict`,
    only `by_position`, and if both sides have one optimizer that does so.
    """
    names = {name: slot.key for slot in slots for name in slot.names}
    states = [(match, key) for key in keys if (match := _DCP_STATE.fullmatch(key))]
    numbered = {match[1] for match, _ in states if match[2].partition(".")[0].isdigit()}
    plain = [slot for slot in slots if slot.position >= 0]
    if by_position and len(numbered) == len({id(slot.optimizer) for slot in plain}) == 1:
        names |= {str(slot.position): slot.key for slot in plain}
    found: dict[
        tuple[str, str], SavedState
    ] = {}  # by the optimizer's prefix and the parameter's key
    for match, key in states:
        rest = model.own_name(match[2])
        heads = (rest[:at] for at in range(len(rest), 0, -1) if rest[at : at + 1] == ".")
        if (head := next((own for own in heads if own in names), None)) is not None:
            saved = found.setdefault((match[1], names[head]), SavedState(names[head], None))
            saved.state[rest[len(head) + 1 :]] = tensors.key_or_value(key)
    for saved in found.values():
        if any(name.endswith(("momentum1", "stateless")) for name in saved.state):
            saved.is_fused, saved.state = True, fused_state(saved.state)
    groups: dict[tuple[str, str], Options] = defaultdict(dict)
    for key in keys:
        if match := _DCP_OPTION.fullmatch(key):
            groups[match[1], match[2]][match[3]] = tensors.value(key)
    for (prefix, name), group in groups.items():
        for member in (model.own_name(str(own)) for own in group.get("params", [name])):
            if key := names.get(member, ""):
                found.setdefault((prefix, key), SavedState(key, None)).options = options_of(group)
    return list(found.values())
