import json

import pytest
import torch

from mc_modules import environment
from mc_modules.cli import doctor, trials
from mc_modules.cli.console import CommandError
from mc_modules.cli.doctor import FAILED, OK, SKIPPED, Check
from mc_modules.core.backends import backend_for

from ..backends.interpreter import interpreting

CPU = {"torch": "2.13.0+cpu", "fbgemm-gpu-cpu": "1.8.0", "torchrec": "1.8.0"}
CUDA = {"torch": "2.13.0", "fbgemm-gpu": "1.8.0", "torchrec": "1.8.0"}


@pytest.fixture
def diagnose(command, monkeypatch):
    """Runs `doctor` on a made-up machine, where the steps named in `failing` fail."""

    def diagnose(versions, driver, failing, *args):
        names = doctor.probes([] if "GPU" in failing else ["cuda:0", "cuda:1"])
        probed = {name: Check(FAILED if name in failing else OK, "detail") for name in names}
        build = versions.get("torch", "").partition("+")[2] or "cu130"
        monkeypatch.setattr(environment, "torch_build", lambda: build if versions else None)
        monkeypatch.delenv(environment.SKIP_VARIABLE, raising=False)
        monkeypatch.setattr(doctor, "run_probes", lambda: probed)
        monkeypatch.setattr(environment, "installed_versions", lambda: versions)
        monkeypatch.setattr(environment, "has_nvidia_driver", lambda: driver)
        return command("doctor", *args)[:2]

    return diagnose


def test_the_stack_that_runs_these_tests_is_healthy(command):
    status, output, _ = command("doctor", "--json")
    checks = json.loads(output)["checks"]
    assert status == 0, output
    assert {checks[name]["status"] for name in ("torch", "Numba", "FBGEMM", "TorchRec")} == {OK}
    assert "kernels work" in checks["Numba"]["detail"] and "trains" in checks["FBGEMM"]["detail"]


@pytest.mark.gpu
def test_the_kernels_run_on_every_gpu():
    results = doctor.run_probes()
    for index in range(torch.cuda.device_count()):
        assert results[f"Triton on cuda:{index}"].status == OK, results
        assert results[f"FBGEMM on cuda:{index}"].status == OK, results


def test_each_gpu_gets_both_trials_with_the_interpreter_standing_in(monkeypatch, capsys):
    pytest.importorskip("triton")
    monkeypatch.setattr(doctor, "gpus", lambda detail: ["cpu"])

    def with_a_gpu(names, devices):
        if devices:
            with interpreting():
                doctor.probe_here(names, devices)
            return capsys.readouterr().out, ""
        return "\n".join(doctor.MARK + json.dumps([name, True, "1 x"]) for name in names), ""

    monkeypatch.setattr(doctor, "_run_process", with_a_gpu)
    results = doctor.run_probes()
    assert results["Triton on cpu"] == (OK, "our kernels give the CPU's results")
    assert results["FBGEMM on cpu"] == (OK, "a table trains on the CPU")


def test_a_kernel_that_is_wrong_is_named(monkeypatch):
    results, numba = trials._results, backend_for("numba", torch.device("cpu"))

    class Faulty:
        def __getattr__(self, name):
            return (lambda *args: None) if name == "scatter_rows" else getattr(numba, name)

    def on_numba(backend, *args):
        kernels = Faulty() if backend == "triton" else numba
        monkeypatch.setattr(trials, "backend_for", lambda *_: kernels)
        return [(name, result.clone()) for name, result in results("numba", *args)]

    monkeypatch.setattr(trials, "_results", on_numba)
    with pytest.raises(CommandError, match="'scatter_rows' gave other results"):
        trials.try_triton("cpu")


@pytest.mark.parametrize("step", ["Triton on cuda:1", "FBGEMM on cuda:0"])
def test_a_kernel_that_fails_on_one_gpu_is_not_called_ready(diagnose, step):
    status, output = diagnose(CUDA, True, {step})
    assert status == 1 and "Not ready" in output and "Ready" not in output


