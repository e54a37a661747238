"""Kept versions, rolling back, and an index that follows by `scan_vectors` and `changes`."""

import pickle
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mc_modules import serving
from mc_modules.serving.describe import describe

from ..models import ids_only
from .helpers import (
    STEPS,
    answers,
    assert_changes,
    assert_equal,
    filled,
    ids_in,
    one_table,
    rewrite_manifest,
    scanned,
    trained,
)


def publish(sparse, folder, value, **options):
    """A version in which id 0 and the extra have `value`."""
    sparse.write_vectors("t", torch.tensor([0]), torch.full((1, 4), float(value)))
    return serving.export(sparse, folder, extra={"value": torch.tensor(value)}, **options)


def value_of(snapshot):
    assert snapshot["t"].lookup(torch.tensor(0))[0].tolist() == [snapshot.extra["value"]] * 4
    return int(snapshot.extra["value"])


def test_the_last_versions_stay_loadable_and_older_files_go(folder):
    sparse = one_table()
    for version, delta in enumerate([False, True, True, False, True, False, False], start=1):
        publish(sparse, folder, version, delta=delta, keep=3 if version == 1 else None)
        kept = list(range(max(version - 2, 1), version + 1))
        assert [value_of(serving.load(folder, version=each)) for each in kept] == kept
        assert describe(str(folder))["loadable_versions"] == kept
    # Version 5 is a delta, so it needs the table of version 4, but not its extra.
    assert [int(path.name[:8]) for path in sorted(folder.glob("0*"))] == [4, 5, 5, 6, 6, 7, 7]
    for missing in (4, 8, 0, -1):
        with pytest.raises(
            serving.SnapshotError, match=f"no version {missing}, only the versions 5 to 7"
        ):
            serving.load(folder, version=missing)
    with pytest.raises(TypeError, match="A version is an integer"):
        serving.load(folder, version="6")
    publish(sparse, folder, 8, keep=1)
    with pytest.raises(serving.SnapshotError, match=r"only version 8\. To keep more, export with"):
        serving.load(folder, version=7)
    assert len(list(folder.glob("0*"))) == 2


def test_a_folder_remembers_its_dtype_and_keep_until_a_call_names_others(folder):
    def summary():
        return [describe(str(folder))[key] for key in ("dtype", "loadable_versions")]

    serving.export(sparse := filled(5)[0], folder, dtype="int8", keep=3)
    serving.export(sparse, folder)
    serving.export(sparse, folder, delta=True)
    serving.compact(folder)
    assert summary() == ["int8", [2, 3, 4]]
    serving.export(sparse, folder, dtype="float16", keep=2)
    serving.export(sparse, folder)
    assert summary() == ["float16", [5, 6]]


def test_a_version_loaded_by_number_stays_also_in_a_worker(folder):
    sparse = one_table()
    for value in (1, 2):
        publish(sparse, folder, value, keep=2)
    snapshot = serving.load(folder, version=1)
    pickled = pickle.dumps(snapshot)
    for each in (snapshot, snapshot.pinned(), pickle.loads(pickled)):
        assert not each.refresh()
        assert value_of(each) == 1
    publish(sparse, folder, 3, keep=2)
    assert value_of(snapshot) == 1
    with pytest.raises(serving.SnapshotError, match="has no version 1"):
        pickle.loads(pickled)


@pytest.mark.parametrize("delta", [False, True])
def test_compacting_a_kept_version_rolls_every_server_back(folder, delta):
    sparse = one_table()
    publish(sparse, folder, 1, keep=2)
    publish(sparse, folder, 666, keep=2, delta=delta)
    snapshot = serving.load(folder)
    assert serving.compact(folder, version=1) == 3
    assert snapshot.refresh() and value_of(snapshot) == 1
    assert [ids.tolist() for ids in snapshot.changes("t", since=2)] == [[0], []]
    assert [ids.tolist() for ids in snapshot.changes("t", since=1)] == [[], []]
    publish(sparse, folder, 4, delta=True)
    assert snapshot.refresh() and value_of(snapshot) == 4


def test_the_manifest_grows_in_proportion_to_the_versions(folder):
    sparse, sizes = one_table(), []
    for version in range(1, 21):
        publish(sparse, folder, version, delta=version > 1, keep=99)
        sizes.append((folder / "snapshot.json").stat().st_size)
    assert sizes[19] < 2.1 * sizes[9]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m["kept"].reverse(), "does not begin with a base|out of order"),
        (lambda m: m["kept"].pop(), "keeps version 1 out of order"),
        (lambda m: m.update(keep=1), "keep is 1, but it has 3"),
        (lambda m: m["extra"].update(name="../x"), "'../x' is not the name"),
        (lambda m: m["kept"][0]["extra"].update(name="/x"), "'/x' is not the name"),
    ],
)
def test_kept_versions_that_do_not_fit_are_refused(folder, edit, message):
    for value in range(3):
        publish(one_table(), folder, value, keep=3)
    rewrite_manifest(folder, edit)
    with pytest.raises(serving.SnapshotError, match=message):
        serving.load(folder)


