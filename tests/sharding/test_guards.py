"""Unusual ways to run a sharded collection work, or are refused on every rank."""

import inspect
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from torchrec.distributed import TrainPipelineSparseDist

import mc_modules as mc

from ..models import (
    ALWAYS,
    CPU,
    Case,
    Model,
    Spec,
    Trainer,
    assert_same_run,
    batches_of,
    draw_samples,
    ids_only,
    managed,
    run,
)

CASE = Case((Spec("a", ("x", "y")), Spec("b", ("z",), rows=50, place=1, mean=True)))
STEPS = draw_samples(CASE, 6)


def train_freeing_inputs(case):
    trainer, source = Trainer(case), iter(batches_of(case, STEPS))
    pipeline = TrainPipelineSparseDist(
        trainer.model, trainer.optimizer, CPU, clear_data_dist_inputs=True
    )
    return [pipeline.progress(source) for _ in STEPS], trainer.contents(), None


@pytest.mark.skipif(
    "clear_data_dist_inputs" not in inspect.signature(TrainPipelineSparseDist.__init__).parameters,
    reason="this TorchRec's pipeline cannot free its inputs",
)
@pytest.mark.parametrize("kind", [{"weighted": True}, {"sequence": True}], ids=str)
def test_a_pipeline_may_free_what_it_has_sent(ranks, kind):
    case = replace(CASE, **kind)
    assert_same_run(ranks(2, train_freeing_inputs, case), run(case, STEPS))


def train_compiled():
    trainer = Trainer(CASE)
    trainer.model.compile(backend="aot_eager")
    return trainer.train(STEPS), trainer.contents(), None


def test_a_compiled_model_trains_alike(ranks):
    assert_same_run(ranks(2, train_compiled), run(CASE, STEPS))


def misuse():
    unsharded = managed(Case((Spec("a", ("x",), rows=20, partitions=2),), options=ALWAYS))
    sparse = Trainer(Case((Spec("a", ("x",), rows=20, partitions=2),)), unsharded).sparse
    maps, features = sparse.managed_collision_collection, ids_only(x=range(18))
    for stale in (unsharded.stats, lambda: unsharded.remove("a", features.values())):
        with pytest.raises(RuntimeError, match="it is the sharded copy that trains"):
            stale()
    with pytest.raises(RuntimeError, match="holds a part of it"):
        maps.managed_collision_modules["a"](features.to_dict())

    pending = sparse(features).wait().values().sum()
    for start in (100, 200, 300):
        maps(ids_only(x=range(start, start + 18))).wait()
    with pytest.raises(RuntimeError, match="hold_steps"):
        pending.backward()

    on_one_rank = Trainer(Case((Spec("a", ("x",), place=0),))).sparse
    output = checkpoint(lambda: on_one_rank(features).wait().values().square(), use_reentrant=False)
    with pytest.raises(RuntimeError, match="activation checkpointing"):
        output.sum().backward()

    model = fully_shard(
        Model(managed(CASE)), mesh=init_device_mesh("cpu", (dist.get_world_size(),))
    )
    with pytest.raises(RuntimeError, match="unsharded under FSDP"):
        model(batches_of(CASE, STEPS)[0])

    received = functional.all_to_all_single(torch.arange(8), None, None, dist.group.WORLD)
    return mc.IdMap(100)(received).tolist(), mc.IdMap(100)(received.wait()).tolist()


def test_misuse_is_refused_on_every_rank(ranks):
    assert all(lazy == plain for lazy, plain in ranks(2, misuse))
