"""The front with the signature of TorchRec's `HashZchManagedCollisionModule`."""

import pickle

import pytest
import torch
import torchrec
from torchrec.modules import hash_mc_evictions as theirs

import mc_modules as mc

from ..models import CPU, Case, Spec, Trainer, collection_of, ids_only

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")

CASE = Case((Spec("a", ("x", "y_ReadOnly")),))


def rows_of(method, ids, name="x"):
    features = {name: torchrec.JaggedTensor(ids, lengths=torch.tensor([len(ids)]))}
    return method(features)[name].values()


@pytest.mark.parametrize("home", [mc, theirs])
@pytest.mark.parametrize(
    ("policy", "config", "options", "eviction"),
    [
        (None, {}, {}, "none"),
        ("LRU", {}, {}, "lru"),
        ("LRU", {"single_ttl": 4}, {"steps_per_hour": 1}, mc.TimeToLive(4)),
        ("SINGLE_TTL", {"single_ttl": -1}, {}, "lru"),
        ("SINGLE_TTL", {"single_ttl": 2}, {"steps_per_hour": 4.5}, mc.TimeToLive(9)),
        ("PER_FEATURE_TTL", {"per_feature_ttl": [4, 4]}, {"steps_per_hour": 2}, mc.TimeToLive(8)),
        ("PER_FEATURE_TTL", {"per_feature_ttl": [8, 3]}, {"eviction": "lru"}, "lru"),
        ("SINGLE_TTL", {"single_ttl": 9}, {"eviction": "lfu"}, "lfu"),
    ],
)
def test_it_is_the_engine_under_the_matching_policy(home, policy, config, options, eviction):
    front = mc.HashZchManagedCollisionModule(
        zch_size=64,
        device=CPU,
        total_num_buckets=2,
        eviction_policy_name=policy and home.HashZchEvictionPolicyName[f"{policy}_EVICTION"],
        eviction_config=home.HashZchEvictionConfig(features=["x", "y"], **config),
        **options,
    )
    engine = mc.IdMap(64, eviction=eviction, num_partitions=2)
    assert repr(front.id_map) == repr(engine)
    for ids in (torch.rand(40, 10, generator=torch.manual_seed(0)) ** 2 * 300).long():
        assert torch.equal(rows_of(front, ids), engine(ids))
    assert (front.buckets(), front.output_size(), front.input_size()) == (2, 64, 0)


@pytest.mark.parametrize(
    ("policy", "config", "steps_per_hour", "cause"),
    [
        ("SINGLE_TTL", {"single_ttl": 24}, None, "24 hours.*steps_per_hour"),
        ("LRU", {"single_ttl": 24}, None, "24 hours.*steps_per_hour"),
        ("PER_FEATURE_TTL", {"per_feature_ttl": [24, 24]}, None, "24 hours.*steps_per_hour"),
        ("PER_FEATURE_TTL", {"per_feature_ttl": [24, 1]}, 9, "different times"),
        ("SINGLE_TTL", {"per_feature_ttl": [24, 24]}, 9, "needs eviction_config's single_ttl"),
    ],
)
def test_a_time_to_live_that_cannot_be_kept_is_refused(policy, config, steps_per_hour, cause):
    arguments = {
        "eviction_policy_name": mc.HashZchEvictionPolicyName[f"{policy}_EVICTION"],
        "eviction_config": mc.HashZchEvictionConfig(["x", "y"], **config),
    }
    with pytest.raises(ValueError, match=cause):
        mc.HashZchManagedCollisionModule(20, CPU, 2, steps_per_hour=steps_per_hour, **arguments)


def test_remap_admits_and_profile_does_not():
    module, ids = mc.HashZchManagedCollisionModule(100, CPU, 2), torch.arange(10)
    assert torch.equal(rows_of(module.profile, ids), ids)
    assert module.stats().lookups == 0
    assert torch.equal(rows_of(module.remap, ids), module.id_map.find(ids))
    rows_of(module, ids + 10, "x_readonly")
    assert module.stats().occupancy == 10


def test_inference_mode_outlasts_train_and_pickling():
    module = mc.HashZchManagedCollisionModule(100, CPU, 2, is_inference=True)
    module = pickle.loads(pickle.dumps(module)).train()
    occupancies = []
    for index, enter in enumerate(
        [module.train, module.reset_training_mode, module.reset_intrainer_bulk_eval_mode]
    ):
        enter()
        rows_of(module, torch.tensor([index]))
        occupancies.append(module.stats().occupancy)
    assert occupancies == [0, 1, 1]


def test_opting_in_gives_each_occurrence_its_chance():
    module = mc.HashZchManagedCollisionModule(
        20_000, CPU, 4, opt_in_prob=10, percent_reserved_slots=5
    )
    rows_of(module, torch.arange(4000).repeat(5))
    assert module.stats().occupancy == pytest.approx(4000 * (1 - 0.9**5), rel=0.08)


@pytest.mark.parametrize(
    "options",
    [
        {"start_bucket": 1},
        {"end_bucket": 1},
        {"disable_fallback": True},
        {"write_runtime_meta_dim": 2},
        {"opt_in_prob": 101},
        {"opt_in_prob": 0},
        {"eviction_policy_name": "lru"},
        {"steps_per_hour": 0, "eviction_policy_name": mc.HashZchEvictionPolicyName.LRU_EVICTION},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_cannot_be_done_is_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        mc.HashZchManagedCollisionModule(20, CPU, 2, **options)


def ids_that_get_rows():
    bags = collection_of(CASE)
    modules = {"a": mc.HashZchManagedCollisionModule(96, CPU, 3)}
    maps = mc.ManagedCollisionCollection(modules, bags.embedding_bag_configs())
    sparse = Trainer(CASE, mc.ManagedCollisionEmbeddingBagCollection(bags, maps)).sparse
    sparse(ids_only(x=[0, 1], y_ReadOnly=[2, 3]))[0].values()
    return sparse.read_vectors("a", torch.arange(4))[1].tolist()


def test_a_collection_heeds_the_read_only_suffix_sharded_or_not(ranks):
    assert [ids_that_get_rows(), *ranks(2, ids_that_get_rows)] == [[True, True, False, False]] * 3
