"""Predicts "rating >= 4" in time order on two ranks, with managed tables and with plain hashing.

Run it with `make demo`, or on your own log: `make demo ARGS="--events ratings.csv --user uid"`.
"""

import argparse
import logging
import sys
import warnings
from dataclasses import dataclass

import movielens
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchmetrics.functional.classification import binary_auroc
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.streamable import Pipelineable
from tqdm import tqdm

import mc_modules as mc
import sharding
from mc_modules.cli.logs import LogError, read_log  # the command line's; not a public name

CPU, DIM, BATCH_SIZE = torch.device("cpu"), 8, 128


@dataclass
class Batch(Pipelineable):
    features: torchrec.KeyedJaggedTensor
    labels: torch.Tensor

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        return Batch(self.features.to(device, non_blocking), self.labels.to(device))

    def record_stream(self, stream: torch.Stream) -> None:
        self.features.record_stream(stream)
        self.labels.record_stream(stream)


class Recommender(nn.Module):
    """A bias for each user and item, plus the product of their factors."""

    def __init__(self, sparse: nn.Module) -> None:
        super().__init__()
        self.sparse = sparse
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        vectors = self.sparse(batch.features)
        user, item = vectors["user"], vectors["item"]
        logits = self.bias + user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(dim=1)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels, reduction="sum")
        return loss, torch.stack([logits.detach(), batch.labels])


def build(rows: dict[str, int], managed: bool) -> DistributedModelParallel:
    start = {"weight_init_min": -0.01, "weight_init_max": 0.01}
    configs = [
        torchrec.EmbeddingBagConfig(size, DIM, name, feature_names=[name], **start)
        for name, size in rows.items()
    ]
    sparse = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    if managed:
        sparse = mc.manage(sparse, num_partitions=2)  # the one line
    model = Recommender(sparse)
    fused = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.1, "eps": 0.1}
    sharders = sharding.default_sharders(fused_params=fused)
    wish = ParameterConstraints(["row_wise" if managed else "table_wise"], ["fused"])
    topology = Topology(dist.get_world_size(), "cpu")
    planner = sharding.default_planner(topology, constraints=dict.fromkeys(rows, wish))
    plan = planner.collective_plan(model, sharders, dist.group.WORLD)
    return DistributedModelParallel(model, device=CPU, plan=plan, sharders=sharders)


def train(
    model: DistributedModelParallel, ids: dict[str, torch.Tensor], labels: torch.Tensor, title: str
) -> float:
    """The AUC of scoring each batch before training on it."""
    rank, world_size, batches = dist.get_rank(), dist.get_world_size(), []
    for samples in torch.arange(len(labels)).split(BATCH_SIZE):
        mine = samples[rank::world_size]
        values = torch.cat([column[mine] for column in ids.values()])
        features = torchrec.KeyedJaggedTensor(list(ids), values, lengths=torch.ones_like(values))
        batches.append(Batch(features, labels[mine]))
    dense = KeyedOptimizerWrapper(
        {"bias": model.module.bias}, lambda p: torch.optim.Adagrad(p, 0.1)
    )
    pipeline = TrainPipelineSparseDist(
        model, CombinedOptimizer([model.fused_optimizer, dense]), CPU
    )
    source, steps = iter(batches), tqdm(range(len(batches)), title, disable=rank > 0)
    everyones = [None] * world_size
    dist.all_gather_object(everyones, torch.cat([pipeline.progress(source) for _ in steps], dim=1))
    logits, truth = torch.cat(everyones, dim=1)
    return binary_auroc(logits.sigmoid(), truth.long()).item()


def read_events() -> tuple[dict[str, torch.Tensor], torch.Tensor, str]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", help="a CSV, TSV or Parquet file (default: MovieLens 100K)")
    for name in ("user", "item", "rating"):
        parser.add_argument(f"--{name}", default=name, help="a column's name, or its number from 1")
    parser.add_argument("--time", help="a column that orders the events")
    parser.add_argument("--liked", type=float, default=4, help="the lowest good rating")
    parser.add_argument("--day-first", action="store_true", default=None, help="01/02 is February")
    parser.add_argument("--month-first", action="store_false", default=None, dest="day_first")
    args = parser.parse_args()
    path, time = (args.events, args.time) if args.events else (movielens.fetch(), "time")
    log = read_log(path, [args.user, args.item], [args.rating], time, day_first=args.day_first)
    labels = torch.tensor(log.numbers[0] >= args.liked).float()
    if len(labels.unique()) < 2:
        raise LogError(f"{path}: all ratings are on one side of {args.liked:g}. Set --liked.")
    ids = dict(zip(("user", "item"), map(torch.tensor, log.ids), strict=True))
    return ids, labels, "\n".join([args.events or movielens.CREDIT, *log.notes])


def main() -> None:
    logging.disable(logging.WARNING)  # TorchRec's notices about its own use of PyTorch
    warnings.simplefilter("ignore", FutureWarning)
    try:
        ids, labels, source = read_events()
    except (LogError, OSError) as error:
        sys.exit(f"error: {error}")
    dist.init_process_group("gloo")
    distinct = {name: len(column.unique()) for name, column in ids.items()}
    rows = {name: max(count // 2, 4) for name, count in distinct.items()}

    model = build(rows, managed=True)
    managed_auc = train(model, ids, labels, "managed")
    stats = model.module.sparse.stats(all_ranks=True)
    hashed = {name: mc.hash_ids(map(str, ids[name].tolist())) % rows[name] for name in ids}
    hashed_auc = train(build(rows, managed=False), hashed, labels, "hashing")

    if dist.get_rank() == 0:
        print(f"\n{source}\n{len(labels):,} ratings on {dist.get_world_size()} ranks\n")
        for name, s in stats.items():
            print(
                f"{name}: {distinct[name]:,} ids in {rows[name]:,} rows, {s.hit_rate:.1%} hits, "
                f"{s.admissions:,} admissions, {s.evictions:,} evictions, "
                f"{s.fallback_reads:,} fallback reads, {s.occupancy / s.capacity:.0%} full"
            )
        print(f"\nAUC with managed tables  {managed_auc:.4f}")
        print(f"AUC with plain hashing   {hashed_auc:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
