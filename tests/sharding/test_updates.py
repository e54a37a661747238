"""Sharded rows learn as unsharded ones do: at once or at `step()`, by our kernels or FBGEMM's."""

import gc
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import sharding
from mc_modules.batch.features import Reads
from sharding.fused.kernels import FbgemmKernels, OwnKernels

from ..models import (
    EPS,
    LR,
    Case,
    Model,
    Spec,
    Trainer,
    assert_same_contents,
    assert_same_run,
    batches_of,
    draw_samples,
    ids_only,
    loss_of,
    managed,
    merged,
    plan_for,
    run,
    sharders_for,
)
from ..ranks import device
from .test_same_results import BOTH_PATHS, MIXED, MIXED_SEQUENCES

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")

DECAY = {"weight_decay": 0.1, "weight_decay_mode": WeightDecayMode.L2}
ROOMY = tuple(replace(spec, rows=1000) if spec.partitions else spec for spec in MIXED)


def kernels_of(case):
    return {type(kernels) for kernels in Trainer(case).sparse._weights.kernels}


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (Case(optimizer="sgd"), OwnKernels),
        (Case(optimizer="adagrad", sequence=True), OwnKernels),
        (Case(planned=False, fused={"weight_decay": 0.0}), OwnKernels),
        (Case(fused=DECAY), FbgemmKernels),
        (Case(fused={"max_norm": 1.0}), FbgemmKernels),
        (Case((Spec("a", ("x",), half=True),)), FbgemmKernels),
        (Case(like_a_gpu=True), FbgemmKernels),
    ],
)
def test_an_option_that_our_kernels_do_not_cover_takes_fbgemms(ranks, case, expected):
    assert ranks(1, kernels_of, case) == [{expected}]


