import copy
import shutil
import warnings
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mc_modules as mc
from mc_modules import serving
from mc_modules.tables.table_set import tables_of

from ..models import Spec, Trainer, batches_of, ids_only, managed
from .helpers import (
    MIXED,
    STEPS,
    answers,
    assert_equal,
    assert_equals_fresh,
    assert_serves,
    data_files,
    filled,
    ids_in,
    manifest_of,
    one_table,
    rewrite_manifest,
    trained,
)


def publish_delta(folder, trainer):
    serving.export(trainer.model, folder, delta=True)
    assert_equals_fresh(folder, trainer.model)
    assert_serves(serving.load(folder), trainer.sparse)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_base_and_its_deltas_equal_a_fresh_base(folder, dtype, tiny_chunks):
    trainer = trained()
    serving.export(trainer.model, folder, dtype=dtype)
    snapshot = serving.load(folder)
    table = snapshot["a"]
    for version, start in enumerate((6, 8, 10), start=2):
        trainer.train(STEPS[start : start + 2])
        assert serving.export(trainer.model, folder, delta=True) == version
        assert snapshot.refresh()
        assert snapshot.version == version
        assert_equal(answers(snapshot), answers(serving.load(folder)))
    assert not snapshot.refresh()
    assert all(export["removed"] for export in manifest_of(folder)["exports"][1:])
    assert_equals_fresh(folder, trainer.model)
    assert_equal(table.lookup(ids_in()), answers(serving.load(folder))["a"])


def test_an_id_that_is_evicted_and_admitted_again(folder):
    sparse, seven = one_table(2, hold_steps=1), torch.tensor([7])  # room for one id
    sparse.write_vectors("t", seven, torch.ones(1, 4))
    serving.export(sparse, folder)
    snapshot = serving.load(folder)
    for ids, expected in (([8], False), ([7], True), ([8, 7], True), ([9, 8], False)):
        for id_ in ids:
            sparse(ids_only(f=[id_]))  # a write evicts only what came before a step
            sparse.write_vectors("t", torch.tensor([id_]), torch.randn(1, 4))
        serving.export(sparse, folder, delta=True)
        snapshot.refresh()
        assert snapshot["t"].lookup(seven)[1].item() is expected
        assert_serves(snapshot, sparse, torch.arange(12))


@pytest.mark.parametrize("options", [{"momentum": 0.9}, {"weight_decay": 0.1}])
def test_rows_that_an_optimizer_moves_without_a_lookup(folder, options):
    trainer = Trainer(MIXED)
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), 0.1, **options)
    trainer.train(STEPS[:4])
    serving.export(trainer.model, folder)
    trainer.train([STEPS[4][:1]])
    publish_delta(folder, trainer)
    assert manifest_of(folder)["exports"][1]["written"] > 100


def test_an_export_between_forwards_and_their_optimizer_step(folder):
    trainer = trained(replace(MIXED, options={"hold_steps": 3}))
    serving.export(trainer.model, folder)
    trainer.optimizer.zero_grad()
    for batch in batches_of(MIXED, STEPS[6:8]):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is full")
            loss, _ = trainer.model(batch)
        publish_delta(folder, trainer)
        loss.backward()
    trainer.optimizer.step()
    publish_delta(folder, trainer)
    assert manifest_of(folder)["exports"][-1]["written"]


def test_a_run_that_resumes_from_an_older_checkpoint(folder):
    first = trained()
    checkpoint = copy.deepcopy(first.model.state_dict())
    first.train(STEPS[6:10])
    serving.export(first.model, folder)
    resumed = Trainer(MIXED)
    resumed.model.load_state_dict(checkpoint)
    publish_delta(folder, resumed)
    resumed.train(STEPS[12:16])  # the same step numbers, on other data
    publish_delta(folder, resumed)


@pytest.mark.filterwarnings("ignore:.*left out")
def test_a_delta_follows_a_resize(folder):
    trainer = trained(replace(MIXED, options={"admission": mc.AfterSightings(2)}))
    serving.export(trainer.model, folder)
    snapshot = serving.load(folder)
    for rows, partitions in ((300, 7), (20, 2), (96, 4)):
        tables = (Spec("a", ("x", "y"), rows, 12, partitions), *MIXED.tables[1:])
        target = Trainer(replace(trainer.case, tables=tables))
        mc.resize(trainer.sparse, target.sparse)
        trainer = target
        trainer.train(STEPS[6:7])
        publish_delta(folder, trainer)
        snapshot.refresh()
        assert_serves(snapshot, trainer.sparse)


def test_a_delta_holds_only_what_changed(folder):
    sparse, ids, vectors = filled(20_000, dim=16, num_partitions=200)
    serving.export(sparse, folder)
    base = data_files(folder)[0].stat().st_size
    sparse.write_vectors("t", ids, vectors)  # uses every row, and changes none
    serving.export(sparse, folder, delta=True)
    assert manifest_of(folder)["exports"][1]["files"] == []
    for count in (200, 2000):
        sparse.write_vectors("t", ids[:count], torch.randn(count, 16))
        serving.export(sparse, folder, delta=True)
        delta = manifest_of(folder)["exports"][-1]
        assert (delta["written"], delta["removed"]) == (count, 0)
        assert delta["files"][0]["size"] < base * count / len(ids) + 2048
    assert len(list(folder.glob("*.safetensors"))) == 3
    assert_serves(serving.load(folder), sparse, ids)


