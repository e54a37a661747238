"""No damage to a store is silent, and none ends the process."""

import os
import random
import shutil
import struct
import sys
from functools import partial

import lmdb
import pytest
import torch
import torch.distributed as dist

import mc_modules as mc
from benchmarks import waiting
from mc_modules import checkpoint, serving
from mc_modules.store import LmdbStore, RedisStore, StoreError
from mc_modules.store.describe import describe

from ..lifecycle.support import scanned
from ..models import Case, Spec, Trainer, managed
from .support import (
    ONE,
    DeletingStore,
    DictStore,
    Pair,
    block,
    key,
    large,
    resumed,
    step,
    with_store,
)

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
        with pytest.raises(StoreError, match="is wrong for the row of id 0"):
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


def delete_behind_its_back(location, id_):
    (RedisStore if "://" in location else LmdbStore)(location).delete("a", [key(id_)])


def test_no_call_hides_a_lost_row_and_nothing_good_is_replaced(location, tmp_path):
    pair = Pair(location).train(*range(8))
    checkpoint.save(tmp_path / "saved", pair.sparse)
    serving.export(pair.sparse, tmp_path / "published")
    reader, target = resumed(pair).sparse, Trainer(large(ONE))
    reader.read_vectors("a", block(0))
    delete_behind_its_back(location, 3)
    for between in (
        lambda: None,
        lambda: pair.sparse.remove("a", torch.tensor([3, 4, 75])),
        lambda: pair.sparse.write_vectors("a", torch.tensor([3, 500]), torch.ones(2, 4)),
        lambda: step(pair.small, block(1)),
    ):
        between()
        for call in (
            pair.sparse.flush,
            reader.flush,
            partial(checkpoint.save, tmp_path / "saved", pair.sparse),
            partial(serving.export, pair.sparse, tmp_path / "published"),
            partial(mc.resize, pair.sparse, target.sparse),
        ):
            with pytest.raises(StoreError, match="has lost rows"):
                call()
    with pytest.raises(StoreError, match="1 rows are missing"):
        describe(location, verify=True)
    assert serving.load(tmp_path / "published")["a"].lookup(torch.arange(80))[1].all()
    checkpoint.load(tmp_path / "saved", pair.sparse)
    pair.train(0, 1).assert_reads_alike()


@pytest.mark.parametrize("before", ["nothing", "save", "load", "failed delete"])
def test_a_store_of_ones_own_is_counted_by_every_save(tmp_path, before):
    pair = Pair(store := DictStore() if before == "load" else DeletingStore()).train(*range(8))
    if before != "nothing":
        checkpoint.save(tmp_path, pair.sparse)
    if before == "load":
        checkpoint.load(tmp_path, pair.sparse)
    elif before == "failed delete":
        store.broken.add("delete")
        pair.sparse.remove("a", torch.tensor([20, 21, 79]))
        with pytest.raises(StoreError, match="cable is out"):
            pair.sparse.flush()
        store.broken.clear()
    pair.sparse.flush()
    del store.tables["a"][key(3)]
    with pytest.raises(StoreError, match=f"it has {len(store.ids())} where .. are due"):
        checkpoint.save(tmp_path, pair.sparse)


def lose_a_row_on_one_rank(location):
    trainer = Trainer(with_store(Case((Spec("a", ("x",), partitions=4),)), location))
    trainer.sparse.write_vectors("a", IDS, VECTORS)
    trainer.sparse.flush()
    if not dist.get_rank():
        delete_behind_its_back(location, 7919)
    dist.barrier()
    with pytest.raises(StoreError, match="it has 599 where 600 are due"):
        trainer.sparse.flush()
    trainer.sparse.table_set["a"].store.release()


def test_a_lost_row_raises_on_every_rank(ranks, location):
    ranks(2, lose_a_row_on_one_rank, location)


def test_a_page_that_hides_rows_is_refused_before_they_are_taken_for_new(tmp_path):
    pair = Pair(tmp_path).train(*range(40))
    pair.sparse.close()
    data = bytearray((tmp_path / "data.mdb").read_bytes())
    data[data.rindex(struct.pack("<H", 8) + key(150)) // 4096 * 4096 + 12] -= 4  # two entries fewer
    (tmp_path / "data.mdb").write_bytes(data)
    with pytest.raises(StoreError, match="it has 366 where 368 are due"):
        step(resumed(pair), block(0))


def test_the_damaged_copy_of_an_id_that_has_a_row_harms_nothing(tmp_path):
    pair = Pair(store := DeletingStore()).train(*range(6), 0)
    pair.sparse.close()
    store.tables["a"][key(0)] = bytes(45)
    sparse = (trainer := resumed(pair)).sparse
    checkpoint.save(tmp_path / "saved", sparse, trainer.optimizer)
    serving.export(sparse, tmp_path / "published")
    assert (sparse.expire("a", before=1), len(scanned(sparse))) == (0, 60)
    checkpoint.load(tmp_path / "saved", sparse)
    pair.assert_reads_alike(sparse)


def test_a_killed_reader_does_not_make_the_file_grow(tmp_path):
    sparse = managed(with_store(ONE, tmp_path))

    def size_after(rounds):
        for _ in range(rounds):
            sparse.write_vectors("a", IDS, VECTORS)
            sparse.flush()
        return (tmp_path / "data.mdb").stat().st_size

    before = size_after(4)
    reader = f"import lmdb, os; t = lmdb.open({str(tmp_path)!r}).begin(); os.kill(os.getpid(), 9)"
    assert waiting.run([sys.executable, "-c", reader]).returncode == -9
    assert size_after(12) < 1.5 * before
