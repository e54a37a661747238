"""Removal from an id map that stands alone."""

import copy
import pickle

import pytest
import torch
import torchrec

import mc_modules as mc
from mc_modules.core.state import OCCUPIED

from ..models import EXTREME_IDS


def test_a_map_tells_its_steps_and_how_ids_were_used():
    id_map = mc.IdMap(100)
    assert id_map.steps() == 0
    id_map(torch.tensor([5, 5, 6]))
    id_map(torch.tensor([5]))
    id_map.eval()(torch.tensor([6]))
    counts, steps = id_map.usage(torch.tensor([[5, 6], [7, 5]], dtype=torch.int16))
    assert (counts.tolist(), steps.tolist()) == ([[3, 1], [0, 3]], [[2, 1], [0, 2]])
    assert id_map.steps() == 2


def test_remove_frees_rows_and_says_which_ids_had_one():
    id_map, ids = mc.IdMap(100, num_partitions=3), torch.tensor(EXTREME_IDS)
    id_map(ids)
    found = id_map.remove(torch.tensor([[0, 9], [0, -(2**63)]]))
    assert found.tolist() == [[True, False], [True, True]]
    assert (id_map.find(ids) >= 0).tolist() == [False, True, False, True]
    assert (id_map.stats().occupancy, id_map.stats().evictions, id_map.steps()) == (2, 0, 1)
    assert id_map.remove(torch.tensor([])).shape == (0,)


@pytest.mark.filterwarnings("ignore:.*is full")
@pytest.mark.parametrize(("rows", "partitions"), [(2, 1), (13, 2), (100, 3), (9000, 2)])
def test_removing_every_id_leaves_a_map_with_nothing_but_its_clock(rows, partitions):
    id_map = mc.IdMap(rows, num_partitions=partitions, admission=mc.AfterSightings(2))
    ids = torch.arange(3 * rows)
    for seed in range(12):
        id_map(ids[torch.randint(len(ids), (rows,), generator=torch.manual_seed(seed))])
    assert id_map.history.any() and id_map.ids.any()
    id_map.remove(ids)
    left = id_map.tags, id_map.ids, id_map.uses, id_map.history, id_map.clock[:, OCCUPIED]
    assert not any(tensor.any() for tensor in left)


def test_only_the_removed_ids_counts_are_forgotten():
    id_map, ids = mc.IdMap(5000, admission=mc.AfterSightings(2)), torch.arange(200)
    id_map(ids)
    assert not id_map.remove(ids[::2]).any()
    id_map(ids)
    assert torch.equal(id_map.find(ids) >= 0, ids % 2 == 1)


@pytest.mark.parametrize(("before", "gone"), [(-5, 0), (1, 0), (2, 2), (3, 5), (4, 9)])
def test_expire_takes_the_ids_last_used_before_a_step(monkeypatch, before, gone):
    monkeypatch.setattr("mc_modules.core.lifecycle.CHUNK", 7)
    id_map = mc.IdMap(100)
    for ids in ([0, 1, 8], [2, 3, 4], [5, 6, 7, 8]):
        id_map(torch.tensor(ids))
    assert id_map.expire(before=before) == gone
    assert sorted(id_map.items()[0].tolist()) == list(range(gone, 9))


def test_an_interrupt_leaves_the_occupancy_right(monkeypatch):
    from mc_modules.core import cpu

    id_map, calls, reset_rows = mc.IdMap(100), iter([True]), cpu.reset_rows

    def interrupted(resets):
        reset_rows(resets)
        if next(calls, False):
            raise KeyboardInterrupt

    id_map(torch.arange(5))
    monkeypatch.setattr(cpu, "reset_rows", interrupted)
    with pytest.raises(KeyboardInterrupt):
        id_map.remove(torch.arange(2))
    assert id_map.stats().occupancy == len(id_map.items()[0]) == 3


@pytest.mark.parametrize(
    "clone", [lambda module: module, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_modules_evict_lists_the_rows_that_were_freed(clone):
    module = clone(mc.ManagedCollisionModule(100))
    ids = torchrec.JaggedTensor(torch.arange(3), lengths=torch.tensor([3]))
    rows = module({"x": ids})["x"].values()
    module.id_map.remove(torch.tensor([1]))
    assert module.evict().tolist() == [rows[1]]
    module.id_map.expire(before=2)
    assert sorted(module.evict().tolist()) == sorted(rows[[0, 2]].tolist())
    assert module.evict() is None


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="ids must be integers"):
        mc.IdMap(9).remove(torch.ones(2))
    with pytest.raises(TypeError, match="the step `before` must be an integer"):
        mc.IdMap(9).expire(before=1.5)
    with pytest.raises(RuntimeError, match="meta device"):
        mc.IdMap(9, device="meta").expire(before=1)
