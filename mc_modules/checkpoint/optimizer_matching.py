"""Decides what each of a model's optimizers takes from a checkpoint. It changes nothing.

State goes by the parameter's name, the optimizer's kind and the state's own name. A parameter takes
all the state that its optimizer needs, or starts afresh: Adam's first moment without its second
would throw a weight far off. What an optimizer needs is learned from a twin of it.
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
from ..core.shards import shards_of
from ..tables.initial_state import FirstStep, first_step, twin_of
from ..tables.optimizers import tensors_in
from .fitting import Fit
from .model import Model, PlacedTable
from .notes import Note, mapped, options_of
from .optimizers import WRAPPER, Optimizers, Slot, family_of
from .saved import Saved

_RATES = ("lr", "initial_lr")  # all the options that two kinds of one family share
_SIDES = (3, 5, 7, 2, 4, 6)  # of a small parameter, whose state shows which side is which


@dataclass
class Choice:
    """What becomes of one slot. With no `state`, it starts afresh."""

    note: Note | None = None
    state: dict[Any, Any] = field(default_factory=dict)  # with saved keys in place of tensors
    # By each tensor's name in that: its saved key, and a meta tensor of its shape and dtype.
    tensors: dict[str, tuple[str, torch.Tensor]] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    step: int = 0
    why: str | None = None  # it starts afresh, if the user should hear of that
    is_eager: bool = False  # whether afresh, it has state before its first step


class Matching:
    """Without `takes_state`, every optimizer starts afresh."""

    def __init__(
        self, model: Model, optimizers: Optimizers, saved: Saved, fit: Fit, takes_state: bool
    ) -> None:
        self._optimizers, self._saved, self.takes_state = optimizers, saved, takes_state
        self._model, self._tables = model, {own.weight_key: own.table for own in model.tables}
        self.resized = {placed.weight_key for placed in fit.resized}
        self._first_steps: dict[object, FirstStep | None] = {}
        self._unused: list[Note] = []
        self.unsaved: list[str] = []  # the kinds of given optimizers that the checkpoint lacks
        slots = [
            slot
            for slot in optimizers.slots
            if slot.key in fit.keys or slot.key not in model.state or is_lazy(slot.parameter)
        ]
        self.choices = {slot: Choice() for slot in slots if not takes_state}
        if takes_state:
            notes = saved.notes(optimizers.slots, by_position=fit.is_exact)
            self._match(slots, notes, fit.keys)
            self._restart_what_is_joint(notes)
        for slot, choice in self.choices.items():
            is_known = choice.note is not None and _is_class_of(slot, choice.note)
            if not (choice.state or is_known or slot.is_fused or slot.kind == WRAPPER):
                choice.is_eager = slot.is_here and bool(slot.state) and _is_eager(slot)
        self._conflicts: list[str] = []
        self.groups = self._options_by_group()
        self.steps = self._steps_by_kernel()

    def findings(self) -> list[str]:
        """A sentence for each reason why state starts afresh or is left out, on any rank."""
        afresh = [
            (f"The {slot.kind} state", f"starts afresh, since {choice.why}", slot.key)
            for slot, choice in self.choices.items()
            if choice.why and slot.is_here
        ]
        unused = [(f"The checkpoint's {_in_words(n)}", "is left out", n.key) for n in self._unused]
        gathered = self._model.ranks.gather((afresh, unused, self._conflicts))
        left_out = [own for own in unused if all(own in theirs for _, theirs, _ in gathered)]
        keys: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        for what, fate, key in [*(own for theirs, *_ in gathered for own in theirs), *left_out]:
            keys[what, fate][key] = None
        sentences = [f"{what} of {list(own)} {fate}." for (what, fate), own in keys.items()]
        return sentences + list({own: None for *_, theirs in gathered for own in theirs})

    def saved_form(self, slot: Slot) -> torch.Tensor:
        """A meta tensor like the slot's parameter when it was saved."""
        if (key := self._saved.key(slot.key)) is not None and self._saved.tensors.shape(key):
            return self._form(key)
        if slot.parameter is None or is_lazy(slot.parameter):
            return torch.empty(0, device="meta")
        return torch.empty(slot.parameter.shape, dtype=slot.parameter.dtype, device="meta")

    def can_keep(self, placed: PlacedTable, stored: Mapping[str, int]) -> bool:
        """Whether a store's rows, which have these states, can go on under a table's optimizer."""
        slots = [slot for slot in self._optimizers.slots if slot.key == placed.weight_key]
        if stored and not self.takes_state:
            return False
        if len(slots) != 1:
            return True
        shape = torch.Size([2, placed.table.config.embedding_dim])
        wanted = dict(tensors_in(self._wanted(slots[0], slots[0].group, shape) or {}))
        return stored == {n: t[0].numel() for n, t in wanted.items() if t.shape[:1] == shape[:1]}

    def _match(self, slots: list[Slot], notes: list[Note], loaded: set[str]) -> None:
        by_key: dict[str, list[Note]] = defaultdict(list)
        for note in notes:
            by_key[note.key].append(note)
        offers = {slot: next((by_key[n] for n in slot.names if n in by_key), []) for slot in slots}
        known = {id(slot.optimizer) for slot in slots if offers[slot] or slot.is_fused}
        lacking = (s for s in slots if s.is_given and s.group and id(s.optimizer) not in known)
        self.unsaved = list({slot.kind: None for slot in lacking})
        for is_same_kind in (True, False):
            for slot in (own for own in slots if own not in self.choices):
                tried = (note for note in offers[slot] if (note.kind == slot.kind) == is_same_kind)
                if choice := next(filter(None, (self._take(slot, note) for note in tried)), None):
                    self.choices[slot] = choice
                    offers[slot][:] = [note for note in offers[slot] if note is not choice.note]
        for slot in (own for own in slots if own not in self.choices):
            if offers[slot]:
                why = f"the checkpoint has {_in_words(offers[slot].pop(0))}"
                self.choices[slot] = Choice(why=why)
            elif slot.is_given or slot.is_fused or slot.key in self._tables or not slot.group:
                is_missed = slot.group and (slot.state or (slot.is_given and not slot.is_fused))
                self.choices[slot] = Choice(why="the checkpoint has none" if is_missed else None)
        # Whoever passes no optimizer, as for evaluation, does not miss their state.
        asked = loaded if self._optimizers.given else {slot.key for slot in slots}
        self._unused = [
            n for key, own in by_key.items() for n in own if key in asked and _names(n.state)
        ]

    def _restart_what_is_joint(self, notes: list[Note]) -> None:
        """All parameters have one state under L-BFGS or in FSDP's flat parameter.

        A stored row, too, has the states of all of its table's optimizers or of none.
        """
        taken = {slot: choice.note for slot, choice in self.choices.items() if choice.note}
        slots = [slot for slot in self._optimizers.slots if slot.group]
        broken = {id(slot.optimizer) for slot in slots if slot not in taken}
        used = set(map(id, taken.values()))
        has_lost = any(note.kind == "LBFGS" and id(note) not in used for note in notes)
        flat = {id(own.optimizer) for own in self._optimizers.unflattened if own.is_flat}
        afresh = {slot.key for slot, choice in self.choices.items() if choice.why}
        for slot in (own for own in taken if self.choices[own].state):
            is_lbfgs, table = slot.kind == "LBFGS", self._tables.get(slot.key)
            if (
                ((is_lbfgs or id(slot.optimizer) in flat) and id(slot.optimizer) in broken)
                or (is_lbfgs and has_lost)
                or (table is not None and table.store is not None and slot.key in afresh)
            ):
                self.choices[slot] = Choice(why="it is kept together with state that does not fit")

    def _take(self, slot: Slot, note: Note) -> Choice | None:
        """None if `note` is of no use to `slot`."""
        if note.kind is not None and family_of(note.kind) != family_of(slot.kind):
            return None
        is_same, ours = _is_class_of(slot, note), options_of(slot.group)
        # A checkpoint that does not name the class still has the names of its options.
        is_alike = note.kind in (None, slot.kind) and note.options.keys() >= ours.keys() - {*_RATES}
        options = {n: v for n, v in note.options.items() if is_same or is_alike or n in _RATES}
        if not slot.is_given:
            options = {n: options[n] for n in self._counters(slot) if n in options}
        choice, names = Choice(note, options=options, step=self._step_in(note)), _names(note.state)
        if not names and not (note.is_fused and note.kind is None):  # it had no state, or none yet
            choice.state = note.state if is_same and not slot.is_fused else {}
            return self._with_tensors(choice, {}) if note.kind or is_alike else None
        if slot.key in self.resized and any(map(torch.is_tensor, tree_leaves(note.state))):
            return None  # version 1 pickled nested state whole
        choice.state, was, group = note.state, self.saved_form(slot), {**slot.group, **options}
        is_unchanged = (
            is_same
            and not slot.is_fused
            and (not slot.group or was.dtype == slot.parameter.dtype)
            and all(_is_same(note.options.get(n), group[n]) for n in ours.keys() - {*_RATES})
        )
        if is_unchanged or not slot.is_here:
            return self._with_tensors(choice, {})
        wanted = self._wanted(slot, group, was.shape)
        if wanted is None or not (_names(wanted) <= names if is_same else _names(wanted) == names):
            return None
        if not is_same or slot.is_fused:
            choice.state = {name: note.state[name] for name in _names(wanted)}
            if "step" in wanted:
                count = torch.tensor(float(choice.step), device="cpu")
                choice.state["step"] = count if torch.is_tensor(wanted["step"]) else choice.step
        return self._with_tensors(choice, dict(tensors_in(wanted)))

    def _with_tensors(self, choice: Choice, wanted: Mapping[str, torch.Tensor]) -> Choice | None:
        """None unless each has as many rows and values as is `wanted`."""
        leaves: dict[str, Any] = {}
        mapped(choice.state, leaves.__setitem__)
        for name, key in leaves.items():
            if isinstance(key, str) and key in self._saved.tensors.entries:
                form = wanted.get(name, theirs := self._form(key))
                if (form.shape[:1], form.numel()) != (theirs.shape[:1], theirs.numel()):
                    return None
                choice.tensors[name] = key, form
        return choice

    def _wanted(self, slot: Slot, group: Mapping[str, Any], shape: torch.Size) -> Any:
        """The state that `slot` would need at this `shape`, in meta tensors; None if unknown."""
        if slot.is_fused:
            state, sides = slot.state, {shards_of(self._model.state[slot.key]).shape[0]: shape[0]}
        elif (first := self._first_step(slot, group, len(shape))) is not None:
            state, sides = first.state, dict(zip(_SIDES, shape, strict=False))
        else:
            return None

        def form(_: str, value: Any) -> Any:
            if not torch.is_tensor(value):
                return value
            whole, dtype = shards_of(value)[:2]
            count = 1 if slot.is_fused else len(whole)
            size = [*(sides.get(side, side) for side in whole[:count]), *whole[count:]]
            return torch.empty(size, dtype=dtype, device="meta")

        return mapped(state, form)

    def _first_step(self, slot: Slot, group: Mapping[str, Any], dims: int) -> FirstStep | None:
        key = id(slot.optimizer), repr(options_of(group)), dims, slot.parameter.dtype
        if key not in self._first_steps:
            try:
                self._first_steps[key] = first_step(slot.optimizer, group, _small(slot, dims))
            except Exception:  # the optimizer's own code can raise anything
                self._first_steps[key] = None
        return self._first_steps[key]

    def _counters(self, slot: Slot) -> dict[str, Any]:
        """The options that the optimizer changes, which are state, with their first values."""
        is_plain = slot.is_fused or not slot.group or slot.package in ("torch", "torchrec")
        first = None if is_plain else self._first_step(slot, {}, 2)
        return {} if first is None else first.counters

    def _options_by_group(self) -> list[tuple[Any, dict[str, Any]]]:
        """Each group with the options that its parameters agree on."""
        groups = []
        for slots in _by(self.choices, lambda slot: slot.group):
            values: dict[str, list[Any]] = defaultdict(list)
            for name, value in (each for s in slots for each in self.choices[s].options.items()):
                values[name].append(value)
            agreed = {
                n: own[0] for n, own in values.items() if all(_is_same(own[0], v) for v in own)
            }
            if names := sorted(values.keys() - agreed.keys()):
                self._conflicts.append(
                    f"The group of {[slot.key for slot in slots]} keeps its own {names}, since "
                    "those parameters were saved with different ones."
                )
            if not any(self.choices[slot].note for slot in slots):
                agreed = {n: v for slot in slots for n, v in self._counters(slot).items()}
            groups.append((slots[0].group, agreed))
        return groups

    def _steps_by_kernel(self) -> list[tuple[Any, int]]:
        """Each of FBGEMM's modules, which has one count of steps for all of its tables."""
        kernels = []
        for slots in _by((s for s in self.choices if s.kernel is not None), lambda s: s.kernel):
            steps = {self.choices[slot].step for slot in slots}
            kernels.append((slots[0].kernel, max(steps)))
            has_moments = "exp_avg" in slots[0].state  # nothing else depends on the count
            if (
                has_moments
                and len({self.choices[s].step for s in slots if self.choices[s].state}) > 1
            ):
                self._conflicts.append(
                    f"The tables {[slot.key for slot in slots]} share one count of steps, and "
                    f"take the largest of the saved {sorted(steps)}."
                )
        return kernels

    def _step_in(self, note: Note) -> int:
        step = note.state.get("step", 0)
        step = self._saved.tensors.value(step) if isinstance(step, str) else step
        return int(torch.as_tensor(step or 0, device="cpu").max())

    def _form(self, key: str) -> torch.Tensor:
        entry = self._saved.tensors.entries[key]
        return torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")


