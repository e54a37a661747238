"""Times calls in turns, so that a noisy machine slows all contestants alike, and prints figures."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from mc_modules.environment import installed_versions


def machine() -> str:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", info)
    vectors = next((kind for kind in ("avx512bw", "avx2") if kind in info), platform.machine())
    versions = ", ".join(f"{package} {v}" for package, v in installed_versions().items())
    processor = name[1] if name else platform.processor()
    return f"{processor} ({vectors}), {os.cpu_count()} cores; {versions}"


def seconds_per_call(
    contestants: Mapping[str, Callable[[], object]], turns: int = 7, calls: int = 10
) -> dict[str, float]:
    """The median over turns of the mean of `calls` calls, after one turn of warming up."""
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(turns + 1):
        for name, call in contestants.items():
            start = time.perf_counter()
            for _ in range(calls):
                call()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def report(
    what: str, value: float, unit: str, *, least: float | None = None, most: float | None = None
) -> None:
    """One figure, beside its bar if it has one."""
    verdict = ""
    if least is not None:
        verdict = f"bar: at least {least:g}  {'met' if value >= least else 'MISSED'}"
    if most is not None:
        verdict = f"bar: at most {most:g}  {'met' if value <= most else 'MISSED'}"
    print(f"  {what:<58}{value:>10.4g} {unit:<8}{verdict}".rstrip(), flush=True)
