"""Unsharded optimizers: gradients that wait to be applied, and state that comes late."""

from functools import partial

import pytest
import torch
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import mc_modules as mc
from mc_modules.store import StoreError
from mc_modules.store.describe import describe

from ..models import Case, Spec, Trainer, ids_only, managed
from .support import ONE, DictStore, Pair, block, large, step, with_store


def loss_on(sparse, ids):
    return (sparse(ids_only(x=ids))["x"].values() - 1).square().sum()


def own_optimizer(pair, kind, sparse_gradients=False):
    for trainer in (pair.small, pair.large):
        trainer.sparse.embeddings["a"].sparse = sparse_gradients
        trainer.optimizer = kind(list(trainer.sparse.parameters()), lr=0.1)
        trainer.sparse.attach_optimizer(trainer.optimizer)
    return pair


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("sparse_gradients", [False, True])
def test_rows_are_held_until_their_accumulated_gradient_is_applied(set_to_none, sparse_gradients):
    """LFU would evict the rows of the first batch of each three, if they were not held."""
    pair = Pair(DictStore(), eviction="lfu", hold_steps=1)
    own_optimizer(pair, torch.optim.SGD, sparse_gradients)
    for trainer in (pair.small, pair.large):
        step(trainer, torch.arange(100, 120).repeat(50))
        for first in (0, 3, 6, 1, 4):
            trainer.optimizer.zero_grad(set_to_none)
            for number in range(first, first + 3):
                loss_on(trainer.sparse, block(number)).backward()
            trainer.optimizer.step()
    assert pair.sparse.stats()["a"].overflows == 0
    pair.assert_reads_alike()


@pytest.mark.parametrize("training", [True, False], ids=["too many batches", "evaluation"])
def test_a_table_too_small_for_the_accumulated_rows_warns_and_keeps_their_gradient(training):
    pair = Pair(DictStore()).train(0, 1, 2, 0, 1, 2)
    for trainer in (pair.small, pair.large):
        trainer.optimizer.zero_grad()
        for number in range(3):
            loss_on(trainer.sparse.train(training), block(number)).backward()
    with pytest.warns(RuntimeWarning, match="is full"), torch.no_grad():
        loss_on(pair.sparse.train(), block(20))
    pair.sparse.write_vectors("a", block(30), torch.ones(10, 4))
    for trainer in (pair.small, pair.large):
        trainer.optimizer.step()
    pair.assert_reads_alike()


@pytest.mark.parametrize("clear", ["early", "late", "in place"])
def test_an_applied_gradient_holds_no_row(clear):
    """Also when the update goes past autograd, as a hand-written one may."""
    sparse = managed(with_store(ONE, DictStore()))
    sparse.attach_optimizer(torch.optim.SGD(sparse.parameters(), 0.1))
    weight = sparse.embeddings["a"].weight
    for number in range(12):
        if clear == "early":
            weight.grad = None
        loss = loss_on(sparse, block(number))
        if clear != "early":
            sparse.zero_grad(set_to_none=clear == "late")
        loss.backward()
        weight.data -= 0.1 * weight.grad
    assert (sparse.stats()["a"].overflows, sparse.stats()["a"].evictions) == (0, 88)


def test_state_that_an_optimizer_makes_lazily_is_stored_once_it_exists(tmp_path):
    pair = own_optimizer(Pair(tmp_path), torch.optim.SparseAdam, sparse_gradients=True)
    for trainer in (pair.small, pair.large):
        for number in range(6):  # evicts before the optimizer has any state
            trainer.sparse(ids_only(x=block(number)))
    assert describe(str(tmp_path))["tables"]["a"]["optimizer_state"] == "unknown"
    pair.train(*range(6), *range(6), 7, 0).assert_reads_alike()
    assert describe(str(tmp_path))["tables"]["a"]["optimizer_state"] == "exp_avg[4], exp_avg_sq[4]"


