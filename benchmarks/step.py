"""A pipelined training step on several ranks, beside plain tables and TorchRec's MCH.

Plain tables get the same ids modulo their size. Ratios are to the fastest of their plans.
"""

import logging
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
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
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise, table_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import ManagedCollisionCollection

import mc_modules as mc
import sharding
from mc_modules.cli.arguments import Parser

from . import waiting
from .measuring import report, seconds_per_call
from .workloads import CPU, Batch, ids_of, mch, zipf

TABLES, ROWS, DIM = 26, 200_000, 32
PLAIN, OURS = ("plain row-wise", "plain table-wise"), ("ours row-wise", "ours table-wise")
PLANNED = ("plain planned", "plain table-wise", "ours planned")

# The vocabularies and the bag sizes of MLPerf's DLRM-DCNv2.
_CRITEO = (
    *(40_000_000, 39_060, 17_295, 7_424, 20_265, 3, 7_122, 1_543, 63, 40_000_000, 3_067_956),
    *(405_282, 10, 2_209, 11_938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152),
    *(12_973, 108, 36),
)
_CRITEO_BAGS = 3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1


@dataclass(frozen=True)
class Table:
    rows: int = ROWS
    dim: int = DIM
    bag: int = 1
    vocabulary: int = 16 * ROWS


@dataclass(frozen=True)
class Workload:
    tables: tuple[Table, ...] = (Table(),) * TABLES
    ranks: int = 2
    samples: int = 4096  # a rank
    ids: str = "zipf"  # or "log-uniform"; or "distinct", for no id twice in a step
    sequences: bool = False
    optimizer: EmbOptimType = EmbOptimType.EXACT_SGD
    kinds: tuple[str, ...] = (*PLAIN, *OURS)
    turns: int = 7
    calls: int = 5
    most: float | None = None

    @property
    def keys(self) -> list[str]:
        return [f"t{index}" for index in range(len(self.tables))]


def shape(tables: list[Table], samples: int, **more: Any) -> Workload:
    """As a user would run it: under row-wise Adagrad, with each side's own planner."""
    usual = Workload(optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD, ids="log-uniform", kinds=PLANNED)
    return replace(usual, tables=tuple(tables), samples=samples, **more)


