"""Compiles every kernel for real GPUs, with its launcher's arguments, and inspects the code."""

import importlib
import pkgutil
import re
import subprocess
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import mc_modules as mc
from benchmarks import waiting
from mc_modules.core.backends import RowReset
from mc_modules.core.bags import Bags, parts_of
from mc_modules.core.requests import LOOKUP_FIELDS, Form, WireLayout

from .twins import look_up, remap


def exchange_everything(gpu, ids):
    """No kernel runs, so all that counts is what each is given."""
    one, size = np.ones(1, np.int64), len(ids)
    lookups, parts = np.ones((1, LOOKUP_FIELDS + 2), np.int64), parts_of(0, 1, 0, 1, one, [0, size])
    segments = WireLayout.of(np.full((2, 1, 2), size), one, True).segments
    words, weights = torch.zeros(99, dtype=torch.int32), torch.ones(99)[ids.storage_offset() :]
    for offsets, scales in [(None, None), (ids, weights[:size])]:
        terms = gpu.count_requests(lookups, Bags(ids, offsets, scales), Form.BY_ID).write(
            segments, words
        )
        gpu.unpack_requests(segments, words, scales is not None)
        gpu.sum_rows(parts, terms, ids.device)
        gpu.spread_sums(parts, terms, ids.device)
    gpu.sum_rows(parts, Bags(None, places=ids), ids.device)
    gpu.dot_rows(parts, terms, weights)


def launch_everything(gpu, ids):
    state, size = mc.IdMap(100, admission="contested").state(), len(ids)
    for counts in (None, torch.ones(99, dtype=torch.int32)[ids.storage_offset() :][:size]):
        look_up(gpu, [state], ids, (0, size), counts)
        remap(gpu, [state], ids, (0, size), counts)
    exchange_everything(gpu, ids)
    for shape, dtype, rows in (
        ((99, 128), torch.float32, ids),
        ((99, 37), torch.bfloat16, ids.int()),
        ((99, 1), torch.float16, ids),
    ):
        table = torch.zeros(shape, dtype=dtype)
        gpu.reset_rows([RowReset(table, ids, size)] * size)
        gpu.scatter_rows(table, rows, gpu.gather_rows(table, rows))


def compile_everything(triton, capability, ids):
    """The variants of each kernel, by its name."""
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
    compiled, run = defaultdict(list), triton.JITFunction.run

    def warm_up(kernel, *args, warmup, **options):
        compiled[kernel.__name__].append(run(kernel, *args, warmup=True, **options))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.runtime.jit, "driver", SimpleNamespace(active=driver))
        patch.setattr(triton.JITFunction, "run", warm_up)
        launch_everything(gpu, ids)
    return dict(compiled)


@pytest.fixture(scope="module", params=[80, 90], ids="sm_{}".format)
def capability(request):
    return request.param


@pytest.fixture(scope="module")
def compiled(triton, capability):
    return compile_everything(triton, capability, torch.arange(16))


def each_variant(compiled):
    return [kernel for variants in compiled.values() for kernel in variants]


def test_every_kernel_compiles(compiled, capability):
    from mc_modules.core import gpu

    modules = pkgutil.iter_modules(gpu.__path__, f"{gpu.__name__}.")
    names = (name for module in modules for name in vars(importlib.import_module(module.name)))
    assert compiled.keys() == {name for name in names if name.endswith("_kernel")}
    for kernel in each_variant(compiled):
        assert kernel.asm["cubin"]
        assert f".target sm_{capability}" in kernel.asm["ptx"]
    assert "ld.global.v4.b32" in compiled["_find_kernel"][0].asm["ptx"]  # tags, 16 bytes at a time
    assert "cvt.rn.f32.f64" in compiled["_reset_kernel"][0].asm["ptx"]
    assert "f16.f64" not in compiled["_reset_kernel"][0].asm["ptx"]  # float16 goes by float32
    assert len({kernel.hash for kernel in compiled["_reset_kernel"]}) == 1  # for any table


@pytest.mark.parametrize("size", [1, 9])
def test_other_sizes_and_slices_of_a_batch_compile_nothing_new(triton, compiled, capability, size):
    again = compile_everything(triton, capability, torch.arange(1 + size)[1:])
    assert [k.hash for k in each_variant(again)] == [k.hash for k in each_variant(compiled)]


def test_no_kernel_spills_registers(triton, compiled, tmp_path):
    for kernel in each_variant(compiled):
        (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
        usage = subprocess.check_output(command, text=True, timeout=waiting.SECONDS)
        assert re.search(r"STACK:0 .*LOCAL:0 ", usage), usage


def test_the_compiler_keeps_loads_out_of_a_waves_stores(compiled):
    """It may repeat a load in another layout, but must not move one across a barrier."""
    letters = {"tt.load": "L", "tt.store": "S", "barrier": "|"}
    found = re.findall("|".join(letters), compiled["place_kernel"][0].asm["ttgir"])
    # Placing, remembering, and then the clock and the address of the counters.
    assert re.fullmatch(r"L+\|S+\|L+\|S+\|\|S+L", "".join(letters[op] for op in found))


def test_every_integer_product_is_64_bit(compiled):
    for kernel in each_variant(compiled):
        widths = re.findall(r"arith\.muli .*? : \S*i(\d+)", kernel.asm["ttir"])
        assert set(widths) == {"64"}, kernel.name
