"""A pipelined training step on several ranks, beside plain tables and TorchRec's MCH.

Plain tables get the same ids modulo their size. Ratios are to the faster of their two plans.
"""

import argparse
import logging
import os
import tempfile
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import cycle
from typing import Any

import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise, table_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import ManagedCollisionCollection

import mc_modules as mc
import sharding

from . import waiting
from .measuring import report, seconds_per_call
from .workloads import CPU, Batch, ids_of, mch, zipf

TABLES, ROWS, DIM = 26, 200_000, 32
KEYS = [f"t{index}" for index in range(TABLES)]
PLAIN, OURS = ("plain row-wise", "plain table-wise"), ("ours row-wise", "ours table-wise")


@dataclass(frozen=True)
class Workload:
    ranks: int = 2
    samples: int = 4096  # a rank
    bag: int = 1
    distinct: bool = False  # no id twice in a step, rather than Zipf's law
    sequences: bool = False
    optimizer: EmbOptimType = EmbOptimType.EXACT_SGD
    kinds: tuple[str, ...] = (*PLAIN, *OURS)
    turns: int = 7
    calls: int = 5
    most: float | None = None


WORKLOADS = {
    # TorchRec's MCH cannot reset row-wise Adagrad's state on a CPU, so it runs under SGD alone.
    "base": Workload(kinds=(*PLAIN, *OURS, "MCH"), calls=10, most=0.75),
    "brief": Workload(turns=3, calls=4),  # for a slow link
    "adagrad": Workload(optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD),
    "sequences": Workload(sequences=True),
    "distinct": Workload(distinct=True, most=1.15),
    "bags20": Workload(bag=20, turns=5, calls=2, most=1.15),
    "bags200": Workload(samples=512, bag=200, turns=5, calls=2, most=1.15),
    "ranks4": Workload(ranks=4, turns=5, calls=2),
    "ranks8": Workload(ranks=8, turns=3, calls=2, kinds=(*PLAIN, OURS[0])),
}


@torch.fx.wrap
def loss_of(output: Any) -> torch.Tensor:
    output = output[0] if isinstance(output, tuple) else output
    output = output.wait() if hasattr(output, "wait") else output
    parts = output.values() if isinstance(output, dict) else [output]
    return sum(part.values().square().mean() for part in parts)


class Model(nn.Module):
    """No dense layers, which would hide the difference."""

    def __init__(self, sparse: nn.Module) -> None:
        super().__init__()
        self.sparse = sparse

    def forward(self, batch: Batch) -> tuple[torch.Tensor, None]:
        return loss_of(self.sparse(batch.features)), None


def build(kind: str, work: Workload) -> DistributedModelParallel:
    config = torchrec.EmbeddingConfig if work.sequences else torchrec.EmbeddingBagConfig
    collection = torchrec.EmbeddingCollection if work.sequences else torchrec.EmbeddingBagCollection
    configs = [config(ROWS, DIM, key, feature_names=[key]) for key in KEYS]
    sparse = collection(configs, device=torch.device("meta"))
    sharders = sharding.default_sharders({"optimizer": work.optimizer, "learning_rate": 0.01})
    if kind in OURS:
        sparse = mc.manage(sparse)
    sharder = next(each for each in sharders if each.module_type is type(sparse))
    if kind == "MCH":
        modules = {key: mch(ROWS, 10, buckets=work.ranks) for key in KEYS}
        maps = ManagedCollisionCollection(modules, configs)
        sparse = ManagedCollisionEmbeddingBagCollection(sparse, maps)
        sharder = ManagedCollisionEmbeddingBagCollectionSharder(sharder)
    fused = {"compute_kernel": "fused"}
    places = {
        key: table_wise(index % work.ranks, **fused) if "table" in kind else row_wise(**fused)
        for index, key in enumerate(KEYS)
    }
    plan = construct_module_sharding_plan(sparse, places, sharder, work.ranks, work.ranks, "cpu")
    plans = ShardingPlan({"sparse": plan})
    return DistributedModelParallel(Model(sparse), None, CPU, plans, [sharder])


def batch_of(ids: torch.Tensor, bag: int = 1) -> Batch:
    lengths = torch.full((len(ids) // bag,), bag, dtype=torch.int32)
    return Batch(torchrec.KeyedJaggedTensor(KEYS, ids, lengths=lengths))


def draw(work: Workload) -> torch.Tensor:
    """One step's ids on this rank."""
    if not work.distinct:
        return zipf(TABLES * work.samples * work.bag, 16 * ROWS)
    # Out of as many ids as the tables were filled with, and other ones on each rank.
    numbers = [torch.randperm(ROWS * 5 // 4 // work.ranks)[: work.samples] for _ in KEYS]
    return ids_of(torch.cat(numbers) * work.ranks + dist.get_rank())


def stepping(kind: str, work: Workload, stream: list[torch.Tensor]) -> Any:
    model = build(kind, work)
    if kind not in PLAIN:
        with torch.no_grad():  # fill the tables, the most popular ids last
            for ids in ids_of(torch.arange(ROWS * 5 // 4).flip(0)).chunk(10):
                model(batch_of(ids.chunk(work.ranks)[dist.get_rank()].repeat(TABLES)))
    batches = cycle([batch_of(ids % ROWS if kind in PLAIN else ids, work.bag) for ids in stream])
    return partial(TrainPipelineSparseDist(model, model.fused_optimizer, CPU).progress, batches)


def measure(rank: int, name: str, meeting: str) -> None:
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    work = WORKLOADS[name]
    timeout = timedelta(seconds=waiting.SECONDS)
    dist.init_process_group("gloo", meeting, timeout, rank=rank, world_size=work.ranks)
    stream = [draw(work) for _ in range((work.turns + 1) * work.calls + 3)]
    contestants = {kind: stepping(kind, work, stream) for kind in work.kinds}
    times = seconds_per_call(contestants, work.turns, work.calls)
    if rank == 0:
        print(f"{name}: {work.ranks} ranks, each with {work.samples:,} bags of {work.bag}")
        for kind, seconds in times.items():
            report(kind, seconds * 1e3, "ms")
        best = min(times[kind] for kind in PLAIN)
        for kind in work.kinds[len(PLAIN) :]:
            most = work.most if kind in OURS else None
            report(f"{kind} / the faster plain", times[kind] / best, "x", most=most)
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(WORKLOADS)}")
    names = parser.parse_args().names or [name for name in WORKLOADS if name != "brief"]
    if "RANK" in os.environ:  # one rank of several that were started by hand, or by torchrun
        measure(int(os.environ["RANK"]), names[0], "env://")
        return
    print(f"{TABLES} tables of {ROWS:,} x {DIM}; ids by Zipf's law with exponent 1.05")
    for name in names:
        with (
            tempfile.TemporaryDirectory() as folder,
            waiting.watchdog(f"the ranks of {name}", 1800),
        ):
            arguments = (name, f"file://{folder}/ranks")
            # Forked, so that the ranks share one import of TorchRec.
            torch.multiprocessing.start_processes(
                measure, arguments, WORKLOADS[name].ranks, start_method="fork"
            )


if __name__ == "__main__":
    main()
