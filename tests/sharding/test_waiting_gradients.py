"""Scalers and clipping treat gradients that wait for `step()` as they do unsharded ones."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer

from mc_modules import checkpoint

from ..models import (
    Case,
    Spec,
    Trainer,
    assert_same_contents,
    batches_of,
    draw_samples,
    ids_only,
    merged,
)
from .test_same_results import BOTH_PATHS

TABLES = (
    Spec("a", ("x", "y"), rows=1000),
    Spec("b", ("z",), rows=1000, dim=8, place=1),
    Spec("c", ("p",), rows=30, partitions=None),
)
CASE = Case(TABLES, optimizer="sgd", step_in_backward=False)
STEPS = draw_samples(CASE, 6)


def by_norm(trainer):
    return nn.utils.clip_grad_norm_(trainer.model.parameters(), 0.5)


def by_value(trainer):
    nn.utils.clip_grad_value_(trainer.model.parameters(), 0.05)


def by_norm_after_a_freeze(trainer):
    trainer.sparse.freeze("b")
    norm = by_norm(trainer)
    trainer.sparse.unfreeze("b")
    return norm


def by_norm_after_a_removal(trainer):
    trainer.sparse.remove("a", torch.tensor([0, -1]))
    return by_norm(trainer)


def cleared_by_the_model(trainer):
    trainer.model.zero_grad()


def without_nans(trainer):
    for parameter in trainer.model.parameters():
        if parameter.grad is not None:
            parameter.grad.nan_to_num_()


def untouched(trainer):
    pass


def train(case, treat, scale=1.0, overflows=False):
    """Three steps of two micro-batches. If one `overflows`, it is on one rank, in the second."""
    trainer, said = Trainer(case), []
    scaler = torch.amp.GradScaler("cpu", init_scale=scale, enabled=scale != 1)
    for step in range(3):
        trainer.optimizer.zero_grad()
        is_bad = overflows and step == 1 and not (trainer.sharded and dist.get_rank())
        for batch in batches_of(case, STEPS[2 * step :][:2]):
            scaler.scale(trainer.model(batch)[0] * (torch.inf if is_bad else 1)).backward()
        scaler.unscale_(trainer.optimizer)
        said.append(float(treat(trainer) or 0))
        if treat is cleared_by_the_model:
            trainer.optimizer.step()
        else:
            scaler.step(trainer.optimizer)
            scaler.update()
    return trainer.contents(), [*said, scaler.get_scale()]


def check(ranks, *arguments):
    contents, numbers = zip(*ranks(2, train, *arguments), strict=True)
    wanted, wanted_numbers = train(*arguments)
    assert_same_contents(merged(contents), wanted)
    assert numbers[0] == numbers[1] == pytest.approx(wanted_numbers, rel=1e-4)


@pytest.mark.parametrize(
    ("treat", "scale"),
    [
        (by_norm, 1000.0),
        (by_value, 1.0),
        (by_value, 1024.0),
        (by_norm_after_a_freeze, 1024.0),
        (by_norm_after_a_removal, 1.0),
        (cleared_by_the_model, 1.0),
    ],
)
def test_scaling_and_clipping_give_the_unsharded_update_and_norm(ranks, treat, scale):
    check(ranks, CASE, treat, scale)


@BOTH_PATHS
def test_an_overflow_on_one_rank_skips_the_step_on_all(ranks, like_a_gpu):
    check(ranks, replace(CASE, like_a_gpu=like_a_gpu), untouched, 1024.0, True)


def train_in_torchrecs_clipper():
    trainer = Trainer(CASE)
    trainer.optimizer = GradientClippingOptimizer(trainer.optimizer, GradientClipping.NORM, 0.5)
    for step in range(3):
        trainer.optimizer.zero_grad()
        for batch in batches_of(CASE, STEPS[2 * step :][:2]):
            trainer.model(batch)[0].backward()
        trainer.optimizer.step()
    return trainer.contents()


def test_torchrecs_clipping_optimizer(ranks):
    assert_same_contents(merged(ranks(2, train_in_torchrecs_clipper)), train(CASE, by_norm)[0])


def clean_one_nan():
    trainer = Trainer(replace(CASE, tables=TABLES[:1]))
    ids = torch.tensor([1, 2]) + 2 * dist.get_rank()
    output = trainer.sparse(ids_only(x=ids, y=ids))["x"]
    (output * torch.tensor([[torch.nan], [2.0]])).sum().backward()
    without_nans(trainer)
    trainer.optimizer.step()
    return trainer.sparse.read_vectors("a", ids)[0] - output.detach()


def test_nan_to_num_spares_the_healthy_rows(ranks):
    for moved in ranks(2, clean_one_nan):
        torch.testing.assert_close(moved, torch.tensor([[0.0], [-0.1]]).expand(2, 4))


def do_what_cannot_be_followed():
    trainer = Trainer(CASE)
    trainer.model(batches_of(CASE, STEPS)[0])[0].backward()
    before = trainer.contents()
    by_value(trainer)
    with pytest.raises(ValueError, match="no norm once clipped by value"):
        by_norm(trainer)
    for parameter in trainer.model.parameters():
        if parameter.grad is not None:
            parameter.grad = parameter.grad + torch.randn_like(parameter)
    with pytest.raises(RuntimeError, match="changed in no other way"):
        trainer.optimizer.step()
    trainer.model.load_state_dict(trainer.model.state_dict())
    assert by_norm(trainer) == 0
    trainer.optimizer.step()
    assert_same_contents(trainer.contents(), before, tolerance=0)


def test_other_changes_raise_and_a_load_drops_all_that_waits(ranks):
    ranks(2, do_what_cannot_be_followed)


def look_at_the_stand_in(folder):
    def names(trainer):
        states = trainer.optimizer.state_dict()["state"]
        return [*trainer.model.state_dict()], [*states], len(trainer.optimizer.param_groups)

    trainer, at_once = Trainer(CASE), Trainer(replace(CASE, step_in_backward=True))
    idle = len(list(trainer.model.parameters()))
    trainer.model(batches_of(CASE, STEPS)[0])[0].backward()
    assert len(list(trainer.model.parameters())) == idle + 1
    assert names(trainer) == names(at_once)
    with pytest.raises(ValueError, match="norm_type=2, not inf"):
        nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0, torch.inf)
    trainer.optimizer.step()
    assert len(list(trainer.model.parameters())) == idle
    checkpoint.save(folder, trainer.model, trainer.optimizer)
    checkpoint.load(folder, at_once.model, at_once.optimizer)
    assert_same_contents(at_once.contents(), trainer.contents(), tolerance=0)


def test_the_stand_in_is_a_parameter_only_while_gradients_wait_and_is_never_saved(ranks, tmp_path):
    ranks(2, look_at_the_stand_in, tmp_path)


def step_beside_a_frozen_table(case, frozen):
    trainer = Trainer(case)
    trainer.sparse.freeze(frozen)
    trainer.train(STEPS[:2])
    return trainer.contents()


@pytest.mark.parametrize(
    ("like_a_gpu", "frozen"), [(False, "b"), (True, "a"), (True, "b"), (True, "c")]
)
def test_a_frozen_table_of_any_width_stands_beside_them(ranks, like_a_gpu, frozen):
    case = replace(
        CASE, tables=[replace(own, place="rows") for own in TABLES], like_a_gpu=like_a_gpu
    )
    contents = merged(ranks(2, step_beside_a_frozen_table, case, frozen))
    assert_same_contents(contents, step_beside_a_frozen_table(case, frozen))


class Made(TorchDispatchMode):
    """Counts the elements of the new tensors that ops make."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not (op.is_view or op._schema.is_mutable) and isinstance(result, torch.Tensor):
            self.elements += result.numel()
        return result


