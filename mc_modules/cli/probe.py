"""The steps that `doctor` tries, in a process of their own."""

import importlib
import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

# Starts each result, since libraries print as they are imported.
MARK = "mc-modules probe: "


class Step(NamedTuple):
    run: Callable[[], str]
    needs: str = ""


class _Unusable(Exception):
    """A failure that this file words itself."""


def _version(module: str) -> str:
    return str(getattr(importlib.import_module(module), "__version__", "imports"))


def _id_map() -> str:
    import torch

    from ..core.id_map import IdMap

    id_map, ids = IdMap(64), torch.tensor([-1, 0, 2**62])
    rows = id_map(ids)
    if len(rows.unique()) != len(ids) or not torch.equal(id_map.find(ids), rows):
        raise _Unusable(f"the kernels gave three ids the rows {rows.tolist()}")
    return f"{_version('numba')}; an id map works on the CPU"


def _gpu() -> str:
    import torch

    if not torch.backends.cuda.is_built():
        raise _Unusable("this torch is built for the CPU only")
    torch.ones(1, device="cuda").sum().item()
    count, name = torch.cuda.device_count(), torch.cuda.get_device_name()
    return f"{count} x {name}, CUDA {torch.version.cuda}"


# A step that often fails comes late, as each failure costs a new process.
STEPS = {
    "torch": Step(partial(_version, "torch")),
    "Numba": Step(_id_map, needs="torch"),
    "FBGEMM": Step(partial(_version, "fbgemm_gpu"), needs="torch"),
    "TorchRec": Step(partial(_version, "torchrec"), needs="FBGEMM"),
    "Triton": Step(partial(_version, "triton")),
    "GPU": Step(_gpu, needs="torch"),
}


def main(names: list[str]) -> None:
    """Print a line for each step, up to the first that fails: it may leave a broken import."""
    for name in names:
        try:
            worked, detail = True, STEPS[name].run()
        except _Unusable as error:
            worked, detail = False, str(error)
        except Exception as error:
            worked, detail = False, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        print(f"\n{MARK}{json.dumps([name, worked, detail])}", flush=True)
        if not worked:
            return
