from dataclasses import replace

import pytest
import torch

from mc_modules import serving
from mc_modules.tables.table_set import tables_of

from ..models import Trainer, batches_of, ids_only
from .helpers import (
    MIXED,
    STEPS,
    answers,
    assert_equal,
    assert_equals_fresh,
    assert_serves,
    ids_in,
    manifest_of,
    one_table,
    trained,
)


def with_store(path):
    return replace(MIXED, options={"store": str(path)})


def test_stored_rows_are_served_as_in_evaluation(folder, tmp_path, tiny_chunks):
    trainer = trained(with_store(tmp_path / "store"))
    serving.export(trainer.model, folder)
    snapshot = serving.load(folder)
    for start in (6, 9, 12):
        trainer.train(STEPS[start : start + 3])
        serving.export(trainer.model, folder, delta=True)
        snapshot.refresh()
        assert_serves(snapshot, trainer.sparse)
    assert_equals_fresh(folder, trainer.model)
    assert len(snapshot["a"]) == answers(snapshot)["a"][1].sum() > 2 * 96
    assert not any(export["removed"] for export in manifest_of(folder)["exports"])
    features = batches_of(MIXED, STEPS[:1])[0].features
    with torch.no_grad():  # the model adds a bag's stored vectors last, so sums round differently
        expected = trainer.sparse.eval()(features).values()
    torch.testing.assert_close(snapshot.module()(features).values(), expected, rtol=0, atol=1e-6)
    trainer.sparse.close()


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_the_tables_row_wins_and_moving_to_the_store_is_no_change(folder, tmp_path, dtype):
    sparse, ids = one_table(8, store=tmp_path / "store", hold_steps=1), torch.arange(60)
    vectors = ids[:, None] * torch.ones(4)  # int8 holds a constant row exactly
    sparse.write_vectors("t", ids, vectors)
    sparse.requires_grad_(False)(ids_only(f=ids[10:17]))
    serving.export(sparse, folder, dtype=dtype)
    sparse(ids_only(f=ids[:3]))
    vectors[:3] += 100  # the store keeps their older rows
    sparse.write_vectors("t", ids[:3], vectors[:3])
    assert (tables_of(sparse)["t"].id_map.find(ids[:3]) >= 0).all()
    serving.export(sparse, folder, delta=True)
    delta = manifest_of(folder)["exports"][1]
    assert (delta["written"], delta["removed"]) == (3, 0)
    assert_equal(serving.load(folder)["t"].lookup(ids)[0], vectors)
    sparse.close()


def train_with_store(store, folder):
    trainer = Trainer(with_store(store))
    for start in (0, 4):
        trainer.train(STEPS[start : start + 4])
        serving.export(trainer.model, folder, delta=start > 0)
    vectors = {name: trainer.sparse.read_vectors(name, ids_in()) for name in "ab"}
    trainer.sparse.close()
    return vectors


def test_each_rank_writes_the_stored_rows_that_it_owns(ranks, folder, tmp_path):
    expected = ranks(2, train_with_store, tmp_path / "store", folder)[0]
    snapshot = serving.load(folder)
    assert_equal({name: answers(snapshot)[name] for name in "ab"}, expected)
    assert len(snapshot["b"]) == expected["b"][1].sum() > 50
