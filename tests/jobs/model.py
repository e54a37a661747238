"""What a job's user has written: a model with its loss, its batches, and a store."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass
from functools import cache

import torch
import torchrec
from torch import nn
from torchrec.optim import RowWiseAdagrad
from torchrec.streamable import Pipelineable

import mc_modules as mc
from benchmarks import waiting

from . import oracle
from .programs import (
    BETAS,
    EPS,
    IDS,
    INITIAL_RANGE,
    LR,
    MOMENTUM,
    PLAIN_ROWS,
    Job,
    Table,
    numbers_of,
)


class SqliteStore(mc.store.Store):
    """A user's own."""

    def __init__(self, path):
        self.path = path

    def run(self, statement, arguments):
        with closing(sqlite3.connect(self.path, waiting.SECONDS)) as database, database:
            database.execute("pragma synchronous = off")
            database.execute("create table if not exists kept (t, k, v, primary key (t, k))")
            return [database.execute(statement, own).fetchall() for own in arguments]

    def read(self, table, keys):
        found = self.run("select v from kept where t = ? and k = ?", [(table, k) for k in keys])
        return [rows[0][0] if rows else None for rows in found]

    def write(self, table, values):
        self.run("replace into kept values (?, ?, ?)", [(table, *own) for own in values.items()])

    def delete(self, table, keys):
        self.run("delete from kept where t = ? and k = ?", [(table, key) for key in keys])

    def scan(self, table):
        return self.run("select k, v from kept where t = ?", [(table,)])[0]


def input_hash(ids, size=None):
    """Its own inverse, so a table that has it is given the hashes of the oracle's ids."""
    return ids ^ 0x5DEECE66D1234567


def raw_ids(job, table, ids):
    """What a user passes for some of the oracle's ids."""
    ids = torch.tensor(ids, dtype=torch.int64)
    return input_hash(ids) if job.has_input_hash and table.is_managed else ids


def collections_of(job, rows, on=None):
    """The plain collections, by name, with `rows` in each table that is to be managed."""
    bags, sequences = [], []
    for table in job.tables:
        size = rows if table.is_managed else PLAIN_ROWS
        arguments = size, table.dim, table.name
        options = {"weight_init_min": -INITIAL_RANGE, "weight_init_max": INITIAL_RANGE}
        options["feature_names"] = table.features
        if table.pooling == "sequence":
            sequences.append(torchrec.EmbeddingConfig(*arguments, **options))
        else:
            pooling = torchrec.PoolingType(table.pooling.upper())
            bags.append(torchrec.EmbeddingBagConfig(*arguments, pooling=pooling, **options))
    built = {}
    if bags:
        built["bags"] = torchrec.EmbeddingBagCollection(bags, job.is_weighted, on)
    if sequences:
        built["sequences"] = torchrec.EmbeddingCollection(sequences, on)
    return built


def collection_name(table):
    return "sequences" if table.pooling == "sequence" else "bags"


def weight_of(collection, table):
    layers = collection.embeddings if table.pooling == "sequence" else collection.embedding_bags
    return layers[table.name].weight


@cache
def _initial_vectors(name, dim, seed):
    """A new id's vector follows from these alone, so a table with room for all can tell it."""
    job = Job((Table(name, dim=dim),), ())
    bags = mc.manage(collections_of(job, 4000)["bags"], seed=seed)
    bags(features_of(job, [{f"{name}0": [(id_, 1.0)]} for id_ in IDS], [f"{name}0"]))
    vectors = bags.read_vectors(name, torch.tensor(IDS))[0]
    assert vectors.abs().max() <= INITIAL_RANGE and len(vectors.unique(dim=0)) == len(IDS)
    return dict(zip(IDS, vectors.tolist(), strict=True))


def initial_vectors(job, table):
    if table.is_managed:
        return _initial_vectors(table.name, table.dim, job.seed)
    return dict(enumerate(numbers_of(table.name, PLAIN_ROWS, table.dim)))


def features_of(job, samples, keys):
    tables = {feature: table for table in job.tables for feature in table.features}
    ids = [raw_ids(job, tables[key], [i for s in samples for i, _ in s[key]]) for key in keys]
    bags = [sample[key] for key in keys for sample in samples]
    return torchrec.KeyedJaggedTensor(
        list(keys),
        torch.cat(ids),
        torch.tensor([weight for bag in bags for _, weight in bag]),
        torch.tensor([len(bag) for bag in bags], dtype=torch.int32),
    )


def by_feature(outputs):
    vectors = {}
    for output in outputs:
        output = output[0] if isinstance(output, tuple) else output
        output = output.wait() if hasattr(output, "wait") else output
        is_pooled = not isinstance(output, dict)
        vectors |= output.to_dict() if is_pooled else {k: v.values() for k, v in output.items()}
    return vectors


def array_of(tensor):
    return tensor.detach().cpu().numpy().copy()


@dataclass
class Batch(Pipelineable):
    features: torchrec.KeyedJaggedTensor
    scale: torch.Tensor  # makes the loss a mean over the global batch

    def to(self, device, non_blocking=False):
        return self

    def record_stream(self, stream):
        self.features.record_stream(stream)


@torch.fx.wrap
def loss_of(outputs, gain, scale):
    vectors = by_feature(outputs)
    errors = [gain * v - v.new_tensor(oracle.target_of(f, v.shape[1])) for f, v in vectors.items()]
    loss = scale * sum(error.square().sum() for error in errors) / 2
    return loss, {feature: array_of(v) for feature, v in vectors.items()}


class Model(nn.Module):
    def __init__(self, collections, gain=1.0):
        super().__init__()
        self.sparse, self.gain = nn.ModuleDict(collections), nn.Parameter(torch.tensor([gain]))

    def forward(self, batch):
        outputs = [collection(batch.features) for collection in self.sparse.values()]
        return loss_of(outputs, self.gain, batch.scale)


def optimizers_of(job, model):
    """The dense one, and that of the tables of an unsharded model."""
    weights, start = model.sparse.parameters(), job.initial_accumulator
    if job.optimizer == "sgd":
        sparse = torch.optim.SGD(weights, LR)
    elif job.optimizer == "adam":
        sparse = torch.optim.Adam(weights, LR, BETAS, EPS)
    else:
        kind = torch.optim.Adagrad if job.optimizer == "adagrad" else RowWiseAdagrad
        sparse = kind(weights, LR, initial_accumulator_value=start, eps=EPS)
    return [torch.optim.SGD([model.gain], LR, MOMENTUM), sparse]
