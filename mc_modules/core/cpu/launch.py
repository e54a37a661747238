"""Compiles kernels, and runs them on PyTorch's own threads.

A kernel is a C function of one argument, its job: an int64 array of the next task, the number
of tasks, and the kernel's arguments. Each thread calls it and takes tasks until none is left, so
results never depend on how many threads came. A pool of our own would compete for the cores with
PyTorch's OpenMP threads, which keep spinning after each of its ops.

A C function cannot raise, so a kernel must not allocate: its launcher passes scratch memory in.
"""

import ctypes
import hashlib
import logging
import os
import threading
from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Protocol, cast

import numba
import torch
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.compiler import Compiler
from numba.core.compiler_machinery import PassManager
from numba.core.errors import NumbaError

from .. import IMPORTING_PROCESS
from .intrinsics import atomic_add

# The index of a kernel's first argument in its job.
ARGS = 2
# Less work than this, in ids, is done before another thread has woken.
_WORK_PER_THREAD = 4096

inlined = numba.njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True)
compiled = numba.njit(error_model="numpy", no_cpython_wrapper=True)

_compiling = threading.Lock()


class Pointer(Protocol):
    """In compiled code, a raw pointer to integers. It knows no bounds."""

    def __getitem__(self, index: int, /) -> int: ...

    def __setitem__(self, index: int, value: int, /) -> None: ...


class FloatPointer(Protocol):
    """The same to float32 values."""

    def __getitem__(self, index: int, /) -> float: ...

    def __setitem__(self, index: int, value: float, /) -> None: ...


def addresses(*tensors: torch.Tensor | None) -> list[int]:
    """Each tensor's address, or 0 for None."""
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def _after_fork() -> None:
    global _compiling
    _compiling = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@cache
def _openmp_parallel() -> Callable[..., None] | None:
    """`GOMP_parallel` of the OpenMP runtime that PyTorch loaded, if it has one."""
    for path in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        try:
            function = ctypes.CDLL(str(path)).GOMP_parallel
        except (OSError, AttributeError):
            continue
        function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        function.restype = None
        return function
    return None


def threads_for(work: int) -> int:
    """How many threads to give `work` ids."""
    if work < 2 * _WORK_PER_THREAD or _openmp_parallel() is None:
        return 1
    if os.getpid() != IMPORTING_PROCESS:  # a forked child that asks for OpenMP's threads hangs
        return 1
    return min(torch.get_num_threads(), work // _WORK_PER_THREAD)


@cache
def _source_digest() -> str:
    core = Path(__file__).parents[1]
    digest = hashlib.blake2b(digest_size=6)
    for path in sorted([*core.glob("*.py"), *core.glob("cpu/*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@inlined
def next_task(job: Pointer) -> int:
    """A task that no other thread gets, or -1."""
    task = atomic_add(job, 0, 1)
    return task if task < job[1] else -1


@cache
def _say_compiling() -> None:
    logging.getLogger("mc_modules").warning(
        "mc_modules is compiling its CPU kernels. This takes some seconds, and they are cached."
    )


class _AnnouncedCompiler(Compiler):
    """Numba turns to its compiler only for a function that is not in the cache."""

    def define_pipelines(self) -> list[PassManager]:
        _say_compiling()
        return super().define_pipelines()


def _build(function: Callable[[Pointer], None]) -> CFunc:
    """The C function, by way of Numba's cache if that is sound or can be written afresh."""
    signature = numba.void(numba.types.CPointer(numba.int64))
    cfunc = partial(numba.cfunc, signature, error_model="numpy", pipeline_class=_AnnouncedCompiler)
    try:
        return cfunc(cache=True)(function)
    except (NumbaError, MemoryError):
        raise
    except Exception:  # unpickling a damaged file can raise anything
        try:
            FunctionCache(function).flush()
            return cfunc(cache=True)(function)
        except (RuntimeError, OSError):  # no folder can take the cache
            return cfunc()(function)


class Kernel:
    """Decorates `function(job)`, which is compiled, or loaded from the cache, at first use."""

    def __init__(self, function: Callable[[Pointer], None]) -> None:
        self._function = function
        self._address = 0

    def _compile(self) -> None:
        # Numba's cache notices edits to the kernel's own file only. Its name covers the rest.
        self._function.__qualname__ = f"{self._function.__name__}_{_source_digest()}"
        self._compiled = _build(self._function)  # which owns the machine code
        address = cast(int, self._compiled.address)
        self._call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
        self._address = address

    def __call__(self, args: Sequence[int], tasks: int = 1, threads: int = 1) -> "array[int]":
        """Run without the GIL, and return the job, in which a kernel can leave results."""
        if not self._address:
            with _compiling:
                if not self._address:
                    self._compile()
        job = array("q", (0, tasks, *args))
        address = job.buffer_info()[0]
        if threads > 1 and tasks > 1 and (parallel := _openmp_parallel()):
            # Always the whole team: OpenMP ends and restarts threads when its size changes.
            parallel(self._address, address, torch.get_num_threads(), 0)
        else:
            self._call(address)
        return job
