"""A fused optimizer's state comes back under any plan and size, and in an unfused one."""

import inspect
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torchrec.distributed.sharding_plan import data_parallel, table_wise
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper

import mc_modules as mc
from mc_modules import checkpoint
from mc_modules.store import MemoryStore

from ..ranks import this_call
from .towers import (
    ADAGRAD,
    ELEMENTS,
    IDS,
    ROW_WISE,
    Tower,
    adam,
    assert_resumes,
    combined,
    findings,
    saved_run,
    spread,
    train,
    unsharded,
)

FUSED_TABLE = partial(table_wise, 1, compute_kernel="fused")


def sharded(fused, plain, make, seed, rows=600):
    model = spread(Tower(rows, plain=True, seed=seed), fused, plain())
    return model, combined(model, make)


def split_by_shape(rows, seed):
    """Row-wise Adagrad for the tables, and Adagrad for the rest."""
    named = dict((net := Tower(rows, plain=True, seed=seed)).named_parameters())
    dense = {n: named.pop(n) for n in list(named) if n.startswith("dense")}
    tables = KeyedOptimizerWrapper(named, partial(RowWiseAdagrad, lr=0.1, eps=1e-3))
    return net, CombinedOptimizer([tables, KeyedOptimizerWrapper(dense, ELEMENTS)])


def states_of(folder, build, saves):
    """Train and save, or load. Then save again, and return the warnings and the rates."""
    model, optimizer = build(0 if saves else 1)
    if saves:
        train(model, optimizer, range(6))
        checkpoint.save(folder, model, optimizer)
    with findings() as said:
        checkpoint.load(folder, model, optimizer)
    checkpoint.save(folder / "again", model, optimizer)
    return said, {round(group["lr"], 6) for group in optimizer.param_groups}


def sums_in(folder):
    """The oracle is PyTorch's own reader."""
    (inner,) = folder.glob("tensors-*")
    entries = dcp.FileSystemReader(inner).read_metadata().state_dict_metadata
    state = {
        key: torch.empty(own.size, dtype=own.properties.dtype)
        for key, own in entries.items()
        if key.endswith((".sum", ".ids", ".tag_bytes"))
    }
    dcp.load(state, checkpoint_id=inner, no_dist=True)
    by_end = {".".join(key.split(".")[-3:]): value for key, value in state.items()}
    used = by_end["t.id_map.tag_bytes"].any(1).bool()
    order = by_end["t.id_map.ids"][used].argsort()
    return by_end["t.weight.sum"][used][order].flatten(), by_end["p.weight.sum"].flatten()


@pytest.mark.parametrize("by_row", [False, True])
def test_state_moves_between_fused_and_unfused_plans_and_sizes(ranks, tmp_path, by_row):
    fused = ROW_WISE if by_row else ADAGRAD
    alone = partial(split_by_shape, 700) if by_row else unsharded(ELEMENTS, rows=700, plain=True)
    first, _ = ranks(2, states_of, tmp_path, partial(sharded, fused, FUSED_TABLE, ELEMENTS), True)
    folder = tmp_path / "again"
    assert states_of(folder, alone, False) == first
    for plan in [FUSED_TABLE] + [data_parallel, FUSED_TABLE] * (not by_row):
        folder, build = folder / "again", partial(sharded, fused, plan, ELEMENTS, rows=800)
        assert ranks(2, states_of, folder, build, False) == [first] * 2
    assert first == ([], {round(0.1 * 0.9**6, 6)})
    assert all(sums.any() for sums in sums_in(tmp_path))
    torch.testing.assert_close(sums_in(folder / "again"), sums_in(tmp_path), rtol=0, atol=0)
    checkpoint.load(tmp_path, *(built := alone(1)))
    steps = sorted(int(state["step"]) for state in built[1].state.values())
    assert steps == [6 * by_row] + [6] * 5  # FBGEMM counts none under its plain Adagrad


def grow_on_one_rank(folder, rank):
    def build(seed):
        net = Tower(600 + 300 * seed, seed=seed)
        return net, spread(net, how=table_wise(rank, compute_kernel="fused"))

    (old, first), (new, second) = build(0), build(1)
    for state in old.sparse.table_set["t"].weights.states().values():
        state.tensor.fill_(7)
    checkpoint.save(folder, first)
    checkpoint.load(folder, second)
    table = new.sparse.table_set["t"]
    return table.rows and table.read(table.id_map.fallback_rows()).states["sum"].unique().tolist()


@pytest.mark.parametrize("rank", [0, 1])
def test_fallback_rows_keep_their_state_though_a_rank_has_none_of_the_table(ranks, tmp_path, rank):
    assert ranks(2, grow_on_one_rank, tmp_path, rank)[rank] == [7]


