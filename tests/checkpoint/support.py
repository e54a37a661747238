"""A whole model, with dense layers, dropout and a schedule, that trains alone or on ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

from mc_modules import checkpoint

from ..models import Case, Spec, ids_only, managed, shard

IDS = torch.arange(300)


def case_of(store=None, rows=96, partitions=3, place="rows", optimizer="adagrad"):
    spec = Spec("a", ("x",), rows, partitions=partitions, place=place)
    return Case((spec,), optimizer=optimizer, options={"store": store})


class Net(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.sparse = managed(case)
        self.dense = nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 3), nn.BatchNorm1d(3))

    def forward(self, features):
        return self.dense(self.sparse(features).values())


class Job:
    """Sharded if there is a process group. `kind` makes the optimizer of what is not fused."""

    def __init__(self, case, kind=torch.optim.Adagrad):
        self.case, self.model, self.steps = case, Net(case), 0
        self.sparse = self.model.sparse
        if dist.is_initialized():
            self.model = shard(case, self.model)
            self.sparse = self.model.module.sparse
            dense = {n: p for n, p in self.model.named_parameters() if n.startswith("dense")}
            both = [self.model.fused_optimizer, KeyedOptimizerWrapper(dense, kind)]
            stages = [WarmupStage(WarmupPolicy.LINEAR, max_iters=100, value=0.3)]
            self.optimizer = WarmupOptimizer(CombinedOptimizer(both), stages)
        else:
            self.optimizer = kind(self.model.parameters(), lr=0.05)

    def train(self, steps, scale=1.0):
        """The losses. Each step has ten ids of 300 on each rank."""
        rank, losses = dist.get_rank() if dist.is_initialized() else 0, []
        for self.steps in range(self.steps + 1, self.steps + steps + 1):  # noqa: B020
            generator = torch.Generator().manual_seed(self.steps * 10 + rank)
            ids = torch.randint(len(IDS), (10,), generator=generator)
            self.optimizer.zero_grad()
            loss = (self.model(ids_only(x=ids)) - ids[:, None] % 2).square().mean() * scale
            loss.backward()
            self.optimizer.step()
            if not dist.is_initialized():
                self.optimizer.param_groups[0]["lr"] *= 0.99
            losses.append(loss.item())
        return losses

    def save(self, folder):
        checkpoint.save(folder, self.model, self.optimizer, extra={"steps": self.steps})

    def load(self, folder):
        self.steps = checkpoint.load(folder, self.model, self.optimizer)["steps"]
        return self

    def vectors(self):
        """Those of the ids that the model has, by id."""
        vectors, found = self.sparse.read_vectors("a", IDS)
        return dict(zip(IDS[found].tolist(), vectors[found].tolist(), strict=True))

    def rows(self):
        """This rank's ids, each with its uses, its vector and its optimizer state."""
        table = self.sparse.table_set["a"]
        ids, rows = table.id_map.items()
        columns = [table.weight, *(state.tensor for state in table.weights.states().values())]
        values = [[column[row].view(-1).tolist() for column in columns] for row in rows]
        result = dict(
            zip(
                ids.tolist(),
                zip(table.id_map.uses[rows].tolist(), values, strict=True),
                strict=True,
            )
        )
        for ids, uses, vectors, states in table.store.records() if table.store else ():
            for n, id_ in enumerate(ids.tolist()):
                result[id_] = int(uses[n]), [c[n].tolist() for c in (vectors, *states.values())]
        return result

    def dense(self):
        return [p.tolist() for n, p in self.model.named_parameters() if n.startswith("dense")]


def trained(case, steps=30, **options):
    job = Job(case, **options)
    job.train(steps)
    return job
