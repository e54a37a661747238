"""The classes with TorchRec's names and signatures."""

import inspect

import pytest
import torch
import torchrec
from torchrec.distributed import mc_embedding, mc_embeddingbag
from torchrec.distributed import mc_modules as their_sharding
from torchrec.models.dlrm import DLRM
from torchrec.modules import hash_mc_evictions, hash_mc_modules, mc_embedding_modules
from torchrec.modules import mc_modules as theirs

import mc_modules as mc
import sharding

from ..models import CPU, Case, Spec, collection_of, ids_only


def jagged(*ids):
    return torchrec.JaggedTensor(torch.tensor(ids), lengths=torch.tensor([len(ids)]))


@pytest.mark.parametrize(
    ("ours", "home", "name"),
    [
        (mc, theirs, "MCHManagedCollisionModule"),
        (mc, hash_mc_modules, "HashZchManagedCollisionModule"),
        (mc, hash_mc_evictions, "HashZchEvictionConfig"),
        (mc, theirs, "LFU_EvictionPolicy"),
        (mc, theirs, "LRU_EvictionPolicy"),
        (mc, theirs, "DistanceLFU_EvictionPolicy"),
        (mc, theirs, "ManagedCollisionCollection"),
        (mc, mc_embedding_modules, "ManagedCollisionEmbeddingBagCollection"),
        (mc, mc_embedding_modules, "ManagedCollisionEmbeddingCollection"),
        (sharding, their_sharding, "ManagedCollisionCollectionSharder"),
        (sharding, mc_embeddingbag, "ManagedCollisionEmbeddingBagCollectionSharder"),
        (sharding, mc_embedding, "ManagedCollisionEmbeddingCollectionSharder"),
    ],
)
def test_torchrecs_arguments_are_taken_in_its_order(ours, home, name):
    wanted, taken = (list(inspect.signature(getattr(m, name)).parameters) for m in (home, ours))
    assert taken[: len(wanted)] == wanted


@pytest.mark.parametrize("home", [mc, theirs])
@pytest.mark.parametrize(
    ("policy", "eviction"), [("LFU", "lfu"), ("LRU", "lru"), ("DistanceLFU", "frequency")]
)
def test_a_front_is_the_engine_under_the_matching_policy(home, policy, eviction):
    front = mc.MCHManagedCollisionModule(64, CPU, getattr(home, f"{policy}_EvictionPolicy")(), 10)
    engine = mc.IdMap(64, eviction=eviction)
    for ids in (torch.rand(40, 10, generator=torch.manual_seed(0)) ** 2 * 300).long():
        assert torch.equal(front({"x": jagged(*ids.tolist())})["x"].values(), engine(ids))


@pytest.mark.parametrize("home", [mc, theirs])
@pytest.mark.parametrize(
    ("policy", "exponent", "eviction"),
    [("LRU", 2.5, "lru"), ("LRU", -1, None), ("DistanceLFU", 0, "lfu"), ("DistanceLFU", 2, None)],
)
def test_a_decay_exponent_is_followed_or_refused(home, policy, exponent, eviction):
    arguments = 64, CPU, getattr(home, f"{policy}_EvictionPolicy")(exponent), 1
    if eviction is None:
        with pytest.raises(ValueError, match=f"decay_exponent={exponent}"):
            mc.MCHManagedCollisionModule(*arguments)
    else:
        assert f"eviction={eviction!r}" in repr(mc.MCHManagedCollisionModule(*arguments))
    assert "eviction='none'" in repr(mc.MCHManagedCollisionModule(*arguments, eviction="none"))


@pytest.mark.parametrize("need_preprocess", [True, False])
def test_input_hash_func_comes_first(need_preprocess):
    module = mc.MCHManagedCollisionModule(96, CPU, mc.LFU_EvictionPolicy(), 1, 10, torch.remainder)
    configs = collection_of(Case((Spec("a", ("x",)),))).embedding_bag_configs()
    maps = mc.ManagedCollisionCollection({"a": module}, configs, need_preprocess)
    rows = maps(ids_only(x=[3, 13, 4])).values().tolist()
    assert len(set(rows)) == (2 if need_preprocess else 3)


@pytest.mark.parametrize("steps", [3, 40])
def test_evict_lists_the_rows_reused_since_it_was_last_called(steps):
    module, reused = mc.ManagedCollisionModule(101, admission="always"), set()
    module({"x": jagged(*range(60)), "y": jagged(*range(50, 100))})
    module({"x": jagged(0)})
    assert module.evict() is None
    for step in range(steps):
        module({"x": jagged(1000 + step)})
        reused.update(module.last_changes().evicted_rows.tolist())
    assert module.evict().tolist() == sorted(reused) != []
    assert module.evict() is None
    assert module.open_slots().tolist() == [100 - module.stats().occupancy]


def test_profile_then_remap_is_forward():
    split, whole, features = *(mc.ManagedCollisionModule(50) for _ in "ab"), {"x": jagged(7, 8, 7)}
    rows = split.remap(split.profile(split.preprocess(features)))["x"].values()
    assert torch.equal(rows, whole(features)["x"].values())


def test_remapped_features_are_the_rows_that_were_read():
    bags = collection_of(Case())
    modules = {"a": mc.ManagedCollisionModule(96), "b": mc.ManagedCollisionModule(50)}
    maps = mc.ManagedCollisionCollection(modules, bags.embedding_bag_configs())
    sparse = mc.ManagedCollisionEmbeddingBagCollection(bags, maps, return_remapped_features=True)
    output, rows = sparse(ids_only(z=[1, 2], y=[2**60, -4], x=[5, 5]))
    assert torch.equal(output.values(), bags(rows).values())
    assert sparse._embedding_bag_collection is sparse._embedding_module is bags
    assert sparse._managed_collision_collection is maps


def test_torchrecs_dlrm_takes_a_managed_collection():
    model = DLRM(mc.manage(collection_of(Case())), 3, [8, 4], [8, 1])
    logits = model(torch.ones(2, 3), ids_only(x=[2**62, -1], y=[0, 1], z=[7, 7]))
    logits.sum().backward()
    assert logits.shape == (2, 1)
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_manage_takes_options_for_all_tables_or_each():
    sparse = mc.manage(collection_of(Case()), eviction={"b": "lru"}, hold_steps=5)
    modules = sparse.managed_collision_collection.managed_collision_modules
    assert "eviction='frequency', admission='auto', hold_steps=5" in repr(modules["a"])
    assert "eviction='lru', admission='auto', hold_steps=5" in repr(modules["b"])
