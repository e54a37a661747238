"""TorchRec's tools for unsharded models work on a managed collection, or are refused by name."""

import copy

import pytest
import torch
from torch import nn
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import fuse_embedding_optimizer

import mc_modules as mc

from ..models import CPU, Case, collection_of, draw_samples, features_of, ids_only, managed

FEATURES = ids_only(x=[2**60, 5], y=[5, -1], z=[7, 8])
WEIGHTED = Case(weighted=True)


def processed(bags):
    return FeatureProcessedEmbeddingBagCollection(
        bags, PositionWeightedModuleCollection(dict.fromkeys("xyz", 3))
    )


def test_fusing_the_optimizer_is_refused():
    with pytest.raises(TypeError, match=r"FusedEmbeddingBagCollection.*fused_params"):
        fuse_embedding_optimizer(nn.Sequential(managed(Case())), torch.optim.SGD, {"lr": 0.1}, CPU)


def test_a_collection_that_replaces_the_one_inside_is_the_one_that_is_read():
    sparse = managed(Case())
    before = sparse(FEATURES).values()
    doubled = copy.deepcopy(sparse.embedding_module)
    for parameter in doubled.parameters():
        parameter.data *= 2
    sparse._embedding_module = doubled
    assert torch.equal(sparse(FEATURES).values(), 2 * before)


def test_feature_processors_go_around_a_managed_collection():
    sparse = managed(WEIGHTED)
    ours, features = processed(sparse), features_of(draw_samples(WEIGHTED, 1)[0], "xyz")
    output = ours(features).values()
    rows = sparse.managed_collision_collection.eval()(features)
    theirs = processed(copy.deepcopy(sparse.embedding_module))
    expected = theirs(rows).values()
    torch.testing.assert_close(output, expected)
    output.square().sum().backward(), expected.square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (ours, theirs)))


def test_feature_processors_inside_are_refused_with_the_way_that_works():
    inner = processed(collection_of(WEIGHTED))
    with pytest.raises(TypeError, match="goes around a managed collection"):
        mc.manage(inner)
    with pytest.raises(TypeError, match="goes around a managed collection"):
        mc.ManagedCollisionEmbeddingBagCollection(
            inner, managed(WEIGHTED).managed_collision_collection
        )
