"""Kills a job of two ranks at random points, and compares each resumed run with an unbroken one.

Every run logs each step's loss, and a digest of the whole model after its load and at each save.
Ranks are forked from this process once it has loaded the kernels, so a restart is quick (Linux).
"""

import gc
import hashlib
import math
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed import DistributedModelParallel, collective_utils
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingPlan

import mc_modules as mc
import sharding
from mc_modules import checkpoint
from mc_modules.cli.arguments import Parser

from . import waiting
from .measuring import report
from .store import redis_server

RANKS, STEPS, SAVE_EVERY = 2, 24, 4
ROWS, IDS, DIM, BATCH = 512, 2000, 8, 64
FORK = multiprocessing.get_context("fork")


class Model(torch.nn.Module):
    def __init__(self, store: str) -> None:
        super().__init__()
        config = torchrec.EmbeddingBagConfig(ROWS, DIM, "products", feature_names=["item"])
        bags = torchrec.EmbeddingBagCollection([config])
        self.sparse = mc.manage(bags, store=store, num_partitions=4)
        self.dense = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(DIM, 1))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        features = torchrec.KeyedJaggedTensor(["item"], ids, lengths=torch.ones_like(ids))
        return (self.dense(self.sparse(features).values())[:, 0] - ids % 2).square().mean()


def build(store: str) -> tuple[Any, torch.optim.Optimizer]:
    torch.manual_seed(dist.get_rank())
    fused = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": 0.1}
    sharder = sharding.ManagedCollisionEmbeddingBagCollectionSharder(fused_params=fused)
    model, size = Model(store), dist.get_world_size()
    places = {"products": row_wise(compute_kernel="fused")}
    plan = construct_module_sharding_plan(model.sparse, places, sharder, size, size, "cpu")
    sharded = DistributedModelParallel(
        model, device=torch.device("cpu"), plan=ShardingPlan({"sparse": plan}), sharders=[sharder]
    )
    return sharded, torch.optim.Adam(model.dense.parameters(), lr=0.01)


