"""The steps that `doctor` tries, in a process of their own."""

import importlib
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

# Starts each result, since libraries print as they are imported.
MARK = "mc-modules probe: "


class Step(NamedTuple):
    run: Callable[[], str]
    needs: tuple[str, ...] = ()


class Unusable(Exception):
    """A failure whose message says it all."""


def _version(module: str) -> str:
    return str(getattr(importlib.import_module(module), "__version__", "imports"))


def _trial(name: str, device: str) -> str:
    """Run a function of `trials`, which is imported this late because it imports torch."""
    return str(getattr(importlib.import_module(".trials", __package__), f"try_{name}")(device))


def _gpu() -> str:
    import torch

    if not torch.backends.cuda.is_built():
        raise Unusable("this torch is built for the CPU only")
    torch.ones(1, device="cuda").sum().item()
    count, name = torch.cuda.device_count(), torch.cuda.get_device_name()
    major, minor = torch.cuda.get_device_capability()
    return f"{count} x {name} (sm_{major}{minor}), CUDA {torch.version.cuda}"


def gpus(detail: str) -> list[str]:
    """The devices, from what the step "GPU" reported."""
    return [f"cuda:{index}" for index in range(int(detail.split()[0]))]


def steps(devices: Sequence[str] = ()) -> dict[str, Step]:
    """A step that often fails comes late, as each failure costs a new process."""
    found = {
        "torch": Step(partial(_version, "torch")),
        "Numba": Step(lambda: f"{_version('numba')}; {_trial('numba', 'cpu')}", ("torch",)),
        "FBGEMM": Step(lambda: f"{_version('fbgemm_gpu')}; {_trial('fbgemm', 'cpu')}", ("torch",)),
        "TorchRec": Step(partial(_version, "torchrec"), ("FBGEMM",)),
        "Triton": Step(partial(_version, "triton")),
        "GPU": Step(_gpu, ("torch",)),
    }
    for device in devices:
        found[f"Triton on {device}"] = Step(partial(_trial, "triton", device), ("Triton", "Numba"))
        found[f"FBGEMM on {device}"] = Step(partial(_trial, "fbgemm", device), ("FBGEMM",))
    return found


def main(names: list[str], devices: list[str]) -> None:
    """Print a line for each step, up to the first that fails: it may leave the process broken."""
    for name in names:
        try:
            worked, detail = True, steps(devices)[name].run()
        except Unusable as error:
            worked, detail = False, str(error)
        except Exception as error:
            worked, detail = False, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        print(f"\n{MARK}{json.dumps([name, worked, detail])}", flush=True)
        if not worked:
            return
