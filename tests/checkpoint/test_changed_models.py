"""A changed model loads all that fits, if asked to, and a refused load has changed nothing."""

import argparse
import copy
import os
import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torchrec import EmbeddingCollection, EmbeddingConfig
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import data_parallel

import mc_modules as mc
import sharding
from mc_modules import checkpoint
from mc_modules.store import MemoryStore

from ..models import ids_only
from ..store.support import DictStore
from .towers import IDS, Tower, adam, bags, combined, findings, spread, train


def trained(names, seed=0, sharded=False, **options):
    model = net = Tower(names=names, seed=seed, **{"rows": 24, "store": MemoryStore()} | options)
    if sharded:
        model = spread(net)
    optimizer = combined(model) if sharded else adam(net.parameters())
    train(model, optimizer, range(seed, seed + 5))
    return net, model, optimizer


def contents(net):
    """Each table's ids with their uses, vectors and state, and each dense tensor."""
    result = {key: value.tolist() for key, value in net.dense.state_dict().items()}
    for name, table in net.sparse.table_set.tables.items():
        columns = [zip(*(c.tolist() for c in own.columns()), strict=True) for own in table.scan(9)]
        result[name] = sorted(row for chunk in columns for row in chunk)
    return result


def load_changed(folder, before, after, rows, hidden, sharded=False, by_dcp=False):
    options = {"store": None, "rows": 300} if by_dcp else {}
    old, *first = trained(before, 0, sharded, **options)
    new, *second = trained(after, 9, sharded, **options | {"rows": rows, "hidden": hidden})
    if by_dcp:
        dcp.save(old.state_dict() | {"epoch": 3}, checkpoint_id=folder, no_dist=True)
    else:
        checkpoint.save(folder, *first)
    saved, own = contents(old), contents(new)
    named = [f"the table '{name}'" for name in set(before) ^ set(after)]
    named += ["'dense.0.weight'", "'dense.0.bias'", "'dense.2.weight'"] * (hidden != 6)
    if named:
        with pytest.raises(mc.CheckpointError, match="strict=False") as error:
            checkpoint.load(folder, *second)
        assert contents(new) == own and all(name in str(error.value) for name in named)
    with findings() as said:
        checkpoint.load(folder, *second, strict=False, optimizer_state=not by_dcp)
    assert len(said) == bool(named) and all(name in said[0] for name in named)
    assert not any(f"the table '{name}'" in "".join(said) for name in set(before) & set(after))
    fits = {*before, "2.bias"} | (set(saved) if hidden == 6 else set())
    expected = {key: (saved if key in fits else own)[key] for key in own}
    if by_dcp:
        assert all(torch.equal(new.read(n), old.read(n)) for n in set(before) & set(after))
    else:
        assert contents(new) == expected
    assert train(*second, range(3)).isfinite().all()


@pytest.mark.parametrize(
    ("old", "new", "rows", "hidden"),
    [("tu", "tu", 40, 6), ("t", "u", 24, 6), ("tuv", "vt", 40, 6), ("u", "tuv", 24, 7)],
)
def test_all_that_fits_is_loaded_and_the_rest_is_named(tmp_path, old, new, rows, hidden):
    load_changed(tmp_path, old, new, rows, hidden)


def test_so_it_is_on_ranks_and_from_a_dcp_folder(ranks, tmp_path):
    ranks(2, load_changed, tmp_path / "ranks", "tu", "vt", 40, 7, sharded=True)
    load_changed(tmp_path / "dcp", "tu", "vt", 400, 7, by_dcp=True)


def test_ids_and_vectors_are_loaded_together_or_not_at_all(tmp_path):
    managed, wider = mc.manage(bags(60, "tu")), mc.manage(bags(60, "tu", dim=8))
    mixed = mc.manage(bags(60, "tu"), tables=["t"])
    for sparse in (managed, mixed):
        sparse.write_vectors("t", IDS[:9], torch.ones(9, 4))
    for source, target, cause in [
        (
            managed,
            wider,
            r"shape of .*the table 'u' .* is \[60, 4\] in the checkpoint and \[60, 8\]",
        ),
        (managed, mixed, "manages, and the model does not, the table 'u'"),
        (mixed, managed, "has no ids for the table 'u'"),
    ]:
        checkpoint.save(tmp_path, source)
        before = copy.deepcopy({k: v for k, v in target.state_dict().items() if ".u." in k})
        with pytest.warns(RuntimeWarning, match=cause):
            checkpoint.load(tmp_path, target, strict=False)
        assert all(torch.equal(target.state_dict()[key], own) for key, own in before.items())
        with pytest.raises(mc.CheckpointError):
            target.load_state_dict(source.state_dict(), strict=False)


