import json
import os
import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
import torchrec
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import mc_modules as mc
from mc_modules import serving
from mc_modules.core.hashing import id_hash
from mc_modules.serving import encoding, order, tensor_files
from mc_modules.serving.describe import describe

from ..models import EXTREME_IDS, Spec, ids_only, managed
from .helpers import (
    MIXED,
    assert_equal,
    assert_serves,
    data_files,
    filled,
    ids_in,
    one_table,
    replay,
    trained,
)


@pytest.mark.parametrize("half", [False, True])
def test_float32_lookups_equal_the_models(folder, half):
    case = replace(MIXED, tables=[replace(s, half=half) for s in MIXED.tables], optimizer="sgd")
    trainer = trained(case)
    before = {key: value.clone() for key, value in trainer.model.state_dict().items()}
    stats = trainer.sparse.stats()
    assert serving.export(trainer.model, folder) == 1
    assert_equal(dict(trainer.model.state_dict()), before)
    assert trainer.sparse.stats() == stats
    assert trainer.model.training

    snapshot = serving.load(folder)
    assert list(snapshot) == ["a", "b", "plain"]
    for _ in range(2):  # nothing was inserted by the first
        assert_serves(snapshot, trainer.sparse)


def test_unknown_ids_read_their_partitions_trained_fallback_row(folder):
    trainer = trained(replace(MIXED, options={"admission": mc.AfterSightings(3)}))
    serving.export(trainer.model, folder)
    vectors, found = serving.load(folder)["a"].lookup(torch.arange(1000, 1100))
    assert not found.any()
    assert len(vectors.unique(dim=0)) == 4
    assert_serves(serving.load(folder), trainer.sparse)


@settings(max_examples=25)
@given(
    ids=st.lists(st.integers(-(2**63), 2**63 - 1), max_size=40, unique=True),
    dim=st.integers(1, 35),
    partitions=st.integers(1, 5),
    dtype=st.sampled_from(["float32", "float16", "int8"]),
    magnitude=st.sampled_from([1e-40, 1e-6, 1.0, 1e4]),
)
def test_any_table_reads_back_within_its_dtypes_error(
    tmp_path_factory, ids, dim, partitions, dtype, magnitude
):
    folder, ids = tmp_path_factory.mktemp("any"), torch.tensor(ids, dtype=torch.int64)
    vectors = torch.randn(len(ids), dim, generator=torch.Generator().manual_seed(dim)) * magnitude
    sparse = one_table(400, dim, num_partitions=partitions)
    sparse.write_vectors("t", ids, vectors)
    serving.export(sparse, folder, dtype=dtype)
    table = serving.load(folder)["t"]
    actual, found = table.lookup(ids)
    assert found.all()
    assert (len(table), table.dim) == (len(ids), dim)
    assert_equal(table.lookup(ids ^ 1)[1], torch.isin(ids ^ 1, ids))
    if dtype != "int8":
        assert_equal(actual, vectors.to(getattr(torch, dtype)).float())
    elif len(ids):
        step = (vectors.amax(1, keepdim=True) - vectors.amin(1, keepdim=True)) / 255
        assert ((actual - vectors).abs() <= 0.501 * step + 1e-6 * magnitude + 1e-42).all()


def test_every_finite_float16_reads_back_exactly(folder):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    vectors = halves[halves.isfinite()].view(-1, 62).float()
    sparse, ids = one_table(2000, 62), torch.arange(len(vectors))
    sparse.write_vectors("t", ids, vectors)
    serving.export(sparse, folder, dtype="float16")
    assert_equal(
        serving.load(folder)["t"].lookup(ids)[0].view(torch.int32), vectors.view(torch.int32)
    )


def test_int8_rows_have_the_layout_of_pytorchs_quantised_bags(folder):
    sparse, ids, _ = filled(50, dim=16)
    serving.export(sparse, folder, dtype="int8")
    rows = replay(folder)["t"][0]
    packed = torch.tensor([list(rows[id_]) for id_ in ids.tolist()], dtype=torch.uint8)
    expected = torch.ops.quantized.embedding_bag_byte_unpack(packed)
    torch.testing.assert_close(serving.load(folder)["t"].lookup(ids)[0], expected)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("float16", 1e5), ("float32", float("inf")), ("int8", float("inf"))]
    + [(dtype, float("nan")) for dtype in ("float32", "float16", "int8")],
)
def test_a_value_that_the_dtype_cannot_hold_is_refused(folder, dtype, value):
    sparse, ids, vectors = filled(20)
    serving.export(sparse, folder, dtype=dtype)
    files = sorted(folder.iterdir())
    vectors[7, 1] = value
    sparse.write_vectors("t", ids, vectors)
    with pytest.raises(ValueError, match=f"Table 't' has values that {dtype} cannot hold"):
        serving.export(sparse, folder, delta=True)
    assert sorted(folder.iterdir()) == files
    assert serving.load(folder).version == 1


