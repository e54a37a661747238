"""Every back end gives the rows, the logs and the state that the Numba kernels give."""

import pytest
import torch

import mc_modules as mc
from mc_modules.core.hashing import id_hash, partition_of
from mc_modules.core.jobs import BEGIN, LOGGED
from mc_modules.core.policies import DRAWS, ByCount
from mc_modules.core.state import COUNT_BITS, MAX_COUNT, STEP

from .conftest import on_every_target
from .twins import Twins, random_ids, remap, skewed_batches

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")

BY_COUNT = ByCount(torch.tensor([1, 2]), torch.tensor([DRAWS // 2, DRAWS]))


@on_every_target(
    ("eviction", "admission"),
    [("frequency", "auto"), ("lru", mc.AfterSightings(2)), ("lfu", mc.WithProbability(0.6))],
    compiled_only=[
        ("frequency", "always"),
        ("frequency", mc.AfterSightings(2)),
        ("frequency", mc.WithProbability(0.6)),
        ("lru", "always"),
        ("lfu", BY_COUNT),
        (mc.TimeToLive(8), "always"),
    ],
)
def test_a_full_table_evicts_alike(target, eviction, admission):
    batches = skewed_batches(6000, 70, 102)
    twins = Twins(target).add(1001, eviction=eviction, admission=admission, seed=-5)
    twins.prepare(batches[:100])
    for batch in batches[100:]:
        twins.step(batch)
    assert twins.stats().evictions > 10
    assert twins.stats().hits > 10


@on_every_target(("rows", "partitions"), [(7, 3), (34, 1)], [(2, 1), (20, 1), (33, 1)])
def test_partitions_narrower_than_two_buckets_fill_evict_and_overflow(target, rows, partitions):
    twins = Twins(target).add(rows, partitions, hold_steps=1, admission="always")
    known = random_ids(max(rows - partitions - 2, 0))
    twins.prepare([known]).step(torch.cat([known[3:], random_ids(9, seed=1).repeat(2)]))
    twins.step(random_ids(3, seed=2))
    twins.step(known, training=False)
    assert twins.stats().evictions > 0
    assert twins.stats().overflows > 0


@on_every_target(
    ("eviction", "rows", "partitions"), [("lfu", 36, 3)], [("frequency", 300, 2), ("lru", 100, 1)]
)
def test_contests_end_alike(target, eviction, rows, partitions):
    batches = skewed_batches(4 * rows, 40, 40)
    twins = Twins(target).add(rows, partitions, eviction=eviction, admission="contested")
    twins.prepare(batches[:38]).add(40).add(30, admission="contested")
    for step, batch in enumerate(batches[38:]):
        burst = random_ids(8, seed=step + 1).repeat_interleave(torch.arange(8) ** 2 + 1)
        twins.step(torch.cat([batch, burst]), batch[:9], batch[:20])
    assert min(twins.stats().evictions, twins.stats().fallback_reads) > 10


@on_every_target(["partitions"], [[1]], compiled_only=[[3]])
def test_balances_that_change_sides_decide_alike(target, partitions):
    twins, sides = Twins(target).add(40 * partitions, partitions), set()
    regulars = [torch.arange(8 * partitions) + 2 * partitions * step for step in range(33)]
    twins.prepare(regulars[:30])
    # Ids that come four times, and then a flood that does not return.
    for ids in regulars[30:] + [random_ids(50 * partitions, step) for step in range(33, 36)]:
        twins.step(ids)
        sides.update((twins.references[0].uses[39::40] > 0).tolist())
    assert sides == {False, True}


def test_an_empty_table_fills_from_several_blocks_of_repeated_ids(target):
    twins = Twins(target).add(4200, 2)
    for batch in skewed_batches(150, 300, 2):
        twins.step(batch)
    assert twins.stats().admissions == twins.stats().occupancy > 100


def test_without_eviction_a_table_overflows_and_warns(target):
    twins = Twins(target).add(200, eviction="none").prepare([random_ids(190)])
    with pytest.warns(RuntimeWarning, match="is full"):
        twins.step(random_ids(60, seed=1))
        assert twins.stats().overflows > 50
        assert twins.stats().evictions == 0
        twins.tested[0](random_ids(1).to(target.device))  # a GPU tells a call later
    assert twins.tested[0].activity.warned


def test_a_full_history_forgets_the_same_ids(target):
    twins = Twins(target).add(50, admission=mc.AfterSightings(3)).prepare([random_ids(500)])
    assert twins.references[0].history.all()
    twins.step(torch.cat([random_ids(500)[-12:].repeat(2), random_ids(12, seed=1)]))
    assert twins.stats().fallback_reads > 12


def test_one_call_serves_maps_of_different_sizes_policies_and_shares(target):
    batches, nothing = skewed_batches(400, 12, 22), random_ids(0)
    twins = Twins(target).add(50).add(4100, 2, eviction="lfu")
    twins.add(64, eviction="lru").prepare(batches[:20]).add(9, 2).add(300, seed=3)
    twins.step(nothing, batches[0].repeat(12), batches[20], nothing, batches[0])
    twins.step(batches[1], batches[0], batches[21], batches[0][:3], nothing)
    twins.step(nothing, batches[1].repeat(12), batches[2], batches[0], nothing, training=False)
    assert twins.stats(2).evictions > 0


@pytest.mark.parametrize("training", [True, False])
def test_an_empty_batch_only_advances_the_clock(target, training):
    twins = Twins(target).add(100, 2).prepare([random_ids(50)])
    assert twins.step(random_ids(0), training=training).shape == (0,)
    assert twins.tested[0].clock[:, STEP].tolist() == [1 + training] * 2


def test_uncounted_ids_hold_their_rows_and_are_not_admitted(target):
    known, new = random_ids(40), random_ids(20, seed=1)
    twins = Twins(target).add(1000).prepare([known])
    ids = torch.cat([known, new, known[:10], new[:10]])
    twins.step(ids, counts=torch.where(torch.arange(len(ids)) >= 60, 1, -1).int())
    assert twins.stats().admissions == 10


@on_every_target(
    ("eviction", "admission"),
    [("frequency", "auto"), ("lfu", BY_COUNT)],
    compiled_only=[
        ("frequency", "always"),
        ("frequency", "contested"),
        (mc.TimeToLive(8), "always"),
    ],
)
def test_an_entry_with_a_count_is_that_many_entries(target, eviction, admission):
    batches, generator = skewed_batches(900, 24, 46), torch.Generator().manual_seed(1)
    twins = Twins(target).add(40).add(150, 2, eviction=eviction, admission=admission)
    twins.prepare(batches[:40])
    for step in range(40, 46 if target.backend == "numba" else 42):
        ids = batches[step]
        counts = torch.tensor([-300, -2, -1, 1, 1, 1, 2, 3, 300], dtype=torch.int32)
        counts = counts[torch.randint(len(counts), (36,), generator=generator)]
        twins.step(ids[:6], torch.cat([ids, ids[:6]]), counts=counts, training=step != 41)
    assert twins.stats(1).evictions > 0


def test_counts_of_any_size_saturate_and_are_summed_in_64_bits(target):
    known, new, most = random_ids(3), random_ids(3, seed=1), 2**31 - 1
    id_map = Twins(target).add(100).prepare([known]).tested[0]
    ids = torch.cat([known, new]).repeat(2).to(target.device)
    counts = [most, MAX_COUNT - 3, -most, most, MAX_COUNT - 1, -most, most, 1, 5, most, 2, -most]
    counts = torch.tensor(counts, dtype=torch.int32, device=target.device)
    rows, *_ = remap(target.kernels, [id_map.state()], ids, (0, 12), counts)
    wanted = [MAX_COUNT, MAX_COUNT - 1, 6, MAX_COUNT, MAX_COUNT]
    assert id_map.uses[rows[:5]].tolist() == [2 << COUNT_BITS | count for count in wanted]
    stats = id_map.stats()
    assert (stats.hits, stats.fallback_reads) == (3 * most + MAX_COUNT + 3, 2 * most)
    assert stats.lookups == counts.long().abs().sum()


def test_a_callers_log_lists_the_rows_that_changed_hands(target):
    twins = Twins(target).add(30).add(60, hold_steps=1).prepare([random_ids(55)])
    ids = random_ids(12 if target.is_interpreted else 40, seed=1).repeat_interleave(2)
    ids, bounds = ids.to(target.device), (0, len(ids) - 10, len(ids))
    before = [(id_map.ids.clone(), id_map.uses.clone()) for id_map in twins.tested]
    _, lines, log, _ = remap(target.kernels, [own.state() for own in twins.tested], ids, bounds)
    shares = [log[:, begin:][:, :size] for begin, size in lines[:, [BEGIN, LOGGED]]]
    for id_map, (old, uses), columns in zip(twins.tested, before, shares, strict=True):
        rows, owners, evicted_uses, evicted = columns[:, columns[0] >= 0]
        assert sorted(rows.tolist()) == (id_map.ids != old).nonzero().flatten().tolist()
        assert torch.equal(owners, id_map.ids[rows])
        assert torch.equal(evicted, old[rows])
        assert torch.equal(evicted_uses, uses[rows])


def test_a_shard_counts_rows_from_its_first_and_survives_other_ranks_ids(target):
    twins, ids = Twins(target).add(5000, 5, shard=range(2, 4)), random_ids(100)
    partitions = partition_of(ids, 5)
    assert twins.step(ids[(partitions == 2) | (partitions == 3)]).max() < 2000
    twins.step(ids, training=False)
    twins.step(ids)


def test_counts_saturate_and_steps_pass_32_bits(target):
    def age(id_map):
        id_map.clock[:, STEP] += 2**32 - 2
        id_map.uses[id_map.find(ids[:20])] = (2**32 - 1) << COUNT_BITS | MAX_COUNT - 2

    ids = random_ids(100)
    twins = Twins(target).add(100, admission="always").prepare([ids], age)
    twins.step(torch.cat([ids[:4].repeat(40), ids[4:8].repeat(2), ids[8:12], random_ids(8, 1)]))
    used = twins.tested[0].uses.cpu()[twins.references[0].find(ids[:8])]
    assert used.tolist() == [2**32 << COUNT_BITS | MAX_COUNT] * 8
    assert twins.stats().evictions > 4


@pytest.mark.parametrize("rows", [20, 97])
def test_ids_with_one_tag_are_told_apart(target, rows):
    ids = torch.arange(1 << 20)
    ids = ids[id_hash(ids) & 0xFFFF <= 1][:16]  # the tag of a hash that ends in 0 is 1 too
    twins = Twins(target).add(rows)
    given = twins.step(ids[:12])
    assert given.unique().numel() == 12
    found = twins.tested[0].find(ids.to(target.device))
    assert found.tolist() == [*given.tolist(), -1, -1, -1, -1]


@on_every_target(("rows", "partitions"), [(5001, 3)], [(8192, 2)])
def test_lookups_reach_every_bucket_and_change_nothing(target, rows, partitions):
    twins = Twins(target).add(rows, partitions).prepare([random_ids(2 * rows)])
    ids, owned = twins.references[0].items()
    ids, owned = torch.cat([ids[::23], ids[-40:]]), torch.cat([owned[::23], owned[-40:]])
    assert torch.equal(twins.tested[0].find(ids.to(target.device)).cpu(), owned)
    twins.step(torch.cat([ids[:100], random_ids(50, seed=1)]), training=False)
    assert (twins.stats().hits, twins.stats().fallback_reads) == (100, 50)
