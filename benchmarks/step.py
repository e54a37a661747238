"""A pipelined training step on 2 ranks: managed, plain with ids in range, and TorchRec's MCH."""

import logging
import tempfile
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import ManagedCollisionCollection

import mc_modules as mc
import sharding

from .measuring import report, seconds_per_call
from .workloads import CPU, Batch, ids_of, keyed, mch, zipf

TABLES, ROWS, DIM, SAMPLES, RANKS = 26, 200_000, 32, 4096, 2
KEYS = [f"t{index}" for index in range(TABLES)]
# TorchRec's MCH cannot reset row-wise Adagrad's state on a CPU.
FUSED = {"optimizer": EmbOptimType.EXACT_SGD, "learning_rate": 0.01}
TURNS, CALLS = 11, 10


class Model(nn.Module):
    """No dense layers, which would hide the difference."""

    def __init__(self, sparse: nn.Module, paired: bool) -> None:
        super().__init__()
        self.sparse, self.paired = sparse, paired

    def forward(self, batch: Batch) -> tuple[torch.Tensor, None]:
        output = self.sparse(batch.features)
        return (output[0] if self.paired else output).values().square().mean(), None


def build(kind: str) -> DistributedModelParallel:
    configs = [torchrec.EmbeddingBagConfig(ROWS, DIM, key, feature_names=[key]) for key in KEYS]
    sparse: Any = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    sharder: Any = EmbeddingBagCollectionSharder(FUSED)
    if kind == "ours":
        sparse = mc.manage(sparse)
        sharder = sharding.ManagedCollisionEmbeddingBagCollectionSharder(sharder)
    elif kind == "MCH":
        maps = ManagedCollisionCollection({k: mch(ROWS, 10, buckets=RANKS) for k in KEYS}, configs)
        sparse = ManagedCollisionEmbeddingBagCollection(sparse, maps)
        sharder = ManagedCollisionEmbeddingBagCollectionSharder(sharder)
    places = dict.fromkeys(KEYS, row_wise(compute_kernel="fused"))
    plan = construct_module_sharding_plan(sparse, places, sharder, RANKS, RANKS, "cpu")
    model = Model(sparse, paired=kind == "MCH")
    model = DistributedModelParallel(model, None, CPU, ShardingPlan({"sparse": plan}), [sharder])
    return model


def stepping(kind: str, stream: list[torch.Tensor]) -> Any:
    model, in_range = build(kind), kind == "plain"
    if not in_range:
        with torch.no_grad():  # fill the tables, the most popular ids last
            for ids in ids_of(torch.arange(ROWS * 5 // 4).flip(0)).chunk(10):
                model(Batch(keyed(KEYS, ids.chunk(RANKS)[dist.get_rank()].repeat(TABLES))))
    batches = iter([Batch(keyed(KEYS, ids % ROWS if in_range else ids)) for ids in stream])
    return partial(TrainPipelineSparseDist(model, model.fused_optimizer, CPU).progress, batches)


def work(rank: int, folder: str) -> None:
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=RANKS)
    stream = [zipf(TABLES * SAMPLES, 16 * ROWS) for _ in range((TURNS + 1) * CALLS + 3)]
    kinds = ("plain", "ours", "MCH")
    times = seconds_per_call({kind: stepping(kind, stream) for kind in kinds}, TURNS, CALLS)
    if rank == 0:
        print(
            f"{TABLES} tables of {ROWS:,} x {DIM}, row-wise; {SAMPLES:,} samples a rank; Zipf 1.05"
        )
        for kind, seconds in times.items():
            report(kind, seconds * 1e3, "ms")
        report("ours / plain", times["ours"] / times["plain"], "x", most=1.25)
        report("MCH (interval 10) / plain", times["MCH"] / times["plain"], "x")
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (folder,), nprocs=RANKS)


if __name__ == "__main__":
    main()
