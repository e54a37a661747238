"""Either side sharded, under any plan, gives what one process does."""

import time
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import (
    column_wise,
    construct_module_sharding_plan,
    data_parallel,
    row_wise,
    table_wise,
)
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import RowWiseAdagrad

import mc_modules as mc
import sharding
from mc_modules.adoption import counting, reading
from mc_modules.core.shards import shards_of
from mc_modules.tables.ranks import HEARTBEAT_SECONDS
from mc_modules.tables.table_set import tables_of

from .models import DIM, HEIGHTS, Net, assert_same_outputs, batches, counts_in, hashed, train

STEPS = list(batches())
KINDS = {
    "elements": (EmbOptimType.EXACT_ADAGRAD, torch.optim.Adagrad),
    "rows": (EmbOptimType.EXACT_ROWWISE_ADAGRAD, RowWiseAdagrad),
}
ROWS, FIRST, LAST = (
    partial(f, compute_kernel="fused")
    for f in (row_wise, partial(table_wise, 0), partial(table_wise, 1))
)
COLUMNS = partial(column_wise, ranks=[1, 0], compute_kernel="fused")
PLANS = {
    "rows": {"a": ROWS, "b": LAST, "p": ROWS, "q": FIRST},
    "tables": {"a": FIRST, "b": ROWS, "p": LAST, "q": COLUMNS},
    "columns": {"a": COLUMNS, "b": data_parallel, "p": COLUMNS, "q": ROWS},
    None: None,
}


def built(net, plan, kind):
    """The model, and its optimizer if that is not fused."""
    if plan is None:
        return net, KINDS[kind][1]([*net.sparse.parameters(), *net.other.parameters()])
    sharders, world = (
        sharding.default_sharders({"optimizer": KINDS[kind][0]}),
        dist.get_world_size(),
    )
    plans = {}
    for path, tables in (("sparse", "abp"), ("other", "q")):
        module, places = getattr(net, path), {name: PLANS[plan][name]() for name in tables}
        sharder = next(own for own in sharders if own.module_type is type(module))
        plans[path] = construct_module_sharding_plan(module, places, sharder, world, world, "cpu")
    cpu = torch.device("cpu")
    return DistributedModelParallel(
        net, device=cpu, plan=ShardingPlan(plans), sharders=sharders
    ), None


def state_shards(model, optimizer):
    """By table, this rank's parts of its one state."""
    if optimizer is None:
        states = model.fused_optimizer.state_dict()["state"]
        named = {key: next(iter(own.values())) for key, own in states.items()}
    else:
        named = {
            n: optimizer.state[p]["sum"]
            for n, p in model.named_parameters()
            if p in optimizer.state
        }
    return {key.split(".")[-2]: shards_of(value).local for key, value in named.items()}


def adopt_under(old_plan, new_plan, kind, rows=400, store=False, sequence=False):
    counting.WAITING_IDS, counting.RUN_ENTRIES, reading.CHUNK_VALUES = 50, 16, 64
    source, theirs = built(Net(sequence=sequence), old_plan, kind)
    options = {"store": mc.store.MemoryStore()} if store else {}
    target, ours = built(net := Net(rows, sequence, num_partitions=3, **options), new_plan, kind)
    for name, shards in state_shards(source, theirs).items():  # a row's state is its number
        for (first, *_), shard in shards.items():
            numbers = (torch.arange(len(shard)) + first) % HEIGHTS.get(name, 20)
            shard.copy_(numbers.view(-1, *[1] * (shard.dim() - 1)))
    own = [STEPS[:1], STEPS[1:], []][dist.get_rank()]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        report = mc.adopt(source, target, own)
    if not any(left for _, left in report.values()):
        assert_same_outputs(source, target, STEPS[:3])
    held = {}
    for name, table in tables_of(target).items():
        for records in table.scan(999) if (name, old_plan) != ("b", "columns") else ():
            expected = (records.ids % HEIGHTS[name])[:, None].expand(
                -1, DIM if kind == "elements" else 1
            )
            assert torch.equal(records.states["sum"], expected.float())
        held[name] = set(table.id_map.items()[0].tolist()) if table.id_map else set()
    for (first, *_), shard in state_shards(target, ours).get("q", {}).items():
        assert torch.equal(
            shard.view(len(shard), -1)[:, 0], (torch.arange(len(shard)) + first) % 20.0
        )
    assert net.head.weight.equal(Net().head.weight)
    return report, held


@pytest.mark.parametrize(
    ("world", "old", "new", "kind"),
    [
        (2, "rows", "tables", "elements"),
        (2, "columns", "tables", "rows"),
        (2, "columns", "rows", "elements"),
        (2, None, "rows", "rows"),
        (3, "rows", None, "elements"),
    ],
)
def test_any_plan_adopts_any_other(ranks, world, old, new, kind):
    for report, _ in ranks(world, adopt_under, old, new, kind):
        assert report == {table: (len(counts_in(STEPS, table)), 0) for table in "ab"}


