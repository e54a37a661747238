"""Small tables, the large ones that they must match, and a store that can be slow or broken."""

import threading
import time
from collections import defaultdict
from dataclasses import replace

import torch

from benchmarks import waiting
from mc_modules.store import Store

from ..models import Case, Spec, Trainer, ids_only

SMALL = (Spec("a", ("x", "y"), rows=96, partitions=3), Spec("b", ("z",), 48, partitions=1, place=1))
ONE = Case((Spec("a", ("x",), rows=33, partitions=1),), sequence=True, optimizer="adagrad")


def with_store(case, store, **options):
    return replace(case, options={**case.options, **options, "store": store})


def large(case):
    """The same model with a row for every id, and no store."""
    tables = tuple(s if s.partitions is None else replace(s, rows=4096) for s in case.tables)
    return replace(case, tables=tables, options={**case.options, "store": None})


def assert_same_outputs(of_ranks, expected, tolerance=1e-5):
    """The ranks' results of `Trainer.train` are, together, the last steps of `expected`."""
    steps = list(zip(*of_ranks, strict=True))
    assert steps
    for step, (_, outputs) in zip(steps, expected[len(expected) - len(steps) :], strict=True):
        joined = {key: torch.cat([theirs[key] for _, theirs in step]) for key in outputs}
        torch.testing.assert_close(joined, outputs, rtol=tolerance, atol=tolerance)


def key(id_):
    return id_.to_bytes(8, "big", signed=True)


def block(number):
    """Ten ids. A table of 32 rows holds three such blocks."""
    return torch.arange(10) + 10 * number


def step(trainer, ids):
    """Train a model with the one feature "x" on `ids`. Returns their vectors before the update."""
    trainer.optimizer.zero_grad()
    vectors = trainer.sparse(ids_only(x=ids))["x"].values()
    (vectors - 1).square().sum().backward()
    trainer.optimizer.step()
    return vectors.detach()


def at_step(trainer, number):
    """Give an empty table a step, as the state dict of an earlier release could."""
    state = trainer.model.state_dict()
    for name, value in state.items():
        if name.endswith(".clock"):
            (value.local_tensor() if trainer.sharded else value)[:, 0] = number
    trainer.model.load_state_dict(state)
    return trainer


def resumed(pair, state=None, **options):
    """A new trainer on a pair's store, with its state dict or another."""
    trainer = Trainer(replace(pair.case, **options))
    trainer.sparse.load_state_dict(state or pair.sparse.state_dict())
    return trainer


class Pair:
    """A small table with a store, and a large one without, which must stay alike."""

    def __init__(self, store, case=ONE, **options):
        self.case = with_store(case, store, **{"eviction": "lru", **options})
        self.small, self.large = Trainer(self.case), Trainer(large(self.case))
        self.sparse = self.small.sparse

    def train(self, *numbers):
        for number in numbers:
            assert torch.equal(step(self.small, block(number)), step(self.large, block(number)))
        return self

    def assert_reads_alike(self, sparse=None, blocks=12):
        ids = torch.arange(10 * blocks)
        ours = (self.sparse if sparse is None else sparse).read_vectors("a", ids)
        torch.testing.assert_close(ours, self.large.sparse.read_vectors("a", ids), rtol=0, atol=0)


class DictStore(Store):
    """Calls take `delay` seconds. Writes wait for `gate`, and `broken` names calls that fail."""

    def __init__(self, delay=0.0):
        self.tables, self.delay, self.broken = defaultdict(dict), delay, set()
        self.gate, self.writing = threading.Event(), threading.Event()
        self.gate.set()
        self.closed = 0

    def read(self, table, keys):
        if "read" in self.broken:
            raise OSError("the cable is out")
        values = [self.tables[table].get(key) for key in keys]
        time.sleep(self.delay)  # so the values may be old by the time they arrive
        return values

    def write(self, table, values):
        if any(len(key) == 8 for key in values):
            self.writing.set()
        assert self.gate.wait(waiting.SECONDS), "the gate was never opened"
        time.sleep(self.delay)
        if "write" in self.broken:
            raise OSError("the cable is out")
        self.tables[table].update(values)

    def scan(self, table):
        return list(self.tables[table].items())

    def close(self):
        self.closed += 1

    def rows(self, table="a"):
        return {key: value for key, value in self.tables[table].items() if len(key) == 8}

    def ids(self, table="a"):
        return sorted(int.from_bytes(key, "big", signed=True) for key in self.rows(table))


class DeletingStore(DictStore):
    def delete(self, table, keys):
        assert self.gate.wait(waiting.SECONDS), "the gate was never opened"
        if "delete" in self.broken:
            raise OSError("the cable is out")
        for key in keys:
            self.tables[table].pop(key, None)
