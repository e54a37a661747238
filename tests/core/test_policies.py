"""Which id each policy evicts and admits."""

import pytest
import torch

import mc_modules as mc
from mc_modules.core.state import COUNT_BITS, MAX_COUNT, STEP

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")


def step(id_map, *ids):
    """The ids that a training call evicts."""
    id_map(torch.tensor(ids, dtype=torch.int64))
    return sorted(id_map.last_changes().evicted_ids.tolist())


def has(id_map, *ids):
    return (id_map.find(torch.tensor(ids)) >= 0).tolist()


@pytest.mark.parametrize("first_step", [0, 2**31 - 3, 2**32 - 3])
@pytest.mark.parametrize(("eviction", "victims"), [("lru", [1]), ("lfu", [2]), ("none", [])])
def test_the_victim(eviction, victims, first_step):
    id_map = mc.IdMap(4, eviction=eviction, admission="always", hold_steps=1)
    id_map.clock[:, STEP] = first_step
    for ids in ([1, 1, 1], [2], [3], [3]):
        step(id_map, *ids)
    assert step(id_map, 4) == victims


@pytest.mark.parametrize("eviction", ["lru", "lfu"])
def test_a_table_of_one_bucket_is_the_textbook_cache(eviction):
    id_map, counts, last = mc.IdMap(21, eviction=eviction, admission="always", hold_steps=1), {}, {}
    for now, id_ in enumerate((torch.rand(2000, generator=torch.manual_seed(0)) ** 2 * 80).int()):
        victims, id_ = [], int(id_)
        if id_ not in counts and len(counts) == 20:
            victims = [min(counts, key=lambda i: (counts[i] * (eviction == "lfu"), last[i]))]
            del counts[victims[0]]
        counts[id_], last[id_] = counts.get(id_, 0) + 1, now
        assert step(id_map, id_) == victims


@pytest.mark.parametrize("eviction", ["lru", "lfu", mc.TimeToLive(5)])
def test_steps_past_32_bits_change_no_decision(eviction):
    early, late = (mc.IdMap(300, eviction=eviction, admission="always") for _ in range(2))
    late.clock[:, STEP] = 2**31 - 20
    for ids in (torch.rand(60, 50, generator=torch.manual_seed(0)) ** 2 * 2000).long():
        assert torch.equal(late(ids), early(ids))
    assert late.stats().evictions > 500


def test_the_default_keeps_popular_ids_through_a_scan():
    id_map, popular = mc.IdMap(1000), torch.arange(400)
    for _ in range(10):
        id_map(popular)
    for batch in torch.arange(10**6, 10**6 + 3000).split(100):
        id_map(batch)
    assert (id_map.find(popular) >= 0).all()


def test_the_default_lets_go_of_ids_that_stopped_coming():
    id_map, before, after = mc.IdMap(1000), torch.arange(800), torch.arange(800) + 10**6
    for ids in (before, after):
        for _ in range(60):
            for batch in ids.split(100):
                id_map(batch)
    assert (id_map.find(after) >= 0).float().mean() > 0.99


def test_the_default_remembers_the_count_of_an_evicted_id():
    id_map = mc.IdMap(2, admission="always", hold_steps=1)
    step(id_map, 1, 1, 1)
    assert step(id_map, 2) == [1]
    step(id_map, 1)
    assert id_map.uses[0] & MAX_COUNT == 4


def test_counts_saturate_without_touching_the_step():
    id_map = mc.IdMap(2)
    step(id_map, 1)
    id_map.uses[0] += MAX_COUNT - 2
    step(id_map, 1, 1, 1)
    assert id_map.uses[0] == 2 << COUNT_BITS | MAX_COUNT


def test_a_row_is_free_once_its_time_to_live_has_passed():
    id_map = mc.IdMap(2, eviction=mc.TimeToLive(4))
    step(id_map, 1)
    step(id_map, 1)
    assert [step(id_map, 2) for _ in range(4)] == [[], [], [], [1]]


def test_sightings_add_up_within_and_across_batches():
    id_map = mc.IdMap(100, admission=mc.AfterSightings(3))
    step(id_map, 1, 1, 1, 2, 2, 3)
    assert has(id_map, 1, 2, 3) == [True, False, False]
    step(id_map, 2, 3)
    assert has(id_map, 2, 3) == [True, False]


def test_ids_seen_once_are_not_admitted_however_many_they_are():
    id_map = mc.IdMap(1000, admission=mc.AfterSightings(2))
    for batch in torch.arange(200_000).split(1000):
        id_map(batch)
    assert id_map.stats().admissions <= 2  # two ids can share a fingerprint


def test_admission_by_chance_follows_from_seed_id_and_step():
    def admitted(ids, seed=0, steps=1, rows=40_000):
        id_map = mc.IdMap(rows, admission=mc.WithProbability(0.25), seed=seed)
        for _ in range(steps):
            id_map(ids)
        return set(id_map.items()[0].tolist())

    ids = torch.arange(20_000)
    first = admitted(ids)
    assert len(first) == pytest.approx(5000, rel=0.05)
    assert admitted(ids[:500].repeat(3), rows=999) == {id_ for id_ in first if id_ < 500}
    assert len(first & admitted(ids, seed=1)) == pytest.approx(1250, rel=0.1)
    assert len(admitted(ids, steps=2)) == pytest.approx(20_000 * (1 - 0.75**2), rel=0.05)


def contested(rows, **options):
    return mc.IdMap(rows + 1, admission="contested", hold_steps=1, **options)


def test_a_contender_takes_a_free_row_at_once_and_evicts_only_when_clearly_stronger():
    id_map = contested(20)
    id_map.clock[:, STEP] = 100  # so that the next step hardly speeds up the pace of ageing
    step(id_map, *list(range(20)) * 10)
    assert all(has(id_map, *range(20)))
    assert step(id_map, *[99] * 4) == []
    assert step(id_map, *[99] * 5) == []
    assert len(step(id_map, *[99] * 6)) == 1
    assert id_map.uses[id_map.find(torch.tensor(99))] & MAX_COUNT == 15
    assert (id_map.stats().fallback_reads, id_map.stats().overflows) == (9, 0)


@pytest.mark.parametrize("eviction", ["frequency", "lru", "lfu", mc.TimeToLive(1)], ids=str)
def test_an_idle_id_loses_a_contest_but_never_to_an_id_seen_once(eviction):
    id_map = contested(1, eviction=eviction)
    step(id_map, *[1] * 100)
    assert [step(id_map, id_) for id_ in range(1000, 1500)] == [[]] * 500
    assert [step(id_map, 2), step(id_map, 2)] == [[], [1]]
    assert step(id_map, 1) == [2]  # its count of 100 was remembered


def test_the_strongest_contenders_are_placed_first():
    for first in range(0, 400, 40):
        id_map, ids = contested(3), torch.arange(first, first + 40)
        id_map(torch.cat([ids, ids[:3].repeat(3), ids[3:9]]))
        assert sorted(id_map.items()[0].tolist()) == ids[:3].tolist()


def test_a_contested_table_follows_a_shift_of_popularity():
    id_map, before, after = contested(1000), torch.arange(950), torch.arange(800) + 10**6
    for ids in (before, after):
        for _ in range(60):
            for batch in ids.split(100):
                id_map(batch)
    assert (id_map.find(after) >= 0).float().mean() > 0.99
