"""`MemoryStore`, and the set of rows that it and the queue of writes are made of."""

import copy
import gc
import pickle
import random
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import mc_modules as mc
from benchmarks import waiting
from mc_modules import checkpoint
from mc_modules.store import MemoryStore
from mc_modules.store.records import Records, RowSet

from ..models import EXTREME_IDS, Case, Trainer, draw_samples, managed
from .support import SMALL, Pair, assert_same_outputs, block, large, step, with_store

FIXTURE = Path(__file__).parents[1] / "fixtures" / "memory_store_v1.pt"


@pytest.mark.parametrize(("size", "dim"), [(10, 1), (10, 64), (300, 3), (3000, 1), (3000, 64)])
def test_a_row_set_is_a_dict(size, dim):
    draw, rows, wanted = random.Random(size + dim), RowSet(), {}
    ids = [*EXTREME_IDS, *(number << draw.choice([0, 20, 40]) for number in range(1, size))]
    for version in range(30):
        some = np.array(draw.choices(ids, k=draw.choice([0, 1, size // 10, 2 * size])), np.int64)
        if draw.random() < 0.4:
            rows.remove(some)
            for id_ in some.tolist():
                wanted.pop(id_, None)
        else:
            own, has_state = torch.from_numpy(some), draw.random() < 0.5
            vectors = (own % 7 + version).to(torch.bfloat16)[:, None].expand(-1, dim)
            rows.put(
                Records(own, ~own, vectors, {"sum": vectors[:, :1].float()} if has_state else {})
            )
            wanted |= {id_: (id_ % 7 + version, has_state) for id_ in some.tolist()}
        parts, absent = rows.get(np.unique(ids))
        found = {}
        for own, uses, vectors, states in parts:
            assert torch.equal(uses, ~own) and all(s.eq(vectors).all() for s in states.values())
            found |= {
                i: (v, bool(states))
                for i, v in zip(own.tolist(), vectors[:, -1].tolist(), strict=True)
            }
        assert found == wanted and set(absent.tolist()) == set(ids) - set(wanted)
        assert sorted(rows.ids().tolist()) == sorted(wanted)


def test_its_arrays_stay_close_to_the_rows_size_as_they_come_and_go():
    rows, ids = RowSet(), torch.arange(200_000)

    def ratio():
        (slab,) = rows._slabs.values()
        return (
            (sum(slab._words(b).nbytes for b in slab._blocks) + slab._index.nbytes)
            / len(rows)
            / 256
        )

    for part in ids.split(10_000):
        rows.put(Records(part, part, torch.ones(len(part), 64), {}))
        assert len(rows) < 100_000 or ratio() <= 1.3
    rows.remove(ids[::2].numpy())
    assert ratio() <= 1.3


def train(case, steps, load=None, save=None):
    trainer = Trainer(case)
    if load:
        checkpoint.load(load, trainer.model, trainer.optimizer)
    results = trainer.train(steps)
    if save:
        checkpoint.save(save, trainer.model, trainer.optimizer)
    return results


def test_it_trains_like_a_large_table_through_checkpoints_on_other_ranks(ranks, tmp_path):
    case = with_store(Case(SMALL, pipelined=True, meta=True), MemoryStore())
    steps = draw_samples(case, 24, size=6, vocabulary=250)
    wanted, first, second = Trainer(large(case)).train(steps), tmp_path / "1", tmp_path / "2"
    assert_same_outputs(ranks(2, train, case, steps[:16], save=first), wanted[:16], 1e-4)
    assert_same_outputs(ranks(3, train, case, steps[16:20], first, second), wanted[:20], 1e-4)
    assert_same_outputs([train(case, steps[20:], second)], wanted, 1e-4)


def shard_after_a_write():
    case, ids = with_store(Case(SMALL), MemoryStore()), torch.arange(500)
    (whole := managed(case)).write_vectors("a", ids, ids[:, None].expand(-1, 4))
    trainer = Trainer(case, whole)
    trainer.sparse.remove("a", ids[:100])
    with pytest.raises(ValueError, match=r"a MemoryStore\(\) of its own"):
        mc.resize(trainer.model, Trainer(case).model)
    wider = with_store(replace(case, tables=(replace(SMALL[0], place=1), SMALL[1])), MemoryStore())
    mc.resize(trainer.model, (moved := Trainer(wider)).model)
    vectors, found = moved.sparse.read_vectors("a", ids)
    assert torch.equal(found, ids >= 100) and vectors[100:].eq(ids[100:, None]).all()
    return sum(len(own) for own, _ in trainer.sparse.scan_vectors("a"))


def test_rows_written_before_sharding_go_to_their_ranks(ranks):
    assert sum(ranks(2, shard_after_a_write)) == 400


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_rows_of_its_own(clone):
    pair = Pair(MemoryStore()).train(*range(6))
    original, pair.small = pair.small, clone(pair.small)
    for number in range(6):
        step(original, block(number))
    pair.train(*range(8)).assert_reads_alike(pair.small.sparse)


def test_its_memory_is_freed_with_its_model():
    rows = weakref.ref(Pair(MemoryStore()).train(*range(6)).case.options["store"].rows("a"))
    waiting.until(lambda: gc.collect() < 0 or rows() is None, "the rows to be freed")


def test_the_fixture_of_its_pickle_opens():
    sparse = torch.load(FIXTURE, weights_only=False)
    sparse.write_vectors("a", torch.tensor([60]), torch.full((1, 4), 60.0))
    vectors, found = sparse.read_vectors("a", torch.arange(61))
    assert found.all() and vectors.eq(torch.arange(61)[:, None]).all()
