"""Kills a job of two ranks at random points, and compares each resumed run with an unbroken one.

Every run logs each step's loss, and a digest of the whole model after its load and at each save.
Ranks are forked from this process once it has loaded the kernels, so a restart is quick (Linux).
"""

import argparse
import hashlib
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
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

from .measuring import report
from .store import redis_server

RANKS, STEPS, SAVE_EVERY = 2, 24, 4
ROWS, IDS, DIM, BATCH = 512, 2000, 8, 64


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
    options = {"rank": rank, "world_size": size, "timeout": timedelta(seconds=60)}
    dist.init_process_group("gloo", init_method=f"file://{meeting}", **options)


class Run:
    """One start of the job."""

    def __init__(self, folder: Path, store: str) -> None:
        scratch = Path(tempfile.mkdtemp(dir=folder))
        self._logs = [scratch / f"{rank}.log" for rank in range(RANKS)]
        self._pids = [self._fork(folder, store, scratch, rank) for rank in range(RANKS)]
        self._statuses: dict[int, int] = {}
        while not self._logs[0].stat().st_size and self._is_running():
            time.sleep(0.002)
        self.start = time.perf_counter()

    def _fork(self, folder: Path, store: str, scratch: Path, rank: int) -> int:
        self._logs[rank].touch()
        if pid := os.fork():
            return pid
        try:
            log = os.open(self._logs[rank], os.O_WRONLY)
            join_group(scratch / "meeting", rank, RANKS)
            train(folder / "checkpoint", store, lambda line: os.write(log, f"{line}\n".encode()))
            dist.barrier()
            os._exit(0)
        except BaseException:
            time.sleep(0.5)  # a rank whose peer was killed is about to be
            traceback.print_exc()
        os._exit(1)

    def _is_running(self) -> bool:
        for pid in set(self._pids) - self._statuses.keys():
            if (result := os.waitpid(pid, os.WNOHANG))[0]:
                self._statuses[pid] = result[1]
        return len(self._statuses) < RANKS

    def end(self, seconds: float | None, draw: random.Random) -> bool:
        """Kill the ranks after `seconds`, one a moment before the other. Says if they finished."""
        while self._is_running() and (
            seconds is None or time.perf_counter() < self.start + seconds
        ):
            time.sleep(0.001)
        if any(self._statuses.values()):
            raise RuntimeError("A rank failed by itself.")
        for pid in draw.sample(self._pids, RANKS):
            if pid not in self._statuses:
                os.kill(pid, signal.SIGKILL)
                time.sleep(draw.random() * 0.005)
        while self._is_running():
            time.sleep(0.001)
        return not any(self._statuses.values())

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
    unbroken.end(None, draw)
    seconds, wanted = time.perf_counter() - unbroken.start, unbroken.facts()
    phases: Counter[str] = Counter()
    compared = different = 0
    while phases.total() < kills:
        job, store, is_finished = Path(tempfile.mkdtemp(dir=folder)), new_store(), False
        while not is_finished:
            run = Run(job, store)
            is_finished = run.end(
                draw.random() * seconds / 3 if phases.total() < kills else None, draw
            )
            phases.update([] if is_finished else [run.phase()])
            compared += len(facts := run.facts())
            different += sum(value != wanted[key] for key, value in facts.items())
        shutil.rmtree(job)
    print(f"  killed in {dict(sorted(phases.items()))}; {compared:,} losses and digests compared")
    return different


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="for each kind of store")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ.update(LOCAL_WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    with ExitStack() as cleanup:
        folder, numbers = Path(cleanup.enter_context(tempfile.TemporaryDirectory())), count()
        join_group(folder / "meeting", 0, 1)
        for steps in (STEPS // 2, STEPS // 2 + 1):
            train(folder / "warm", str(folder / "warm-store"), lambda line: None, steps)
        dist.destroy_process_group()
        stores = {"LMDB": lambda: str(folder / f"store-{next(numbers)}")}
        if shutil.which("redis-server"):
            url = cleanup.enter_context(redis_server(str(folder)))
            stores["Redis"] = lambda: emptied(url)
        total = 0
        for name, new_store in stores.items():
            total += (found := differences(folder, new_store, args.kills, random.Random(args.seed)))
            report(f"{name}: differences after {args.kills} kills", found, "", most=0)
    sys.exit(total > 0)


def emptied(url: str) -> str:
    import redis

    while True:
        with suppress(redis.ConnectionError), redis.Redis.from_url(url) as client:  # it is starting
            client.flushall()
            return url


if __name__ == "__main__":
    main()
