"""Ids that are in a store, on their way to one, or in both the table and the store."""

import copy
import random

import pytest
import torch
from torchrec.distributed import TrainPipelineSparseDist

import mc_modules as mc
from mc_modules import serving
from mc_modules.store import StoreError

from ..models import CPU, Batch, Trainer, ids_only
from ..store.conftest import any_store, start_redis  # noqa: F401  (fixtures)
from ..store.support import DeletingStore, DictStore, block
from .support import case_of, mine, read, remove, scanned, train, usage
from .test_collections import collection_around


def trained(store, *blocks, **options):
    """A table that holds three blocks, after a step on each of `blocks`."""
    trainer = Trainer(case_of(rows=31, eviction="lru", store=store, **options))
    return train(trainer, *map(block, blocks))


def test_a_row_that_waits_to_be_written_never_arrives():
    store = DeletingStore()
    sparse = trained(store, 0, 1, 2, 3).sparse
    assert remove(sparse, 0, 30, 99) == [True, True, False]
    sparse.flush()
    assert store.ids() == list(range(1, 10))
    assert sorted(scanned(sparse)) == [i for i in range(1, 40) if i != 30]


def test_an_outdated_copy_neither_shows_nor_outlives_its_id():
    store = DeletingStore()
    sparse = trained(store, 0, 1, 2, 3, 0).sparse
    assert usage(sparse, 0, 10) == [(1, 5), (1, 2)]
    assert torch.equal(scanned(sparse)[0], sparse.read_vectors("a", torch.tensor(0))[0])
    assert sparse.expire("a", before=3) == 10
    assert sparse.expire("a", before=6) == 30
    sparse.flush()
    assert (store.ids(), scanned(sparse)) == ([], {})


def test_a_stored_id_that_is_read_without_a_row_counts_as_used():
    trainer = trained(DeletingStore(), 5, admission=mc.AfterSightings(200))
    sparse = trainer.sparse
    sparse.write_vectors("a", torch.tensor([1, 2]), torch.ones(2, 4))
    train(trainer, [1, 1], [1])
    read(sparse.eval(), [2])
    sparse.write_vectors("a", torch.tensor([1]), torch.zeros(1, 4))
    assert usage(sparse, 1, 2) == [(5, 5), (1, 2)]
    assert (sparse.expire("a", before=3), list(scanned(sparse))) == (1, [1])


def test_an_expired_stored_ids_count_is_forgotten():
    trainer = Trainer(case_of(rows=11, hold_steps=1, store=DeletingStore()))
    train(trainer, block(0), block(1))
    assert trainer.sparse.expire("a", before=2) == 10
    assert usage(train(trainer, block(0)).sparse, *range(10)) == [(1, 3)] * 10


def test_a_store_that_cannot_delete_or_be_read_loses_nothing():
    for store, cause in ((DictStore(), "cannot delete"), (DeletingStore(), "the cable is out")):
        sparse = trained(store, 0, 1, 2, 3).sparse
        before, store.broken = scanned(sparse), {"read"} if cause != "cannot delete" else set()
        with pytest.raises(StoreError, match=cause):
            remove(sparse, 0, 30)
        with pytest.raises(StoreError, match=cause):
            sparse.expire("a", before=5)
        store.broken = set()
        torch.testing.assert_close(scanned(sparse), before, rtol=0, atol=0)


def test_a_damaged_row_can_be_removed():
    store = DeletingStore()
    sparse = trained(store, 0, 1, 2, 3).sparse
    sparse.flush()
    store.tables["a"][(3).to_bytes(8, "big")] = b"a row that has been cut short"
    assert remove(sparse, 3) == [True]
    assert len(scanned(sparse)) == 39


def test_the_manuals_steps_clear_a_removed_ids_bytes(tmp_path):
    def holds_the_vector(name):
        files = [path for path in (tmp_path / name).rglob("*") if path.is_file()]
        return any(vector.numpy().tobytes() in path.read_bytes() for path in files)

    sparse, moved = trained(tmp_path / "old", 0, 1, 2, 3).sparse, trained(tmp_path / "new").sparse
    vector = scanned(sparse)[3]
    serving.export(sparse, tmp_path / "published")
    remove(sparse, 3)
    serving.export(sparse, tmp_path / "published", delta=True)
    assert holds_the_vector("old") and holds_the_vector("published")
    serving.compact(tmp_path / "published")
    mc.resize(sparse, moved)
    assert len(scanned(moved)) == 39
    sparse.close(), moved.close()
    assert not holds_the_vector("new") and not holds_the_vector("published")


def test_a_copy_cannot_delete_from_the_store_of_a_module_that_trains(tmp_path):
    trainer = trained(tmp_path, 0, 1, 2)
    earlier = copy.deepcopy(trainer.sparse)
    train(trainer, block(0), block(3), block(4), block(5))
    with pytest.raises(StoreError, match="held by another collection"):
        earlier.expire("a", before=2)
    assert len(scanned(trainer.sparse)) == 60


