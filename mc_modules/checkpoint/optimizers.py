"""Finds a model's optimizers, and lists their state by the name of each parameter.

In a checkpoint, `optimizer.state.<parameter>.<name>` is each value of that state, and
`optimizer.notes` has for each parameter its optimizer's kind, its group's options, and the step
count that FBGEMM leaves out of its state.
"""

from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..tables.module_weights import ModuleWeights
from ..tables.optimizers import nested_optimizers, note_optimizer
from .model import Model, by_prefix, is_sharded, plain_key

STATE, NOTES = "optimizer.state.", "optimizer.notes"
FUSED = "fused"


@dataclass
class Slot:
    """One parameter in one optimizer."""

    names: list[str]  # its key, and then what a stock checkpoint may call it
    parameter: Any
    optimizer: Any  # one that holds state itself
    group: MutableMapping[str, Any]
    is_given: bool  # whether the caller passed the optimizer, or we found it in the model
    is_fused: bool  # if so, its state exists from the start and is only written in place

    @property
    def key(self) -> str:
        return self.names[0]

    @property
    def weight_key(self) -> str:
        """The parameter's key. That of its slot in each further optimizer has one more +."""
        return self.key.rstrip("+")

    @property
    def kind(self) -> str:
        return FUSED if self.is_fused else type(self.optimizer).__name__

    @property
    def state(self) -> dict[str, Any]:
        state = self.optimizer.state.get(self.parameter, {})
        return without_bookkeeping(state) if self.is_fused else dict(state)

    @property
    def kernel(self) -> Any:
        """The FBGEMM module that updates the parameter on this rank, if it counts steps."""
        module = getattr(self.optimizer, "_emb_module", None)
        return module if isinstance(getattr(module, "iter", None), torch.Tensor) else None

    def set_step(self, step: int) -> None:
        self.kernel.iter.fill_(step)
        if hasattr(self.kernel, "iter_cpu"):  # FBGEMM's own set_optimizer_step leaves this copy
            self.kernel.iter_cpu.fill_(step)


def without_bookkeeping(state: Mapping[str, Any]) -> dict[str, Any]:
    """`state` without a fused optimizer's placeholder, and its count for each shard."""
    return {n: v for n, v in state.items() if n != "stateless" and not n.endswith(".iter")}


def given_optimizers(optimizer: Any) -> list[Any]:
    """The `optimizer` argument, which is None, one, or several in a list or a dict."""
    if isinstance(optimizer, Mapping):
        optimizer = list(optimizer.values())
    given = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    for each in given:
        if each is not None and not hasattr(each, "param_groups"):
            raise TypeError(
                f"Expected an optimizer or a list of them, not {type(each).__name__}. Put anything "
                "else, such as a scheduler's state_dict(), in extra."
            )
    return [each for each in given if each is not None]


def slots_of(model: Model, given: list[Any]) -> list[Slot]:
    """Those of the `given` optimizers, and of the fused ones and the tables' own in `model`."""
    fused = dict(_fused_optimizers(model.module))
    names = {id(p): plain_key(name) for name, p in model.module.named_parameters()}
    for prefix, optimizer in fused.items():
        names |= {id(p): plain_key(prefix + key) for key, p in optimizer.params.items()}
    sharded = {
        plain_key(key) for key, value in model.state.items() if hasattr(value, "local_shards")
    }
    nodes = {id(node): (node, True) for root in given for node in nested_optimizers(root)}
    for node, _ in nodes.values():
        note_optimizer(node)
    for root in (*fused.values(), *_found_optimizers(model)):
        nodes |= {
            id(node): (node, False) for node in nested_optimizers(root) if id(node) not in nodes
        }
    aliases = {
        id(p): key for node, _ in nodes.values() for key, p in getattr(node, "params", {}).items()
    }
    slots: dict[str, Slot] = {}
    held: set[int] = set()
    for node, is_given in nodes.values():
        for index, (parameter, group) in enumerate(_parameters(node, held)):
            if hasattr(parameter, "is_stand_in"):  # for waiting gradients, and has no state
                continue
            key = names.get(id(parameter)) or f"#{aliases.get(id(parameter), index)}"
            is_fused = hasattr(node, "params") and not hasattr(node, "_optimizer")
            if key in sharded and not is_fused and not is_sharded(parameter):
                continue  # a rank's view of a fused table, which gets no gradient
            while key in slots:
                key += "+"
            known_as = [key, aliases.get(id(parameter), key), *([] if is_fused else [str(index)])]
            slots[key] = Slot(known_as, parameter, node, group, is_given, is_fused)
            held.add(id(parameter))
    return list(slots.values())


def _fused_optimizers(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """The outermost ones, each with what goes before its keys."""
    taken: tuple[str, ...] = ()
    for prefix, child in by_prefix(module):
        if hasattr(type(child), "fused_optimizer") and not prefix.startswith(taken):
            taken += (prefix,)
            yield prefix, child.fused_optimizer


def _found_optimizers(model: Model) -> Iterator[Any]:
    for placed in model.tables:
        if isinstance(weights := placed.table.weights, ModuleWeights):
            yield from weights.optimizers()
    for parameter in model.module.parameters():
        in_backward = getattr(parameter, "_in_backward_optimizers", ())
        yield from (each for each in in_backward if not hasattr(each, "params"))


def _parameters(node: Any, held: set[int]) -> list[tuple[Any, MutableMapping[str, Any]]]:
    """Each with its group. A wrapper has only those that it made up, as a warm-up does."""
    if hasattr(node, "_optimizer"):
        return [(p, {}) for p in node.params.values() if id(p) not in held]
    if hasattr(node, "params"):
        return [(p, next(iter(node.param_groups), {})) for p in node.params.values()]
    return [(p, group) for group in node.param_groups for p in group["params"]]


def notes_of(slots: list[Slot]) -> dict[str, dict[str, Any]]:
    """This rank's part of `optimizer.notes`."""
    options = {
        id(slot.group): {n: v for n, v in slot.group.items() if n not in ("params", "param_names")}
        for slot in slots
    }
    return {
        slot.key: {
            "kind": slot.kind,
            "options": options[id(slot.group)],
            "step": None if slot.kernel is None else int(slot.kernel.iter),
        }
        for slot in slots
    }


def entries_of(slots: list[Slot], notes: list[dict[str, dict[str, Any]]]) -> dict[str, Any]:
    """What a checkpoint holds of `slots`, given every rank's `notes`."""
    merged: dict[str, dict[str, Any]] = {}
    for key, note in (item for theirs in notes for item in theirs.items()):
        if key not in merged or not merged[key]["options"]:  # a rank without the table has none
            merged[key] = note
    entries: dict[str, Any] = {NOTES: merged}
    for slot in slots:
        for name, value in slot.state.items():
            is_sparse = type(value) is torch.Tensor and value.is_sparse
            entries[f"{STATE}{slot.key}.{name}"] = value.to_dense() if is_sparse else value
    return entries
