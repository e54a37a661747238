"""Format versions 1 to 3, what `describe` says of them, and the stores that are refused."""

import json
import os
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import lmdb
import pytest
import torch
import xxhash

from mc_modules.store import LmdbStore, RedisStore, StoreError
from mc_modules.store.describe import describe

from ..models import EXTREME_IDS, Spec, Trainer, ids_only, managed
from .support import ONE, DictStore, Pair, at_step, block, resumed, step, with_store

FIXTURES = Path(__file__).parents[1] / "fixtures"


def header(dim, dtype, **states):
    fields = {"dtype": dtype, "embedding_dim": dim, "format_version": 1}
    return {b"format": json.dumps(fields).encode(), b"optimizer": json.dumps(states).encode()}


def checksummed(**fields):
    checksum = xxhash.xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())
    return json.dumps(fields | {"checksum": checksum}, sort_keys=True).encode()


def header_2(table, dim, dtype, version=2, **states):
    format_ = checksummed(format_version=version, table=table, embedding_dim=dim, dtype=dtype)
    return {b"format": format_, b"optimizer": checksummed(states=states)}


def row_2(id_, step, count, values):
    body = struct.pack("<q", step << 24 | count) + values
    checksum = xxhash.xxh3_64_intdigest(body, seed=id_ % 2**64) % 2**32
    return {struct.pack(">q", id_): body + struct.pack("<IB", checksum, 2)}


def migrated(items):
    """Rows of version 1 count as seen once, when they were stored."""
    result = {}
    for key, value in items.items():
        if len(key) == 8:
            result |= row_2(
                *struct.unpack(">q", key), *struct.unpack("<q", value[:8]), 1, value[8:]
            )
    return result


# The fixtures' contents, spelled out from the documented format.
VERSION_1 = {
    "a": header(4, "float32", sum=4)
    | {
        struct.pack(">q", id_): struct.pack("<q8f", 10 + n, n, n + 0.5, -n, 8, 1, 2, 3, n)
        for n, id_ in enumerate(EXTREME_IDS)
    }
    | {struct.pack(">q", 5): struct.pack("<q4f", 3, 5, 6, 7, 8)},
    "b": header(2, "float16", sum=1) | {struct.pack(">q", -1): struct.pack("<q2ef", 7, 1.5, -2, 9)},
}
PROGRESS = {
    b"written": checksummed(step=0),
    b"flushed": checksummed(step=0, is_edited=False),
    b"writer": checksummed(token="0" * 32),
}
VERSION_2 = {
    "a": header_2("a", 4, "float32", sum=4) | PROGRESS | migrated(VERSION_1["a"]),
    "b": header_2("b", 2, "float16", sum=1) | row_2(-1, 7, 300, struct.pack("<2ef", 1.5, -2, 9)),
}
CONTENTS = {1: VERSION_1, 2: VERSION_2}


@pytest.fixture(params=[1, 2])
def version(request):
    return request.param


@pytest.fixture
def folder(tmp_path, version):
    return str(shutil.copytree(FIXTURES / f"store_v{version}", tmp_path / "copy"))


def test_the_fixture_has_the_documented_bytes(folder, version):
    store = LmdbStore(folder)
    assert {table: dict(store.scan(table)) for table in "ab"} == CONTENTS[version]


def test_a_store_of_either_version_gives_back_its_vectors_and_state(folder, version):
    trainer = at_step(Trainer(with_store(ONE, folder)), {1: 13, 2: 0}[version])
    trainer.sparse(ids_only(x=[*EXTREME_IDS, 5]))
    rows = {id_: entry[2].tolist() for id_, entry in trainer.contents()["a"].items()}
    wanted = {id_: [n, n + 0.5, -n, 8, 1, 2, 3, n] for n, id_ in enumerate(EXTREME_IDS)}
    assert rows == wanted | {5: [5, 6, 7, 8, 0, 0, 0, 0]}
    half = replace(ONE, tables=(Spec("b", ("x",), dim=2, half=True),), optimizer="rowwise")
    trainer = at_step(Trainer(with_store(half, folder)), 7)
    trainer.sparse(ids_only(x=[-1]))
    assert trainer.contents()["b"][-1][2].tolist() == [1.5, -2, 9]


def test_rows_and_metadata_are_written_in_version_3():
    store = DictStore()
    trainer = Trainer(with_store(ONE, store, eviction="lru"))
    step(trainer, torch.tensor([-2]))
    row = trainer.contents()["a"][-2][2].tolist()
    for number in range(4):
        step(trainer, block(number))
    trainer.sparse.flush()
    wanted = header_2("a", 4, "float32", 3, sum=4) | row_2(-2, 1, 1, struct.pack("<8f", *row))
    assert store.tables["a"].items() >= wanted.items()
    metadata = {k: json.loads(v) for k, v in store.tables["a"].items() if len(k) != 8}
    assert len({metadata[name]["token"] for name in (b"owner", b"ledger", b"ledger part 0")}) == 1
    held = trainer.contents()["a"]
    digest = (sum(held) * 0x9E3779B97F4A7C15 + sum(uses for _, uses, _ in held.values())) % 2**64
    share, process, rows, since, until, *_ = metadata[b"ledger part 0"]["part"]
    assert (share, process[1], rows) == ([0, 1, 1], os.getpid(), len(store.ids()))
    assert since == until == [5, digest]


