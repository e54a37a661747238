"""Any number of ranks, under any plan, gives the unsharded module's maps, outputs and losses.

`tests/devices/` calls many of the sharded tests again, on the kernels that a GPU takes.
"""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torchrec

from ..models import ALWAYS, Case, Spec, Trainer, assert_same_run, draw_samples, run
from ..ranks import device

MIXED = (
    Spec("a", ("x", "y"), mean=True),
    Spec("b", ("z", "x"), rows=51, dim=8, place=1),
    Spec("c", ("z",), rows=77, partitions=5),
    Spec("d", ("y",), rows=40, place=0, mean=True),
    Spec("plain", ("p",), rows=11, partitions=None),
    Spec("plain_whole", ("q",), rows=9, partitions=None, place=2),
)
MIXED_SEQUENCES = tuple(replace(spec, dim=4) for spec in MIXED)
BOTH_PATHS = pytest.mark.parametrize("like_a_gpu", [False, True], ids=["numba", "like a gpu"])


def check(ranks, world_size, case, steps, shares=None, tolerance=1e-4):
    expected = run(case, steps)
    actual = ranks(world_size, run, case, steps, shares)
    assert_same_run(actual, expected, tolerance)
    assert all(stats == expected[2] for _, _, stats in actual)
    return expected[2]


@pytest.mark.parametrize(
    ("world_size", "pipelined", "sequence", "like_a_gpu"),
    [
        (1, False, True, False),
        (2, True, False, False),
        (3, True, True, False),
        (3, False, False, True),
    ],
)
def test_training_with_evictions(ranks, world_size, pipelined, sequence, like_a_gpu):
    case = Case(sequence=sequence, pipelined=pipelined, meta=pipelined, like_a_gpu=like_a_gpu)
    stats = check(ranks, world_size, replace(case, options=ALWAYS), draw_samples(case, 12))
    assert all(table.evictions > 20 for table in stats.values())


@pytest.mark.parametrize(
    ("optimizer", "planned", "like_a_gpu"), [("sgd", False, False), ("adagrad", True, False)]
)
def test_other_optimizers_and_the_default_planner(ranks, optimizer, planned, like_a_gpu):
    case = Case(optimizer=optimizer, planned=planned, meta=True, sequence=optimizer == "sgd")
    check(ranks, 2, replace(case, like_a_gpu=like_a_gpu), draw_samples(case, 10))


@pytest.mark.parametrize(
    ("case", "shares", "like_a_gpu"),
    [
        (Case(MIXED), [0, 0, 0.5], False),
        (Case(MIXED), [0, 0.2, 0.9], True),
        (Case(MIXED, weighted=True, pipelined=True), [0, 0.2, 0.9], False),
        (Case(MIXED_SEQUENCES, sequence=True), [0, 0, 0.5], False),
    ],
    ids=["an idle rank", "uneven, like a gpu", "weighted", "sequences"],
)
def test_awkward_tables_and_batches(ranks, case, shares, like_a_gpu):
    case = replace(case, like_a_gpu=like_a_gpu)
    steps = draw_samples(case, 6)
    steps[1] = []
    steps[2] = [{feature: [] for feature in sample} for sample in steps[2]]
    steps[4] = draw_samples(case, 1, size=150, seed=1)[0]
    stats = check(ranks, 3, case, steps, shares)
    assert stats["d"].overflows > 0


@pytest.mark.parametrize("sequence", [False, True])
def test_half_precision_tables(ranks, sequence):
    tables = (
        Spec("a", ("x",), half=True),
        Spec("b", ("y",)),
        Spec("c", ("z",), half=True, place=0),
    )
    case = Case(tables, sequence=sequence, weighted=True, optimizer="sgd")
    check(ranks, 2, case, draw_samples(case, 12), tolerance=1e-2)


def variable_batch_outputs(case):
    """Outputs for one batch with a size for each feature, then for the same one written out."""
    shift = dist.get_rank() if dist.is_initialized() else 0
    bags = {"z": [[5], [], [6, 7]] + [[9]] * shift, "x": [[1, 2]], "y": [[3], [4, 1 + shift]]}
    inverse = {
        "x": [0] * (4 + shift),
        "y": [1, 0, 1, 1] + [0] * shift,
        "z": [2, 0, 1, 2] + [3] * shift,
    }

    def features(bags, **variable):
        flat = [bag for column in bags.values() for bag in column]
        values = torch.tensor([id_ for bag in flat for id_ in bag])
        lengths = torch.tensor([len(bag) for bag in flat])
        return torchrec.KeyedJaggedTensor(list(bags), values, values / 4, lengths, **variable).to(
            device()
        )

    variable = features(
        bags,
        stride_per_key_per_rank=[[len(column)] for column in bags.values()],
        inverse_indices=(list(inverse), torch.tensor(list(inverse.values()))),
    )
    results = []
    for batch in (variable, features({f: [bags[f][i] for i in inverse[f]] for f in bags})):
        trainer = Trainer(case)
        for _ in range(2):
            trainer.optimizer.zero_grad()
            output = trainer.sparse(batch)
            output = output.wait() if trainer.sharded else output
            values = [s.values() for s in output.values()] if case.sequence else [output.values()]
            sum((v**2).sum() for v in values).backward()
            trainer.optimizer.step()
        results.append([v.detach() for v in values])
        if case.sequence:
            results[-1] += [t for s in output.values() for t in (s.lengths(), s.weights())]
    return results


@pytest.mark.parametrize(
    "case", [Case(MIXED[:4], weighted=True), Case(MIXED_SEQUENCES[:4], sequence=True)]
)
def test_variable_batch_per_feature_equals_the_batch_written_out(ranks, case, like_a_gpu=False):
    case = replace(case, like_a_gpu=like_a_gpu)
    for variable, plain in [variable_batch_outputs(case), *ranks(2, variable_batch_outputs, case)]:
        torch.testing.assert_close(variable, plain)
