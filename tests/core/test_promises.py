"""Holds the map to its promises, against a plain dict."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mc_modules as mc

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")

EXTREMES = [0, -1, 1, -(2**63), 2**63 - 1, 2**32, -(2**32)]
options = st.fixed_dictionaries(
    {
        "eviction": st.sampled_from(["frequency", "lru", "lfu", "none", mc.TimeToLive(4)]),
        "admission": st.sampled_from(["always", mc.AfterSightings(2), mc.WithProbability(0.6)]),
        "hold_steps": st.integers(1, 3),
    }
)
layouts = st.sampled_from([(2, 1), (7, 3), (20, 1), (33, 1), (34, 1), (100, 1), (150, 4), (300, 2)])


def draw_batches(seed, rows, steps=12):
    generator = torch.Generator().manual_seed(seed)
    others = torch.randint(-(2**63), 2**63 - 1, (3 * rows,), generator=generator)
    pool = torch.cat([torch.tensor(EXTREMES), others])
    sizes = torch.randint(0, 3 * rows // 2, (steps,), generator=generator).tolist()
    return [pool[(torch.rand(n, generator=generator) ** 2 * len(pool)).long()] for n in sizes]


def same_state(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


@settings(max_examples=80)
@given(layouts, options, st.integers(0, 2**32))
def test_agrees_with_a_dict(layout, options, seed):
    rows, partitions = layout
    id_map = mc.IdMap(rows, num_partitions=partitions, **options)
    fallback_rows = set(copy.deepcopy(id_map).eval()(torch.arange(500)).tolist())
    assert len(fallback_rows) == partitions
    row_of, last_used, totals = {}, {}, [0] * 5
    for step, batch in enumerate(draw_batches(seed, rows)):
        ids, before = batch.tolist(), dict(row_of)
        given_rows = id_map(batch).tolist()
        owner_of = {row: id_ for id_, row in row_of.items()}
        last_used.update(dict.fromkeys(ids, step))
        evicted = []
        for id_, row in zip(ids, given_rows, strict=True):
            assert 0 <= row < rows
            if id_ in row_of:
                assert row == row_of[id_]
            elif row not in fallback_rows:
                if row in owner_of:
                    assert step - last_used[owner_of[row]] >= options["hold_steps"]
                    evicted.append(owner_of[row])
                    del row_of[owner_of[row]]
                row_of[id_], owner_of[row] = row, id_
        assert id_map.find(torch.tensor(list(last_used), dtype=torch.int64)).tolist() == [
            row_of.get(id_, -1) for id_ in last_used
        ]
        assert all(
            (row in fallback_rows) == (i not in row_of)
            for i, row in zip(ids, given_rows, strict=True)
        )
        changes = id_map.last_changes()
        assert sorted(changes.evicted_ids.tolist()) == sorted(evicted)
        assert sorted(changes.admitted_ids.tolist()) == sorted(row_of.keys() - before.keys())
        assert changes.admitted_rows.tolist() == [row_of[i] for i in changes.admitted_ids.tolist()]
        assert changes.evicted_rows.tolist() == [before[i] for i in changes.evicted_ids.tolist()]
        counts = (
            len(ids),
            sum(id_ in before for id_ in ids),
            len(row_of.keys() - before.keys()),
            len(evicted),
            sum(row in fallback_rows for row in given_rows),
        )
        totals = [total + count for total, count in zip(totals, counts, strict=True)]
    stats = id_map.stats()
    assert [
        stats.lookups,
        stats.hits,
        stats.admissions,
        stats.evictions,
        stats.fallback_reads,
    ] == totals
    assert (stats.occupancy, stats.capacity) == (len(row_of), rows - partitions)
    assert dict(zip(*(t.tolist() for t in id_map.items()), strict=True)) == row_of
    if options["admission"] == "always":
        assert (stats.fallback_reads > 0) == (stats.overflows > 0)


@settings(max_examples=25)
@given(layouts, options, st.integers(0, 2**32))
def test_order_within_a_batch_and_reads_between_batches_change_nothing(layout, options, seed):
    plain, disturbed = (mc.IdMap(layout[0], num_partitions=layout[1], **options) for _ in range(2))
    for batch in draw_batches(seed, layout[0]):
        order = torch.randperm(len(batch), generator=torch.Generator().manual_seed(seed))
        assert torch.equal(plain(batch)[order], disturbed.train()(batch[order]))
        disturbed.eval()(torch.cat([batch, batch + 1]))
        disturbed.find(batch)
        assert same_state(plain.state_dict(), disturbed.state_dict())


@pytest.mark.parametrize("threads", [2, 7])
def test_thread_count_changes_nothing(threads):
    results, original = [], torch.get_num_threads()
    try:
        for count in (1, threads):
            torch.set_num_threads(count)
            id_map = mc.IdMap(50_000)
            rows = [id_map(batch) for batch in draw_batches(0, 50_000)]
            results.append((torch.cat([*rows, *id_map.last_changes()]), id_map))
    finally:
        torch.set_num_threads(original)
    (rows, one), (other_rows, many) = results
    assert torch.equal(rows, other_rows)
    assert same_state(one.state_dict(), many.state_dict())
    assert one.stats() == many.stats()
    assert one.stats().evictions > 0


@pytest.mark.parametrize("rows", [1000, 5001, 100_000])
@pytest.mark.parametrize("stride", [1, 24, 2**32])
def test_a_table_ninety_percent_full_has_room_for_almost_everybody(rows, stride):
    id_map, ids = mc.IdMap(rows), torch.arange(rows * 9 // 10) * stride
    for batch in ids.split(rows // 7):
        id_map(batch)
    assert (id_map.find(ids) < 0).sum() <= rows // 10_000


def test_much_repeated_new_ids_get_one_row_each():
    ids = torch.arange(3).repeat(20_000)
    id_map = mc.IdMap(100)
    assert torch.equal(id_map(ids), id_map.find(torch.arange(3)).repeat(20_000))
    assert id_map.stats().admissions == 3
