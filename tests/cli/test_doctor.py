import json

import pytest

from mc_modules import environment
from mc_modules.cli import doctor
from mc_modules.cli.doctor import FAILED, OK, SKIPPED, Check
from mc_modules.cli.probe import STEPS

CPU = {"torch": "2.13.0+cpu", "fbgemm-gpu-cpu": "1.8.0", "torchrec": "1.8.0"}
CUDA = {"torch": "2.13.0", "fbgemm-gpu": "1.8.0", "torchrec": "1.8.0"}


@pytest.fixture
def diagnose(command, monkeypatch):
    """Runs `doctor` on a made-up machine, where the steps named in `failing` fail."""

    def diagnose(versions, driver, failing, *args):
        probed = {name: Check(FAILED if name in failing else OK, "detail") for name in STEPS}
        monkeypatch.delenv(environment.SKIP_VARIABLE, raising=False)
        monkeypatch.setattr(doctor, "probe", lambda: probed)
        monkeypatch.setattr(environment, "installed_versions", lambda: versions)
        monkeypatch.setattr(environment, "has_nvidia_driver", lambda: driver)
        return command("doctor", *args)[:2]

    return diagnose


def test_the_stack_that_runs_these_tests_is_healthy(command):
    status, output, _ = command("doctor", "--json")
    checks = json.loads(output)["checks"]
    assert status == 0, output
    assert {checks[name]["status"] for name in ("torch", "Numba", "FBGEMM", "TorchRec")} == {OK}


def test_an_import_that_kills_python_is_reported_and_the_rest_is_checked(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("print('noise', end=''); __version__ = '2.13.0'")
    (tmp_path / "triton.py").write_text("__version__ = '3.7.1'")
    (tmp_path / "fbgemm_gpu.py").write_text(
        "import os; os.write(2, b'undefined symbol\\n'); os._exit(134)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    results = doctor.probe()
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
        ({**CPU, "torch": "2.14.1"}, False, {"GPU"}, 1, "fbgemm-gpu-cpu==1.9.0"),
        (CUDA, False, {"FBGEMM", "GPU"}, 1, "pip uninstall -y fbgemm-gpu"),
        ({"torch": "2.13.0"}, False, {"FBGEMM", "GPU"}, 1, "--no-deps torchrec==1.8.0"),
        ({}, False, {"torch"}, 1, "pip install torch==2.13.0"),
        (CPU, False, {"Numba", "GPU"}, 1, "--force-reinstall numba"),
        (CUDA, True, {"Triton"}, 1, "--force-reinstall 'triton"),
        ({**CPU, "torch": "2.13.0"}, True, set(), 0, "pip install fbgemm-gpu==1.8.0"),
        (CPU, True, {"GPU"}, 0, "--force-reinstall torch==2.13.0\n"),
    ],
)
def test_a_fault_comes_with_its_remedy(diagnose, versions, driver, failing, status, remedy):
    actual, output = diagnose(versions, driver, failing)
    assert actual == status and remedy in output.split("To mend this, run:")[1]
    result = json.loads(diagnose(versions, driver, failing, "--json")[1])
    assert result["ok"] == (status == 0)
    assert all(line in output for line in result["commands"])
