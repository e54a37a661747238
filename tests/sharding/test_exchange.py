"""Requests take the cheaper of two forms, give the same sums either way, and carry failures."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_embedding_configs import SparseType
from torchrec.distributed import TrainPipelineSparseDist
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)

import sharding
from mc_modules.core.hashing import partition_of

from ..models import (
    Case,
    Model,
    Spec,
    Trainer,
    assert_same_run,
    batches_of,
    draw_samples,
    ids_only,
    maps_alone,
    paired,
    run,
    shard,
)
from ..ranks import device
from .test_same_results import MIXED, check


@pytest.mark.parametrize(("like_a_gpu", "weighted"), [(False, False), (False, True), (True, False)])
def test_long_bags_beside_short_ones_train_as_unsharded(ranks, like_a_gpu, weighted):
    options = {"read_only_features": ["y"]}
    case = Case(
        MIXED, weighted=weighted, like_a_gpu=like_a_gpu, options=options, pipelined=weighted
    )
    steps, long = draw_samples(case, 6), draw_samples(case, 6, longest=30, seed=1)
    for samples, others in zip(steps, long, strict=True):
        for sample, other in zip(samples[:6], others, strict=False):  # so that the ranks differ
            sample |= {"x": other["x"], "y": other["y"], "q": other["q"]}
    check(ranks, 3, case, steps, tolerance=1e-3)


@contextmanager
def counting_bytes():
    """The bytes that leave this rank. Any collective but an all-to-all fails the count."""
    sent, real, group = [], dist.all_to_all_single, dist.group.WORLD

    def counted(output, input, output_split_sizes=None, input_split_sizes=None, **options):
        splits = input_split_sizes or [len(input) // dist.get_world_size()] * dist.get_world_size()
        sent.append((sum(splits) - splits[dist.get_rank()]) * input.element_size())
        return real(output, input, output_split_sizes, input_split_sizes, **options)

    before = group._get_sequence_number_for_group()
    with mock.patch.object(dist, "all_to_all_single", counted):
        yield sent
    assert group._get_sequence_number_for_group() - before == len(sent) == 4


def traffic(bag, place, samples=512, dim=32):
    """The bytes that this rank sends in a step, and those that it causes in each bare form."""
    size, rank = dist.get_world_size(), dist.get_rank()
    trainer = Trainer(Case((Spec("a", ("x",), 4096, dim, 8, place),), optimizer="sgd"))
    draws = torch.rand(samples * bag, generator=torch.Generator().manual_seed(rank))
    ids = (3000**draws).long()
    features = torchrec.KeyedJaggedTensor(["x"], ids, lengths=torch.full((samples,), bag))
    trainer.sparse(features).wait()  # the ranks agree on how rows start in the first step
    with counting_bytes() as sent:
        trainer.sparse(features).wait().values().sum().backward()
    owners = partition_of(ids, 8) * size // 8 if place == "rows" else torch.full_like(ids, place)
    away = owners != rank
    parts = (torch.arange(len(ids)) // bag * size + owners)[away].unique()
    by_id = len(ids[away].unique()) * (8 + 8 * dim)
    return sum(sent), by_id, len(parts) * 8 * dim + 8 * int(away.sum())


@pytest.mark.filterwarnings("ignore:.*is full")
@pytest.mark.parametrize("world_size", [2, 4])
@pytest.mark.parametrize("bag", [1, 20])
def test_traffic_is_that_of_the_cheaper_form(ranks, world_size, bag):
    for place in ("rows", 1):
        sent, by_id, by_part = np.sum(ranks(world_size, traffic, bag, place), axis=0)
        assert min(by_id, by_part) <= sent <= 1.05 * min(by_id, by_part)


def train_quantised(case, options):
    """A run, and the types in which its values travelled."""
    codecs = get_qcomm_codecs_registry(QCommsConfig(**options), device=device())
    sharders = partial(sharding.default_sharders, qcomm_codecs_registry=codecs)
    with (
        mock.patch.object(sharding, "default_sharders", sharders),
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sending,
    ):
        results = run(case, draw_samples(case, 4))
    return results, {
        call.kwargs["input"].dtype for call in sending.call_args_list if "input" in call.kwargs
    }


@pytest.mark.parametrize(
    ("sequence", "options", "dtype", "tolerance"),
    [
        (True, {"forward_precision": CommType.FP16}, torch.float16, 1e-2),
        (False, {"forward_precision": CommType.INT8}, torch.uint8, 0.1),
        (True, {"forward_precision": CommType.INT8}, torch.uint8, 0.1),
    ],
    ids=["fp16 sequences", "int8, in rows of 32", "int8 sequences"],
)
def test_quantised_replies(ranks, sequence, options, dtype, tolerance):
    case = Case(Case().tables if sequence else MIXED[:3], sequence=sequence)
    results = ranks(2, train_quantised, case, options | {"backward_precision": CommType.FP16})
    assert_same_run([own for own, _ in results], run(case, draw_samples(case, 4)), tolerance)
    assert all(dtype in dtypes and torch.float32 not in dtypes for _, dtypes in results)


def output_dtypes():
    trainers = [
        Trainer(Case(sequence=sequence, fused={"output_dtype": SparseType.FP16}))
        for sequence in (False, True)
    ]
    steps = draw_samples(Case(), 2)
    return {v.dtype for trainer in trainers for v in trainer.train(steps)[-1][1].values()}


def test_outputs_have_the_dtype_that_fused_params_name(ranks):
    assert ranks(2, output_dtypes) == [{torch.float16}] * 2


def remapped(build, case):
    model = Model(build(case))
    sparse = shard(case, model).module.sparse if dist.is_initialized() else model.sparse
    results = []
    for batch in batches_of(case, draw_samples(case, 4, longest=20)):
        output = sparse(batch.features)
        output = output[1] if isinstance(output, tuple) else output
        output = output.wait() if dist.is_initialized() else output
        results.append({key: own.values() for key, own in output.to_dict().items()})
    return results


@pytest.mark.filterwarnings("ignore:.*is full")
@pytest.mark.parametrize("build", [paired, maps_alone])
def test_remapped_features_have_rows_of_the_whole_tables(ranks, build, like_a_gpu=False):
    case = Case(MIXED[:4], like_a_gpu=like_a_gpu)
    steps = zip(*ranks(3, remapped, build, case), strict=True)
    joined = [{key: torch.cat([own[key] for own in step]) for key in step[0]} for step in steps]
    torch.testing.assert_close(joined, remapped(build, case))


def edited_lengths():
    features = ids_only(x=[1, 2], y=[3, 4], z=[5, 6])
    features.length_per_key()
    features.lengths()[0] = 0
    return features


BAD = [
    (lambda: ids_only(x=[1], y=[2]), KeyError, "needs the feature 'z'"),
    (lambda: ids_only(x=[1.0], y=[2.0], z=[3.0]), TypeError, "must be integers"),
    (edited_lengths, ValueError, "lengths add up to 5"),
]


def train_past_bad_batches(case):
    trainer, steps, results = Trainer(case), draw_samples(case, 3), []
    for samples, (bad, kind, cause) in zip(steps, BAD, strict=True):
        features = bad() if dist.get_rank() == 1 else ids_only(x=[7], y=[8], z=[9])
        before = dist.group.WORLD._get_sequence_number_for_group()
        with pytest.raises(kind, match=f"Rank 1 has a bad batch.*{cause}"):
            trainer.sparse(features)
        assert dist.group.WORLD._get_sequence_number_for_group() - before == 2  # as for a good one
        results += trainer.train([samples])
    return results, trainer.contents(), None


def test_a_bad_batch_raises_on_every_rank_and_the_next_step_works(ranks, like_a_gpu=False):
    case = Case(like_a_gpu=like_a_gpu)
    assert_same_run(ranks(3, train_past_bad_batches, case), run(case, draw_samples(case, 3)))


def pipeline_past_a_bad_batch(case):
    trainer, batches = Trainer(case), batches_of(case, draw_samples(case, 5))
    bad = replace(batches[0], features=edited_lengths()) if dist.get_rank() else batches[0]
    pipeline = TrainPipelineSparseDist(trainer.model, trainer.optimizer, device())
    source, results, failures = iter([*batches[:2], bad, *batches[2:]]), [], 0
    while len(results) < len(batches):
        try:
            results.append(pipeline.progress(source))
        except ValueError:  # as the manual has it
            failures += 1
            if len(pipeline.contexts) > 1:
                pipeline.wait_sparse_data_dist(pipeline.contexts[1])
            pipeline.dequeue_batch()
    return results, trainer.contents(), failures


def test_a_pipeline_can_drop_a_bad_batch(ranks):
    results = ranks(2, pipeline_past_a_bad_batch, Case())
    assert [failures for *_, failures in results] == [1, 1]
    assert_same_run(results, run(Case(), draw_samples(Case(), 5)))
