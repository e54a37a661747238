"""Every version has the model's dense weights as they are, under the plain model's names."""

import copy
import errno
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import mc_modules as mc
import sharding
from mc_modules import serving
from mc_modules.serving import encoding, tensor_files

from .helpers import assert_equal, filled, manifest_of


def bags(*names, rows=37, dim=8, **options):
    configs = [torchrec.EmbeddingBagConfig(rows, dim, n, feature_names=[n]) for n in names]
    return torchrec.EmbeddingBagCollection(configs, **options)


class Model(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse, self.head, self.norm = sparse, nn.Linear(4, 2), nn.BatchNorm1d(2)
        self.places, self.tied = nn.Embedding(3, 2), nn.Linear(2, 3, bias=False)
        self.tied.weight, self.scale = self.places.weight, nn.Parameter(torch.tensor(2.0))
        self.register_buffer("scratch", torch.ones(1), persistent=False)


def dense_of(model):
    return {name: own for name, own in model.state_dict().items() if not name.startswith("sparse.")}


def test_every_version_has_them_as_they_were(folder):
    model, expected = Model(filled(5)[0]), []
    for delta in (False, True, True, False):
        model.head.weight.data += 1
        model.norm(torch.randn(4, 2))
        serving.export(model, folder, delta=delta, keep=5)
        expected.append(copy.deepcopy(dense_of(model)))
    serving.compact(folder, version=2)
    for version, state in enumerate([*expected, expected[1]], start=1):
        snapshot = serving.load(folder, version)
        served = Model(snapshot.module())
        served.load_state_dict(snapshot.extra)
        assert_equal(dict(served.state_dict()), state)


def test_wrappers_and_second_names_of_tables_are_left_out(folder):
    model = Model(mc.manage(inner := bags("t")))
    expected = dense_of(model)
    model.head, model.inner = torch.compile(model.head), inner
    serving.export(torch.compile(nn.DataParallel(model)), folder)
    assert_equal(dict(serving.load(folder).extra), expected)
    assert model.inner is inner and "sparse._embedding_module" in dict(model.named_modules())


class Calibrated(nn.Module):
    def __init__(self, state):
        super().__init__()
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


@pytest.mark.parametrize("state", [None, {"temperature": 0.7, 'é"' * 300: [1, "x"]}])
def test_a_modules_extra_state_loads_again(folder, state):
    serving.export(nn.Sequential(filled(5)[0], Calibrated(state)), folder)
    snapshot = serving.load(folder)
    served = nn.Sequential(snapshot.module(), Calibrated("old"))
    served.load_state_dict(snapshot.extra)
    assert served[1].state == state


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: nn.LazyLinear(2), "'1.weight' has no values yet"),
        (lambda: nn.Linear(2, 2, device="meta"), "'1.weight' has no values yet"),
        (lambda: Calibrated({"kind": torch.int8}), "'1._extra_state' is a dict that is neither"),
        (lambda: Calibrated({1: (2, 3)}), "'1._extra_state' is a dict that is neither"),
    ],
)
def test_state_that_cannot_be_stored_is_refused(folder, layer, message):
    with pytest.raises(ValueError, match=f"{message}.*export only the managed collections"):
        serving.export(nn.Sequential(filled(5)[0], layer()), folder)
    assert not folder.exists()


@pytest.mark.parametrize("given", [lambda x: x, torch.clone, torch.Tensor.half])
def test_a_module_that_is_passed_as_extra_has_those_names_alone(folder, given):
    model = nn.ModuleDict({"sparse": filled(5)[0], "dense": nn.Sequential(nn.Linear(4, 2))})
    extra = {name: given(own) for name, own in model.dense.state_dict().items()}
    serving.export(model, folder, extra=extra)
    assert_equal(dict(serving.load(folder).extra), extra)


def test_the_weights_that_extra_lacks_are_added_to_it(folder):
    model, step = Model(filled(5)[0]), {"step": torch.tensor(7)}
    serving.export(model, folder, extra=step)
    assert_equal(dict(serving.load(folder).extra), dense_of(model) | step)

    model.twin, head = model.head, copy.deepcopy(model.head)
    model.head, old = copy.deepcopy(head), copy.deepcopy(head.state_dict())
    serving.export(model, folder, extra=model.twin.state_dict())
    others = {name: own for name, own in dense_of(model).items() if not name.startswith("twin.")}
    assert_equal(dict(serving.load(folder).extra), others | old)

    for layer in (model.head, model.twin):
        layer.weight.data += 1
    serving.export(model, folder, delta=True, extra=old)
    assert_equal(dict(serving.load(folder).extra), dense_of(model) | old)
    with pytest.raises(ValueError, match=r"differs from the model's own 'head.weight'"):
        serving.export(model, folder, extra={"head.weight": old["weight"]})


