"""A collection's stack is kept from step to step, and follows whatever is replaced in between."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from mc_modules.tables.stack import Stack

from ..models import ALWAYS, Case, Spec, Trainer, assert_same_contents, draw_samples, ids_only

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")
CASE = Case((Spec("a", ("x", "y"), 40), Spec("b", ("z",), 24)), optimizer="adagrad", options=ALWAYS)
STEPS = draw_samples(CASE, 10, size=4)


def move_weights(trainer):
    for weight in trainer.model.parameters():
        weight.data = weight.data.clone()


def move_states(trainer):
    for state in trainer.optimizer.state.values():
        state["sum"].data = state["sum"].clone()


def load_optimizer(trainer):
    trainer.optimizer.load_state_dict(copy.deepcopy(trainer.optimizer.state_dict()))


def move_buffers(trainer):
    for buffer in trainer.model.buffers():
        buffer.data = buffer.clone()


def swap_buffers(trainer):
    for module in trainer.model.modules():
        module._buffers.update({name: own.clone() for name, own in module._buffers.items()})


def replace_parameters_and_optimizer(trainer):
    saved = copy.deepcopy(trainer.optimizer.state_dict())
    for holder in trainer.sparse.embedding_bags.values():
        holder.weight = nn.Parameter(holder.weight.detach().clone())
    trainer.optimizer = torch.optim.Adagrad(trainer.model.parameters())
    trainer.optimizer.load_state_dict(saved)


def share_memory(trainer):
    trainer.model.share_memory()


def cast_and_back(trainer):
    trainer.model.double().float()


def evaluate(trainer):
    trainer.sparse.eval()(ids_only(x=[1], y=[2], z=[3]))
    trainer.sparse.train()


@pytest.mark.parametrize(
    "change",
    [
        move_weights,
        move_states,
        load_optimizer,
        move_buffers,
        swap_buffers,
        replace_parameters_and_optimizer,
        share_memory,
        cast_and_back,
        evaluate,
    ],
)
def test_a_change_that_keeps_all_values_changes_no_result(change):
    changed, untouched = Trainer(CASE), Trainer(CASE)
    untouched.train(STEPS)
    for first in range(0, 10, 5):
        changed.train(STEPS[first : first + 4])
        change(changed)
        changed.train(STEPS[first + 4 : first + 5])
    assert min(own.evictions for own in changed.sparse.stats().values()) > 10
    assert_same_contents(changed.contents(), untouched.contents(), tolerance=0)


def test_a_new_optimizer_that_takes_over_the_state_starts_new_rows_its_own_way():
    trainer = Trainer(CASE)
    trainer.train(STEPS[:4])
    state, parameters = trainer.optimizer.state, trainer.model.parameters()
    trainer.optimizer = torch.optim.Adagrad(parameters, initial_accumulator_value=7)
    trainer.optimizer.state = state
    trainer.sparse(ids_only(x=[5], y=[5], z=[5]))
    assert trainer.contents()["a"][5][2][4:].tolist() == [7] * 4


def test_two_models_that_train_and_evaluate_in_turns_keep_their_stacks():
    trainers = [Trainer(CASE), Trainer(CASE)]

    def take_turns(steps):
        for samples in steps:
            for trainer in trainers:
                trainer.train([samples])
                evaluate(trainer)

    take_turns(STEPS[:4])
    with mock.patch.object(Stack, "__init__", side_effect=AssertionError("built again")):
        take_turns(STEPS[4:])


def test_a_stack_keeps_no_dropped_model_and_no_moved_tensor_alive():
    trainer = Trainer(CASE)
    trainer.train(STEPS[:4])
    ids, sparse = weakref.ref(trainer.sparse.table_set["a"].id_map.ids), trainer.sparse
    gc.disable()
    try:
        sparse.to_empty(device="cpu")
        assert ids() is None
        trainer.train(STEPS[:4])
        weight = weakref.ref(sparse.embedding_bags["a"].weight)
        del trainer, sparse
        gc.collect()
        assert weight() is None
    finally:
        gc.enable()
