"""A small model that trains the same way unsharded and on any ranks, and batches for it."""

import random
import warnings
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise, table_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import RowWiseAdagrad
from torchrec.streamable import Pipelineable

import mc_modules as mc
import sharding
from mc_modules.tables.table_set import tables_of

from . import ranks

CPU = torch.device("cpu")
LR, EPS = 0.1, 1e-3
OPTIMIZERS = {
    "sgd": (torch.optim.SGD, EmbOptimType.EXACT_SGD),
    "adagrad": (torch.optim.Adagrad, EmbOptimType.EXACT_ADAGRAD),
    "adam": (torch.optim.Adam, EmbOptimType.ADAM),  # sharded, only on CUDA
    "rowwise": (RowWiseAdagrad, EmbOptimType.EXACT_ROWWISE_ADAGRAD),
}
ALWAYS = {"admission": "always"}  # for a test that needs ids that come once to evict
EXTREME_IDS = [0, -1, -(2**63), 2**63 - 1]


@dataclass
class Spec:
    """A table. `place` is "rows" or a rank; `partitions=None` leaves it unmanaged."""

    name: str
    features: tuple
    rows: int = 96
    dim: int = 4
    partitions: int | None = 4
    place: str | int = "rows"
    mean: bool = False
    half: bool = False


@dataclass
class Case:
    tables: tuple = (Spec("a", ("x", "y")), Spec("b", ("z",), rows=50, place=1))
    sequence: bool = False
    weighted: bool = False
    optimizer: str = "rowwise"
    options: dict = field(default_factory=dict)
    meta: bool = False
    planned: bool = True  # False leaves the plan to TorchRec's planner
    pipelined: bool = False
    like_a_gpu: bool = False  # sharded, it takes FBGEMM's kernels for its rows, as a GPU does
    backend: str = "auto"  # of a sharded model. "triton" runs all that a GPU runs, but slowly.
    fused: dict = field(default_factory=dict)  # more fused_params
    step_in_backward: bool = True


def collection_of(case, device=CPU):
    configs = []
    for spec in case.tables:
        arguments = {
            "name": spec.name,
            "num_embeddings": spec.rows,
            "embedding_dim": spec.dim,
            "feature_names": list(spec.features),
            "weight_init_min": -0.5,
            "weight_init_max": 0.5,
            "data_type": torchrec.DataType.FP16 if spec.half else torchrec.DataType.FP32,
        }
        pooling = torchrec.PoolingType.MEAN if spec.mean else torchrec.PoolingType.SUM
        configs.append(
            torchrec.EmbeddingConfig(**arguments)
            if case.sequence
            else torchrec.EmbeddingBagConfig(pooling=pooling, **arguments)
        )
    torch.manual_seed(0)
    if case.sequence:
        return torchrec.EmbeddingCollection(configs, device=device, need_indices=True)
    return torchrec.EmbeddingBagCollection(configs, is_weighted=case.weighted, device=device)


def backend_of(case):
    """The option for it, once this rank can run it."""
    if case.backend == "triton" and dist.is_initialized() and ranks.device().type == "cpu":
        from .backends.interpreter import interpreting

        ranks.this_call.enter_context(interpreting())
        return {"backend": "triton"}
    return {}


def managed(case, device=CPU):
    partitions = {s.name: s.partitions for s in case.tables if s.partitions is not None}
    collection = collection_of(case, device)
    options = backend_of(case) | case.options
    return mc.manage(collection, tables=partitions, num_partitions=partitions, **options)


def maps_alone(case):
    modules = {
        s.name: mc.ManagedCollisionModule(s.rows, num_partitions=s.partitions, **backend_of(case))
        for s in case.tables
    }
    inner = collection_of(case)
    configs = inner.embedding_configs() if case.sequence else inner.embedding_bag_configs()
    return mc.ManagedCollisionCollection(modules, configs)


def paired(case):
    """The collection as TorchRec's users build it, with remapped features."""
    kinds = mc.ManagedCollisionEmbeddingBagCollection, mc.ManagedCollisionEmbeddingCollection
    return kinds[case.sequence](collection_of(case), maps_alone(case), True)


