"""Any number of ranks, under any plan, gives the unsharded module's maps, outputs and losses."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torchrec
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import mc_modules as mc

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


@BOTH_PATHS
@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("pipelined", [False, True])
@pytest.mark.parametrize("sequence", [False, True])
def test_training_with_evictions(ranks, world_size, pipelined, sequence, like_a_gpu):
    case = Case(sequence=sequence, pipelined=pipelined, meta=pipelined, like_a_gpu=like_a_gpu)
    stats = check(ranks, world_size, replace(case, options=ALWAYS), draw_samples(case, 12))
    assert all(table.evictions > 20 for table in stats.values())


@BOTH_PATHS
@pytest.mark.parametrize("optimizer", ["sgd", "adagrad"])
@pytest.mark.parametrize("planned", [False, True])
def test_other_optimizers_and_the_default_planner(ranks, optimizer, planned, like_a_gpu):
    case = Case(optimizer=optimizer, planned=planned, meta=True, sequence=optimizer == "sgd")
    check(ranks, 2, replace(case, like_a_gpu=like_a_gpu), draw_samples(case, 10))


@BOTH_PATHS
@pytest.mark.parametrize(
    "shares", [None, [0, 0.2, 0.9], [0, 0, 0.5]], ids=["even", "uneven", "idle"]
)
@pytest.mark.parametrize(
    "case",
    [Case(MIXED), Case(MIXED, weighted=True, pipelined=True), Case(MIXED_SEQUENCES, sequence=True)],
    ids=["pooled", "weighted", "sequence"],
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


@BOTH_PATHS
@pytest.mark.parametrize(
    "case", [Case(MIXED[:4], weighted=True), Case(MIXED_SEQUENCES[:4], sequence=True)]
)
def test_variable_batch_per_feature_equals_the_batch_written_out(ranks, case, like_a_gpu):
    case = replace(case, like_a_gpu=like_a_gpu)
    for variable, plain in [variable_batch_outputs(case), *ranks(2, variable_batch_outputs, case)]:
        torch.testing.assert_close(variable, plain)


@st.composite
def tables(draw):
    specs = []
    for name in "abc"[: draw(st.integers(1, 3))]:
        features = draw(st.lists(st.sampled_from("xyz"), min_size=1, max_size=2, unique=True))
        specs.append(
            Spec(
                name,
                tuple(features),
                rows=draw(st.integers(16, 130)),
                partitions=draw(st.integers(1, 7)),
                mean=draw(st.booleans()),
            )
        )
    return specs


@settings(max_examples=12, phases=[Phase.generate])  # shrinking would restart ranks for minutes
@given(tables(), st.data())
def test_any_tables_plans_batches_and_save_point(ranks, tmp_path_factory, specs, data):
    options = {
        "eviction": data.draw(st.sampled_from(["frequency", "lru", "lfu", mc.TimeToLive(3)])),
        "admission": data.draw(
            st.sampled_from(["always", mc.AfterSightings(2), mc.WithProbability(0.7)])
        ),
        "read_only_features": data.draw(st.sampled_from([[], specs[0].features[:1]])),
    }
    case = Case(
        tuple(specs),
        sequence=data.draw(st.booleans()),
        weighted=data.draw(st.booleans()),
        optimizer=data.draw(st.sampled_from(["sgd", "adagrad", "rowwise"])),
        options=options,
    )
    steps = draw_samples(
        case, 8, size=data.draw(st.integers(1, 30)), seed=data.draw(st.integers(0, 99))
    )
    stop, folder = data.draw(st.integers(0, 7)), tmp_path_factory.mktemp("checkpoint")
    for part, files in ((steps[:stop], {"save": folder}), (steps[stop:], {"load": folder})):
        size, places = data.draw(st.integers(1, 4)), st.sampled_from(["rows", "rows", 0, 1, 3])
        placed = tuple(replace(spec, place=data.draw(places)) for spec in specs)
        leg = replace(
            case, tables=placed, pipelined=data.draw(st.booleans()), meta=data.draw(st.booleans())
        )
        leg = replace(leg, like_a_gpu=data.draw(st.booleans()))
        shares = [0, *sorted(data.draw(st.floats(0, 1)) for _ in range(size - 1))]
        actual = ranks(size, run, leg, part, shares, **files)
    assert_same_run(actual, run(case, steps))
