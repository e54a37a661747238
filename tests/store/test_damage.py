"""No damage to a store is silent, and none ends the process."""

import os
import random
import shutil

import lmdb
import pytest
import torch

from mc_modules.store import LmdbStore, StoreError
from mc_modules.store.describe import describe

from ..models import managed
from .support import ONE, DictStore, Pair, with_store
from .test_background import key

IDS = torch.arange(600) * 7919
VECTORS = torch.arange(2400.0).view(600, 4)


def filled(location):
    sparse = managed(with_store(ONE, location))
    for part in torch.arange(600).split(300):
        sparse.write_vectors("a", IDS[part], VECTORS[part])
        sparse.flush()
    sparse.close()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    filled(folder := tmp_path_factory.mktemp("whole"))
    return (folder / "data.mdb").read_bytes()


def folder_with(data, folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "data.mdb").write_bytes(data)
    return folder


def read_all(folder):
    """None if the store is refused."""
    store = LmdbStore(folder)
    try:
        return managed(with_store(ONE, store)).read_vectors("a", IDS)
    except StoreError:
        return None
    finally:
        store.close()


def test_every_bit_of_a_row_is_checked():
    pair = Pair(store := DictStore()).train(*range(6))
    pair.sparse.flush()
    rows, value = store.tables["a"], store.tables["a"][key(0)]
    damaged = [(int.from_bytes(value, "little") ^ 1 << bit) for bit in range(8 * len(value))]
    for other in [number.to_bytes(len(value), "little") for number in damaged] + [rows[key(1)]]:
        rows[key(0)] = other
        with pytest.raises(StoreError, match="checksum is wrong for the row of id 0"):
            pair.sparse.read_vectors("a", torch.tensor([0]))


def test_a_flipped_bit_gives_no_wrong_vector_and_verify_sees_any_loss(whole, tmp_path):
    draw, outcomes = random.Random(0), set()
    for trial in range(90):
        data, page = bytearray(whole), draw.randrange(len(whole) // 4096) * 4096
        data[page + draw.randrange((4096, 40, 152)[trial % 3])] ^= 1 << draw.randrange(8)
        folder = folder_with(data, tmp_path / str(trial))
        try:
            describe(folder, verify=True)
        except StoreError:
            outcomes.add("reported")
            continue
        vectors, found = read_all(folder)
        assert found.all() and torch.equal(vectors, VECTORS)
        outcomes.add("harmless")
    assert outcomes == {"reported", "harmless"}


def test_a_truncated_file_is_refused_unless_it_lost_only_free_pages(whole, tmp_path):
    for size in (0, 100, 8192, len(whole) // 2 // 4096 * 4096, len(whole) - 4096, len(whole) - 1):
        result = read_all(folder_with(whole[:size], tmp_path / str(size)))
        assert result is None or (size == len(whole) - 4096 and torch.equal(result[0], VECTORS))
    for size in (0, 8192):
        with pytest.raises(StoreError, match="is truncated"):
            describe(tmp_path / str(size))


def test_a_file_without_its_last_free_pages_opens(whole, tmp_path):
    """LMDB itself leaves such files."""
    folder = folder_with(whole, tmp_path / "short")
    with lmdb.open(str(folder), max_dbs=2) as environment:
        database = environment.open_db(b"scratch")
        for size in (1 << 20, 1, 2, 3, 4):
            with environment.begin(database, write=True) as transaction:
                transaction.put(b"key", bytes(size))
    os.truncate(folder / "data.mdb", len(whole) + (1 << 19))
    assert torch.equal(read_all(folder)[0], VECTORS)


def test_verify_counts_rows_that_something_else_deleted(location):
    filled(location)
    if "://" in location:
        import redis

        with redis.Redis.from_url(location) as client:
            assert sum(client.hdel(name, key(7919)) for name in client.keys("mc-modules:a.*")) == 1
    else:
        with lmdb.open(location, max_dbs=1) as environment:
            database = environment.open_db(b"mc-modules:a")
            with environment.begin(database, write=True) as transaction:
                assert transaction.delete(key(7919))
    filled_again = managed(with_store(ONE, location))
    filled_again.write_vectors("a", torch.tensor([1, 2]), VECTORS[:2])
    filled_again.close()
    with pytest.raises(StoreError, match="1 rows are missing"):
        describe(location, verify=True)
