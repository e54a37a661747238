"""Asks an optimizer what state it gives a new parameter, by running a twin of it on a few rows."""

import inspect
import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .optimizers import Known, group_of, note_optimizer

_ROWS = 131  # some optimizers keep less state for a parameter with a side under 128
_MOST_STEPS = 32  # a wrapper may make its state only when it first acts
_OVERWRITING = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}


class InitialState(NamedTuple):
    """What each state of a new row starts from: a number, or None for the row's own weights."""

    values: dict[str, float | None]
    lr: float | None = None  # if the values hold at this learning rate alone


class _Seen(NamedTuple):
    state: torch.Tensor
    weights: torch.Tensor  # at the same moment


def initial_state(
    known: Known, parameter: torch.Tensor, sparse: bool, names: Collection[str]
) -> InitialState:
    """Those of `names` whose start can be told. Raises what the optimizer's own code raises."""
    lr = group_of(known.optimizer(), parameter).get("lr")
    other_lr = {} if lr is None else {"lr": 2 * lr + 0.5}
    weights = torch.linspace(-1, 1, _ROWS * parameter.shape[1], device="cpu").view(_ROWS, -1)
    weights[0] = 0
    at_rest, pushed, faster = (
        _first_values(known, parameter, weights, sparse, names, gradient, options)
        for gradient, options in ((0.0, {}), (0.25, {}), (0.0, other_lr))
    )
    values: dict[str, float | None] = {}
    for name in at_rest.keys() & pushed.keys():
        state, start = at_rest[name].state, float(at_rest[name].state.flatten()[0])
        if any(map(pushed[name].state.equal, (pushed[name].weights, weights.to(parameter.dtype)))):
            values[name] = None
        # What is made from the first gradient, as SGD's momentum is, starts as it would from none.
        elif state.eq(start).all() or not state.equal(pushed[name].state):
            values[name] = start
    numbers = [name for name, value in values.items() if value is not None]
    follows_lr = any(float(faster[name].state.flatten()[0]) != values[name] for name in numbers)
    return InitialState(values, float(lr) if follows_lr and lr is not None else None)


def _twin(known: Known, parameter: torch.Tensor, stand_in: torch.Tensor, options: Any) -> Any:
    """An optimizer built as the known one was, but for `stand_in` alone."""
    optimizer, inner = known.optimizer(), known.inner()
    if inner is not None:
        first = _twin(note_optimizer(inner), parameter, stand_in, options)
    else:
        group = {n: v for n, v in group_of(optimizer, parameter).items() if n != "param_names"}
        first = [group | options | {"params": [stand_in]}]
    # The defaults tell the arguments of an optimizer that was unpickled, or built before us.
    left = list(inspect.signature(type(optimizer).__init__).parameters)[2 + len(known.args) :]
    defaults = {n: v for n, v in getattr(optimizer, "defaults", {}).items() if n in left}
    return type(optimizer)(first, *known.args, **defaults | known.kwargs)


def _first_values(
    known: Known,
    parameter: torch.Tensor,
    weights: torch.Tensor,
    sparse: bool,
    names: Collection[str],
    gradient: float,
    options: dict[str, Any],
) -> dict[str, _Seen]:
    """Each state as the twin made it, before a step changed it."""
    devices = [parameter.device] if parameter.device.type == "cuda" else []
    with torch.inference_mode(False), torch.random.fork_rng(devices), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the real optimizer has given its own
        stand_in = nn.Parameter(weights.to(parameter, copy=True))
        twin = _twin(known, parameter, stand_in, options)
        getattr(twin, "train", lambda: None)()  # the schedule-free ones step only after this
        watcher = _Watcher(twin, stand_in, names)
        watcher.keep()

        def closure() -> torch.Tensor:
            dense = torch.full_like(stand_in, gradient)
            stand_in.grad = dense.to_sparse(1) if sparse else dense
            return dense.sum()

        takes_closure = "closure" in inspect.signature(twin.step).parameters
        for _ in range(_MOST_STEPS):
            if len(watcher.seen) == len(names):
                break
            closure()
            with watcher:
                twin.step(**{"closure": closure} if takes_closure else {})
            watcher.keep()
    return watcher.seen


class _Watcher(TorchDispatchMode):
    """Copies each state of `parameter` just before the first operation that reads it."""

    def __init__(self, optimizer: Any, parameter: torch.Tensor, names: Collection[str]) -> None:
        super().__init__()
        self._optimizer, self._parameter, self._names = optimizer, parameter, names
        self.seen: dict[str, _Seen] = {}

    def keep(self, read: Collection[int] | None = None) -> None:
        """Copy the states that are new, or those of them whose memory is about to be `read`."""
        for name, value in self._optimizer.state.get(self._parameter, {}).items():
            is_new = name in self._names and name not in self.seen and torch.is_tensor(value)
            if is_new and (read is None or _memory_of(value) in read):
                copies = (t.detach().to_dense().cpu().clone() for t in (value, self._parameter))
                self.seen[name] = _Seen(*copies)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            inputs = args[1:] if func.overloadpacket.__name__ in _OVERWRITING else args
            self.keep({_memory_of(each) for each in tree_leaves(inputs) if torch.is_tensor(each)})
        return func(*args, **(kwargs or {}))


def _memory_of(tensor: torch.Tensor) -> int:
    return id(tensor) if tensor.is_sparse else tensor.untyped_storage().data_ptr()
