"""Writes and reads run in the background, against a slow store and on many threads."""

import gc
import random
import threading
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from benchmarks import waiting
from mc_modules.store import channel as channel_module
from mc_modules.store.channel import Channel
from mc_modules.store.paging import Fetch
from mc_modules.store.staging import Buffer

from ..models import Case, Trainer, draw_samples, ids_only
from .support import SMALL, DictStore, Pair, assert_same_outputs, block, large, with_store

pytestmark = pytest.mark.usefixtures("eager_writer")


def key(id_):
    return id_.to_bytes(8, "big", signed=True)


def packed(ids, value):
    """Rows whose value is four times the same int64."""
    return torch.tensor([[id_, *[value] * 4] for id_ in ids]).view(torch.uint8)


def unpacked(rows):
    values = {k: set(np.frombuffer(v[:-5], "<i8").tolist()) for k, v in rows.items()}
    assert all(len(numbers) == 1 for numbers in values.values())
    return {int.from_bytes(k, "big", signed=True): numbers.pop() for k, numbers in values.items()}


@pytest.fixture
def store():
    slow = DictStore()
    yield slow
    slow.gate.set()


def test_a_write_owns_its_data_until_it_is_acknowledged(store):
    channel = Channel(store)
    store.gate.clear()

    def work(thread):
        recycled = packed([0], 0)
        for id_ in range(100 * thread, 100 * thread + 50):
            recycled.copy_(packed([id_], -id_))
            channel.put("a", recycled)
            recycled.fill_(255)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8), timeout=waiting.SECONDS))
    assert not store.ids()
    store.gate.set()
    channel.flush()
    assert unpacked(store.tables["a"]) == {i: -i for i in range(800) if i % 100 < 50}


def test_an_id_that_returns_during_its_write_gets_the_newer_row(store):
    pair = Pair(store).train(0, 1, 2, 3, 4, 5)
    pair.sparse.flush()
    older = dict(store.tables["a"])
    store.gate.clear()
    store.writing.clear()
    pair.train(0, 1, 2, 3, 4, 5)
    assert store.writing.wait(waiting.SECONDS)
    pair.train(0, 1, 2, 3, 4, 5)  # some rows are in flight, and newer ones wait behind them
    pair.assert_reads_alike()
    assert store.tables["a"] == older
    store.gate.set()
    pair.sparse.flush()
    assert store.tables["a"] != older
    pair.assert_reads_alike()


def test_a_read_sees_a_write_that_came_and_went_while_it_was_under_way(store):
    channel = Channel(store)
    channel.put("a", packed([1, 2], 1))
    channel.flush()
    read = channel.start_read("a", [key(1), key(2), key(3), key(4)], background=True)
    assert unpacked(read.future.result(waiting.SECONDS)) == {1: 1, 2: 1}
    channel.put("a", packed([2, 3, 5], 2))
    channel.put("b", packed([1], 9))
    channel.flush()
    assert unpacked(channel.finish_read(read)) == {1: 1, 2: 2, 3: 2}


def test_a_fetch_that_started_steps_ago_has_the_ids_that_were_evicted_since(store):
    pair = Pair(store).train(0, 1, 2, 3)
    ids = torch.arange(40)
    fetch = Fetch(pair.sparse.table_set.stores["a"], ids, background=True)
    pair.train(0, 4, 5, 6, 7)
    pair.sparse.flush()
    found = fetch.finish(started_early=True)
    assert found.places.tolist() == ids.tolist()
    wanted = pair.large.sparse.read_vectors("a", ids)[0]
    assert torch.equal(found.records.vectors[found.picks], wanted)


def test_many_threads_each_read_their_latest_write(busy_switching):
    store = DictStore(delay=0.001)
    channel = Channel(store)

    def work(thread):
        draw, latest, under_way = random.Random(thread), {}, []
        mine = range(10 * thread, 10 * thread + 10)
        for version in range(60):
            under_way.append(channel.start_read("a", list(map(key, mine)), draw.random() < 0.7))
            ids = draw.sample(mine, 3)
            channel.make_room()
            channel.put("a", packed(ids, version))
            latest |= dict.fromkeys(ids, version)
            if draw.random() < 0.05:
                channel.flush()
            if len(under_way) > 2:
                assert unpacked(channel.finish_read(under_way.pop(draw.randrange(3)))) == latest
        return latest

    with ThreadPoolExecutor(12) as threads:
        results = threads.map(work, range(12), timeout=waiting.SECONDS)
        wanted = {i: v for latest in results for i, v in latest.items()}
    channel.flush()
    assert unpacked(store.tables["a"]) == wanted
    channel.close()
    gc.collect()
    assert channel.pending_bytes == 0 and not channel._reads


def test_copies_that_finish_late_are_read_in_order_through_a_few_buffers(store, monkeypatch):
    """As from a GPU: a buffer holds rubbish until its event has been waited for."""
    buffers = set()

    class LateCopy:
        def __init__(self, target, source):
            self.copy = lambda: target.copy_(source)

        def query(self):
            return self.copy is None

        def synchronize(self):
            if self.copy is not None:
                self.copy()
            self.copy = None

    def fill(buffer, rows):
        assert buffer.is_complete()
        buffers.add(buffer)
        copy = real_fill(buffer, torch.full_like(rows, 255))
        buffer.event = LateCopy(copy, rows)
        return copy

    real_fill = Buffer.fill
    monkeypatch.setattr(Buffer, "fill", fill)
    monkeypatch.setattr(channel_module, "_LINGER_SECONDS", 60)
    channel = Channel(store)
    for version in range(30):
        channel.put("a", packed([0, version + 1], version))
    assert unpacked(channel.read("a", [key(0), key(1), key(30)])) == {0: 29, 1: 0, 30: 29}
    assert len(buffers) == 4
    channel.flush()


def test_a_full_queue_holds_training_back(store, monkeypatch):
    monkeypatch.setattr(channel_module, "MOST_PENDING_BYTES", 5000)
    pair = Pair(store).train(0)
    channel, is_full, peaks = pair.sparse.table_set.stores["a"].channel, threading.Event(), []
    store.gate.clear()

    def train():
        for number in range(1, 40):
            pair.train(number)
            peaks.append(channel.pending_bytes)
            if channel.pending_bytes >= 5000:
                is_full.set()

    with ThreadPoolExecutor(1) as thread:
        training = thread.submit(train)
        try:
            assert is_full.wait(60)
            steps = len(peaks)
            with pytest.raises(futures.TimeoutError):
                training.result(0.1)
            assert len(peaks) == steps < 10
        finally:
            store.gate.set()
        training.result(waiting.SECONDS)
    assert max(peaks) < 5000 + 10 * 200
    pair.assert_reads_alike(blocks=40)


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


def test_a_dropped_module_still_writes_its_rows_and_leaves_no_thread(store):
    pair = Pair(store).train(0)
    before = set(threading.enumerate())
    store.gate.clear()
    pair.train(*range(1, 8))
    evictions = pair.sparse.stats()["a"].evictions
    del pair
    gc.collect()
    store.gate.set()
    for thread in set(threading.enumerate()) - before:
        waiting.join(thread)
    assert len(store.ids()) == evictions == 48
