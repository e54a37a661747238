"""The store at 64 floats a row: rows a second, its cost in a step, and memory (Linux only)."""

import os
import platform
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan

import mc_modules as mc
import sharding

from . import waiting
from .workloads import CPU, Batch

DIM = 64
STORED_IDS = 1 << 20
WRITE_BATCH, READ_BATCH = 1 << 16, 1 << 12
TABLE_ROWS, HOT_IDS = 1 << 18, 1 << 17
SAMPLES, BAG = 4096, 16
COLD_PER_STEP = SAMPLES * BAG // 100
ROUNDS, WARM_STEPS, TIMED_STEPS = 5, 10, 45
LONG_RUN_STEPS = 3000


def collection(rows: int, store: Any) -> Any:
    config = torchrec.EmbeddingBagConfig(rows, DIM, "products", feature_names=["item"])
    return mc.manage(torchrec.EmbeddingBagCollection([config]), store=store)


def random_ids(count: int) -> torch.Tensor:
    return torch.randint(-(2**63), 2**63 - 1, (count,))


def features_of(ids: torch.Tensor) -> torchrec.KeyedJaggedTensor:
    lengths = torch.full((len(ids) // BAG,), BAG, dtype=torch.int32)
    return torchrec.KeyedJaggedTensor(["item"], ids, lengths=lengths)


def throughput(store: Any) -> tuple[float, float]:
    """Rows written and read a second, by id, past a table that holds none of them."""
    sparse, ids = collection(64, store), random_ids(STORED_IDS)
    vectors = torch.randn(WRITE_BATCH, DIM)
    sparse.write_vectors("products", random_ids(100), vectors[:100])  # loads the kernels
    start = time.perf_counter()
    for batch in ids.split(WRITE_BATCH):
        sparse.write_vectors("products", batch, vectors)
    sparse.flush()
    written = time.perf_counter()
    for batch in ids[torch.randperm(len(ids))].split(READ_BATCH):
        if not sparse.read_vectors("products", batch)[1].all():
            raise RuntimeError("The store lost rows.")
    read = time.perf_counter()
    sparse.close()
    return len(ids) / (written - start), len(ids) / (read - written)


class Model(torch.nn.Module):
    """No dense layers, which would hide a store's cost."""

    def __init__(self, store: Any) -> None:
        super().__init__()
        self.sparse = collection(TABLE_ROWS, store)

    def forward(self, batch: Batch) -> tuple[torch.Tensor, None]:
        return self.sparse(batch.features).values().square().mean(), None


class Run:
    """A full table on one rank, under fused row-wise Adagrad."""

    def __init__(self, store: Any, hot: torch.Tensor, cold: torch.Tensor) -> None:
        fused = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.01}
        sharder = sharding.ManagedCollisionEmbeddingBagCollectionSharder(fused_params=fused)
        model, places = Model(store), {"products": table_wise(0, compute_kernel="fused")}
        plan = construct_module_sharding_plan(model.sparse, places, sharder, 1, 1, "cpu")
        self.model = DistributedModelParallel(
            model, device=CPU, plan=ShardingPlan({"sparse": plan}), sharders=[sharder]
        )
        self.sparse = self.model.module.sparse
        with torch.no_grad():
            for ids in torch.cat([cold, hot.repeat(4)]).split(SAMPLES * BAG // 2):
                self.model(Batch(features_of(ids)))
        self.sparse.flush()

    def seconds(self, batches: list[torch.Tensor], pipelined: bool) -> float:
        """The mean time of a step, over about one cycle of the background writer."""
        source = (Batch(features_of(ids)) for ids in batches)
        pipeline = TrainPipelineSparseDist(self.model, self.model.fused_optimizer, CPU)
        times = []
        for _ in batches:
            if pipelined:
                pipeline.progress(source)
            else:
                self.model(next(source))[0].backward()
            times.append(time.perf_counter())
        if pipelined:
            pipeline.detach()
        self.sparse.flush()
        return (times[-1] - times[WARM_STEPS - 1]) / (len(batches) - WARM_STEPS)


def batches_from(hot: torch.Tensor, cold: torch.Tensor) -> Callable[[int], list[torch.Tensor]]:
    """Batches whose cold ids come in turn, and so have all been evicted since their last one."""
    position = 0

    def draw(count: int) -> list[torch.Tensor]:
        nonlocal position
        batches = [hot[torch.randint(len(hot), (SAMPLES * BAG,))] for _ in range(count)]
        for ids in batches:
            places = torch.randperm(len(ids))[:COLD_PER_STEP]
            ids[places] = cold[(position + torch.arange(COLD_PER_STEP)) % len(cold)]
            position += COLD_PER_STEP
        return batches

    return draw


def anonymous_megabytes() -> float:
    """Without LMDB's mapped file, which is page cache that the kernel takes back at will."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("RssAnon")) / 1024


@contextmanager
def redis_server(folder: str) -> Iterator[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--bind", "127.0.0.1", "--port", str(port), "--dir", folder, "--save", ""]
    server = subprocess.Popen(["redis-server", *options], stdout=subprocess.DEVNULL)
    try:
        waiting.listening(server, port)
        yield f"redis://127.0.0.1:{port}"
    finally:
        waiting.stop(server)


def report(what: str, figure: str, bar: str = "", met: bool = True) -> None:
    verdict = f"bar {bar}: {'met' if met else 'MISSED'}" if bar else "no bar"
    print(f"{what:<52}{figure:>22}   {verdict}", flush=True)


def report_throughput(name: str, store: Any, has_bar: bool) -> None:
    rates = zip(("written", "read"), throughput(store), (100_000, 200_000), strict=True)
    for verb, rate, bar in rates:
        report(
            f"{name}: rows {verb} a second", f"{rate:,.0f}", f">= {bar:,}" * has_bar, rate >= bar
        )


def report_steps(stores: dict[str, Any]) -> None:
    hot, cold = random_ids(HOT_IDS), random_ids(STORED_IDS // 2)
    draw = batches_from(hot, cold)
    runs = {name: Run(store, hot, cold) for name, store in {"none": None, **stores}.items()}
    for pipelined, names in ((False, ["none", "LMDB"]), (True, list(runs))):
        step = "a pipelined step" if pipelined else "a step"
        before = runs["LMDB"].sparse.stats()["products"]
        times: dict[str, list[float]] = {name: [] for name in names}
        for _ in range(ROUNDS):
            batches = draw(WARM_STEPS + TIMED_STEPS)
            for name in names:
                times[name].append(runs[name].seconds(batches, pipelined))
        after = runs["LMDB"].sparse.stats()["products"]
        share = (after.admissions - before.admissions) / (after.lookups - before.lookups)
        report(f"no store: {step}", f"{median(times['none']) * 1e3:.1f} ms")
        for name in names[1:]:
            ratio = median(a / b for a, b in zip(times[name], times["none"], strict=True))
            what = f"{name}: {step}, {share:.2%} stored"
            report(what, f"{ratio:.2f}x", "<= 1.3x" * (name == "LMDB"), ratio <= 1.3)
    for run in runs.values():
        run.sparse.close()


def report_memory(store: Any) -> None:
    """Half of each batch is new and half returns, and nothing flushes."""
    sparse, sizes = collection(8192, store).requires_grad_(False), []
    for step in range(LONG_RUN_STEPS):
        sparse(features_of(torch.cat([torch.arange(512) + 512 * s for s in (step, step // 2)])))
        sizes.append(anonymous_megabytes())
    evictions, quarter = sparse.stats()["products"].evictions, len(sizes) // 4
    sparse.close()
    early, late = max(sizes[quarter : 2 * quarter]), max(sizes[-quarter:])
    what = f"LMDB: peak memory over {evictions:,} evictions"
    report(what, f"{early:,.0f} -> {late:,.0f} MB", "flat, within 5%", late <= 1.05 * early)


def main() -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"{platform.machine()}, {os.cpu_count()} cores, one PyTorch thread; {DIM} floats a row")
    with ExitStack() as cleanup:
        cleanup.callback(torch.set_num_threads, threads)
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        report_memory(f"{folder}/memory")
        report_throughput("LMDB", f"{folder}/rates", has_bar=True)
        stores: dict[str, Any] = {"LMDB": f"{folder}/steps"}
        if shutil.which("redis-server"):
            url = cleanup.enter_context(redis_server(folder))
            report_throughput("Redis", f"{url}/0", has_bar=False)
            stores["Redis"] = f"{url}/1"
        else:
            print("Redis: not measured, as redis-server is not installed")
        timeout = timedelta(seconds=waiting.SECONDS)
        dist.init_process_group("gloo", f"file://{folder}/group", timeout, rank=0, world_size=1)
        cleanup.callback(dist.destroy_process_group)
        report_steps(stores)


if __name__ == "__main__":
    main()
