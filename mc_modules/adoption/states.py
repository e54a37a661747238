"""Carries optimizer state over, between optimizers of one kind that train paired weights."""

import gc
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from ..checkpoint.model import Model
from ..checkpoint.optimizers import WRAPPER, Optimizers, Slot, State, family_of
from ..core.shards import is_sharded, shards_of
from ..tables.garbage import live_instances
from ..tables.initial_state import first_step
from ..tables.optimizers import is_keyed, note_optimizer, set_fused_steps
from .reading import ShardReader, readers_of

_Name = tuple[str, str]  # a weight's key in the source, and its optimizer's family


class _Taken(NamedTuple):
    slot: Slot
    source: _Name
    wanted: State  # the slot's state, or what its first step would make of a small weight


def _optimizers_of(*models: Model) -> Iterator[Optimizers]:
    """For each, all that train it. A hashed model's can be older than this library's import."""
    gc.collect()
    alive = live_instances(Optimizer, [own for model in models for _, own in model.parameters()])
    for model in models:
        ours = {id(parameter) for _, parameter in model.parameters()}
        found = [
            own
            for own in alive
            if not is_keyed(own)  # TorchRec's are found in the model
            and any(id(p) in ours for g in vars(own).get("param_groups", ()) for p in g["params"])
        ]
        for own in found:
            note_optimizer(own)
        yield Optimizers(model, [], found)


def _is_per_value(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (is_sharded(value) or value.dim() > 0)


def _trains(slot: Slot) -> bool:
    return slot.kind != WRAPPER and bool(slot.group) and slot.is_here


class StateTransfer:
    """Building it changes nothing. Every rank makes each call.

    Args:
        keys: The source's key for each of the target's.
    """

    def __init__(self, source: Model, target: Model, keys: Mapping[str, str]) -> None:
        self._source, self._target, self._keys, ranks = source, target, keys, target.ranks
        self._optimizers, of_source = _optimizers_of(target, source)
        # Of two optimizers of one family, the later one counts.
        theirs = {
            (slot.key, family_of(slot.kind)): slot
            for slot in of_source.slots
            if _trains(slot) and slot.state
        }
        with ranks.together():
            tensors = {
                (name, state): slot.shards(state, value)
                for name, slot in theirs.items()
                for state, value in slot.state.items()
                if _is_per_value(value)
            }
            scalars = {name: _scalars_of(slot) for name, slot in theirs.items()}
        self._readers = readers_of(tensors, ranks)
        self._scalars = {name: own for each in ranks.gather(scalars) for name, own in each.items()}
        with ranks.together():
            ours = (slot for slot in self._optimizers.slots if _trains(slot) and slot.key in keys)
            taken = filter(None, map(self._take, ours))
            self._taken = {(own.slot.key, own.source): own for own in taken}
        names = {
            pair: [state for state, value in own.wanted.items() if _is_per_value(value)]
            for pair, own in self._taken.items()
        }
        self._names = {pair: own for each in ranks.gather(names) for pair, own in each.items()}

    def left_behind(self, key: str) -> list[str]:
        """The kinds of state that the source has for a weight, unless the target takes one."""
        if any(own == key for own, _ in self._names):
            return []
        return sorted({family for (own, family), _ in self._readers if own == self._keys[key]})

    def copy(self, by_id: set[str]) -> dict[str, dict[str, ShardReader]]:
        """Copy all but the rows of the weights `by_id`. Returns the states of those, by name."""
        ranks, columns = self._target.ranks, dict[tuple[str, str], tuple[_Name, str]]()
        with ranks.together():
            for own in self._taken.values():
                self._prepare(own)
            for (key, name), own in self._taken.items():
                named = own.slot.columns(self._target) if key in by_id else {}
                columns |= {(key, column): (name, state) for state, column in named.items()}
        columns = {pair: own for each in ranks.gather(columns) for pair, own in each.items()}
        streamed = {(key, *source) for (key, _), source in columns.items()}
        for (key, name), states in self._names.items():
            slot = self._taken[key, name].slot if (key, name) in self._taken else None
            shape = shards_of(self._source.state[name[0]]).shape
            for state in (own for own in states if (key, name, own) not in streamed):
                target = slot.shards(state, slot.state[state]) if slot else None
                self._readers[name, state].copy_to(target, shape[0] if len(shape) == 2 else None)
        for flat in self._optimizers.fsdp_states:
            flat.write_back()
        return {
            key: {c: self._readers[own] for (k, c), own in sorted(columns.items()) if k == key}
            for key in by_id
        }

    def _take(self, slot: Slot) -> _Taken | None:
        """All of the state that `slot` needs, or none: one moment alone throws a weight off."""
        if (name := (self._keys[slot.key], family_of(slot.kind))) not in self._scalars:
            return None
        wanted = slot.state
        if not wanted and not slot.is_fused:
            small = torch.zeros([2] * slot.parameter.dim(), device=slot.parameter.device)
            wanted = first_step(slot.optimizer, slot.group, small).state
        has_all = all(
            (name, state) in self._readers if _is_per_value(value) else state in self._scalars[name]
            for state, value in wanted.items()
        )
        return _Taken(slot, name, wanted) if wanted and has_all else None

    def _prepare(self, taken: _Taken) -> None:
        """Set the step count and the like, and make the state that an optimizer makes lazily."""
        (slot, name, wanted), state = taken, dict(taken.slot.state)
        if slot.is_fused:
            if slot.kernel is not None:
                steps = int(self._scalars[name].get("step", 0))
                set_fused_steps(slot.kernel, max(steps, int(slot.kernel.iter)))
            return
        was = shards_of(self._source.state[name[0]]).shape
        for key, like in wanted.items():
            if not _is_per_value(like):
                value = self._scalars[name][key]
                value = max(value, float(state.get(key, 0))) if key == "step" else value
                state[key] = like.new_tensor(value) if torch.is_tensor(like) else type(like)(value)
            elif key not in state or (not is_sharded(like) and like.is_sparse):
                state[key] = _zeros(self._readers[name, key], was, slot.parameter)
        slot.assign(state)


def _scalars_of(slot: Slot) -> dict[str, float]:
    scalars = {"step": float(slot.kernel.iter)} if slot.kernel is not None else {}
    numbers = (own for own in slot.state.items() if isinstance(own[1], torch.Tensor | int | float))
    return scalars | {name: float(value) for name, value in numbers if not _is_per_value(value)}


def _zeros(state: ShardReader, was: torch.Size, parameter: torch.Tensor) -> torch.Tensor:
    """For `parameter`, what `state` is for a weight of the shape `was`."""
    if state.shape == was:
        return torch.zeros_like(parameter)
    has_rows = state.shape[:1] == was[:1]
    return parameter.new_zeros((len(parameter), *state.shape[1:]) if has_rows else state.shape)