@pytest.mark.parametrize(("store", "sequence"), [(False, False), (True, True)])
def test_a_small_table_takes_the_ids_that_it_would_in_one_process(ranks, store, sequence):
    alone = Net(30, num_partitions=3, **{"store": mc.store.MemoryStore()} if store else {})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        expected = mc.adopt(Net(), alone, STEPS)
    results = ranks(3, adopt_under, "tables", "rows", "rows", 30, store, sequence)
    assert [report for report, _ in results] == [expected] * 3
    assert bool(expected["a"].left) != store
    for name in "ab":
        ids = set(tables_of(alone)[name].id_map.items()[0].tolist())
        assert set().union(*(held[name] for _, held in results)) == ids


def fail_then_train():
    source, target = (
        built(Net(), "rows", "rows")[0],
        built(Net(400, num_partitions=3), "rows", "rows")[0],
    )
    with pytest.raises(TypeError, match="holds no KeyedJaggedTensor"):
        mc.adopt(source, target, [None] if dist.get_rank() else STEPS)
    for steps in (STEPS[:2], STEPS[2:]):
        mc.adopt(source, target, steps)
    assert_same_outputs(source, target, STEPS)
    before = target(STEPS[0])
    before.sum().backward()
    assert not torch.allclose(target(STEPS[0]), source(hashed(STEPS[0])))


def test_one_ranks_bad_batch_raises_on_all_and_the_job_goes_on(ranks):
    ranks(2, fail_then_train)


def adopt_twice():
    source, net = Net(), Net(30, num_partitions=3, store=mc.store.MemoryStore())
    target, ids = built(net, "tables", "rows")[0], torch.tensor(list(counts_in(STEPS, "a")))
    mc.adopt(source, target, STEPS)
    before = net.sparse.usage("a", ids)
    mc.adopt(source, target, STEPS[:2] * dist.get_rank())
    torch.testing.assert_close(net.sparse.usage("a", ids), before)


def test_a_second_call_leaves_stored_ids_their_usage_on_any_rank(ranks):
    ranks(2, adopt_twice)


def adopt_from_a_loader_that_talks():
    def loader():
        for features in STEPS[:2]:
            time.sleep(2 * HEARTBEAT_SECONDS * dist.get_rank())
            dist.all_reduce(ones := torch.ones(50))
            assert ones.eq(2).all()
            yield features

    source, target = Net(), built(Net(400, num_partitions=3), "rows", "rows")[0]
    mc.adopt(source, target, loader())
    assert_same_outputs(source, target, STEPS[:2])


def test_a_loader_can_make_collectives(ranks):
    ranks(2, adopt_from_a_loader_that_talks)


def adopt_and_then_shard():
    source, apart, alike = Net(), Net(400, num_partitions=3), Net(400, num_partitions=3)
    mc.adopt(source, apart, [STEPS[dist.get_rank()]])
    with pytest.raises(ValueError, match="hold other ids on each rank"):
        built(apart, "rows", "rows")
    mc.adopt(source, alike, STEPS)
    (target := built(alike, "rows", "rows")[0]).eval()
    torch.testing.assert_close(
        target.module.sparse(STEPS[0]).values(), source.sparse(hashed(STEPS[0])).values()
    )
    dry = Net(400, num_partitions=3)
    dry(STEPS[dist.get_rank()])
    built(dry, "rows", "rows")


def test_copies_that_adopted_other_ids_are_not_sharded(ranks):
    ranks(2, adopt_and_then_shard)


def adopt_under_fsdp(version):
    def wrapped(net):
        net.head = nn.Sequential(nn.Linear(DIM, 6), nn.Linear(6, 1))
        if version == 1:
            net.head = FullyShardedDataParallel(net.head, device_id=torch.device("cpu"))
        else:
            fully_shard(net.head, mesh=init_device_mesh("cpu", (2,)))
        return net, torch.optim.Adam(net.head.parameters(), 0.05)

    (source, theirs), (target, ours) = wrapped(Net()), wrapped(Net(400))
    train(source, theirs, map(hashed, STEPS[:3]))
    mc.adopt(source, target, STEPS)
    train(source, theirs, map(hashed, STEPS[3:5]))
    train(target, ours, STEPS[3:5])
    assert_same_outputs(source, target, STEPS)


@pytest.mark.parametrize("version", [1, 2])
def test_dense_layers_under_fsdp_go_on_with_their_optimizers_state(ranks, version):
    ranks(2, adopt_under_fsdp, version)
