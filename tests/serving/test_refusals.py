"""A model that is untrained or has diverged does not replace the one that is served."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.ao.quantization import MinMaxObserver

from mc_modules import serving
from mc_modules.serving.encoding import Encoding
from mc_modules.tables.table_set import tables_of

from ..models import Trainer, ids_only
from .helpers import MIXED, STEPS, filled, ids_in, one_table, rewrite_manifest, trained

INF, NAN = float("inf"), float("nan")


@contextmanager
def refused(folder, message):
    """The block raises, and leaves the folder as it was."""
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises((ValueError, serving.SnapshotError), match=message):
        yield
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("delta", [False, True])
def test_an_untrained_table_is_refused_also_among_trained_ones(folder, delta):
    model = nn.Sequential(filled(5)[0], filled(5, name="u")[0])
    serving.export(model, folder)
    model[1].remove("u", next(model[1].scan_vectors("u"))[0])
    model[1].reset_parameters()
    fresh = one_table(name="u")
    fresh.remove("u", torch.arange(9))  # as when requests for deletion are repeated at a start
    for untrained in (model[1], fresh):
        with refused(folder, r"\['u'\] have not been trained or loaded"):
            serving.export(nn.Sequential(model[0], untrained), folder, delta=delta)


@pytest.mark.parametrize("grad", [False, True])
def test_a_dry_run_is_no_training(folder, grad):
    serving.export(filled(20)[0], folder)
    with torch.set_grad_enabled(grad):
        (fresh := one_table())(ids_only(f=[1, 2]))
    with refused(folder, "have not been trained or loaded"):
        serving.export(fresh, folder)
    fresh(ids_only(f=[1, 2])).values().sum().backward()
    assert serving.export(fresh, folder) == 2


def test_a_new_table_can_begin_empty_unless_it_replaces_one(folder):
    serving.export(one_table(), folder)
    serving.export(one_table(), folder, delta=True)
    serving.export(sparse := filled(5)[0], folder)
    with refused(folder, "have not been trained or loaded"):
        serving.export(one_table(name="u"), folder)
    assert serving.export(nn.Sequential(sparse, one_table(name="u")), folder) == 4


@pytest.mark.parametrize("stores", [False, True])
@pytest.mark.parametrize("expires", [False, True])
def test_a_table_that_was_emptied_on_purpose_is_published(folder, tmp_path, stores, expires):
    sparse, ids, _ = filled(5, store=tmp_path / "store" if stores else None)
    serving.export(sparse, folder)
    assert serving.export(sparse, folder) == 2 and len(serving.load(folder)["t"]) == 5
    if expires:
        sparse.expire("t", before=sparse.steps("t") + 1)
    else:
        sparse.remove("t", ids)
    serving.export(sparse, folder, delta=True)
    assert len(serving.load(folder)["t"]) == 0
    sparse.close()


def refuse_sharded(folder):
    trainer = trained(steps=STEPS[:2])
    serving.export(trainer.model, folder)
    for delta in (False, True):
        untrained = Trainer(MIXED).model
        with refused(folder, r"\['a', 'b'\] have not been trained"):
            serving.export(untrained, folder, delta=delta)
        trainer.sparse.steps("a")  # waits until the other rank has looked at the folder
    trainer.sparse.remove("b", ids_in())
    return serving.export(trainer.model, folder, delta=True)


def test_sharded_every_rank_refuses_an_untrained_model(ranks, folder):
    assert ranks(2, refuse_sharded, folder) == [2, 2]
    assert len(serving.load(folder)["b"]) == 0 < len(serving.load(folder)["a"])


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize(("name", "value"), [("a", NAN), ("a", -INF), ("plain", INF)])
def test_a_fallback_row_or_a_plain_row_that_is_not_finite(folder, dtype, name, value):
    model = trained(steps=STEPS[:1]).model
    serving.export(model, folder, dtype=dtype)
    tables_of(model)[name].weight[-1, 3] = value
    for delta in (False, True):
        with refused(folder, f"Table '{name}' has values that {dtype} cannot hold"):
            serving.export(model, folder, delta=delta)


def test_a_stored_row_that_is_not_finite_counts_until_it_is_replaced(folder, tmp_path):
    sparse, ids, vectors = filled(5, store=tmp_path / "store")
    serving.export(sparse, folder)
    sparse.write_vectors("t", ids[:1], vectors[:1] * NAN)
    with refused(folder, "NaN, infinite or too large"):
        serving.export(sparse, folder)
    sparse(ids_only(f=ids[:1]))  # the id gets a row, and the store keeps its old copy
    sparse.write_vectors("t", ids[:1], vectors[:1])
    serving.export(sparse, folder)
    assert serving.load(folder)["t"].lookup(ids)[0].equal(vectors)
    sparse.close()


def with_limits():
    model = nn.ModuleDict({"sparse": filled(5)[0], "norm": nn.BatchNorm1d(3)})
    model.observer, model.half_head = MinMaxObserver(), nn.Linear(2, 2).bfloat16()
    model.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(3))
    model.register_buffer("age_boundaries", torch.tensor([-INF, 18, 65, INF]))
    model.register_buffer("tiny", torch.ones(2).to(torch.float8_e5m2))
    return model


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("norm.bias", -INF),
        ("norm.running_var", INF),
        ("half_head.weight", NAN),
        ("causal", NAN),
        ("causal", INF),
        ("observer.min_val", NAN),
        ("tiny", INF),
    ],
)
def test_of_the_dense_weights_only_masks_and_limits_may_be_infinite(folder, name, value):
    serving.export(model := with_limits(), folder)
    extra = serving.load(folder).extra
    assert (extra["observer.min_val"], extra["causal"][0, 1]) == (INF, -INF)
    model.state_dict()[name].view(-1)[0] = value
    with refused(folder, f"The model's '{name}' has (NaN or )?infinite values"):
        serving.export(model, folder, delta=True)


@pytest.mark.parametrize("value", [NAN, INF, -INF])
def test_a_given_tensor_that_is_not_finite(folder, value):
    serving.export(sparse := filled(5)[0], folder)
    with refused(folder, r"extra\['weight'\] has (NaN or )?infinite values"):
        serving.export(sparse, folder, extra={"weight": torch.tensor([0, 1, value])})


def test_compact_does_not_publish_the_nan_of_an_unchecked_export_again(folder, monkeypatch):
    sparse, ids, vectors = filled(5)
    with monkeypatch.context() as unchecked:
        unchecked.setattr(Encoding, "_require_finite", lambda *_: None)
        unchecked.setattr("mc_modules.serving.writing.exporter.check_extra", lambda _: None)
        serving.export(sparse, folder, extra={"w": torch.tensor(NAN)}, keep=3)
        sparse.write_vectors("t", ids, vectors * NAN)
        serving.export(sparse, folder, extra={})
    rewrite_manifest(folder, lambda manifest: manifest["kept"][0].pop("from_caller"))
    sparse.write_vectors("t", ids, vectors)
    serving.export(sparse, folder, delta=True)
    for version, where in ((1, r"extra\['w'\]"), (2, "table 't'")):
        with refused(folder, f"In version {version}, {where} has NaN"):
            serving.compact(folder, version=version)
    assert serving.compact(folder) == 4