def report_keys():
    old, source, _ = trained("tu", 0, dist.is_initialized(), store=None, rows=300)
    new, target, optimizer = trained("tv", 9, dist.is_initialized(), store=None, rows=300)
    state, before = source.state_dict(), contents(new)
    state["sparse._embedding_module.embedding_bags.t.stray"] = torch.ones(1)
    with pytest.raises(mc.CheckpointError, match="strict=False"):
        target.load_state_dict(dict(state))
    assert contents(new) == before
    missing, unexpected = target.load_state_dict(dict(state), strict=False)
    if dist.is_initialized():  # DistributedModelParallel names keys from the sharded module on
        missing, unexpected = ([f"sparse.{key}" for key in own] for own in (missing, unexpected))
    assert set(missing) == target.state_dict().keys() - state.keys()
    assert set(unexpected) == state.keys() - target.state_dict().keys()
    assert torch.equal(new.read(), old.read()) and contents(new)["v"] == before["v"]
    assert train(target, optimizer, range(2)).isfinite().all()


def test_load_state_dict_reports_tables_as_pytorch_reports_any_module(ranks):
    report_keys()
    ranks(2, report_keys)


def load_between_backward_and_step(folder, whole):
    def build():
        net = Tower(60, "tu", plain=whole, tables=["t"])
        if not dist.is_initialized():
            return net, net, torch.optim.SGD(net.parameters(), lr=0.1)
        model = spread(net, plain=whole and data_parallel(), waits=True)
        return net, model, combined(model)

    def tables():
        state = {k: v for k, v in model.state_dict().items() if whole or "embedding_bags" in k}
        return {k: getattr(v, "local_tensor", v.clone)().clone() for k, v in state.items()}

    _, model, optimizer = build()
    checkpoint.save(folder, model, optimizer)
    model(IDS[:20]).backward()
    if whole:
        checkpoint.load(folder, model, optimizer)
    else:
        model.load_state_dict(model.state_dict())
    before = tables()
    optimizer.step()
    torch.testing.assert_close(tables(), before, rtol=0, atol=0)


@pytest.mark.parametrize("whole", [False, True])
def test_no_gradient_waits_from_before_a_load(ranks, tmp_path, whole):
    load_between_backward_and_step(tmp_path / "alone", whole)
    ranks(2, load_between_backward_and_step, tmp_path / "ranks", whole)


class Versioned(nn.Module):
    def __init__(self, version):
        super().__init__()
        self.own = {"version": version, "seen": torch.zeros(version)}

    def get_extra_state(self):
        return self.own

    def set_extra_state(self, state):
        if state["version"] > self.own["version"]:
            raise ValueError("from a later version")
        self.own["seen"] = state["seen"]


def test_a_module_that_refuses_its_extra_state_does_so_before_anything_changes(tmp_path):
    (old, *_), (new, *_) = trained("t"), trained("t", 9, store=DictStore())
    old.more, new.more = Versioned(2), Versioned(1)
    old.register_buffer("graph", torch.eye(3).to_sparse())
    new.register_buffer("graph", torch.zeros(3, 3).to_sparse())
    checkpoint.save(tmp_path, old)
    before = contents(new)
    with pytest.raises(ValueError, match="later version"):
        checkpoint.load(tmp_path, new)
    assert contents(new) == before
    new.more = Versioned(3)
    checkpoint.load(tmp_path, new)
    assert len(new.more.own["seen"]) == 2 and torch.equal(new.graph.to_dense(), torch.eye(3))


def test_a_misfit_of_any_kind_and_a_warning_that_is_an_error_change_nothing(tmp_path):
    (old, *_), (new, *_) = trained("t"), trained("t", 9, store=DictStore())
    old.register_buffer("graph", torch.eye(3).to_sparse())
    checkpoint.save(tmp_path, old)
    before = contents(new)
    for graph in (torch.eye(4).to_sparse(), torch.eye(3), torch.ones(1).expand(3)):
        new.register_buffer("graph", graph)
        with pytest.raises((mc.CheckpointError, ValueError), match="'graph'"):
            checkpoint.load(tmp_path, new)
    del new.graph
    with warnings.catch_warnings(), pytest.raises(RuntimeWarning, match="'graph'"):
        warnings.simplefilter("error")
        checkpoint.load(tmp_path, new, strict=False)
    assert contents(new) == before


