"""A collection with a store is built, copied, traced, resumed and closed like any module."""

import copy
import shutil
import sys
from dataclasses import replace

import pytest
import torch
import torchrec.fx

import mc_modules as mc
from mc_modules.store import LmdbStore, StoreError
from mc_modules.store.describe import describe
from mc_modules.store.records import Records

from ..models import Case, Spec, Trainer, collection_of, ids_only, managed, maps_alone
from .support import ONE, SMALL, DictStore, Pair, block, step, with_store


@pytest.mark.parametrize("sequence", [False, True])
def test_the_constructors_take_a_store_for_some_tables(sequence):
    case, store = Case(SMALL, sequence), DictStore()
    kinds = mc.ManagedCollisionEmbeddingBagCollection, mc.ManagedCollisionEmbeddingCollection
    sparse = kinds[sequence](collection_of(case), maps_alone(case), store={"a": None, "b": store})
    sparse.requires_grad_(False)
    for number in range(20):
        sparse(ids_only(x=block(number), y=block(number), z=block(number)))
    sparse.flush()
    assert not store.ids("a") and len(store.ids("b")) == sparse.stats()["b"].evictions > 100


@pytest.mark.parametrize(
    ("store", "kind", "message"),
    [
        (7, TypeError, "store takes a folder"),
        (DictStore, TypeError, "store takes a folder"),
        ("", ValueError, "empty string"),
        ({"b": "folder"}, ValueError, r"store names \['b'\], but the managed tables are \['a'\]"),
        (__file__, StoreError, "Could not open the store .*test_modules.py"),
    ],
    ids=["number", "class", "empty", "table", "file"],
)
def test_a_bad_store_option_is_refused(store, kind, message):
    with pytest.raises(kind, match=message):
        managed(with_store(ONE, store))


@pytest.mark.parametrize("library", ["lmdb", "redis"])
def test_a_missing_client_library_says_what_to_install(tmp_path, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    store = tmp_path / "store" if library == "lmdb" else f"unix://{tmp_path}/socket"
    with pytest.raises(ImportError, match=f"pip install {library}"):
        managed(with_store(ONE, store))
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_flushes_and_has_the_keys_of_one_without_a_store():
    store = DictStore()
    pair = Pair(store).train(*range(8))
    assert pair.small.model.state_dict().keys() == pair.large.model.state_dict().keys()
    assert len(store.ids()) == 48


def test_a_copy_of_the_folder_makes_an_older_checkpoint_exact(tmp_path):
    pair = Pair(tmp_path / "store").train(*range(6))
    pair.small.save(tmp_path / "checkpoint")
    shutil.copytree(tmp_path / "store", tmp_path / "saved")
    for number in range(12):
        step(pair.small, block(number))
    pair.sparse.flush()
    shutil.rmtree(tmp_path / "store")  # while the old module still has it open
    shutil.copytree(tmp_path / "saved", tmp_path / "store")
    pair.small = Trainer(pair.case)
    pair.small.load(tmp_path / "checkpoint")
    pair.train(*range(8)).assert_reads_alike(pair.small.sparse)


@pytest.mark.filterwarnings("ignore:.*the table has none yet")
def test_a_deep_copy_reads_pending_rows_and_trains_only_once_the_original_is_closed():
    pair = Pair(DictStore()).train(*range(6))
    twin = copy.deepcopy(pair.sparse).requires_grad_(False)
    pair.assert_reads_alike(twin)
    with pytest.raises(StoreError, match="held by another collection"):
        twin(ids_only(x=block(0)))
    pair.sparse.close()
    for number in range(6):
        twin(ids_only(x=block(number)))
    pair.assert_reads_alike(twin)


def test_collections_share_a_folder_by_any_of_its_names(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "store")
    pair = Pair(tmp_path / "store")
    other = Trainer(
        with_store(replace(ONE, tables=(Spec("b", ("x",), 33, 8, 1),)), tmp_path / "link")
    )
    for number in [*range(6)] * 2:
        pair.train(number)
        step(other, block(number))
    other.sparse.close()
    pair.train(0, 1).assert_reads_alike(managed_like(pair, tmp_path / "link"))
    tables = describe(str(tmp_path / "store"))["tables"]
    assert {name: table["dim"] for name, table in tables.items()} == {"a": 4, "b": 8}


def managed_like(pair, store):
    sparse = managed(with_store(pair.case, store))
    sparse.load_state_dict(pair.sparse.state_dict())
    return sparse


def test_a_store_is_closed_with_its_last_collection():
    store = DictStore()
    pair = Pair(store).train(*range(6))
    other = managed_like(pair, store)
    for _ in range(2):
        pair.sparse.close()
    pair.assert_reads_alike(other)
    assert store.closed == 0
    other.close()
    assert store.closed == 1
    with pytest.raises(StoreError, match="was closed"):
        pair.train(0)
    assert pair.sparse.state_dict()


def test_a_closed_store_does_not_stand_in_for_a_folder_that_now_has_its_file(tmp_path):
    Pair(tmp_path / "old").train(*range(6)).sparse.close()
    earlier = managed(with_store(ONE, store := LmdbStore(tmp_path / "old")))
    found = earlier.read_vectors("a", torch.arange(60))
    store.close()
    moved = managed(with_store(ONE, (tmp_path / "old").rename(tmp_path / "new")))
    torch.testing.assert_close(moved.read_vectors("a", torch.arange(60)), found, rtol=0, atol=0)
    assert found[1].sum() == 28 and not (tmp_path / "old").exists()


def test_closing_lets_go_of_the_folder(tmp_path):
    import lmdb

    Pair(LmdbStore(tmp_path)).train(*range(6)).sparse.close()
    with lmdb.open(str(tmp_path), max_dbs=1) as environment:  # refused if it is still open
        assert environment.stat()["entries"]


@pytest.mark.parametrize(
    "trace",
    [
        torch.fx.symbolic_trace,
        torchrec.fx.symbolic_trace,
        lambda m: torch.compile(m, backend="eager"),
    ],
    ids=["fx", "torchrec", "compile"],
)
def test_a_traced_module_uses_and_flushes_the_store(trace):
    store = DictStore()
    pair = Pair(store)
    pair.small.sparse = trace(pair.sparse)
    pair.train(*range(6), *range(6)).small.sparse.state_dict()
    assert store.ids() == list(range(60))


def test_export_is_refused():
    sparse = Pair(DictStore()).train(0).sparse.eval()

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.sparse = sparse

        def forward(self, ids):
            return self.sparse(ids_only(x=ids))["x"].values()

    with pytest.raises(RuntimeError, match=r"\['a'\] have a store, which an exported program"):
        torch.export.export(Wrapper(), (block(0),))


def test_the_maps_of_a_collection_store_rows_when_called_alone():
    pair = Pair(DictStore()).train(0, 1, 2)
    for number in range(20, 26):
        pair.sparse.managed_collision_collection(ids_only(x=block(number)))
    pair.assert_reads_alike()


def test_records_carry_the_last_use_and_the_count():
    pair = Pair(DictStore()).train(0, 1, 0, 0, 1, 2, 3, 4, 5, 6)
    records = Records.joined(list(pair.sparse.table_set["a"].store.records(7)))
    uses = dict(zip(records.ids.tolist(), records.uses.tolist(), strict=True))
    assert [uses[id_] for id_ in range(30)] == [4 << 24 | 3] * 10 + [5 << 24 | 2] * 10 + [
        6 << 24 | 1
    ] * 10
