"""A job resumes exactly under the wrappers that trainers put around models and optimizers."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.sharding_plan import table_wise
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

import mc_modules as mc
from mc_modules import checkpoint
from mc_modules.store import MemoryStore

from .towers import (
    Holder,
    Tower,
    adam,
    assert_resumes,
    bags,
    combined,
    resumed_run,
    saved_run,
    spread,
    train,
)


class Forwarding:
    """Keeps the real optimizer under the name `inside`, and passes everything on."""

    def __init__(self, optimizer, inside):
        vars(self).update({inside: optimizer, "inside": inside})

    def __getattr__(self, name):
        return getattr(vars(self)[self.inside], name)


def warming(net):
    keyed = KeyedOptimizerWrapper(dict(net.named_parameters()), adam)
    warm = WarmupOptimizer(keyed, [WarmupStage(WarmupPolicy.LINEAR, max_iters=20, value=0.1)])
    return GradientClippingOptimizer(warm, GradientClipping.NORM)


@pytest.mark.parametrize(
    "make",
    [
        lambda net: Forwarding(adam(net.parameters()), "optimizer"),
        lambda net: Forwarding(Forwarding(adam(net.parameters()), "_optimizer"), "base"),
        warming,
    ],
)
def test_a_wrapped_optimizer_resumes_in_a_larger_table(tmp_path, make):
    def build(seed):
        return (net := Tower(600 + 300 * seed, seed=seed)), make(net)

    assert_resumes(tmp_path, build)


def test_wrappers_can_come_and_go_between_a_save_and_a_load(tmp_path):
    def wrapped(seed):
        net = Tower(seed=seed)
        net.dense[0] = checkpoint_wrapper(net.dense[0])
        net.dense[2] = torch.compile(net.dense[2], backend="eager")
        return net, Forwarding(adam(net.parameters()), "optimizer")

    def bare(seed):
        return (net := Tower(seed=seed)), adam(net.parameters())

    with torch.compiler.set_stance("force_eager"):
        assert_resumes(tmp_path, wrapped, bare)
        assert_resumes(tmp_path, bare, wrapped)


@pytest.mark.parametrize("second", ["sparse", "sparse.embedding_module", "dense"])
@pytest.mark.parametrize("rows", [600, 900])
def test_a_module_under_two_names_resumes_and_is_saved_once(tmp_path, second, rows):
    def build(seed):
        net = Tower(rows if seed else 600, seed=seed, store=MemoryStore())
        model = Holder(net)
        model._modules = {"early": net.get_submodule(second.replace(".", "._")), **model._modules}
        return model, torch.optim.Adagrad(model.parameters(), lr=0.1)

    assert_resumes(tmp_path, build)
    mark = (model := build(0)[0]).model.sparse.embedding_bags["t"].weight.data.normal_()
    checkpoint.save(tmp_path, model)
    (file,) = tmp_path.glob("*/*.distcp")
    assert file.read_bytes().count(mark.numpy().tobytes()) == 1
    del model.early
    with pytest.warns(RuntimeWarning, match="The model lacks"):
        checkpoint.load(tmp_path, other := Holder(Tower()), strict=False)
    assert torch.equal(other.model.sparse.embedding_bags["t"].weight, mark)


@pytest.mark.parametrize("steps", [0, 6])
def test_lazy_layers_resume_before_and_after_their_first_batch(tmp_path, steps):
    def build(seed):
        net = Tower(seed=seed)
        net.dense = nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.LazyLinear(6))
        return net, adam(net.parameters())

    assert_resumes(tmp_path, build, steps=steps)


def nested(seed):
    model = spread(Tower(plain=True, seed=seed), plain=table_wise(1, compute_kernel="fused"))
    return Holder(Holder(model)), combined(model)


def zero(seed, overlap=False):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = spread(net := Tower(seed=seed))
    groups = [{"params": list(net.dense[n].parameters())} for n in (0, 2)]
    more = {"overlap_with_ddp": overlap, "lr": 0.02}
    return model, Forwarding(ZeroRedundancyOptimizer(groups, torch.optim.Adam, **more), "optimizer")


def replicated(seed):
    return spread(net := Tower(seed=seed)), adam(net.dense.parameters())


def fully_sharded(seed):
    model = spread(net := Tower(seed=seed), init_data_parallel=False)
    fsdp.fully_shard(net.dense, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model, adam(net.dense.parameters())


def flattened(seed, use_orig_params, hidden=6):
    model = spread(net := Tower(seed=seed, hidden=hidden), init_data_parallel=False)
    cpu = torch.device("cpu")
    net.dense = fsdp.FullyShardedDataParallel(
        net.dense, device_id=cpu, use_orig_params=use_orig_params
    )
    return model, KeyedOptimizerWrapper(dict(net.dense.named_parameters()), adam)


def flattened_around(seed):
    """As TorchRec's own examples have it."""
    model = spread(net := Tower(seed=seed), init_data_parallel=False)
    model._dmp_wrapped_module = fsdp.FullyShardedDataParallel(
        net, device_id=torch.device("cpu"), ignored_modules=[net.sparse], use_orig_params=True
    )
    dense = {n: p for n, p in model.named_parameters() if n.startswith("dense")}
    return model, CombinedOptimizer([model.fused_optimizer, KeyedOptimizerWrapper(dense, adam)])


