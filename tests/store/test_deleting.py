"""Deletes pass through the queue like writes, and a store need not have them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks import waiting
from mc_modules.store import LmdbStore, StoreError, io_thread
from mc_modules.store.describe import describe

from .conftest import forget_owners
from .support import DeletingStore, DictStore, Pair, block, key

pytestmark = pytest.mark.usefixtures("eager_writer")


def test_tables_are_opened_while_another_is_written(tmp_path):
    store, values = LmdbStore(tmp_path), {key(number): b"row" for number in range(2000)}
    with ThreadPoolExecutor(1) as thread:
        writes = [thread.submit(store.write, "a", values) for _ in range(10)]
        assert [store.read(f"table {n}", [key(0)]) for n in range(10)] == [[None]] * 10
        assert not any(write.exception(waiting.SECONDS) for write in writes)


def test_deleted_ids_are_gone_at_once_and_none_counts_as_lost(location):
    pair = Pair(location).train(*range(8))
    pair.sparse.remove("a", torch.tensor([*range(15), 999]))
    assert pair.sparse.read_vectors("a", torch.arange(20))[1].tolist() == [False] * 15 + [True] * 5
    pair.sparse.flush()
    assert describe(location, verify=True)["tables"]["a"]["occupancy"] == 48 - 15


def test_a_failed_delete_is_repeated_and_hides_the_row_meanwhile():
    pair = Pair(own := DeletingStore()).train(*range(8))
    pair.sparse.flush()
    own.broken.add("delete")
    pair.sparse.remove("a", block(0))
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
    sparse = Pair(kind()).train(*range(6), 0).sparse
    with pytest.raises(StoreError, match=r"cannot delete rows.*delete\(table, keys\)"):
        sparse.remove("a", block(0))


def test_an_inherited_delete_that_misses_a_subclasss_rows_is_not_trusted(tmp_path):
    class Renaming(LmdbStore):
        def read(self, table, keys):
            return super().read(f"mine/{table}", keys)

        def write(self, table, values):
            super().write(f"mine/{table}", values)

    sparse = Pair(Renaming(tmp_path)).train(*range(6)).sparse
    sparse.flush()
    sparse.remove("a", block(0))
    with pytest.raises(StoreError, match=r"delete\(\) left a key"):
        sparse.flush()
    io_thread.call(forget_owners)