def test_compacting_leaves_the_files_of_a_fresh_base(folder, published, tmp_path, tiny_chunks):
    (folder / "notes.txt").write_text("not ours")
    snapshot = serving.load(folder)
    assert serving.compact(folder) == serving.compact(folder) == 4
    serving.export(published.model, tmp_path / "fresh")
    (ours,), (theirs,) = folder.glob("*.safetensors"), data_files(tmp_path / "fresh")
    assert ours.read_bytes() == theirs.read_bytes()
    assert (folder / "notes.txt").exists()

    assert_serves(snapshot, published.sparse)  # from files that have been deleted
    published.train(STEPS[10:12])
    publish_delta(folder, published)
    assert snapshot.refresh()
    assert_serves(snapshot, published.sparse)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda exports: exports.pop(1), "delta 3 does not follow version 1"),
        (lambda exports: exports.append(exports.pop(1)), "missing or out of order"),
        (lambda exports: exports.append(exports[2]), "missing or out of order"),
        (lambda exports: exports.pop(0), "does not begin with a base"),
    ],
)
def test_a_broken_chain_of_deltas_is_refused(folder, published, edit, message):
    rewrite_manifest(folder, lambda manifest: edit(manifest["exports"]))
    with pytest.raises(serving.SnapshotError, match=f"snapshot.json.*{message}"):
        serving.load(folder)


def test_a_missing_delta_is_refused_until_it_arrives(folder, published, tmp_path):
    snapshot = serving.load(folder)
    before = answers(snapshot)
    for step in (10, 11):
        published.train([STEPS[step]])
        serving.export(published.model, folder, delta=True)
    late = data_files(folder)[3]
    late.rename(tmp_path / "late")
    for call in (
        snapshot.refresh,
        lambda: serving.load(folder),
        lambda: serving.compact(folder),
        lambda: serving.export(published.model, folder, delta=True),
    ):
        with pytest.raises(serving.SnapshotError, match=f"{late.name} is missing"):
            call()
    assert_equal(answers(snapshot), before)
    (tmp_path / "late").rename(late)
    assert snapshot.refresh()
    assert_serves(snapshot, published.sparse)


def test_a_delta_of_the_same_size_in_anothers_place_is_refused(folder):
    sparse, ids, vectors = filled(20)
    for step in range(3):
        sparse.write_vectors("t", ids, vectors + step)
        serving.export(sparse, folder, delta=step > 0)
    _, first, second = data_files(folder)
    shutil.copy(first, second)
    with pytest.raises(serving.SnapshotError, match=f"{second.name} is corrupt, or another export"):
        serving.load(folder)


def test_refresh_refuses_an_older_manifest_and_takes_a_folder_made_anew(folder, published):
    old = (folder / "snapshot.json").read_bytes()
    serving.export(published.model, folder, delta=True)
    snapshot = serving.load(folder)
    (folder / "snapshot.json").write_bytes(old)
    with pytest.raises(serving.SnapshotError, match="out of order: it has version 3, and 4"):
        snapshot.refresh()
    shutil.rmtree(folder)
    other = trained(steps=STEPS[:2])
    serving.export(other.model, folder)
    assert snapshot.refresh()
    assert_serves(snapshot, other.sparse)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "c"}, "The folder has the tables"),
        ({"dim": 8}, "'plain': dim is 12 in the folder, and 8"),
        ({"rows": 40}, "'plain': num_rows is 31"),
        ({"partitions": 1}, "'plain': num_partitions is 0"),
        ({"features": ("q",)}, "'plain': features"),
        ({"mean": True}, "'plain': pooling"),
    ],
)
def test_a_delta_of_another_model_is_refused(folder, published, change, message):
    other = managed(replace(MIXED, tables=(*MIXED.tables[:2], replace(MIXED.tables[2], **change))))
    with pytest.raises(serving.SnapshotError, match=message):
        serving.export(other, folder, delta=True)
    assert_serves(serving.load(folder), published.sparse)


def test_a_delta_of_another_dtype_or_collection_is_refused(folder, published):
    with pytest.raises(serving.SnapshotError, match="holds float32, so a delta cannot be int8"):
        serving.export(published.model, folder, dtype="int8", delta=True)
    with pytest.raises(serving.SnapshotError, match="is_weighted=True"):
        serving.export(managed(replace(MIXED, weighted=True)), folder, delta=True)


ACTIONS = st.tuples(
    st.sampled_from(["look", "look", "write", "scale", "reset", "delta", "delta", "fold", "base"]),
    st.lists(st.integers(-3, 40), min_size=1, max_size=12),
    st.booleans(),
)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=8)
@given(actions=st.lists(ACTIONS, min_size=6, max_size=16))
def test_any_history_is_served_as_the_model_was_at_its_last_export(tmp_path_factory, actions):
    folder, asked = tmp_path_factory.mktemp("history"), torch.arange(-3, 41)
    sparse = one_table(14, 3, num_partitions=2, hold_steps=1)
    serving.export(sparse, folder)
    snapshot, expected = serving.load(folder), sparse.read_vectors("t", asked)
    for action, ids, refreshes in [*actions, ("delta", [], True)]:
        if action == "look":
            sparse(ids_only(f=ids))
        elif action == "write":
            sparse.write_vectors("t", torch.tensor(ids), torch.tensor(ids)[:, None] * torch.ones(3))
        elif action == "scale":
            tables_of(sparse)["t"].weight[ids[0] % 14] += 1  # perhaps a fallback row
        elif action == "reset":
            sparse.reset_parameters()
            sparse(ids_only(f=asked[:1])).values().sum().backward()  # or it would be refused
            sparse.zero_grad()
        elif action == "fold":
            serving.compact(folder)
        else:
            serving.export(sparse, folder, delta=action == "delta")
            expected = sparse.read_vectors("t", asked)
        if refreshes:
            snapshot.refresh()
            assert_equal(snapshot["t"].lookup(asked), expected)
    assert_equal(serving.load(folder)["t"].lookup(asked), expected)
    assert len(snapshot["t"]) == expected[1].sum()
