import copy
from dataclasses import replace

import pytest
import torch
import torchrec
from torch import nn
from torchrec.models.dlrm import DLRM

from mc_modules import serving

from ..models import Spec, batches_of, draw_samples, features_of, ids_only
from .helpers import CASES, KEYS, MIXED, STEPS, assert_equal, one_table, tensors_of, trained

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def assert_same_output(actual, expected):
    assert type(actual) is type(expected)
    assert list(actual.keys()) == list(expected.keys())
    assert_equal(tensors_of(actual), tensors_of(expected))


@every_case
@pytest.mark.parametrize("frozen", [False, True])
def test_the_module_has_the_outputs_of_the_trained_collection(folder, case, frozen):
    trainer = trained(case)
    serving.export(trainer.model, folder)
    trainer.train(STEPS[6:8])
    serving.export(trainer.model, folder, delta=True)
    module, sparse = serving.load(folder).module(frozen=frozen), trainer.sparse.eval()
    variable = torchrec.KeyedJaggedTensor(
        ["x", "y", "z", "p"],
        torch.tensor([0, -1, 5, 0, -1, 30]),
        torch.rand(6),
        torch.tensor([2, 1, 1, 1, 0, 1]),
        stride_per_key_per_rank=[[2], [1], [2], [1]],
        inverse_indices=(["x", "y", "z", "p"], torch.tensor([[1, 0, 1], [0] * 3] * 2)),
    )
    batches = [batch.features for batch in batches_of(case, [*STEPS[7:10], []])]
    for features in (*batches, variable):
        assert_same_output(module(features), sparse(features))
    assert not list(module.parameters())


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_a_frozen_module_keeps_the_stored_dtype_and_its_values(folder, dtype):
    serving.export(trained().model, folder, dtype=dtype)
    snapshot, features = serving.load(folder), features_of(STEPS[5], KEYS)
    frozen = snapshot.module(frozen=True)
    assert_same_output(frozen(features), snapshot.module()(features))
    assert max(frozen.buffers(), key=torch.numel).itemsize == {"float16": 2, "int8": 1}[dtype]
    with pytest.raises(IndexError):
        frozen(ids_only(x=[1], y=[1], z=[1], p=[31]))


def test_a_frozen_module_of_an_empty_table_reads_fallback_rows(folder):
    serving.export(one_table(), folder)
    assert not serving.load(folder).module(frozen=True)(ids_only(f=[0, -1])).values().any()


@every_case
def test_a_traced_module_follows_refresh_and_a_frozen_one_does_not(folder, case):
    trainer, features = trained(case), features_of(STEPS[7], KEYS)
    serving.export(trainer.model, folder)
    snapshot = serving.load(folder)
    live = [
        torch.fx.symbolic_trace(snapshot.module()),
        torchrec.fx.symbolic_trace(snapshot.module()),
    ]
    frozen = torch.fx.symbolic_trace(snapshot.module(frozen=True))
    before = copy.deepcopy(snapshot.module())(features)
    trainer.train(STEPS[6:8])
    serving.export(trainer.model, folder, delta=True)
    snapshot.refresh()
    for module in live:
        assert_same_output(module(features), trainer.sparse.eval()(features))
    assert_same_output(frozen(features), before)
    assert not torch.equal(tensors_of(before)[0], tensors_of(live[0](features))[0])


def test_dlrm_is_built_on_the_module(folder):
    case = replace(MIXED, tables=(Spec("a", ("x", "y")), Spec("b", ("z",))))
    trainer, features = trained(case, draw_samples(case, 3)), features_of(STEPS[1], KEYS)
    model = DLRM(trainer.sparse, 3, [4], [5, 1]).eval()
    serving.export(model, folder)
    served = DLRM(serving.load(folder).module(), 3, [4], [5, 1])
    served.load_state_dict({k: v for k, v in model.state_dict().items() if "sparse_arch" not in k})
    dense = torch.randn(12, 3)
    assert_equal(served(dense, features), model(dense, features))


def test_each_of_several_collections_has_a_module(folder):
    sequences = trained(CASES["sequence"]).sparse.eval()
    pooled = one_table()
    pooled(ids_only(f=[4, 5]))
    serving.export(nn.ModuleList([sequences, pooled.eval()]), folder)
    snapshot, features = serving.load(folder), features_of(STEPS[5], [*KEYS, "f"])
    with pytest.raises(ValueError, match="several collections"):
        snapshot.module()
    with pytest.raises(KeyError, match="no table 'c'"):
        snapshot.module("c")
    assert_same_output(snapshot.module("t")(features), pooled(features))
    module = snapshot.module("b")
    assert_same_output(module(features), sequences(features))
    for method in ("embedding_dim", "need_indices", "embedding_names_by_table"):
        assert getattr(module, method)() == getattr(sequences, method)()


@pytest.mark.parametrize("frozen", [False, True])
def test_tables_of_several_widths_pool_long_and_many_bags(folder, frozen):
    tables = (
        Spec("a", ("x",), dim=20),
        Spec("b", ("y",), dim=3, mean=True),
        Spec("c", ("z",), dim=20),
    )
    case = replace(MIXED, tables=tables, weighted=True)
    sparse = trained(case, draw_samples(case, 3)).sparse.eval()
    serving.export(sparse, folder)
    module = serving.load(folder).module(frozen=frozen)
    for size, longest in ((700, 9), (3, 900)):
        features = features_of(draw_samples(case, 1, size, longest=longest)[0], "zxy")
        assert_same_output(module(features), sparse(features))


def test_the_module_names_a_row_out_of_range(folder, published):
    with pytest.raises(IndexError, match=r"'plain' is not managed.* not 31"):
        serving.load(folder).module()(ids_only(x=[1, 2], y=[1, 2], z=[1, 2], p=[0, 31]))


def test_the_weights_of_ids_get_their_gradient(folder):
    serving.export(sparse := trained(CASES["weighted"]).sparse.eval(), folder)
    gradients = []
    for module in (sparse, serving.load(folder).module()):
        (features := features_of(STEPS[2], KEYS)).weights().requires_grad_()
        module(features).values().square().sum().backward()
        gradients.append(features.weights().grad)
    torch.testing.assert_close(*gradients)
