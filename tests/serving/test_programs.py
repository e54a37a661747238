"""Exported and compiled programs take any batch, in a process that has only PyTorch."""

import os
import shutil
import sys
from dataclasses import replace

import pytest
import torch
import torchrec
from torch import nn

from benchmarks import waiting
from mc_modules import serving

from ..models import Spec, features_of
from .helpers import CASES, KEYS, MIXED, STEPS, assert_equal, tensors_of, trained

DYNAMIC = torch.export.Dim.DYNAMIC
NO_IDS = {key: [] for key in KEYS}
BATCHES = [STEPS[5], STEPS[4][:1], [NO_IDS | {"x": [(0, 1.0)]}], [NO_IDS], [NO_IDS] * 2, []]
RUN_PROGRAMS = """
import sys
sys.modules.update(dict.fromkeys(["mc_modules", "sharding", "torchrec", "fbgemm_gpu", "numba"]))
import torch
for path in sys.argv[1:]:
    if "compiled" in path:
        program, exactly = torch._inductor.aoti_load_package(path), {}
    else:
        program, exactly = torch.export.load(path).module(), {"rtol": 0, "atol": 0}
    for inputs, expected in torch.load(path + ".cases"):
        torch.testing.assert_close(program(*inputs), expected, **exactly)
    try:
        program(*inputs[:-1], torch.load(path + ".cases")[0][0][-1])
    except RuntimeError as error:
        print("refused")
        print(error, file=sys.stderr)  # where PyTorch 2.9's compiled code puts the cause
"""


class OnTensors(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse = sparse

    def forward(self, ids, weights, lengths):
        features = torchrec.KeyedJaggedTensor(KEYS, ids, weights, lengths.view(-1))
        return tensors_of(self.sparse(features))


class Ranker(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse, self.dense = sparse, nn.Linear(8, 1)

    def forward(self, ids, weights, lengths):
        features = torchrec.KeyedJaggedTensor(["x", "y"], ids, weights, lengths.view(-1))
        return [self.dense(self.sparse(features).values())]


def arguments(samples, keys=KEYS):
    features = features_of(samples, keys)
    return features.values(), features.weights(), features.lengths().view(len(keys), len(samples))


def exported(model, keys=KEYS):
    shapes = ({0: DYNAMIC}, {0: DYNAMIC}, {1: DYNAMIC})
    return torch.export.export(model, arguments(STEPS[0], keys), dynamic_shapes=shapes)


@torch.no_grad()
def save_answers(path, model, keys=KEYS):
    batches = [arguments(samples, keys) for samples in BATCHES]
    cases = [(inputs, [x.clone() for x in model(*inputs)]) for inputs in batches]
    torch.save(cases, f"{path}.cases")


def assert_run_alone(folder, names):
    """Each gives its saved answers, and refuses lengths that do not fit the ids."""
    command = [sys.executable, "-c", RUN_PROGRAMS, *names]
    # Or loading a compiled program would compile a probe for each instruction set.
    result = waiting.run(command, cwd=folder, env=os.environ | {"TORCHINDUCTOR_VEC_ISA_OK": "0"})
    assert result.stdout.split() == ["refused"] * len(names), result.stderr
    assert result.stderr.count("do not add up") >= len(names)


def test_exported_programs_take_any_batch_with_pytorch_alone(tmp_path):
    for name, dtype, frozen in (("pooled", "int8", False), ("sequence", "float16", True)):
        serving.export(trained(CASES[name]).model, tmp_path / name, dtype=dtype)
        snapshot = serving.load(tmp_path / name)
        program = exported(OnTensors(snapshot.module(frozen=frozen)))
        operators = [n.target for n in program.graph.nodes if hasattr(n.target, "namespace")]
        assert {operator.namespace for operator in operators} == {"aten"}
        assert not any("copy" in op.name() and "lift" in op.name() for op in operators)
        torch.export.save(program, tmp_path / f"{name}.pt2")
        save_answers(tmp_path / f"{name}.pt2", OnTensors(snapshot.module()))
    assert_run_alone(tmp_path, ["pooled.pt2", "sequence.pt2"])


def test_strict_export_takes_a_frozen_module(folder, published):
    snapshot, inputs = serving.load(folder), arguments(STEPS[0])
    program = torch.export.export(OnTensors(snapshot.module(frozen=True)), inputs, strict=True)
    assert_equal(program.module()(*inputs), OnTensors(published.sparse.eval())(*inputs))
    with pytest.raises(Exception, match=r"needs snapshot.module\(frozen=True\)"):
        torch.export.export(OnTensors(snapshot.module()), inputs, strict=True)


@pytest.mark.skipif(not (shutil.which("g++") or os.environ.get("CI")), reason="needs g++")
def test_a_whole_model_compiled_by_aotinductor_takes_any_batch_with_pytorch_alone(folder):
    case = replace(MIXED, tables=(Spec("a", ("x", "y")),), weighted=True)
    model = Ranker(trained(case).sparse)
    serving.export(model, folder, dtype="int8", extra=model.dense.state_dict())
    snapshot = serving.load(folder)
    served = Ranker(snapshot.module(frozen=True)).eval()
    served.dense.load_state_dict(snapshot.extra)
    quickly = {
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "aot_inductor.precompile_headers": False,
        "compile_threads": 1,
        "cpp.vec_isa_ok": False,  # or it would compile a probe for each instruction set
    }
    torch._inductor.aoti_compile_and_package(
        exported(served, "xy"), package_path=str(folder / "compiled.pt2"), inductor_configs=quickly
    )
    model.sparse = snapshot.module()
    save_answers(folder / "compiled.pt2", model, "xy")
    assert_run_alone(folder, ["compiled.pt2"])