def train_on_threads(case, threads):
    """Batches that are large enough to be split, with a learning rate that changes."""
    torch.set_num_threads(threads)
    trainer, draw = Trainer(case), torch.Generator().manual_seed(dist.get_rank())
    for bag, rate in [(1, 0.1), (20, 0.02), (2, 0.05)]:
        ids = (3000 ** torch.rand(10_000, generator=draw)).long()
        lengths = torch.full((len(ids) // bag,), bag)
        for group in trainer.optimizer.param_groups:
            group["lr"] = rate
        trainer.optimizer.step()
        output = trainer.sparse(torchrec.KeyedJaggedTensor(["x", "y"], ids, ids % 3 / 2, lengths))
        loss_of(output, 1e-2)[0].backward()
    torch.set_num_threads(1)
    return trainer.contents()


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise"])
def test_our_kernels_equal_fbgemms_and_ignore_the_thread_count(ranks, optimizer):
    case = Case((Spec("a", ("x", "y"), rows=8000, dim=44),), weighted=True, optimizer=optimizer)
    ours, threaded, theirs = (
        merged(ranks(1, train_on_threads, replace(case, like_a_gpu=like_a_gpu), threads))
        for like_a_gpu, threads in [(False, 1), (False, 2), (True, 1)]
    )
    assert_same_contents(threaded, ours, tolerance=0)
    assert_same_contents(ours, theirs, tolerance=1e-3)


def accumulate(case, steps, parts):
    trainer = Trainer(case)
    for number, samples in enumerate(steps):
        trainer.optimizer.zero_grad()
        size = len(samples) // parts
        for batch in batches_of(case, [samples[i * size :][:size] for i in range(parts)]):
            (trainer.model(batch)[0] / parts).backward()
        if number != 2:  # that gradient is dropped
            trainer.optimizer.step()
    return trainer.contents()


def by_id(contents):
    return {n: {id_: (0, 0, e[2]) for id_, e in table.items()} for n, table in contents.items()}


@pytest.mark.parametrize(("like_a_gpu", "longest"), [(False, 12), (True, 3)])
def test_four_micro_batches_equal_one_large_batch_under_adagrad(ranks, like_a_gpu, longest):
    case = Case(ROOMY, weighted=True, optimizer="adagrad", like_a_gpu=like_a_gpu)
    steps = draw_samples(case, 4, size=24, longest=longest)
    small = merged(ranks(2, accumulate, replace(case, step_in_backward=False), steps, 4))
    assert_same_contents(by_id(small), by_id(accumulate(case, steps, 1)), tolerance=1e-3)


@pytest.mark.parametrize(
    ("tables", "like_a_gpu"), [(MIXED, False), (MIXED_SEQUENCES, True)], ids=["pooled", "sequence"]
)
def test_rows_are_held_until_the_step_as_they_are_unsharded(ranks, tables, like_a_gpu):
    case = Case(tables, tables is MIXED_SEQUENCES, like_a_gpu=like_a_gpu, step_in_backward=False)
    steps = draw_samples(case, 8, size=12)
    assert_same_contents(merged(ranks(3, accumulate, case, steps, 4)), accumulate(case, steps, 4))


def test_a_pipeline_steps_the_waiting_gradients(ranks):
    case = Case(pipelined=True, step_in_backward=False)
    steps = draw_samples(case, 8)
    assert_same_run(ranks(2, run, case, steps), run(case, steps))


def train_partly_frozen(case):
    """The contents before, while and after table a is frozen."""
    trainer, steps, stages = Trainer(case), draw_samples(case, 9), []
    for first, change in [(0, "unfreeze"), (3, "freeze"), (6, "unfreeze")]:
        getattr(trainer.sparse, change)("a")
        trainer.train(steps[first : first + 3])
        stages.append(trainer.contents())
    return stages


@pytest.mark.parametrize(
    "options",
    [{}, {"step_in_backward": False}, {"fused": DECAY, "sequence": True}],
    ids=str,
)
def test_a_frozen_table_stands_still_beside_one_that_learns(ranks, options):
    case = Case((Spec("a", ("x", "y")), Spec("b", ("z",))), **options)
    stages = [merged(own) for own in zip(*ranks(2, train_partly_frozen, case), strict=True)]
    assert_same_contents({"a": stages[1]["a"]}, {"a": stages[0]["a"]}, tolerance=0)
    assert stages[1]["b"].keys() != stages[0]["b"].keys()
    assert stages[2]["a"].keys() != stages[1]["a"].keys()
    if "fused" not in options:
        assert_same_contents(stages[2], train_partly_frozen(case)[2])


def vectors_without_learning(after_sharding):
    sparse, ids = managed(Case()), torch.arange(10)
    sparse = Trainer(Case(), sparse if after_sharding else sparse.requires_grad_(False)).sparse
    if after_sharding:
        sparse.requires_grad_(False)
    output = sparse(ids_only(x=ids, y=ids, z=ids)).wait()["x"]
    (output * torch.ones((), requires_grad=True)).sum().backward()
    return output, sparse.read_vectors("a", ids)


@pytest.mark.parametrize("after_sharding", [False, True])
def test_requires_grad_false_stops_learning_and_not_admission(ranks, after_sharding):
    for before, (after, found) in ranks(2, vectors_without_learning, after_sharding):
        assert found.all() and torch.equal(after, before)


class PositionWeighted(Model):
    def __init__(self, sparse):
        super().__init__(sparse)
        self.positions = PositionWeightedModuleCollection(dict.fromkeys("xyz", 30))

    def forward(self, batch):
        features = batch.features.permute([batch.features.keys().index(key) for key in "xyz"])
        return loss_of(self.sparse(self.positions(features)), batch.scale)


def learn_position_weights(case):
    model = whole = PositionWeighted(managed(case))
    if dist.is_initialized():
        sharders = sharders_for(case)
        plan = ShardingPlan({"sparse": plan_for(case, model.sparse, sharders)})
        model = DistributedModelParallel(model, device=device(), plan=plan, sharders=sharders)
    optimizer = torch.optim.SGD((whole.positions if model is not whole else whole).parameters(), LR)
    if model is whole:
        whole.sparse.attach_optimizer(optimizer)
    for batch in batches_of(case, draw_samples(case, 4, longest=20)):
        optimizer.zero_grad()
        (model(batch)[0] / 4).backward()
        optimizer.step()
    return [weight.detach() for weight in whole.positions.parameters()]


def test_position_weights_train_when_sharded(ranks, like_a_gpu=False):
    case = Case(ROOMY[:2], weighted=True, optimizer="sgd", like_a_gpu=like_a_gpu)
    expected = learn_position_weights(case)
    assert all((weight - 1).abs().max() > 1e-3 for weight in expected)
    for weights in ranks(2, learn_position_weights, case):
        torch.testing.assert_close(weights, expected)


def train_with_accumulator(case, in_backward):
    options = {"lr": LR, "eps": EPS, "initial_accumulator_value": 0.5}
    sparse = managed(case)
    if in_backward and dist.is_initialized():
        apply_optimizer_in_backward(torch.optim.Adagrad, sparse.parameters(), options)
    trainer = Trainer(case, sparse)
    if not trainer.sharded:
        trainer.optimizer = torch.optim.Adagrad(sparse.parameters(), **options)
        sparse.attach_optimizer(trainer.optimizer)
    return trainer.train(draw_samples(case, 10)), trainer.contents(), None


@pytest.mark.parametrize(("like_a_gpu", "in_backward"), [(False, True), (True, False)])
def test_adagrads_initial_accumulator_is_that_of_every_new_row(ranks, like_a_gpu, in_backward):
    fused = {} if in_backward else {"initial_accumulator_value": 0.5}
    case = Case(optimizer="adagrad", fused=fused, like_a_gpu=like_a_gpu)
    arguments = train_with_accumulator, case, in_backward
    assert_same_run(ranks(2, *arguments), train_with_accumulator(*arguments[1:]))


def test_plain_collections_are_not_given_the_accumulator():
    sharders = sharding.default_sharders({"learning_rate": 1, "initial_accumulator_value": 0.5})
    plain = next(s for s in sharders if s.module_type is torchrec.EmbeddingBagCollection)
    assert plain.fused_params == {"learning_rate": 1}


def reads_alive_behind_a_loss():
    trainer = Trainer(Case())
    loss, _ = trainer.model(batches_of(Case(), draw_samples(Case(), 1))[0])
    loss.backward()
    gc.collect()
    return loss.grad_fn is not None and any(type(own) is Reads for own in gc.get_objects())


def test_a_loss_that_is_kept_does_not_keep_its_steps_rows(ranks):
    assert ranks(1, reads_alive_behind_a_loss) == [False]


def steps_counted(step_in_backward):
    """FBGEMM's count of steps, which Adam's bias correction and decay schedules go by."""
    trainer = Trainer(Case(Case().tables[:1], fused=DECAY, step_in_backward=step_in_backward))
    batches = batches_of(trainer.case, draw_samples(trainer.case, 3))
    for batch in batches:
        trainer.model(batch)[0].backward()
    trainer.optimizer.step()
    with torch.no_grad():
        trainer.model.eval()(batches[0])
    return [int(kernels.module.iter) for kernels in trainer.sparse._weights.kernels]


@pytest.mark.parametrize(("step_in_backward", "steps"), [(True, 3), (False, 1)])
def test_only_updates_count_as_steps_of_the_optimizer(ranks, step_in_backward, steps):
    assert ranks(2, steps_counted, step_in_backward) == [[steps]] * 2


def train_through_shared_memory(case):
    trainer, steps = Trainer(case), draw_samples(case, 8)
    results = trainer.train(steps[:4])
    trainer.model.share_memory()
    for value in trainer.model.state_dict().values():
        for shard in value.local_shards() if hasattr(value, "local_shards") else ():
            shard.tensor.share_memory_()
    return results + trainer.train(steps[4:]), trainer.contents(), None


@BOTH_PATHS
def test_tensors_may_move_to_shared_memory_between_steps(ranks, like_a_gpu):
    case = Case(like_a_gpu=like_a_gpu)
    expected = run(case, draw_samples(case, 8))
    assert_same_run(ranks(2, train_through_shared_memory, case), expected)


def decay_beside(busy_ids):
    tables = Spec("a", ("x",), rows=4000), Spec("b", ("y",)), Spec("c", ("z", "p"))
    sparse, ids = Trainer(Case(tables, fused=DECAY)).sparse, torch.arange(40)
    values, lengths = torch.cat([torch.arange(busy_ids), ids, ids]), [busy_ids, 40, 40, 0]
    lengths = torch.cat([torch.arange(2000) < own for own in lengths]).int()
    sparse(
        torchrec.KeyedJaggedTensor(list("xyzp"), values, lengths=lengths)
    ).values().sum().backward()
    return [sparse.read_vectors(name, ids)[0] for name in "bc"]


def test_a_tables_weight_decay_does_not_depend_on_how_busy_another_is(ranks):
    torch.testing.assert_close(ranks(1, decay_beside, 2000), ranks(1, decay_beside, 0))


def buffers_by_feature():
    tables = [Spec(name, tuple(f"{name}{n}" for n in range(5))) for name in "abc"]
    (kernels,) = Trainer(Case(tables, like_a_gpu=True)).sparse._weights.kernels
    found = {name for name, own in kernels.module.named_buffers() if own.shape in [(15,), (16,)]}
    return found - kernels._slots._values.keys()


def test_fbgemm_describes_its_features_in_no_tensor_that_slots_miss(ranks):
    """They make the first afresh, and only a call with variable batch sizes reads the second."""
    assert ranks(1, buffers_by_feature)[0] <= {"D_offsets", "feature_dims"}
