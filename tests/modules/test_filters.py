"""Threshold filters admit the ids that they admit in TorchRec."""

import copy
import pickle
import random
from functools import partial

import pytest
import torch
import torchrec
from torchrec.modules import mc_modules as theirs

import mc_modules as mc
from mc_modules.core.policies import DRAWS
from mc_modules.filters import admission_for

from ..models import CPU, Case, assert_same_run, draw_samples, ids_only, managed, run

sampled = partial(theirs.probabilistic_threshold_filter, per_id_probability=0.01)


def jagged(ids):
    return {"x": torchrec.JaggedTensor(ids, lengths=torch.tensor([len(ids)]))}


def module_with(function, interval=1, home=mc, rows=4096, **options):
    policy = home.LFU_EvictionPolicy(function)
    return home.MCHManagedCollisionModule(rows, CPU, policy, interval, **options)


def held(module):
    if isinstance(module, mc.ManagedCollisionModule):
        return set(module.id_map.items()[0].tolist())
    return set(module._mch_sorted_raw_ids.tolist()) - {2**63 - 1}


@pytest.mark.parametrize(
    "function",
    [
        lambda counts: (counts > 10, 10),
        lambda counts: (counts >= 1, 1),
        lambda counts: (counts < 0, 0),
        lambda counts: (counts > 300, 300),
        lambda counts: (counts > 5000, 5000),
        lambda counts: ((counts > 2) & (counts < 12), None),
        lambda counts: ((counts % 2 == 0) & (counts < 1000), None),
        lambda counts: (counts.float().log2() > 3, 3),
    ],
)
def test_a_filter_of_an_ids_own_count_admits_what_torchrec_admits(function):
    counts = torch.tensor([*range(1, 15), 300, 301, 5000, 5001])
    ours, reference = module_with(function), module_with(function, home=theirs)
    for shift in (0, 0, 3):  # counts do not add up over intervals
        features = jagged(torch.arange(len(counts)).roll(shift).repeat_interleave(counts))
        ours(features), reference(features)
        assert held(ours) == held(reference)


@pytest.mark.parametrize(("threshold", "interval"), [(2, 2), (4, 3), (10, 7)])
def test_a_threshold_admits_in_each_interval_what_torchrec_admits(threshold, interval):
    ours, reference = (
        module_with(lambda counts: (counts > threshold, threshold), interval, home)
        for home in (mc, theirs)
    )
    draw = torch.manual_seed(0)
    for _ in range(6):
        for ids in (torch.rand(interval, 100, generator=draw) ** 2 * 300).long():
            ours = pickle.loads(pickle.dumps(ours))
            ours(jagged(ids)), reference(jagged(ids))
        assert held(ours) == held(reference) != set()


def test_sightings_without_an_interval_add_up_also_in_an_old_pickle():
    rule = mc.AfterSightings(9)
    del vars(rule)["interval"]
    id_map = pickle.loads(pickle.dumps(mc.IdMap(64, admission=rule)))
    rows = [int(id_map(torch.tensor([5]))) for _ in range(9)]
    assert rows[:8] == [63] * 8 and rows[8] != 63


@pytest.mark.parametrize(
    "function",
    [
        lambda counts: (counts > 300, 300),
        lambda counts: ((counts > 2) & (counts < 12), None),
        lambda counts: (torch.rand(len(counts)) < counts / 8, None),
    ],
)
def test_a_filter_that_cannot_be_counted_over_steps_is_refused(function):
    with pytest.raises(ValueError, match=r"eviction_interval=4.*eviction_interval=1"):
        module_with(function, 4)


@pytest.mark.parametrize("function", [theirs.average_threshold_filter, lambda c: (c > 300, 0)])
def test_our_admission_takes_the_place_of_any_filter(function):
    module = module_with(function, 4, admission=mc.AfterSightings(2))
    module(jagged(torch.tensor([1, 2, 2])))
    assert held(module) == {2}


@pytest.mark.parametrize("function", [sampled, lambda counts: sampled(counts)])
@pytest.mark.parametrize(("each", "steps", "interval"), [(1, 1, 1), (70, 1, 1), (10, 7, 5)])
def test_the_probabilistic_filter_gives_each_sighting_its_chance(function, each, steps, interval):
    module, chance = module_with(function, interval, rows=20_000), 1 - 0.99 ** (each * steps)
    for _ in range(steps):
        module(jagged(torch.arange(4000).repeat(each)))
    assert abs(len(held(module)) - 4000 * chance) < 4 * (4000 * chance * (1 - chance)) ** 0.5


