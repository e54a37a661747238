"""Snapshots of a table of 4M rows x 64: loading, lookups, shared memory and deltas. Linux only."""

import shutil
import statistics
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier
from pathlib import Path

import torch
import torch.multiprocessing as mp
from torch import nn

import mc_modules as mc
from mc_modules import serving

from . import waiting

ROWS, DIM, WORKERS = 1 << 22, 64, 4
DTYPES = ("float32", "float16", "int8")
BATCHES = (65_536, 4_096, 256)
CHANGED_SHARES = (0.0001, 0.001, 0.01, 0.1)
BAR_LOAD_MS, BAR_LOOKUP, BAR_MEMORY, BAR_DELTA = 100, 1.5, 1.2, 1.1


def verdict(value: float, bar: float) -> str:
    return f"bar {bar}: {'met' if value <= bar else 'MISSED'}"


def kilobytes(file: str, field: str) -> int:
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def seconds(call: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    call(*args)
    return time.perf_counter() - start


def filled_model(rows: int) -> tuple[nn.Module, torch.Tensor]:
    """A table that is 96% full, and its ids."""
    import torchrec

    config = torchrec.EmbeddingBagConfig(rows, DIM, "table", feature_names=["feature"])
    model = mc.manage(torchrec.EmbeddingBagCollection([config]), eviction="none")
    id_map = model.managed_collision_collection.managed_collision_modules["table"].id_map
    warnings.filterwarnings("ignore", ".*is full")  # a few ids find no row
    for ids in torch.randint(-(2**63), 2**63 - 1, (int(0.96 * rows),)).split(65_536):
        with torch.no_grad():
            model(torchrec.KeyedJaggedTensor(["feature"], ids, lengths=torch.ones_like(ids)))
    return model, id_map.items()[0]


def watched_export(model: nn.Module, folder: Path, **options: str | bool) -> str:
    """How long an export takes, and the most memory that it adds to the process's own."""
    before, samples, done = kilobytes("status", "RssAnon"), [], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            samples.append(kilobytes("status", "RssAnon"))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        took = seconds(lambda: serving.export(model, folder, **options))
    finally:
        done.set()
        waiting.join(watcher)
    return f"{took:.1f} s, {(max([before, *samples]) - before) / 1000:.0f} MB more memory"


def report_loading(folder: Path, ids: torch.Tensor) -> None:
    load = 1e3 * statistics.median(seconds(serving.load, folder) for _ in range(5))
    first = 1e3 * seconds(serving.load(folder)["table"].lookup, ids[:1])
    verify = seconds(serving.load(folder).verify)
    print(
        f"  load {load:.1f} ms ({verdict(load, BAR_LOAD_MS)}); "
        f"first lookup {first:.1f} ms; verify() {verify:.2f} s"
    )


def report_scan(folder: Path, weight: torch.Tensor) -> None:
    snapshot = serving.load(folder)
    snapshot.verify()
    scan = seconds(lambda: sum(len(ids) for ids, _ in snapshot["table"].scan_vectors()))
    print(f"  scan_vectors {scan:.2f} s, a copy of the table {seconds(weight.clone):.2f} s")


def report_lookups(folder: Path, ids: torch.Tensor, weight: torch.Tensor) -> None:
    """Uniform draws, new for each call, and the two sides in turn."""
    with serving.load(folder) as snapshot:
        snapshot.verify()
        lookup, threads = snapshot["table"].lookup, torch.get_num_threads()
        for team, batch in [(1, batch) for batch in BATCHES] + [(threads, BATCHES[0])]:
            torch.set_num_threads(team)
            ours, bare = [], []
            for _ in range(min(max(2_000_000 // batch, 30), 500)):
                picks = torch.randint(len(ids), (batch,))
                ours.append(seconds(lookup, ids[picks]) / batch * 1e9)
                bare.append(seconds(weight.index_select, 0, picks) / batch * 1e9)
            took, baseline = statistics.median(ours), statistics.median(bare)
            print(
                f"  lookup of {batch:>6,} ids, {team} thread(s): {took:5.1f} ns/id, index_select "
                f"{baseline:5.1f}: {took / baseline:.2f}x ({verdict(took / baseline, BAR_LOOKUP)})"
            )


def serve(
    connection: Connection, barrier: Barrier, warm_up: serving.Snapshot, ids: torch.Tensor
) -> None:
    """For each snapshot received, read every row and answer with the growth of PSS."""
    torch.set_num_threads(1)

    def read(snapshot: serving.Snapshot) -> None:
        for batch in ids.split(4096):
            snapshot["table"].lookup(batch)

    def pss() -> int:
        barrier.wait(waiting.SECONDS)
        size = kilobytes("smaps_rollup", "Pss")
        barrier.wait(waiting.SECONDS)
        return size * 1024

    read(warm_up)
    idle = pss()
    connection.send(0)
    while (snapshot := waiting.receive(connection, "a snapshot", 3600)) is not None:
        connection.send(0)  # the parent now unmaps the files, so that it takes no share of them
        waiting.receive(connection, "the order to read")
        read(snapshot)
        size = pss()
        snapshot.close()
        connection.send(size - idle)


class Workers:
    def __init__(self, warm_up: serving.Snapshot, ids: torch.Tensor) -> None:
        context = mp.get_context("spawn")
        self._barrier, self._pipes = context.Barrier(WORKERS), []
        self._processes = []
        for _ in range(WORKERS):
            ours, theirs = context.Pipe()
            args = (theirs, self._barrier, warm_up, ids)
            self._processes.append(context.Process(target=serve, args=args, daemon=True))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)
        for pipe in self._pipes:
            waiting.receive(pipe, "a worker to start")

    def _ask(self, message: serving.Snapshot | str) -> int:
        for pipe in self._pipes:
            pipe.send(message)
        return sum(waiting.receive(pipe, "a worker's answer") for pipe in self._pipes)

    def report(self, folder: Path) -> None:
        with serving.load(folder) as snapshot:
            self._ask(snapshot)
        used = self._ask("read")
        ratio = used / folder_bytes(folder)
        print(
            f"  {WORKERS} workers that read every row: {used / 1e6:,.0f} MB of PSS over idle, "
            f"{ratio:.2f}x the files ({verdict(ratio, BAR_MEMORY)})"
        )

    def close(self) -> None:
        for pipe, process in zip(self._pipes, self._processes, strict=True):
            pipe.send(None)
            waiting.join(process)


def report_deltas(model: nn.Module, folder: Path, weight: torch.Tensor, ids: torch.Tensor) -> None:
    id_map = model.managed_collision_collection.managed_collision_modules["table"].id_map
    snapshot = serving.load(folder)
    snapshot.verify()
    row_bytes = folder_bytes(folder) / len(ids)
    for share in CHANGED_SHARES:
        changed = ids[torch.randperm(len(ids))[: int(share * len(ids))]]
        weight[id_map.find(changed)] *= 1.5
        before = folder_bytes(folder)
        cost = watched_export(model, folder, delta=True)
        size, refresh = folder_bytes(folder) - before, seconds(snapshot.refresh)
        changes = seconds(snapshot.changes, "table", snapshot.version - 1)
        ratio = size / len(changed) / row_bytes
        print(
            f"  {len(changed):>7,} rows changed: {size:>10,} bytes, {ratio:.2f}x their share of "
            f"the base ({verdict(ratio, BAR_DELTA)}); export {cost}; "
            f"refresh {refresh * 1e3:.0f} ms; changes {changes * 1e3:.0f} ms"
        )


def main() -> None:
    torch.manual_seed(0)
    model, ids = filled_model(ROWS)
    weight = model.embedding_bags["table"].weight.detach()
    print(f"{len(ids):,} ids in {ROWS:,} rows x {DIM}")
    with tempfile.TemporaryDirectory() as root:
        small, folder = Path(root, "warm-up"), Path(root, "snapshot")
        small_model = filled_model(4096)[0]
        serving.export(small_model, small)
        serving.export(small_model, small, delta=True)  # loads the kernels, as does the lookup
        warm_up = serving.load(small)
        warm_up["table"].lookup(ids[:1])
        workers = Workers(warm_up, ids)
        for dtype in DTYPES:
            shutil.rmtree(folder, ignore_errors=True)
            cost = watched_export(model, folder, dtype=dtype)
            print(f"{dtype}: {folder_bytes(folder) / 1e6:,.0f} MB; export {cost}", flush=True)
            report_loading(folder, ids)
            report_lookups(folder, ids, weight)
            report_scan(folder, weight)
            workers.report(folder)
        print(f"{DTYPES[-1]}, deltas:")
        report_deltas(model, folder, weight, ids)
        print(f"{DTYPES[-1]}, with these deltas on top:")
        report_loading(folder, ids)
        report_lookups(folder, ids, weight)
        report_scan(folder, weight)
        workers.report(folder)
        workers.close()
        print(f"  compact {seconds(serving.compact, folder):.1f} s")


if __name__ == "__main__":
    main()
