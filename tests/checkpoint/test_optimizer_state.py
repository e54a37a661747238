"""Optimizer state comes back by name and kind. The oracle is the run that never stopped."""

import collections
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torchrec.optim import RowWiseAdagrad

import mc_modules as mc
from mc_modules import checkpoint
from mc_modules.store import MemoryStore

from ..store.support import DictStore
from .towers import (
    ELEMENTS,
    IDS,
    Tower,
    adam,
    assert_resumes,
    findings,
    resumed_run,
    saved_run,
    train,
    unsharded,
)

BY_ROW = {
    name: partial(getattr(optim, name), lr=0.01)
    for name in "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax NAdam RAdam Rprop".split()  # noqa: SIM905
} | {
    "amsgrad": partial(optim.Adam, lr=0.01, amsgrad=True),
    "RMSprop": partial(optim.RMSprop, lr=0.01, momentum=0.5, centered=True),
    "SGD": partial(optim.SGD, lr=0.01, momentum=0.9),
}


@pytest.mark.parametrize(
    ("name", "steps"), [*((name, 6) for name in BY_ROW), ("Adagrad", 0), ("Adam", 0)]
)
def test_every_torch_optimizer_resumes_exactly_and_with_a_store(tmp_path, name, steps):
    def build(seed):
        return unsharded(BY_ROW[name], rows=40, store=MemoryStore())(seed)

    assert_resumes(tmp_path, build, steps=steps)


@pytest.mark.parametrize("name", ["ASGD", "Adafactor", "Adagrad", "NAdam", "Rprop", "SGD"])
def test_in_a_larger_table_each_id_has_its_state_and_shared_state_stays(tmp_path, name):
    train(*(first := unsharded(BY_ROW[name])(0)), range(6))
    checkpoint.save(tmp_path, *first)
    checkpoint.load(tmp_path, *(second := unsharded(BY_ROW[name], rows=999)(1)))
    states = []
    for net, optimizer in (first, second):
        table = net.sparse.table_set["t"]
        rows = (found := table.id_map.find(IDS))[found >= 0]
        own = optimizer.state[net.sparse.embedding_bags["t"].weight].items()
        states.append({n: v[rows] if v.shape[:1] == table.weight.shape[:1] else v for n, v in own})
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert train(*second, range(3)).isfinite().all()


class Nested(optim.Optimizer):
    """Keeps state in containers, beside its parameters' and in its groups, as some others do."""

    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, {"lr": lr, "squash": torch.tanh})

    @torch.no_grad()
    def step(self):
        self.state["all"] = self.state.get("all", torch.zeros(())) + 1
        for group in self.param_groups:
            group["rounds"] = group.get("rounds", 0) + 1
            for p in group["params"]:
                if not (state := self.state[p]):
                    moments = {b: [torch.zeros_like(p, dtype=torch.float32)] for b in (0.5, 0.9)}
                    state.update(steps=0, moments=moments)
                state["steps"] += 1
                rate = group["lr"] / (state["steps"] + self.state["all"] + group["rounds"])
                for beta, (moment,) in state["moments"].items():
                    p -= rate * group["squash"](moment.mul_(beta).add_(p.grad))


def test_state_that_is_kept_anywhere_resumes_in_a_larger_table(tmp_path):
    assert_resumes(tmp_path, unsharded(Nested), unsharded(Nested, rows=999))
    optimizer = Nested((net := Tower().double()).parameters())
    checkpoint.load(tmp_path, net)
    assert optimizer.param_groups[0]["rounds"] == optimizer.state["all"] == 6
    assert optimizer.state[net.dense[0].bias]["moments"][0.9][0].dtype == torch.float32
    checkpoint.load(tmp_path, net, optimizer, optimizer_state=False)
    assert not optimizer.state and "rounds" not in optimizer.param_groups[0]


def test_another_librarys_class_of_the_same_name_must_have_the_same_state(tmp_path):
    saved_run(tmp_path, unsharded(optim.Adagrad))
    net, optimizer = unsharded(type("Adagrad", (Nested,), {}))(1)
    with pytest.warns(RuntimeWarning, match="starts afresh"):
        checkpoint.load(tmp_path, net, optimizer)
    assert not optimizer.state


def test_state_beside_the_parameters_starts_afresh_in_another_librarys_class(tmp_path):
    saved_run(tmp_path, unsharded(Nested))
    net, optimizer = unsharded(type("Nested", (Nested,), {"__module__": "another"}))(1)
    with pytest.warns(RuntimeWarning, match=r"starts afresh.* has Nested state \['all'\]"):
        checkpoint.load(tmp_path, net, optimizer)
    assert "all" not in optimizer.state and optimizer.state[net.dense[0].bias]["steps"] == 6


