"""TorchRec's trained collections become ours."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_modules as theirs
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

import mc_modules as mc

from ..models import CPU, Case, Spec, Trainer, collection_of, ids_only, plan_for

SOURCE = Case((Spec("a", ("x",), rows=64),))
TARGET = Case((Spec("a", ("x",), rows=120),))
IDS = torch.arange(1, 41) * (22 * 10**16 + 7)  # sharded MCH gives each rank a range of ids


def their_collection(module):
    bags = collection_of(SOURCE)
    maps = theirs.ManagedCollisionCollection({"a": module}, bags.embedding_bag_configs())
    return ManagedCollisionEmbeddingBagCollection(bags, maps)


def vectors_in(source):
    output = source.eval()(ids_only(x=IDS))[0]
    return (output.wait() if hasattr(output, "wait") else output).values().detach()


def convert_mch(policy, shard_source, as_state_dict):
    source = their_collection(theirs.MCHManagedCollisionModule(64, CPU, policy(), 1, buckets=2))
    if shard_source:
        torch.manual_seed(dist.get_rank())  # sharding draws new weights
        sharders = get_default_sharders()
        plan = ShardingPlan({"0": plan_for(SOURCE, source, sharders)})
        source = DistributedModelParallel(nn.Sequential(source), None, CPU, plan, sharders)
    with torch.no_grad():
        for _ in range(3):
            source(ids_only(x=IDS))
    target = Trainer(TARGET)
    assert mc.convert(source.state_dict() if as_state_dict else source, target.model) == {"a": 0}
    vectors, found = target.sparse.read_vectors("a", IDS)
    assert found.all() and len(vectors.unique(dim=0)) == len(IDS)
    assert target.sparse.stats(all_ranks=dist.is_initialized())["a"].occupancy == len(IDS)
    return vectors, vectors_in(source)


@pytest.mark.parametrize(
    ("policy", "as_state_dict"), [("LFU", False), ("LRU", True), ("DistanceLFU", True)]
)
def test_mch_ids_keep_their_vectors(policy, as_state_dict):
    policy = getattr(theirs, f"{policy}_EvictionPolicy")
    assert torch.equal(*convert_mch(policy, False, as_state_dict))


@pytest.mark.parametrize("shard_source", [False, True])
def test_mch_converts_into_a_sharded_collection(ranks, shard_source):
    for ours, expected in ranks(2, convert_mch, theirs.LFU_EvictionPolicy, shard_source, False):
        assert torch.equal(ours, expected)


def test_hash_zch_ids_keep_their_vectors():
    module = HashZchManagedCollisionModule(64, CPU, total_num_buckets=1, max_probe=64).eval()
    source = their_collection(module)
    identities = module._hash_zch_identities.data.view(-1)  # it cannot insert on a CPU
    homes = module(ids_only(x=IDS).to_dict())["x"].values().tolist()
    for id_, row in zip(IDS.tolist(), homes, strict=True):
        while identities[row] != -1:
            row = (row + 1) % 64
        identities[row] = id_
    target = Trainer(TARGET).sparse
    assert mc.convert(source, target) == {"a": 0}
    assert torch.equal(target.eval()(ids_only(x=IDS)).values(), vectors_in(source))
    assert target.stats()["a"].fallback_reads == 0


def test_a_source_without_such_a_map_is_refused():
    with pytest.raises(ValueError, match="no MCH or HashZch map"):
        mc.convert(collection_of(SOURCE), Trainer(TARGET).sparse)