def _by(slots: Iterable[Slot], owner: Any) -> Iterable[list[Slot]]:
    members: dict[int, list[Slot]] = defaultdict(list)
    for slot in slots:
        members[id(owner(slot))].append(slot)
    return members.values()


def _is_class_of(slot: Slot, note: Note) -> bool:
    """Several libraries have an AdamW."""
    return note.kind == slot.kind and note.package in (None, slot.package)


def _is_same(one: Any, other: Any) -> bool:
    """Of two options. FBGEMM rounds its learning rate to float32."""
    one, other = (own.tolist() if torch.is_tensor(own) else own for own in (one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-6)
    return repr(one) == repr(other)


def _names(state: Mapping[Any, Any]) -> set[Any]:
    """Without the step count, which FBGEMM has for a module and not for each table."""
    return {name for name, value in state.items() if name != "step" and value is not None}


def _in_words(note: Note) -> str:
    if names := sorted(map(str, _names(note.state))):
        return f"{note.kind or 'other'} state {names}"
    return f"{note.kind or 'another optimizer'}, with no state"


def _small(slot: Slot, dims: int) -> torch.Tensor:
    return torch.ones(_SIDES[:dims], dtype=slot.parameter.dtype, device=slot.parameter.device)


def _is_eager(slot: Slot) -> bool:
    try:
        small = (
            torch.ones(_SIDES[:2]) if slot.parameter is None else _small(slot, slot.parameter.dim())
        )
        return bool(slot.state_in(twin_of(slot.optimizer, slot.group, small).state, small))
    except Exception as error:  # the optimizer's own code can raise anything
        raise CheckpointError(
            f"The {slot.kind} state of '{slot.key}' would have to start afresh, and another such "
            "optimizer cannot be built to see how. Build it after the load."
        ) from error
