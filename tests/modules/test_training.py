"""Unsharded collections train as one `nn.EmbeddingBag` with a row for every id would."""

import copy
from dataclasses import replace

import pytest
import torch
import torchrec
from torch import nn
from torchrec.optim import RowWiseAdagrad

import mc_modules as mc

from ..models import ALWAYS, Case, Spec, collection_of, draw_samples, features_of, ids_only, managed

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")

TINY = Case((Spec("a", ("x",), rows=5, partitions=1),), options=ALWAYS)
SHARED = (Spec("a", ("x", "y"), mean=True), Spec("b", ("z", "x"), rows=70))


class Oracle:
    """One row for each id ever seen, trained by its own optimizer, and reset when told."""

    def __init__(self, case, spec, make_optimizer):
        self.case, self.spec, self.row_of = case, spec, {}
        self.bag = nn.EmbeddingBag(2000, spec.dim, mode="sum")
        self.optimizer, self.used = make_optimizer(self.bag.parameters()), 0

    def admit(self, ids, vectors):
        for id_, vector in zip(ids.tolist(), vectors, strict=True):
            self.row_of[id_], self.used = self.used, self.used + 1
            self.bag.weight.data[self.row_of[id_]] = vector

    def __call__(self, bags):
        rows = torch.tensor([self.row_of[id_] for bag in bags for id_, _ in bag], dtype=torch.int64)
        if self.case.sequence:
            return self.bag.weight[rows]
        lengths = torch.tensor([len(bag) for bag in bags])
        weights = torch.tensor([w if self.case.weighted else 1.0 for bag in bags for _, w in bag])
        sums = self.bag(rows, lengths.cumsum(0) - lengths, weights)
        return sums / lengths.clamp(min=1)[:, None] if self.spec.mean else sums


@pytest.mark.parametrize(
    ("make_optimizer", "kind"),
    [
        (lambda p: torch.optim.SGD(p, 0.05), {"weighted": True}),
        (lambda p: torch.optim.SGD(p, 0.05, momentum=0.9), {"sequence": True}),
        (lambda p: torch.optim.Adagrad(p, 0.1, initial_accumulator_value=0.3), {}),
        (lambda p: torch.optim.Adam(p, 0.01), {"weighted": True}),
        (lambda p: RowWiseAdagrad(p, 0.1), {"sequence": True}),
    ],
    ids=["sgd", "momentum", "adagrad", "adam", "rowwise"],
)
def test_outputs_equal_an_unbounded_tables(make_optimizer, kind):
    case = Case(SHARED, options=ALWAYS, **kind)
    sparse, roomy = managed(case), replace(case, tables=[replace(s, rows=9999) for s in SHARED])
    untrained = managed(roomy)  # a new row's weights follow from the table's name and the id alone
    optimizer = make_optimizer(sparse.parameters())
    oracles = {spec.name: Oracle(case, spec, make_optimizer) for spec in SHARED}
    for step, samples in enumerate(draw_samples(case, 30, size=4)):
        features = features_of(samples, "xyzw" if step % 2 else "wzyx")
        output = sparse(features)
        untrained(features)
        for name, changes in sparse.last_changes().items():
            ids = changes.admitted_ids
            oracles[name].admit(ids, untrained.read_vectors(name, ids)[0])
        loss = 0
        for key, table in {"x@a": "a", "y": "a", "z": "b", "x@b": "b"}.items():
            ours = output[key].values() if case.sequence else output[key]
            theirs = oracles[table]([sample[key[0]] for sample in samples])
            torch.testing.assert_close(ours, theirs)
            loss = loss + (ours - 0.2).square().sum() + (theirs - 0.2).square().sum()
        loss.backward()
        for each in (optimizer, *(oracle.optimizer for oracle in oracles.values())):
            each.step()
            each.zero_grad()
    assert all(s.evictions > 20 and not s.fallback_reads for s in sparse.stats().values())


@pytest.mark.parametrize("sequence", [False, True])
def test_a_table_that_is_not_managed_gives_torchrecs_own_output(sequence):
    case = Case((Spec("a", ("x",)), Spec("p", ("y",), partitions=None, mean=True)), sequence)
    samples = draw_samples(case, 1)[0]
    ours = managed(case)(features_of(samples, "xy"))["y"]
    theirs = collection_of(case)(features_of([{"y": s["y"]} for s in samples], "xy"))["y"]
    assert torch.equal(*((ours.values(), theirs.values()) if sequence else (ours, theirs)))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.uint8, torch.uint64])
def test_other_integers_get_the_rows_of_int64(dtype):
    ids = torch.tensor([0, 5, 5, 100] + ([] if dtype == torch.uint8 else [-1, -77]))
    other = ids.view(dtype) if dtype == torch.uint64 else ids.to(dtype)
    assert torch.equal(mc.IdMap(50)(other), mc.IdMap(50)(ids))
    assert torch.equal(*(managed(TINY)(ids_only(x=x)).values() for x in (other, ids)))