@pytest.mark.parametrize("delta", [False, True])
def test_they_are_not_dropped_by_accident(folder, delta):
    model = Model(filled(5)[0])
    serving.export(model, folder)
    with pytest.raises(serving.SnapshotError, match=r"dense weights \['scale'.*whole model"):
        serving.export(model.sparse, folder, delta=delta)
    del model.norm
    with pytest.raises(serving.SnapshotError, match=r"dense weights \['norm.weight'"):
        serving.export(model, folder, delta=True)
    assert serving.export(model, folder) == 2
    serving.export(model.sparse, folder, extra={})
    assert serving.load(folder).extra == {}


def test_a_pickled_model_does_not_open_newer_tables_than_its_dense_weights(folder):
    model = Model(filled(5)[0])
    serving.export(model, folder)
    pickled = pickle.dumps(Model(serving.load(folder).module()))
    serving.export(model, folder)
    assert pickle.loads(pickled).sparse.embedding_bag_configs()[0].name == "t"
    model.head.weight.data += 1
    serving.export(model, folder)
    with pytest.raises(serving.SnapshotError, match="has other dense weights"):
        pickle.loads(pickled)


def export_sharded(folder):
    torch.manual_seed(0)
    processors = PositionWeightedModuleCollection({"t": 3})
    inner = mc.manage(bags("t", is_weighted=True), num_partitions=4)
    model, world = Model(FeatureProcessedEmbeddingBagCollection(inner, processors)), 2
    model.plain = bags("rows", "last", "columns", "replicas")
    processors.position_weights["t"].data.normal_()
    positions = {n: own for n, own in model.state_dict().items() if "position_weights" in n}
    expected = copy.deepcopy(dense_of(model) | positions)
    placings = {
        "sparse": {"t": sharding_plan.row_wise(compute_kernel="fused")},
        "plain": {
            "rows": sharding_plan.row_wise(),
            "last": sharding_plan.table_wise(1),
            "columns": sharding_plan.column_wise([1, 0]),
            "replicas": sharding_plan.data_parallel(),
        },
    }
    sharders = {each.module_type: each for each in sharding.default_sharders()}
    plans = {
        name: sharding_plan.construct_module_sharding_plan(
            module := model.get_submodule(name), own, sharders[type(module)], world, world, "cpu"
        )
        for name, own in placings.items()
    }
    model = DistributedModelParallel(
        model, device=torch.device("cpu"), plan=ShardingPlan(plans), sharders=[*sharders.values()]
    )
    tables = {n.removeprefix("plain."): own for n, own in expected.items() if "plain." in n}
    model.module.plain.load_state_dict(tables)
    whole = nn.ModuleDict({"first": DistributedDataParallel(nn.Linear(1, 1)), "model": model})
    expected = {f"model.{name}": own for name, own in expected.items()}
    expected |= {f"first.{name}": own for name, own in whole.first.module.state_dict().items()}
    mesh = init_device_mesh("cpu", (world,))
    for name, shape, place in (
        ("tall", (33, 2), Shard(0)),
        ("wide", (9, 3), Shard(1)),
        ("one", (1,), Shard(0)),
        ("scalar", (), Replicate()),
    ):
        expected[name] = torch.randn(shape).bfloat16()
        whole.register_buffer(name, distribute_tensor(expected[name], mesh, [place]))

    rank = {"rank": torch.tensor(dist.get_rank())}
    with mock.patch.object(encoding, "CHUNK_BYTES", 100):
        serving.export(whole, folder, extra=rank)
        files, full = sorted(folder.iterdir()), OSError(errno.ENOSPC, "No space")
        with (
            mock.patch.object(tensor_files.TensorWriter, "add_bytes", side_effect=full),
            pytest.raises((OSError, serving.SnapshotError), match="No space"),
        ):
            serving.export(whole, folder, extra=rank)
    assert sorted(folder.iterdir()) == files
    with pytest.raises(ValueError, match="'tall' is sharded over other ranks"):
        serving.export(alone(whole.tall), folder)
    with pytest.raises((ValueError, serving.SnapshotError), match="is sharded"):
        serving.export(whole, folder, extra={"mine": whole.tall})
    for shard in model.state_dict()["plain.embedding_bags.last.weight"].local_shards():
        shard.tensor[5, 1] = torch.nan
    with pytest.raises((ValueError, serving.SnapshotError), match=r"last.weight' has NaN"):
        serving.export(whole, folder, extra=rank)
    return expected | rank


def alone(tensor):
    model = nn.Sequential(filled(5)[0])
    model.register_buffer("tall", tensor)
    return model


def test_sharded_they_are_whole_and_have_the_unsharded_names(ranks, folder):
    expected = ranks(2, export_sharded, folder)[0]
    assert_equal(dict(serving.load(folder).extra), expected)
    assert manifest_of(folder)["from_caller"] == ["rank"]
    assert any("position_weights" in name for name in expected)
