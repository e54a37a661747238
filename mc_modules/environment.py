"""Checks that torch, FBGEMM and TorchRec belong together, and says how to repair them if not."""

import importlib
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from typing import NamedTuple


class Releases(NamedTuple):
    """Releases that belong together."""

    torch: str
    fbgemm_cpu: str
    fbgemm_cuda: str
    torchrec: str


# By the minor number of TorchRec and FBGEMM.
STACKS = {
    4: Releases("2.9.1", "1.4.2", "1.4.0", "1.4.0"),
    5: Releases("2.10.0", "1.5.0", "1.5.0", "1.5.1"),
    6: Releases("2.11.0", "1.6.0", "1.6.0", "1.6.1"),
    7: Releases("2.12.1", "1.7.0", "1.7.0", "1.7.0"),
    8: Releases("2.13.0", "1.8.0", "1.8.0", "1.8.0"),
    9: Releases("2.14.1", "1.9.0", "1.9.0", "1.9.2"),
}
_DEFAULT_STACK = 8
PACKAGES = ("torch", "fbgemm-gpu", "fbgemm-gpu-cpu", "torchrec")
SKIP_VARIABLE = "MC_MODULES_SKIP_VERSION_CHECK"
# FBGEMM and TorchRec 1.n are built for torch 2.(n + 5).
_MINOR_GAP = 5


def installed_versions() -> dict[str, str]:
    """The versions of those of PACKAGES that are installed. Imports none of them."""
    versions = {}
    for name in PACKAGES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions


def has_nvidia_driver() -> bool:
    """Whether `nvidia-smi` lists a GPU."""
    if shutil.which("nvidia-smi") is None:
        return False
    return subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode == 0


def _minor(version: str | None) -> int | None:
    """The minor number of a release; None for a nightly or source build, which we cannot judge."""
    match = re.fullmatch(r"[12]\.(\d+)\.\d+(\+(cpu|cu\d+|rocm[\d.]+))?", version or "")
    return int(match[1]) if match else None


def mismatch(versions: Mapping[str, str]) -> str | None:
    """Why these versions do not belong together, or None."""
    torch = _minor(versions.get("torch"))
    for name in PACKAGES[1:]:
        minor = _minor(versions.get(name))
        if torch is not None and minor is not None and minor + _MINOR_GAP != torch:
            return (
                f"{name} {versions[name]} is built for torch 2.{minor + _MINOR_GAP}, "
                f"and torch {versions['torch']} is installed"
            )
    return None


def torch_build() -> str | None:
    """What the installed torch was built for, as `cu128` or `cpu`. Does not import it."""
    try:
        source = metadata.distribution("torch").locate_file("torch/version.py").read_text()
    except (metadata.PackageNotFoundError, OSError):
        return None
    match = re.search(r"__version__ = '.*\+(cpu|cu\d+|rocm[\d.]+)'", source)
    return match[1] if match else None


def repair_commands(
    versions: Mapping[str, str], driver: bool, build: str | None = None, reinstall: bool = False
) -> list[str]:
    """Commands that complete a supported stack around the installed TorchRec, or else torch.

    Whatever they install is for `build`, as `torch_build` gives it. With `reinstall`, torch is
    installed again even if its release is the right one.
    """
    torchrec_minor = _minor(versions.get("torchrec")) or 0
    fitting_torch = (_minor(versions.get("torch")) or 0) - _MINOR_GAP
    minor = next(each for each in (torchrec_minor, fitting_torch, _DEFAULT_STACK) if each in STACKS)
    stack, has_torch = STACKS[minor], minor == fitting_torch
    torch = versions["torch"].split("+")[0] if has_torch else stack.torch
    torchrec = versions["torchrec"].split("+")[0] if minor == torchrec_minor else stack.torchrec
    # PyPI has one build of each release. A torch from there, which has no "+", suits its FBGEMM.
    on_pypi = build is None or (has_torch and "+" not in versions["torch"])
    index = "" if on_pypi else f" --index-url https://download.pytorch.org/whl/{build}"
    commands = []
    if reinstall or not has_torch:
        commands.append(f"pip install {'--force-reinstall ' * has_torch}torch=={torch}{index}")
    if builds := [name for name in ("fbgemm-gpu", "fbgemm-gpu-cpu") if name in versions]:
        commands.append(f"pip uninstall -y {' '.join(builds)}")  # they share one folder
    if not driver or build == "cpu":
        needs = "pyre-extensions tensordict torchmetrics==1.0.3 tqdm"
        commands.append(f"pip install fbgemm-gpu-cpu=={stack.fbgemm_cpu} {needs}")
        return [*commands, f"pip install --no-deps torchrec=={torchrec}"]
    fbgemm = f"pip install fbgemm-gpu=={stack.fbgemm_cuda}"
    if on_pypi:
        return [*commands, f"{fbgemm} torchrec=={torchrec}"]
    return [*commands, fbgemm + index, f"pip install torchrec=={torchrec}"]


def _refusal(cause: str, versions: Mapping[str, str]) -> ImportError:
    repairs = repair_commands(versions, has_nvidia_driver(), torch_build())
    commands = "".join(f"\n    {line}" for line in repairs)
    return ImportError(f"mc-modules needs a working TorchRec here, but {cause}. Run:{commands}")


@cache
def require_torchrec() -> None:
    """Import TorchRec, or raise an ImportError with the commands that repair it."""
    versions = installed_versions()
    # Before the import, which can abort the process when FBGEMM was built for another torch.
    if (cause := mismatch(versions)) and not os.environ.get(SKIP_VARIABLE):
        raise _refusal(f"{cause} (set {SKIP_VARIABLE}=1 to try it anyway)", versions)
    try:
        importlib.import_module("fbgemm_gpu")
        importlib.import_module("torchrec")
    except Exception as error:
        raise _refusal(
            f"importing it failed ({type(error).__name__}: {error})", versions
        ) from error
