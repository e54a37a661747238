"""Try torch, FBGEMM, TorchRec and our kernels on each device, and say how to repair them.

Each GPU runs our kernels, whose results have to equal the CPU's, and trains one of FBGEMM's tables
for a step, which has to agree with plain PyTorch. The first run takes longer, as it compiles them.
"""

import argparse
import importlib
import json
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from .. import environment
from .console import CommandError

OK, ABSENT, WARNING, FAILED, SKIPPED = "ok", "absent", "warning", "FAILED", "skipped"
# Starts each result, since libraries print as they are imported.
MARK = "mc-modules probe: "
_TIMEOUT_SECONDS = 600
_STACK = ("torch", "FBGEMM", "TorchRec")
_GPU_NEEDS = (
    "Triton needs a GPU of sm_80 or later, a C compiler and Python's headers.\n"
    "FBGEMM needs a build for this GPU and for torch's CUDA version."
)


class Check(NamedTuple):
    status: str
    detail: str


class Probe(NamedTuple):
    run: Callable[[], str]
    needs: tuple[str, ...] = ()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none but --json."""


def run(args: argparse.Namespace) -> int:
    versions, driver = environment.installed_versions(), environment.has_nvidia_driver()
    checks = judge(run_probes(), versions, driver)
    commands = remedies(checks, versions, driver, environment.torch_build())
    healthy = all(check.status != FAILED for check in checks.values())
    if args.json:
        listed = {name: check._asdict() for name, check in checks.items()}
        print(json.dumps({"ok": healthy, "checks": listed, "commands": commands}, indent=2))
        return 0 if healthy else 1
    width = max(map(len, checks)) + 2
    for name, check in checks.items():
        print(f"{name:<{width}}{check.status:<9}{check.detail}")
    if commands:
        print("\nTo repair this, run:", *commands, sep="\n    ")
        if environment.mismatch(versions):
            _offer_to_keep_torch(versions, driver, commands)
    elif not healthy:
        print(f"\nNot ready to train. {_GPU_NEEDS}")
    else:
        print(f"\nReady to train{', on the CPU only' if checks['GPU'].status == WARNING else ''}.")
    return 0 if healthy else 1


def _offer_to_keep_torch(versions: Mapping[str, str], driver: bool, commands: list[str]) -> None:
    others = {name: version for name, version in versions.items() if name != "torchrec"}
    instead = environment.repair_commands(others, driver, environment.torch_build())
    if " torch==" in commands[0] and " torch==" not in instead[0]:
        print("\nOr, to keep torch and change TorchRec:", *instead, sep="\n    ")


def probes(devices: Sequence[str]) -> dict[str, Probe]:
    """One that often fails comes late, as each failure costs a new process."""
    found = {
        "torch": Probe(partial(_version, "torch")),
        "Numba": Probe(lambda: f"{_version('numba')}; {_trial('numba', 'cpu')}", ("torch",)),
        "FBGEMM": Probe(lambda: f"{_version('fbgemm_gpu')}; {_trial('fbgemm', 'cpu')}", ("torch",)),
        "TorchRec": Probe(partial(_version, "torchrec"), ("FBGEMM",)),
        "Triton": Probe(partial(_version, "triton")),
        "GPU": Probe(_gpu, ("torch",)),
    }
    for device in devices:
        found[f"Triton on {device}"] = Probe(partial(_trial, "triton", device), ("Triton", "Numba"))
        found[f"FBGEMM on {device}"] = Probe(partial(_trial, "fbgemm", device), ("FBGEMM",))
    return found


def run_probes() -> dict[str, Check]:
    """Try each in another process: an FBGEMM built for another torch can abort on import."""
    results = _complete({}, [])
    return _complete(results, gpus(results["GPU"].detail) if results["GPU"].status == OK else [])


def _complete(done: Mapping[str, Check], devices: Sequence[str]) -> dict[str, Check]:
    results, wanted = dict(done), probes(devices)
    while pending := [name for name in wanted if name not in results]:
        broken = {name for name, check in results.items() if check.status != OK}
        if blocked := [(name, n) for name in pending for n in wanted[name].needs if n in broken]:
            results[blocked[0][0]] = Check(SKIPPED, f"needs {blocked[0][1]}")
            continue
        output, ending = _run_process(pending, devices)
        for line in output.splitlines():
            if line.startswith(MARK):
                name, worked, detail = json.loads(line.removeprefix(MARK))
                results[name] = Check(OK if worked else FAILED, detail)
        # The process stops at the first failure, so if it reported none, it died in the next probe.
        left = [name for name in pending if name not in results]
        if left and all(results[name].status == OK for name in pending if name in results):
            results[left[0]] = Check(FAILED, ending)
    return {name: results[name] for name in wanted}


def _run_process(names: list[str], devices: Sequence[str]) -> tuple[str, str]:
    """Its output, and how it ended."""
    # It sees the packages that this process sees, this very copy of ours included.
    start = (
        f"import sys; sys.path[:] = {[*sys.path, str(Path(__file__).parents[2])]!r}; "
        f"from mc_modules.cli.doctor import probe_here; probe_here({names!r}, {devices!r})"
    )
    try:
        done = subprocess.run(
            [sys.executable, "-c", start], capture_output=True, timeout=_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired as error:
        return os.fsdecode(error.stdout or b""), f"no answer in {_TIMEOUT_SECONDS} seconds"
    last_words = done.stderr.decode(errors="replace").strip().splitlines()[-1:]
    ending = ": ".join([f"Python crashed with status {done.returncode}", *last_words])
    return os.fsdecode(done.stdout), ending


def probe_here(names: list[str], devices: list[str]) -> None:
    """Print a line for each probe, up to the first that fails: it may leave the process broken."""
    for name in names:
        try:
            worked, detail = True, probes(devices)[name].run()
        except CommandError as error:
            worked, detail = False, str(error)
        except Exception as error:
            worked, detail = False, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        print(f"\n{MARK}{json.dumps([name, worked, detail])}", flush=True)
        if not worked:
            return


def _version(module: str) -> str:
    return str(getattr(importlib.import_module(module), "__version__", "imports"))


def _trial(name: str, device: str) -> str:
    from . import trials  # only here, as it imports torch

    tries = {"numba": trials.try_numba, "triton": trials.try_triton, "fbgemm": trials.try_fbgemm}
    return tries[name](device)


def _gpu() -> str:
    import torch

    if not torch.backends.cuda.is_built():
        raise CommandError("this torch is built for the CPU only")
    torch.ones(1, device="cuda").sum().item()
    count, name = torch.cuda.device_count(), torch.cuda.get_device_name()
    major, minor = torch.cuda.get_device_capability()
    return f"{count} x {name} (sm_{major}{minor}), CUDA {torch.version.cuda}"


def gpus(detail: str) -> list[str]:
    """The devices, from what `_gpu` reported."""
    return [f"cuda:{index}" for index in range(int(detail.split()[0]))]


def judge(
    probed: Mapping[str, Check], versions: Mapping[str, str], driver: bool
) -> dict[str, Check]:
    """The probes' results, in view of what this machine needs."""
    checks = {"Python": Check(OK, f"{platform.python_version()}, {sys.executable}"), **probed}
    if checks["GPU"].status == FAILED and not driver:
        checks["GPU"] = Check(ABSENT, "no NVIDIA driver; tables run on the CPU")
    elif checks["GPU"].status == FAILED:
        checks["GPU"] = Check(WARNING, f"the driver lists a GPU, but {probed['GPU'].detail}")
    if checks["Triton"].status == FAILED and checks["GPU"].status != OK:
        checks["Triton"] = Check(ABSENT, f"only a GPU needs it ({probed['Triton'].detail})")
    if "fbgemm-gpu-cpu" in versions:  # which the check of versions reports, with its remedy
        for name in [name for name in checks if name.startswith("FBGEMM on")]:
            if checks[name].status == FAILED:
                checks[name] = Check(WARNING, checks[name].detail)
    checks["versions"] = _version_check(versions, checks["GPU"].status == OK)
    return checks


