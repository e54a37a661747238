"""The GPU benchmark, tiny, in a process that has TRITON_INTERPRET=1 as a user would set it."""

import os
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import waiting

ROOT = Path(__file__).parents[2]


def run(*args, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"} | variables
    return waiting.run([sys.executable, *args], cwd=ROOT, env=environment)


@pytest.fixture
def torch_and_triton_only(triton, tmp_path):
    for name in ("numba", "llvmlite", "torchrec", "fbgemm_gpu", "safetensors", "xxhash"):
        (tmp_path / f"{name}.py").write_text(
            f"raise ModuleNotFoundError('{name} is not installed')"
        )
    return os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))


def test_the_script_runs_in_the_interpreter_without_numba_or_torchrec(torch_and_triton_only):
    options = ["--device", "cpu", "--rows", "24", "--ids", "2", "--calls", "1", "--warmup", "0"]
    result = run(
        "benchmarks/gpu.py", *options, TRITON_INTERPRET="1", PYTHONPATH=torch_and_triton_only
    )
    assert result.returncode == 0, result.stderr
    for line in ("random gather", "searchsorted", "lookup", "10% new", "evicting", "meaningless"):
        assert line in result.stdout


@pytest.mark.gpu
def test_the_script_runs_on_a_gpu_with_torch_and_triton_alone(torch_and_triton_only, tmp_path):
    (tmp_path / "numpy.py").write_text(
        "raise ModuleNotFoundError('only the interpreter needs NumPy')"
    )
    options = ["--rows", "1000000", "--ids", "10000"]
    result = run("benchmarks/gpu.py", *options, PYTHONPATH=torch_and_triton_only)
    assert result.returncode == 0, result.stderr
    assert "evicting" in result.stdout


def test_the_script_says_what_it_needs_without_a_gpu(triton, monkeypatch, capsys):
    from benchmarks import gpu

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        gpu.main([])
    assert "no CUDA device" in capsys.readouterr().err
