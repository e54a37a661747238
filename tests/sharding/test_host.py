"""What a step asks of the host does not grow with the tables, also in a GPU's code."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torchrec
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen as Fbgemm,
)

from benchmarks import host

from ..backends.conftest import triton  # noqa: F401 (a fixture)
from ..backends.interpreter import interpreting
from ..models import ALWAYS, Case, Spec, Trainer, draw_samples, ids_only, paired
from .test_same_results import MIXED, MIXED_SEQUENCES, check

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")
READ_ONLY = {"read_only_features": ["y"]}


def test_a_further_table_adds_few_lines_to_a_sharded_step(ranks):
    assert max(ranks(2, host.lines_per_table, 4, 24)) <= 15


def lines_of_an_unsharded_step(count, options, set_to_none):
    tables = [Spec(f"t{index}", (f"t{index}",), rows=12, partitions=1) for index in range(count)]
    trainer = Trainer(Case(tables, options=ALWAYS, **options))

    def step(ids):
        trainer.optimizer.zero_grad(set_to_none)
        output = trainer.sparse(ids_only(**{spec.name: ids for spec in tables}))
        parts = output.values() if isinstance(output, dict) else [output]
        sum(own.values().sum() for own in parts).backward()
        trainer.optimizer.step()

    *earlier, last = torch.arange(32).split(4)
    for ids in earlier:
        step(ids)
    lines = host.lines_in(lambda: step(last))
    assert all(len(own.evicted_ids) == 4 for own in trainer.sparse.last_changes().values())
    return lines


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("options", [{"optimizer": "adam"}, {"sequence": True}], ids=str)
def test_and_to_an_unsharded_one(options, set_to_none):
    few, many = (lines_of_an_unsharded_step(n, options, set_to_none) for n in (2, 12))
    assert (many - few) / 10 <= 15


def counts():
    with interpreting():
        return (
            host.plain_counts(2),
            host.gpu_counts(1),
            host.gpu_counts(2),
            host.gpu_counts(2, True),
        )


@pytest.mark.usefixtures("triton")
def test_a_gpus_ops_and_syncs_are_few_and_the_same_for_any_number_of_tables(ranks):
    for plain, one, two, mixed in ranks(2, counts):
        assert one == two
        assert two["ops"] <= 2 * plain["ops"]
        assert mixed["syncs"] == two["syncs"] <= min(plain["syncs"], 12)


@pytest.mark.usefixtures("triton")
@pytest.mark.parametrize(
    ("case", "longest"),
    [
        (Case(MIXED[:2] + MIXED[4:], weighted=True, pipelined=True, options=READ_ONLY), 20),
        (Case(MIXED_SEQUENCES[:2], sequence=True, step_in_backward=False, optimizer="adagrad"), 3),
    ],
    ids=["pooled", "sequences"],
)
def test_all_that_a_gpu_runs_trains_as_unsharded(ranks, case, longest):
    """Few distinct ids keep the interpreter quick, and make the second step read trained rows."""
    steps = draw_samples(case, 1, size=4, vocabulary=12)
    steps += draw_samples(case, 1, size=4, vocabulary=20, longest=longest)
    check(ranks, 2, replace(case, backend="triton"), steps, tolerance=1e-3)


def floats_that_fbgemm_gives(optimizer):
    """For one busy feature beside many idle ones: those, and the floats that were asked for."""
    tables = [Spec(f"t{n}", (f"t{n}",), 4000, 4 + n % 2 * 4) for n in range(20)]
    case, sizes = Case(tables, optimizer=optimizer, like_a_gpu=True), [2000] + [2] * 19
    sparse = Trainer(case, paired(case)).sparse
    ids = torch.cat([torch.arange(size) for size in sizes])
    features = torchrec.KeyedJaggedTensor(
        [own.name for own in tables], ids, lengths=torch.tensor(sizes)
    )
    outputs, forward = [], Fbgemm.forward
    with mock.patch.object(
        Fbgemm, "forward", lambda *a: outputs.append(forward(*a)) or outputs[-1]
    ):
        sparse(features)[0].wait().values().sum().backward()
    return sum(own.numel() for own in outputs), sum(
        n * t.dim for n, t in zip(sizes, tables, strict=True)
    )


@pytest.mark.parametrize("optimizer", ["rowwise", "adagrad"])
def test_no_feature_is_padded_to_the_busiest(ranks, optimizer):
    ((given, asked),) = ranks(1, floats_that_fbgemm_gives, optimizer)
    assert asked <= given <= 1.25 * asked
