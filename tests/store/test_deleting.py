"""Deletes pass through the queue like writes, and a store need not have them."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks import waiting
from mc_modules.store import LmdbStore, StoreError
from mc_modules.store.channel import Channel
from mc_modules.store.describe import describe
from mc_modules.store.locations import store_at

from .support import DeletingStore, DictStore, Pair, block
from .test_background import key, packed, unpacked

pytestmark = pytest.mark.usefixtures("eager_writer")


def test_writes_deletes_and_reads_under_way_agree_with_a_dict(location, busy_switching):
    channel, draw, wanted, under_way = Channel(store_at(location)), random.Random(0), {}, []
    for version in range(150):
        under_way.append(channel.start_read("a", list(map(key, range(12))), draw.random() < 0.7))
        ids = draw.sample(range(12), 3)
        if draw.random() < 0.5:
            channel.put("a", packed(ids, version))
            wanted |= dict.fromkeys(ids, version)
        else:
            channel.delete("a", list(map(key, ids)))
            wanted = {id_: value for id_, value in wanted.items() if id_ not in ids}
        if draw.random() < 0.1:
            channel.drain()
        if len(under_way) > 2:
            assert unpacked(channel.finish_read(under_way.pop(draw.randrange(3)))) == wanted
    channel.flush()
    assert unpacked(dict(channel.store.scan("a"))) == wanted
    channel.close()


def test_tables_are_opened_while_another_is_written(tmp_path):
    store, values = LmdbStore(tmp_path), {key(number): b"row" for number in range(2000)}
    with ThreadPoolExecutor(1) as thread:
        writes = [thread.submit(store.write, "a", values) for _ in range(10)]
        assert [store.read(f"table {n}", [key(0)]) for n in range(10)] == [[None]] * 10
        assert not any(write.exception(waiting.SECONDS) for write in writes)


def test_deleted_ids_are_gone_at_once_and_none_counts_as_lost(location):
    pair = Pair(location).train(*range(8))
    store = pair.sparse.table_set["a"].store
    store.prepare_to_delete()
    store.delete(torch.tensor([*range(15), 999]))
    assert pair.sparse.read_vectors("a", torch.arange(20))[1].tolist() == [False] * 15 + [True] * 5
    pair.sparse.flush()
    assert describe(location, verify=True)["tables"]["a"]["occupancy"] == 48 - 15


def test_a_failed_delete_is_repeated_and_hides_the_row_meanwhile():
    pair = Pair(own := DeletingStore()).train(*range(8))
    pair.sparse.flush()
    own.broken.add("delete")
    pair.sparse.table_set["a"].store.delete(block(0))
    with pytest.raises(StoreError, match="cable is out"):
        pair.sparse.flush()
    assert not pair.sparse.read_vectors("a", block(0))[1].any() and 0 in own.ids()
    own.broken.clear()
    pair.sparse.flush()
    assert own.ids()[0] == 10


class WithOtherNames(DictStore):
    """Its methods have names that the library could want."""

    _place = _identity = _check = _tables = _count = None

    def delete(self, table):
        del self.tables[table]


@pytest.mark.parametrize("kind", [DictStore, WithOtherNames])
def test_a_store_without_delete_trains_and_says_beforehand_that_it_cannot(kind):
    store = Pair(kind()).train(*range(6), 0).sparse.table_set["a"].store
    assert not store.can_delete()
    with pytest.raises(StoreError, match=r"cannot delete rows.*delete\(table, keys\)"):
        store.prepare_to_delete()


def test_an_inherited_delete_that_misses_a_subclasss_rows_is_not_trusted(tmp_path):
    class Renaming(LmdbStore):
        def read(self, table, keys):
            return super().read(f"mine/{table}", keys)

        def write(self, table, values):
            super().write(f"mine/{table}", values)

    channel = Channel(Renaming(tmp_path))
    channel.put("a", packed([1], 1))
    channel.flush()
    channel.delete("a", [key(1)])
    with pytest.raises(StoreError, match=r"delete\(\) left a key"):
        channel.flush()
    channel.forget("a")
    channel.flush()
