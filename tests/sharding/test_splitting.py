"""Sharding refuses a table that it would make two of."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed import DistributedModelParallel, ShardingEnv

import mc_modules as mc
import sharding

from ..models import CPU, Case, Spec, collection_of, ids_only, managed, plan_for

ONE = Case((Spec("a", ("x",)),))


def shard(*modules):
    return DistributedModelParallel(
        nn.Sequential(*modules), device=CPU, sharders=sharding.default_sharders()
    )


def behind(module):
    bags = collection_of(ONE)
    maps = mc.ManagedCollisionCollection({"a": module}, bags.embedding_bag_configs())
    return mc.ManagedCollisionEmbeddingBagCollection(bags, maps)


def tied(first, second):
    holder = second if isinstance(second, nn.Linear) else second.embedding_bags["a"]
    holder.weight = first.embedding_bags["a"].weight
    return first, second


def refusals():
    module = mc.ManagedCollisionModule
    for build in (
        lambda: tied(*map(behind, [module(96)] * 2)),
        lambda: map(behind, [module(96)] * 2),
        lambda: tied(managed(ONE), managed(ONE)),
        lambda: tied(managed(ONE), nn.Linear(4, 96)),
        lambda: (sparse := managed(ONE), sparse.embedding_bags["a"]),
        lambda: (mc.manage(bags := collection_of(ONE)), nn.Sequential(bags)),
    ):
        with pytest.raises(ValueError, match=r"\['a'\] share their maps or their weights"):
            shard(*build())
    modules = tied(managed(ONE), nn.Linear(4, 96))
    gc.freeze()
    with pytest.raises(ValueError, match="share their maps or their weights"):
        shard(*modules)
    (layer := nn.Linear(4, 96)).weight = (bags := collection_of(ONE)).embedding_bags["a"].weight
    gc.freeze()
    with pytest.raises(ValueError, match="share their maps or their weights"):
        shard(mc.manage(bags), layer)
    sparse, sharders = managed(ONE), sharding.default_sharders()
    plan, env = plan_for(ONE, sparse, sharders), ShardingEnv.from_process_group(dist.group.WORLD)
    first = sharders[0].shard(sparse, plan, env, CPU, "user")  # noqa: F841 (it is in the model)
    with pytest.raises(ValueError, match="in the model twice, as 'user' and 'item'"):
        sharders[0].shard(sparse, plan, env, CPU, "item")  # as older TorchRecs do

    sparse, features = managed(ONE), ids_only(x=[1])
    twin, model = copy.deepcopy(sparse), shard(sparse, sparse).module  # it replaces the first alone
    with pytest.raises(RuntimeError, match="keep it under one name"):
        model[1](features)
    assert torch.equal(model[0](features).values(), twin(features).values())
    sparse.load_state_dict(twin.state_dict())  # it is a model of its own again
    assert sparse.steps("a") == 1


def shard_beside_other_references():
    baseline = nn.Sequential(bags := collection_of(ONE))  # a model that is not being sharded
    named = {"emb": bags.embedding_bags["a"].weight}
    model = shard(mc.manage(bags)).module
    model(ids_only(x=[1])).values()
    return len(baseline), len(named), model[0].steps("a")


def test_a_reference_from_outside_the_model_is_no_sharing(ranks):
    assert ranks(2, shard_beside_other_references) == [(1, 1, 1)] * 2


def test_a_table_that_modules_share_is_refused(ranks):
    ranks(2, refusals)