def test_large_batches_on_several_threads(folder):
    sparse, ids, _ = filled(30_000, dim=5)
    serving.export(sparse, folder)
    torch.set_num_threads(2)
    assert_serves(serving.load(folder), sparse, torch.cat([ids, ids[:777] + 1]))


def test_ids_that_crowd_one_slot_are_all_found(folder):
    candidates = torch.arange(40_000)
    ids = candidates[(id_hash(candidates) >> 54) == 5]
    sparse = one_table(4000)
    sparse.write_vectors("t", ids, torch.randn(len(ids), 4))
    serving.export(sparse, folder)
    assert len(ids) > 25
    assert_serves(serving.load(folder), sparse, candidates)


def test_ids_of_any_shape_and_integer_type(folder):
    sparse, ids = one_table(), torch.tensor([*EXTREME_IDS, 5, 6])
    vectors = torch.randn(6, 4)
    sparse.write_vectors("t", ids, vectors)
    serving.export(sparse, folder)
    lookup = serving.load(folder)["t"].lookup
    assert_equal(lookup(ids.view(2, 3).T)[0], vectors.view(2, 3, 4).transpose(0, 1))
    assert_equal(lookup(ids.view(torch.uint64))[0], vectors)
    assert_equal(lookup(torch.tensor([5, -1], dtype=torch.int8))[0], vectors[[4, 1]])
    assert_equal(lookup(torch.tensor(6)), (vectors[5], torch.tensor(True)))
    assert [tuple(x.shape) for x in lookup(torch.tensor([]))] == [(0, 4), (0,)]
    for bad in (torch.tensor([5.0]), torch.tensor([True]), [5]):
        with pytest.raises(TypeError, match="Table 't': ids must be"):
            lookup(bad)


@pytest.mark.parametrize("row", [-1, 31, 2**32 + 3, -(2**63)])
def test_an_unmanaged_table_refuses_rows_out_of_range(folder, published, row):
    with pytest.raises(IndexError, match=f"'plain' is not managed.* 0 to 30, not {row:,}"):
        serving.load(folder)["plain"].lookup(torch.tensor([3, row]))


def test_an_untrained_table_and_odd_names(folder):
    name = 'a/b "ü" \U0001f600' * 20
    sparse = one_table(name=name)
    serving.export(sparse, folder)
    assert_serves(serving.load(folder), sparse)
    assert len(serving.load(folder)[name]) == 0


def test_bad_arguments_are_refused_before_a_folder_is_made(folder):
    with pytest.raises(ValueError, match="dtype must be one of"):
        serving.export(one_table(), folder, dtype=torch.float16)
    with pytest.raises(ValueError, match="Linear holds no embedding collection"):
        serving.export(torch.nn.Linear(1, 1), folder)
    with pytest.raises(TypeError, match="a model and then a folder"):
        serving.export(folder, one_table())
    with pytest.raises(ValueError, match="'a' is on the meta device"):
        serving.export(managed(MIXED, torch.device("meta")), folder)
    for call in (serving.load, serving.compact):
        with pytest.raises(serving.SnapshotError, match="holds no snapshot"):
            call(folder)
    assert not folder.exists()


def test_unknown_tables_and_closed_snapshots_are_refused(folder, published):
    with serving.load(folder) as snapshot:
        table = snapshot["a"]
        with pytest.raises(KeyError, match="no table 'c', only"):
            snapshot["c"]
    for call in (lambda: table.lookup(ids_in()), snapshot.refresh, lambda: pickle.dumps(snapshot)):
        with pytest.raises(serving.SnapshotError, match="is closed"):
            call()
    snapshot.close()


def test_a_relative_folder_survives_a_change_of_directory(folder, published, monkeypatch):
    monkeypatch.chdir(folder.parent)
    snapshot = serving.load(folder.name)
    os.chdir(folder)
    serving.compact(".")
    assert snapshot.refresh()


