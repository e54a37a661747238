"""The planner prices what the sharders build, and they build what it planned."""

import copy

import pytest
import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.types import PlannerError

import mc_modules as mc
import sharding

from ..models import CPU

GIB = 2**30


def model_of(rows, dim=8, managed=True, **options):
    configs = [torchrec.EmbeddingBagConfig(n, dim, f"t{i}") for i, n in enumerate(rows)]
    bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    return nn.Sequential(mc.manage(bags, **options) if managed else bags)


def planned(model, topology, **constraints):
    constraints = {name: ParameterConstraints(**own) for name, own in constraints.items()}
    planner = sharding.default_planner(topology, constraints=constraints)
    return planner.plan(model, sharding.default_sharders())


def plan_before_and_after_sharding():
    partitions, by_row = {"t0": 7, "t1": 2, "t2": 2}, {"sharding_types": ["row_wise"]}
    model = model_of([1000, 500, 500, 2], tables=partitions, num_partitions=partitions)
    plan = planned(model, Topology(dist.get_world_size(), "cpu"), t0=by_row, t1=by_row, t3=by_row)
    before = copy.deepcopy(plan.plan["0"])
    DistributedModelParallel(model, device=CPU, plan=plan, sharders=sharding.default_sharders())
    return [
        {
            n: (e.sharding_type, e.ranks, [s.shard_sizes[0] for s in e.sharding_spec.shards])
            for n, e in own.items()
        }
        for own in (before, plan.plan["0"])
    ]


def test_the_sharder_changes_nothing_in_a_plan(ranks):
    before, after = ranks(3, plan_before_and_after_sharding)[0]
    assert before == after
    assert before["t0"][2] == [285, 286, 429]
    assert [before[name][0] for name in ("t1", "t2", "t3")] == ["table_wise"] * 3


@pytest.mark.parametrize(("partitions", "fits"), [(4, False), (9, False), (64, True)])
def test_a_table_is_planned_only_if_its_real_shards_fit(partitions, fits):
    """With 9 partitions one of 8 ranks gets two, which is 1.2 GB."""
    model, topology = (
        model_of([100_000_000], num_partitions=partitions),
        Topology(8, "cpu", ddr_cap=GIB),
    )
    if fits:
        assert len(planned(model, topology).plan["0"]["t0"].ranks) == 8
    else:
        with pytest.raises(PlannerError):
            planned(model, topology)


def options_of(model, topology, **constraints):
    constraints = {name: ParameterConstraints(**own) for name, own in constraints.items()}
    planner = sharding.default_planner(topology, constraints=constraints)
    options = planner._enumerator.enumerate(model, sharding.default_sharders())
    return {(own.sharding_type, own.compute_kernel): own.shards[0] for own in options}


def test_a_table_too_large_for_the_gpus_goes_to_host_memory_and_its_map_stays():
    topology = Topology(4, "cuda", hbm_cap=80 * GIB, ddr_cap=256 * GIB, local_world_size=4)
    ours, plain = (model_of([800_000_000], 128, managed) for managed in (True, False))
    assert planned(ours, topology).plan["0"]["t0"].compute_kernel == "fused_uvm"
    ours, plain = (options_of(own, topology) for own in (ours, plain))
    assert {kernel for _, kernel in ours} == {"fused", "fused_uvm"}
    ours, plain = (own["table_wise", "fused_uvm"].storage for own in (ours, plain))
    assert (ours.ddr, ours.hbm - plain.hbm) == (plain.ddr, 22 * 800_000_000)


@pytest.mark.parametrize(("bag", "share"), [(1, 1 / 64), (10_000, 1)])
def test_row_wise_bags_are_priced_by_the_ranks_that_hold_their_ids(bag, share):
    topology, bags = Topology(64, "cuda", local_world_size=64), {"pooling_factors": [bag]}
    ours, plain = (
        options_of(model_of([2**24], 128, managed), topology, t0=bags)["row_wise", "fused"].perf
        for managed in (True, False)
    )
    assert share / 2 < ours.fwd_comms / plain.fwd_comms < share * 2


def test_the_remap_is_priced():
    ours, plain = (
        options_of(model_of([2**24], managed=own), Topology(2, "cpu"))["table_wise", "fused"].perf
        for own in (True, False)
    )
    assert ours.fwd_compute > plain.fwd_compute and ours.bwd_compute == plain.bwd_compute
