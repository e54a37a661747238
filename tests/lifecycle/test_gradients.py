"""No gradient and no optimizer state of a removed id reaches its row's next owner."""

from dataclasses import replace

import pytest
import torch

import sharding
from mc_modules.tables.table_set import tables_of

from .. import models
from ..models import Trainer
from .support import case_of, loss_of, read, remove, scanned, train

GONE, KEPT, NEXT = 1, 2, 3
MOMENTS = ["after the forward", "after the next forward", "after the backward"]


def state_of(trainer):
    return {id_: values for id_, (_, _, values) in trainer.contents()["a"].items()}


def hand_a_row_over(build, moment):
    """A table of two rows, in which NEXT takes GONE's while a step of GONE is under way."""
    trainer, reference = train(build(), [GONE, KEPT]), train(build(), [KEPT])
    for model, ids in ((trainer, [GONE, KEPT, GONE]), (reference, [KEPT])):
        model.optimizer.zero_grad()
        loss = loss_of(read(model.sparse, ids))
        if moment == "after the backward":
            loss.backward()
        assert remove(model.sparse, GONE) == [model is trainer]
        if moment == "after the forward":
            loss.backward()
        with torch.no_grad():
            read(model.sparse, [NEXT])
        if moment == "after the next forward":
            loss.backward()
        model.optimizer.step()
    assert scanned(trainer.sparse).keys() == {KEPT, NEXT}
    torch.testing.assert_close(state_of(trainer), state_of(reference))
    torch.testing.assert_close(*(state_of(train(m, [NEXT, KEPT])) for m in (trainer, reference)))


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
def test_in_one_process(is_sparse, moment):
    def build():
        trainer = Trainer(case_of(rows=3))
        trainer.sparse.embeddings["a"].sparse = is_sparse
        return trainer

    hand_a_row_over(build, moment)


def on_ranks(step_in_backward, uses_numba):
    def sharders_for(case):
        fused = {"optimizer": models.OPTIMIZERS[case.optimizer][1], "learning_rate": models.LR}
        return sharding.default_sharders(fused, step_in_backward=step_in_backward)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(models, "sharders_for", sharders_for)
        patch.setattr("mc_modules.core.cpu.STEPS_ROWS", uses_numba)
        for moment in MOMENTS:
            hand_a_row_over(lambda: Trainer(case_of(rows=3, optimizer="rowwise")), moment)


@pytest.mark.parametrize("uses_numba", [True, False], ids=["numba", "fbgemm"])
@pytest.mark.parametrize("step_in_backward", [True, False])
def test_on_ranks(ranks, step_in_backward, uses_numba):
    ranks(2, on_ranks, step_in_backward, uses_numba)


def pooled_bags_on_ranks(uses_numba):
    case = models.Case((models.Spec("a", ("x",), rows=64, partitions=2),), optimizer="sgd")
    trainer = Trainer(replace(case, like_a_gpu=not uses_numba))
    bags = models.features_of([{"x": [(id_, 1.0) for id_ in range(20)]}] * 2, ["x"])
    loss = trainer.sparse(bags).values().sum()
    before = scanned(trainer.sparse)
    remove(trainer.sparse, *range(10))
    loss.backward()
    wanted = {id_: before[id_] - 2 * models.LR for id_ in range(10, 20)}
    torch.testing.assert_close(scanned(trainer.sparse), wanted)
    table = tables_of(trainer.model)["a"]
    assert not table.weight[table.id_map.tags == 0].eq(-2 * models.LR).any()


@pytest.mark.parametrize("uses_numba", [True, False], ids=["numba", "fbgemm"])
def test_the_rest_of_a_long_bag_still_learns(ranks, uses_numba):
    ranks(2, pooled_bags_on_ranks, uses_numba)


def test_a_removal_leaves_nothing_of_the_id_in_any_tensor():
    trainer = train(Trainer(case_of()), [GONE])
    loss_of(read(trainer.sparse, [GONE])).backward()
    table = tables_of(trainer.model)["a"]
    (row,) = table.id_map.items()[1]
    remove(trainer.sparse, GONE)
    weight, id_map = table.weights.parameter, table.id_map
    floats = weight, weight.grad, trainer.optimizer.state[weight]["sum"]
    assert not any(tensor[row].any() for tensor in (*floats, id_map.ids, id_map.uses, id_map.tags))
