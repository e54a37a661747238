"""Named tensors travel with the tables."""

import pickle

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from mc_modules import serving

from .helpers import assert_equal, filled, manifest_of, one_table
from .test_damage import flip, offsets_of

DTYPES = ["float64", "float16", "bfloat16", "int8", "uint8", "int16", "int32", "int64", "bool"]
TENSORS = {name: torch.arange(6).view(2, 3).to(getattr(torch, name)) for name in DTYPES} | {
    "scalar": torch.tensor(-1.5),
    "empty": torch.empty(3, 0),
    "transposed": torch.arange(200.0).view(10, 20).t(),
    "expanded": torch.tensor(7).expand(1),
    "parameter": nn.Parameter(torch.ones(2)),
    **{name: torch.tensor([len(name)]) for name in ("checksums", "t/ids", "", 'é"\n' * 99)},
}


def test_tensors_of_any_name_shape_and_dtype_come_back(folder, monkeypatch):
    monkeypatch.setattr("mc_modules.serving.extra.CHUNK_BYTES", 64)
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
    serving.export(sparse, folder, delta=True, extra=dense.state_dict())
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
    for delta in (False, True):
        version = serving.export(sparse, folder, extra=dense.state_dict())
        with pytest.raises(serving.SnapshotError, match=r"would drop \['weight'.*extra=\{\}"):
            serving.export(sparse, folder, delta=delta)
        serving.export(sparse, folder, delta=delta, extra={})
        assert serving.export(sparse, folder, delta=delta) == version + 2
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
        *(({"keep": keep}, ValueError, "keep must be") for keep in (0, -1, 1.5, True)),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(folder, options, error, message):
    with pytest.raises(error, match=message):
        serving.export(one_table(), folder, **options)
    assert not folder.exists()
