"""Decides what each of a model's optimizers takes from a checkpoint, and then has it do so.

State goes by the parameter's name, the optimizer's kind and the state's own name. A parameter takes
all the state that its optimizer needs, or starts afresh: Adam's first moment without its second
would throw a weight far off.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

from ..core.checkpoint import CheckpointError
from ..core.shards import Shards, shards_of
from ..tables.initial_state import new_state, stepped_state
from ..tables.optimizers import set_fused_steps, tensors_in
from .fitting import Fit
from .model import Model, PlacedTable
from .notes import Note, columns_of, mapped, options_of
from .optimizers import WRAPPER, Optimizers, Slot
from .saved import Saved

# The kinds whose states of one name mean the same. FBGEMM's are in capitals.
_FAMILIES = {
    "EXACT_SGD": "SGD",
    "EXACT_ADAGRAD": "Adagrad",
    "EXACT_ROWWISE_ADAGRAD": "RowWiseAdagrad",
    **dict.fromkeys(["ADAM", "AdamW", "SparseAdam"], "Adam"),
}
_RATES = ("lr", "initial_lr")  # all the options that two kinds of one family share
_SIDES = (3, 5, 7, 2, 4, 6)  # of a small parameter, whose state shows which side is which


@dataclass
class _Taken:
    note: Note
    state: dict[Any, Any]  # with each tensor's saved key in its place
    options: dict[str, Any]
    shapes: dict[str, torch.Size] = field(default_factory=dict)  # by saved key, where they differ


class OptimizerLoad:
    """Building it changes nothing. Without `takes_state`, every optimizer starts afresh."""

    def __init__(
        self, model: Model, optimizers: Optimizers, saved: Saved, fit: Fit, takes_state: bool
    ) -> None:
        self._model, self._optimizers, self._saved, self._fit = model, optimizers, saved, fit
        self._takes_state = takes_state
        self._resized = {placed.weight_key for placed in fit.resized}
        self._samples: dict[object, Mapping[Any, Any] | None] = {}
        self._taken: dict[Slot, _Taken] = {}
        self._afresh: dict[Slot, str | None] = {}  # with why, if the user should hear of it
        self._unused: list[Note] = []
        self.unsaved: list[str] = []  # the kinds of given optimizers that the checkpoint lacks
        left_out = {key for key in model.state if model.names(key)[0] not in fit.keys}
        slots = [s for s in optimizers.slots if s.key not in left_out or is_lazy(s.parameter)]
        if takes_state:
            self._match(slots, saved.notes(optimizers.slots, by_position=fit.is_exact))
        else:
            self._afresh = dict.fromkeys(slots)
        for slot in self._afresh:
            if slot.is_here and slot.state and not slot.is_fused and slot.kind != WRAPPER:
                self._refuse_unless_it_restarts(slot)
        self._options, self._torn = self._options_by_group()

    def findings(self) -> list[str]:
        """A sentence for each reason why some state starts afresh, or is left out."""
        keys: dict[str, list[str]] = defaultdict(list)
        for slot, why in self._afresh.items():
            if why and slot.is_here:
                keys[f"The {slot.kind} state of {{}} starts afresh, since {why}."].append(slot.key)
        for note in self._unused:
            keys[f"The checkpoint's {_in_words(note)} of {{}} is left out."].append(note.key)
        return [why.replace("{}", str(own), 1) for why, own in keys.items()] + self._torn

    def prepare(self) -> list[tuple[str, Shards]]:
        """Restart or shape all state. Returns the tensors to read into.

        The rows of a table that has another size are left to `columns`.
        """
        for slot in self._afresh:
            self._restart(slot)
        targets = []
        for slot, taken in self._taken.items():
            if not slot.is_here or slot in self._afresh:
                continue
            if not slot.is_fused:
                self._shape_state(slot, taken)
            by_id = columns_of(self._model, slot) if slot.key in self._resized else {}
            keys = self._keys_in(taken.state)
            targets += [
                (keys[name], slot.shards(name, tensor))
                for name, tensor in tensors_in(slot.state)
                if name in keys and name not in by_id
            ]
        return targets

    def finish(self) -> None:
        """Set the options and step counts. Every rank calls it, once the tensors have been read."""
        for own in self._optimizers.unflattened:
            own.write_back()
        for own in self._optimizers.given:
            getattr(own, "post_load_state_dict", lambda: None)()
        for group, options in self._options:
            for name, value in options.items():
                if isinstance(group.get(name), torch.Tensor):  # a CUDA graph may read this one
                    value = group[name].copy_(torch.as_tensor(value))
                group[name] = value
        for slot, taken in self._taken.items():
            if slot.kernel is not None:
                self._set_kernel(slot, taken)

    def columns(self, placed: PlacedTable) -> dict[str, str]:
        """After `prepare`, the saved key of each state of a table's rows that has one."""
        return {
            column: keys[name]
            for slot, taken in self._taken.items()
            if slot.key == placed.weight_key and (keys := self._keys_in(taken.state))
            for name, column in columns_of(self._model, slot).items()
            if name in keys
        }

    def stored_columns(self, placed: PlacedTable, saved: Iterable[str]) -> dict[str, str]:
        """After `prepare`, which of the `saved` states of stored rows each of a table's is.

        With no optimizer they stay as they are, for one that is built later.
        """
        if all(slot.key != placed.weight_key for slot in self._optimizers.slots):
            return {name: name for name in saved if self._takes_state}
        names = {k: c for own in self._taken.values() for k, c in own.note.columns.items()}
        columns = {column: names.get(key, "") for column, key in self.columns(placed).items()}
        return columns if set(saved).issuperset(columns.values()) else {}

    def can_keep(self, placed: PlacedTable, stored: Mapping[str, int]) -> bool:
        """Whether a store's rows, which have these states, can go on under a table's optimizer."""
        slots = [slot for slot in self._optimizers.slots if slot.key == placed.weight_key]
        shape = torch.Size([2, placed.table.config.embedding_dim])
        if stored and not self._takes_state:
            return False
        if len(slots) != 1:
            return True
        wanted = self._wanted(slots[0], slots[0].group, shape) or {}
        shapes = {name: own for name, own in wanted.items() if isinstance(own, torch.Size)}
        return stored == {n: own[1:].numel() for n, own in shapes.items() if own[:1] == shape[:1]}

    # What to take

    def _match(self, slots: list[Slot], notes: list[Note]) -> None:
        by_key: dict[str, list[Note]] = defaultdict(list)
        for note in notes:
            by_key[note.key].append(note)
        tables = {placed.weight_key: placed.table for placed in self._model.tables}
        offers = {s: next((by_key[n] for n in s.names if n in by_key), []) for s in slots}
        used: set[int] = set()
        for is_same_kind in (True, False):
            for slot in (own for own in slots if own not in self._taken):
                for note in offers[slot]:
                    is_tried = id(note) not in used and (note.kind == slot.kind) == is_same_kind
                    if is_tried and (taken := self._take(slot, note)):
                        self._taken[slot] = taken
                        used.add(id(note))
                        if not _names_in(taken.state) and (slot.is_fused or not is_same_kind):
                            self._afresh[slot] = None
                        break
        for slot in (own for own in slots if own not in self._taken):
            if others := [note for note in offers[slot] if id(note) not in used]:
                self._afresh[slot] = f"the checkpoint has {_in_words(others[0])}"
                used.add(id(others[0]))
            elif slot.is_given or slot.is_fused or slot.key in tables:
                is_missed = slot.state or (slot.is_given and not slot.is_fused)
                self._afresh[slot] = "the checkpoint has none" if is_missed else None
        offered = {id(note): note for own in offers.values() for note in own}
        self._unused = [n for i, n in offered.items() if i not in used and _names_in(n.state)]
        # All parameters have one state under L-BFGS or FSDP, and a stored row has one or none.
        flat = {id(own.optimizer) for own in self._optimizers.unflattened}
        broken = {id(slot.optimizer) for slot, why in self._afresh.items() if why}
        afresh = {slot.key for slot, why in self._afresh.items() if why}
        for slot in list(self._taken):
            is_joint = slot.kind == "LBFGS" or id(slot.optimizer) in flat
            has_store = slot.key in tables and tables[slot.key].store is not None
            if (is_joint and (id(slot.optimizer) in broken or not self._fit.is_exact)) or (
                has_store and slot.key in afresh and _names_in(self._taken[slot].state)
            ):
                del self._taken[slot]
                self._afresh[slot] = "it is kept together with state that does"
        known = {id(slot.optimizer) for slot in slots if offers[slot] or slot.is_fused}
        lacking = (s for s in slots if s.is_given and id(s.optimizer) not in known)
        self.unsaved = list({slot.kind: None for slot in lacking if slot.kind != WRAPPER})

    def _take(self, slot: Slot, note: Note) -> _Taken | None:
        is_same = note.kind == slot.kind
        if note.kind is not None and _family(note.kind) != _family(slot.kind):
            return None
        ours = options_of(slot.group)
        is_class = note.kind is None and note.options.keys() >= ours.keys() - {"initial_lr"}
        options = {
            name: value
            for name, value in note.options.items()
            if slot.is_given and (is_same or is_class or name in _RATES)
        }
        taken, names = _Taken(note, note.state, options), _names_in(note.state)
        if slot.key in self._resized and any(map(torch.is_tensor, tree_leaves(note.state))):
            return None  # an earlier release pickled nested state whole
        if not names and not (note.kind is None and note.is_fused):  # it had no state, or none yet
            return taken if note.kind is not None or is_class else None
        is_alike = all(_is_same(note.options.get(n), ours[n]) for n in ours.keys() - {*_RATES})
        if not slot.is_here or (is_same and not slot.is_fused and (slot.is_given or is_alike)):
            return taken
        wanted = self._wanted(slot, {**slot.group, **options}, self._saved_shape(slot))
        if wanted is None or not (
            _names_in(wanted) <= names if is_same else _names_in(wanted) == names
        ):
            return None
        for name in _names_in(wanted):
            key = self._keys_in(note.state).get(str(name))
            if key is not None and isinstance(shape := wanted[name], torch.Size):
                theirs = self._saved.tensors.shape(key) or torch.Size()
                if (theirs[:1], theirs.numel()) != (shape[:1], shape.numel()):
                    return None
                taken.shapes[key] = shape
        if not is_same:
            taken.state = {name: note.state[name] for name in names}
            if "step" in wanted:
                step = self._step_in(note)
                is_tensor = isinstance(wanted["step"], torch.Size)
                taken.state["step"] = torch.tensor(float(step), device="cpu") if is_tensor else step
        return taken

    def _wanted(
        self, slot: Slot, group: Mapping[str, Any], shape: torch.Size
    ) -> dict[Any, Any] | None:
        """The state that `slot` would need at this `shape`, with shapes in place of tensors."""
        if slot.is_fused:
            rows = shards_of(self._model.state[slot.key]).shape[:1]
            shapes = {name: shards_of(own).shape for name, own in tensors_in(slot.state)}
            return {n: shape[:1] + s[1:] if s[:1] == rows else s for n, s in shapes.items()}
        if (key := (id(slot.group), repr(options_of(group)), len(shape))) not in self._samples:
            try:
                self._samples[key] = stepped_state(slot.optimizer, group, _small(slot, len(shape)))
            except Exception:  # the optimizer's own code can raise anything
                self._samples[key] = None
        if (sample := self._samples[key]) is None:
            return None
        sides = dict(zip(_SIDES, shape, strict=False))
        return {
            name: torch.Size(sides.get(n, n) for n in own.shape) if torch.is_tensor(own) else own
            for name, own in sample.items()
        }

    def _refuse_unless_it_restarts(self, slot: Slot) -> None:
        try:
            if id(slot.group) not in self._samples:
                small = _small(slot, slot.parameter.dim())
                self._samples[id(slot.group)] = new_state(slot.optimizer, slot.group, small)
        except Exception as error:  # the optimizer's own code can raise anything
            raise CheckpointError(
                f"The {slot.kind} state of '{slot.key}' would have to start afresh, and another "
                "such optimizer cannot be built to see how. Build it after the load."
            ) from error

    def _options_by_group(self) -> tuple[list[tuple[Any, dict[str, Any]]], list[str]]:
        """Each group with the options that its parameters agree on, and sentences on the rest."""
        members: dict[int, list[Slot]] = defaultdict(list)
        for slot in self._taken:
            members[id(slot.group)].append(slot)
        groups, torn = [], []
        for slots in members.values():
            values: dict[str, list[Any]] = defaultdict(list)
            for name, value in (each for s in slots for each in self._taken[s].options.items()):
                values[name].append(value)
            agreed = {
                n: own[0] for n, own in values.items() if all(_is_same(own[0], v) for v in own)
            }
            groups.append((slots[0].group, agreed))
            if names := sorted(values.keys() - agreed.keys()):
                torn.append(
                    f"The group of {[slot.key for slot in slots]} keeps its own {names}, since "
                    "those parameters were saved with different ones."
                )
        return groups, torn

    # Taking it

    def _restart(self, slot: Slot) -> None:
        if slot.is_fused:
            for _, tensor in tensors_in(slot.state):
                for shard in shards_of(tensor).local.values():
                    shard.zero_()
            for placed in self._model.tables:
                if placed.weight_key == slot.key:
                    for state in placed.table.weights.states().values():
                        state.restart()
            if slot.kernel is not None:
                set_fused_steps(slot.kernel, 0)
        elif slot.states.pop(slot.parameter, None) and self._samples.get(id(slot.group)):
            slot.states[slot.parameter] = new_state(slot.optimizer, slot.group, slot.parameter)

    def _shape_state(self, slot: Slot, taken: _Taken) -> None:
        """Give an optimizer the saved state's form, keeping the tensors that have it already."""
        old, parameter, keys = (
            dict(tensors_in(slot.state)),
            slot.parameter,
            self._keys_in(taken.state),
        )
        was = self._saved_shape(slot)

        def made(name: str, value: Any) -> Any:
            is_on_host = name == "step" and not any(map(slot.group.get, ("capturable", "fused")))
            device = "cpu" if is_on_host or slot.kind == WRAPPER else parameter.device
            if name not in keys:
                return value.to(device) if isinstance(value, torch.Tensor) else value
            shape = taken.shapes.get(value, self._saved.tensors.shape(value)) or torch.Size()
            dtype = self._saved.tensors.dtype(value)
            if shape and dtype == self._saved_dtype(slot):
                dtype = parameter.dtype
            if shape == was:
                shape = parameter.shape
            elif shape and shape[:1] == was[:1]:
                shape = parameter.shape[:1] + shape[1:]
            own = old.get(name)
            if own is not None and (own.shape, own.dtype, own.is_sparse) == (shape, dtype, False):
                return own
            if not shape or slot.kind == WRAPPER:
                return torch.zeros(shape, dtype=dtype, device=device)
            if shape == parameter.shape:
                return torch.zeros_like(parameter, dtype=dtype)
            return parameter.new_zeros(shape, dtype=dtype)

        slot.states.pop(parameter, None)
        if taken.state:
            slot.states[parameter] = mapped(taken.state, made)

    def _set_kernel(self, slot: Slot, taken: _Taken) -> None:
        kernel, values = slot.kernel, taken.note.kernel
        set_fused_steps(kernel, self._step_in(taken.note))
        if "max_counter" in values and hasattr(kernel, "max_counter"):
            kernel.max_counter.fill_(values["max_counter"])
        if "lr" in taken.options:  # FBGEMM hears of a scheduler's change only at the next call
            is_saved = _is_same(slot.group["lr"], taken.options["lr"])
            rate = values.get("lr", slot.group["lr"]) if is_saved else slot.group["lr"]
            kernel.set_learning_rate(float(rate))

    def _keys_in(self, state: Mapping[Any, Any]) -> dict[str, str]:
        """The saved key of each of a state's tensors, by its name."""
        leaves: dict[str, Any] = {}
        mapped(state, leaves.__setitem__)
        entries = self._saved.tensors.entries
        return {
            name: key for name, key in leaves.items() if isinstance(key, str) and key in entries
        }

    def _step_in(self, note: Note) -> int:
        step = note.state.get("step", 0)
        return int(self._saved.tensors.value(step) if isinstance(step, str) else step)

    def _saved_shape(self, slot: Slot) -> torch.Size:
        key = self._saved.key(slot.key)
        return (key and self._saved.tensors.shape(key)) or slot.parameter.size()

    def _saved_dtype(self, slot: Slot) -> torch.dtype | None:
        key = self._saved.key(slot.key)
        return self._saved.tensors.dtype(key) if key and self._saved.tensors.shape(key) else None


def _family(kind: str) -> str:
    return _FAMILIES.get(kind, kind)


def _is_same(one: Any, other: Any) -> bool:
    """Of two options. FBGEMM rounds its learning rate to float32."""
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-6)
    return repr(one) == repr(other)


def _names_in(state: Mapping[Any, Any]) -> set[Any]:
    """Without the step count, which FBGEMM has for a module and not for each table."""
    return {name for name, value in state.items() if name != "step" and value is not None}


def _in_words(note: Note) -> str:
    names = sorted(map(str, _names_in(note.state)))
    return (
        f"{note.kind or 'other'} state {names}"
        if names
        else f"{note.kind or 'another optimizer'}, with no state"
    )


def _small(slot: Slot, dims: int) -> torch.Tensor:
    return torch.ones(_SIDES[:dims], dtype=slot.parameter.dtype, device=slot.parameter.device)
