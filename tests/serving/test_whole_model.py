"""Named tensors travel with the tables, and an export says which tables it leaves out."""

import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
import torchrec
from safetensors.torch import load_file
from torch import nn
from torchrec.distributed import DistributedModelParallel

import sharding
from mc_modules import serving

from ..models import Trainer
from .helpers import MIXED, assert_equal, filled, manifest_of, one_table
from .test_damage import flip, offsets_of

DTYPES = ["float64", "float16", "bfloat16", "int8", "uint8", "int16", "int32", "int64", "bool"]
TENSORS = {name: torch.arange(6).view(2, 3).to(getattr(torch, name)) for name in DTYPES} | {
    "scalar": torch.tensor(float("-inf")),
    "empty": torch.empty(3, 0),
    "transposed": torch.arange(200.0).view(10, 20).t(),
    "expanded": torch.tensor(7).expand(1),
    "parameter": nn.Parameter(torch.ones(2)),
    **{name: torch.tensor([len(name)]) for name in ("checksums", "t/ids", "", 'é"\n' * 99)},
}


def test_tensors_of_any_name_shape_and_dtype_come_back(folder, monkeypatch):
    monkeypatch.setattr("mc_modules.serving.storage.extra.CHUNK_BYTES", 64)
    serving.export(filled(5)[0], folder, dtype="int8", extra=TENSORS)
    extra = serving.load(folder).extra
    assert list(extra) == list(TENSORS)
    assert_equal(dict(extra), TENSORS)
    assert_equal(pickle.loads(pickle.dumps(extra)), TENSORS)
    stock = load_file(folder / manifest_of(folder)["extra"]["name"])
    assert_equal({name: stock[f"extra/{name}"] for name in TENSORS}, TENSORS)
    extra["parameter"].zero_()  # a copy
    assert extra["parameter"].tolist() == [1, 1]
    with pytest.raises(KeyError, match=r"no extra .*other"):
        extra["other"]


def test_extra_follows_deltas_bases_and_compaction(folder):
    sparse, dense, served = filled(5)[0], nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    serving.export(sparse, folder, extra=dense.state_dict())
    snapshot, first = serving.load(folder), manifest_of(folder)["extra"]
    before = snapshot.extra
    for unchanged in (None, dense.state_dict()):
        serving.export(sparse, folder, delta=True, extra=unchanged)
        assert manifest_of(folder)["extra"] == first
    dense(torch.randn(4, 3))
    serving.export(sparse, folder, delta=True, extra=dense.state_dict())
    serving.compact(folder)
    assert snapshot.extra["num_batches_tracked"] == 0
    snapshot.refresh()
    served.load_state_dict(snapshot.extra)
    assert_equal(served.state_dict(), dense.state_dict())
    assert before["num_batches_tracked"] == 0
    assert len(list(folder.glob("*.safetensors"))) == 2
    for options in ({"delta": True, "extra": {}}, {}):
        serving.export(sparse, folder, extra=dense.state_dict())
        serving.export(sparse, folder, **options)
        assert serving.load(folder).extra == {}


def test_a_damaged_extra_holds_back_the_tables_too(folder):
    sparse, ids, vectors = filled(5)
    serving.export(sparse, folder, extra={"w": torch.zeros(9)})
    snapshot = serving.load(folder)
    sparse.write_vectors("t", ids, vectors + 1)
    serving.export(sparse, folder, delta=True, extra={"w": torch.ones(9)})
    path = folder / manifest_of(folder)["extra"]["name"]
    flip(path, offsets_of(path, "extra/w")[0])
    for call in (
        snapshot.refresh,
        lambda: serving.load(folder).extra["w"],
        lambda: serving.compact(folder),
    ):
        with pytest.raises(serving.SnapshotError, match=f"{path.name} is corrupt"):
            call()
    assert_equal(snapshot["t"].lookup(ids)[0], vectors)
    assert not snapshot.extra["w"].any()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"extra": nn.Linear(1, 1)}, TypeError, "dict of tensors by name, not Linear"),
        ({"extra": {1: torch.ones(1)}}, TypeError, "must be strings"),
        ({"extra": {"step": 3}}, TypeError, r"extra\['step'\] must be a tensor, not int"),
        ({"extra": {"w": torch.ones(1, device="meta")}}, ValueError, "has no values"),
        ({"extra": {"w": torch.ones(1).to_sparse()}}, ValueError, "is sparse"),
        ({"extra": {"w": torch.tensor(1j)}}, ValueError, "complex64, which cannot be stored"),
        *(({"keep": keep}, ValueError, "keep must be") for keep in (0, -1, 1.5, True, None)),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(folder, options, error, message):
    with pytest.raises(error, match=message):
        serving.export(one_table(), folder, **options)
    assert not folder.exists()


def mixed_model():
    config = torchrec.EmbeddingBagConfig(8, 4, "colours", feature_names=["colour"])
    plain = torchrec.EmbeddingBagCollection([config])
    return nn.ModuleDict({"sparse": one_table(), "plain": plain, "places": nn.Embedding(3, 2)})


def left_out_by(*arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        serving.export(*arguments, **options)
    ours = [warning for warning in caught if "leaves out" in str(warning.message)]
    assert all(warning.filename == __file__ for warning in ours)
    return [name for w in ours for name in str(w.message).split("]")[0].split("'")[1::2]]


def test_tables_that_are_left_out_are_named(folder, published):
    model = mixed_model()
    assert left_out_by(published.model, folder) == []  # has a plain table in its collection
    assert left_out_by(model, folder) == ["plain.embedding_bags.colours", "places"]
    extra = {"any name": model.places.weight}
    assert left_out_by(model, folder, extra=extra) == ["plain.embedding_bags.colours"]
    extra |= {name: tensor.clone() for name, tensor in model.plain.state_dict().items()}
    assert left_out_by(model, folder, extra=extra) == []
    assert left_out_by(model, folder, delta=True) == []


def export_sharded(folder):
    model, rank = mixed_model(), dist.get_rank()
    model = DistributedModelParallel(
        model, device=torch.device("cpu"), sharders=sharding.default_sharders()
    )
    names = left_out_by(model, folder, extra={"rank": torch.tensor(rank)})
    trainer = Trainer(MIXED)
    with pytest.raises((ValueError, serving.SnapshotError), match="is sharded"):
        serving.export(trainer.model, folder, extra=None if rank else trainer.model.state_dict())
    return names


def test_sharded_rank_0_gives_the_extra_and_names_what_is_left_out(ranks, folder):
    names, others = ranks(2, export_sharded, folder)
    assert [name.rpartition(".")[2] for name in sorted(names)] == ["places", "colours"]
    assert others == []
    assert dict(serving.load(folder).extra) == {"rank": 0}