def test_strided_tensors_equal_contiguous_ones():
    case = Case(weighted=True)
    plain = features_of(draw_samples(case, 1)[0], "xyz")
    parts = [
        t.repeat_interleave(2)[::2] for t in (plain.values(), plain.weights(), plain.lengths())
    ]
    strided = torchrec.KeyedJaggedTensor(plain.keys(), *parts)
    assert torch.equal(managed(case)(strided).values(), managed(case)(plain).values())


def test_fallback_rows_start_at_zero_count_in_a_mean_and_learn():
    case = Case((Spec("a", ("x",), mean=True, partitions=1),))
    sparse, both = managed(case), features_of([{"x": [(1, 1.0), (2, 1.0)]}], "x")
    own = sparse(ids_only(x=[1])).values()
    output = sparse.eval()(both).values()
    assert torch.equal(output, own / 2)
    output.sum().backward()
    torch.optim.SGD(sparse.parameters(), 1.0).step()
    vectors, found = sparse.read_vectors("a", torch.tensor([99]))
    assert (vectors.tolist(), found.tolist()) == ([[-0.5] * 4], [False])


def gradients_by_id(sparse):
    ids, rows = sparse.managed_collision_collection.managed_collision_modules["a"].id_map.items()
    gradients = sparse.embedding_bags["a"].weight.grad[rows, 0]
    return dict(zip(ids.tolist(), gradients.tolist(), strict=True))


def test_two_forwards_before_a_backward_keep_their_rows_in_a_full_table():
    sparse = managed(TINY)
    first = sparse(ids_only(x=[1, 2, 3, 4])).values()
    second = sparse(ids_only(x=[5, 6, 1])).values()
    (first.sum() + 10 * second.sum()).backward()
    assert gradients_by_id(sparse) == {1: 11, 2: 1, 3: 1, 4: 1}


@pytest.mark.parametrize("sparse_gradients", [False, True])
def test_an_accumulated_gradient_never_passes_to_a_rows_next_id(sparse_gradients):
    sparse = managed(TINY)
    sparse.embedding_bags["a"].sparse = sparse_gradients
    optimizer = torch.optim.Adagrad(sparse.parameters())  # noqa: F841 (it is found)
    for id_ in range(1, 11):
        (id_ * sparse(ids_only(x=[id_])).values().sum()).backward()
    weight = sparse.embedding_bags["a"].weight
    weight.grad = weight.grad.to_dense()
    assert gradients_by_id(sparse) == {id_: id_ for id_ in range(1, 5)}  # the others overflow


@pytest.mark.parametrize("sequence", [False, True])
def test_a_backward_after_its_rows_were_reused_raises(sequence):
    def three_forwards(**options):
        sparse = managed(replace(TINY, sequence=sequence, options=ALWAYS | options))
        outputs = [sparse(ids_only(x=ids)) for ids in ([1, 2, 3], [4], [5, 6])]
        return sparse, (outputs[0]["x"] if sequence else outputs[0]).values().sum()

    sparse, loss = three_forwards()
    with pytest.raises(RuntimeError, match=r"Table 'a'.*hold_steps"):
        loss.backward()
    assert all(parameter.grad is None for parameter in sparse.parameters())
    sparse, loss = three_forwards(hold_steps=3)
    loss.backward()
    assert next(sparse.parameters()).grad.sum() == 12


def test_training_mode_admits_without_grad_and_evaluation_changes_nothing():
    sparse = managed(TINY)
    with torch.no_grad():
        sparse(ids_only(x=[1, 2]))
    before = copy.deepcopy(sparse.state_dict())
    sparse.eval()(ids_only(x=[1, 3, 4]))
    torch.testing.assert_close(sparse.state_dict(), before, rtol=0, atol=0)
    stats = sparse.stats()["a"]
    assert (stats.occupancy, stats.lookups, stats.hits, stats.fallback_reads) == (2, 5, 1, 2)


def test_read_only_features_share_rows_and_admit_nobody():
    sparse = managed(Case((Spec("a", ("x", "y")),), options={"read_only_features": ["y"]}))
    output = sparse(ids_only(x=[1, 2], y=[2, 3]))
    assert torch.equal(output["y"], torch.stack([output["x"][1], torch.zeros(4)]))
    assert sorted(sparse.last_changes()["a"].admitted_ids.tolist()) == [1, 2]


def test_a_collection_built_on_meta_trains_once_materialised():
    sparse = managed(Case(), torch.device("meta"))
    features = ids_only(x=[1], y=[2], z=[3])
    with pytest.raises(RuntimeError, match="meta"):
        sparse(features)
    sparse.to_empty(device="cpu")
    assert torch.equal(sparse(features).values(), managed(Case())(features).values())
    assert not sparse.eval()(ids_only(x=[7], y=[8], z=[9])).values().any()