def leave_data_parallel(folder):
    saved_run(folder, partial(sharded, ADAGRAD, data_parallel, adam))
    model, optimizer = sharded(ADAGRAD, FUSED_TABLE, adam, 1)
    with findings() as said:
        checkpoint.load(folder, model, optimizer)
    assert train(model, optimizer, range(6)).isfinite().all()
    return said


def test_adams_moment_does_not_become_adagrads_sum_and_every_rank_says_so(ranks, tmp_path):
    (first,), (second,) = ranks(2, leave_data_parallel, tmp_path)
    assert first == second
    assert "EXACT_ADAGRAD state of ['plain.embedding_bags.p.weight'] starts afresh" in first


@pytest.mark.parametrize("plan", [FUSED_TABLE, partial(table_wise, 1, compute_kernel="dense")])
def test_sharded_it_resumes_exactly_though_the_rate_changes_after_zero_grad(ranks, tmp_path, plan):
    ranks(2, assert_resumes, tmp_path, partial(sharded, ADAGRAD, plan, adam))


def change_the_fused_optimizer(folder):
    def build(fused):
        model = spread(net := Tower(24, store=MemoryStore()), fused)
        return net, (model, combined(model))

    (old, first), (new, second) = build(ADAGRAD), build(ROW_WISE)
    train(*first, range(6))
    checkpoint.save(folder, *first)
    with pytest.warns(RuntimeWarning, match="EXACT_ROWWISE_ADAGRAD state of .* starts afresh"):
        checkpoint.load(folder, *second)
    assert torch.equal(new.read(), old.read())
    assert not any(own.states["sum"].any() for own in new.sparse.table_set["t"].scan(99))
    assert train(*second, range(6)).isfinite().all()


def test_under_another_fused_optimizer_a_table_with_a_store_trains_on(ranks, tmp_path):
    ranks(2, change_the_fused_optimizer, tmp_path)


def fused_moments(folder):
    """FBGEMM builds these on a CPU if asserts are off, though it cannot step them there."""
    constructor = SplitTableBatchedEmbeddingBagsCodegen.__init__
    name, made = SplitTableBatchedEmbeddingBagsCodegen.__name__, {}
    source = f"class {name}:\n{inspect.getsource(constructor)}"
    exec(compile(source, "without asserts", "exec", optimize=1), constructor.__globals__, made)
    patch = this_call.enter_context(pytest.MonkeyPatch.context())
    patch.setattr(constructor, "__code__", made[name].__init__.__code__)

    def build(kind, rows=600):
        fused = {"optimizer": EmbOptimType[kind], "learning_rate": 0.1}
        model = spread(net := Tower(rows, plain=True), fused, table_wise(0, compute_kernel="fused"))
        net.sparse.write_vectors("t", IDS, torch.ones(len(IDS), 4))
        return net, model

    def kernels(model):
        inner = mc.tables.optimizers.nested_optimizers(model.fused_optimizer)
        return [own._emb_module for own in inner if hasattr(own, "_emb_module")]

    def moments(net, model):
        rows = net.sparse.table_set["t"].id_map.find(IDS)
        (ours,), (plain,) = (kernel.get_optimizer_state() for kernel in kernels(model))
        return [own[rows] for own in ours.values()], plain, [int(k.iter) for k in kernels(model)]

    for kind in ("LAMB", "PARTIAL_ROWWISE_ADAM", "PARTIAL_ROWWISE_LAMB", "ADAM"):
        for kernel in kernels((first := build(kind))[1]):
            kernel.iter.fill_(41)
            for state in kernel.get_optimizer_state()[0].values():
                state.uniform_()
        checkpoint.save(folder, first[1])
        for rows in (600, 900):
            checkpoint.load(folder, (second := build(kind, rows))[1])
            torch.testing.assert_close(moments(*second), moments(*first), rtol=0, atol=0)
        mc.resize(first[0].sparse, (second := build(kind, 700))[0].sparse)
        (ours, _, (steps, _)), (theirs, *_) = moments(*second), moments(*first)
        torch.testing.assert_close((ours, steps), (theirs, 41), rtol=0, atol=0)
    optimizer = adam((net := Tower(plain=True)).parameters())
    checkpoint.load(folder, net)
    torch.testing.assert_close(
        optimizer.state[net.plain.embedding_bags["p"].weight],
        moments(*first)[1] | {"step": torch.tensor(41.0)},
    )
    checkpoint.save(folder, net)
    checkpoint.load(folder, (second := build("ADAM"))[1])
    torch.testing.assert_close(moments(*second), moments(*first), rtol=0, atol=0)


def test_the_fused_optimizers_of_a_gpu_keep_both_moments_and_their_step(ranks, tmp_path):
    ranks(1, fused_moments, tmp_path)
