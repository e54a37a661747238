"""TorchRec's serving path: quantize, trace, script. The trained model is the oracle."""

import copy
import sys
from dataclasses import replace
from itertools import product

import pytest
import torch
import torchrec
from torch import nn
from torch.ao import quantization
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx
from torch.fx.experimental.proxy_tensor import make_fx
from torchrec import quant
from torchrec.inference.modules import quantize_embeddings, quantize_inference_model
from torchrec.models.dlrm import DLRM
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import mc_modules as mc
from benchmarks import waiting
from mc_modules import serving

from ..models import Case, Spec, collection_of, features_of, ids_only
from ..releases import recipes
from ..serving.helpers import CASES, KEYS, MIXED, STEPS, tensors_of, trained

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*is full", "ignore::DeprecationWarning", "ignore::UserWarning:torch"
)
NO_IDS = {key: [] for key in KEYS}
BATCHES = [STEPS[0], STEPS[9], STEPS[4][:1], [NO_IDS], STEPS[1] + STEPS[20], []]
QUANTIZERS = {
    "inference_model": quantize_inference_model,
    "embeddings": lambda model: quantize_embeddings(model, torch.qint8, inplace=False),
}
WHOLE_FBGEMM = pytest.mark.skipif(
    not hasattr(torch.ops.fbgemm, "linearize_cache_indices"),
    reason="this build of FBGEMM lacks an op that scripting its own module needs",
)
RUN_ALONE = """
import sys
sys.modules.update(dict.fromkeys(["mc_modules", "sharding", "torchrec", "numba"]))
import torch, fbgemm_gpu
for path in sys.argv[1:]:
    model = torch.jit.load(path)
    for inputs, expected in torch.load(path + ".cases"):
        torch.testing.assert_close(model(*inputs), expected, rtol=0, atol=0.03)
    print("same")
"""