def resume_odd_tensors(folder):
    def build(seed):
        net = Tower(seed=seed + 2 * dist.get_rank())
        z = torch.randn(3, 3, dtype=torch.complex64)
        odd = [z.conj(), z.clone().conj().imag, torch.randn(2, 3)[:1, 2], torch.randn(1, 50, 9)]
        odd += [torch.randn(()), torch.empty(0, 2), torch.randn(5).bfloat16(), torch.randn(4) > 0]
        model = spread(net)
        for number, tensor in enumerate(odd):
            net.register_buffer(f"odd{number}", tensor)
        net.packed = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2)))
        net.observer = torch.ao.quantization.PerChannelMinMaxObserver()
        if not seed:
            net.observer(torch.randn(5, 2))
        return model, lambda: [*odd, net.observer.min_val, net.packed(torch.ones(1, 2))]

    (first, saved), (second, loaded) = build(0), build(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mc_modules.checkpoint.tensors.CHUNK_BYTES", 64)
        checkpoint.save(folder, first)
    checkpoint.load(folder, second)
    torch.testing.assert_close(loaded(), saved())


def test_tensors_of_any_form_come_back_on_each_rank(ranks, tmp_path):
    ranks(2, resume_odd_tensors, tmp_path)


def test_a_dcp_folder_with_a_bad_map_is_refused_before_anything_changes(tmp_path):
    (old, *_), (new, *_) = (trained("t", seed, store=None, rows=300) for seed in (0, 9))
    state, before = copy.deepcopy(old.state_dict()), contents(new)
    next(value for key, value in state.items() if key.endswith(".ids")).add_(1)
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises(mc.CheckpointError, match="tags are not those of its ids"):
        checkpoint.load(tmp_path, new)
    assert contents(new) == before


def test_stored_rows_load_into_a_table_of_another_dtype(tmp_path):
    old, *_ = trained("t")
    checkpoint.save(tmp_path, old)
    checkpoint.load(tmp_path, new := Tower(24, store=DictStore()).double())
    assert torch.equal(new.read(), old.read())


class Calls:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("place", ["extra", "extra state", "optimizer", "metadata", "dcp"])
def test_a_load_runs_no_code_that_the_checkpoint_names(tmp_path, place):
    net, folder, call = Tower(), tmp_path / "saved", Calls(tmp_path / "called")
    net.more, optimizer = Versioned(1), adam(net.dense.parameters())
    net.more.own["note"] = call if place in ("extra state", "dcp") else None
    optimizer.state[net.dense[0].bias]["note"] = call if place == "optimizer" else None
    if place in ("metadata", "dcp"):
        dcp.save(net.state_dict(), checkpoint_id=folder, no_dist=True)
        metadata = dcp.FileSystemReader(folder).read_metadata()
        metadata.planner_data = call
        (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    else:
        with pytest.warns(RuntimeWarning, match="weights_only=False"):
            checkpoint.save(folder, net, optimizer, extra=call if place == "extra" else None)
    net.more.own["note"] = None
    if place == "metadata":
        checkpoint.load(folder, net)
    else:
        with pytest.raises(mc.CheckpointError, match=r"mkdir.*weights_only=False"):
            checkpoint.load(folder, net, optimizer)
    assert not (tmp_path / "called").exists()


def test_plain_data_and_numpy_load_by_default_and_any_pickle_if_asked(tmp_path):
    extra = {
        "rate": np.float64(0.5),
        "random": np.random.RandomState(0).get_state(),
        "at": (1, b""),
    }
    checkpoint.save(tmp_path, net := Tower(), extra=extra)
    np.testing.assert_equal(checkpoint.load(tmp_path, net), extra)
    with pytest.warns(RuntimeWarning, match="argparse.Namespace"):
        checkpoint.save(tmp_path, net, extra=argparse.Namespace(a=1))
    assert checkpoint.load(tmp_path, net, weights_only=False).a == 1
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert checkpoint.load(tmp_path, net).a == 1


@pytest.mark.filterwarnings("ignore:.*no room")
def test_stored_ids_that_take_the_last_free_rows_leave_the_others_their_vectors(tmp_path):
    ids = torch.arange(2300)
    vectors = ids[:, None].float().expand(-1, 4)
    saved = mc.manage(bags(2048, "t"), num_partitions=1, store=mc.store.MemoryStore())
    saved(ids_only(t=ids[:1900]))
    saved.write_vectors("t", ids, vectors)
    checkpoint.save(tmp_path, saved)
    checkpoint.load(tmp_path, loaded := mc.manage(bags(2048, "t"), num_partitions=1))
    got, found = loaded.read_vectors("t", ids)
    assert found.sum() > 2000 and torch.equal(got[found], vectors[found])


def load_into_more_sequence_tables(folder):
    def built(managed, plain):
        def tables(names):
            configs = [EmbeddingConfig(64, 4, name, feature_names=[name]) for name in names]
            return EmbeddingCollection(configs)

        model = nn.ModuleDict({"ours": mc.manage(tables(managed)), "plain": tables(plain)})
        cpu, sharders = torch.device("cpu"), sharding.default_sharders()
        wish = ParameterConstraints(["table_wise"], ["fused"])
        planner = sharding.default_planner(
            Topology(2, "cpu"), constraints=dict.fromkeys("tupq", wish)
        )
        plan = planner.collective_plan(model, sharders, dist.group.WORLD)
        return DistributedModelParallel(model, device=cpu, plan=plan, sharders=sharders)

    (saved := built("t", "p")).module.ours.write_vectors("t", IDS[:9], torch.ones(9, 4))
    checkpoint.save(folder, saved)
    with pytest.warns(RuntimeWarning, match="Not all of the checkpoint"):
        checkpoint.load(folder, loaded := built("tu", "pq"), strict=False)
    assert loaded.module.ours.read_vectors("t", IDS[:9])[0].eq(1).all()


def test_a_sharded_sequence_collection_can_gain_a_table(ranks, tmp_path):
    ranks(2, load_into_more_sequence_tables, tmp_path)
