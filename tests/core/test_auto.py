"""The default admission lets newcomers in where that pays, and protects trained ids elsewhere."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mc_modules as mc

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")


def evictions_of_regulars(rows, hot, regular, period, once, **options):
    """Some ids come in every step, and some in each period. From the fourth, many come once."""
    id_map, lost = mc.IdMap(rows, **options), 0
    for step in range(3 * period + 150):
        strangers = torch.arange(once * (step >= 3 * period)) + 10**6 * (step + 1)
        id_map(
            torch.cat(
                [-1 - torch.arange(hot), torch.arange(step % period, regular, period), strangers]
            )
        )
        lost += int((id_map.last_changes().evicted_ids < regular).sum())
    return lost


@pytest.mark.parametrize("eviction", ["frequency", "lfu"])
@pytest.mark.parametrize(
    "stream", [(100, 0, 60, 5, 40), (100, 20, 40, 20, 40), (1000, 300, 400, 50, 200)], ids=str
)
def test_regular_ids_keep_their_rows_among_ids_that_come_once(stream, eviction):
    assert evictions_of_regulars(*stream, eviction=eviction) == 0
    assert evictions_of_regulars(*stream, eviction=eviction, admission="always") > 50


def test_a_flood_of_strangers_alone_evicts_nobody():
    id_map, regulars = mc.IdMap(1000), torch.arange(900)
    for _ in range(3):
        id_map(regulars)
    for batch in torch.arange(10**6, 10**6 + 50_000).split(500):
        id_map(batch)
    assert (id_map.find(regulars) >= 0).all()


@pytest.mark.parametrize("sightings", [1, 3])
def test_regular_ids_win_rows_from_dead_ones_in_a_flood_that_overruns_the_history(sightings):
    id_map, regulars = mc.IdMap(500), torch.arange(200)
    for _ in range(sightings):
        id_map(-1 - torch.arange(2000))
    before = id_map.stats()
    for step in range(1500):  # ten tables' worth of strangers pass between an id's sightings
        id_map(torch.cat([regulars[step % 10 :: 10], torch.arange(480) + 1000 * (step + 1)]))
    assert (id_map.find(regulars) >= 0).sum() > 170
    assert (id_map.stats() - before).overflows == 0


def test_where_new_ids_come_back_each_gets_a_row_in_its_first_batch():
    hit_rates = {}
    for admission in ("auto", "always", "contested"):
        id_map = mc.IdMap(500, admission=admission)
        for step in range(300):  # each id comes in four steps, and never again
            id_map(torch.arange(40) + 10 * step)
        hit_rates[admission] = id_map.stats().hit_rate
    assert hit_rates["auto"] == hit_rates["always"] > hit_rates["contested"] + 0.15


def test_it_changes_sides_with_the_stream():
    id_map, fallbacks = mc.IdMap(500), []
    for phase, stride in enumerate((10, 40, 10)):  # at 40, no id comes twice
        for step in range(200):
            before = id_map.stats()
            id_map(torch.arange(40) + stride * step + 10**6 * phase)
        fallbacks.append((id_map.stats() - before).fallback_reads)
    assert fallbacks[0] == fallbacks[2] == 0
    assert fallbacks[1] > 35


@settings(max_examples=25)
@given(st.integers(40, 9000), st.integers(1, 500))
def test_while_there_is_room_every_id_gets_a_row_at_once(rows, batch_size):
    id_map, ids = mc.IdMap(rows), torch.arange(rows * 4 // 5) * 7919
    for batch in ids.split(max(batch_size, rows // 50)):
        id_map(batch)
    assert (id_map.stats().fallback_reads, id_map.stats().occupancy) == (0, len(ids))


@pytest.mark.parametrize("eviction", ["lru", mc.TimeToLive(3)], ids=str)
def test_an_eviction_by_age_admits_every_id(eviction):
    auto, always = (mc.IdMap(100, eviction=eviction, admission=a) for a in ("auto", "always"))
    for batch in torch.arange(1000).split(20):
        assert torch.equal(auto(batch), always(batch))


def test_a_resumed_map_decides_as_the_unbroken_one():
    batches = (torch.rand(80, 60, generator=torch.manual_seed(0)) ** 3 * 3000).long()
    unbroken, resumed = mc.IdMap(300, num_partitions=3), mc.IdMap(300, num_partitions=3)
    for batch in batches[:40]:
        unbroken(batch)
    resumed.load_state_dict(unbroken.state_dict())
    for batch in batches[40:]:
        assert torch.equal(resumed(batch), unbroken(batch))
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def balance_by_the_manual(batches, rows):
    """For one partition with room for every id, in real numbers."""
    counts, last, balance, rate = {}, {}, 0.0, 0.0
    for step, batch in enumerate(batches, 1):
        rate += (len(batch) - rate) / min(step, 64)
        distinct = set(batch)
        live = sum(step - last[id_] for id_ in distinct if id_ in last) / rows
        returns = sum(
            counts.get(id_, 0) < 2 <= counts.get(id_, 0) + batch.count(id_) for id_ in distinct
        )
        misses = len(distinct - last.keys())
        balance = min(balance, 0) * (1 - 1 / (4 * rows / rate + 1))
        balance += returns - misses * (1 / 8 + (live + misses / rows) / 3)
        counts |= {id_: counts.get(id_, 0) + batch.count(id_) for id_ in distinct}
        last |= dict.fromkeys(distinct, step)
    return balance


def test_the_balance_is_the_manuals():
    batches = (torch.rand(50, 40, generator=torch.manual_seed(0)) * 20_000).long()
    id_map = mc.IdMap(4000)
    for batch in batches:
        id_map(batch)
    wanted = balance_by_the_manual(batches.tolist(), 4000)
    assert int(id_map.uses[-1]) / 2**16 == pytest.approx(wanted, rel=0.001)
