"""Unusual ways to hold or run a module work, or are refused before the kernels see them."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import mc_modules as mc

from ..models import Case, Spec, collection_of, ids_only, managed, maps_alone

ONE, IDS = Case((Spec("a", ("x",)),)), torch.arange(20)
FEATURES = ids_only(x=IDS)


def maps_on_cpu_and_weights_on_meta():
    bags = collection_of(ONE, torch.device("meta"))
    return mc.ManagedCollisionEmbeddingBagCollection(bags, maps_alone(ONE))


def test_an_exported_program_widens_int32_ids():
    id_map = mc.IdMap(100)
    rows = id_map(IDS)
    assert torch.equal(torch.export.export(id_map.eval(), (IDS,)).module()(IDS.int()), rows)


def test_an_op_refuses_tensors_that_do_not_fit():
    id_map = mc.IdMap(100)
    with pytest.raises(RuntimeError, match=r"'ids' must be .*\[100\]"):
        torch.ops.mc_modules.find(IDS, id_map.tags, id_map.ids[:10], 1, True, "auto")


def test_ids_without_memory_of_their_own_are_refused():
    with pytest.raises(TypeError, match="plain tensor, not a TwoTensor"):
        mc.IdMap(100)(TwoTensor(IDS, IDS))


@pytest.mark.parametrize("change", [lambda t: t[:10], lambda t: t.int(), lambda t: t.to("meta")])
def test_a_replaced_buffer_that_does_not_fit_is_refused(change):
    id_map = mc.IdMap(100)
    id_map(IDS)
    id_map.uses = change(id_map.uses)
    with pytest.raises(RuntimeError, match="'uses' must be"):
        id_map(IDS)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_torch_jit_is_refused():
    with pytest.raises(RuntimeError, match=r"torch\.export"):
        torch.jit.trace(mc.IdMap(100).eval(), IDS)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_does_not_take_a_second_step(reentrant):
    sparse, scale = managed(ONE), torch.ones(1, requires_grad=True)
    output = checkpoint(lambda s: s * sparse(FEATURES).values(), scale, use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="activation checkpointing"):
        output.sum().backward()
    assert sparse.stats()["a"].lookups == len(IDS)


def test_weights_that_cannot_be_written_in_place_are_refused():
    parametrized = managed(ONE)
    parametrize.register_parametrization(parametrized.embedding_bags["a"], "weight", nn.Tanh())
    for sparse in (parametrized, maps_on_cpu_and_weights_on_meta()):
        with pytest.raises(RuntimeError, match="Table 'a'"):
            sparse(FEATURES)
        with pytest.raises(RuntimeError, match="Table 'a'"):
            sparse.write_vectors("a", IDS, torch.ones(20, 4))
        assert not sparse.stats()["a"].occupancy


def test_a_replaced_embedding_bag_gets_the_fresh_rows():
    sparse = managed(ONE)
    sparse.embedding_bags["a"] = nn.EmbeddingBag(96, 4, mode="sum")
    before = sparse.embedding_bags["a"].weight.detach().clone()
    vectors = sparse(FEATURES).values()
    assert not torch.isin(vectors, before).any() and 0.7 < vectors.std() < 1.3  # as its own were


def test_to_empty_leaves_an_empty_map_and_zero_fallback_rows():
    sparse = maps_on_cpu_and_weights_on_meta()
    with mock.patch("torch.empty_like", lambda t, device: torch.full_like(t, 7, device=device)):
        sparse.to_empty(device="cpu")
    assert sparse.stats()["a"] == mc.Stats(capacity=92)
    assert sparse.embedding_bags["a"].weight.eq(0).all(dim=1).sum() == 4


def test_initialising_the_weights_afterwards_leaves_fallback_rows_at_zero():
    for first_use in (
        lambda s: s(FEATURES),
        lambda s: s.write_vectors("a", IDS, torch.ones(20, 4)),
    ):
        sparse = managed(ONE)
        nn.init.normal_(sparse.embedding_bags["a"].weight)
        first_use(sparse)
        assert not sparse.read_vectors("a", IDS + 100)[0].any()


def test_a_map_assigned_onto_the_meta_device_counts():
    source, target = mc.IdMap(100), mc.IdMap(100, device="meta")
    source(IDS)
    target.load_state_dict(source.state_dict(), assign=True)
    assert target.stats() == mc.Stats(occupancy=20, capacity=99)


def test_moved_ids_take_no_gradient_of_their_rows_former_owners():
    source, target = managed(ONE), managed(ONE)
    source(ids_only(x=range(100, 190)))
    target(FEATURES).values().sum().backward()
    pending = target(FEATURES).values().sum()
    mc.resize(source, target)
    with pytest.raises(RuntimeError, match="given to other ids"):
        pending.backward()
    assert target.embedding_bags["a"].weight.grad is None


def test_sparse_optimizer_state_is_resized():
    def build(rows):
        sparse = managed(Case((Spec("a", ("x",), rows=rows),)))
        sparse.embedding_bags["a"].sparse = True
        optimizer = torch.optim.SGD(sparse.parameters(), 0.1, momentum=0.9)
        return sparse, optimizer

    def step(sparse, optimizer):
        optimizer.zero_grad()
        sparse(FEATURES).values().square().sum().backward()
        optimizer.step()
        return sparse.read_vectors("a", IDS)[0]

    source, target = build(96), build(200)
    step(*source)
    mc.resize(source[0], target[0])
    torch.testing.assert_close(step(*target), step(*source))