def test_scans_and_changes_agree_with_lookups(folder, tiny_chunks):
    trainer, contents = trained(), {}
    for version, delta in enumerate([False, True, True, False, True], start=1):
        trainer.train(STEPS[2 * version + 4 : 2 * version + 6])
        serving.export(trainer.model, folder, dtype="float16", delta=delta, keep=5)
        snapshot = serving.load(folder)
        for name, (vectors, found) in answers(snapshot).items():
            ids = torch.arange(31) if name == "plain" else ids_in()
            new = dict(zip(ids[found].tolist(), vectors[found].tolist(), strict=True))
            assert scanned(snapshot[name]) == new
            contents[name, version] = new
            for since in range(1, version + 1):
                assert_changes(snapshot, name, since, contents[name, since], new)
    assert_changes(serving.load(folder, version=2), "a", 5, contents["a", 5], contents["a", 2])
    assert max(len(ids) for ids, _ in snapshot["a"].scan_vectors()) == 6


def test_a_scan_stays_at_the_version_of_its_call(folder):
    sparse, ids, vectors = filled(9)
    serving.export(sparse, folder)
    snapshot = serving.load(folder)
    scan = snapshot["t"].scan_vectors()
    sparse.remove("t", ids)
    serving.export(sparse, folder)
    snapshot.refresh()
    assert list(snapshot["t"].scan_vectors()) == []
    snapshot.close()
    ((listed, rows),) = scan
    assert_equal(rows[listed.argsort()], vectors[ids.argsort()])


def test_changes_say_when_they_cannot_know(folder):
    sparse = one_table()
    for value, delta in enumerate([False, True, True]):
        publish(sparse, folder, value, delta=delta)
    snapshot = serving.load(folder)
    serving.compact(folder)
    snapshot.refresh()
    assert [len(ids) for ids in snapshot.changes("t", since=3)] == [0, 0]
    for since, message in (
        (2, "2 is too old.*scan_vectors"),
        (5, "no version 5"),
        (0, "no version 0"),
    ):
        with pytest.raises(serving.SnapshotError, match=message):
            snapshot.changes("t", since=since)
    with pytest.raises(KeyError, match="no table 'u'"):
        snapshot.changes("u", since=4)

    shutil.rmtree(folder)  # the same numbers come to mean other versions
    for value in range(5):
        publish(sparse, folder, 10 + value, delta=value > 0)
    snapshot.refresh()
    with pytest.raises(serving.SnapshotError, match=r"4 is too old.*has been replaced"):
        snapshot.changes("t", since=4)
    serving.export(filled(1, name="u")[0], folder, extra={}, keep=2)
    snapshot.refresh()
    with pytest.raises(serving.SnapshotError, match="has no table 'u'"):
        snapshot.changes("u", since=5)


def test_in_another_dtype_every_id_counts_as_written(folder):
    sparse, ids, _ = filled(9)
    for dtype in ("float32", "int8"):
        serving.export(sparse, folder, dtype=dtype, keep=2)
    assert sorted(serving.load(folder).changes("t", since=1)[0].tolist()) == sorted(ids.tolist())


ACTIONS = st.tuples(
    st.sampled_from(["delta", "delta", "delta", "base", "fold", "back"]),
    st.lists(st.integers(-3, 30), min_size=1, max_size=9),
    st.integers(0, 1),
)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=6)
@given(keep=st.integers(2, 4), actions=st.lists(ACTIONS, min_size=5, max_size=10))
def test_any_history_matches_a_dict_for_each_version(tmp_path_factory, keep, actions):
    folder, asked = tmp_path_factory.mktemp("history"), torch.arange(-3, 31)
    sparse = one_table(14, 3, num_partitions=2, hold_steps=1)
    sparse(ids_only(f=asked[:0]))
    contents, base = {serving.export(sparse, folder, keep=keep): {}}, 1
    snapshot = serving.load(folder)
    for action, ids, value in actions:
        if action in ("fold", "back"):
            source = max(len(contents) - (action == "back"), 1)
            version = serving.compact(folder, version=source)
            contents[version] = contents[source]
        else:  # with two values, ids often return to what they were
            sparse.write_vectors("t", torch.tensor(ids), torch.full((len(ids), 3), float(value)))
            version = serving.export(sparse, folder, delta=action == "delta", keep=keep)
            vectors, found = sparse.read_vectors("t", asked)
            contents[version] = dict(
                zip(asked[found].tolist(), vectors[found].tolist(), strict=True)
            )
        base = base if action == "delta" else version
        snapshot.refresh()
        for kept in list(contents)[-keep:]:
            assert scanned(serving.load(folder, version=kept)["t"]) == contents[kept]
        for since in range(max(min(base, version - keep + 1), 1), version + 1):
            assert_changes(snapshot, "t", since, contents[since], contents[version])