def _version_check(versions: Mapping[str, str], gpu: bool) -> Check:
    if cause := environment.mismatch(versions):
        return Check(WARNING if os.environ.get(environment.SKIP_VARIABLE) else FAILED, cause)
    if "fbgemm-gpu-cpu" in versions and "fbgemm-gpu" in versions:
        return Check(WARNING, "fbgemm-gpu and fbgemm-gpu-cpu share a folder, and both are there")
    if "fbgemm-gpu-cpu" in versions and gpu:
        return Check(WARNING, "fbgemm-gpu-cpu cannot use the GPU")
    return Check(OK, ", ".join(f"{name} {version}" for name, version in versions.items()))


def remedies(
    checks: Mapping[str, Check], versions: Mapping[str, str], driver: bool, build: str | None
) -> list[str]:
    """The commands that repair what `judge` found. `build` is what torch was built for."""
    failed = {name for name, check in checks.items() if check.status == FAILED}
    commands = []
    cpu_torch = driver and build == "cpu"
    if cpu_torch or failed & set(_STACK) or checks["versions"].status != OK:
        reinstall = cpu_torch or "torch" in failed
        commands += environment.repair_commands(
            versions, driver, None if cpu_torch else build, reinstall
        )
    if "Numba" in failed:
        commands.append("pip install --upgrade --force-reinstall numba")
    if "Triton" in failed:
        commands.append(f"pip install --force-reinstall '{_triton_requirement()}'")
    return commands


def _triton_requirement() -> str:
    """The Triton that the installed torch was released with."""
    try:
        required = metadata.requires("torch") or []
    except metadata.PackageNotFoundError:
        required = []
    pins = [each.split(";")[0].strip() for each in required if each.startswith("triton")]
    return pins[0] if pins else "triton"
