"""Checks that torch, FBGEMM and TorchRec belong together, and says how to mend them if not."""

import importlib
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from functools import cache
from importlib import metadata

# torch, FBGEMM, TorchRec. The first is the default.
TESTED_STACKS = (("2.13.0", "1.8.0", "1.8.0"), ("2.14.1", "1.9.0", "1.9.2"))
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


def mend_commands(versions: Mapping[str, str], driver: bool) -> list[str]:
    """Commands that install a tested stack, keeping the installed torch where it has one."""
    kept = [stack for stack in TESTED_STACKS if _minor(stack[0]) == _minor(versions.get("torch"))]
    torch, fbgemm, torchrec = (kept or TESTED_STACKS)[0]
    commands = [] if kept else [f"pip install torch=={torch}"]
    if builds := [name for name in ("fbgemm-gpu", "fbgemm-gpu-cpu") if name in versions]:
        commands.append(f"pip uninstall -y {' '.join(builds)}")  # they share one folder
    if driver and not (kept and versions["torch"].endswith("+cpu")):
        return [*commands, f"pip install fbgemm-gpu=={fbgemm} torchrec=={torchrec}"]
    return [
        *commands,
        f"pip install fbgemm-gpu-cpu=={fbgemm} pyre-extensions tensordict torchmetrics==1.0.3 tqdm",
        f"pip install --no-deps torchrec=={torchrec}",
    ]


def _refusal(cause: str, versions: Mapping[str, str]) -> ImportError:
    commands = "".join(f"\n    {line}" for line in mend_commands(versions, has_nvidia_driver()))
    return ImportError(f"mc-modules needs a working TorchRec here, but {cause}. Run:{commands}")


@cache
def require_torchrec() -> None:
    """Import TorchRec, or raise an ImportError with the commands that mend it."""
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
