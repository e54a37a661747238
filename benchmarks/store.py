"""The store at 64 floats a row: rows a second, its cost in a step, and memory (Linux only)."""

import math
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from itertools import chain, count, pairwise
from statistics import mean, median, quantiles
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
from mc_modules.cli.arguments import Parser

from . import waiting
from .measuring import machine, report
from .workloads import CPU, Batch

DIM = 64
STORED_IDS = 1 << 20
WRITE_BATCH, READ_BATCH = 1 << 16, 1 << 12
TABLES, ROWS, SAMPLES, VOCABULARY = ["a", "b", "c", "d"], 50_000, 8192, 1_000_000
WAYS, ROUNDS, STEPS = ("unsharded", "sharded", "pipelined"), 5, 100
MOST_RATIO = {"MemoryStore": 1.4, "LMDB": 2.4}
LONG_RUN_STEPS = 3000


def collection(rows: int, store: Any) -> Any:
    config = torchrec.EmbeddingBagConfig(rows, DIM, "products", feature_names=["item"])
    return mc.manage(torchrec.EmbeddingBagCollection([config]), store=store)


def random_ids(count: int) -> torch.Tensor:
    return torch.randint(-(2**63), 2**63 - 1, (count,))


def features_of(ids: torch.Tensor) -> torchrec.KeyedJaggedTensor:
    lengths = torch.full((len(ids) // 16,), 16, dtype=torch.int32)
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
        configs = [torchrec.EmbeddingBagConfig(ROWS, DIM, n, feature_names=[n]) for n in TABLES]
        self.sparse = mc.manage(torchrec.EmbeddingBagCollection(configs), store=store)

    def forward(self, batch: Batch) -> tuple[torch.Tensor, None]:
        return self.sparse(batch.features).values().square().mean(), None


def log_uniform_batch() -> Batch:
    count = len(TABLES) * SAMPLES
    ids = (torch.rand(count, dtype=torch.float64) * math.log(VOCABULARY)).exp().long()
    lengths = torch.ones(count, dtype=torch.int32)
    return Batch(torchrec.KeyedJaggedTensor(TABLES, ids, lengths=lengths))


class Run:
    """Unsharded under Adagrad, or on one rank under fused row-wise Adagrad."""

    def __init__(self, store: Any, how: str) -> None:
        self.model: Any = Model(store)
        self.sparse, self.is_pipelined = self.model.sparse, how == "pipelined"
        if how == "unsharded":
            self.optimizer = torch.optim.Adagrad(self.model.parameters(), 0.01)
            return
        fused = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.01}
        sharder = sharding.ManagedCollisionEmbeddingBagCollectionSharder(fused_params=fused)
        places = {name: table_wise(0, compute_kernel="fused") for name in TABLES}
        plan = construct_module_sharding_plan(self.sparse, places, sharder, 1, 1, "cpu")
        self.model = DistributedModelParallel(
            self.model, device=CPU, plan=ShardingPlan({"sparse": plan}), sharders=[sharder]
        )
        self.sparse, self.optimizer = self.model.module.sparse, self.model.fused_optimizer

    def seconds(self, batches: list[Batch]) -> list[float]:
        """Those of each step. The last has a flush, so that no write goes uncounted."""
        source, times = iter(batches), [time.perf_counter()]
        pipeline = self.is_pipelined and TrainPipelineSparseDist(self.model, self.optimizer, CPU)
        for batch in batches:
            if pipeline:
                pipeline.progress(source)
            else:
                self.optimizer.zero_grad()
                self.model(batch)[0].backward()
                self.optimizer.step()
            times.append(time.perf_counter())
        if pipeline:
            pipeline.detach()
        self.sparse.flush()
        times[-1] = time.perf_counter()
        return [later - earlier for earlier, later in pairwise(times)]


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


def report_throughput(name: str, store: Any) -> None:
    rates = zip(("written", "read"), throughput(store), (100_000, 200_000), strict=True)
    for verb, rate, bar in rates:
        report(f"{name}: rows {verb} a second", rate, "", least=bar if name == "LMDB" else None)


def report_steps(how: str, stores: dict[str, Any]) -> None:
    runs = {name: Run(store, how) for name, store in {"none": None, **stores}.items()}
    times: dict[str, list[list[float]]] = {name: [] for name in runs}
    for _ in range(ROUNDS + 1):  # the first fills the tables
        batches = [log_uniform_batch() for _ in range(STEPS)]
        for name, run in runs.items():
            times[name].append(run.seconds(batches))
    plain = [mean(own) for own in times["none"][1:]]
    report(f"{how}, no store: a step", median(plain) * 1e3, "ms")
    for name in stores:
        ratio = median(mean(own) / base for own, base in zip(times[name][1:], plain, strict=True))
        report(f"{how}, {name}: a step", ratio, "x", most=MOST_RATIO.get(name))
        slow = quantiles(chain.from_iterable(times[name][1:]), n=50)[-1]
        report(f"{how}, {name}: the slowest step in 50", slow * 1e3, "ms")
    for run in runs.values():
        run.sparse.close()


def report_memory_store() -> None:
    sparse, vectors = collection(64, mc.store.MemoryStore()), torch.randn(READ_BATCH, DIM)
    sparse.write_vectors("products", random_ids(len(vectors)), vectors)
    before, worst = anonymous_megabytes(), 0.0
    for batches in range(1, 2 * STORED_IDS // len(vectors)):
        sparse.write_vectors("products", random_ids(len(vectors)), vectors)
        if batches * len(vectors) >= STORED_IDS // 2:
            worst = max(worst, (anonymous_megabytes() - before) * 2**20 / vectors.nbytes / batches)
    report("MemoryStore: most memory, over its vectors' bytes", worst, "x", most=1.3)


def report_memory(store: Any) -> None:
    """Half of each batch is new and half returns, and nothing flushes."""
    sparse, sizes = collection(8192, store).requires_grad_(False), []
    for step in range(LONG_RUN_STEPS):
        sparse(features_of(torch.cat([torch.arange(512) + 512 * s for s in (step, step // 2)])))
        sizes.append(anonymous_megabytes())
    evictions, quarter = sparse.stats()["products"].evictions, len(sizes) // 4
    sparse.close()
    early, late = max(sizes[quarter : 2 * quarter]), max(sizes[-quarter:])
    report(f"LMDB: peak memory early in {evictions:,} evictions", early, "MB")
    report("LMDB: peak memory late in them, over that", late / early, "x", most=1.05)


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--only", choices=["memory", "rates", *WAYS])
    parser.add_argument("--stores", nargs="+", default=["MemoryStore", "LMDB", "Redis"])
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"{machine()}; one PyTorch thread")
    with ExitStack() as cleanup:
        folder, numbers = cleanup.enter_context(tempfile.TemporaryDirectory()), count()
        kinds: dict[str, Callable[[], Any]] = {
            "MemoryStore": lambda: mc.store.MemoryStore(),
            "LMDB": lambda: f"{folder}/{next(numbers)}",
        }
        if shutil.which("redis-server"):
            url = cleanup.enter_context(redis_server(folder))
            kinds["Redis"] = lambda: f"{url}/{next(numbers)}"
        kinds = {name: new for name, new in kinds.items() if name in args.stores}
        if args.only in (None, "memory"):
            report_memory_store()
            report_memory(f"{folder}/memory")
        for name, new in kinds.items() if args.only in (None, "rates") else ():
            report_throughput(name, new())
        timeout = timedelta(seconds=waiting.SECONDS)
        dist.init_process_group("gloo", f"file://{folder}/group", timeout, rank=0, world_size=1)
        cleanup.callback(dist.destroy_process_group)
        for how in (how for how in WAYS if args.only in (None, how)):
            report_steps(how, {name: new() for name, new in kinds.items()})


if __name__ == "__main__":
    main()
