"""Decides what each of a model's optimizers takes from a checkpoint, and gives it that.

State goes by the parameter's name, the optimizer's kind and the state's own name. A parameter takes
all the state that its optimizer needs, or starts afresh: Adam's first moment without its second
would throw a weight far off.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

from ..core.shards import Shards, shards_of
from ..tables.initial_state import ABSENT
from ..tables.optimizers import set_fused_steps, tensors_in
from .model import Model, PlacedTable
from .model_loading import ModelLoader
from .optimizer_needs import Needs, is_eager, new_state
from .optimizer_state import SavedState, map_leaves, names_in, options_of
from .optimizers import WRAPPER, Optimizers, Options, Slot, State, family_of
from .saved import SavedModel

_RATES = ("lr", "initial_lr")  # all the options that two kinds of one family share


@dataclass
class _Choice:
    """What becomes of one slot. With no `state`, it starts afresh."""

    saved: SavedState | None = None
    state: State = field(default_factory=dict)  # with saved keys in place of tensors
    # By each tensor's name in that: its saved key, and a meta tensor of its shape and dtype.
    tensors: dict[str, tuple[str, torch.Tensor]] = field(default_factory=dict)
    options: Options = field(default_factory=dict)
    step: int = 0
    why: str | None = None  # it starts afresh, if the user should hear of that
    is_eager: bool = False  # whether afresh, it has state before its first step


class OptimizerLoader:
    """Building it changes nothing. Without `takes_state`, every optimizer starts afresh."""

    def __init__(
        self,
        model: Model,
        optimizers: Optimizers,
        saved: SavedModel,
        entries: ModelLoader,
        takes_state: bool,
    ) -> None:
        self._model, self._optimizers, self._saved = model, optimizers, saved
        self._takes_state = takes_state
        self._resized = {placed.weight_key for placed in entries.resized}
        self._needs = Needs(model)
        self._unused: list[SavedState] = []
        self.unsaved: list[str] = []  # the kinds of given optimizers that the checkpoint lacks
        slots = [
            slot
            for slot in optimizers.slots
            if slot.key in entries.keys or slot.key not in model.state or is_lazy(slot.parameter)
        ]
        self._choices = {slot: _Choice() for slot in slots if not takes_state}
        if takes_state:
            offered = saved.optimizer_states(optimizers.slots, by_position=entries.is_exact)
            self._match(slots, offered, entries.keys)
            self._restart_what_is_joint(offered)
        for slot, choice in self._choices.items():
            is_known = choice.saved is not None and choice.saved.is_of_class(slot)
            if not (choice.state or is_known or slot.is_fused or slot.kind == WRAPPER):
                choice.is_eager = slot.is_here and bool(slot.state) and is_eager(slot)
        self._conflicts: list[str] = []
        self._groups = self._options_by_group()
        self._steps = self._steps_by_kernel()

    def findings(self) -> list[str]:
        """A sentence for each reason why state starts afresh or is left out, on any rank."""
        afresh = [
            (f"The {slot.kind} state", f"starts afresh, since {choice.why}", slot.key)
            for slot, choice in self._choices.items()
            if choice.why and slot.is_here
        ]
        unused = [(f"The checkpoint's {n.in_words()}", "is left out", n.key) for n in self._unused]
        gathered = self._model.ranks.gather((afresh, unused, self._conflicts))
        left_out = [own for own in unused if all(own in theirs for _, theirs, _ in gathered)]
        keys: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        for what, fate, key in [*(own for theirs, *_ in gathered for own in theirs), *left_out]:
            keys[what, fate][key] = None
        sentences = [f"{what} of {list(own)} {fate}." for (what, fate), own in keys.items()]
        return sentences + list({own: None for *_, theirs in gathered for own in theirs})

    def can_keep(self, placed: PlacedTable, stored: Mapping[str, int]) -> bool:
        """Whether a store's rows, which have these states, can go on under a table's optimizer."""
        slots = [slot for slot in self._optimizers.slots if slot.key == placed.weight_key]
        if stored and not self._takes_state:
            return False
        if len(slots) != 1:
            return True
        shape = torch.Size([2, placed.table.config.embedding_dim])
        wanted = dict(tensors_in(self._needs.state(slots[0], slots[0].group, shape) or {}))
        return stored == {n: t[0].numel() for n, t in wanted.items() if t.shape[:1] == shape[:1]}

    def prepare(self) -> list[tuple[str, Shards]]:
        """Restart or shape all state. Returns the tensors to read into, with their saved keys.

        The rows of a table that has another size are left to `saved_columns`.
        """
        targets = []
        for slot, choice in self._choices.items():
            if not slot.is_here:
                continue
            if not choice.state:
                self._restart(slot, choice)
            elif not slot.is_fused:
                _shape(slot, choice, self._saved_form(slot).shape)
            by_id = slot.columns(self._model) if slot.key in self._resized else {}
            targets += [
                (choice.tensors[name][0], slot.shards(name, tensor))
                for name, tensor in tensors_in(slot.state)
                if name in choice.tensors and name not in by_id
            ]
        return targets

    def saved_columns(self, placed: PlacedTable) -> dict[str, str]:
        """After `prepare`, the saved key of each state of a table's rows that has one."""
        return {
            column: choice.tensors[name][0]
            for slot, choice in self._choices.items()
            if slot.key == placed.weight_key
            for name, column in slot.columns(self._model).items()
            if name in choice.tensors
        }

    def stored_columns(self, placed: PlacedTable, stored: Iterable[str]) -> dict[str, str]:
        """After `prepare`, which of the states of the checkpoint's `stored` rows each column is.

        With no optimizer they stay as they are, for one that is built later.
        """
        taken = [own.saved for slot, own in self._choices.items() if slot.key == placed.weight_key]
        if not taken:
            return {name: name for name in stored if self._takes_state}
        names = {key: name for own in taken if own for key, name in own.column_names().items()}
        columns = {column: names.get(key, "") for column, key in self.saved_columns(placed).items()}
        return columns if set(stored).issuperset(columns.values()) else {}

    def finish(self) -> None:
        """Set the options and the step counts. Every rank calls it, once the tensors are read."""
        for flat in self._optimizers.fsdp_states:
            flat.write_back()
        for optimizer in self._optimizers.given:
            getattr(optimizer, "post_load_state_dict", lambda: None)()
        for group, options in self._groups:
            for name, value in options.items():
                if value is ABSENT:
                    group.pop(name, None)
                elif isinstance(old := group.get(name), torch.Tensor):
                    group[name] = torch.as_tensor(value, dtype=old.dtype, device=old.device).clone()
                else:
                    group[name] = value
        for slot, steps in self._steps:
            set_fused_steps(slot.kernel, steps)
        for slot, choice in self._choices.items():
            _set_kernel(slot, choice)

    def _restart(self, slot: Slot, choice: _Choice) -> None:
        if not slot.is_fused:
            slot.assign({})
            if choice.is_eager:
                slot.assign(new_state(slot, slot.parameter))
            return
        for _, tensor in tensors_in(slot.state):
            for shard in shards_of(tensor).local.values():
                shard.zero_()
        if (table := self._model.table_at(slot.key)) is not None:
            for state in table.weights.states().values():
                state.restart()

    def _match(self, slots: list[Slot], offered: list[SavedState], loaded: set[str]) -> None:
        by_key: dict[str, list[SavedState]] = defaultdict(list)
        for saved in offered:
            by_key[saved.key].append(saved)
        offers = {slot: next((by_key[n] for n in slot.names if n in by_key), []) for slot in slots}
        known = {id(slot.optimizer) for slot in slots if offers[slot] or slot.is_fused}
        lacking = (s for s in slots if s.is_given and s.group and id(s.optimizer) not in known)
        self.unsaved = list({slot.kind: None for slot in lacking})
        for is_same_kind in (True, False):
            for slot in (own for own in slots if own not in self._choices):
                tried = (own for own in offers[slot] if (own.kind == slot.kind) == is_same_kind)
                if choice := next(filter(None, (self._take(slot, own) for own in tried)), None):
                    self._choices[slot] = choice
                    offers[slot][:] = [own for own in offers[slot] if own is not choice.saved]
        for slot in (own for own in slots if own not in self._choices):
            if offers[slot]:
                why = f"the checkpoint has {offers[slot].pop(0).in_words()}"
                self._choices[slot] = _Choice(why=why)
            elif slot.is_given or slot.is_fused or not slot.group or self._model.table_at(slot.key):
                is_missed = slot.group and (slot.state or (slot.is_given and not slot.is_fused))
                self._choices[slot] = _Choice(why="the checkpoint has none" if is_missed else None)
        # Whoever passes no optimizer, as for evaluation, does not miss their state.
        asked = loaded if self._optimizers.given else {slot.key for slot in slots}
        self._unused = [
            n for key, own in by_key.items() for n in own if key in asked and names_in(n.state)
        ]

    def _restart_what_is_joint(self, offered: list[SavedState]) -> None:
        """All parameters have one state under L-BFGS or in FSDP's flat parameter.

        A stored row, too, has the states of all of its table's optimizers or of none.
        """
        taken = {slot: choice.saved for slot, choice in self._choices.items() if choice.saved}
        slots = [slot for slot in self._optimizers.slots if slot.group]
        broken = {id(slot.optimizer) for slot in slots if slot not in taken}
        used = set(map(id, taken.values()))
        has_lost = any(saved.kind == "LBFGS" and id(saved) not in used for saved in offered)
        flat = {id(own.optimizer) for own in self._optimizers.fsdp_states if own.is_flat}
        afresh = {slot.key for slot, choice in self._choices.items() if choice.why}
        for slot in (own for own in taken if self._choices[own].state):
            is_lbfgs, table = slot.kind == "LBFGS", self._model.table_at(slot.key)
            if (
                ((is_lbfgs or id(slot.optimizer) in flat) and id(slot.optimizer) in broken)
                or (is_lbfgs and has_lost)
                or (table is not None and table.store is not None and slot.key in afresh)
            ):
                why = "it is kept together with state that does not fit"
                self._choices[slot] = _Choice(why=why)

    def _take(self, slot: Slot, saved: SavedState) -> _Choice | None:
        """None if `saved` is of no use to `slot`."""
        if saved.kind is not None and family_of(saved.kind) != family_of(slot.kind):
            return None
        is_same, settings = saved.is_of_class(slot), options_of(slot.group).keys() - _RATES
        # A checkpoint that does not name the class still has the names of its options.
        is_alike = saved.kind in (None, slot.kind) and saved.options.keys() >= settings
        options = {n: v for n, v in saved.options.items() if is_same or is_alike or n in _RATES}
        if not slot.is_given:
            options = {n: options[n] for n in self._needs.counters(slot) if n in options}
        choice = _Choice(saved, options=options, step=self._step_in(saved))
        names = names_in(saved.state)
        if not names and not (saved.is_fused and saved.kind is None):  # no state, or none yet
            choice.state = saved.state if is_same and not slot.is_fused else {}
            return self._with_tensors(choice, {}) if saved.kind or is_alike else None
        if slot.key in self._resized and any(map(torch.is_tensor, tree_leaves(saved.state))):
            return None  # version 1 pickled nested state whole
        choice.state, was, group = saved.state, self._saved_form(slot), {**slot.group, **options}
        is_unchanged = (
            is_same
            and not slot.is_fused
            and (not slot.group or was.dtype == slot.parameter.dtype)
            and all(_is_same(saved.options.get(name), group[name]) for name in settings)
        )
        if is_unchanged or not slot.is_here:
            return self._with_tensors(choice, {})
        if (wanted := self._needs.state(slot, group, was.shape)) is None:
            return None
        if not (names_in(wanted) <= names if is_same else names_in(wanted) == names):
            return None
        if not is_same or slot.is_fused:
            choice.state = {name: saved.state[name] for name in names_in(wanted)}
            if "step" in wanted:
                count = torch.tensor(float(choice.step), device="cpu")
                choice.state["step"] = count if torch.is_tensor(wanted["step"]) else choice.step
        return self._with_tensors(choice, dict(tensors_in(wanted)))

    def _with_tensors(self, choice: _Choice, wanted: Mapping[str, torch.Tensor]) -> _Choice | None:
        """None unless each has as many rows and values as is `wanted`."""
        leaves: dict[str, object] = {}
        map_leaves(choice.state, leaves.__setitem__)
        for name, key in leaves.items():
            if isinstance(key, str) and key in self._saved.tensors.entries:
                form = wanted.get(name, theirs := self._saved.tensors.meta(key))
                if (form.shape[:1], form.numel()) != (theirs.shape[:1], theirs.numel()):
                    return None
                choice.tensors[name] = key, form
        return choice

    def _options_by_group(self) -> list[tuple[Options, Options]]:
        """Each group with the options that its parameters agree on."""
        groups = []
        for slots in _by(self._choices, lambda slot: slot.group):
            values: dict[str, list[object]] = defaultdict(list)
            for name, value in (each for s in slots for each in self._choices[s].options.items()):
                values[name].append(value)
            agreed = {
                n: own[0] for n, own in values.items() if all(_is_same(own[0], v) for v in own)
            }
            if names := sorted(values.keys() - agreed.keys()):
                self._conflicts.append(
                    f"The group of {[slot.key for slot in slots]} keeps its own {names}, since "
                    "those parameters were saved with different ones."
                )
            if not any(self._choices[slot].saved for slot in slots):
                agreed = {n: v for slot in slots for n, v in self._needs.counters(slot).items()}
            groups.append((slots[0].group, agreed))
        return groups

    def _steps_by_kernel(self) -> list[tuple[Slot, int]]:
        """A slot of each of FBGEMM's modules, which has one count of steps for all its tables."""
        kernels = []
        for slots in _by((s for s in self._choices if s.kernel is not None), lambda s: s.kernel):
            steps = {self._choices[slot].step for slot in slots}
            kernels.append((slots[0], max(steps)))
            resumed = {self._choices[slot].step for slot in slots if self._choices[slot].state}
            if len(resumed) > 1 and "exp_avg" in slots[0].state:  # no other depends on the count
                self._conflicts.append(
                    f"The tables {[slot.key for slot in slots]} share one count of steps, and "
                    f"take the largest of the saved {sorted(steps)}."
                )
        return kernels

    def _step_in(self, saved: SavedState) -> int:
        step = saved.state.get("step", 0)
        step = self._saved.tensors.value(step) if isinstance(step, str) else step
        return int(torch.as_tensor(step or 0, device="cpu").max())

    def _saved_form(self, slot: Slot) -> torch.Tensor:
        """A meta tensor like the slot's parameter when it was saved."""
        if (key := self._saved.key(slot.key)) is not None and self._saved.tensors.shape(key):
            return self._saved.tensors.meta(key)
        if is_lazy(slot.parameter):
            return torch.empty(0, device="meta")
        return torch.empty(slot.parameter.shape, dtype=slot.parameter.dtype, device="meta")