def elements_for_each_micro_batch(count):
    trainer, made = Trainer(replace(CASE, tables=(Spec("a", ("x",), rows=20_000),))), Made()
    for ids in torch.arange(count * 100).split(100):
        loss = trainer.sparse(ids_only(x=ids)).values().sum()
        with made:
            loss.backward()
    return made.elements / count


def test_work_grows_in_proportion_to_the_number_of_micro_batches(ranks):
    few, many = (ranks(1, elements_for_each_micro_batch, count)[0] for count in (4, 64))
    assert many < 1.2 * few


def order_of_streams():
    trainer, events = Trainer(CASE), []
    stream = mock.Mock()
    stream.record_event.side_effect = lambda: events.append(object()) or events[-1]
    with mock.patch.object(torch.cpu, "current_stream", lambda _=None: stream):
        first, second = batches_of(CASE, STEPS[:2])
        trainer.model(first)[0].backward()
        after_backward = events[-1]
        stream.wait_event.reset_mock()
        trainer.optimizer.step()
        assert stream.wait_event.call_args_list[0].args == (after_backward,)
        stream.wait_event.reset_mock()
        trainer.sparse.table_set.remap = mock.Mock(side_effect=InterruptedError)
        with pytest.raises(InterruptedError):
            trainer.model(second)
        assert events[-1] is not after_backward
        stream.wait_event.assert_called_once_with(events[-1])


def test_a_step_waits_for_the_backwards_stream_and_the_next_remap_for_the_steps(ranks):
    ranks(2, order_of_streams)
