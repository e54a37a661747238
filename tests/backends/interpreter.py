"""Runs the Triton kernels in the interpreter, inside a process that may also compile them.

TRITON_INTERPRET=1 holds for a whole process, and only if it is set before Triton is imported.
`interpreting()` instead hands compilable functions to the interpreter for as long as it lasts.
"""

import random
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import pytest

from mc_modules.core.backends import backend_for

from ..devices.pretended import as_a_kernel


class Interpreter:
    """What a test can change about how kernels run."""

    def __init__(self):
        self._random = random.Random(0)
        self.on_launch = lambda name: None

    def schedule(self, programs):
        """The programs to run, in order. A GPU keeps to no order, so this shuffles them."""
        return self._random.sample(range(programs), programs)


@cache
def _interpreted(function):
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


def _restore(owner, original):
    """Before 3.6, Triton's interpreter never takes its patches of the language back."""
    for name, value in list(vars(owner).items()):
        if name not in original:
            delattr(owner, name)
        elif value is not original[name]:
            setattr(owner, name, original[name])


@contextmanager
def interpreting():
    import triton.language as tl
    from triton.runtime import interpreter as runtime
    from triton.runtime.jit import JITFunction

    from mc_modules.core.gpu import devices

    running, builder = Interpreter(), runtime.interpreter_builder

    def launch(kernel, *args, grid, **options):
        order = running.schedule(grid[0])
        running.on_launch(kernel.fn.__name__)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(builder, "set_grid_dim", lambda *_: None)
            patch.setattr(builder, "grid_dim", (grid[0], 1, 1), raising=False)
            patch.setattr(
                builder,
                "set_grid_idx",
                lambda x, *_: setattr(builder, "grid_idx", (order[x], 0, 0)),
            )
            own = _interpreted(kernel.fn)
            executor = runtime.GridExecutor(own.rewrite(), own.arg_names, (len(order),))
            as_a_kernel(executor, kernel.fn.__name__)(*args, **options)

    def call(function, *args, **kwargs):
        return _interpreted(function.fn).rewrite()(*args, **kwargs)

    # Triton's own functions, such as tl.sum, reach the language through another module than ours.
    core = tl.core
    patched = tl, core, tl.math, core.tensor, core.dtype, core.tensor_descriptor_base
    originals = [dict(vars(owner)) for owner in patched]
    runtime._patch_lang(tl.sum.fn)
    try:
        with pytest.MonkeyPatch.context() as patch:
            for kind in (JITFunction, runtime.InterpretedFunction):
                patch.setattr(kind, "run", launch, raising=False)
                patch.setattr(kind, "__call__", call)
            # Its results are dropped outside debug mode, yet take a sixth of the time.
            patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
            patch.setattr(devices, "_OURS_INTERPRETED", True)
            patch.setattr(devices, "_ITS_INTERPRETED", True)
            backend_for.cache_clear()
            yield running
    finally:
        for owner, original in zip(patched, originals, strict=True):
            _restore(owner, original)
        backend_for.cache_clear()
