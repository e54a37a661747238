"""Trains on 2 ranks, saves, and resumes on 3, then with no ranks in a larger table.

Run it with `python examples/reshard.py`. If there are GPUs, each rank takes one and they talk over
NCCL, so with fewer than three GPUs there are fewer ranks.
"""

import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import ParameterConstraints, Topology

import mc_modules as mc
import sharding

WATCHED = torch.tensor([2**60])
GPUS = torch.cuda.device_count()
TIMEOUT = timedelta(minutes=2)


def build(rows: int, device: str) -> torch.nn.Sequential:
    config = torchrec.EmbeddingBagConfig(rows, 4, "products", feature_names=["item"])
    bags = torchrec.EmbeddingBagCollection([config], device=torch.device(device))
    return torch.nn.Sequential(mc.manage(bags, num_partitions=8))


def report(model: torch.nn.Sequential, when: str) -> None:
    vectors, _ = model[0].read_vectors("products", WATCHED)
    held = model[0].stats(all_ranks=True)["products"].occupancy
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(
            f"{when:20}{held} ids, one of them at {vectors[0].cpu().numpy().round(4)}", flush=True
        )


def work(rank: int, world_size: int, folder: str, resume: bool) -> None:
    meeting = f"file://{folder}/ranks-{resume}"
    device = torch.device("cuda", rank) if GPUS else torch.device("cpu")
    if GPUS:
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if GPUS else "gloo", meeting, TIMEOUT, rank=rank, world_size=world_size
    )
    model = build(1000, "meta")
    sharders = sharding.default_sharders({"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD})
    row_wise = {"products": ParameterConstraints(sharding_types=["row_wise"])}
    planner = sharding.default_planner(Topology(world_size, device.type), constraints=row_wise)
    plan = planner.collective_plan(model, sharders, dist.group.WORLD)
    model = DistributedModelParallel(model, device=device, plan=plan, sharders=sharders)

    state = {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}
    if resume:
        dcp.load(state, checkpoint_id=f"{folder}/checkpoint")
        model.load_state_dict(state["model"])
        model.fused_optimizer.load_state_dict(state["optimizer"])
        report(model.module, f"loaded on {world_size} ranks")
    else:
        for _ in range(20):
            ids = torch.cat([WATCHED, torch.randint(0, 2**62, (49,))])
            features = torchrec.KeyedJaggedTensor(["item"], ids, lengths=torch.ones_like(ids))
            (model(features.to(device)).values() - 1).square().mean().backward()
        state = {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}
        dcp.save(state, checkpoint_id=f"{folder}/checkpoint")
        report(model.module, f"saved on {world_size} ranks")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        most = min(GPUS or 3, 3)
        method = "spawn" if GPUS else "fork"  # a forked process cannot use CUDA
        for size, resume in [(max(most - 1, 1), False), (most, True)]:
            ranks = torch.multiprocessing.start_processes(
                work, (size, folder, resume), size, join=False, daemon=True, start_method=method
            )
            if not any(ranks.join(TIMEOUT.seconds) for _ in range(size)):  # one ends at a time
                raise TimeoutError("The ranks did not finish.")
        whole, larger = build(1000, "cpu"), build(5000, "cpu")
        state = {"model": whole.state_dict()}
        dcp.load(state, checkpoint_id=f"{folder}/checkpoint", no_dist=True)
        whole.load_state_dict(state["model"])
        mc.resize(whole, larger)
        report(larger, "unsharded, resized")
