"""Asks an optimizer what state it gives a new parameter, by running a twin of it on a few rows."""

import contextlib
import copy
import inspect
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .optimizers import Known, group_of, is_setting, known_optimizers, note_optimizer, tensors_in

_ROWS = 131  # some optimizers keep less state for a parameter with a side under 128
_MOST_STEPS = 32  # a wrapper may make its state only when it first acts
ABSENT = object()
_OVERWRITING = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}


class InitialState(NamedTuple):
    """What each state of a new row starts from: a number, or None for the row's own weights."""

    values: dict[str, float | None]
    lr: float | None = None  # if the values hold at this learning rate alone


class FirstStep(NamedTuple):
    state: dict[Any, Any]  # a parameter's, after it
    counters: dict[str, Any]  # the group's options that it changed, as they were, or ABSENT


class _Seen(NamedTuple):
    state: torch.Tensor
    weights: torch.Tensor  # at the same moment


class _Trial(NamedTuple):
    stepper: Known  # the holder, or a wrapper that puts state into it
    holder: Known
    parameter: torch.Tensor
    sparse: bool
    names: Collection[str]


def initial_state(
    holder: Known, parameter: torch.Tensor, sparse: bool, names: Collection[str]
) -> tuple[InitialState, Exception | None]:
    """Those of `holder`'s states `names` whose start can be told, and what a twin raised."""
    values: dict[str, float | None] = {}
    lr, failure = None, None
    for known in known_optimizers(parameter):
        left = [name for name in names if name not in values]
        if left and _writes_to(known, holder):
            try:
                found = _try(_Trial(known, holder, parameter, sparse, left))
                values, lr = values | found.values, found.lr if lr is None else lr
            except Exception as error:  # the optimizer's own code can raise anything
                failure = error
    return InitialState(values, lr), failure


def twin_of(
    optimizer: Optimizer, group: Mapping[str, object], parameter: torch.Tensor
) -> Optimizer:
    """A new optimizer like `optimizer`, for `parameter` alone, with the options of `group`."""
    with _aside(parameter.device):
        return _twins(known := note_optimizer(optimizer), parameter, parameter, group)[known]


def first_step(optimizer: Optimizer, group: Mapping[str, object], like: torch.Tensor) -> FirstStep:
    """What a twin does in its first step, on a small parameter `like` this."""
    with _aside(like.device):
        twin = twin_of(optimizer, group, stand_in := nn.Parameter(like.clone()))
        step = _stepper(twin, stand_in, 0.25, isinstance(optimizer, torch.optim.SparseAdam))
        (options,) = twin.param_groups
        before = copy.deepcopy({name: own for name, own in options.items() if name != "params"})
        step()
    changed = [
        n for n in options if n != "params" and repr(options[n]) != repr(before.get(n, ABSENT))
    ]
    return FirstStep(twin.state.get(stand_in, {}), {n: before.get(n, ABSENT) for n in changed})


@contextlib.contextmanager
def _aside(device: torch.device) -> Iterator[None]:
    devices = [device] if device.type == "cuda" else []
    with torch.inference_mode(False), torch.random.fork_rng(devices), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the real optimizer has given its own
        yield


def _stepper(
    twin: Any,
    stand_in: torch.Tensor,
    gradient: float,
    sparse: bool,
    around: AbstractContextManager[object] | None = None,
) -> Callable[[], None]:
    getattr(twin, "train", lambda: None)()  # the schedule-free ones step only after this
    takes_closure = "closure" in inspect.signature(twin.step).parameters

    def closure() -> torch.Tensor:
        dense = torch.full_like(stand_in, gradient)
        stand_in.grad = dense.to_sparse(1) if sparse else dense
        return dense.sum()

    def step() -> None:
        closure()
        with around or contextlib.nullcontext():
            twin.step(**{"closure": closure} if takes_closure else {})

    return step


def _writes_to(known: Known, holder: Known) -> bool:
    if vars(known.optimizer()).get("state") is holder.optimizer().state:
        return True
    return known.inner() is not None and _writes_to(note_optimizer(known.inner()), holder)


