"""A setting of the modules inside a collection is followed, or refused before anything changes."""

import copy

import pytest
import torch
import torchrec
from torch import nn
from torchrec.modules.embedding_configs import CountBasedEvictionPolicy

import mc_modules as mc

from ..models import Case, Spec, collection_of, ids_only, managed

FEATURES = ids_only(x=[1, 1, 1, 5], y=[2, 2, 3, 4], z=[3, 3, 0, 1])


def holders_of(collection):
    return getattr(collection, "embedding_bags", None) or collection.embeddings


@pytest.mark.parametrize(
    ("sequence", "name", "value"),
    [
        (False, "padding_idx", 0),
        (True, "padding_idx", 0),
        (False, "max_norm", 1.0),
        (True, "max_norm", 1.0),
        (False, "scale_grad_by_freq", True),
        (False, "mode", "mean"),
        (False, "mode", "max"),
    ],
)
def test_a_setting_that_would_be_dropped_is_refused_before_and_after_manage(sequence, name, value):
    plain, sparse = collection_of(Case(sequence=sequence)), managed(Case(sequence=sequence))
    before = copy.deepcopy(sparse.state_dict())
    for collection in (plain, sparse):
        setattr(holders_of(collection)["b"], name, value)
    with pytest.raises(ValueError, match=f"Table 'b'.*{name}"):
        mc.manage(plain)
    with pytest.raises(ValueError, match=f"Table 'b'.*{name}"):
        sparse(FEATURES)
    torch.testing.assert_close(sparse.state_dict(), before, rtol=0, atol=0)


def test_sequences_scale_by_frequency_and_an_unmanaged_table_pads_as_plain_ones_do():
    case = Case((Spec("a", ("x", "y")), Spec("b", ("z",), partitions=None)), sequence=True)
    plain, sparse = collection_of(case), managed(case)
    for collection in (plain, sparse):
        collection.embeddings["a"].scale_grad_by_freq = True
        collection.embeddings["b"].padding_idx = 3
        sum(vectors.values().sum() for vectors in collection(FEATURES).values()).backward()
    ids = torch.arange(1, 6)
    rows = sparse.table_set["a"].id_map.find(ids)
    ours, theirs = ({n: h.weight.grad for n, h in c.embeddings.items()} for c in (sparse, plain))
    torch.testing.assert_close([ours["a"][rows], ours["b"]], [theirs["a"][ids], theirs["b"]])


@pytest.mark.parametrize(
    "register",
    ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"],
)
@pytest.mark.parametrize(
    "inside",
    [
        lambda sparse: sparse.embedding_module,
        lambda sparse: sparse.embedding_bags["a"],
        lambda sparse: sparse.managed_collision_collection,
        lambda sparse: sparse.managed_collision_collection.managed_collision_modules["a"],
    ],
)
def test_a_hook_that_would_never_run_is_refused(inside, register):
    sparse = managed(Case())
    hook = getattr(inside(sparse), f"register_{register}")(lambda *_: None)
    with pytest.raises(ValueError, match="has a hook, which would never run"):
        sparse(FEATURES)
    hook.remove()
    assert sparse.stats()["a"].lookups == 0 < len(sparse(FEATURES).values())


def test_a_tool_may_hook_every_module():
    sparse, called = managed(Case()), []
    for module in sparse.modules():
        module.register_forward_hook(lambda module, *_: called.append(module))
    sparse(FEATURES)
    assert called == [sparse]


def test_a_subclass_whose_method_would_never_run_is_refused():
    class Doubling(nn.EmbeddingBag):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)

    class Shifting(mc.ManagedCollisionModule):
        def preprocess(self, features):
            return {k: torchrec.JaggedTensor(f.values() >> 8) for k, f in features.items()}

    class Named(mc.HashZchManagedCollisionModule):
        pass

    bags = collection_of(Case((Spec("a", ("x",)),)))
    configs = bags.embedding_bag_configs()
    mc.ManagedCollisionCollection({"a": Named(96, torch.device("cpu"), 1)}, configs)
    with pytest.raises(TypeError, match="Table 'a': Shifting overrides preprocess"):
        mc.ManagedCollisionCollection({"a": Shifting(96)}, configs)
    bags.embedding_bags["a"] = Doubling(96, 4, mode="sum", include_last_offset=True)
    with pytest.raises(ValueError, match="Table 'a': its Doubling has a forward of its own"):
        mc.manage(bags)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("use_virtual_table", True),
        ("virtual_table_eviction_policy", CountBasedEvictionPolicy()),
        ("enable_embedding_update", True),
    ],
)
def test_a_config_for_a_key_value_kernel_is_refused(field, value):
    sequences = collection_of(Case(sequence=True))
    setattr(sequences.embedding_configs()[1], field, value)
    with pytest.raises(ValueError, match=f"Table 'b'.*{field}"):
        mc.manage(sequences)