class OnTensors(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse, self.is_pooled = sparse, hasattr(sparse, "is_weighted")

    def forward(self, ids: torch.Tensor, weights: torch.Tensor, lengths: torch.Tensor):
        output = self.sparse(torchrec.KeyedJaggedTensor(KEYS, ids, weights, lengths))
        if self.is_pooled:
            return output.values()
        return torch.cat([output[key].values() for key in ("x@a", "y", "x@b", "z", "p")])


class OnTuple(OnTensors):
    def forward(self, inputs):
        return super().forward(inputs[0], inputs[1], inputs[2])


def arguments(samples):
    features = features_of(samples, KEYS)
    return features.values(), features.weights(), features.lengths()


def scripted(model, leaves=None):
    return torch.jit.script(torchrec.fx.symbolic_trace(model, leaf_modules=leaves))


def with_store(case, store=None):
    """Most of its ids are in the store, and its fallback rows have learned."""
    options = {"store": store or mc.store.MemoryStore(), "tables": ["a", "b"]}
    sparse = mc.manage(collection_of(case), admission=mc.WithProbability(0.9), **options)
    optimizer = torch.optim.SGD(sparse.parameters(), 0.02)
    for samples in STEPS[:12]:
        optimizer.zero_grad()
        OnTensors(sparse)(*arguments(samples)).sin().sum().backward()
        optimizer.step()
    assert sum(len(ids) for ids, _ in sparse.scan_vectors("b")) > 60
    return sparse.eval()


def frozen(sparse, folder, dtype="float32"):
    serving.export(sparse, folder, dtype=dtype)
    return serving.load(folder).module(frozen=True)


def assert_close(actual, expected, tolerance=0.03):
    assert type(actual) is type(expected) and list(actual.keys()) == list(expected.keys())
    torch.testing.assert_close(tensors_of(actual), tensors_of(expected), rtol=0, atol=tolerance)


def test_the_saved_file_runs_with_torch_and_fbgemm_alone(tmp_path):
    paths = []
    for name, quantizer, is_frozen in (
        ("pooled", "inference_model", False),
        ("weighted", "inference_model", True),
        ("sequence", "embeddings", False),
    ):
        sparse = with_store(CASES[name])
        with torch.no_grad():
            cases = [(own, OnTensors(sparse)(*own)) for own in map(arguments, BATCHES)]
        module = frozen(sparse, tmp_path / name) if is_frozen else sparse
        paths.append(path := tmp_path / f"{name}.pt")
        torch.jit.save(scripted(QUANTIZERS[quantizer](OnTensors(module))), path)
        torch.save(cases, f"{path}.cases")
    result = waiting.run([sys.executable, "-c", RUN_ALONE, *paths], cwd=tmp_path)
    assert result.stdout.split() == ["same"] * len(paths), result.stderr


@pytest.mark.parametrize(
    ("name", "quantizer", "is_frozen"),
    [
        ("pooled", "inference_model", True),
        ("pooled", "embeddings", False),
        ("weighted", "inference_model", False),
        ("weighted", "embeddings", True),
        *product(["sequence"], QUANTIZERS, [False, True]),
    ],
)
def test_a_quantized_collection_has_the_trained_outputs(tmp_path, name, quantizer, is_frozen):
    sparse, quantize = with_store(case := CASES[name]), QUANTIZERS[quantizer]
    quantized = quantize(frozen(sparse, tmp_path) if is_frozen else copy.deepcopy(sparse))
    if not case.sequence or quantize is quantize_inference_model:
        assert not list(quantized.parameters())
        assert max(quantized.state_dict().values(), key=torch.numel).dtype == torch.uint8
    for samples in BATCHES:
        for keys in (KEYS, list("xyzp")):
            assert_close(quantized(features := features_of(samples, keys)), sparse(features))
    for method in ("is_weighted", "need_indices", "embedding_dim", "embedding_names_by_table"):
        assert getattr(quantized, method, int)() == getattr(sparse, method, int)()


@pytest.mark.parametrize("name", ["weighted", "sequence"])
def test_a_frozen_module_is_scripted_as_it_is(tmp_path, name):
    module = frozen(trained(CASES[name]).sparse, tmp_path, "int8")
    expected = [OnTensors(module)(*arguments(samples)) for samples in BATCHES]
    script = scripted(OnTensors(module))
    torch.testing.assert_close([script(*arguments(samples)) for samples in BATCHES], expected)


def test_a_copy_is_quantized_and_the_original_trains_on_its_store(tmp_path):
    sparse, features = with_store(MIXED, tmp_path / "store"), features_of(STEPS[0], KEYS)
    expected = sparse(features)
    half = quantize_embeddings(sparse, torch.half, False, per_table_weight_dtype={"b": torch.float})
    for samples in STEPS[12:16]:
        sparse.train()(features_of(samples, KEYS))
    assert_close(half(features), expected, 2e-3)
    torch.testing.assert_close(half(features)["z"], expected["z"])


def test_a_pair_and_an_input_hash_func_are_kept():
    sparse, features = recipes.mch(), recipes.features(29)
    recipes.train(sparse, range(30))
    expected = sparse.eval()(features)[0]
    output, remapped = scripted(quantize_inference_model(sparse))(features)
    assert_close(output, expected)
    assert remapped is None


@pytest.mark.parametrize(
    "leaves", [None, pytest.param(["IntNBitTableBatchedEmbeddingBagsCodegen"], marks=WHOLE_FBGEMM)]
)
def test_dlrm_takes_the_path(leaves):
    case = replace(MIXED, tables=(Spec("a", ("x", "y")), Spec("b", ("z",))))
    model = DLRM(trained(case).sparse, 3, [4], [5, 1]).eval()
    inputs = torch.randn(12, 3), features_of(STEPS[5], KEYS)
    expected = model(*inputs)
    script = scripted(quantize_inference_model(model), leaves)
    torch.testing.assert_close(script(*inputs), expected, rtol=0, atol=0.01)


def test_a_scripted_collection_refuses_a_bad_batch():
    script = scripted(quantize_inference_model(trained().sparse))
    good, ones = {"x": [1], "y": [2], "z": [3], "p": [4]}, torch.ones(4, dtype=torch.int32)
    for features, cause in [
        (ids_only(**good | {"p": [31]}), "row number that it lacks"),
        (ids_only(x=[1], y=[2], z=[3]), "must have the feature 'p'"),
        (torchrec.KeyedJaggedTensor(list(good), ones.float(), lengths=ones), "must be integers"),
        (torchrec.KeyedJaggedTensor(list(good), ones, lengths=2 * ones), "do not add up"),
    ]:
        with pytest.raises(torch.jit.Error, match=cause):
            script(features)


@pytest.mark.parametrize("kind", ["managed", "mapped", "frozen"])
@pytest.mark.parametrize("spec", [{nn.Linear}, {"": quantization.default_dynamic_qconfig}])
def test_the_dense_layers_are_quantized_alone(tmp_path, kind, spec):
    sparse, features = trained().sparse.eval(), features_of(STEPS[5], KEYS)
    serving.export(sparse, tmp_path)
    module = sparse if kind == "managed" else serving.load(tmp_path).module(frozen=kind == "frozen")
    model = quantization.quantize_dynamic(nn.ModuleList([module, nn.Linear(12, 1)]), spec)
    assert type(model[0]) is type(module) and type(model[1]) is not nn.Linear
    assert_close(model[0](features), sparse(features), 0)


def test_pytorchs_quantization_of_the_tables_is_refused_and_leaves_them_whole():
    model, features = nn.Sequential(trained().sparse).eval(), features_of(STEPS[5], KEYS)
    expected, spec = (
        model(features),
        {nn.EmbeddingBag: quantization.float_qparams_weight_only_qconfig},
    )
    with pytest.raises(TypeError, match="quantize_inference_model"):
        quantization.quantize_dynamic(model, spec, inplace=True)
    assert_close(model(features), expected, 0)
    assert_close(quantize_inference_model(model)(features), expected)


def test_a_failure_in_quantizing_leaves_the_collection_whole(monkeypatch):
    sparse, features = with_store(MIXED), features_of(STEPS[0], KEYS)
    expected = sparse(features)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("mc_modules.tables.table.Table.scan", lambda *_: 1 / 0)
        quantize_inference_model(sparse)
    assert_close(sparse(features), expected, 0)
    assert_close(quantize_embeddings(sparse, torch.float, True)(features), expected, 1e-5)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "kind", ["managed", "mapped", "frozen", pytest.param("quantized", marks=WHOLE_FBGEMM)]
)
def test_no_tool_gives_a_module_that_ignores_its_ids(tmp_path, kind):
    serving.export(sparse := trained(CASES["weighted"]).sparse.eval(), tmp_path)
    snapshot, inputs = serving.load(tmp_path), arguments(STEPS[0])
    module = (
        sparse if kind in ("managed", "quantized") else snapshot.module(frozen=kind == "frozen")
    )
    model = OnTensors(quantize_inference_model(module) if kind == "quantized" else module)
    for record in (
        lambda: torch.jit.trace(model, inputs),
        lambda: torch.jit.trace(torch.fx.symbolic_trace(model), inputs),
        lambda: make_fx(model)(*inputs),
        lambda: make_fx(model, pre_dispatch=True)(*inputs),
        lambda: torch.jit.trace(lambda ids: snapshot["a"].lookup(ids), inputs[:1]),
        lambda: make_fx(lambda ids: snapshot["a"].lookup(ids))(inputs[0]),
    ):
        with pytest.raises(RuntimeError, match="cannot record"):
            record()
    processors = PositionWeightedModuleCollection(dict.fromkeys("xyzp", 3))
    around = nn.Sequential(
        nn.Sequential(FeatureProcessedEmbeddingBagCollection(module, processors))
    )
    mapping = {type(module): quant.EmbeddingBagCollection}
    for quantize in (
        lambda: quantize_embeddings(model, torch.qint8, True, list(mapping), mapping),
        lambda: quantize_inference_model(around),
    ):
        with pytest.raises(TypeError, match="no mapping for its class"):
            quantize()


