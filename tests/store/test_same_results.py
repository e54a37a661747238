"""A table far too small for its ids, with a store, trains like one that holds them all."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import mc_modules as mc
from mc_modules.store import LmdbStore, StoreError, io_thread
from mc_modules.tables.table_set import tables_of

from ..models import EXTREME_IDS, Case, Spec, Trainer, batches_of, draw_samples, managed
from .support import SMALL, assert_same_outputs, large, with_store

MIXED = (
    Spec("plain", ("p",), rows=11, partitions=None),
    Spec("a", ("x", "y"), rows=96, partitions=3, mean=True),
    Spec("b", ("z", "x"), rows=64, dim=8, partitions=1, place=1),
    Spec("c", ("z",), rows=60, partitions=3),
)
MIXED_SEQUENCES = tuple(replace(spec, dim=4) for spec in MIXED)


def samples(case, steps=30, seed=0):
    return draw_samples(case, steps, size=6, seed=seed, vocabulary=250)


def train(case, steps, load=None, save=None):
    trainer = Trainer(case)
    if load:
        trainer.load(load)
    results = trainer.train(steps)
    if save:
        trainer.save(save)
    stats = trainer.sparse.stats(all_ranks=True).values()
    trainer.sparse.close()
    assert not any(table.overflows for table in stats)
    return results, min(table.evictions for table in stats)


def expected(case, steps):
    results, evictions = train(large(case), steps)
    assert evictions == 0
    return results


@pytest.mark.parametrize(
    ("any_store", "optimizer", "sequence"),
    [("lmdb", "adagrad", False), ("redis", "sgd", True), ("memory", "rowwise", True)],
    indirect=["any_store"],
)
def test_unsharded_outputs_are_identical(any_store, optimizer, sequence):
    case = Case(SMALL, sequence=sequence, optimizer=optimizer)
    results, evictions = train(with_store(case, any_store), samples(case))
    assert_same_outputs([results], expected(case, samples(case)), tolerance=0)
    assert evictions > 50


def test_without_a_store_they_differ():
    case = Case(SMALL)
    with pytest.raises(AssertionError, match="not close"):
        assert_same_outputs([train(case, samples(case))[0]], expected(case, samples(case)))


def test_sharded_and_resumed_on_other_world_sizes(ranks, start_redis, tmp_path):
    case = Case(SMALL, pipelined=True, meta=True)
    steps, stored = samples(case, 36), with_store(case, start_redis().url)
    first, second = tmp_path / "first", tmp_path / "second"
    on_two = ranks(2, train, stored, steps[:16], save=first)
    on_three = ranks(3, train, stored, steps[16:26], load=first, save=second)
    alone, evictions = train(stored, steps[26:], load=second)
    wanted = expected(case, steps)
    assert_same_outputs([results for results, _ in on_two], wanted[:16], 1e-4)
    assert_same_outputs([results for results, _ in on_three], wanted[:26], 1e-4)
    assert_same_outputs([alone], wanted, 1e-4)
    assert min(on_two[0][1], on_three[0][1], evictions) > 10


def train_and_evaluate(case, steps, shares=None):
    sparse = managed(case)
    # Its random weights would depend on the sizes of the other tables.
    tables_of(sparse)["plain"].weight.copy_(torch.arange(44).view(11, 4) / 44)
    trainer = Trainer(case, sparse)
    trainer.train(steps)
    before, stats = trainer.contents(), trainer.sparse.stats(all_ranks=True)
    assert not case.options["store"] or all(stats[name].evictions for name in "ab")
    trainer.model.eval()
    known = [sample for samples in steps for sample in samples]
    batches = batches_of(case, [known, samples(case, 1, seed=1)[0], []], shares)
    with torch.no_grad():
        results = [trainer.model(batch)[1] for batch in batches]
    torch.testing.assert_close(trainer.contents(), before, rtol=0, atol=0)
    return results


@pytest.mark.parametrize(
    "case",
    [Case(MIXED, weighted=True), Case(MIXED_SEQUENCES, sequence=True)],
    ids=["pooled", "sequence"],
)
def test_evaluation_reads_stored_ids_and_changes_nothing(ranks, tmp_path, case):
    steps = samples(case, 12)
    wanted = train_and_evaluate(large(case), steps)
    assert_same_outputs([train_and_evaluate(with_store(case, tmp_path / "1"), steps)], wanted)
    sharded = ranks(3, train_and_evaluate, with_store(case, tmp_path / "3"), steps, [0, 0, 0.4])
    assert_same_outputs(sharded, wanted, 1e-4)


@pytest.mark.parametrize("sequence", [False, True])
def test_ranks_agree_on_stored_ids_that_get_no_row_in_training(ranks, tmp_path, sequence):
    """Read-only features, an admission rule and overflow all leave such ids."""
    options = {"read_only_features": ["y"], "admission": mc.WithProbability(0.7)}
    case = Case(MIXED_SEQUENCES, sequence, weighted=True, options=options, pipelined=True)
    steps = samples(case, 14)
    steps[12] = [sample for samples in steps[:12] for sample in samples]
    wanted, stats = train_any_way(with_store(case, tmp_path / "1"), steps)
    sharded = ranks(2, train_any_way, with_store(case, tmp_path / "2"), steps)
    assert_same_outputs([results for results, _ in sharded], wanted, 1e-4)
    assert stats["b"].overflows > 0


def train_any_way(case, steps):
    trainer = Trainer(case)
    with closing(trainer.sparse):
        return trainer.train(steps), trainer.sparse.stats(all_ranks=True)


def test_one_pipelined_table_has_a_store_and_the_other_needs_none(ranks, tmp_path):
    case = Case((replace(SMALL[0], rows=4096), SMALL[1]), pipelined=True)
    steps = samples(case, 15)
    sharded = ranks(2, train_any_way, with_store(case, {"b": tmp_path}), steps)
    assert_same_outputs([results for results, _ in sharded], expected(case, steps), 1e-4)
    assert sharded[0][1]["b"].evictions > 10


def test_half_precision_tables(ranks, tmp_path):
    case = Case(tuple(replace(spec, half=True) for spec in SMALL), sequence=True)
    steps = samples(case, 14)
    results, evictions = train(with_store(case, tmp_path / "1"), steps)
    assert evictions
    assert_same_outputs([results], expected(case, steps), tolerance=0)
    ours = ranks(2, train, with_store(case, tmp_path / "2"), steps)
    for (results, _), (wanted, _) in zip(ours, ranks(2, train, large(case), steps), strict=True):
        assert_same_outputs([results], wanted, tolerance=0)


def write_then_read(case):
    trainer, rank = Trainer(case), dist.get_rank() if dist.is_initialized() else 0
    ids = torch.tensor([*EXTREME_IDS, *range(1, 400)])
    mine = ids[rank::2] if trainer.sharded else ids
    results = {}
    for name, table in tables_of(trainer.model).items():
        written = trainer.sparse.write_vectors(name, mine, (mine % 1000)[:, None].expand(-1, 4))
        vectors, found = trainer.sparse.read_vectors(name, torch.cat([ids, torch.tensor([777])]))
        assert written.all() and found.tolist() == [True] * len(ids) + [False]
        assert torch.equal(vectors[:-1], (ids % 1000)[:, None].expand(-1, 4).float())
        chunks = list(table.store.records(50))
        assert all(0 < len(c.ids) <= 50 and c.uses.eq(1 << 24 | 1).all() for c in chunks)
        assert all(torch.equal(c.vectors[:, 0].long(), c.ids % 1000) for c in chunks)
        results[name] = [i for c in chunks for i in c.ids.tolist()] + table.id_map.items()[
            0
        ].tolist()
    trainer.sparse.close()
    return results, ids.tolist()


def test_vectors_are_written_read_and_scanned_past_the_table(ranks, location):
    results = ranks(2, write_then_read, with_store(Case(SMALL), location))
    for name in "ab":
        assert sorted(results[0][0][name] + results[1][0][name]) == sorted(results[0][1])


class Watched(LmdbStore):
    """Notes the ids that it is asked for."""

    def __init__(self, folder):
        super().__init__(folder)
        self.asked = set()

    def read(self, table, keys):
        self.asked.update(keys)
        return super().read(table, keys)


def reads_ahead(folder):
    """Whether, at the end of each backward, the next batch's new id has been asked for."""
    store = Watched(folder)
    case = with_store(Case((Spec("a", ("x",), place=0),), pipelined=True), store)
    trainer, seen = Trainer(case), []
    update = trainer.optimizer.step

    def step():
        io_thread.call(int)
        seen.append((len(seen) + 1).to_bytes(8, "big") in store.asked)
        update()

    trainer.optimizer.step = step
    trainer.train([[{"x": [(number, 1.0)]}] * 2 for number in range(5)])
    return seen


def test_a_pipeline_reads_during_the_step_before(ranks, tmp_path):
    assert ranks(2, reads_ahead, tmp_path)[0] == [True, True, True, True, False]


def refusal(case):
    with pytest.raises((StoreError, ValueError)) as error:
        Trainer(case).train(samples(case, 1))
    return str(error.value)


def test_every_rank_refuses_the_store_of_another_optimizer(ranks, tmp_path):
    case = with_store(Case(SMALL[1:], optimizer="adagrad"), tmp_path)
    train(case, samples(case, 1))
    for message in ranks(2, refusal, replace(case, optimizer="rowwise")):
        assert "optimizer state sum[4], and the table has sum[1]" in message


def refusal_of_own_folder(folder):
    return refusal(with_store(Case(SMALL), folder / str(dist.get_rank())))


def test_ranks_with_different_folders_are_refused(ranks, tmp_path):
    for message in ranks(2, refusal_of_own_folder, tmp_path):
        assert "Table 'a': its ranks have different stores" in message
