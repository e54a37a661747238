"""Format version 1, what `describe` says of it, and the stores that are refused."""

import json
import os
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import lmdb
import pytest
import torch

from mc_modules.store import LmdbStore, RedisStore, StoreError
from mc_modules.store.describe import describe

from ..models import EXTREME_IDS, Spec, Trainer, ids_only, managed
from .support import ONE, DictStore, Pair, block, step, with_store

FIXTURE = Path(__file__).parents[1] / "fixtures" / "store_v1"


def header(dim, dtype, **states):
    fields = {"dtype": dtype, "embedding_dim": dim, "format_version": 1}
    return {b"format": json.dumps(fields).encode(), b"optimizer": json.dumps(states).encode()}


# The fixture's contents, spelled out from the documented format.
VERSION_1 = {
    "a": header(4, "float32", sum=4)
    | {
        struct.pack(">q", id_): struct.pack("<q8f", 10 + n, n, n + 0.5, -n, 8, 1, 2, 3, n)
        for n, id_ in enumerate(EXTREME_IDS)
    }
    | {struct.pack(">q", 5): struct.pack("<q4f", 3, 5, 6, 7, 8)},
    "b": header(2, "float16", sum=1) | {struct.pack(">q", -1): struct.pack("<q2ef", 7, 1.5, -2, 9)},
}


@pytest.fixture
def folder(tmp_path):
    return str(shutil.copytree(FIXTURE, tmp_path / "copy"))


def test_the_fixture_has_the_documented_bytes(folder):
    store = LmdbStore(folder)
    assert {table: dict(store.scan(table)) for table in "ab"} == VERSION_1


def test_a_version_1_store_gives_back_its_vectors_and_state(folder):
    trainer = Trainer(with_store(ONE, folder))
    trainer.sparse(ids_only(x=[*EXTREME_IDS, 5]))
    rows = {id_: entry[2].tolist() for id_, entry in trainer.contents()["a"].items()}
    wanted = {id_: [n, n + 0.5, -n, 8, 1, 2, 3, n] for n, id_ in enumerate(EXTREME_IDS)}
    assert rows == wanted | {5: [5, 6, 7, 8, 0, 0, 0, 0]}
    half = replace(ONE, tables=(Spec("b", ("x",), dim=2, half=True),), optimizer="rowwise")
    trainer = Trainer(with_store(half, folder))
    trainer.sparse(ids_only(x=[-1]))
    assert trainer.contents()["b"][-1][2].tolist() == [1.5, -2, 9]


def test_rows_are_written_in_version_1():
    store = DictStore()
    trainer = Trainer(with_store(ONE, store, eviction="lru"))
    step(trainer, torch.tensor([-2]))
    row = trainer.contents()["a"][-2][2].tolist()
    for number in range(4):
        step(trainer, block(number))
    trainer.sparse.flush()
    assert store.tables["a"][b"\xff" * 7 + b"\xfe"] == struct.pack("<q8f", 5, *row)
    assert store.tables["a"].items() >= header(4, "float32", sum=4).items()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes_return_bit_for_bit(dtype):
    pair = Pair(DictStore())
    pair.small, pair.large = (
        Trainer(t.case, managed(t.case).to(dtype)) for t in (pair.small, pair.large)
    )
    pair.train(*range(6), *range(6), 0)
    assert torch.equal(*(t.contents()["a"][0][2] for t in (pair.small, pair.large)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tables": (Spec("a", ("x",), dim=8),)}, "embedding_dim 4, and the table has 8"),
        ({"tables": (Spec("a", ("x",), half=True),)}, "dtype float32, and the table has float16"),
        ({"optimizer": "rowwise"}, r"optimizer state sum\[4\], and the table has sum\[1\]"),
        ({"optimizer": "sgd"}, r"optimizer state sum\[4\], and the table has none"),
    ],
)
def test_a_store_of_another_width_dtype_or_optimizer_is_refused(folder, change, message):
    with pytest.raises(
        StoreError, match=f"Table 'a': the store {folder} was written with {message}"
    ):
        step(Trainer(with_store(replace(ONE, **change), folder)), block(0))
    assert dict(LmdbStore(folder).scan("a")) == VERSION_1["a"]