def test_saved_state_that_no_optimizer_takes_is_named(tmp_path):
    saved_run(tmp_path, unsharded(adam))
    optimizer = adam((net := Tower()).dense.parameters())
    with pytest.warns(RuntimeWarning, match=r"Adam state .* of \[\S*t.weight'\] is left out"):
        checkpoint.load(tmp_path, net, optimizer)


@pytest.mark.parametrize("name", ["LBFGS", "Muon"])
def test_optimizers_of_dense_layers_alone_resume_exactly(tmp_path, name):
    def build(seed):
        (net := Tower(seed=seed)).sparse.requires_grad_(False)
        weights = [net.dense[0].weight, net.dense[2].weight]
        more = {"max_iter": 1} if name == "LBFGS" else {}
        return net, getattr(optim, name)(weights, lr=0.1, **more)

    assert_resumes(tmp_path, build)


def test_state_follows_names_when_groups_and_their_order_change(tmp_path):
    def reordered(parameters):
        first, *others = reversed(list(parameters))
        return optim.Adam([{"params": others}, {"params": [first]}], lr=9.0)

    assert_resumes(tmp_path, unsharded(adam, hidden=4), unsharded(reordered, hidden=4))


def test_a_group_keeps_an_option_that_its_parameters_were_saved_with_two_of(tmp_path):
    net = Tower()
    groups = [{"params": net.sparse.parameters(), "lr": 0.3}, {"params": net.dense.parameters()}]
    checkpoint.save(tmp_path, net, optim.Adagrad(groups, lr=np.float64(0.2), eps=0.5))
    optimizer = optim.Adagrad((net := Tower()).parameters(), lr=0.7)
    with pytest.warns(RuntimeWarning, match=r"keeps its own \['lr'\]"):
        checkpoint.load(tmp_path, net, optimizer)
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["eps"]) == (0.7, 0.5)


def fresh_twin(net, make, rows):
    """A new model and optimizer with the same weights, and with no state in the table or store."""
    twin = Tower(rows, store=MemoryStore())
    known = net.sparse.read_vectors("t", IDS)[1]
    assert known.sum() > net.sparse.stats()["t"].occupancy
    twin.sparse.write_vectors("t", IDS[known], net.read()[known])
    twin.dense.load_state_dict(net.dense.state_dict())
    return twin, make(twin.parameters())


ADAGRAD_FROM_ONE = partial(optim.Adagrad, lr=0.05, initial_accumulator_value=1.0)


@pytest.mark.parametrize(
    ("old", "new", "options", "rows"),
    [
        (BY_ROW["Adam"], ADAGRAD_FROM_ONE, {}, 44),
        (BY_ROW["RMSprop"], partial(optim.SGD, lr=0.1), {}, 40),
        (BY_ROW["Adam"], ADAGRAD_FROM_ONE, {"optimizer_state": False}, 40),
        (BY_ROW["Adagrad"], ADAGRAD_FROM_ONE, {"optimizer_state": False}, 44),
    ],
)
def test_state_starts_afresh_in_the_table_and_the_store(tmp_path, old, new, options, rows):
    train(*(first := unsharded(old, rows=40, store=MemoryStore())(0)), range(50), size=4)
    checkpoint.save(tmp_path, *first)
    train(*(second := unsharded(new, rows=rows, store=DictStore())(1)), range(3), decay=1)
    with findings() as said:
        checkpoint.load(tmp_path, *second, **options)
    assert len(said) == (not options) and all("embedding_bags.t.weight" in own for own in said)
    expected = train(*fresh_twin(first[0], new, 600), range(20), size=4)
    torch.testing.assert_close(train(*second, range(20), size=4), expected)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (BY_ROW["RMSprop"], BY_ROW["SGD"]),  # both have a momentum_buffer
        (BY_ROW["Adadelta"], partial(optim.RMSprop, lr=0.01)),  # and these a square_avg
        (BY_ROW["Adagrad"], BY_ROW["Adam"]),
        (BY_ROW["Adam"], BY_ROW["amsgrad"]),
    ],
)
@pytest.mark.parametrize("by_dcp", [False, True])
def test_a_name_that_means_something_else_is_not_taken(tmp_path, old, new, by_dcp):
    train(*(first := unsharded(old)(0)), range(6))
    if by_dcp:
        states = {"model": first[0].state_dict(), "optimizer": first[1].state_dict()}
        dcp.save(states, checkpoint_id=tmp_path, no_dist=True)
    else:
        checkpoint.save(tmp_path, *first)
    train(*(second := unsharded(new)(1)), range(2))
    with pytest.warns(RuntimeWarning, match="'dense.2.bias'.* starts afresh"):
        checkpoint.load(tmp_path, second[0])
    assert not second[1].state and train(*second, range(3)).isfinite().all()