def _by(slots: Iterable[Slot], owner: Callable[[Slot], object]) -> Iterable[list[Slot]]:
    members: dict[int, list[Slot]] = defaultdict(list)
    for slot in slots:
        members[id(owner(slot))].append(slot)
    return members.values()


def _is_same(one: object, other: object) -> bool:
    """Of two options. FBGEMM rounds its learning rate to float32."""
    one, other = (own.tolist() if torch.is_tensor(own) else own for own in (one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-6)
    return repr(one) == repr(other)


def _shape(slot: Slot, choice: _Choice, was: torch.Size) -> None:
    """Give an optimizer the form of state that was saved for a parameter of the shape `was`."""
    old, parameter = dict(tensors_in(slot.state)), slot.parameter
    steps_on_device = any(map(slot.group.get, ("capturable", "fused")))

    def made(name: str, value: object) -> object:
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

    slot.assign(map_leaves(choice.state, made))


def _set_kernel(slot: Slot, choice: _Choice) -> None:
    if (kernel := slot.kernel) is None or choice.saved is None:
        return
    if "max_counter" in (saved := choice.saved.kernel) and hasattr(kernel, "max_counter"):
        kernel.max_counter.fill_(saved["max_counter"])
    # FBGEMM hears of a scheduler's change only at its optimizer's next call.
    if (rate := choice.options.get("lr")) is not None:
        own: float = slot.group["lr"]
        kernel.set_learning_rate(float(saved.get("lr", own) if own == rate else own))