def test_a_store_of_sgd_is_refused_to_adagrad_but_can_be_evaluated():
    store = DictStore()
    pair = Pair(store, replace(ONE, optimizer="sgd")).train(*range(6))
    other = Trainer(with_store(ONE, store))
    other.sparse.load_state_dict(pair.sparse.state_dict())
    with pytest.raises(StoreError, match=r"optimizer state none, and the table has sum\[4\]"):
        step(other, block(0))
    pair.assert_reads_alike(other.sparse)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (b"format", b'{"format_version": 2}', "format version 2.*Upgrade"),
        (b"format", b"[1", "damaged header"),
        (b"optimizer", b"[]", "damaged header"),
        (bytes(8), b"short", r"rows of \[5\] bytes, where 40 are due"),
    ],
)
def test_a_newer_or_damaged_store_is_refused(key, value, message):
    store = DictStore()
    store.tables["a"] = VERSION_1["a"] | {key: value}
    with pytest.raises(StoreError, match=message):
        step(Trainer(with_store(ONE, store)), block(0))


def test_the_built_in_stores_scan_each_key_once_while_they_grow(location):
    store = RedisStore(location) if "://" in location else LmdbStore(location)
    values = {struct.pack(">q", 2 * n): b"%d" % n for n in range(-4500, 4500)}
    store.write("a", values)
    store.write("ab", {bytes(8): b"other"})
    items = store.scan("a")
    scanned = [next(items)]
    store.write("a", {struct.pack(">q", 2 * n + 1): b"new" for n in range(12_000)})
    scanned += items
    assert len(scanned) == len(dict(scanned)) and dict(scanned).items() >= values.items()
    assert store.read("a", [*values, b"absent"]) == [*values.values(), None]


DESCRIPTION = {
    "kind": "store",
    "format_version": 1,
    "tables": {
        "a": {"occupancy": 5, "dim": 4, "dtype": "float32", "optimizer_state": "sum[4]"},
        "b": {"occupancy": 1, "dim": 2, "dtype": "float16", "optimizer_state": "sum[1]"},
    },
}


def test_describe_a_folder_changes_nothing(folder):
    assert json.loads(json.dumps(describe(folder))) == DESCRIPTION
    assert os.listdir(folder) == ["data.mdb"]
    assert Path(folder, "data.mdb").read_bytes() == (FIXTURE / "data.mdb").read_bytes()


def test_describe_redis(start_redis):
    server = start_redis()
    server.command("SET", "mc-modules:no hash", "value")
    assert describe(server.url) is None
    for table, values in VERSION_1.items():
        RedisStore(server.url).write(table, values)
    assert describe(server.url) == DESCRIPTION
    assert server.command("DBSIZE") == 3
    server.kill()
    with pytest.raises(StoreError, match=f"Could not read the store {server.url}"):
        describe(server.url)


def test_describe_what_is_no_store(tmp_path):
    for name, data in {"empty": b"", "text": b"no database " * 1000}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "data.mdb").write_bytes(data)
    with lmdb.open(str(tmp_path / "foreign")) as other, other.begin(write=True) as transaction:
        transaction.put(b"z", b"value")
    before = sorted(tmp_path.rglob("*"))
    for name in ("", "missing", "empty", "text", "text/data.mdb", "foreign"):
        assert describe(str(tmp_path / name)) is None
    assert sorted(tmp_path.rglob("*")) == before


def test_a_folder_that_cannot_be_written_is_read(folder, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root could write to any
    sparse = managed(with_store(replace(ONE, tables=(*ONE.tables, Spec("new", ("y",)))), folder))
    assert sparse.read_vectors("a", torch.tensor([5]))[0].tolist() == [[5, 6, 7, 8]]
    assert not sparse.read_vectors("new", torch.tensor([5]))[1].any()
    assert os.listdir(folder) == ["data.mdb"]
