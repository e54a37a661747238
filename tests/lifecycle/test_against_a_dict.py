"""A run of steps, removals and checkpoints, alone or on ranks, gives what a dict would."""

import random
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch

import mc_modules as mc

from ..models import EPS, EXTREME_IDS, LR, Trainer
from .support import case_of, loss_of, mine, of_all_ranks, read, scanned, usage

IDS = [*EXTREME_IDS, *range(1, 30), *(number << 32 for number in range(1, 30))]
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


@dataclass
class Oracle:
    """Adagrad on a dict. The maps are asked only which ids have a row."""

    first_vectors: dict
    keeps_evicted: bool
    step: int = 0
    vectors: dict = field(default_factory=dict)
    sums: dict = field(default_factory=dict)
    last_steps: dict = field(default_factory=dict)
    sightings: Counter = field(default_factory=Counter)  # since the id was last removed
    answers: list = field(default_factory=list)  # the integers that no world size may change

    def see(self, ids, resident):
        self.step += 1
        self.sightings.update(ids)
        self.last_steps |= dict.fromkeys(ids, self.step)
        for id_ in [] if self.keeps_evicted else self.vectors.keys() - resident:
            del self.vectors[id_], self.sums[id_]
        for id_ in resident - self.vectors.keys():
            self.vectors[id_], self.sums[id_] = self.first_vectors[id_], 0

    def learn(self, ids):
        for id_, count in Counter(ids).items():
            gradient = 2 * count * (self.vectors[id_] - 1)
            self.sums[id_] = self.sums[id_] + gradient**2
            self.vectors[id_] = self.vectors[id_] - LR * gradient / (self.sums[id_].sqrt() + EPS)

    def remove(self, ids):
        for id_ in ids:
            for column in (self.vectors, self.sums, self.sightings):
                column.pop(id_, None)


def remove(sparse, oracle, draw):
    ids = draw.choices(IDS, k=draw.randrange(12))
    found = sparse.remove("a", mine(ids))
    assert found.tolist() == [id_ in oracle.vectors for id_ in mine(ids).tolist()]
    oracle.remove(ids)
    return ids


def expire(sparse, oracle, draw):
    before = oracle.step + 1 - draw.randrange(8)
    stale = [id_ for id_ in oracle.vectors if oracle.last_steps[id_] < before]
    assert sparse.expire("a", before=before) == len(stale)
    oracle.remove(stale)
    return stale


def train(trainer, oracle, draw):
    """One step, at times with a removal between its forward and its backward."""
    sparse, ids = trainer.sparse, draw.choices(IDS[: draw.choice([12, None])], k=9)
    trainer.optimizer.zero_grad()
    vectors = read(sparse, ids)
    id_map = sparse.managed_collision_collection.managed_collision_modules["a"].id_map
    resident = set(of_all_ranks(id_map.items()[0].tolist()))
    oracle.see(ids, resident)
    for id_, vector in zip(mine(ids).tolist(), vectors, strict=True):
        if id_ in oracle.vectors:
            assert_close(vector, oracle.vectors[id_])
    if draw.random() < 0.3:
        resident -= set(draw.choice([remove, expire])(sparse, oracle, draw))
    loss_of(vectors).backward()
    trainer.optimizer.step()
    oracle.learn([id_ for id_ in ids if id_ in resident])


def check(sparse, oracle):
    assert sparse.steps("a") == oracle.step
    assert_close(scanned(sparse), oracle.vectors)
    uses = usage(sparse, *IDS)
    for id_, (count, step) in zip(IDS, uses, strict=True):
        if id_ in oracle.vectors:
            assert step == oracle.last_steps[id_] and 1 <= count <= oracle.sightings[id_]
        else:
            assert (count, step) == (0, 0)
    oracle.answers.append((uses, sparse.stats(all_ranks=True)["a"].occupancy))


def run(case, oracle, seed, load, save):
    """A stretch of a run from one checkpoint to the next. Returns the oracle after it."""
    draw, trainer = random.Random(seed), Trainer(case)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(is full|torch.distributed is disabled)")
        if load is not None:
            trainer.load(load)
        for action in draw.choices([train, remove, expire], [8, 2, 1], k=14):
            action(trainer if action is train else trainer.sparse, oracle, draw)
            check(trainer.sparse, oracle)
        trainer.save(save)
    trainer.sparse.close()
    return oracle


def run_on(ranks, world_sizes, folder, options, has_store):
    """A world size of 0 is the unsharded module."""
    case = case_of(**options, store=str(folder / "store") if has_store else None)
    first_vectors = read(Trainer(case_of(4096)).sparse, IDS).detach()
    oracle, load = Oracle(dict(zip(IDS, first_vectors, strict=True)), has_store), None
    for index, size in enumerate(world_sizes):
        arguments = case, oracle, 1 + index, load, (load := folder / str(index))
        oracle = ranks(size, run, *arguments)[0] if size else run(*arguments)
    return oracle


@pytest.mark.parametrize(
    ("has_store", "options"),
    [
        (False, {"rows": 14, "eviction": "lru", "admission": "always", "hold_steps": 1}),
        (True, {"rows": 15, "partitions": 3, "admission": "contested"}),
    ],
    ids=["without a store", "with a store"],
)
def test_a_run_in_one_process(tmp_path, has_store, options):
    run_on(None, [0, 0], tmp_path, options, has_store)


def test_a_run_that_goes_on_with_more_ranks_than_partitions(ranks, tmp_path_factory):
    options = {"rows": 16, "partitions": 1, "admission": mc.AfterSightings(2)}
    alone, moving = (
        run_on(ranks, sizes, tmp_path_factory.mktemp("run"), options, has_store=True)
        for sizes in ([0, 0], [0, 2])
    )
    assert moving.answers == alone.answers