def _try(trial: _Trial) -> InitialState:
    parameter = trial.parameter
    lr = group_of(trial.holder.optimizer(), parameter).get("lr")
    other_lr = {} if lr is None else {"lr": 2 * lr + 0.5}
    weights = torch.linspace(-1, 1, _ROWS * parameter.shape[1], device="cpu").view(_ROWS, -1)
    weights[0] = 0
    at_rest, pushed, faster = (
        _first_values(trial, weights, gradient, options)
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


def _twins(
    known: Known, parameter: torch.Tensor, stand_in: torch.Tensor, options: Mapping[str, object]
) -> dict[Known, Optimizer]:
    """Optimizers like the known one and those that it wraps, but for `stand_in` alone."""
    if known.inner() is not None:
        twins = _twins(inner := note_optimizer(known.inner()), parameter, stand_in, options)
        return twins | {known: _build(known, type(known.optimizer()), twins[inner])}
    group = {**group_of(known.optimizer(), parameter), **options, "params": [stand_in]}
    group.pop("param_names", None)
    kinds = [kind for kind in type(known.optimizer()).__mro__[:-1] if "__init__" in vars(kind)]
    # A constructor that takes a model is passed over for its base's, unless it sets state.
    while len(kinds) > 1 and "state" not in vars(kinds[0])["__init__"].__code__.co_names:
        with contextlib.suppress(Exception):
            return {known: _build(known, kinds[0], [dict(group)])}
        del kinds[0]
    return {known: _build(known, kinds[0], [group])}


def _build(known: Known, kind: Any, first: object) -> Optimizer:
    """A twin, by the constructor of `kind`, which is the optimizer's class or a base of it."""
    optimizer = known.optimizer()
    twin, is_own = object.__new__(type(optimizer)), kind.__init__ is type(optimizer).__init__
    settings = known.settings if is_own else None
    held = {
        name: value
        for name, value in vars(optimizer).items()  # its `step` may be a scheduler's wrapper
        if name != "step" and (inspect.isfunction(value) or (not settings and is_setting(value)))
    }
    if not is_own:
        vars(twin).update(copy.deepcopy(held))
    if known.inner() is None:  # a wrapper's are its inner optimizer's
        held |= getattr(optimizer, "defaults", {})
    args, kwargs = settings or ((), {})
    left = list(inspect.signature(kind.__init__).parameters)[2 + len(args) :]
    kind.__init__(twin, first, *args, **{n: held[n] for n in left if n in held} | kwargs)
    return twin


def _first_values(
    trial: _Trial, weights: torch.Tensor, gradient: float, options: Mapping[str, object]
) -> dict[str, _Seen]:
    """Each state as the twin made it, before a step changed it."""
    stepper, holder, parameter, sparse, names = trial
    with _aside(parameter.device):
        stand_in = nn.Parameter(weights.to(parameter, copy=True))
        twins = _twins(stepper, parameter, stand_in, options)
        watcher = _Watcher(twins.get(holder, twins[stepper]), stand_in, names)
        step = _stepper(twins[stepper], stand_in, gradient, sparse, watcher)
        watcher.keep()
        for _ in range(_MOST_STEPS):
            if len(watcher.seen) == len(names):
                break
            step()
            watcher.keep()
    return watcher.made | watcher.seen


class _Watcher(TorchDispatchMode):
    """Copies each state of `parameter` just before the first operation that reads it."""

    def __init__(
        self, optimizer: Optimizer, parameter: torch.Tensor, names: Collection[str]
    ) -> None:
        super().__init__()
        self._optimizer, self._parameter, self._names = optimizer, parameter, names
        self.seen: dict[str, _Seen] = {}
        self.made: dict[str, _Seen] = {}  # as they appeared; some are gone again by a step's end

    def keep(self, read: Collection[int] | None = None) -> None:
        """Copy the states that are new, or those of them whose memory is about to be `read`."""
        for name, value in tensors_in(self._optimizer.state.get(self._parameter, {})):
            if name in self._names and name not in self.seen:
                copies = (t.detach().to_dense().cpu().clone() for t in (value, self._parameter))
                self.made.setdefault(name, now := _Seen(*copies))
                if read is None or _memory_of(value) in read:
                    self.seen[name] = now

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            inputs = args[1:] if func.overloadpacket.__name__ in _OVERWRITING else args
            self.keep({_memory_of(each) for each in tree_leaves(inputs) if torch.is_tensor(each)})
        return func(*args, **(kwargs or {}))


def _memory_of(tensor: torch.Tensor) -> int:
    return id(tensor) if tensor.is_sparse else tensor.untyped_storage().data_ptr()
