"""Compiles every kernel for real GPUs, from the arguments that its launcher gives it."""

import importlib
import pkgutil
from types import SimpleNamespace

import pytest
import torch

import mc_modules as mc


def launch_everything(gpu):
    state, ids = mc.IdMap(100)._state(), torch.arange(9)
    gpu.find([state], ids, (0, 9))
    gpu.read([state], ids, (0, 9))
    for counted in (None, ids > 3):
        gpu.remap([state], ids, (0, 9), counted)
    gpu.route(ids, torch.tensor([[4, 5]], dtype=torch.int32), torch.tensor([[2, 0, 1]]))
    for shape, dtype, rows in (
        ((9, 128), torch.float32, ids),
        ((9, 37), torch.bfloat16, ids.int()),
        ((9, 1), torch.float16, ids),
    ):
        table = torch.zeros(shape, dtype=dtype)
        gpu.init_rows(table, rows, ids, 1, -1.0, 2.0)
        gpu.fill_rows(table, rows, 0.0)
        gpu.scatter_rows(table, rows, gpu.gather_rows(table, rows))


def kernel_names(gpu):
    modules = pkgutil.iter_modules(gpu.__path__, f"{gpu.__name__}.")
    names = (name for module in modules for name in vars(importlib.import_module(module.name)))
    return {name for name in names if name.endswith("_kernel")}


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(triton, monkeypatch, capability):
    from triton.backends.compiler import GPUTarget

    from mc_modules.core import gpu

    if triton.knobs.runtime.interpret:
        pytest.skip("Triton cannot compile under TRITON_INTERPRET=1")
    # A warm-up is Triton's own way from arguments to triton.compile, and asks a driver only this.
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    compiled, run = {}, triton.JITFunction.run

    def warm_up(kernel, *args, warmup, **options):
        result = run(kernel, *args, warmup=True, **options)
        compiled.setdefault(kernel.__name__, []).append(result.asm)

    monkeypatch.setattr(triton.runtime.jit, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(triton.JITFunction, "run", warm_up)
    launch_everything(gpu)

    assert compiled.keys() == kernel_names(gpu)
    for variants in compiled.values():
        assert all(asm["cubin"] and f".target sm_{capability}" in asm["ptx"] for asm in variants)
    assert "ld.global.v4.b32" in compiled["_find_kernel"][0]["ptx"]  # tags, 16 bytes at a time
    assert "cvt.rn.f32.f64" in compiled["_init_kernel"][2]["ptx"]  # float16 goes by float32