def digest(model: Any) -> str:
    sparse, ids = model.module.sparse, torch.arange(IDS)
    tensors = (*sparse.read_vectors("products", ids), *model.module.dense.state_dict().values())
    return hashlib.md5(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def train(folder: Path, store: str, log: Callable[[str], object], steps: int = STEPS) -> None:
    """One rank's job, from the last checkpoint if there is one."""
    model, optimizer = build(store)
    log("in loading")
    try:
        done = checkpoint.load(folder, model, optimizer)
    except FileNotFoundError:
        checkpoint.save(folder, model, optimizer, extra=(done := 0))
    log(f"model-{done} {digest(model)}")
    for step in range(done + 1, steps + 1):
        log("in training")
        generator = torch.Generator().manual_seed(step * RANKS + dist.get_rank())
        optimizer.zero_grad()
        (loss := model(torch.randint(IDS, (BATCH,), generator=generator))).backward()
        optimizer.step()
        log(f"loss-{step} {loss.item()!r}")
        model.module.sparse.flush()  # as the background writer would, in a job with longer steps
        if step % SAVE_EVERY == 0:
            log(f"model-{step} {digest(model)}\nin saving")
            checkpoint.save(folder, model, optimizer, extra=step)
    model.module.sparse.close()


def join_group(meeting: Path, rank: int, size: int) -> None:
    collective_utils._INITIALIZED = False  # TorchRec runs one broadcast once a process
    timeout = timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{meeting}", timeout, rank=rank, world_size=size)


def run_rank(folder: Path, store: str, log: Path, rank: int) -> None:
    try:
        file = os.open(log, os.O_WRONLY)
        join_group(log.with_name("meeting"), rank, RANKS)
        gc.collect()  # if the parent's garbage can hang a rank, it does so in every run
        train(folder / "checkpoint", store, lambda line: os.write(file, f"{line}\n".encode()))
        dist.barrier()
        os._exit(0)
    except BaseException:
        time.sleep(0.5)  # a rank whose peer was killed is about to be
        traceback.print_exc()
    os._exit(1)


def warm_up(folder: Path) -> None:
    """Load the kernels, and leave nothing that a fork would destroy.

    A sharded model is a cycle of references, so its process group outlives `destroy_process_group`
    as garbage. A fork that collected it would wait for ever for threads that only its parent has.
    """
    join_group(folder / "meeting", 0, 1)
    for steps in (STEPS // 2, STEPS // 2 + 1):
        train(folder / "warm", str(folder / "warm-store"), lambda line: None, steps)
    dist.destroy_process_group()
    gc.collect()
    gc.freeze()  # no fork's collector looks at what is left


class Run:
    """One start of the job."""

    def __init__(self, folder: Path, store: str) -> None:
        scratch = Path(tempfile.mkdtemp(dir=folder))
        self._logs = [scratch / f"{rank}.log" for rank in range(RANKS)]
        self._ranks = []
        for rank, log in enumerate(self._logs):
            log.touch()
            self._ranks.append(FORK.Process(target=run_rank, args=(folder, store, log, rank)))
            self._ranks[-1].start()
        self._wait(lambda: self._logs[0].stat().st_size, "start")
        self.start = time.perf_counter()

    def _wait(self, is_time: Callable[[], object], verb: str) -> None:
        """Until it is time, or the ranks have finished."""

        def is_over() -> object:
            statuses = [rank.exitcode for rank in self._ranks]
            if any(statuses):
                raise RuntimeError(f"A rank failed by itself. The exit statuses are {statuses}.")
            return None not in statuses or is_time()

        try:
            waiting.until(is_over, f"the ranks to {verb}")
        except BaseException:
            for rank, log in zip(self._ranks, self._logs, strict=True):
                print(f"{rank} last logged {log.read_text().splitlines()[-1:]}", file=sys.stderr)
                rank.kill()
                waiting.join(rank)
            raise

    def end(self, seconds: float, draw: random.Random) -> bool:
        """Kill the ranks after `seconds`, one a moment before the other. Says if they finished."""
        self._wait(lambda: time.perf_counter() >= self.start + seconds, "finish")
        for rank in draw.sample(self._ranks, RANKS):
            if rank.is_alive():
                rank.kill()
                time.sleep(draw.random() * 0.005)
        for rank in self._ranks:
            waiting.join(rank)
        return not any(rank.exitcode for rank in self._ranks)

    def lines(self) -> list[tuple[int, str, str]]:
        texts = [log.read_text().splitlines() for log in self._logs]
        return [(rank, *line.split()) for rank, text in enumerate(texts) for line in text]

    def facts(self) -> dict[tuple[int, str], str]:
        return {(rank, name): value for rank, name, value in self.lines() if name != "in"}

    def phase(self) -> str:
        return [value for rank, name, value in self.lines() if (rank, name) == (0, "in")][-1]


def differences(folder: Path, new_store: Callable[[], str], kills: int, draw: random.Random) -> int:
    """Kill jobs `kills` times in all. Each is restarted until it ends."""
    unbroken = Run(Path(tempfile.mkdtemp(dir=folder)), new_store())
    unbroken.end(math.inf, draw)
    seconds, wanted = time.perf_counter() - unbroken.start, unbroken.facts()
    phases: Counter[str] = Counter()
    compared = different = 0
    while phases.total() < kills:
        job, store, is_finished = Path(tempfile.mkdtemp(dir=folder)), new_store(), False
        while not is_finished:
            run = Run(job, store)
            is_finished = run.end(
                draw.random() * seconds / 3 if phases.total() < kills else math.inf, draw
            )
            phases.update([] if is_finished else [run.phase()])
            compared += len(facts := run.facts())
            different += sum(value != wanted[key] for key, value in facts.items())
        shutil.rmtree(job)
    print(f"  killed in {dict(sorted(phases.items()))}; {compared:,} losses and digests compared")
    return different


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="for each kind of store")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-redis", action="store_true", help="only LMDB")
    args = parser.parse_args()
    os.environ.update(LOCAL_WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    with ExitStack() as cleanup:
        folder, numbers = Path(cleanup.enter_context(tempfile.TemporaryDirectory())), count()
        warm_up(folder)
        stores = {"LMDB": lambda: str(folder / f"store-{next(numbers)}")}
        if shutil.which("redis-server") and not args.no_redis:
            url = cleanup.enter_context(redis_server(str(folder)))
            stores["Redis"] = lambda: emptied(url)
        total = 0
        for name, new_store in stores.items():
            total += (found := differences(folder, new_store, args.kills, random.Random(args.seed)))
            report(f"{name}: differences after {args.kills} kills", found, "", most=0)
    sys.exit(total > 0)


def emptied(url: str) -> str:
    import redis

    with redis.Redis.from_url(url, socket_timeout=waiting.SECONDS) as client:
        client.flushall()
    return url


if __name__ == "__main__":
    main()