def draw_samples(case, steps, size=12, seed=0, vocabulary=400, longest=3):
    """For each step, `size` samples: dicts from a feature to its bag of (id, weight)."""
    draw = random.Random(seed)
    pool = EXTREME_IDS + [draw.randrange(-(2**63), 2**63) for _ in range(vocabulary)]
    pools = {feature: pool for spec in case.tables for feature in spec.features}
    for spec in case.tables:
        if spec.partitions is None:
            pools |= {f: range(min(spec.rows, len(pools[f]))) for f in spec.features}

    def bag(ids):
        picks = [int(draw.random() ** 2 * len(ids)) for _ in range(draw.randrange(longest + 1))]
        return [(ids[pick], draw.randrange(1, 9) / 4) for pick in picks]

    return [[{f: bag(pools[f]) for f in pools} for _ in range(size)] for _ in range(steps)]


def features_of(samples, keys):
    bags = [sample.get(key, [(7, 1.0)]) for key in keys for sample in samples]
    return torchrec.KeyedJaggedTensor(
        list(keys),
        torch.tensor([id_ for bag in bags for id_, _ in bag], dtype=torch.int64),
        torch.tensor([weight for bag in bags for _, weight in bag]),
        torch.tensor([len(bag) for bag in bags], dtype=torch.int32),
    ).to(ranks.device())


def ids_only(**ids):
    """One id a sample."""
    values = torch.cat([torch.as_tensor(column) for column in ids.values()])
    return torchrec.KeyedJaggedTensor(
        list(ids), values, lengths=torch.ones(len(values), dtype=torch.int32)
    ).to(ranks.device())


@dataclass
class Batch(Pipelineable):
    features: torchrec.KeyedJaggedTensor
    scale: torch.Tensor  # a number, which any device takes from the host

    def to(self, device, non_blocking=False):
        return self  # it is made on the rank's device

    def record_stream(self, stream):
        self.features.record_stream(stream)


def batches_of(case, steps, shares=None):
    """This rank's batches, with keys in changing order and an extra one.

    `shares[r]` is the fraction of a step's samples at which rank r's begin.
    """
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    edges = [*(shares[:size] if shares and size > 1 else [r / size for r in range(size)]), 1]
    keys = [*dict.fromkeys(f for spec in case.tables for f in spec.features), "extra"]
    batches = []
    for step, samples in enumerate(steps):
        random.Random(step * 10 + rank).shuffle(keys)
        mine = samples[round(edges[rank] * len(samples)) : round(edges[rank + 1] * len(samples))]
        batches.append(Batch(features_of(mine, keys), torch.tensor(size / max(len(samples), 1))))
    return batches


@torch.fx.wrap
def loss_of(output, scale):
    """A mean over the global batch, once gradients are divided by the world size."""
    output = output.wait() if hasattr(output, "wait") else output
    if isinstance(output, dict):
        vectors = {key: sequence.values() for key, sequence in output.items()}
    else:
        vectors = output.to_dict()
    loss = scale * sum(((v - 0.1 * i) ** 2).sum() for i, v in enumerate(vectors.values()))
    return loss, (loss.detach(), {key: v.detach().clone() for key, v in vectors.items()})