def modulo(ids, size):
    return ids % size


def test_an_input_hash_func_must_be_passed_to_load(folder):
    configs = [torchrec.EmbeddingBagConfig(64, 4, "t", feature_names=["f"])]
    module = mc.MCHManagedCollisionModule(
        64, torch.device("cpu"), mc.LRU_EvictionPolicy(), 1, 1000, modulo
    )
    sparse = mc.ManagedCollisionEmbeddingBagCollection(
        torchrec.EmbeddingBagCollection(configs),
        mc.ManagedCollisionCollection({"t": module}, configs),
    )
    batch = ids_only(f=[1, 2001, 7, 5003])
    sparse(batch)
    serving.export(sparse, folder)
    assert describe(str(folder), verify=True)["version"] == 1  # which looks up no id
    with pytest.raises(ValueError, match="'t' was trained with an input_hash_func"):
        serving.load(folder)
    with pytest.raises(ValueError, match="gives other ids"):
        serving.load(folder, input_hash_funcs={"t": lambda ids, size: ids // 2})
    with pytest.raises(ValueError, match=r"input_hash_funcs names \['u'\]"):
        serving.load(folder, input_hash_funcs={"t": modulo, "u": modulo})
    snapshot = pickle.loads(pickle.dumps(serving.load(folder, input_hash_funcs={"t": modulo})))
    assert snapshot["t"].lookup(torch.tensor([3, 9001, 4]))[1].tolist() == [True, True, False]
    for frozen in (False, True):
        output, remapped = snapshot.module(frozen=frozen)(batch)
        assert_equal(output.values(), sparse.eval()(batch)[0].values())
        assert remapped is None


@pytest.mark.parametrize("partitions", [1, 4, 40])
def test_the_files_do_not_depend_on_the_chunk_sizes(tmp_path, partitions, request):
    trainer = trained(replace(MIXED, tables=[Spec("a", ("x", "y"), 300, partitions=partitions)]))
    serving.export(trainer.model, tmp_path / "whole")
    request.getfixturevalue("tiny_chunks")
    serving.export(trainer.model, tmp_path / "chunked")
    whole, chunked = (data_files(tmp_path / name)[0].read_bytes() for name in ("whole", "chunked"))
    assert whole == chunked


class NewTensors(TorchDispatchMode):
    """Notes the bytes of the largest tensor that an op makes, which tracemalloc does not see."""

    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not (op.is_view or op._schema.is_mutable):
            self.largest = max(self.largest, result.nbytes)
        return result


def test_exporting_and_compacting_take_memory_by_the_chunk(folder, monkeypatch):
    sparse, ids, vectors = filled(25_000, dim=128)
    serving.export(sparse, folder)
    serving.export(sparse, folder, delta=True)  # loads the kernels
    monkeypatch.setattr(order, "IDS_PER_SLICE", 2048)
    monkeypatch.setattr(encoding, "CHUNK_BYTES", 1 << 17)
    monkeypatch.setattr(tensor_files, "_HUGE_PAGE", 1 << 16)
    with NewTensors() as tensors:
        tracemalloc.start()
        try:
            serving.export(sparse, folder)
            serving.export(sparse, folder, delta=True)
            serving.compact(folder)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert tensors.largest > 0 and peak + tensors.largest < vectors.nbytes / 8
    assert_equal(serving.load(folder)["t"].lookup(ids)[0], vectors)


def test_numpys_keys_are_the_engines_hashes():
    ids = torch.cat([torch.tensor(EXTREME_IDS), ids_in()])
    assert order.sort_keys(ids.numpy(), True).view(np.int64).tolist() == id_hash(ids).tolist()


def test_describe(folder, published, tmp_path):
    summary = json.loads(json.dumps(describe(str(folder))))
    assert (summary["kind"], summary["format_version"]) == ("snapshot", 1)
    assert (summary["version"], summary["deltas"]) == (3, 2)
    assert summary["bytes"] == sum(path.stat().st_size for path in data_files(folder))
    table, stats = summary["tables"]["a"], published.sparse.stats()["a"]
    assert (table["occupancy"], table["capacity"]) == (stats.occupancy, stats.capacity)
    assert (table["rows"], table["dim"], table["dtype"]) == (96, 12, "float32")
    assert not summary["tables"]["plain"]["managed"]
    for other in (tmp_path, tmp_path / "nothing", data_files(folder)[0]):
        assert describe(str(other)) is None
