"""A job with a store is killed, and ends exactly where one that was left alone does.

    torchrun --standalone --nproc-per-node 2 --max-restarts 1 examples/restarts.py FOLDER

Each start loads the last checkpoint, which also takes the store back to that step. Run it with
another folder and `--spare` to see the same loss without the kill.
"""

import os
import signal
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torchrec
from torchrec.distributed import DistributedModelParallel

import mc_modules as mc
import sharding
from mc_modules import checkpoint
from mc_modules.cli.arguments import Parser

IDS, ROWS, DIM, BATCH, STEPS, SAVE_EVERY = 5_000, 1_500, 8, 128, 60, 10
KILLED_AT = 27


class Model(torch.nn.Module):
    def __init__(self, store: Path) -> None:
        super().__init__()
        config = torchrec.EmbeddingBagConfig(ROWS, DIM, "products", feature_names=["product"])
        self.sparse = mc.manage(torchrec.EmbeddingBagCollection([config]), store=store)
        self.dense = torch.nn.Linear(DIM, 1)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        features = torchrec.KeyedJaggedTensor(["product"], ids, lengths=torch.ones_like(ids))
        return (self.dense(self.sparse(features).values())[:, 0] - ids % 2).square().mean()


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--spare", action="store_true", help="kill no rank")
    args = parser.parse_args()
    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    # torchrun's store outlives a restart, with the addresses of the ranks that were killed.
    meeting, rank, size = next(dist.rendezvous("env://"))
    meeting = dist.PrefixStore(f"start {restarts}", meeting)
    dist.init_process_group(
        "gloo", store=meeting, rank=rank, world_size=size, timeout=timedelta(minutes=2)
    )

    torch.manual_seed(0)
    sharders = sharding.default_sharders(fused_params={"learning_rate": 20.0})
    model = DistributedModelParallel(
        Model(args.folder / "store"), device=torch.device("cpu"), sharders=sharders
    )
    optimizer = torch.optim.Adam(model.module.dense.parameters(), lr=0.01)

    last = args.folder / "checkpoint"
    try:
        done = checkpoint.load(last, model, optimizer)["step"]
    except FileNotFoundError:
        # Save at once, so that even the first steps can be taken back out of the store.
        checkpoint.save(last, model, optimizer, extra={"step": (done := 0)})
    if rank == 0:
        print(f"Start {restarts + 1} goes on from step {done}.", flush=True)

    for step in range(done + 1, STEPS + 1):
        # The batch follows from the step. A real loader's position would go in `extra`.
        generator = torch.Generator().manual_seed(step * size + rank)
        optimizer.zero_grad()
        model(torch.randint(IDS, (BATCH,), generator=generator)).backward()
        optimizer.step()
        if not args.spare and rank == size - 1 and (restarts, step) == (0, KILLED_AT):
            model.module.sparse.flush()  # so the store is ahead of the checkpoint
            os.kill(os.getpid(), signal.SIGKILL)
        if step % SAVE_EVERY == 0:
            checkpoint.save(last, model, optimizer, extra={"step": step})

    with torch.no_grad():
        loss = model.eval()(torch.arange(IDS))
    if rank == 0:
        print(f"Loss over all {IDS:,} ids after {STEPS} steps: {loss.item():.9f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