_MLPERF = [Table(min(n, ROWS), 64, bag, n) for n, bag in zip(_CRITEO, _CRITEO_BAGS, strict=True)]
_WIDE = [Table(12_500, 8 << index % 4, 1 + index % 3, 200_000) for index in range(200)]
WORKLOADS = {
    # TorchRec's MCH cannot reset row-wise Adagrad's state on a CPU, so it runs under SGD alone.
    "base": Workload(kinds=(*PLAIN, *OURS, "MCH"), calls=10, most=0.75),
    "brief": Workload(turns=3, calls=4),  # for a slow link
    "small": shape([Table(50_000, 16, 1, 800_000)] * TABLES, 32, turns=15, calls=40, most=1.1),
    "wide": shape(_WIDE, 32, turns=15, calls=20, most=0.9),
    "mlperf": shape(_MLPERF, 2048, most=0.6),
    "bags": shape([Table(bag=20)] * TABLES, 2048, calls=3, most=0.6),
    "adagrad": Workload(optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD),
    "sequences": Workload(sequences=True),
    "distinct": Workload(ids="distinct", most=1.15),
    "bags20": Workload((Table(bag=20),) * TABLES, turns=5, calls=2, most=1.15),
    "bags200": Workload((Table(bag=200),) * TABLES, samples=512, turns=5, calls=2, most=1.15),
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


def _balanced(work: Workload) -> dict[str, int]:
    """Each table's rank, so that all ranks read about equally many values."""
    costs = {key: own.bag * own.dim for key, own in zip(work.keys, work.tables, strict=True)}
    loads, ranks = [0] * work.ranks, {}
    for key in sorted(costs, key=costs.__getitem__, reverse=True):
        ranks[key] = loads.index(min(loads))
        loads[ranks[key]] += costs[key]
    return ranks


def _plan(kind: str, work: Workload, model: Model, sharder: Any) -> ShardingPlan:
    if "planned" in kind:
        pairs = zip(work.keys, work.tables, strict=True)
        bags = {key: ParameterConstraints(pooling_factors=[own.bag]) for key, own in pairs}
        planner = sharding.default_planner if "ours" in kind else EmbeddingShardingPlanner
        topology = Topology(work.ranks, "cpu")
        return planner(topology, batch_size=work.samples, constraints=bags).plan(model, [sharder])
    fused, size = {"compute_kernel": "fused"}, work.ranks
    places = {
        key: table_wise(rank, **fused) if "table" in kind else row_wise(**fused)
        for key, rank in _balanced(work).items()
    }
    plan = construct_module_sharding_plan(model.sparse, places, sharder, size, size, "cpu")
    return ShardingPlan({"sparse": plan})


def build(kind: str, work: Workload, **options: Any) -> DistributedModelParallel:
    config = torchrec.EmbeddingConfig if work.sequences else torchrec.EmbeddingBagConfig
    collection = torchrec.EmbeddingCollection if work.sequences else torchrec.EmbeddingBagCollection
    configs = [
        config(own.rows, own.dim, key, feature_names=[key])
        for key, own in zip(work.keys, work.tables, strict=True)
    ]
    sparse = collection(configs, device=torch.device("meta"))
    sharders = sharding.default_sharders({"optimizer": work.optimizer, "learning_rate": 0.01})
    if "ours" in kind:
        sparse = mc.manage(sparse, **options)
    sharder = next(each for each in sharders if each.module_type is type(sparse))
    if kind == "MCH":
        modules = {key: mch(ROWS, 10, buckets=work.ranks) for key in work.keys}
        maps = ManagedCollisionCollection(modules, configs)
        sparse = ManagedCollisionEmbeddingBagCollection(sparse, maps)
        sharder = ManagedCollisionEmbeddingBagCollectionSharder(sharder)
    model = Model(sparse)
    return DistributedModelParallel(model, None, CPU, _plan(kind, work, model, sharder), [sharder])


def batch_of(work: Workload, ids: list[torch.Tensor], samples: int) -> Batch:
    lengths = torch.tensor([len(own) // samples for own in ids], dtype=torch.int32)
    lengths = lengths.repeat_interleave(samples)
    return Batch(torchrec.KeyedJaggedTensor(work.keys, torch.cat(ids), lengths=lengths))


def draw(work: Workload, table: Table) -> torch.Tensor:
    """One step's ids on this rank."""
    size = work.samples * table.bag
    if work.ids == "zipf":
        return zipf(size, table.vocabulary)
    if work.ids == "log-uniform":
        return ids_of(((table.vocabulary + 1) ** torch.rand(size, dtype=torch.float64)).long() - 1)
    # Out of as many ids as the tables were filled with, and other ones on each rank.
    numbers = torch.randperm(table.rows * 5 // 4 // work.ranks)[:size]
    return ids_of(numbers * work.ranks + dist.get_rank())


def fill(model: nn.Module, work: Workload) -> None:
    """Show the tables more ids than they have rows, the most popular last."""
    counts = [min(own.rows * 5 // 4, own.vocabulary) for own in work.tables]
    pieces = [ids_of(torch.arange(n).flip(0)).tensor_split(10 * work.ranks) for n in counts]
    with torch.no_grad():
        for piece in range(dist.get_rank(), 10 * work.ranks, work.ranks):
            model(batch_of(work, [own[piece] for own in pieces], 1))


def stepping(kind: str, work: Workload, stream: list[list[torch.Tensor]]) -> Callable[[], object]:
    model = build(kind, work)
    if "plain" in kind:
        stream = [[i % own.rows for i, own in zip(ids, work.tables, strict=True)] for ids in stream]
    else:
        fill(model, work)
    batches = [batch_of(work, ids, work.samples) for ids in stream]
    pipeline = TrainPipelineSparseDist(model, model.fused_optimizer, CPU)
    return partial(pipeline.progress, cycle(batches))


def start_rank(rank: int, ranks: int, meeting: str) -> None:
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    timeout = timedelta(seconds=waiting.SECONDS)
    dist.init_process_group("gloo", meeting, timeout, rank=rank, world_size=ranks)


def measure(rank: int, name: str, meeting: str) -> None:
    work = WORKLOADS[name]
    start_rank(rank, work.ranks, meeting)
    steps = (work.turns + 1) * work.calls + 3
    stream = [[draw(work, table) for table in work.tables] for _ in range(steps)]
    contestants = {kind: stepping(kind, work, stream) for kind in work.kinds}
    times = seconds_per_call(contestants, work.turns, work.calls)
    if rank == 0:
        ids = sum(table.bag for table in work.tables)
        tables, ranks = f"{len(work.tables)} tables", f"{work.ranks} ranks"
        print(f"{name}: {tables} on {ranks}, each with {work.samples:,} samples of {ids} ids")
        for kind, seconds in times.items():
            report(kind, seconds * 1e3, "ms")
        best = min(seconds for kind, seconds in times.items() if "plain" in kind)
        for kind in (kind for kind in work.kinds if "plain" not in kind):
            most = work.most if "ours" in kind else None
            report(f"{kind} / the faster plain", times[kind] / best, "x", most=most)
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(function: Callable[..., None], name: str, ranks: int) -> None:
    """Call `function(rank, name, meeting)`, forked, so that all share one import of TorchRec."""
    with tempfile.TemporaryDirectory() as folder, waiting.watchdog(f"the ranks of {name}", 1800):
        arguments = (name, f"file://{folder}/ranks")
        torch.multiprocessing.start_processes(function, arguments, ranks, start_method="fork")


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(WORKLOADS)}")
    names = parser.parse_args().names or [name for name in WORKLOADS if name != "brief"]
    if "RANK" in os.environ:  # one rank of several that were started by hand, or by torchrun
        measure(int(os.environ["RANK"]), names[0], "env://")
        return
    for name in names:
        on_ranks(measure, name, WORKLOADS[name].ranks)


if __name__ == "__main__":
    main()