@pytest.mark.parametrize("name", ["store_v2_trained", "store_v3"])
def test_a_store_that_two_ranks_trained_resumes_with_its_state_dict_alone(name, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "copy")
    case = with_store(replace(ONE, tables=(Spec("a", ("x",), 34, partitions=2),)), folder)
    with pytest.raises(StoreError, match="this one is new"):
        step(Trainer(case), block(0))
    trainer = Trainer(case)
    trainer.sparse.load_state_dict(torch.load(folder / "state.pt"))
    for number in range(20, 26):
        step(trainer, block(number))
    vectors, found = trainer.sparse.read_vectors("a", torch.arange(60))
    assert found.all() and vectors.eq(torch.arange(60)[:, None]).all()
    trainer.sparse.close()
    assert describe(folder, verify=True)["format_version"] == 3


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
def test_a_store_of_another_width_dtype_or_optimizer_is_refused(folder, version, change, message):
    with pytest.raises(
        StoreError, match=f"Table 'a': the store {folder} was written with {message}"
    ):
        step(Trainer(with_store(replace(ONE, **change), folder)), block(0))
    assert dict(LmdbStore(folder).scan("a")) == CONTENTS[version]["a"]


def test_a_store_of_sgd_is_refused_to_adagrad_but_can_be_evaluated():
    store = DictStore()
    pair = Pair(store, replace(ONE, optimizer="sgd")).train(*range(6))
    other = resumed(pair, optimizer="adagrad")
    pair.sparse.close()
    with pytest.raises(StoreError, match=r"optimizer state none, and the table has sum\[4\]"):
        step(other, block(0))
    pair.assert_reads_alike(other.sparse)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (b"format", b'{"format_version": 4}', "format version 4.*Upgrade"),
        (b"format", b"[1", "damaged header"),
        (b"optimizer", b"[]", "damaged header"),
        (bytes(8), b"short", "the length is wrong for the row of id 0"),
    ],
)
def test_a_newer_or_damaged_store_is_refused(version, key, value, message):
    store = DictStore()
    store.tables["a"] = CONTENTS[version]["a"] | {key: value}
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
    "tables": {
        "a": {"occupancy": 5, "dim": 4, "dtype": "float32", "optimizer_state": "sum[4]"},
        "b": {"occupancy": 1, "dim": 2, "dtype": "float16", "optimizer_state": "sum[1]"},
    },
}


def test_describe_a_folder_changes_nothing(folder, version):
    assert json.loads(json.dumps(describe(folder))) == DESCRIPTION | {"format_version": version}
    unchecked = describe(folder, verify=True)["tables"]["a"].get("rows_without_checksum")
    assert unchecked == {1: 5, 2: None}[version]
    assert os.listdir(folder) == ["data.mdb"]
    original = FIXTURES / f"store_v{version}" / "data.mdb"
    assert Path(folder, "data.mdb").read_bytes() == original.read_bytes()


def test_describe_redis(start_redis):
    server = start_redis()
    server.command("SET", "mc-modules:no hash", "value")
    assert describe(server.url) is None
    for table, values in VERSION_2.items():
        RedisStore(server.url).write(table, values)
    size = server.command("DBSIZE")
    assert describe(server.url, verify=True) == DESCRIPTION | {"format_version": 2}
    assert server.command("DBSIZE") == size
    server.kill()
    with pytest.raises(StoreError, match=f"Could not read the store {server.url}"):
        describe(server.url)


def test_describe_what_is_no_store(tmp_path):
    (tmp_path / "text").write_text("no database")
    with lmdb.open(str(tmp_path / "foreign")) as other, other.begin(write=True) as transaction:
        transaction.put(b"z", b"value")
    before = sorted(tmp_path.rglob("*"))
    for name in ("", "missing", "text", "foreign"):
        assert describe(str(tmp_path / name)) is None
    assert describe("s3://bucket/folder") is None
    assert sorted(tmp_path.rglob("*")) == before


def test_a_folder_that_cannot_be_written_is_read(folder, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root could write to any
    sparse = managed(with_store(replace(ONE, tables=(*ONE.tables, Spec("new", ("y",)))), folder))
    assert sparse.read_vectors("a", torch.tensor([5]))[0].tolist() == [[5, 6, 7, 8]]
    with pytest.raises(StoreError, match="cannot delete rows"):
        sparse.remove("a", torch.tensor([5]))
    assert not sparse.read_vectors("new", torch.tensor([5]))[1].any()
    assert os.listdir(folder) == ["data.mdb"]
