"""Decides what each of a model's optimizers takes from a checkpoint, and then has it do so."""

import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..core.checkpoint import CheckpointError
from ..tables.weights import RowState
from .model import Model, is_sharded, shape_of
from .optimizers import FUSED, NOTES, Slot, without_bookkeeping
from .tensor_reader import SavedTensors

# FBGEMM's names for the state that `torch.optim` calls otherwise.
_FBGEMM_NAMES = {"sum": "momentum1", "exp_avg": "momentum1", "exp_avg_sq": "momentum2"}


def _role(name: str) -> str:
    """Equal for one state in a fused optimizer, where it is `<table>.<name>`, and in another."""
    return _FBGEMM_NAMES.get(name, name.rpartition(".")[2])


def _has_rows(value: Any) -> bool:
    return is_sharded(value) or (isinstance(value, torch.Tensor) and value.dim() > 0)


class OptimizerLoad:
    """Building it changes nothing. It raises if an optimizer that the caller gave does not fit."""

    def __init__(self, model: Model, slots: list[Slot], saved: SavedTensors, stock: bool) -> None:
        self._saved, self._is_stock = saved, stock
        self._notes: dict[str, Any] = {} if stock else saved.value(NOTES)
        self._tables = {placed.weight_key for placed in model.tables}
        self._keys = {
            match[1]: key
            for key in saved.entries
            if (match := re.search(r"(?:^|\.)state\.(.+)", key))
        }
        self._optimizers = {id(s.optimizer) for s in slots if s.names[-1].isdigit()}
        self._slots: list[tuple[Slot, dict[str, str]]] = []
        self._unfit: list[str] = []
        for slot in slots:
            keys = self._keys_of(slot)
            if (reason := self._misfit(slot, keys)) is None:
                self._slots.append((slot, keys))
            elif slot.is_given:
                raise CheckpointError(
                    f"The optimizer of '{slot.key}' does not fit the checkpoint: {reason}. Build "
                    "it as it was saved, or load without it to start it afresh."
                )
            else:
                self._unfit.append(slot.key)

    def warn(self) -> None:
        if self._unfit:
            warnings.warn(
                f"The checkpoint has no state that fits the optimizer of {self._unfit}, so none "
                "was loaded. A managed table's starts afresh.",
                RuntimeWarning,
                stacklevel=3,
            )

    def prepare(self) -> dict[str, Any]:
        """Create the state that an optimizer makes lazily, and set its options and step count.

        Returns the tensors to read into, by their saved keys, but for those of tables' rows.
        """
        targets = {}
        for slot, keys in self._slots:
            if self._takes_whole(slot, keys):
                self._shape_state(slot, keys)
            for name, value in slot.state.items():
                key, is_of_rows = self._counterpart(name, keys), _has_rows(value)
                if (
                    key
                    and isinstance(value, torch.Tensor)
                    and not (is_of_rows and self._is_table(slot))
                ):
                    targets[key] = value
            self._set_options(slot)
        return targets

    def row_states(self, weight_key: str, states: Mapping[str, RowState]) -> dict[str, str]:
        """The saved key of each of a table's `states`, whichever of its optimizers has it."""
        found = {}
        for slot, keys in self._slots:
            if slot.weight_key == weight_key:
                own = {id(value): name for name, value in slot.state.items()}
                for name, state in states.items():
                    known_as = name if slot.is_fused else own.get(id(state.tensor))
                    if key := known_as and self._counterpart(known_as, keys):
                        found[name] = key
        return found

    def _is_table(self, slot: Slot) -> bool:
        return slot.weight_key in self._tables

    def _keys_of(self, slot: Slot) -> dict[str, str]:
        """The saved key of each value of a slot's state, by its name."""
        for known_as in slot.names if self._is_stock else slot.names[:1]:
            if known_as.isdigit() and len(self._optimizers) > 1:
                break  # each would number its parameters from 0
            prefix = f"{known_as}."
            found = {
                n.removeprefix(prefix): key for n, key in self._keys.items() if n.startswith(prefix)
            }
            if found:
                return without_bookkeeping(found)
        return {}

    def _saved_kind(self, slot: Slot, keys: Mapping[str, str]) -> str | None:
        if self._is_stock:
            return FUSED if any("." in name for name in keys) else slot.kind
        return self._notes.get(slot.key, {}).get("kind")

    def _takes_whole(self, slot: Slot, keys: Mapping[str, str]) -> bool:
        """Whether the slot's state becomes the saved one, whatever it has now."""
        is_known = bool(keys) or not self._is_stock
        return is_known and not slot.is_fused and self._saved_kind(slot, keys) == slot.kind

    def _counterpart(self, name: str, keys: Mapping[str, str]) -> str | None:
        return keys.get(name) or next((k for n, k in keys.items() if _role(n) == _role(name)), None)

    def _misfit(self, slot: Slot, keys: Mapping[str, str]) -> str | None:
        kind = self._saved_kind(slot, keys)
        live = {name: value for name, value in slot.state.items() if _has_rows(value)}
        if kind is None and ((slot.is_given and not slot.is_fused) or live):
            return "it was not saved"
        if kind not in (None, slot.kind, FUSED) and not slot.is_fused:
            return f"it is {slot.kind}, and the saved one is {kind}"
        if self._takes_whole(slot, keys) and not (live and keys):
            return None
        if keys and not live and slot.is_given:
            return f"it has no state, and the saved one has {sorted(keys)}"
        first = 1 if self._is_table(slot) else 0  # a table may have another number of rows
        measure: Callable[[torch.Size], Any] = (lambda s: s[1:].numel()) if first else list
        for name, value in live.items():
            key = self._counterpart(name, keys)
            if key is None or (shape := self._saved.shape(key)) is None:
                return f"its '{name}' was not saved"
            if measure(shape) != measure(shape_of(value)):
                return f"its '{name}' is {list(shape_of(value))}, and the saved one {list(shape)}"
        return None

    def _shape_state(self, slot: Slot, keys: Mapping[str, str]) -> None:
        old, parameter = slot.state, slot.parameter
        state = {}
        for name, key in keys.items():
            if (shape := self._saved.shape(key)) is None:
                state[name] = self._saved.value(key)
                continue
            if shape and self._is_table(slot):
                shape = torch.Size([len(parameter), *shape[1:]])
            if (
                isinstance(value := old.get(name), torch.Tensor)
                and value.shape == shape
                and not value.is_sparse
            ):
                state[name] = value
            elif shape and shape == parameter.shape:
                state[name] = torch.zeros_like(parameter, memory_format=torch.preserve_format)
            else:
                on_device = (
                    shape
                    or name != "step"
                    or slot.group.get("capturable")
                    or slot.group.get("fused")
                )
                device = parameter.device if on_device else "cpu"
                state[name] = torch.zeros(shape, dtype=self._saved.dtype(key), device=device)
        if state:
            slot.optimizer.state[parameter] = state
        else:
            slot.optimizer.state.pop(parameter, None)

    def _set_options(self, slot: Slot) -> None:
        note = self._notes.get(slot.key)
        if note is None:
            if (
                self._is_stock
                and slot.is_given
                and not slot.is_fused
                and len(self._optimizers) == 1
            ):
                slot.group.update(self._stock_options(slot))
            return
        if slot.kernel is not None and note["step"] is not None:
            slot.set_step(note["step"])
        if slot.is_given and note["kind"] == slot.kind and slot.group:
            slot.group.update(note["options"])
            if slot.is_fused:
                slot.optimizer.zero_grad()  # which hands the learning rate to FBGEMM

    def _stock_options(self, slot: Slot) -> dict[str, Any]:
        """Those that a flattened `optimizer.state_dict()` has for the slot's group."""
        groups = slot.optimizer.param_groups
        number = next((n for n, group in enumerate(groups) if group is slot.group), None)
        if number is None or slot.group["params"][0] is not slot.parameter:
            return {}
        pattern = re.compile(rf"(?:^|\.)param_groups\.{number}\.(\w+)$")
        found = {match[1]: key for key in self._saved.entries if (match := pattern.search(key))}
        return {
            n: self._saved.value(k) for n, k in found.items() if n not in ("params", "param_names")
        }
