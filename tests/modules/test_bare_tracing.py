"""A map's module traces with fx outside any collection, and then acts as it does eagerly."""

import copy
import pickle

import pytest
import torch
import torchrec.fx
from torch import nn
from torchrec import JaggedTensor, KeyedJaggedTensor
from torchrec.modules import mc_modules as theirs

import mc_modules as mc

from ..models import CPU, Case, Spec, collection_of, ids_only

TRACERS = pytest.mark.parametrize("trace", [torch.fx.symbolic_trace, torchrec.fx.symbolic_trace])
MODULES = {
    "plain": lambda: mc.ManagedCollisionModule(40, read_only_features=["y"]),
    "mch": lambda: mc.MCHManagedCollisionModule(
        40, CPU, mc.LFU_EvictionPolicy(), 1, 97, torch.remainder
    ),
    "hash": lambda: mc.HashZchManagedCollisionModule(40, CPU, 1, eviction="lru"),
}


class FromTensors(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.inner = module

    def forward(self, ids, lengths):
        return self.inner({"x": JaggedTensor(ids, lengths=lengths)})["x"].values()


class InStages(FromTensors):
    def forward(self, ids, lengths):
        features = KeyedJaggedTensor(["x", "y"], ids, lengths=lengths).to_dict()
        features = self.inner.preprocess(features)
        self.inner.profile(features)
        return self.inner.remap(features)["y"].values()


class OnTheMap(FromTensors):
    def forward(self, ids, lengths):
        return self.inner.id_map(ids) + self.inner.id_map.find(ids + 1)


def call(module, model, ids):
    lengths = torch.tensor([2, len(ids) - 2])
    if model is not None:
        return module(ids, lengths)
    features = KeyedJaggedTensor(["x", "y"], ids, lengths=lengths.flip(0)).to_dict()
    return [feature.values() for feature in module(features).values()]


@TRACERS
@pytest.mark.parametrize(
    ("kind", "model"),
    [
        ("plain", None),
        ("plain", OnTheMap),
        ("mch", None),
        ("mch", InStages),
        ("hash", FromTensors),
        ("hash", InStages),
    ],
)
def test_a_traced_module_admits_follows_its_mode_and_can_be_copied(trace, kind, model):
    eager, original = (model(MODULES[kind]()) if model else MODULES[kind]() for _ in "ab")
    traced = trace(original.eval())
    twins = [traced, copy.deepcopy(traced), pickle.loads(pickle.dumps(traced)), trace(traced)]
    twins[3] = copy.deepcopy(twins[3])
    batches = torch.randint(-500, 500, (16, 8), generator=torch.manual_seed(0))
    for step, ids in enumerate(batches):
        expected = call(eager.train(step % 4 != 2), model, ids)
        for twin in twins:
            actual = call(twin.train(step % 4 != 2), model, ids.int())
            torch.testing.assert_close(actual, expected)
    for twin in twins:
        torch.testing.assert_close(dict(twin.state_dict()), dict(eager.state_dict()))


@TRACERS
def test_an_id_map_traces_alone(trace):
    traced, eager, ids = trace(mc.IdMap(50)), mc.IdMap(50), torch.arange(9, dtype=torch.int32)
    for training in (True, False):
        assert torch.equal(traced.train(training)(ids), eager.train(training)(ids))
        ids += 5


def test_an_evaluating_module_exports_and_compiles_to_one_graph():
    model, arguments = FromTensors(MODULES["mch"]()), (torch.arange(9), torch.tensor([4, 5]))
    model(torch.arange(5), torch.tensor([5]))
    expected = model.eval()(*arguments)
    assert torch.equal(torch.export.export(model, arguments).module()(*arguments), expected)
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(*arguments), expected)


def test_torchscript_is_refused_by_name():
    for module in (MODULES["hash"](), torchrec.fx.symbolic_trace(MODULES["mch"]())):
        with pytest.raises(RuntimeError, match="TorchScript cannot hold"):
            torch.jit.script(module)


def test_a_module_works_in_torchrecs_own_collection_until_that_is_sharded():
    module = mc.MCHManagedCollisionModule(96, CPU, mc.LFU_EvictionPolicy(), 1)
    configs = collection_of(Case((Spec("a", ("x",)),))).embedding_bag_configs()
    rows = theirs.ManagedCollisionCollection({"a": module}, configs)(ids_only(x=[7, 9])).values()
    assert torch.equal(rows, module.id_map.find(torch.tensor([7, 9])))
    module.validate_state()
    with pytest.raises(RuntimeError, match="default_sharders"):
        module.rebuild_with_output_id_range((0, 48), [0, 48, 96])
