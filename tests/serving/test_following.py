"""A refresh never changes what a module or a table takes and returns."""

import copy
import gc
import os
import pickle
import resource
import shutil
from contextlib import ExitStack

import pytest
import torch
import torchrec
from torch import nn

import mc_modules as mc
from mc_modules import serving

from ..models import ids_only
from ..releases import recipes
from .helpers import one_table

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")

IDS, BATCH = torch.tensor([7, -1]), ids_only(f=[7], g=[7])


def model(value, names="t", dim=4, features=("f",), tables=None, **more):
    """Every number of a known id's vector is `value`."""
    configs = [
        torchrec.EmbeddingBagConfig(64, dim, name, feature_names=list(features), **more)
        for name in names
    ]
    sparse = mc.manage(torchrec.EmbeddingBagCollection(configs), tables=tables)
    for name in tables or names:
        sparse.write_vectors(name, IDS, torch.full((2, dim), float(value)))
    return sparse


def answer(module):
    output = module(BATCH)
    return output.keys(), output.values().tolist()


@pytest.mark.parametrize("change", [{"names": "ut"}, {"features": "gf"}])
def test_a_module_follows_a_version_with_more_and_keeps_its_own_outputs(folder, change):
    serving.export(model(1), folder)
    module = (snapshot := serving.load(folder)).module()
    traced = torch.fx.symbolic_trace(module)
    serving.export(model(2, **change), folder)
    assert snapshot.refresh()
    for own in (module, traced, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert answer(own) == (["f"], [[2.0] * 4])
    assert len(answer(snapshot.module())[0]) == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"names": "u"}, "no table 't'"),
        ({"dim": 8}, "another width"),
        ({"names": "tu", "tables": ["u"]}, "managed in only one"),
        ({"features": "g"}, "lacks the features ['f']"),
        ({"pooling": torchrec.PoolingType.MEAN}, "pooled in another way"),
    ],
)
def test_a_module_stays_at_the_last_version_that_fits_it(folder, caplog, change, cause):
    serving.export(model(1), folder)
    module = (snapshot := serving.load(folder)).module()
    for trained in (model(2), model(3, **change)):
        serving.export(trained, folder)
        assert snapshot.refresh()
    assert answer(module) == (["f"], [[2.0] * 4])
    assert cause in caplog.text and "stays at version 2" in caplog.text
    assert answer(snapshot.module())[1][0][-1] == 3
    assert answer(copy.deepcopy(module)) == answer(module)
    with pytest.raises(serving.SnapshotError, match="no longer has the version"):
        pickle.loads(pickle.dumps(module))
    serving.export(model(4), folder)
    assert snapshot.refresh() and answer(module) == (["f"], [[4.0] * 4])
    snapshot.close()
    with pytest.raises(serving.SnapshotError, match="is closed"):
        answer(module)


@pytest.mark.parametrize("change", [{"names": "u"}, {"dim": 8}])
def test_a_table_stays_too(folder, change):
    serving.export(model(1), folder)
    table = (snapshot := serving.load(folder))["t"]
    serving.export(model(2, **change), folder)
    assert snapshot.refresh()
    assert (table.dim, len(table), table.lookup(IDS)[0].tolist()) == (4, 2, [[1.0] * 4] * 2)


@pytest.mark.parametrize("frozen", [False, True])
def test_two_towers_with_tables_of_one_name_are_one_version(folder, frozen):
    towers = nn.ModuleDict({"user": model(1, "tu"), "item": nn.Sequential(model(-1, "tv"))})
    serving.export(torch.compile(towers), folder, delta=True)
    snapshot = serving.load(folder)
    assert list(snapshot) == ["user.t", "u", "item.0.t", "v"]
    user, item = (snapshot.module(name, frozen=frozen) for name in ("user.t", "item.0.t"))
    assert (answer(user), answer(item)) == (answer(towers.user), answer(towers.item))
    assert [config.name for config in item.embedding_bag_configs()] == ["t", "v"]
    towers.user.write_vectors("t", IDS, torch.zeros(2, 4))
    serving.export(towers, folder, delta=True)
    assert snapshot.refresh()
    assert [snapshot[name].lookup(IDS)[0].mean() for name in snapshot] == [0, 1, -1, -1]


def test_the_plain_loop_works_from_its_first_turn_and_never_runs_out_of_descriptors(folder):
    sparse, limits = model(0), resource.getrlimit(resource.RLIMIT_NOFILE)
    assert serving.export(sparse, folder, delta=True) == 1
    snapshot = serving.load(folder)
    gc.collect()  # or earlier tests' files would free their descriptors meanwhile
    highest, spare = max(map(int, os.listdir("/proc/self/fd"))), 12
    with ExitStack() as stack:
        while stack.enter_context(open(os.devnull)).fileno() < highest:
            pass  # takes the free ones in between
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (highest + spare, limits[1]))
        for turn in range(2, 2 + 2 * spare):
            sparse.write_vectors("t", IDS, torch.full((2, 4), float(turn)))
            assert serving.export(sparse, folder, delta=True) == turn
        assert snapshot.refresh() and serving.compact(folder) == turn + 1
    assert snapshot["t"].lookup(IDS)[0].mean() == turn


def test_a_copy_keeps_a_version_whose_files_are_gone(folder):
    serving.export(model(1), folder)
    module = serving.load(folder).module()
    serving.export(model(2), folder)
    assert answer(copy.deepcopy(module)) == (["f"], [[1.0] * 4])


def test_a_new_tower_can_start_untrained_beside_a_served_one(folder):
    towers = nn.ModuleDict({"user": model(1)})
    serving.export(towers, folder)
    towers["item"] = one_table()
    serving.export(towers, folder)
    assert {name: len(serving.load(folder)[name]) for name in ("user.t", "item.t")} == {
        "user.t": 2,
        "item.t": 0,
    }
    with pytest.raises(serving.SnapshotError, match="have not been trained"):
        serving.export(nn.ModuleDict({"user": one_table(), "item": model(1)}), folder)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_refresh_can_leave_an_input_hash_func_unused(folder, frozen):
    features = recipes.features(29)
    for sparse in (hashing := recipes.mch(), plain := recipes.pooled()):
        recipes.train(sparse, range(30))
    serving.export(hashing, folder)
    snapshot = serving.load(folder, input_hash_funcs=dict.fromkeys("ab", recipes.times_31))
    serving.export(plain, folder)
    assert snapshot.refresh()
    assert snapshot.module(frozen=frozen)(features).values().equal(plain.eval()(features).values())


def test_changes_never_takes_a_replaced_folders_number_for_the_new_ones(folder):
    for value in (1, 2):
        serving.export(model(value), folder, delta=True)
    snapshot = serving.load(folder)
    shutil.rmtree(folder)
    for _ in range(3):
        serving.export(model(3), folder, delta=True)
        snapshot.refresh()
    with pytest.raises(serving.SnapshotError, match=r"too old.*Call serving.load\(\) again"):
        snapshot.changes("t", since=2)
    again = serving.load(folder)
    assert not any(map(len, again.changes("t", since=again.version)))


@pytest.mark.parametrize(
    "build", [one_table, lambda: nn.ModuleDict({"left": model(1), "right": one_table()})]
)
def test_an_untrained_table_does_not_replace_a_tower_under_another_path(folder, build):
    serving.export(nn.ModuleDict({"user": model(1), "item": model(2)}), folder)
    with pytest.raises(serving.SnapshotError, match="have not been trained"):
        serving.export(build(), folder)
