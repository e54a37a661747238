"""Time and peak memory of `mc-modules size` with its defaults, on generated logs."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from mc_modules.cli.arguments import Parser

from . import waiting

BAR_EVENTS, BAR_SECONDS, BAR_BYTES = 10_000_000, 60, 10**9
DEFAULT_EVENTS = (BAR_EVENTS // 4, BAR_EVENTS)
KINDS = {
    "integers": "long-tailed 63-bit ids and numeric times",
    "text": "long-tailed string ids and dates",
    "uniform": "ids that seldom repeat and numeric times",
}
_CHUNK = 500_000


def write_log(path: Path, events: int, kind: str) -> None:
    """`user,item,time`: items of this kind, and times that are a little out of order."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc
    from pyarrow import csv

    random = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, events, _CHUNK):
            size = min(_CHUNK, events - start)
            # Zipf's law with exponent 1, over a catalogue a quarter as long as the log.
            ranks = ((events / 4) ** random.random(size)).astype(np.uint64)
            if kind == "uniform":
                ranks = random.integers(0, 4 * events, size, np.uint64)
            items = pa.array(ranks * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(1))
            times = pa.array(1_700_000_000 + start + np.arange(size) + random.integers(0, 60, size))
            if kind == "text":
                items = pc.binary_join_element_wise("sku-", items.cast(pa.string()), "")
                times = times.cast(pa.timestamp("s"))
            table = pa.table(
                {"user": random.integers(0, 10**6, size), "item": items, "time": times}
            )
            csv.write_csv(table, file, csv.WriteOptions(include_header=start == 0))


def measure(path: Path) -> tuple[dict, float, int]:
    """The command's result, its seconds from start to exit, and its peak resident bytes."""
    command = [sys.executable, "-m", "mc_modules", "size", str(path), "--json"]
    command += ["--column", "item", "--time-column", "time"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read() if process.stdout else b""
        _, status, usage = os.wait4(process.pid, 0)  # no deadline: `_run` has a watchdog
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return json.loads(output), time.perf_counter() - start, peak


def _run(events: int, kind: str) -> tuple[dict, float, int]:
    seconds = 10 * BAR_SECONDS * max(events / BAR_EVENTS, 1)
    with (
        tempfile.TemporaryDirectory() as folder,
        waiting.watchdog(f"{events:,} events to be sized", seconds),
    ):
        path = Path(folder, "log.csv")
        # In a process of its own, since a child's peak memory starts at its parent's size.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(write_log, (path, events, kind))
        return measure(path)


def report(counts: Sequence[int], kind: str) -> None:
    """Print the figures for logs of these lengths, the shortest first."""
    _run(1000, kind)  # fills Numba's cache
    print(f"mc-modules size, on {KINDS[kind]}:")
    first = None
    for events in sorted(counts):
        result, seconds, peak = _run(events, kind)
        scale = max(events / BAR_EVENTS, 1)
        print(f"  {events:,} events, {result['distinct_ids']:,} distinct ids")
        _figure("seconds", seconds, BAR_SECONDS * scale)
        _figure("peak MB", peak / 1e6, BAR_BYTES / 1e6 * scale)
        if first is not None:
            growth = f"growth from {first[0]:,} events"
            _figure(f"{growth}, time", seconds / first[1], events / first[0])
            _figure(f"{growth}, memory", peak / first[2], events / first[0])
        first = first or (events, seconds, peak)


def _figure(name: str, value: float, bar: float) -> None:
    verdict = "met" if value <= bar else "MISSED"
    print(f"    {name:<40}{value:>8.1f}   bar {bar:>7,.1f}   {verdict}", flush=True)


def main() -> None:
    report(DEFAULT_EVENTS, "integers")


if __name__ == "__main__":
    parser = Parser(description=__doc__)
    parser.add_argument("--events", type=int, nargs="+", default=DEFAULT_EVENTS)
    parser.add_argument("--kind", choices=KINDS, default="integers")
    args = parser.parse_args()
    report(args.events, args.kind)