def test_a_row_stored_without_state_returns_with_the_initial_value():
    adagrad = partial(torch.optim.Adagrad, initial_accumulator_value=0.7)
    pair = own_optimizer(Pair(DictStore(), hold_steps=1), adagrad)
    for trainer in (pair.small, pair.large):
        trainer.sparse.write_vectors("a", torch.arange(100), torch.arange(400.0).view(100, 4))
    pair.train(*range(10), *range(10)).assert_reads_alike()


@pytest.mark.parametrize("sparse_gradients", [False, True])
def test_momentum_comes_back_as_it_left(sparse_gradients):
    pair = Pair(DictStore())
    trainer = own_optimizer(pair, partial(torch.optim.SGD, momentum=0.9), sparse_gradients).small
    id_map = pair.sparse.managed_collision_collection.managed_collision_modules["a"].id_map

    def momentum():
        (state,) = trainer.optimizer.state.values()
        return state["momentum_buffer"].to_dense()[id_map.find(block(0))]

    step(trainer, block(0))
    before = momentum()
    for number in (1, 2, 3, 4, 5):
        pair.sparse(ids_only(x=block(number)))
    assert id_map.find(block(0)).eq(-1).all()
    pair.sparse(ids_only(x=block(0)))
    assert torch.equal(momentum(), before) and before.all()


def test_an_optimizer_that_runs_in_the_backward():
    results = []
    for case in (with_store(ONE, DictStore()), large(ONE)):
        sparse = managed(case)
        apply_optimizer_in_backward(RowWiseAdagrad, sparse.parameters(), {"lr": 0.1})
        for number in [*range(6)] * 3:
            loss_on(sparse, block(number)).backward()
        results.append(sparse.read_vectors("a", torch.arange(60)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_training_without_the_optimizer_whose_state_is_stored_is_refused(tmp_path):
    pair = Pair(tmp_path).train(*range(6))
    pair.sparse.close()
    sparse = managed(pair.case)
    sparse.load_state_dict(pair.sparse.state_dict())
    with pytest.raises(StoreError, match=r"sum\[4\].*attach_optimizer"):
        sparse(ids_only(x=block(0)))
    assert sparse.stats()["a"].lookups == 0


def test_another_optimizer_that_has_no_state_yet_warns_and_is_refused_once_it_has():
    store = DictStore()
    (first := Pair(store).train(*range(6))).sparse.close()
    before, trainer = store.rows(), own_optimizer(Pair(store), torch.optim.Adam).small
    trainer.sparse.load_state_dict(first.sparse.state_dict())
    with pytest.warns(RuntimeWarning, match=r"sum\[4\], and the table has none yet"):
        step(trainer, block(5))
    with pytest.raises(StoreError, match=r"sum\[4\], and the table has exp_avg\[4\]"):
        step(trainer, block(1))
    trainer.sparse.flush()
    assert store.rows() == before


@pytest.mark.parametrize("sequence", [False, True])
def test_a_stored_vector_sends_no_gradient_to_the_fallback_row(sequence):
    options = {"admission": mc.WithProbability(0.0)}
    case = Case((Spec("a", ("x",), rows=2, partitions=1),), sequence, True, options=options)
    sparse = Trainer(with_store(case, DictStore())).sparse
    sparse.write_vectors("a", block(0), block(0)[:, None].expand(-1, 4))
    stored = block(0)[-2:]
    features = ids_only(x=torch.cat([stored, torch.tensor([77])]))
    features._weights = weights = torch.ones(3, requires_grad=True)
    output = sparse(features)["x"]
    (output.values() if sequence else output).sum().backward()
    assert next(sparse.parameters()).grad.tolist() == [[0] * 4, [1] * 4]
    assert sequence or weights.grad.tolist() == [*(4 * stored).tolist(), 0]


@pytest.mark.filterwarnings("error:.*is full")
def test_training_right_after_a_bulk_load_finds_rows_and_the_loaded_vectors():
    sparse = Trainer(with_store(ONE, DictStore())).sparse
    sparse.write_vectors("a", torch.arange(500), torch.arange(2000.0).view(500, 4))
    assert torch.equal(sparse(ids_only(x=range(20)))["x"].values(), torch.arange(80.0).view(20, 4))
    assert (sparse.stats()["a"].admissions, sparse.stats()["a"].overflows) == (20, 0)