def test_an_import_that_kills_python_is_reported_and_the_rest_is_checked(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("print('noise', end=''); __version__ = '2.13.0'")
    (tmp_path / "triton.py").write_text("__version__ = '3.7.1'")
    (tmp_path / "fbgemm_gpu.py").write_text(
        "import os; os.write(2, b'undefined symbol\\n'); os._exit(134)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    results = doctor.run_probes()
    assert results["torch"] == (OK, "2.13.0")
    assert results["Numba"].status == FAILED  # by an exception, as this torch is hollow
    assert results["FBGEMM"] == (FAILED, "Python crashed with status 134: undefined symbol")
    assert results["TorchRec"] == (SKIPPED, "needs FBGEMM")
    assert results["Triton"] == (OK, "3.7.1")


@pytest.mark.parametrize("machine", [(CPU, False, {"GPU", "Triton"}), (CUDA, True, set())])
def test_a_fitting_stack_is_ready(diagnose, machine):
    status, output = diagnose(*machine)
    assert status == 0 and output.endswith("Ready to train.\n") and FAILED not in output


def test_a_gpu_that_torch_cannot_use_is_not_called_ready(diagnose):
    status, output = diagnose(CUDA, True, {"GPU"})
    assert status == 0 and "the driver lists a GPU" in output and "on the CPU only" in output


@pytest.mark.parametrize(
    "versions, driver, failing, status, remedy",
    [
        ({**CPU, "torch": "2.14.1"}, False, {"GPU"}, 1, "pip install torch==2.13.0 "),
        ({**CPU, "torch": "2.14.1"}, False, {"GPU"}, 1, "--no-deps torchrec==1.9.2"),
        ({**CUDA, "torch": "2.13.0+cu126"}, True, {"torch"}, 1, "reinstall torch==2.13.0 --index"),
        (CUDA, False, {"FBGEMM", "GPU"}, 1, "pip uninstall -y fbgemm-gpu"),
        ({"torch": "2.13.0"}, False, {"FBGEMM", "GPU"}, 1, "--no-deps torchrec==1.8.0"),
        ({}, False, {"torch"}, 1, "pip install torch==2.13.0"),
        (CPU, False, {"Numba", "GPU"}, 1, "--force-reinstall numba"),
        (CUDA, True, {"Triton"}, 1, "--force-reinstall 'triton"),
        (
            {**CPU, "torch": "2.13.0"},
            True,
            {"FBGEMM on cuda:0"},
            0,
            "pip install fbgemm-gpu==1.8.0",
        ),
        (CPU, True, {"GPU"}, 0, "--force-reinstall torch==2.13.0\n"),
    ],
)
def test_a_fault_comes_with_its_remedy(diagnose, versions, driver, failing, status, remedy):
    actual, output = diagnose(versions, driver, failing)
    assert actual == status and remedy in output.split("To repair this, run:")[1]
    result = json.loads(diagnose(versions, driver, failing, "--json")[1])
    assert result["ok"] == (status == 0)
    assert all(line in output for line in result["commands"])


@pytest.mark.parametrize("minor", range(4, 10))
def test_a_repair_keeps_the_torchrec_release_and_the_cuda_version(minor):
    index = "--index-url https://download.pytorch.org/whl/cu126"
    versions = {"torch": "2.15.0+cu126", "torchrec": f"1.{minor}.7+cu126", "fbgemm-gpu": "1.3.0"}
    torch_, _, fbgemm, torchrec = environment.repair_commands(versions, True, "cu126")
    assert torch_.startswith(f"pip install torch==2.{minor + 5}.") and torch_.endswith(index)
    assert fbgemm == f"pip install fbgemm-gpu==1.{minor}.0 {index}"
    assert torchrec == f"pip install torchrec==1.{minor}.7"
    versions["torch"] = f"2.{minor + 5}.0+cu126"
    assert environment.repair_commands(versions, True, "cu126")[1:] == [fbgemm, torchrec]


def test_the_build_is_read_without_importing_torch():
    assert environment.torch_build() == (torch.__version__.partition("+")[2] or None)