class Model(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse = sparse

    def forward(self, batch):
        return loss_of(self.sparse(batch.features), batch.scale)


def sharders_for(case):
    fused = {"optimizer": OPTIMIZERS[case.optimizer][1], "learning_rate": LR, "eps": EPS}
    if dist.is_initialized():
        is_own = not case.like_a_gpu and ranks.device() == CPU
        ranks.this_call.enter_context(mock.patch("mc_modules.core.cpu.STEPS_ROWS", is_own))
    return sharding.default_sharders(
        fused_params={**fused, "stochastic_rounding": False, **case.fused},
        step_in_backward=case.step_in_backward,
    )


def plan_for(case, sparse, sharders):
    size, fused = dist.get_world_size(), {"compute_kernel": "fused"}
    places = {
        s.name: row_wise(**fused) if s.place == "rows" else table_wise(s.place % size, **fused)
        for s in case.tables
    }
    sharder = next(s for s in sharders if s.module_type is type(sparse))
    return construct_module_sharding_plan(sparse, places, sharder, size, size, ranks.device().type)


def shard(case, model):
    sharders = sharders_for(case)
    plan = (
        ShardingPlan({"sparse": plan_for(case, model.sparse, sharders)}) if case.planned else None
    )
    return DistributedModelParallel(model, device=ranks.device(), plan=plan, sharders=sharders)


class Trainer:
    """Sharded if there is a process group."""

    def __init__(self, case, sparse=None):
        self.case, self.sharded = case, dist.is_initialized()
        device = torch.device("meta") if case.meta and self.sharded else CPU
        self.model = Model(sparse or managed(case, device))
        if self.sharded:
            self.model = shard(case, self.model)
            self.sparse, self.optimizer = self.model.module.sparse, self.model.fused_optimizer
        else:
            options = {} if case.optimizer == "sgd" else {"eps": EPS}
            self.sparse = self.model.to(ranks.device()).sparse
            self.optimizer = OPTIMIZERS[case.optimizer][0](self.model.parameters(), LR, **options)

    def train(self, steps, shares=None):
        """For each step, this rank's loss and outputs."""
        batches = batches_of(self.case, steps, shares)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is full")
            if self.sharded and self.case.pipelined:
                pipeline, source = (
                    TrainPipelineSparseDist(self.model, self.optimizer, ranks.device()),
                    iter(batches),
                )
                results = [pipeline.progress(source) for _ in batches]
                if batches:
                    pipeline.detach()
                return results
            return [self._step(batch) for batch in batches]

    def _step(self, batch):
        self.optimizer.zero_grad()
        loss, result = self.model(batch)
        loss.backward()
        self.optimizer.step()
        return result

    def contents(self):
        """For each table, a dict from each local id to (row, uses, its vector and state)."""
        contents = {}
        for name, table in tables_of(self.model).items():
            rows = torch.arange(len(table.rows), device=table.weight.device)
            ids, uses = rows + table.rows.start, rows * 0
            if table.id_map is not None:
                ids, rows = table.id_map.items()
                uses = table.id_map.uses[rows]
            tensors = [table.weight, *(state.tensor for state in table.weights.states().values())]
            values = torch.cat(
                [t.view(len(t), -1 if len(t) else 0)[rows].float() for t in tensors], 1
            ).cpu()
            lines = map(torch.clone, values)  # a view would be pickled with all of its storage
            entries = zip((rows + table.rows.start).tolist(), uses.tolist(), lines, strict=True)
            contents[name] = dict(zip(ids.tolist(), entries, strict=True))
        return contents

    def _checkpoint(self):
        if self.sharded:
            return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        state = {}  # under the fused optimizer's keys
        for key, parameter in self.model.named_parameters():
            if "sum" in self.optimizer.state[parameter]:
                sums = self.optimizer.state[parameter]["sum"]
                state[key] = {f"{key.split('.')[-2]}.momentum1": sums.squeeze(1)}
        return {"model": self.model.state_dict(), "optimizer": {"state": state}}

    def save(self, folder):
        dcp.save(self._checkpoint(), checkpoint_id=folder, no_dist=not self.sharded)

    def load(self, folder):
        state = self._checkpoint()
        dcp.load(state, checkpoint_id=folder, no_dist=not self.sharded)
        self.model.load_state_dict(state["model"])
        if self.sharded:
            self.optimizer.load_state_dict(state["optimizer"])


def run(case, steps, shares=None, load=None, save=None):
    """Train, on a rank or alone. Returns the results of `train`, the contents and the stats."""
    trainer = Trainer(case)
    if load:
        trainer.load(load)
    results = trainer.train(steps, shares)
    if save:
        trainer.save(save)
    return results, trainer.contents(), trainer.sparse.stats(all_ranks=True)


def merged(contents_of_ranks):
    return {
        name: {
            id_: entry for contents in contents_of_ranks for id_, entry in contents[name].items()
        }
        for name in contents_of_ranks[0]
    }


def assert_same_contents(actual, expected, tolerance=1e-4):
    assert actual.keys() == expected.keys()
    for name, entries in expected.items():
        assert {i: e[:2] for i, e in actual[name].items()} == {i: e[:2] for i, e in entries.items()}
        if entries:
            ours, theirs = (
                torch.stack([d[i][2] for i in entries]) for d in (actual[name], entries)
            )
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def assert_same_run(of_ranks, expected, tolerance=1e-4):
    """The ranks' results of `run` are, together, the last steps of the unsharded `expected`."""
    steps = list(zip(*(results for results, _, _ in of_ranks), strict=True))
    wanted = expected[0][len(expected[0]) - len(steps) :]
    for step, (loss, outputs) in zip(steps, wanted, strict=True):
        assert all(list(theirs) == list(outputs) for _, theirs in step)
        joined = {key: torch.cat([theirs[key] for _, theirs in step]) for key in outputs}
        torch.testing.assert_close(joined, outputs, rtol=tolerance, atol=tolerance)
        mean = sum(theirs for theirs, _ in step) / len(step)
        torch.testing.assert_close(mean, loss, rtol=tolerance, atol=tolerance)
    assert_same_contents(merged([contents for _, contents, _ in of_ranks]), expected[1], tolerance)
