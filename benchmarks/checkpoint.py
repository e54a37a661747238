"""Checkpoints of 4 million rows of 64 floats: rows a second, memory, and a second save (Linux)."""

import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

import mc_modules as mc
from mc_modules import checkpoint
from mc_modules.cli.arguments import Parser

from . import waiting
from .measuring import report
from .store import DIM, WRITE_BATCH, anonymous_megabytes, collection, random_ids, redis_server

SMALL_TABLE = 4096


def measured(call: Callable[[], object]) -> tuple[float, float]:
    """Its seconds, and the most megabytes that it added to the process."""
    before, peaks, done = anonymous_megabytes(), [0.0], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            peaks.append(anonymous_megabytes() - before)

    (watcher := threading.Thread(target=watch)).start()
    start = time.perf_counter()
    try:
        call()
    finally:
        done.set()
        waiting.join(watcher)
    return time.perf_counter() - start, max(peaks) * 2**20 / 1e6


def report_call(what: str, rows: int, call: Callable[[], object], has_bar: bool = True) -> float:
    seconds, megabytes = measured(call)
    report(f"{what}: rows a second", rows / seconds, "", least=200_000 if has_bar else None)
    report(f"{what}: memory beyond the model", megabytes, "MB", most=300)
    return seconds


def write(sparse: Any, ids: torch.Tensor) -> None:
    vectors = torch.randn(WRITE_BATCH, DIM)
    for batch in ids.split(WRITE_BATCH):
        sparse.write_vectors("products", batch, vectors[: len(batch)])
    sparse.flush()


def disk_bytes(*folders: Path) -> int:
    files = [path.stat() for folder in folders for path in folder.glob("rows/*")]
    return sum({status.st_ino: status.st_size for status in files}.values())


def assert_alike(one: Any, other: Any, ids: torch.Tensor) -> None:
    sample = ids[torch.randint(len(ids), (10_000,))]
    ours, theirs = (sparse.read_vectors("products", sample) for sparse in (one, other))
    if not ours[1].all() or not torch.equal(ours[0], theirs[0]):
        raise RuntimeError("The checkpoint lost rows.")


def report_store(name: str, store: Any, other_store: Any, folder: Path, ids: torch.Tensor) -> None:
    sparse, first, second = collection(SMALL_TABLE, store), folder / "first", folder / "second"
    write(sparse, ids)
    has_bar = name == "LMDB"
    whole = report_call(f"{name}, save", len(ids), lambda: checkpoint.save(first, sparse), has_bar)
    write(sparse, ids[torch.randint(len(ids), (len(ids) // 100,))])
    seconds, _ = measured(lambda: checkpoint.save(second, sparse))
    added = disk_bytes(first, second) / disk_bytes(first) - 1
    report(f"{name}, a save after 1% changed: time", 100 * seconds / whole, "%", most=10)
    report(f"{name}, a save after 1% changed: new disk space", 100 * added, "%", most=10)
    shutil.rmtree(first)
    other = collection(SMALL_TABLE, other_store)
    report_call(f"{name}, load", len(ids), lambda: checkpoint.load(second, other), has_bar)
    assert_alike(sparse, other, ids)
    if has_bar:
        report_call(
            f"{name}, load over a full store", len(ids), lambda: checkpoint.load(second, sparse)
        )
    for each in (sparse, other):
        each.close()
    shutil.rmtree(second)


def report_table(folder: Path, ids: torch.Tensor) -> None:
    sparse, larger = (collection(len(ids) * size // 4, None) for size in (5, 6))
    write(sparse, ids)
    larger.load_state_dict(larger.state_dict())  # so that the map's memory is in use beforehand
    report_call("No store, save", len(ids), lambda: checkpoint.save(folder, sparse), False)
    report_call("No store, load", len(ids), lambda: checkpoint.load(folder, sparse), False)
    report_call("No store, load and grow", len(ids), lambda: checkpoint.load(folder, larger), False)
    assert_alike(sparse, larger, ids)
    report_call("No store, resize", len(ids), lambda: mc.resize(sparse, larger), False)


def report_against_dcp(folder: Path, ids: torch.Tensor) -> None:
    """Each saves to a new folder, in turns, and the medians are compared."""
    sparse = collection(len(ids), None)
    write(sparse, ids[: len(ids) * 4 // 5])
    calls = {
        "checkpoint.save": lambda: checkpoint.save(folder, sparse),
        "dcp.save": lambda: dcp.save(sparse.state_dict(), checkpoint_id=folder, no_dist=True),
    }
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in calls}
    for _ in range(7):
        for name, call in calls.items():
            runs[name].append(measured(call))
            shutil.rmtree(folder)
    ours, theirs = (statistics.median(seconds for seconds, _ in own) for own in runs.values())
    what = f"A table of {len(ids):,} rows"
    report(f"{what}, save", ours, "s")
    report(f"{what}, save over dcp.save", ours / theirs, "x", most=1.25)
    megabytes = max(own for _, own in runs["checkpoint.save"])
    report(f"{what}, save: memory beyond the model", megabytes, "MB", most=300)


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--only", choices=["lmdb", "redis", "table", "dcp"])
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    ids = random_ids(args.rows).sort().values  # LMDB is filled sooner in order
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write(warm := collection(SMALL_TABLE, None), ids[:100])  # loads the kernels
        checkpoint.save(folder / "warm", warm)
        checkpoint.load(folder / "warm", collection(2 * SMALL_TABLE, None))
        if args.only in (None, "lmdb"):
            report_store("LMDB", folder / "one", folder / "two", folder, ids)
        if args.only in (None, "redis") and shutil.which("redis-server"):
            with redis_server(name) as url:
                report_store("Redis", f"{url}/0", f"{url}/1", folder, ids)
        if args.only in (None, "table"):
            report_table(folder / "table", ids)
        if args.only in (None, "dcp"):
            report_against_dcp(folder / "dcp", ids[::2])


if __name__ == "__main__":
    main()