@pytest.mark.filterwarnings("ignore:.*cannot reset their optimizer state")
def test_a_collection_without_a_store_removes_from_that_of_one_that_shares_its_map():
    module, store = mc.ManagedCollisionModule(11, hold_steps=1), DeletingStore()
    keeper, other = collection_around(module, store=store), collection_around(module)
    for number in (0, 1):
        keeper(ids_only(x=block(number)))
    assert (remove(other, 0), other.expire("a", before=2)) == ([True], 9)
    keeper.flush()
    assert store.ids() == []


def remove_in_a_pipeline(folder):
    case = case_of(rows=31, eviction="lru", store=folder)
    trainer = Trainer(case)
    batches = [Batch(ids_only(x=mine(block(n))), torch.ones(())) for n in (0, 1, 2, 3, 4, 0, 5, 6)]
    pipeline, source = TrainPipelineSparseDist(trainer.model, trainer.optimizer, CPU), iter(batches)
    first, *_ = [pipeline.progress(source)[1]["x"] for _ in range(5)]
    assert all(remove(trainer.sparse, 0, 1))  # their stored rows have been asked for by now
    again, *_ = [pipeline.progress(source)[1]["x"] for _ in range(3)]
    assert (again == first).all(1).tolist() == [True, False, False, False, False]
    trainer.sparse.close()


def test_a_read_that_a_pipeline_started_early_does_not_bring_an_id_back(ranks, tmp_path):
    ranks(2, remove_in_a_pipeline, str(tmp_path))


def count_store_traffic(folder):
    trainer = trained(folder, 0, 1, 2, 3)
    earlier = trainer.sparse.stats(all_ranks=True)["a"]
    train(trainer, [0, 0, 1, 1])
    read(trainer.sparse.eval(), [2, 2, 3, 4, 98, 99])
    scanned(trainer.sparse), usage(trainer.sparse, 5)
    interval = trainer.sparse.stats(all_ranks=True)["a"] - earlier
    trainer.sparse.close()
    assert (earlier.store_reads, earlier.store_writes) == (0, 10)
    parts = interval, interval.training, interval.evaluation
    assert [(own.store_reads, own.store_writes) for own in parts] == [(5, 2), (2, 2), (3, 0)]


def test_stats_count_the_rows_read_and_written(ranks, tmp_path):
    count_store_traffic(str(tmp_path / "alone"))
    ranks(2, count_store_traffic, str(tmp_path / "sharded"))


def results_of_calls(store, rows, seed):
    """All that a random run of calls returns, with a pipeline's early reads among them."""
    trainer, draw = Trainer(case_of(rows, 2, store=store)), random.Random(seed)
    sparse, results = trainer.sparse, []
    for _ in range(60):
        ids, action = torch.tensor(draw.sample(range(80), 8)), draw.random()
        if action < 0.4:
            train(trainer, ids)
        elif action < 0.6:
            results += sparse.write_vectors("a", ids, torch.full((8, 4), action)).tolist()
        elif action < 0.75:
            results += sparse.remove("a", ids).tolist()
        elif action < 0.85:
            results.append(sparse.expire("a", before=sparse.steps("a") - draw.randint(-1, 20)))
        elif store is not None:
            sparse.table_set["a"].store.read_ahead(torch.arange(80).numpy())
        results += [sparse.steps("a"), sparse.usage("a", torch.arange(80))[1].tolist()]
    assert not sparse.stats()["a"].overflows
    results.append({id_: vector.tolist() for id_, vector in scanned(sparse).items()})
    sparse.close()
    return results


def test_a_store_changes_no_result_of_a_call(any_store):  # noqa: F811
    assert results_of_calls(any_store, 44, 0) == results_of_calls(None, 1000, 0)


def write_after_a_removal_in_a_pipeline(store):
    trainer = Trainer(case_of(store=store))
    pipeline = TrainPipelineSparseDist(trainer.model, trainer.optimizer, CPU)
    source = iter([Batch(ids_only(x=[7]), torch.ones(()))] * 9)
    for number in range(6):
        pipeline.progress(source)
        remove(trainer.sparse, 7)
        trainer.sparse.write_vectors("a", torch.tensor([7]), torch.full((1, 4), float(number)))
    assert pipeline.progress(source)[1]["x"].eq(5).all()
    trainer.sparse.close()


def test_a_pipeline_reads_a_vector_that_was_written_after_a_removal(ranks, any_store):  # noqa: F811
    ranks(2, write_after_a_removal_in_a_pipeline, any_store)


def test_a_scan_does_not_list_the_old_copy_of_an_id_that_is_removed_meanwhile(monkeypatch):
    monkeypatch.setattr("mc_modules.tables.by_id._SCAN_BYTES", 80)
    sparse, listed = trained(DeletingStore(), 0, 1, 2, 3, 4, 5, 2).sparse, []
    for ids, _ in sparse.scan_vectors("a"):
        if 0 in ids:  # the store's turn has begun, and the third block also has rows
            sparse.remove("a", block(2))
        listed += ids.tolist()
    assert sorted(listed) == list(range(60))