@pytest.mark.parametrize(
    "draw",
    [
        lambda c: torch.rand(len(c)) < c / 8,
        lambda c: torch.rand_like(c.float()) >= 1 - c / 8,
        lambda c: torch.empty(len(c)).uniform_(0, 8) < c,
        lambda c: torch.bernoulli((c / 8).clamp(max=1)).bool(),
        lambda c: torch.randint(8, c.shape) < c,
        lambda c: torch.randint_like(c, 1, 9) <= c,
    ],
)
def test_a_random_filters_chances_are_found_exactly(draw):
    before = torch.get_rng_state()
    rule = admission_for(lambda counts: (draw(counts), None), 1)
    assert rule.counts.tolist() == list(range(1, 9))
    assert (rule.chances / DRAWS).tolist() == [count / 8 for count in range(1, 9)]
    assert torch.equal(torch.get_rng_state(), before)


def test_a_flat_chance_is_drawn_once_an_interval():
    module, sizes = module_with(lambda c: (torch.rand(len(c)) < 0.25, 0), 3, rows=20_000), []
    for _ in range(4):
        module(jagged(torch.arange(4000)))
        sizes.append(len(held(module)))
    assert sizes[0] == sizes[2] == pytest.approx(1000, rel=0.1)
    assert sizes[3] == pytest.approx(1750, rel=0.1)


def test_with_probability_still_draws_once_a_step():
    module = mc.ManagedCollisionModule(9000, admission=mc.WithProbability(0.25))
    module(jagged(torch.arange(4000).repeat(20)))
    assert len(held(module)) == pytest.approx(1000, rel=0.1)


@pytest.mark.parametrize(
    "function",
    [
        theirs.dynamic_threshold_filter,
        theirs.average_threshold_filter,
        lambda counts: theirs.dynamic_threshold_filter(counts, threshold_skew_multiplier=0.75),
        lambda counts: (counts >= counts.median(), None),
        lambda counts: (counts == counts.max(), None),
        lambda counts: (counts.argsort(descending=True).argsort() < 100, None),
        lambda counts: (torch.rand(len(counts)) < counts / counts.sum(), None),
    ],
)
def test_a_filter_that_compares_ids_is_refused_with_the_nearest_policies(function):
    with pytest.raises(ValueError, match=r"compares an id.*contested.*AfterSightings"):
        module_with(function)
    with pytest.raises(ValueError, match="compares an id"):
        mc.MCHManagedCollisionModule(9, CPU, theirs.LFU_EvictionPolicy(function), 1)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda c: (torch.tensor([random.random() < 0.5 for _ in range(len(c))]), 0), "random"),
        (lambda c: ((torch.rand(len(c)) < 0.5) & (torch.rand(len(c)) < 0.5), 0), "random"),
        (lambda c: ((torch.rand(len(c)) - 0.5).abs() < 0.1, 0), "random"),
        (lambda c: c > 10, "must return"),
        (lambda c: (c, 10), "must return"),
    ],
)
def test_a_filter_that_cannot_be_followed_is_refused(function, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        module_with(function)


def test_draws_follow_the_seed_but_not_the_order_and_survive_pickling():
    ids = torch.arange(300).repeat(30)
    with torch.device("meta"):
        first = module_with(lambda counts: sampled(counts))
    first(jagged(ids))
    pickled = pickle.dumps(first)
    assert b"ByCount" not in pickled and b"core.policies" not in pickled
    twins = [pickle.loads(pickled), copy.deepcopy(first), module_with(sampled)]
    twins[2].load_state_dict(first.state_dict())
    first(jagged(ids))
    for twin in twins:
        twin(jagged(ids[torch.randperm(len(ids))]))
        torch.testing.assert_close(twin.state_dict(), first.state_dict())
    other = module_with(sampled, seed=1)
    other(jagged(ids)), other(jagged(ids))
    assert held(other) != held(first)


def test_read_only_features_do_not_count_and_written_ids_skip_the_filter():
    rule = admission_for(lambda counts: (counts > 2, 2), 1)
    sparse = managed(Case(options={"admission": rule, "read_only_features": ["y"]}))
    sparse(ids_only(x=[1, 1, 2, 2, 2], y=[1] * 5, z=[0] * 5))
    assert sparse.read_vectors("a", torch.tensor([1, 2]))[1].tolist() == [False, True]
    assert sparse.write_vectors("a", torch.tensor([9]), torch.ones(1, 4)).all()


@pytest.mark.parametrize(
    ("function", "interval"),
    [(lambda c: (torch.rand(len(c)) < (c - 0.5) / 3, None), 1), (lambda c: (c > 1, 1), 2)],
)
def test_ranks_admit_what_one_process_admits(ranks, function, interval):
    rule = admission_for(function, interval)
    case = Case(options={"admission": rule})
    steps = draw_samples(case, 6, vocabulary=60)
    expected = run(case, steps)
    assert min(expected[2]["a"].admissions, expected[2]["a"].fallback_reads) > 10
    assert_same_run(ranks(2, run, case, steps), expected)
