"""Finds the optimizers that train a parameter.

A row's state has to move to and from the store from the first forward of a resumed job on, which
is before any optimizer has stepped. So optimizers are noted as they are built. PyTorch has no hook
for that, and importing this file gives `torch.optim.Optimizer` a `__new__`. An optimizer that was
built before the import shows itself at its first step, which does have a hook.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook


@dataclass(eq=False)
class Known:
    """An optimizer, which this does not keep alive, and what its constructor was given."""

    optimizer: Callable[[], Any]
    inner: Callable[[], Any] = lambda: None  # the first argument, if that is an optimizer
    args: tuple[Any, ...] = ()  # the others
    kwargs: dict[str, Any] = field(default_factory=dict)
    size: int = 0  # its number of parameters, when they were last indexed


_known: dict[int, Known] = {}  # by the optimizer's id, the oldest first
_by_parameter: dict[int, list[Known]] | None = None  # by the parameter's id; None if out of date
_listeners: "weakref.WeakSet[Any]" = weakref.WeakSet()


def note_optimizer(optimizer: Any) -> Known:
    """Make an optimizer known, or have its parameters looked at again."""
    global _by_parameter
    key, known, _by_parameter = id(optimizer), _known, None
    if key not in known:
        known[key] = Known(weakref.ref(optimizer, lambda _: known.pop(key)))
    return known[key]


def known_optimizers(parameter: torch.Tensor) -> list[Known]:
    """Those that train `parameter`, the oldest first. A wrapper may share another's `state`."""
    global _by_parameter
    if (index := _by_parameter) is None:
        index = _by_parameter = defaultdict(list)
        for known in list(_known.values()):
            parameters = _parameters_of(known.optimizer())
            known.size = len(parameters)
            for own in parameters:
                index[id(own)].append(known)
    return [known for known in index.get(id(parameter), ()) if known.optimizer() is not None]


def group_of(optimizer: Any, parameter: torch.Tensor) -> dict[str, Any]:
    """The options under which `optimizer` trains `parameter`."""
    groups = (g for g in optimizer.param_groups if any(p is parameter for p in g["params"]))
    return next(groups, {})


def call_before_steps(listener: Any) -> None:
    """Call `listener.before_step(optimizer)` at every optimizer's step, until it returns true."""
    _listeners.add(listener)


def nested_optimizers(optimizer: Any) -> Iterator[Any]:
    """The optimizers inside TorchRec's wrappers, and then each wrapper that can hold state."""
    if hasattr(optimizer, "optimizers"):
        for _, inner in optimizer.optimizers:
            yield from nested_optimizers(inner)
        return
    if hasattr(optimizer, "_optimizer"):
        yield from nested_optimizers(optimizer._optimizer)
    yield optimizer


def _parameters_of(optimizer: Any) -> list[torch.Tensor]:
    """No parameters for a trainer's wrapper, which passes `state` on, or for TorchRec's."""
    own = getattr(optimizer, "__dict__", {})
    if "state" not in own or isinstance(own.get("params"), Mapping):
        return []
    return [p for group in own.get("param_groups", ()) for p in group["params"]]


def _new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    optimizer = super(Optimizer, cls).__new__(cls)  # type: ignore[misc]
    known = note_optimizer(optimizer)
    first = args[0] if args else next(iter(kwargs.values()), None)
    known.args = args[1:]
    known.kwargs = {name: value for name, value in kwargs.items() if value is not first}
    if isinstance(first, Optimizer):
        known.inner = weakref.ref(first)
    return optimizer


@torch.compiler.disable
def _before_step(optimizer: Any, *_: Any) -> None:
    known = _known.get(id(optimizer))
    if known is None or known.size != len(_parameters_of(optimizer)):
        note_optimizer(optimizer)
    for listener in list(_listeners):
        if listener.before_step(optimizer):
            _listeners.discard(listener)


Optimizer.__new__ = _new  # type: ignore[method-assign, assignment]
register_optimizer_step_pre_hook(_before_step)
