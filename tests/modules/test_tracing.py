"""Traced, compiled and exported collections behave as eager ones do."""

import copy

import pytest
import torch
import torchrec
import torchrec.fx
from torch import nn

import mc_modules as mc

from ..models import Case, Spec, draw_samples, features_of, managed, maps_alone, paired

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")

TABLES = (Spec("a", ("x", "y"), rows=40, mean=True), Spec("b", ("z", "x"), rows=30))


def tensors(output):
    if isinstance(output, (tuple, dict)):
        parts = output.values() if isinstance(output, dict) else output
        return [tensor for part in parts for tensor in tensors(part)]
    return [output if isinstance(output, torch.Tensor) else output.values()]


def assert_trains_alike(eager, other, case, call=lambda module, features: module(features)):
    """Batch sizes and modes change from step to step."""
    for step, samples in enumerate(draw_samples(case, 12)):
        features, results = features_of(samples[: 3 + step % 7], "xyz"), []
        for module in (eager, other):
            results.append(tensors(call(module.train(step % 4 != 2), features)))
            if results[-1][0].requires_grad:
                sum(t.square().sum() for t in results[-1] if t.requires_grad).backward()
                optimizer = torch.optim.SGD(module.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(*results)
    theirs = {k.removeprefix("_orig_mod."): v for k, v in other.state_dict().items()}
    torch.testing.assert_close(theirs, dict(eager.state_dict()))
    assert all(m.stats().evictions > 0 for m in eager.modules() if isinstance(m, mc.IdMap))


KINDS = {
    "manage-pooled": (managed, Case(TABLES, weighted=True)),
    "manage-sequence": (managed, Case(TABLES, sequence=True)),
    "pooled": (paired, Case(TABLES)),
    "sequence": (paired, Case(TABLES, sequence=True)),
    "maps": (maps_alone, Case(TABLES)),
}
# Between them, these take every branch of a graph.
DISTINCT = "manage-pooled", "sequence", "maps"


def kinds(*names):
    return pytest.mark.parametrize(("build", "case"), [KINDS[name] for name in names], ids=names)


@kinds(*KINDS)
@pytest.mark.parametrize(
    ("trace", "training", "nested"),
    [
        (torch.fx.symbolic_trace, False, False),
        (torch.fx.symbolic_trace, True, True),
        (torchrec.fx.symbolic_trace, True, False),
        (torchrec.fx.symbolic_trace, False, True),
    ],
)
def test_a_traced_module_admits_evicts_and_follows_its_mode(build, case, trace, training, nested):
    eager, original = (nn.Sequential(build(case)) if nested else build(case) for _ in range(2))
    assert_trains_alike(eager, trace(original.train(training)), case)


@kinds(*DISTINCT)
def test_a_copy_of_a_traced_module_has_its_own_state(build, case):
    traced = torch.fx.symbolic_trace(build(case))
    assert_trains_alike(traced, copy.deepcopy(traced), case)


class OnTensors(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse = sparse

    def forward(self, values, lengths, weights):
        features = torchrec.KeyedJaggedTensor(["x", "y", "z"], values, weights, lengths)
        return tuple(2 * tensor for tensor in tensors(self.sparse(features)))


def arguments(features):
    return features.values(), features.lengths(), features.weights()


class Counting:
    """A back end that runs `aot_eager`, and counts the runs of the graphs that it was given."""

    def __init__(self):
        self.runs = 0
        torch.compiler.reset()

    def __call__(self, graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def run(*arguments):
            self.runs += 1
            return compiled(*arguments)

        return run


class Doubled(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse = sparse

    def forward(self, features):
        first, *rest = torch.compiler.disable(tensors)(self.sparse(features))
        return 2 * first, *rest


@kinds("manage-pooled", "maps")
def test_compiled_training_equals_eager(build, case):
    backend = Counting()
    compiled = torch.compile(Doubled(build(case)), backend=backend, dynamic=True)
    assert_trains_alike(Doubled(build(case)), compiled, case)
    assert backend.runs >= 12  # a graph ran in each step


def trained_on_tensors(build, case, steps):
    model = OnTensors(build(case))
    for samples in steps:
        model(*arguments(features_of(samples, "xyz")))
    return model.eval()


@kinds(*DISTINCT)
def test_evaluation_compiles_to_one_graph(build, case):
    steps, backend = draw_samples(case, 4), Counting()
    model = trained_on_tensors(build, case, steps[:3])
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    with (
        torch.no_grad(),
        torch._dynamo.config.patch(capture_scalar_outputs=torch.__version__ < "2.13"),
    ):
        for size in (12, 5):
            inputs = arguments(features_of(steps[3][:size], "xyz"))
            torch.testing.assert_close(compiled(*inputs), model(*inputs))
    assert backend.runs == 2


@pytest.mark.parametrize(
    ("kind", "strict"),
    [*((kind, False) for kind in DISTINCT), ("pooled", True), ("sequence", True)],
)
def test_an_exported_program_takes_any_batch_size(kind, strict):
    build, case = KINDS[kind]
    steps = draw_samples(case, 4)
    model = trained_on_tensors(build, case, steps[:3])
    any_size = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(
        model,
        arguments(features_of(steps[0], "xyz")),
        dynamic_shapes=[any_size] * 3,
        strict=strict,
    ).module()
    for size in (0, 1, 2, 5, 12):
        inputs = arguments(features_of(steps[3][:size], "xyz"))
        torch.testing.assert_close(program(*inputs), model(*inputs))


class OneFeature(OnTensors):
    def forward(self, values, lengths):
        return tensors(self.sparse(torchrec.KeyedJaggedTensor(["x"], values, lengths=lengths)))[0]


def export_one_feature(sparse):
    example, any_size = (torch.arange(3), torch.tensor([2, 1])), {0: torch.export.Dim.DYNAMIC}
    model = OneFeature(sparse).eval()
    return torch.export.export(model, example, dynamic_shapes=[any_size] * 2).module()


@pytest.mark.parametrize("sequence", [False, True])
def test_an_exported_program_of_one_feature_takes_one_sample(sequence):
    model = OneFeature(managed(Case((Spec("a", ("x",), mean=True),), sequence=sequence)))
    model(torch.arange(5), torch.tensor([5]))
    program = export_one_feature(model.sparse)
    for size in (2, 1, 0):
        request = torch.arange(size), torch.tensor([size])
        torch.testing.assert_close(program(*request), model(*request))
    for lengths in ([3], [3, -1]):
        with pytest.raises(RuntimeError):
            program(torch.arange(2), torch.tensor(lengths))


def test_a_weighted_collection_is_not_exported_without_weights():
    with pytest.raises(ValueError, match="is weighted"):
        export_one_feature(managed(Case((Spec("a", ("x",)),), weighted=True)))


def test_exporting_in_training_mode_is_refused():
    with pytest.raises(RuntimeError, match=r"eval\(\)"):
        torch.export.export(mc.IdMap(10), (torch.arange(3),))


def test_an_evaluating_map_compiles_to_one_graph():
    id_map, ids = mc.IdMap(100), torch.arange(40)
    id_map(ids[:20])
    compiled = torch.compile(id_map.eval(), backend="aot_eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled(ids)[:20], id_map.find(ids[:20]))
    assert id_map.stats().fallback_reads == 20


def test_the_custom_ops_pass_opcheck():
    id_map, ids = mc.IdMap(100, num_partitions=2), torch.arange(40)
    id_map(ids[:20])
    common = (ids, id_map.tags, id_map.ids)
    for op, rest in [
        ("find", (2, True, "auto")),
        ("read", (id_map.counters.evaluation, 2, "auto")),
    ]:
        results = torch.library.opcheck(getattr(torch.ops.mc_modules, op), (*common, *rest))
        assert set(results.values()) == {"SUCCESS"}
