"""Optimizers are found, and a new id starts in each as a new parameter would."""

import copy
import gc
import pickle
import sys
import weakref
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.optim import SGD, Adagrad, Adam, Optimizer
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad

import mc_modules as mc
from benchmarks import waiting
from mc_modules import checkpoint

from ..models import ALWAYS, Case, Spec, ids_only, managed

pytestmark = pytest.mark.filterwarnings("ignore:.*is full", "ignore:Sparse invariant")


def table(rows=9, **options):
    return managed(Case((Spec("a", ("x",), rows=rows, partitions=1),), options=ALWAYS | options))


def train(sparse, optimizer, ids, scale=1.0):
    optimizer.zero_grad()
    (scale * (sparse(ids_only(x=ids)).values() - 1).square().sum()).backward()
    optimizer.step()


def vector(sparse, id_):
    return sparse.read_vectors("a", torch.tensor([id_]))[0]


class Own(Optimizer):
    """Divides by a decaying sum that starts above zero, and pulls towards the first weights."""

    def __init__(self, params, lr=0.1, start=0.5, eager=False):
        super().__init__(params, {"lr": lr})
        self.start = start  # in no group
        for weight in self.param_groups[0]["params"] * eager:
            self.create(weight)

    def create(self, weight):
        state = self.state[weight]
        state["v"], state["anchor"] = torch.empty_like(weight), torch.empty_like(weight)
        state["v"].fill_(self.start)
        state["anchor"].copy_(weight.detach())

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                if not (state := self.state[weight]):
                    self.create(weight)
                state["v"].mul_(0.9).add_(weight.grad.square())
                weight.sub_(group["lr"] * weight.grad / state["v"].sqrt()).lerp_(
                    state["anchor"], 0.1
                )


class Lookahead(Optimizer):
    """Keeps slow weights in the state of the optimizer that it wraps, from its third step on."""

    def __init__(self, inner):
        self.inner, self.state, self.param_groups = inner, inner.state, inner.param_groups
        self.defaults, self.steps, self.slow = inner.defaults, 0, inner.state

    def zero_grad(self):
        self.inner.zero_grad()

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.steps += 1
        for weight in self.param_groups[0]["params"] * (self.steps % 3 == 0):
            slow = self.slow[weight].setdefault("slow", weight.detach().clone())
            weight.copy_(slow.lerp_(weight, 0.5))


class Nested(SGD):
    """Adagrad, with its sum in a list."""

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            (total,) = self.state[weight].setdefault("sums", [torch.full_like(weight, 0.7)])
            weight.sub_(0.1 * weight.grad / total.add_(weight.grad.square()).sqrt())


class OfModel(Own):
    def __init__(self, model):
        super().__init__(model.tables, start=4.0)


