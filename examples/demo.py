"""Predicts "rating >= 4" in time order, with managed tables and with hashing into as many bytes.

It starts two ranks, on GPUs if there are any (one rank for one GPU), or joins those of torchrun.
Run it with `make demo`, or on your own log: `make demo ARGS="--events ratings.csv --user uid"`.
"""

import argparse
import logging
import os
import sys
import tempfile
import warnings
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import movielens
import ratings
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
from mc_modules.cli.arguments import Parser

CPU, DIM, BATCH_SIZE = torch.device("cpu"), 32, 128
ROW_BYTES, MAP_BYTES = 4 * DIM, 22  # a row's floats, and its share of the id map
Events = tuple[dict[str, torch.Tensor], torch.Tensor, str]  # ids by table, labels, their source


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


def build(rows: dict[str, int], device: torch.device, managed: bool) -> DistributedModelParallel:
    start = {"weight_init_min": -0.01, "weight_init_max": 0.01}
    configs = [
        torchrec.EmbeddingBagConfig(size, DIM, name, feature_names=[name], **start)
        for name, size in rows.items()
    ]
    sparse = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    if managed:
        sparse = mc.manage(sparse)  # the one line
    model = Recommender(sparse)
    fused = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.1, "eps": 0.1}
    sharders = sharding.default_sharders(fused_params=fused)
    wish = ParameterConstraints(["table_wise"], ["fused"])  # the tables are too small to cut up
    topology = Topology(dist.get_world_size(), device.type)
    planner = sharding.default_planner(topology, constraints=dict.fromkeys(rows, wish))
    plan = planner.collective_plan(model, sharders, dist.group.WORLD)
    return DistributedModelParallel(model, device=device, plan=plan, sharders=sharders)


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
        model, CombinedOptimizer([model.fused_optimizer, dense]), model.device
    )
    if rank == 0:
        print(f"{title}: starting. A first run compiles kernels, for up to a minute.", flush=True)
    source, everyones = iter(batches), [None] * world_size
    scores = [pipeline.progress(source)]  # before the progress bar, whose estimate it would spoil
    scores += [pipeline.progress(source) for _ in tqdm(batches[1:], title, disable=rank > 0)]
    dist.all_gather_object(everyones, torch.cat(scores, dim=1).cpu())
    logits, truth = torch.cat(everyones, dim=1)
    return binary_auroc(logits.sigmoid(), truth.long()).item()


def compare(events: Events, share: float, device: torch.device) -> None:
    """Train with managed tables, then with hashing into as many bytes."""
    ids, labels, source = events
    distinct = {name: len(column.unique()) for name, column in ids.items()}
    rows = {name: max(int(count * share), 4) for name, count in distinct.items()}
    model = build(rows, device, managed=True)
    managed_auc = train(model, ids, labels, "managed")
    stats = model.module.sparse.stats(all_ranks=True)

    nbytes = {name: count * (ROW_BYTES + MAP_BYTES) for name, count in rows.items()}
    plain_rows = {name: size // ROW_BYTES for name, size in nbytes.items()}
    hashed = {name: column % plain_rows[name] for name, column in ids.items()}
    hashed_auc = train(build(plain_rows, device, managed=False), hashed, labels, "hashing")

    if dist.get_rank() == 0:
        ranks = f"{dist.get_world_size()} ranks ({device.type})"
        print(f"\n{source}\n{len(labels):,} ratings on {ranks}\n")
        for name, s in stats.items():
            print(
                f"{name}: {distinct[name]:,} ids in {nbytes[name]:,} bytes: {plain_rows[name]:,} "
                f"hashed rows, or {rows[name]:,} managed rows and their map "
                f"({s.hit_rate:.1%} hits, {s.evictions:,} evictions)"
            )
        print(f"\nAUC with managed tables  {managed_auc:.4f}")
        print(f"AUC with plain hashing   {hashed_auc:.4f}")


def run_rank(rank: int, ranks: int, meeting: str | None, events: Events, share: float) -> None:
    """`rank` and `ranks` count this machine's processes. torchrun needs no `meeting` place."""
    logging.getLogger().setLevel(logging.ERROR)  # TorchRec's notices about its own use of PyTorch
    logging.getLogger("torch.fx").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", FutureWarning)
    if rank == 0:  # it says when it is compiling
        logging.getLogger("mc_modules").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if torch.cuda.device_count() >= ranks else CPU
    if device.type == "cuda":
        torch.cuda.set_device(device)
    place = {"init_method": meeting, "rank": rank, "world_size": ranks} if meeting else {}
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", timeout=timedelta(minutes=10), **place
    )
    compare(events, share, device)
    dist.destroy_process_group()


def read_events(args: argparse.Namespace) -> Events:
    source = args.events or movielens.CREDIT
    try:
        path = Path(args.events or movielens.fetch())
        args.time = args.time or (None if args.events else "time")
        return *ratings.read(path, args), source
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


def main() -> None:
    parser = Parser(description=__doc__)
    ratings.add_options(parser)
    parser.add_argument("--share", type=float, default=0.5, help="rows for each distinct id")
    args = parser.parse_args()
    events = read_events(args)
    if dist.is_torchelastic_launched():
        rank, ranks = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
        return run_rank(rank, ranks, None, events, args.share)
    ranks = min(torch.cuda.device_count(), 2) or 2
    with tempfile.TemporaryDirectory() as folder:
        meeting = Path(folder, "ranks").as_uri()
        torch.multiprocessing.spawn(run_rank, (ranks, meeting, events, args.share), ranks)


if __name__ == "__main__":
    main()
