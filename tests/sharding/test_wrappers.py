"""Wrappers never copy one rank's map over another's, and sharding without our sharders says so."""

import pytest
import torch
import torchrec
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.shard import shard, shard_modules
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

from ..models import (
    CPU,
    Case,
    Model,
    Trainer,
    assert_same_run,
    collection_of,
    draw_samples,
    ids_only,
    managed,
    maps_alone,
    plan_for,
    run,
    sharders_for,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")


class WithDense(Model):
    def __init__(self, sparse):
        super().__init__(sparse)
        self.unused, self.norm = nn.Parameter(torch.ones(())), nn.BatchNorm1d(1, affine=False)

    def forward(self, batch):
        loss, result = super().forward(batch)
        return loss + 0 * self.unused, result


def train_under_ddp(case, steps):
    trainer, model, sharders = Trainer(case), WithDense(managed(case)), sharders_for(case)
    plan = ShardingPlan({"sparse": plan_for(case, model.sparse, sharders)})
    trainer.model = model = shard_modules(model, device=CPU, plan=plan, sharders=sharders)
    trainer.sparse, trainer.optimizer = model.sparse, model.sparse.fused_optimizer
    results = trainer.train(steps[:2])  # since DDP also copies buffers when it is built
    names = [name for name, _ in model.sparse.named_parameters("sparse")]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    trainer.model = DistributedDataParallel(model)
    return results + trainer.train(steps[2:]), trainer.contents(), None


@pytest.mark.parametrize("step_in_backward", [True, False])
def test_ddp_around_a_sharded_collection_trains_as_unsharded(ranks, step_in_backward):
    case = Case(step_in_backward=step_in_backward)
    steps = draw_samples(case, 5)
    assert_same_run(ranks(2, train_under_ddp, case, steps), run(case, steps))


def shard_without_our_sharders():
    case, places = Case(weighted=True), {"a": row_wise(), "b": row_wise()}

    def with_our_plan():
        model = Model(managed(case))
        plan = ShardingPlan({"sparse": plan_for(case, model.sparse, sharders_for(case))})
        DistributedModelParallel(model, device=CPU, plan=plan)

    def processed():
        weights = PositionWeightedModuleCollection(dict.fromkeys("xyz", 3))
        model = Model(FeatureProcessedEmbeddingBagCollection(managed(case), weights))
        DistributedModelParallel(model, device=CPU)

    def maps_before_a_plain_collection():
        model = nn.Sequential(maps_alone(case), collection_of(case))
        DistributedModelParallel(model, device=CPU)(ids_only(x=[1], y=[2], z=[3]))

    ways = [
        lambda: DistributedModelParallel(Model(managed(case)), device=CPU),
        lambda: shard_modules(Model(managed(case)), device=CPU),
        processed,
        maps_before_a_plain_collection,
        lambda: shard(managed(case), plan=row_wise(), device=CPU),
        lambda: construct_module_sharding_plan(managed(case), places, device_type="cpu"),
    ]
    for way in ways + [with_our_plan] * (not torchrec.__version__.startswith("1.4.")):
        with pytest.raises(Exception, match=r"sharding\.default_sharders\(\)"):
            way()


def test_every_way_to_shard_without_our_sharders_names_them(ranks):
    ranks(2, shard_without_our_sharders)
