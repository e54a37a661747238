"""Finds the optimizers that train a parameter.

A row's state has to move to and from the store from the first forward of a resumed job on, which
is before any optimizer has stepped. So optimizers are noted as they are built. PyTorch has no hook
for that, and importing this file gives `torch.optim.Optimizer` a `__new__`. An optimizer that was
built before the import shows itself at its first step, which does have a hook.
"""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import chain, count, repeat, takewhile
from numbers import Number
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves


@dataclass(eq=False)
class Known:
    """An optimizer, which this does not keep alive, and what its constructor was given."""

    optimizer: Callable[[], Any]
    inner: Callable[[], Any] = lambda: None  # the optimizer that it was given to wrap
    # Its other arguments, by position and by name; None if it was unpickled, or built before us.
    settings: tuple[tuple[object, ...], dict[str, object]] | None = None
    parameters: list[int] = field(default_factory=list)  # their ids, when last indexed
    age: int = field(default_factory=count().__next__)  # lower for one that was built earlier


class Listener(Protocol):
    def before_step(self, optimizer: Optimizer) -> bool: ...


_PLAIN = {torch.Tensor, int, float, bool, str, type(None)}
_known: dict[int, Known] = {}  # by the optimizer's id, the oldest first
_by_parameter: dict[int, list[Known]] | None = None  # by the parameter's id; None if out of date
_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()


def note_optimizer(optimizer: Optimizer) -> Known:
    """Make an optimizer known, or have its parameters looked at again."""
    global _by_parameter
    key, known, _by_parameter = id(optimizer), _known, None
    if key not in known:
        known[key] = Known(weakref.ref(optimizer, lambda _: known.pop(key)))
        for value in vars(optimizer).values():  # none yet, if it is being built
            if isinstance(value, Optimizer):
                known[key].inner = weakref.ref(value)
    return known[key]


def _index() -> dict[int, list[Known]]:
    global _by_parameter
    if (index := _by_parameter) is None:
        index = _by_parameter = defaultdict(list)
        for known in list(_known.values()):
            known.parameters = _parameters_of(known.optimizer())
            for own in known.parameters:
                index[own].append(known)
    return index


def known_optimizers(parameter: torch.Tensor) -> list[Known]:
    """Those that train `parameter`, the oldest first, wrappers included."""
    return [known for known in _index().get(id(parameter), ()) if known.optimizer() is not None]


def state_addresses(parameters: Sequence[torch.Tensor]) -> object:
    """Where the optimizers' states of `parameters` are. Unless all are plain, no two are equal."""
    known = list(map(_index().get, map(id, parameters), repeat(())))
    pairs = chain.from_iterable(map(zip, known, map(repeat, parameters)))
    states = [(getattr(own.optimizer(), "state", None) or {}).get(p, {}) for own, p in pairs]
    if not all(map(isinstance, states, repeat(dict))):
        return object()
    values = [*chain.from_iterable(map(dict.values, states))]
    tensors = [*filter(torch.Tensor.__instancecheck__, values)]
    if not _PLAIN.issuperset(map(type, values)) or any(map(attrgetter("is_sparse"), tensors)):
        return object()
    sizes = [*map(len, states), *map(attrgetter("nbytes"), tensors)]
    return known, sizes, [*map(torch.Tensor.data_ptr, tensors)]


def state_holders(parameter: torch.Tensor) -> list[Known]:
    """One of `parameter`'s optimizers for each `state` that they have, the oldest first."""
    holders: dict[int, Known] = {}
    for known in known_optimizers(parameter):
        state = vars(known.optimizer()).get("state")  # a property passes on another's
        if state is not None and (known.inner() is None or state.get(parameter)):
            holders.setdefault(id(state), known)
    return list(holders.values())


def tensors_in(state: Any, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in a parameter's state, by name. A nested one's name is its path."""
    for key, value in state.items() if isinstance(state, dict) else enumerate(state):
        if isinstance(value, torch.Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, dict | list | tuple | deque):
            yield from tensors_in(value, f"{prefix}{key}.")


def is_setting(value: object) -> bool:
    """Whether a constructor's argument is one that leads to no model and no optimizer."""
    return all(
        isinstance(leaf, str | Number | Enum | type | torch.dtype | None)
        or (type(leaf) is torch.Tensor and leaf.numel() == 1)
        for leaf in tree_leaves(value)
    )


def group_of(optimizer: Optimizer, parameter: torch.Tensor) -> dict[str, Any]:
    """The options under which `optimizer` trains `parameter`."""
    groups = (g for g in optimizer.param_groups if any(p is parameter for p in g["params"]))
    return next(groups, {})


def set_fused_steps(module: Any, steps: int) -> None:
    """Set the count of one of FBGEMM's modules, whose own method leaves the copy on the host."""
    module.iter.fill_(steps)
    if hasattr(module, "iter_cpu"):
        module.iter_cpu.fill_(steps)


def call_before_steps(listener: Listener) -> None:
    """Call `listener.before_step(optimizer)` at every optimizer's step, until it returns true."""
    _listeners.add(listener)


def is_keyed(optimizer: object) -> bool:
    """Whether it is one of TorchRec's, which have their parameters by name."""
    return hasattr(type(optimizer), "save_param_groups")


def inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Those that a wrapper holds, under any name, alone or in a list."""
    held = [v for name, v in vars(optimizer).items() if name not in ("state", "param_groups")]
    return [own for own in tree_leaves(held) if hasattr(own, "param_groups")]


def nested_optimizers(optimizer: Optimizer, around: tuple[int, ...] = ()) -> Iterator[Optimizer]:
    """The optimizers inside `optimizer`, the innermost first, and then itself."""
    if id(optimizer) not in around:
        for inner in inner_optimizers(optimizer):
            yield from nested_optimizers(inner, (*around, id(optimizer)))
        yield optimizer


def _parameters_of(optimizer: Optimizer) -> list[int]:
    """Their ids; none for TorchRec's wrappers, whose `state` is a view by name."""
    if is_keyed(optimizer):
        return []
    groups = getattr(optimizer, "param_groups", ())
    return list(map(id, chain.from_iterable(group["params"] for group in groups)))


def _new(cls: type, /, *args: object, **kwargs: object) -> Optimizer:
    optimizer = super(Optimizer, cls).__new__(cls)  # type: ignore[misc]
    known = note_optimizer(optimizer)
    if args or kwargs:
        named = {name: value for name, value in kwargs.items() if is_setting(value)}
        known.settings = tuple(takewhile(is_setting, args[1:])), named
    for value in args[:1] or kwargs.values():
        if isinstance(value, Optimizer):
            known.inner = weakref.ref(value)
    return optimizer


@torch.compiler.disable
def _before_step(optimizer: Optimizer, *_: object) -> None:
    known = _known.get(id(optimizer))
    if known is None or known.parameters != _parameters_of(optimizer):
        note_optimizer(optimizer)
    for listener in list(_listeners):
        if listener.before_step(optimizer):
            _listeners.discard(listener)


Optimizer.__new__ = _new  # type: ignore[method-assign, assignment]
register_optimizer_step_pre_hook(_before_step)
