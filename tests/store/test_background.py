"""The I/O thread serves reads and writes in order, also for a slow store and for many threads."""

import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks import waiting
from mc_modules.store import io_thread, write_queue
from mc_modules.store.records import Records

from ..models import Case, Trainer, draw_samples, ids_only
from .support import SMALL, DictStore, Pair, assert_same_outputs, block, large, with_store

pytestmark = pytest.mark.usefixtures("eager_writer")


def test_writes_deletes_and_early_reads_take_effect_in_order(any_store, busy_switching):
    sparse = Pair(any_store).train(9).sparse
    store, draw, wanted = sparse.table_set["a"].store, random.Random(0), {}
    for version in range(150):
        ids, action = torch.tensor(draw.sample(range(20), 5)), draw.random()
        if action < 0.4:
            states = {"sum": torch.ones(5, 4)} if version % 2 else {}
            store.put(Records(ids, ids, torch.full((5, 4), float(version)), states))
            wanted |= dict.fromkeys(ids.tolist(), version)
        elif action < 0.55:
            store.delete(ids)
            wanted = {id_: value for id_, value in wanted.items() if id_ not in ids}
        elif action < 0.75:
            store.read_ahead(torch.arange(20).numpy())
        elif action < 0.8:
            sparse.flush()
        else:
            vectors, found = sparse.read_vectors("a", torch.arange(20))
            assert {i: vectors[i, 0].item() for i in range(20) if found[i]} == wanted


def test_a_vector_is_copied_before_write_vectors_returns():
    sparse, vectors = Pair(DictStore()).train(0).sparse, torch.ones(10, 4)
    sparse.write_vectors("a", ids := block(5), vectors)
    vectors.zero_(), ids.zero_()
    assert sparse.read_vectors("a", block(5))[0].eq(1).all()


def test_rows_are_written_with_no_flush():
    pair = Pair(store := DictStore()).train(*range(8))
    waiting.until(lambda: len(store.ids()) == 48, "the rows to be written")
    pair.assert_reads_alike()


def test_a_full_queue_holds_training_back(monkeypatch):
    monkeypatch.setattr(write_queue, "MOST_BYTES", 2000)
    monkeypatch.setattr(write_queue.WriteQueue, "is_due", lambda _: False)
    monkeypatch.setattr(write_queue, "_sizes", {})
    pair = Pair(store := DictStore())
    for number in range(40):
        unwritten = pair.train(number).sparse.stats()["a"].evictions - len(store.ids())
        assert unwritten <= 2000 // 48 + 10
    pair.assert_reads_alike(blocks=40)


def test_a_store_is_called_on_one_thread_that_is_not_the_main_one():
    threads = set()

    class Noting(DictStore):
        def __getattribute__(self, name):
            if name == "tables":
                threads.add(threading.get_ident())
            return super().__getattribute__(name)

    sparse = Pair(Noting()).train(*range(6), 0).sparse
    list(sparse.scan_vectors("a")), sparse.close()
    assert threads == {io_thread.call(threading.get_ident)} != {threading.get_ident()}


def test_training_with_a_slow_store_matches_a_large_table(busy_switching):
    case = Case(SMALL)
    steps = draw_samples(case, 30, size=6, vocabulary=250)
    results = Trainer(with_store(case, DictStore(delay=0.003))).train(steps)
    assert_same_outputs([results], Trainer(large(case)).train(steps), tolerance=0)


def test_many_threads_evaluate_one_module(location, busy_switching):
    pair = Pair(location).train(*range(12))
    pair.sparse.eval()

    @torch.inference_mode()
    def evaluate(number):
        return pair.sparse(ids_only(x=block(number % 12)))["x"].values()

    with ThreadPoolExecutor(8) as threads:
        vectors = torch.cat(list(threads.map(evaluate, range(48), timeout=waiting.SECONDS)))
    assert torch.equal(vectors, pair.large.sparse.read_vectors("a", torch.arange(480) % 120)[0])


def test_a_dropped_module_still_writes_its_rows_and_lets_go():
    Pair(store := DictStore()).train(*range(8))
    gc.collect()
    waiting.until(
        lambda: all(own.driver.store is not store for own in io_thread.writers[:]), "that"
    )
    assert len(store.ids()) == 48
