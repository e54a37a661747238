"""A pretended GPU: real CPU tensors that are held to CUDA's rules.

PyTorch's fake CUDA tensors have no values, which the exchange needs. So here a mode sees each call
that Python makes to PyTorch, and keeps a note on each storage of where it is supposed to be. It

- refuses a call that mixes the device's tensors with the host's, or shows the former to NumPy;
- refuses host tensors in a collective, as NCCL does, and in our kernels and FBGEMM's;
- refuses a tensor that one stream made and another uses without `record_stream`;
- lists the calls that would make the host wait for the device.

What C++ makes on its own, such as a gradient, has no note and counts as the device's.
"""

import sys
from contextlib import ExitStack, contextmanager
from functools import wraps
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen as Fbgemm,
)
from torch.overrides import TorchFunctionMode

from mc_modules.core import cpu as kernels
from mc_modules.core import jobs
from mc_modules.core.layout import local_starts

HOST, DEVICE = torch.device("cpu"), torch.device("cpu", 1)

_WAITING = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__"),
    *("__format__", "__repr__", "equal", "allclose", "nonzero", "argwhere", "masked_select"),
    *("unique", "unique_consecutive", "bincount", "isin", "coalesce"),
}
_FROM_DATA = {"tensor", "as_tensor", "new_tensor", "asarray"}
_QUESTIONS = {"__get__", "__set__", "__len__", "__hash__", "size", "dim", "numel", "data_ptr"}
_MIXING = {"_has_compatible_shallow_copy_type", "view_as", "expand_as", "__deepcopy__"}


class DeviceError(BaseException):
    """Not an `Exception`, so that nothing takes it for a bad batch."""


def _tensors(values):
    if isinstance(values, torch.Tensor):
        return [values]
    if isinstance(values, dict):
        values = list(values.values())
    return [t for own in values for t in _tensors(own)] if isinstance(values, list | tuple) else []


def _notes(tensor):
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_sparse:
        return {}
    return vars(tensor.untyped_storage())


def _on_host(tensor):
    return _notes(tensor).get("on_host", False)


def _on_device(tensor):
    return not (_on_host(tensor) or tensor.is_meta)


def _note_host(values):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(values):
            _notes(tensor)["on_host"] = True
    return values


def _caller():
    """The innermost frame outside this file and PyTorch's layers of dispatch."""
    frame = sys._getframe()
    while frame.f_globals.get("__name__") in (__name__, "torch.overrides", "torch._tensor"):
        frame = frame.f_back
    return frame


class PretendedGpu(TorchFunctionMode):
    """`waits` has the place of each call that would have waited for the device."""

    current = None

    def __init__(self):
        super().__init__()
        self.waits, self._stream = [], None

    @contextmanager
    def other_stream(self):
        """Tensors made in this block need `record_stream` before they are used after it."""
        self._stream = object()
        try:
            yield
        finally:
            self._stream = None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name in _QUESTIONS:
            return self._answer(function, args, kwargs)
        if name == "record_stream":
            _notes(args[0]).pop("stream", None)
            return None
        given = _tensors((args, kwargs))
        self.check_streams(given)
        if name in ("to", "cpu"):
            return self._move(name, args, kwargs)
        target = kwargs.get("device")
        if target is not None and torch.device(target) == DEVICE:
            kwargs["device"] = HOST
        if target is None:
            on_device = any(map(_on_device, given[:1] if name == "new_tensor" else given))
        else:
            on_device = torch.device(target) == DEVICE
        self._check(name, args, kwargs, given, on_device)
        return self._place(function(*args, **kwargs), given, on_device)

    def check_streams(self, tensors):
        if self._stream is None and any(_notes(t).get("stream") for t in tensors):
            raise DeviceError("Another stream made this tensor, and it was not recorded on this.")

    def _answer(self, function, args, kwargs):
        answer = function(*args, **kwargs)
        attribute = getattr(getattr(function, "__self__", None), "__name__", None)
        if attribute in ("device", "is_cpu") and _on_device(args[0]):
            # A ShardedTensor compares its shards with their placement, which is on the CPU.
            is_shard = _caller().f_globals["__name__"].startswith("torch.distributed")
            return answer if is_shard else attribute == "device" and DEVICE
        return answer

    def _place(self, result, given, on_device):
        old = {id(_notes(tensor)) for tensor in given}
        for notes in map(_notes, _tensors(result)):
            if id(notes) not in old:
                notes.update(on_host=not on_device, stream=on_device and self._stream)
        return result

    def _move(self, name, args, kwargs):
        tensor, copy, rest = args[0], kwargs.pop("copy", False), args[1:]
        if name == "cpu":
            rest = (HOST,)
        elif rest and isinstance(rest[0], torch.Tensor) and not rest[0].is_meta:
            rest = (HOST if _on_host(rest[0]) else DEVICE, rest[0].dtype, *rest[1:])
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*rest, **kwargs)
        on_device = _on_device(tensor) if device is None else device == DEVICE
        crosses = on_device != _on_device(tensor)
        if crosses and not non_blocking:
            self._wait(name)
        device = HOST if device == DEVICE else device
        return self._place(tensor.to(device, dtype, copy=copy or crosses), [tensor], on_device)

    def _check(self, name, args, kwargs, given, on_device):
        unsized = kwargs.get("output_size") is None
        if name in _FROM_DATA:
            if on_device and not (isinstance(args[-1], torch.Tensor) and _on_device(args[-1])):
                self._wait(name)
        elif not any(map(_on_device, given)) or name in _MIXING:
            return
        elif name in ("numpy", "__array__"):
            raise DeviceError("NumPy cannot read a tensor on the device.")
        elif name == "_assert_async" and len(args[-1].encode()) > 254:
            raise DeviceError("The message of an assertion must be shorter than 255 bytes.")
        elif name == "copy_":
            if _on_host(args[0]) != _on_host(args[1]) and not kwargs.get("non_blocking"):
                self._wait(name)
        elif name in ("__getitem__", "__setitem__"):
            self._check_indexing(*args)
        elif any(_on_host(tensor) and tensor.dim() for tensor in given):
            raise DeviceError(f"{name} was given tensors of both the host and the device.")
        elif (
            name in _WAITING
            or (name == "where" and len(args) == 1)
            or (name == "repeat_interleave" and _repeats_vary(args) and unsized)
        ):
            self._wait(name)

    def _check_indexing(self, tensor, index, *value):
        parts = index if isinstance(index, tuple) else (index,)
        picks = [part for part in parts if isinstance(part, torch.Tensor | list | np.ndarray)]
        bounds = _tensors([(part.start, part.stop) for part in parts if isinstance(part, slice)])
        if _on_host(tensor) and any(_on_device(pick) and pick.dim() for pick in _tensors(picks)):
            raise DeviceError("A tensor of the host was indexed by one on the device.")
        crosses = [own for own in _tensors(value) if _on_host(own) != _on_host(tensor)]
        if picks and any(own.dim() for own in crosses):
            raise DeviceError("An indexed assignment was given values from another device.")
        if (
            crosses
            or any(map(_on_device, bounds))
            or (picks and value and not _tensors(value))  # the number is uploaded
            or not all(map(_is_plain_index, picks))
        ):
            self._wait("indexing")

    def _wait(self, name):
        frame = _caller()
        self.waits.append(f"{frame.f_globals['__name__']}:{frame.f_lineno} {name}")