def resume_untrained_and_trained(folder, build):
    """Returns the losses that follow the second save."""
    checkpoint.save(folder / "untrained", *(built := build(0)))
    first = train(*built, range(6))
    checkpoint.save(folder, *built)
    second = train(*built, range(6, 12))
    checkpoint.load(folder / "untrained", *built)
    assert torch.equal(train(*built, range(6)), first)
    assert torch.equal(resumed_run(folder, build), second)
    return second


def local_layer(seed):
    """Each rank trains dense layers of its own."""
    net = Tower(seed=seed + dist.get_rank())
    return spread(net, init_data_parallel=False), adam(net.dense.parameters())


@pytest.mark.parametrize(
    "build",
    [nested, flattened_around, local_layer],
)
def test_sharded_models_resume_exactly(ranks, tmp_path, build):
    ranks(2, assert_resumes, tmp_path, build)


@pytest.mark.parametrize(
    ("build", "size", "rebuild"),
    [
        (zero, 1, replicated),
        (fully_sharded, 3, fully_sharded),
        (partial(flattened, use_orig_params=False), 3, partial(flattened, use_orig_params=True)),
        (partial(flattened, use_orig_params=True), 1, replicated),
    ],
)
def test_sharded_dense_state_resumes_on_other_ranks(ranks, tmp_path, build, size, rebuild):
    expected = ranks(2, resume_untrained_and_trained, tmp_path, build)[0]
    # TorchRec divides a table's gradient by the ranks, so the run is the same on any number.
    torch.testing.assert_close(ranks(size, resumed_run, tmp_path, rebuild)[0], expected)


def resume_a_changed_model(folder, use_orig_params):
    expected = saved_run(folder, build := partial(flattened, use_orig_params=use_orig_params))
    (built := build(1))[0].module.register_buffer("new", torch.ones(1))
    with pytest.warns(RuntimeWarning, match=r"lacks 'new'\.$"):
        checkpoint.load(folder, *built, strict=False)
    assert torch.equal(train(*built, range(6, 12)), expected)
    with pytest.warns(RuntimeWarning, match="shape of 'dense"):
        checkpoint.load(folder, *(built := build(1, hidden=7)), strict=False)
    assert train(*built, range(3)).isfinite().all()


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_under_fsdp_a_changed_model_loads_all_that_fits(ranks, tmp_path, use_orig_params):
    ranks(2, resume_a_changed_model, tmp_path, use_orig_params)


def test_weights_that_are_tied_only_now_are_a_difference(tmp_path):
    checkpoint.save(tmp_path, nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    with pytest.raises(mc.CheckpointError, match=r"ties '1.weight', '1.bias' to another"):
        checkpoint.load(tmp_path, nn.Sequential(*[nn.Linear(2, 2)] * 2))


def refuse_overlap(folder):
    with pytest.raises(mc.CheckpointError, match="ZeroRedundancyOptimizer with overlap_with_ddp"):
        checkpoint.save(folder, *zero(0, overlap=True))
    model = nn.Linear(2, 2 + dist.get_rank())
    model.replicas = DistributedDataParallel(nn.Linear(2, 2))
    with pytest.raises(mc.CheckpointError, match=r"ranks 0 and 1 differ in \['model.bias"):
        checkpoint.save(folder, model)


def test_what_no_load_could_put_back_is_refused_by_the_save(ranks, tmp_path):
    ranks(2, refuse_overlap, tmp_path)
    assert not list(tmp_path.iterdir())


def test_tied_weights_behind_one_map_resume_in_a_larger_table(tmp_path):
    def build(seed):
        net, tables = Tower(seed=seed), bags(600 + 300 * seed, "t")
        net.sparse, net.inner = mc.manage(tables), tables
        return net, adam(net.parameters())

    assert_resumes(tmp_path, build)
