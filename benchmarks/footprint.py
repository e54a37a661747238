"""The map's memory, how full it gets before it turns ids away, and the cost of its first call."""

import re
import subprocess
import sys
from pathlib import Path

import torch

import mc_modules as mc

from . import waiting
from .measuring import report
from .workloads import ids_of

SIZE = 1 << 16
FIRST_CALL = """
import time, torch
start = time.perf_counter()
import mc_modules
mc_modules.IdMap(1 << 20)(torch.arange(65536))
print(time.perf_counter() - start)
"""


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def memory(rows: int = 1 << 24) -> None:
    mc.IdMap(4 * SIZE)(torch.arange(SIZE))  # loads the kernels
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    id_map = mc.IdMap(rows, admission="always")
    for first in range(0, rows * 5 // 4, SIZE):
        id_map(ids_of(torch.arange(first, first + SIZE)))
    id_map.stats()
    state = sum(tensor.nbytes for tensor in id_map.state_dict().values())
    report("state", state / rows, "B/row", most=24)
    peak = (resident("VmHWM") - before) / rows
    report(f"peak resident memory, overfilling {rows:,} rows", peak, "B/row", most=24)


def filling(rows: int = 1 << 20) -> None:
    for load, bar in ((0.90, 0.001), (0.95, 0.1)):
        id_map, ids = mc.IdMap(rows), ids_of(torch.arange(int(rows * load)))
        for batch in ids.split(SIZE):
            id_map(batch)
        lost = (id_map.find(ids) < 0).double().mean().item()
        report(f"ids evicted or turned away, filling to {load:.0%}", 100 * lost, "%", most=bar)


def first_call() -> None:
    command = [sys.executable, "-c", FIRST_CALL]
    times = [float(subprocess.check_output(command, timeout=waiting.SECONDS)) for _ in range(4)]
    report("first call after importing torch, cache warm", sorted(times[1:])[1], "s", most=1)


def main() -> None:
    torch.set_num_threads(1)
    memory()
    filling()
    first_call()


if __name__ == "__main__":
    main()
