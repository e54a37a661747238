"""A small model that trains under any wrapper or optimizer, and the check that it resumes."""

import warnings
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

import mc_modules as mc
import sharding
from mc_modules import checkpoint

from ..models import ids_only

IDS = torch.arange(60)
ADAGRAD = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": 0.1, "eps": 1e-3}
ELEMENTS = partial(torch.optim.Adagrad, lr=0.1, eps=1e-3)
ROW_WISE = ADAGRAD | {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD}


def bags(rows, names, dim=4, **more):
    limits = {"weight_init_min": -0.1, "weight_init_max": 0.1}
    return EmbeddingBagCollection(
        [EmbeddingBagConfig(rows, dim, name, feature_names=[name], **limits) for name in names],
        **more,
    )


class Tower(nn.Module):
    """Managed tables, maybe a plain one named p, and dense layers. `seed` sets where it starts."""

    def __init__(self, rows=600, names="t", plain=False, hidden=6, seed=0, **options):
        super().__init__()
        torch.manual_seed(seed)
        self.sparse = mc.manage(bags(rows, names), num_partitions=2, **options)
        self.plain = bags(len(IDS), "p") if plain else None
        self.dense = nn.Sequential(nn.Linear(4, hidden), nn.Tanh(), nn.Linear(hidden, 6))

    def forward(self, ids):
        features = ids_only(**dict.fromkeys("tuvp", ids))
        vectors = self.sparse(features).values().view(len(ids), -1, 4).sum(1)
        if self.plain is not None:
            vectors = vectors + self.plain(features).values()
        return (self.dense(vectors) - ids[:, None] % 3).square().mean()

    def read(self, name="t"):
        return self.sparse.read_vectors(name, IDS)[0]


class Holder(nn.Module):
    """Holds a model as a LightningModule does, after state of its own."""

    def __init__(self, model):
        super().__init__()
        self.register_buffer("epoch", torch.zeros(1))
        self.model = model

    def forward(self, ids):
        return self.model(ids)


def spread(net, fused=ADAGRAD, plain=None, waits=False, how=None, **more):
    sharders = sharding.default_sharders(dict(fused), step_in_backward=not waits)
    size, tables = dist.get_world_size(), net.sparse.table_set.tables
    how = how or row_wise(compute_kernel="fused")

    def plan(module, places):
        sharder = next(each for each in sharders if each.module_type is type(module))
        return construct_module_sharding_plan(module, places, sharder, size, size, "cpu")

    plans = {"sparse": plan(net.sparse, dict.fromkeys(tables, how))}
    plans |= {"plain": plan(net.plain, {"p": plain})} if plain else {}
    cpu = torch.device("cpu")
    return DistributedModelParallel(
        net, device=cpu, plan=ShardingPlan(plans), sharders=sharders, **more
    )


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.02)


def unsharded(make, **options):
    def build(seed):
        return (net := Tower(seed=seed, **options)), make(net.parameters())

    return build


def combined(model, make=adam):
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    return CombinedOptimizer([model.fused_optimizer, KeyedOptimizerWrapper(dense, make)])


def train(model, optimizer, steps, decay=0.9, size=24):
    """The losses over all ranks. The learning rate changes after FBGEMM has been told it."""
    losses = []
    for step in steps:
        ids = torch.randint(len(IDS), (size,), generator=torch.Generator().manual_seed(step))
        if dist.is_initialized():
            ids = ids.chunk(dist.get_world_size())[dist.get_rank()]

        def closure(ids=ids):
            (loss := model(ids)).backward()
            return loss

        if isinstance(optimizer, torch.optim.LBFGS):
            loss = optimizer.step(lambda: (optimizer.zero_grad(), closure())[1])
        else:
            loss = closure()
            optimizer.step()
        optimizer.zero_grad()
        for group in optimizer.param_groups:
            group["lr"] *= decay
        losses.append(loss.detach())
    total = torch.stack(losses)
    if dist.is_initialized():
        dist.all_reduce(total)
        total /= dist.get_world_size()
    return total


@contextmanager
def findings():
    """Collects the messages of this library's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield (messages := [])
    messages += [str(own.message) for own in caught if own.category is RuntimeWarning]


def saved_run(folder, build, steps=6):
    """Train and save. Returns the losses of the steps that follow."""
    built = build(0)
    if steps:
        train(*built, range(steps))
    checkpoint.save(folder, *built)
    return train(*built, range(6, 12))


def resumed_run(folder, build, **options):
    """Load into a model that starts elsewhere, with no warning. Returns the same steps' losses."""
    built = build(1)
    with findings() as said:
        checkpoint.load(folder, *built, **options)
    assert said == []
    return train(*built, range(6, 12))


def assert_resumes(folder, build, rebuild=None, steps=6):
    expected = saved_run(folder, build, steps)
    torch.testing.assert_close(resumed_run(folder, rebuild or build), expected, rtol=1e-6, atol=0)
