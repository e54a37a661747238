"""In any narrow type, on the wire or in the output, a hot id moves as it does in plain TorchRec."""

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs
from torchrec.distributed.types import CommOp, ShardingPlan

import sharding

from ..models import (
    CPU,
    Case,
    Model,
    Spec,
    ids_only,
    managed,
    paired,
    plan_for,
)

SAMPLES, RATE = 2048, 0.1


def moves(case, build, comms, fused, gradients):
    """How far ids 1, which all samples but one have, and 2 move in one step of SGD."""
    registry = comms and {op.name: get_qcomm_codecs(QCommsConfig(**comms)) for op in CommOp}
    sharders = sharding.default_sharders({"learning_rate": RATE, **fused}, registry)
    model = Model(build(case))
    plan = ShardingPlan({"sparse": plan_for(case, model.sparse, sharders)})
    sparse = DistributedModelParallel(model, device=CPU, plan=plan, sharders=sharders).module.sparse
    ids = torch.tensor([2] + [1] * (SAMPLES - 1))
    sparse(ids_only(x=ids[:2]))
    before = sparse.read_vectors("a", torch.tensor([1, 2]))[0]
    output = sparse(ids_only(x=ids))
    output = (output[0] if isinstance(output, tuple) else output).wait()["x"]
    output = output.values() if case.sequence else output
    torch.testing.assert_close(output[:2].float(), before.flip(0), rtol=0, atol=0.15)
    (output.float() * gradients[:, None]).sum().backward()
    return (sparse.read_vectors("a", torch.tensor([1, 2]))[0] - before).mean(1)


def comms_of(backward, forward=CommType.FP16, **more):
    return {"forward_precision": forward, "backward_precision": backward, **more}


LARGE, ONE_SMALL = (
    torch.full((SAMPLES,), 64.0),
    torch.zeros(SAMPLES).index_fill(0, torch.arange(2), 1e-4),
)
NARROW = {
    "fp16": (comms_of(CommType.FP16), {}, LARGE),
    "fp16, scaled": (comms_of(CommType.FP16, backward_loss_scale=128.0), {}, LARGE / 128),
    "fp16, one small gradient": (comms_of(CommType.FP16), {}, ONE_SMALL),
    "bf16": (comms_of(CommType.BF16, CommType.BF16), {}, LARGE),
    "int8": (comms_of(CommType.INT8, CommType.INT8), {}, LARGE),
    "fp8": (comms_of(CommType.FP8, CommType.FP8), {}, LARGE / 128),
    "mx4": (comms_of(CommType.MX4, CommType.MX4), {}, LARGE),
    "mx4, then fp32": (comms_of(CommType.FP32, CommType.MX4), {}, LARGE),
    "fp16 output": (None, {"output_dtype": SparseType.FP16}, LARGE),
    "bf16 output": (None, {"output_dtype": SparseType.BF16}, LARGE),
}


def all_moves(case, build, names):
    return {name: moves(case, build, *NARROW[name]) for name in names}


@pytest.mark.parametrize(
    ("sequence", "build", "place", "names"),
    [
        (False, managed, 0, list(NARROW)),
        (True, managed, "rows", ["fp16", "bf16", "mx4", "fp16 output"]),
        (False, paired, 1, ["fp16", "int8"]),
    ],
)
def test_a_hot_id_and_a_rare_one_move_by_their_samples_gradients(
    ranks, sequence, build, place, names
):
    case = Case((Spec("a", ("x",), place=place),), sequence=sequence)
    for name, moved in ranks(2, all_moves, case, build, names)[0].items():
        gradients = NARROW[name][2]
        wanted = -RATE * torch.stack([gradients[1:].sum(), gradients[0]])
        torch.testing.assert_close(moved, wanted, rtol=0.03, atol=0, msg=f"{name}: {moved}")


def refuse_fp8_in_rows():
    comms = comms_of(CommType.FP8, CommType.FP8, fp8_quantize_dim=16)
    with pytest.raises(ValueError, match="comms FP8 do not work on cpu"):
        moves(Case((Spec("a", ("x",)),)), managed, comms, {}, LARGE)


def test_a_codec_that_the_device_lacks_is_refused_by_name_when_sharding(ranks):
    ranks(2, refuse_fp8_in_rows)