def _repeats_vary(args):
    return isinstance(args[min(1, len(args) - 1)], torch.Tensor)


def _is_plain_index(pick):
    is_tensor = isinstance(pick, torch.Tensor)
    return is_tensor and _on_device(pick) and pick.dim() and pick.dtype != torch.bool


def _unwatched(function):
    @wraps(function)
    def call(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return call


def _on_one_device(gpu, function, host_too=False):
    """`function` as a kernel of the device, or of the host too if all its tensors are there."""

    @wraps(function)
    def call(*args, **kwargs):
        given = _tensors((args, kwargs))
        on_host = host_too and all(map(_on_host, given))
        if not on_host and any(map(_on_host, given)):
            raise DeviceError(f"{function.__name__} was given a tensor of the host.")
        if not on_host and not all(t.is_contiguous() for t in given):
            raise DeviceError(f"{function.__name__} was given a tensor that is not contiguous.")
        gpu.check_streams(given)
        result = function(*args, **kwargs)
        return _note_host(result) if on_host else result

    return _unwatched(call)


def as_a_kernel(function, name):
    """A launch of one of Triton's, under the pretended GPU if there is one."""
    if PretendedGpu.current is None:
        return function
    function.__name__ = name
    return _on_one_device(PretendedGpu.current, function)


def padding(remap):
    """Numba's step, with the log that Triton's leaves: a column for each id, most of them idle."""

    @wraps(remap)
    def call(maps, ids, counts, rows, log):
        overflows = remap(maps, ids, counts, rows, log)
        for line in maps:
            begin, end, used = line[[jobs.BEGIN, jobs.END, jobs.LOGGED]].tolist()
            admitted, own = log[:, begin : begin + used].clone(), log[:, begin:end]
            own.zero_()[0].fill_(-1)
            own[:, end - begin - used :].copy_(admitted)
            line[jobs.LOGGED] = end - begin
        return overflows

    return call


def _replacements(gpu):
    """(owner, name, a function from the real thing to the pretended one)."""

    def in_the_mode(run_backward):  # a mode is off while it handles Tensor.backward
        def call(*args, **kwargs):
            with gpu:
                return run_backward(*args, **kwargs)

        return call

    def from_the_host(make):
        return lambda *args, **kwargs: _note_host(make(*args, **kwargs))

    def building(init):
        def call(module, *args, **kwargs):
            init(module, *args, **kwargs | {"device": HOST})
            _note_host([module.iter_cpu, module.learning_rate_tensor])

        return _unwatched(call)

    yield torch.autograd, "_engine_run_backward", in_the_mode
    for name in ("from_numpy", "frombuffer"):
        yield torch, name, from_the_host
    for name in ("all_to_all_single", "all_reduce"):
        yield dist, name, lambda real: _on_one_device(gpu, real)
    for name in ("all_gather_object", "broadcast_object_list", "gather_object", "barrier"):
        yield dist, name, _unwatched
    yield Fbgemm, "__init__", building
    yield Fbgemm, "forward", lambda real: _on_one_device(gpu, real)
    yield kernels, "remap", padding
    for name in kernels.__all__:
        yield kernels, name, lambda real: _on_one_device(gpu, real, host_too=True)


@contextmanager
def pretending():
    """While it lasts, `DEVICE` acts as a GPU."""
    local_starts.cache_clear()  # what was cached before has no note of being on the host
    with ExitStack() as stack:
        gpu = PretendedGpu()
        stack.enter_context(mock.patch.object(PretendedGpu, "current", gpu))
        for owner, name, replace in _replacements(gpu):
            stack.enter_context(mock.patch.object(owner, name, replace(getattr(owner, name))))
        stack.enter_context(gpu)
        yield
