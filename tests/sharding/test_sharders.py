"""Plans, sharders, and the ways in which sharding can be misused."""

import logging
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.sharding_plan import (
    column_wise,
    construct_module_sharding_plan,
    row_wise,
)
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import mc_modules as mc
import sharding

from ..models import (
    CPU,
    Case,
    Model,
    Spec,
    Trainer,
    assert_same_run,
    batches_of,
    draw_samples,
    features_of,
    ids_only,
    managed,
    maps_alone,
    paired,
    plan_for,
    run,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")

TABLES = (Spec("a", ("x", "y"), partitions=3), Spec("b", ("z", "x"), rows=50, place=1))


def sharded(module, case, sharders=None):
    sharders = sharders or sharding.default_sharders()
    plan = ShardingPlan({"0": plan_for(case, module, sharders)})
    return DistributedModelParallel(nn.Sequential(module), device=CPU, plan=plan, sharders=sharders)


def remapped_on_a_rank(build, case, steps):
    model, results = sharded(build(case), case), []
    for batch in batches_of(case, steps):
        output = model(batch.features)
        features = (output[1] if isinstance(output, tuple) else output).wait()
        results.append({key: jagged.to_dense() for key, jagged in features.to_dict().items()})
    return results


@pytest.mark.parametrize(("build", "sequence"), [(paired, True), (maps_alone, False)])
def test_remapped_features_are_rows_of_the_whole_table(ranks, build, sequence):
    case = Case(TABLES, sequence=sequence)
    steps, whole = draw_samples(case, 8), maps_alone(replace(case, sequence=False))
    of_ranks = ranks(3, remapped_on_a_rank, build, case, steps)
    for samples, *parts in zip(steps, *of_ranks, strict=True):
        expected = whole(features_of(samples, "xyz")).to_dict()
        joined = {key: [bag for part in parts for bag in part[key]] for key in parts[0]}
        torch.testing.assert_close(joined, {key: j.to_dense() for key, j in expected.items()})


def train_in_backward(case, steps):
    sparse = managed(case)
    apply_optimizer_in_backward(torch.optim.Adagrad, sparse.parameters(), {"lr": 0.1, "eps": 1e-3})
    with mock.patch("tests.models.sharders_for", lambda _: sharding.default_sharders()):
        trainer = Trainer(case, sparse)
    return trainer.train(steps), trainer.contents(), None


@pytest.mark.parametrize("sequence", [False, True])
def test_apply_optimizer_in_backward_picks_the_fused_optimizer(ranks, sequence):
    case = Case(optimizer="adagrad", sequence=sequence)
    steps = draw_samples(case, 10)
    assert_same_run(ranks(2, train_in_backward, case, steps), run(case, steps))


def occupancies(stride):
    sparse = Trainer(Case((Spec("a", ("x",), rows=12_000, partitions=6),))).sparse
    sparse(ids_only(x=torch.arange(6000) * stride)).wait()
    return sparse.stats()["a"].occupancy


@pytest.mark.parametrize("stride", [1, 24, 2**40])
def test_regular_ids_spread_evenly_over_ranks(ranks, stride):
    assert ranks(3, occupancies, stride) == pytest.approx([2000] * 3, rel=0.08)


def shard_one_partition():
    with mock.patch.object(logging.getLogger("sharding.plans"), "warning") as warning:
        trainer = Trainer(Case((Spec("a", ("x",), partitions=1),)))
    return trainer.model.plan.plan["sparse"]["a"].sharding_type, warning.call_args.args[:2]


def test_a_table_with_fewer_partitions_than_ranks_goes_table_wise_and_says_so(ranks):
    for sharding_type, (message, table) in ranks(2, shard_one_partition):
        assert (sharding_type, table) == ("table_wise", "a")
        assert "placed table-wise" in message


def overlapping_forwards(hold_steps):
    case = Case((Spec("a", ("x",), rows=10, partitions=2),), options={"hold_steps": hold_steps})
    sparse, rank = Trainer(replace(case, optimizer="sgd")).sparse, dist.get_rank()
    first = sparse(ids_only(x=torch.arange(20) + 20 * rank)).wait().values()
    before, found = sparse.read_vectors("a", torch.arange(40))
    for start in (100, 200):
        sparse(ids_only(x=torch.arange(20) + start)).wait()
    try:
        first.sum().backward()
    except RuntimeError as error:
        return str(error)
    return (before - sparse.read_vectors("a", torch.arange(40))[0])[found]


def test_rows_are_held_for_a_late_backward_or_every_rank_raises(ranks):
    assert all("hold_steps (now 2)" in message for message in ranks(2, overlapping_forwards, 2))
    for change in ranks(2, overlapping_forwards, 3):
        torch.testing.assert_close(change, torch.full((8, 4), 0.1 / 2))


def misuse():
    case, sharders = Case(), sharding.default_sharders()
    with pytest.raises(RuntimeError, match="sharded without its id maps"):
        DistributedModelParallel(Model(managed(case)), device=CPU)
    with pytest.raises(RuntimeError, match="unsharded under DistributedDataParallel"):
        DistributedDataParallel(Model(managed(case)))(batches_of(case, draw_samples(case, 1))[0])
    for place, message in [
        (row_wise(compute_kernel="dense"), 'compute_kernel="fused"'),
        (column_wise([0], compute_kernel="fused"), "Use row_wise or table_wise"),
    ]:
        sparse = managed(case)
        plan = construct_module_sharding_plan(
            sparse, dict.fromkeys("ab", place), sharders[0], 2, 2, "cpu"
        )
        with pytest.raises(ValueError, match=message):
            sharded_model = Model(sparse)
            DistributedModelParallel(
                sharded_model, None, CPU, ShardingPlan({"sparse": plan}), sharders
            )
    trainer = Trainer(case)
    with pytest.raises(KeyError, match="needs the feature 'z'"):
        trainer.sparse(ids_only(x=[1], y=[2]))
    with pytest.raises(TypeError, match="must be integers"):
        trainer.sparse(ids_only(x=[1.0], y=[2.0], z=[3.0]))
    trainer.train(draw_samples(case, 1))
    return trainer.sparse.table_set["a"].id_map.clock[:, 0].unique().tolist()


def test_misuse_is_refused_and_training_goes_on(ranks):
    assert ranks(2, misuse) == [[1], [1]]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_planner_counts_the_maps_memory(device):
    case = Case((Spec("a", ("x",), rows=10**6), Spec("p", ("y",), partitions=None)))
    model, sizes = Model(managed(case, torch.device("meta"))), []
    for planner in (EmbeddingShardingPlanner, sharding.default_planner):
        options = planner(Topology(2, device))._enumerator.enumerate(
            model, sharding.default_sharders()
        )
        totals = {(o.name, o.sharding_type): o.total_storage for o in options}
        sizes.append({key: s.ddr if device == "cpu" else s.hbm for key, s in totals.items()})
    unsent = 2 * 512 * 4 * 4  # a sample's vector comes from one of the two ranks, not from both
    per_row = sum(t.nbytes for t in mc.IdMap(10**4).buffers()) // 10**4
    assert {key: sizes[1][key] - size for key, size in sizes[0].items()} == {
        (table, sharding_type): extra - unsent * (sharding_type == "row_wise")
        for table, extra in [("a", per_row * 10**6), ("p", 0)]
        for sharding_type in ("row_wise", "table_wise")
    }
    plan = sharding.default_planner(Topology(2, device)).plan(model, sharding.default_sharders())
    assert list(plan.plan) == ["sparse"]
