"""Time and peak memory of `mc-modules size` with its defaults, on generated logs."""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

BAR_EVENTS, BAR_SECONDS, BAR_BYTES = 10_000_000, 60, 10**9
_CHUNK = 500_000


def write_log(path: Path, events: int, text: bool) -> None:
    """`user,item,time`: long-tailed 63-bit items, and times that are a little out of order."""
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
            items = pa.array(ranks * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(1))
            times = pa.array(1_700_000_000 + start + np.arange(size) + random.integers(0, 60, size))
            if text:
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
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return json.loads(output), time.perf_counter() - start, peak


def _run(events: int, text: bool) -> tuple[dict, float, int]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.csv")
        # In a process of its own, since a child's peak memory starts at its parent's size.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(write_log, (path, events, text))
        return measure(path)


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, nargs="+", default=[BAR_EVENTS // 4, BAR_EVENTS])
    parser.add_argument("--text", action="store_true", help="string ids and dates, not integers")
    args = parser.parse_args(argv)
    _run(1000, args.text)  # fills Numba's cache
    print(f"Bar: {BAR_EVENTS:,} events in {BAR_SECONDS} s and {BAR_BYTES // 10**6:,} MB.")
    print(f"{'events':>12}{'distinct ids':>14}{'replays':>9}{'seconds':>9}{'peak MB':>9}")
    for events in args.events:
        result, seconds, peak = _run(events, args.text)
        met = "met" if seconds < BAR_SECONDS and peak < BAR_BYTES else "MISSED"
        print(
            f"{result['events']:>12,}{result['distinct_ids']:>14,}{len(result['replays']):>9}"
            f"{seconds:>9.1f}{peak / 1e6:>9.0f}{f'  {met}' if events == BAR_EVENTS else ''}",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
