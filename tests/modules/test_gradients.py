"""A gradient reaches the ids that its forward read, however late it is applied."""

import copy
import warnings

import pytest
import torch

from ..models import ALWAYS, Case, Spec, Trainer, ids_only, managed

ONE = Case((Spec("a", ("x",), rows=256, partitions=1),), optimizer="sgd", options=ALWAYS)


def backward(sparse, ids):
    sparse(ids_only(x=ids)).values().sum().backward()


@pytest.mark.parametrize("set_to_none", [False, True])
def test_micro_batches_in_a_full_table_lose_no_update(set_to_none):
    trainer = Trainer(ONE)
    for ids in [*torch.arange(240).split(40)] * 8 + [*torch.arange(5000, 5400).split(40)]:
        trainer.optimizer.zero_grad(set_to_none)
        for part in ids.chunk(4):
            backward(trainer.sparse, part)
        trainer.optimizer.step()
        if ids[0] >= 5000:
            vectors, found = trainer.sparse.read_vectors("a", ids)
            assert found.all()
            torch.testing.assert_close(vectors, managed(ONE)(ids_only(x=ids)).values() - 0.1)


def test_a_dropped_gradient_holds_no_rows():
    trainer = Trainer(ONE)
    for ids in torch.arange(2000).split(40):
        backward(trainer.sparse, ids)
        trainer.optimizer.zero_grad(set_to_none=False)
    assert not trainer.sparse.stats()["a"].overflows


@pytest.mark.filterwarnings("ignore:.*is full")
def test_a_table_that_was_left_out_of_the_optimizer_goes_on_evicting():
    sparse = managed(ONE)
    for ids in torch.arange(1400).split(20):
        backward(sparse, ids)
    assert sparse.read_vectors("a", ids)[1].all()


def three_forwards(sparse):
    sum(sparse(ids_only(x=[id_])).values().sum() for id_ in range(3)).backward()


def test_more_forwards_than_hold_steps_warn_at_the_first_backward_and_once():
    sparse = managed(ONE)
    with pytest.warns(RuntimeWarning, match=r"3 training forwards.*hold_steps \(now 2\)") as said:
        three_forwards(sparse)
        three_forwards(sparse)
    assert len(said) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        three_forwards(managed(Case(ONE.tables, options={"hold_steps": 3})))


@pytest.mark.parametrize("how", ["reset_parameters", "to_empty", "load_state_dict"])
def test_a_gradient_from_before_a_map_was_replaced_reaches_no_new_id(how):
    sparse, empty = managed(ONE), managed(ONE).state_dict()
    backward(sparse, range(100))
    late = sparse(ids_only(x=range(100))).values().sum()
    options = {"to_empty": {"device": "cpu"}, "load_state_dict": {"state_dict": empty}}
    getattr(sparse, how)(**options.get(how, {}))
    assert sparse.embedding_bags["a"].weight.grad is None
    sparse(ids_only(x=range(100, 200)))
    with pytest.raises(RuntimeError, match="given to other ids"):
        late.backward()


def test_loading_other_modules_keeps_a_pending_gradient():
    model = torch.nn.Sequential(managed(ONE), torch.nn.Linear(1, 1))
    backward(model[0], range(5))
    model.load_state_dict({"1.bias": torch.ones(1)}, strict=False)
    assert model[0].embedding_bags["a"].weight.grad.sum() == 20


def test_a_frozen_table_neither_learns_nor_admits_until_it_is_unfrozen():
    sparse = managed(Case())
    optimizer = torch.optim.AdamW(sparse.parameters(), 0.1)

    def step(id_):
        optimizer.zero_grad(set_to_none=False)
        sparse.train()(ids_only(x=[1], y=[id_], z=[id_])).values().sum().backward()
        optimizer.step()
        return copy.deepcopy(sparse.state_dict())

    before = step(2)
    sparse.freeze("a")
    frozen = step(3)
    changed = {key for key in before if not torch.equal(before[key], frozen[key])}
    assert changed and all(".b." in key for key in changed)
    assert not copy.deepcopy(sparse).train()(ids_only(x=[8], y=[8], z=[8]))["x"].any()
    sparse.unfreeze("a")
    key = "_embedding_module.embedding_bags.a.weight"
    assert not torch.equal(step(4)[key], frozen[key])
    assert sparse.read_vectors("a", torch.tensor([2, 3, 4]))[1].tolist() == [True, False, True]
    with pytest.raises(KeyError, match="no table 'c'"):
        sparse.freeze("c")