def test_what_cannot_be_scripted_says_what_can(tmp_path):
    serving.export(sparse := trained().sparse.eval(), tmp_path)
    with pytest.raises(RuntimeError, match="quantize_inference_model"):
        scripted(OnTensors(sparse))
    with pytest.raises(RuntimeError, match=r"frozen=True"):
        scripted(quantize_inference_model(OnTensors(serving.load(tmp_path).module())))
    too_late = quantize_inference_model(torchrec.fx.symbolic_trace(OnTensors(sparse)))
    with pytest.raises(TypeError, match="before you trace it"):
        too_late(*arguments(STEPS[0]))


@pytest.mark.parametrize(("sequence", "dims"), [(False, (2, 6, 36)), (True, (6, 6, 6))])
def test_any_width_is_quantized_or_kept_in_float(tmp_path, sequence, dims):
    tables = [replace(spec, dim=dim) for spec, dim in zip(MIXED.tables, dims, strict=True)]
    case = replace(MIXED, sequence=sequence, tables=tables)
    sparse, features = trained(case).sparse.eval(), features_of(STEPS[5], KEYS)
    expected = sparse(features)
    assert_close(torch.jit.script(frozen(sparse, tmp_path))(features), expected, 1e-6)
    assert_close(scripted(quantize_inference_model(sparse))(features), expected)


