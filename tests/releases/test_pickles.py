"""Modules that releases pickled or exported load, and go on as they did there."""

import io
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import mc_modules as mc

from . import recipes

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")


@pytest.fixture(autouse=True, params=["pickles_v1", "pickles_v2"])
def results(request, tmp_path, monkeypatch):
    """The pickles name their store and their snapshot by relative paths."""
    folder = Path(__file__).parents[1] / "fixtures" / request.param
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    return torch.load("results.pt", weights_only=True)


def load(name):
    return torch.load(f"{name}.pt", weights_only=False)


def assert_as_recorded(got, recorded):
    assert list(got) == list(recorded)
    torch.testing.assert_close(got, recorded, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", recipes.MODULES)
def test_a_pickled_module_trains_on(results, name):
    assert_as_recorded(recipes.carry_on(load(name)), results[name])


@pytest.mark.parametrize("name", recipes.MODULES)
def test_a_new_module_trains_to_the_same_maps_and_outputs(results, name):
    shutil.rmtree("store")
    torch.manual_seed(0)
    module = recipes.MODULES[name]()
    recipes.train(module, range(30))
    assert_as_recorded(recipes.carry_on(module), results[name])


class Naming(pickle.Unpickler):
    """Notes the names of this library that a pickle has."""

    def __init__(self, module):
        super().__init__(io.BytesIO(pickle.dumps(module)))
        self.names = set()

    def find_class(self, module, name):
        if module.startswith("mc_modules"):
            self.names.add(name.split(".")[0])
        return super().find_class(module, name)


@pytest.mark.parametrize("name", recipes.MODULES)
def test_an_old_module_is_pickled_anew_in_public_names(results, name):
    unpickler = Naming(load(name))
    assert_as_recorded(recipes.carry_on(unpickler.load()), results[name])
    assert unpickler.names - {*mc.__all__, *mc.store.__all__} == set()


def test_a_pickled_id_map_keeps_its_ids_options_and_stats(results):
    id_map = load("id_map")
    assert repr(id_map) == (
        "IdMap(20, eviction='lru', admission=WithProbability(probability=0.9), hold_steps=1, "
        "num_partitions=1)"
    )
    assert (id_map.stats().lookups, id_map.stats().occupancy) == (40, 19)
    assert torch.equal(id_map.last_changes().evicted_ids, results["id_map"]["evicted"])
    assert torch.equal(id_map(torch.arange(35, 45)), results["id_map"]["rows"])


@pytest.mark.parametrize("name", ["served", "served_frozen", "served_traced"])
def test_a_pickled_module_of_a_snapshot_serves(results, name):
    torch.testing.assert_close(load(name)(recipes.features(29)).values(), results["served"])


def test_a_pickled_snapshot_serves(results):
    vectors, found = load("snapshot")["a"].lookup(recipes.features(29)["x"].values())
    assert found.all()
    assert torch.equal(vectors, results["snapshot"])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch reads no later release's programs")
def test_an_exported_program_runs(results):
    mc.IdMap(2)  # registers the ops
    batch = recipes.features(29)
    output = torch.export.load("exported.pt2").module()(batch.values(), batch.lengths())
    torch.testing.assert_close(output, results["served"])
