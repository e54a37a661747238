"""Misuse raises, names its cause, and changes nothing."""

import copy

import pytest
import torch
import torchrec
from torchrec.modules import mc_modules as theirs

import mc_modules as mc

from ..models import CPU, Case, collection_of, ids_only, managed


def lengths_of(*lengths):
    return torchrec.KeyedJaggedTensor(list("xyz"), torch.arange(3), lengths=torch.tensor(lengths))


@pytest.mark.parametrize(
    ("case", "features", "error", "message"),
    [
        (Case(), ids_only(x=[1], y=[2]), KeyError, "Table 'b' needs the feature 'z'"),
        (Case(), ids_only(x=[1.0], y=[2.0], z=[3.0]), TypeError, "integers, not torch.float32"),
        (Case(), ids_only(x=[True], y=[True], z=[False]), TypeError, "integers, not torch.bool"),
        (Case(), lengths_of(1, 1, 2), ValueError, "lengths add up to 4"),
        (Case(), lengths_of(2, -1, 2), ValueError, "negative"),
        (Case(), lengths_of(2, -1, 1, 0, 1, 0), ValueError, "negative"),
        (Case(), {"x": torch.arange(3)}, TypeError, "KeyedJaggedTensor"),
        (Case(weighted=True), ids_only(x=[1], y=[2], z=[3]), ValueError, "one weight for each"),
    ],
)
def test_a_bad_batch(case, features, error, message):
    sparse = managed(case)
    before = copy.deepcopy(sparse.state_dict())
    with pytest.raises(error, match=message):
        sparse(features)
    torch.testing.assert_close(sparse.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eviction": "fifo"}, "Table 'a': eviction must be one of"),
        ({"admission": 2}, "AfterSightings"),
        ({"hold_steps": 0}, "hold_steps must be between 1"),
        ({"hold_steps": 1.5}, "hold_steps must be an integer"),
        ({"num_partitions": 26}, "Table 'b': num_partitions for 50 rows"),
        ({"backend": "cuda"}, "backend must be"),
        ({"evicton": "lru"}, "evicton"),
        ({"tables": ["c"]}, r"tables names \['c'\]"),
        ({"tables": "a"}, "takes a list"),
        ({"tables": ["a"], "seed": {"b": 1}}, r"seed names \['b'\]"),
        ({"read_only_features": ["w"]}, r"read_only_features names \['w'\]"),
    ],
)
def test_a_bad_option(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mc.manage(collection_of(Case()), **options)


def test_modules_that_do_not_fit_their_tables():
    configs, module = collection_of(Case()).embedding_bag_configs(), mc.ManagedCollisionModule(96)
    foreign = theirs.MCHManagedCollisionModule(50, CPU, theirs.LFU_EvictionPolicy(), 1)
    for modules, message in [
        ({"a": module}, "one config and one module"),
        ({"a": module, "b": module}, "shares its module"),
        ({"a": module, "b": mc.ManagedCollisionModule(51)}, "has 50 rows, and its module 51"),
        ({"a": module, "b": foreign}, "Import the managed-collision module from mc_modules"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            mc.ManagedCollisionCollection(modules, configs)


def test_an_optimizer_of_other_parameters():
    with pytest.raises(ValueError, match="trains none of the tables"):
        managed(Case()).attach_optimizer(torch.optim.SGD(managed(Case()).parameters()))


def test_training_a_map_apart_from_its_embeddings_is_refused():
    sparse = managed(Case())
    module = sparse.managed_collision_collection.managed_collision_modules["a"]
    features = ids_only(x=[1, 2]).to_dict()
    for call in (lambda: module.id_map(torch.arange(3)), lambda: module(features)):
        with pytest.raises(RuntimeError, match="Train it through that collection"):
            call()
    assert sparse.steps("a") == 0
    assert len(module.eval()(features)["x"].values()) == 2


def test_overflow_warns_once():
    id_map = mc.IdMap(4, admission="always")
    with pytest.warns(RuntimeWarning, match="is full") as caught:
        id_map(torch.arange(10))
        id_map(torch.arange(10))
    assert (len(caught), id_map.stats().overflows) == (1, 14)