def test_fx_quantizes_the_dense_layers_and_leaves_the_original_whole():
    model = nn.Sequential(OnTuple(trained().sparse), nn.Linear(60, 1)).eval()
    inputs, before = arguments(STEPS[5]), copy.deepcopy(model.state_dict())
    expected = model(inputs)
    mapping = quantization.QConfigMapping().set_object_type(
        nn.Linear, quantization.default_dynamic_qconfig
    )
    quantized = convert_fx(prepare_fx(model, mapping, (inputs,)))
    torch.testing.assert_close(quantized(inputs), expected, rtol=0, atol=0.05)
    assert type(quantized.get_submodule("1")) is not nn.Linear
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.parametrize("name", ["pooled", "maps", "module"])
@pytest.mark.parametrize("wrap", [lambda module: module, nn.Sequential])
def test_a_graph_that_deletes_its_unused_submodules_deletes_none_of_ours(name, wrap):
    model = wrap(recipes.MODULES.get(name, lambda: mc.ManagedCollisionModule(9))())
    keys = list(model.state_dict())
    (traced := torch.fx.symbolic_trace(model)).delete_all_unused_submodules()
    assert list(model.state_dict()) == keys and sorted(traced.state_dict()) == sorted(keys)


def test_means_need_an_output_of_floats():
    with pytest.raises(ValueError, match="output_dtype must be a float"):
        quantize_inference_model(trained().sparse, output_dtype=torch.int8)


@pytest.mark.parametrize("quantize", QUANTIZERS.values(), ids=QUANTIZERS)
@pytest.mark.parametrize("sequence", [False, True])
def test_collections_that_share_a_table_both_get_its_stored_ids(tmp_path, quantize, sequence):
    """The second is a sequence collection, or has the first one's very collection inside."""
    case, module = Case((Spec("a", ("x",), rows=20),)), mc.ManagedCollisionModule(20)
    bags, sequences = collection_of(case), collection_of(replace(case, sequence=True))
    sequences.embeddings["a"].weight = bags.embedding_bags["a"].weight

    def maps():
        return mc.ManagedCollisionCollection({"a": module}, bags.embedding_bag_configs())

    first = mc.ManagedCollisionEmbeddingBagCollection(bags, maps(), store=tmp_path)
    if sequence:
        model = nn.ModuleList([first, mc.ManagedCollisionEmbeddingCollection(sequences, maps())])
    else:
        model = nn.ModuleList([first, mc.ManagedCollisionEmbeddingBagCollection(bags, maps())])
    first.write_vectors("a", ids := torch.arange(100), vectors := torch.rand(100, 4))
    pooled, other = (own(ids_only(x=ids))[0]["x"] for own in quantize(model))
    for actual in (pooled, other.values() if sequence else other):
        torch.testing.assert_close(actual, vectors, rtol=0, atol=0.01)
