"""Unsharded tables, stores and the calls by id give on a GPU what they give on the CPU."""

from dataclasses import replace

import pytest
import torch
import torchrec

import mc_modules as mc

from ..models import (
    EXTREME_IDS,
    Case,
    Spec,
    Trainer,
    assert_same_contents,
    assert_same_run,
    batches_of,
    collection_of,
    draw_samples,
    features_of,
    ids_only,
    merged,
    run,
)
from ..ranks import device, using
from ..sharding.test_same_results import MIXED, MIXED_SEQUENCES

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_device=False)


@pytest.mark.parametrize(
    "case",
    [Case(MIXED, weighted=True), Case(MIXED_SEQUENCES, sequence=True, optimizer="adagrad")],
    ids=["pooled", "sequence"],
)
def test_unsharded_training(kind, case):
    steps = draw_samples(case, 6)
    steps[1] = []
    with using(kind):
        results, contents, stats = run(case, steps)
    expected = run(case, steps)
    assert_close(results, expected[0])
    assert_same_contents(contents, expected[1])
    assert stats == expected[2] and stats["a"].evictions


def test_many_features_with_variable_batches(kind):
    """The message of the check of their indices is longer than CUDA's assertions take."""
    keys = [f"f{i}" for i in range(90)]
    with using(kind):
        ids = torch.arange(90, device=device())
        features = torchrec.KeyedJaggedTensor(
            keys,
            ids,
            lengths=torch.ones_like(ids),
            stride_per_key_per_rank=[[1]] * 90,
            inverse_indices=(keys, ids.new_zeros(90, 2)),
        )
        sparse = Trainer(Case((Spec("a", tuple(keys), rows=400),))).sparse
        output = sparse(features).values()
        assert torch.equal(output, sparse.read_vectors("a", ids)[0].view(1, -1).expand(2, -1))


def train_and_edit(case):
    """Outputs in training and in evaluation, what the calls by id return, and the contents."""
    trainer, steps = Trainer(case), draw_samples(case, 10)
    sparse, ids = trainer.sparse, torch.tensor([*EXTREME_IDS, 5, 6, 5])
    results = trainer.train(steps[:8])
    answers = [sparse.write_vectors("a", ids[2:], torch.arange(20.0).view(5, 4))]
    answers += [sparse.read_vectors("a", own) for own in (ids, ids.to(device()), ids[:0])]
    answers += [sparse.usage("a", ids), sparse.remove("a", ids[:5])]
    answers += [sparse.expire("b", before=sparse.steps("b") - 4)]
    results += trainer.train(steps[8:])
    contents = trainer.contents()
    trainer.model.eval()
    results += trainer.train(steps[:1])
    sparse.close()
    return results, contents, answers


def with_a_store(case, folder):
    return replace(case, options={"store": str(folder)}) if folder else case


@pytest.mark.parametrize("sequence", [False, True])
def test_an_unsharded_table_with_a_store(kind, sequence, tmp_path):
    case = Case(sequence=sequence, weighted=True)
    with using(kind):
        results, contents, answers = train_and_edit(with_a_store(case, tmp_path / "device"))
    expected = train_and_edit(with_a_store(case, tmp_path / "host"))
    assert_close([results, answers], [expected[0], expected[2]])
    assert_same_contents(contents, expected[1])


@pytest.mark.parametrize("has_store", [False, True])
def test_sharded_calls_by_id_and_stores(gpus, has_store, tmp_path):
    case = Case(pipelined=has_store, weighted=True)
    actual = gpus(2, train_and_edit, with_a_store(case, has_store and tmp_path / "device"))
    expected = train_and_edit(with_a_store(case, has_store and tmp_path / "host"))
    assert_same_run(actual, expected)
    assert_close([answers for *_, answers in actual], [expected[2]] * len(actual))


def grow(case):
    small, large = (
        Trainer(case),
        Trainer(replace(case, tables=(replace(case.tables[0], rows=300),))),
    )
    small.train(draw_samples(case, 5))
    mc.resize(small.model, large.model)
    return large.contents()


def test_resizing(gpus, kind):
    case = Case(Case().tables[:1])
    with using(kind):
        unsharded = grow(case)
    for actual in (unsharded, merged(gpus(2, grow, case))):
        assert_same_contents(actual, grow(case))


def adopt_and_serve(case, folder):
    """The hashed model is unsharded."""
    torch.manual_seed(0)
    source = collection_of(case).to(device())
    optimizer = torch.optim.Adagrad(source.parameters())
    for state in optimizer.state.values():
        state["sum"].fill_(2)
    target, steps = Trainer(case), draw_samples(case, 4)
    for part in (steps[:1], steps[1:]):
        mc.adopt(source, target.sparse, [own.features for own in batches_of(case, part)])
    mc.serving.export(target.model, folder, dtype="int8")
    frozen = mc.serving.load(folder).module(frozen=True).to(device())
    return target.contents(), frozen(features_of(steps[0], "xyz").to(device())).values().cpu()


@pytest.mark.filterwarnings("ignore:.*no room")
def test_adopting_and_serving(gpus, kind, tmp_path):
    case = Case(optimizer="adagrad")
    contents, served = adopt_and_serve(case, tmp_path / "host")
    with using(kind):
        unsharded = [adopt_and_serve(case, tmp_path / "device")]
    for results in (unsharded, gpus(2, adopt_and_serve, case, tmp_path / "ranks")):
        assert_same_contents(merged([own for own, _ in results]), contents)
        torch.testing.assert_close(results[0][1], served)


def step_on_the_host():
    with pytest.raises(ValueError, match="the ids are on cpu and the table is on"):
        Trainer(Case()).sparse(ids_only(x=[1], y=[2], z=[3]).to(torch.device("cpu")))


def test_a_batch_on_another_device_is_refused(gpus):
    gpus(2, step_on_the_host)
