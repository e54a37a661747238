"""Saving, loading, copying and resizing, without ranks."""

import copy
import io
import pickle
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

import mc_modules as mc

from ..models import Case, Spec, Trainer, assert_same_contents, draw_samples, ids_only, managed

pytestmark = pytest.mark.filterwarnings("ignore:.*is full", "ignore:torch.distributed is")

MAP = "_managed_collision_collection._managed_collision_modules.b.id_map."


def trained(case=None, steps=8):
    trainer = Trainer(case or Case())
    trainer.train(draw_samples(trainer.case, steps))
    return trainer


def sized(case, rows, partitions):
    tables = tuple(replace(spec, rows=rows, partitions=partitions) for spec in case.tables)
    return replace(case, tables=tables)


def by_id(trainer):
    """The contents without the rows' numbers."""
    return {
        name: {id_: (0, *entry[1:]) for id_, entry in entries.items()}
        for name, entries in trainer.contents().items()
    }


@pytest.mark.parametrize("admission", ["always", mc.AfterSightings(2), mc.WithProbability(0.6)])
def test_resuming_at_any_step_equals_not_stopping(admission):
    case = Case(options={"admission": admission})
    steps, whole, saved = draw_samples(case, 16, size=24, vocabulary=200), Trainer(case), []
    for step in steps:
        saved.append(io.BytesIO())
        torch.save([whole.model.state_dict(), whole.optimizer.state_dict()], saved[-1])
        whole.train([step])
    assert whole.sparse.stats()["b"].evictions > 0
    for stop, file in list(enumerate(saved))[::5]:
        resumed = Trainer(case)
        model, optimizer = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        resumed.model.load_state_dict(model)
        resumed.optimizer.load_state_dict(optimizer)
        resumed.train(steps[stop:])
        ours, theirs = (t.model.state_dict() for t in (resumed, whole))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def _without(state, key):
    del state[key]


def _renamed(state, key, new):
    state[new] = state.pop(key)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: _without(s, MAP + "uses"), "incomplete.*uses"),
        (lambda s: _without(s, MAP + "format_v1"), "incomplete.*format_v1"),
        (lambda s: _without(s, "_embedding_module.embedding_bags.b.weight"), "incomplete.*weight"),
        (lambda s: _renamed(s, MAP + "format_v1", MAP + "format_v2"), "version 2.*Upgrade"),
        (lambda s: s.update({MAP + "ids": s[MAP + "ids"].float()}), "do not cast"),
        (lambda s: s.update({MAP + "uses": s[MAP + "uses"][:-1]}), r"\[49\] in the state dict"),
        (lambda s: s.update({MAP + "_mch_counts": torch.ones(1)}), "mc_modules.convert"),
        (lambda s: s.update(managed(sized(Case(), 96, 3)).state_dict()), "num_partitions=3"),
        (lambda s: s.update(managed(sized(Case(), 200, 4)).state_dict()), "200 rows.*resize"),
    ],
)
def test_a_state_dict_that_does_not_fit_is_refused_whole(damage, message, strict):
    state, sparse = dict(trained().sparse.state_dict()), trained(steps=3).sparse
    before = copy.deepcopy(sparse.state_dict())
    damage(state)
    with pytest.raises(mc.CheckpointError, match=message):
        sparse.load_state_dict(state, strict=strict)
    torch.testing.assert_close(sparse.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("layout", [(96, 3), (97, 4)])
def test_dcp_refuses_another_layout_before_it_writes(tmp_path, layout):
    dcp.save(trained(sized(Case(), 96, 4)).sparse.state_dict(), checkpoint_id=tmp_path)
    sparse = managed(sized(Case(), *layout))
    before = copy.deepcopy(sparse.state_dict())
    with pytest.raises(CheckpointException, match="Size mismatch"):
        dcp.load(sparse.state_dict(), checkpoint_id=tmp_path)
    torch.testing.assert_close(sparse.state_dict(), before, rtol=0, atol=0)


def _assigned(sparse):
    other = managed(Case(), torch.device("meta"))
    other.load_state_dict(copy.deepcopy(sparse.state_dict()), assign=True)
    return other


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda sparse: pickle.loads(pickle.dumps(sparse)),
        lambda sparse: copy.deepcopy(sparse).to(torch.float64).to("cpu", torch.float32),
        _assigned,
    ],
    ids=["deepcopy", "pickle", "to", "assign"],
)
def test_a_copy_goes_on_alone_as_the_original_does(duplicate):
    original = trained(Case(optimizer="sgd"))
    other = Trainer(original.case, duplicate(original.sparse))
    steps = draw_samples(original.case, 5, seed=1)
    torch.testing.assert_close(other.train(steps), original.train(steps), rtol=0, atol=0)
    assert_same_contents(other.contents(), original.contents(), 0)


@pytest.mark.parametrize("layout", [(130, 1), (400, 7)])
def test_growing_keeps_every_id_with_its_vector_state_and_score(layout):
    source = trained()
    target = Trainer(sized(source.case, *layout))
    assert mc.resize(source.model, target.model) == {"a": 0, "b": 0}
    assert_same_contents(by_id(target), by_id(source), 0)


def test_resizing_carries_the_state_that_an_optimizer_makes_lazily():
    def adam(sparse):
        optimizer = torch.optim.Adam(sparse.parameters(), 0.1)
        return sparse, optimizer

    def step(sparse, optimizer):
        optimizer.zero_grad()
        output = sparse(ids_only(x=[1, 2], y=[3, 4], z=[5, 6])).values()
        output.square().sum().backward()
        optimizer.step()
        return output

    source, target = adam(managed(Case())), adam(managed(sized(Case(), 300, 2)))
    step(*source)
    mc.resize(source[0], target[0])
    for _ in range(3):
        assert torch.equal(step(*target), step(*source))


def test_shrinking_keeps_the_best():
    source, target = mc.IdMap(3000, eviction="lfu"), mc.IdMap(500, eviction="lfu")
    source(torch.cat([torch.arange(2000), torch.arange(450).repeat(3)]))
    assert mc.resize(source, target) == {"": 2000 - 499}
    assert (target.find(torch.arange(450)) >= 0).all()


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (Case(optimizer="adagrad"), "same kind of optimizer"),
        (Case((Spec("a", ("x",)),)), "The source has the tables"),
        (Case((Spec("a", ("x",)), Spec("b", ("z",), dim=8))), "embedding_dim"),
    ],
)
def test_resizing_into_another_kind_of_table_is_refused(target, message):
    source, target = trained(), Trainer(target)
    with pytest.raises(ValueError, match=message):
        mc.resize(source.model, target.model)
    assert not any(stats.occupancy for stats in target.sparse.stats().values())
