"""`TrainPipelineSparseDist` really pipelines the collection, and fuses its exchange."""

from unittest import mock

import pytest
import torch
import torchrec
from torch import nn
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.dist_data import SplitsAllToAllAwaitable
from torchrec.distributed.train_pipeline.runtime_forwards import PipelinedForward
from torchrec.distributed.types import ShardingPlan

from ..models import (
    CPU,
    Batch,
    Case,
    Spec,
    batches_of,
    collection_of,
    draw_samples,
    ids_only,
    loss_of,
    managed,
    plan_for,
    sharders_for,
)

torch.fx.wrap("loss_of")

PLAIN = Case((Spec("plain", ("p",), rows=20, partitions=None, place=0),))


class Siblings(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.sparse, self.plain = managed(case), collection_of(PLAIN)

    def forward(self, batch):
        first, _ = loss_of(self.sparse(batch.features), batch.scale)
        second, _ = loss_of(self.plain(batch.features), batch.scale)
        return first + second, first


def observe_pipeline(case):
    model, sharders = Siblings(case), sharders_for(case)
    plans = {"sparse": plan_for(case, model.sparse, sharders)}
    plans["plain"] = plan_for(PLAIN, model.plain, sharders)
    model = DistributedModelParallel(model, device=CPU, plan=ShardingPlan(plans), sharders=sharders)
    # TorchRec's own collection needs the keys in the same order in every batch.
    features = (ids_only(**dict.fromkeys("xyzp", torch.arange(n, n + 9))) for n in range(8))
    source = (Batch(each, torch.tensor(1.0)) for each in features)
    pipeline, sparse = (
        TrainPipelineSparseDist(model, model.fused_optimizer, CPU),
        model.module.sparse,
    )
    for _ in range(3):
        pipeline.progress(source)
    original = SplitsAllToAllAwaitable.__init__
    with mock.patch.object(
        SplitsAllToAllAwaitable, "__init__", autospec=True, side_effect=original
    ) as exchanges:
        pipeline.progress(source)
    child, id_map = sparse.embedding_module, sparse.table_set["a"].id_map
    is_marked = torchrec.__version__.startswith("1.4.") or sparse.is_pipelined  # 1.4 has no mark
    seen = {
        "pipelined": is_marked and isinstance(sparse.forward, PipelinedForward),
        "child is ready and idle": not child._has_uninitialized_input_dist
        and not child._input_dists,
        "tensors in each exchange of splits": [
            len(c.kwargs["input_tensors"]) for c in exchanges.call_args_list
        ],
        "steps that the map has taken": id_map.clock[:, 0].unique().tolist(),
    }
    with pytest.raises(StopIteration):
        while True:
            pipeline.progress(source)
    return seen


@pytest.mark.parametrize(("sequence", "sharding_types"), [(False, 2), (True, 1)])
def test_the_collection_is_pipelined_and_fused_with_a_sibling(ranks, sequence, sharding_types):
    case = Case(Case().tables[:sharding_types], sequence=sequence)
    expected = {
        "pipelined": True,
        "child is ready and idle": True,
        "tensors in each exchange of splits": [4],
        "steps that the map has taken": [4],  # although the fifth batch has been routed
    }
    assert ranks(2, observe_pipeline, case) == [expected] * 2


def test_the_private_names_of_torchrec_that_we_use_are_still_there(ranks):
    (missing,) = ranks(1, missing_private_names)
    assert not missing, f"TorchRec {torchrec.__version__} moved these: see torchrec_internals.py"


def missing_private_names():
    missing = []
    for sequence in (False, True):
        case = Case(PLAIN.tables, sequence=sequence)
        plain, sharders = collection_of(case), sharders_for(case)
        plan = ShardingPlan({"": plan_for(case, plain, sharders)})
        child = DistributedModelParallel(plain, device=CPU, plan=plan, sharders=sharders).module
        child(batches_of(case, draw_samples(case, 1))[0].features).wait()
        wanted = [
            (child, "_lookups", "_input_dists"),
            (sharders[2], "_fused_params"),
            (child, "_has_uninitialized_input_dist"),
            *((lookup, "_emb_modules") for lookup in getattr(child, "_lookups", ())),
            *((dist, "_dist") for dist in getattr(child, "_input_dists", ())),
            (plain, "_embedding_configs" if sequence else "_embedding_bag_configs"),
        ]
        for owner, *names in wanted:
            missing += [f"{type(owner).__name__}.{n}" for n in names if not hasattr(owner, n)]
    return missing
