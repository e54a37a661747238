"""`resize` and `convert` lose no id to a target that has a store."""

from dataclasses import replace

import pytest
import torch
from torchrec.modules import mc_modules as theirs
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingCollection

import mc_modules as mc
from mc_modules.store import StoreError, io_thread
from mc_modules.tables import moving

from ..models import CPU, Case, Spec, Trainer, collection_of, draw_samples, ids_only, managed
from .support import (
    ONE,
    SMALL,
    DictStore,
    Pair,
    assert_same_outputs,
    block,
    large,
    resumed,
    step,
    with_store,
)

CASE = Case(SMALL)
STEPS = draw_samples(CASE, 24, size=6, vocabulary=250)


def train_across_a_resize(source, target):
    before, after = Trainer(source), Trainer(target)
    before.train(STEPS[:20])
    assert mc.resize(before.model, after.model) == {"a": 0, "b": 0}
    results = after.train(STEPS[20:])
    before.sparse.close()
    after.sparse.close()
    return results


@pytest.mark.parametrize(
    ("move", "is_sharded"),
    [
        ("shrink", True),
        ("same store", False),
        ("same store", True),
        ("other store", False),
        ("grow", False),
    ],
)
def test_training_goes_on_as_if_nothing_had_moved(ranks, tmp_path, move, is_sharded):
    wide = (replace(SMALL[0], rows=160, partitions=2), replace(SMALL[1], rows=80, place=0))
    stored = with_store(replace(CASE, tables=wide), tmp_path / "source")
    cases = {
        "shrink": (large(CASE), with_store(CASE, tmp_path / "target")),
        "same store": (stored, with_store(CASE, tmp_path / "source")),
        "other store": (stored, with_store(CASE, tmp_path / "target")),
        "grow": (stored, large(CASE)),
    }[move]
    wanted = Trainer(large(CASE)).train(STEPS)
    if is_sharded:
        assert_same_outputs(ranks(2, train_across_a_resize, *cases), wanted, 1e-4)
    else:
        assert_same_outputs([train_across_a_resize(*cases)], wanted, tolerance=0)


def resize_between_sharded_and_not(folder):
    whole = managed(with_store(CASE, folder / f"whole {torch.distributed.get_rank()}"))
    whole.attach_optimizer(torch.optim.SGD(whole.parameters(), 0.1))
    first, last = (Trainer(with_store(replace(CASE, optimizer="sgd"), folder / n)) for n in "12")
    first.train(STEPS[:20])
    assert mc.resize(first.model, whole) == mc.resize(whole, last.model) == {"a": 0, "b": 0}
    return last.train(STEPS[20:])


def test_stored_rows_move_between_sharded_and_unsharded_collections(ranks, tmp_path):
    wanted = Trainer(large(replace(CASE, optimizer="sgd"))).train(STEPS)
    assert_same_outputs(ranks(2, resize_between_sharded_and_not, tmp_path), wanted, 1e-4)


def test_a_target_without_a_store_keeps_the_tables_ids_first_and_counts_the_rest(monkeypatch):
    monkeypatch.setattr("mc_modules.tables.moving._CHUNK_BYTES", 1)
    pair = Pair(DictStore()).train(*range(40))
    trainer = Trainer(replace(ONE, tables=(replace(ONE.tables[0], rows=41),)))
    target = trainer.sparse
    with pytest.warns(RuntimeWarning, match="360 ids were left out"):
        assert mc.resize(pair.sparse, target) == {"a": 360}
    vectors, found = target.read_vectors("a", torch.arange(400))
    assert found.sum() == 40 and found[-40:].all()
    assert torch.equal(vectors[found], pair.sparse.read_vectors("a", torch.arange(400))[0][found])


def test_a_store_that_does_not_fit_is_refused_before_the_target_changes():
    store = DictStore()
    Pair(store, replace(ONE, optimizer="rowwise")).train(0).sparse.close()
    source, target = Pair(DictStore()).train(0, 1), Trainer(with_store(ONE, store))
    with pytest.raises(StoreError, match="optimizer state"):
        mc.resize(source.sparse, target.sparse)
    assert target.sparse.stats()["a"].occupancy == 0


def test_a_targets_stored_ids_go_with_its_rows_unless_they_are_another_models(any_store):
    source, target = Pair(DictStore()).train(*range(6)), Pair(any_store).train(*range(4, 12))
    mc.resize(source.sparse, target.sparse)
    source.assert_reads_alike(target.sparse)
    target.sparse.close()
    with pytest.raises(StoreError, match="this one is new"):
        mc.resize(Pair(DictStore()).train(9).sparse, managed(target.case))
    source.assert_reads_alike(resumed(target).sparse)


def test_a_store_that_both_name_passes_to_the_target(any_store):
    pair = Pair(any_store).train(*range(6))
    source, pair.small = (
        pair.small,
        Trainer(replace(pair.case, tables=(Spec("a", ("x",), 60, 4, 2),))),
    )
    mc.resize(source.sparse, pair.small.sparse)
    with pytest.raises(StoreError, match="held by another collection"):
        step(source, block(0))
    pair.train(*range(12)).assert_reads_alike(pair.small.sparse)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, StoreError])
def test_a_store_that_does_not_pass_to_the_target_still_fits_the_source(monkeypatch, failure):
    pair, fill = Pair(store := DictStore()).train(*range(6)), moving.fill
    target = Trainer(replace(pair.case, tables=(Spec("a", ("x",), 16, 4, 2),)))

    def fill_and_fail(*args):
        fill(*args)
        if failure is KeyboardInterrupt:
            io_thread.call(target.sparse.table_set["a"].store.table.write_out)
            raise KeyboardInterrupt
        store.broken.add("write")

    monkeypatch.setattr("mc_modules.tables.resize.fill", fill_and_fail)
    monkeypatch.setattr("mc_modules.tables.ownership.HEARTBEAT_SECONDS", 0.01)
    with pytest.raises(failure):
        mc.resize(pair.sparse, target.sparse)
    store.broken.clear()
    with pytest.raises(StoreError, match="this one is new"):
        step(Trainer(pair.case), block(0))
    pair.train(0, 1).assert_reads_alike()


def test_convert_stores_the_ids_that_do_not_fit():
    inner, ids = (
        collection_of(replace(ONE, tables=(replace(ONE.tables[0], rows=200),))),
        torch.arange(150),
    )
    module = theirs.MCHManagedCollisionModule(200, CPU, theirs.LFU_EvictionPolicy(), 1)
    maps = theirs.ManagedCollisionCollection({"a": module}, inner.embedding_configs())
    source = ManagedCollisionEmbeddingCollection(inner, maps)
    with torch.no_grad():
        source(ids_only(x=ids))
        wanted = source.eval()(ids_only(x=ids))[0]["x"].values()
    target = Trainer(with_store(ONE, DictStore())).sparse
    assert mc.convert(source, target) == {"a": 0}
    vectors, found = target.read_vectors("a", ids)
    assert found.all() and torch.equal(vectors, wanted) and len(wanted.unique(dim=0)) == 150