# Optimizers in which a row's update does not depend on the number of steps taken.
KINDS = {
    "momentum": partial(SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "adagrad": partial(Adagrad, lr=0.1, initial_accumulator_value=0.3),
    "foreach": partial(Adagrad, lr=0.1, initial_accumulator_value=0.3, foreach=True),
    "rowwise": partial(RowWiseAdagrad, lr=0.1, initial_accumulator_value=0.2),
    "rmsprop": partial(torch.optim.RMSprop, lr=0.01, centered=True, momentum=0.5),
    "rprop": partial(torch.optim.Rprop, lr=0.03),
    "adadelta": torch.optim.Adadelta,
    "own": Own,
    "own, positional": lambda params: Own(params, 0.1, 2.0),
    "by keyword": lambda params: Own(start=2.0, params=params),
    "of a model": lambda params: OfModel(SimpleNamespace(tables=params)),
    "nested": Nested,
    "own, eager": partial(Own, start=3.0, eager=True),
}


@pytest.mark.parametrize("kind", KINDS.values(), ids=list(KINDS))
def test_a_new_id_moves_as_a_new_parameter_does(kind):
    sparse = table()
    optimizer = kind(sparse.parameters())
    for id_ in range(20):
        train(sparse, optimizer, [id_], scale=10)
    with torch.no_grad():
        plain = nn.Parameter(table()(ids_only(x=[99])).values())
    its_optimizer = kind([plain])
    for _ in range(3):
        train(sparse, optimizer, [99])
        its_optimizer.zero_grad()
        (plain - 1).square().sum().backward()
        its_optimizer.step()
        torch.testing.assert_close(vector(sparse, 99), plain.detach())
    assert sparse.stats()["a"].evictions == 13


BUILT_IN = [n for n, kind in vars(torch.optim).items() if kind in Optimizer.__subclasses__()]


@pytest.mark.parametrize("name", sorted({*BUILT_IN, "AdamW"} - {"LBFGS"}))
def test_no_optimizer_of_pytorchs_passes_state_on(name):
    sparse = table()
    sparse.embedding_bags["a"].sparse = name == "SparseAdam"
    optimizer = getattr(torch.optim, name)(list(sparse.parameters()), lr=0.01)
    for id_ in range(20):
        train(sparse, optimizer, [id_])
    fresh = sparse(ids_only(x=[99])).values()[0]
    (row,), weight = sparse.last_changes()["a"].evicted_rows, next(sparse.parameters())
    for key, state in optimizer.state[weight].items():
        if torch.is_tensor(state) and state.shape[:1] == (9,):
            assert state[row].eq({"step_size": 0.01, "ax": fresh}.get(key, 0)).all(), key


def test_a_start_that_is_the_learning_rate_follows_a_schedule():
    sparse = table()
    optimizer = torch.optim.Rprop(sparse.parameters(), lr=0.5)
    for id_ in range(12):
        optimizer.param_groups[0]["lr"] = rate = 0.5 / (id_ + 1)
        train(sparse, optimizer, [id_])
    with torch.no_grad():
        torch.testing.assert_close(vector(sparse, 11), table()(ids_only(x=[11])).values() + rate)


class WithUnusedState(Lookahead):
    def __init__(self, inner):
        super().__init__(inner)
        self.state, self.slow = {}, inner.state


class WithOwnState(Lookahead):
    param_groups = property(lambda self: self.inner.param_groups)

    def __init__(self, inner):
        self.inner, self.steps = inner, 0
        self.state = self.slow = defaultdict(dict)


class WithProperties(WithOwnState):
    state = slow = property(lambda self: self.inner.state)

    def __init__(self, inner):
        self.inner, self.steps = inner, 0


@pytest.mark.parametrize("kind", [Lookahead, WithUnusedState, WithOwnState, WithProperties])
def test_a_wrappers_copy_of_the_weights_is_the_new_ids(kind):
    sparse = table()
    optimizer = kind(Adagrad(sparse.parameters(), 0.1))
    for id_ in range(20):
        train(sparse, optimizer, [id_])
    fresh = sparse(ids_only(x=[99])).values()
    (row,), weight = sparse.last_changes()["a"].evicted_rows, next(sparse.parameters())
    assert torch.equal(optimizer.slow[weight]["slow"][row], fresh[0])
    assert sparse.table_set["a"].weights.state_widths() == {"slow": 4, "sum": 4}


class SharpnessAware(SGD):
    """Takes its gradient a little uphill. Its copy of the weights is dropped, or becomes them."""

    def __init__(self, params, drops):
        super().__init__(params, lr=0.1)
        self.drops = drops

    def step(self, closure):
        (weight,) = self.param_groups[0]["params"]
        closure()
        (state := self.state[weight])["before"] = weight.detach().clone()
        weight.data.add_(weight.grad, alpha=0.05)
        closure()
        weight.data = state.pop("before") if self.drops else state["before"]
        super().step()


@pytest.mark.parametrize("drops", [False, True])
def test_a_copy_of_the_weights_that_lasts_for_one_step_does_no_harm(drops):
    sparse = table()
    optimizer = SharpnessAware(sparse.parameters(), drops)

    def closure():
        optimizer.zero_grad()
        sparse(ids_only(x=[id_])).values().sum().backward()

    for id_ in range(20):
        optimizer.step(closure)
        with torch.no_grad():
            wanted = table()(ids_only(x=[id_])).values() - 0.1
        torch.testing.assert_close(vector(sparse, id_), wanted)


class Forwarding:
    """As the optimizers of Accelerate and Lightning are."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def keyed(sparse):
    inner = KeyedOptimizerWrapper(dict(sparse.named_parameters()), partial(Adagrad, lr=0.1))
    return CombinedOptimizer([inner])


def in_backward(sparse):
    _apply_optimizer_in_backward(Adagrad, sparse.parameters(), {"lr": 0.1})
    return SGD([nn.Parameter(torch.zeros(1))])


def with_sparse_gradients(sparse):
    sparse.embedding_bags["a"].sparse = True
    return Adagrad(sparse.parameters(), 0.1)


def in_a_later_group(sparse):
    optimizer = Adagrad([nn.Parameter(torch.zeros(1))], 0.1)
    train(sparse, optimizer, [-1])
    optimizer.add_param_group({"params": sparse.parameters()})
    optimizer.state[next(sparse.parameters())] = {
        "step": torch.tensor(0.0),
        "sum": torch.zeros(9, 4),
    }
    return optimizer


def forwarded(sparse):
    return Forwarding(Adagrad(sparse.parameters(), 0.1))


@pytest.mark.parametrize(
    "make", [keyed, in_backward, with_sparse_gradients, in_a_later_group, forwarded]
)
def test_it_is_found_under_any_wrapper(make):
    sparse = table()
    optimizer = make(sparse)
    for id_ in range(20):
        optimizer.zero_grad()
        (before := sparse(ids_only(x=[id_])).values()).sum().backward()
        optimizer.step()
        torch.testing.assert_close(vector(sparse, id_), before.detach() - 0.1)


def job(rows=9, store=None, kinds=(Adagrad, Adagrad)):
    sparse = table(rows, store=store)
    return sparse, [kind(sparse.parameters(), lr=0.1) for kind in kinds]


def take_turns(sparse, optimizers, steps):
    for step in steps:
        train(
            sparse,
            optimizers[step // 3 % len(optimizers)],
            [step * 5 % 23, step % 7],
            scale=step % 4 + 1,
        )
    return sparse.read_vectors("a", torch.arange(23))


def through_a_checkpoint(saved, fresh, folder):
    checkpoint.save(folder, *saved)
    saved[0].close()
    checkpoint.load(folder, *(built := fresh()))
    return built


def through_state_dicts(saved, fresh, folder):
    states = [copy.deepcopy(each.state_dict()) for each in (saved[0], *saved[1])]
    saved[0].close()
    sparse, optimizers = fresh()
    for each, state in zip((sparse, *optimizers), states, strict=True):
        each.load_state_dict(state)
    return sparse, optimizers


def through_a_pickle(saved, fresh, folder):
    pickled = pickle.dumps(saved)
    saved[0].close()
    return pickle.loads(pickled)


def through_resize(saved, fresh, folder):
    mc.resize(saved[0], (built := fresh())[0])
    saved[0].close()
    return built


@pytest.mark.parametrize(
    "resume", [through_a_checkpoint, through_state_dicts, through_a_pickle, through_resize]
)
def test_with_a_store_each_ids_state_follows_it_from_a_resumed_jobs_first_forward(tmp_path, resume):
    small = partial(job, 9, tmp_path / "store")
    take_turns(*(first := small()), range(24))
    got = take_turns(*resume(first, small, tmp_path / "saved"), range(24, 48))
    torch.testing.assert_close(got, take_turns(*job(99), range(48)))


def test_state_that_is_loaded_after_the_first_forward_passes_to_no_new_id():
    sparse, (optimizer,) = job(kinds=[Adagrad])
    take_turns(sparse, [optimizer], range(40))
    resumed = table()
    resumed.load_state_dict(sparse.state_dict())
    before = resumed(ids_only(x=[99])).values()
    (late := Adagrad(resumed.parameters())).load_state_dict(optimizer.state_dict())
    before.sum().backward()
    late.step()
    torch.testing.assert_close(vector(resumed, 99), before.detach() - 0.1)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_forward_before_a_load_takes_no_state_from_it(in_place):
    sparse, optimizers = job(kinds=[Adagrad])
    take_turns(sparse, optimizers, range(40))
    resumed, its_optimizers = job(kinds=[Adagrad])
    resumed(ids_only(x=range(8)))
    its_optimizers[0].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
    if in_place:  # as torch.distributed.checkpoint does
        for name, tensor in resumed.state_dict().items():
            tensor.copy_(sparse.state_dict()[name])
    else:
        resumed.load_state_dict(sparse.state_dict())
    wanted = take_turns(sparse, optimizers, range(40, 44))
    torch.testing.assert_close(take_turns(resumed, its_optimizers, range(40, 44)), wanted)


def test_an_optimizer_that_was_built_before_the_import_is_found():
    program = """
import torch, torchrec
config = torchrec.EmbeddingBagConfig(5, 4, "t", feature_names=["t"])
bags = torchrec.EmbeddingBagCollection([config])
optimizer = torch.optim.Adagrad(bags.parameters(), 0.1)
optimizer.state[next(bags.parameters())]["sum"] += 100
import mc_modules as mc
sparse = mc.manage(bags, eviction="lru")
for ids in torch.arange(12).split(1):
    optimizer.zero_grad()
    before = sparse(torchrec.KeyedJaggedTensor(["t"], ids, lengths=torch.tensor([1]))).values()
    before.sum().backward()
    optimizer.step()
    torch.testing.assert_close(sparse.read_vectors("t", ids)[0], before.detach() - 0.1)
"""
    result = waiting.run([sys.executable, "-c", program])
    assert result.returncode == 0, result.stderr


class Noisy(SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight].setdefault("noise", torch.randn_like(weight))


class Flat(SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight].setdefault("flat", torch.zeros(weight.numel()))


@pytest.mark.parametrize("kind", [Noisy, Flat])
def test_state_whose_start_cannot_be_told_is_refused_before_the_map_changes(kind):
    sparse = table()
    train(sparse, optimizer := kind(sparse.parameters()), [1])
    with pytest.raises(RuntimeError, match=f"cannot give a new id the state .* of {kind.__name__}"):
        train(sparse, optimizer, [2])
    assert sparse.steps("a") == 1


def test_an_optimizers_arguments_are_not_kept_alive():
    sparse = table()
    sparse.optimizer = Own(lr=0.1, params=[{"params": sparse.parameters(), "owner": sparse}])
    train(sparse, sparse.optimizer, [1])
    alive = weakref.ref(sparse)
    del sparse
    gc.collect()
    assert alive() is None


def test_asking_an_optimizer_draws_no_random_number_and_keeps_it_no_longer():
    sparse, random_state = table(), torch.get_rng_state()
    for id_ in range(3):
        optimizer = Adam(sparse.parameters())
        train(sparse, optimizer, [id_])
        train(sparse, optimizer, [id_])
    assert torch.equal(torch.get_rng_state(), random_state)
    assert sparse.table_set["a"].weights.optimizers() == [optimizer]