def test_adam_goes_on_as_adamw_with_its_step_and_rate(tmp_path):
    adamw = partial(optim.AdamW, lr=9.0, weight_decay=0.0)
    assert_resumes(tmp_path, unsharded(adam), unsharded(adamw))


def test_a_dcp_folder_is_refused_if_the_store_has_another_optimizers_state(tmp_path):
    net, optimizer = unsharded(adam, rows=40, store=(store := DictStore()))(0)
    train(net, optimizer, range(6))
    dcp.save(net.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    net.sparse.close()
    for make, options in [(optim.Adagrad, {}), (adam, {"optimizer_state": False})]:
        net, optimizer = unsharded(make, rows=40, store=store)(1)
        with pytest.raises(mc.CheckpointError, match="no stored rows to replace"):
            checkpoint.load(tmp_path, net, **options)
        assert net.sparse.steps("t") == 0


def test_an_optimizer_that_was_not_saved_is_refused_unless_asked(tmp_path):
    checkpoint.save(tmp_path, net := Tower())
    optimizer = adam(net.dense.parameters())
    with pytest.raises(mc.CheckpointError, match=r"\['Adam'\] was not saved.*optimizer_state=F"):
        checkpoint.load(tmp_path, net, optimizer)
    checkpoint.load(tmp_path, net, optimizer, optimizer_state=False)


def test_parameters_outside_the_model_need_something_to_tell_them_by(tmp_path):
    def build(seed):
        scale = nn.Parameter(torch.ones(3))
        (net := Tower(seed=seed)).dense.register_forward_hook(lambda *a: a[2] + 0 * scale.sum())
        return net, adam([scale, *net.parameters()][:: 1 - 2 * seed])

    assert_resumes(tmp_path, build)
    net, copies = Tower(), [nn.Parameter(torch.ones(2)) for _ in range(2)]
    for parameters in (copies[:1], [*copies, *net.parameters()]):
        with pytest.raises(mc.CheckpointError, match="Adam trains parameters that the model"):
            checkpoint.save(tmp_path, net, adam(parameters))


def test_an_optimizer_with_state_that_a_load_cannot_reach_is_refused(tmp_path):
    class Counting(optim.Adam):
        def state_dict(self):
            return super().state_dict() | {"schedule": collections.Counter(warmed=3)}

    with pytest.raises(mc.CheckpointError, match=r"Counting has state of its own.*'warmed'"):
        checkpoint.save(tmp_path, net := Tower(), Counting(net.parameters()))
    (hooked := adam(net.parameters())).register_state_dict_post_hook(lambda _, own: own | {"t": 1})
    with pytest.raises(mc.CheckpointError, match=r"Adam has state of its own.*'t'"):
        checkpoint.save(tmp_path, net, hooked)
    assert not list(tmp_path.iterdir())


def test_two_optimizers_of_one_table_are_told_apart_by_their_kinds(tmp_path):
    def build(seed):
        net, makers = Tower(30, seed=seed, store=MemoryStore()), [ELEMENTS, RowWiseAdagrad]
        both = [make(net.sparse.parameters(), lr=0.1) for make in makers[:: 1 - 2 * seed]]
        both = both[:: 1 - 2 * seed]
        optimizer = collections.namedtuple("Both", "step zero_grad param_groups")(
            lambda: [own.step() for own in both], net.zero_grad, []
        )
        return net, optimizer, both

    *first, both = build(0)
    train(*first, range(6))
    checkpoint.save(tmp_path, first[0], both)
    *second, theirs = build(1)
    checkpoint.load(tmp_path, second[0], theirs)
    assert torch.equal(train(*second, range(6, 12)), train(*first, range(6, 12)))


def test_a_table_that_is_loaded_before_its_optimizer_is_built_keeps_its_stored_state(tmp_path):
    saved_run(tmp_path, lambda seed: unsharded(ELEMENTS, rows=20, store=MemoryStore())(seed))
    checkpoint.load(tmp_path, net := Tower(20, store=MemoryStore()))
    assert all(own.states["sum"].any() for own in net.sparse.table_set["t"].store.records())
    assert resumed_run(tmp_path, unsharded(ELEMENTS)).isfinite().all()
