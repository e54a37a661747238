"""A store that fails raises in the training thread, and loses nothing."""

import asyncio
import copy
import threading
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch

from benchmarks import waiting
from mc_modules import checkpoint, serving
from mc_modules.store import LmdbStore, RedisStore, StoreError
from mc_modules.store.describe import describe
from mc_modules.store.locations import store_at

from ..models import Case, Spec, Trainer, ids_only
from .support import ONE, DictStore, Pair, block, step, with_store

DURABLE = ("--appendonly", "yes", "--appendfsync", "always")


def all_of(error):
    return "".join(traceback.format_exception(error.type, error.value, None))


def test_a_failed_read_changes_nothing_and_is_not_taken_for_a_new_id():
    store = DictStore()
    pair = Pair(store).train(*range(6))
    before = copy.deepcopy(pair.sparse.state_dict())
    store.broken.add("read")
    for call in (
        lambda: step(pair.small, block(0)),
        lambda: pair.sparse.read_vectors("a", block(0)),
        lambda: pair.sparse.write_vectors("a", block(0), torch.ones(10, 4)),
        lambda: pair.sparse.eval()(ids_only(x=block(0))),
    ):
        with pytest.raises(StoreError, match=r"read from the store DictStore .*cable is out"):
            call()
    store.broken.clear()
    torch.testing.assert_close(pair.sparse.train().state_dict(), before, rtol=0, atol=0)
    pair.train(0, 1).assert_reads_alike()


def test_a_short_answer_is_a_failed_read():
    store = DictStore()
    pair = Pair(store).train(*range(6))
    store.read = lambda table, keys: [
        value for value in map(store.tables[table].get, keys) if value
    ]
    with pytest.raises(StoreError, match="gave 4 values for 14 keys"):
        pair.train(9)


def test_a_failed_write_raises_in_the_next_step_and_keeps_its_rows(eager_writer, caplog):
    store = DictStore()
    pair = Pair(store).train(0, 1, 2)
    store.broken.add("write")
    pair.train(3)
    waiting.until(lambda: "cable is out" in caplog.text, "the write to fail")
    for call in (
        lambda: pair.train(4),
        pair.sparse.flush,
        pair.sparse.state_dict,
        pair.sparse.close,
    ):
        with pytest.raises(StoreError, match=r"write to the store DictStore .* 8 rows are kept"):
            call()
    pair.assert_reads_alike()
    assert not store.closed
    store.broken.clear()
    pair.sparse.flush()
    assert len(store.ids()) == 8
    pair.train(4, 5, 0, 1).assert_reads_alike()


def test_a_folder_that_reaches_its_limit_says_so(tmp_path):
    store = LmdbStore(tmp_path, max_bytes=1 << 16)
    sparse = Trainer(with_store(ONE, store)).sparse
    sparse.write_vectors("a", torch.arange(5000), torch.ones(5000, 4))
    with pytest.raises(StoreError, match=f"{tmp_path} .*max_bytes of 65,536.* 5,000 rows are kept"):
        sparse.flush()
    assert sparse.read_vectors("a", torch.arange(5000))[0].eq(1).all()
    store.grow(1 << 24)
    sparse.close()
    assert describe(tmp_path)["tables"]["a"]["occupancy"] == 5000


def test_a_folder_that_was_moved_away_is_noticed_and_can_be_put_back(tmp_path):
    pair = Pair(tmp_path / "store").train(*range(6))
    (tmp_path / "store").rename(tmp_path / "elsewhere")
    with pytest.raises(StoreError, match="deleted or moved"):
        pair.sparse.state_dict()
    (tmp_path / "elsewhere").rename(tmp_path / "store")
    pair.train(*range(6)).assert_reads_alike()


def test_an_address_without_its_scheme_makes_no_folder():
    with pytest.raises(ValueError, match="redis://"):
        store_at("127.0.0.1:6379/0")


def shard_with_a_database_each(url):
    with pytest.raises(ValueError, match="different stores") as error:
        Trainer(with_store(ONE, f"{url[:-1]}{torch.distributed.get_rank()}"))
    return str(error.value)


def test_ranks_with_different_databases_are_refused(ranks, start_redis):
    assert all("database 1" in m for m in ranks(2, shard_with_a_database_each, start_redis().url))


def step_past_a_full_store(folder):
    """Only rank 1 owns the table, so only it can meet the limit."""
    store, spec = LmdbStore(folder, max_bytes=1 << 16), Spec("a", ("x",), 33, partitions=1, place=1)
    trainer = Trainer(with_store(Case((spec,), sequence=True), store))
    step(trainer, block(0))
    trainer.sparse.write_vectors("a", torch.arange(100, 5100), torch.ones(5000, 4))
    for call in (trainer.sparse.flush, trainer.sparse.close):
        with pytest.raises(StoreError, match="max_bytes of 65,536"):
            call()
    before = trainer.contents()
    with pytest.raises(StoreError, match="max_bytes of 65,536") as error:
        step(trainer, block(10))
    torch.testing.assert_close(trainer.contents(), before, rtol=0, atol=0)
    store.grow(1 << 24)
    assert step(trainer, block(10)).eq(1).all()
    trainer.sparse.close()
    return str(error.value)


def test_a_store_error_in_a_step_flush_or_close_raises_on_all_ranks_until_it_is_mended(
    ranks, tmp_path
):
    first, second = ranks(2, step_past_a_full_store, tmp_path)
    assert first == f"On rank 1: {second}"
    assert describe(tmp_path, verify=True)["tables"]["a"]["occupancy"] == 5000


@pytest.mark.parametrize("url", ["s3://key:s3cret@bucket/x?token=s3cret", Path("s3://bucket/x")])
def test_a_url_that_is_no_redis_is_refused_and_makes_no_folder(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for make in (store_at, LmdbStore):
        with pytest.raises(ValueError, match="local") as error:
            make(url)
        assert "s3cret" not in all_of(error)
    assert not list(tmp_path.iterdir())


def test_a_redis_restart_and_dropped_connections_are_retried(start_redis):
    server = start_redis(*DURABLE)
    pair = Pair(server.url).train(*range(6))
    assert server.command("CLIENT", "KILL", "TYPE", "normal") >= 1
    pair.train(0, 1).sparse.flush()
    for during_the_outage in (lambda: pair.train(2, 3, 4), pair.sparse.flush):
        server.kill()
        restart = threading.Timer(0.15, server.start)
        restart.start()
        try:
            during_the_outage()
        finally:
            waiting.join(restart)
    pair.assert_reads_alike()


def test_a_lasting_outage_names_the_store_without_its_password(start_redis):
    server = start_redis(*DURABLE, "--requirepass", "s3cret")
    pair = Pair(RedisStore(server.url.replace("//", "//:s3cret@"), retry_seconds=0.1))
    pair.train(*range(6))
    server.kill()
    for call in (lambda: pair.train(9), pair.sparse.flush):
        with pytest.raises(StoreError, match=f"the store {server.url} .*ConnectionError") as error:
            call()
        assert "s3cret" not in all_of(error)
    server.start()
    pair.sparse.flush()
    pair.train(0, 1).assert_reads_alike()


def test_a_wrong_password_is_not_retried_or_shown(start_redis):
    server = start_redis("--requirepass", "right")
    store = RedisStore(f"{server.url}?password=s3cret", retry_seconds=1e9)
    with pytest.raises(StoreError, match=f"{server.url} .*AuthenticationError") as error:
        Pair(store)
    assert "s3cret" not in all_of(error)


@pytest.mark.parametrize(
    "url",
    [
        "redis://:s3/cret@127.0.0.1:1/0",
        "redis://:s3#cret@127.0.0.1:1/0",
        "redis://:s3?cret@127.0.0.1:1/0",
        "redis://127.0.0.1:1/0?password=s3@cret",
        "redis://:s3cret@127.0.0.1:1/first",
        "redis:/:s3cret@127.0.0.1:1/0",
        "https://user:s3cret@127.0.0.1:1/0",
    ],
)
def test_a_malformed_url_is_refused_without_its_password(url):
    with pytest.raises(ValueError, match="is not of the form redis://") as error:
        store_at(url)
    assert "s3" not in all_of(error) and "cret" not in all_of(error)


def test_a_redis_that_came_back_empty_is_not_taken_for_new_ids(start_redis):
    server = start_redis()
    pair = Pair(server.url).train(*range(6))
    pair.sparse.flush()
    server.kill()
    server.start()
    for call in (lambda: pair.train(0), pair.sparse.state_dict):
        with pytest.raises(StoreError, match="has lost this table's rows"):
            call()


def test_a_full_redis_keeps_the_rows_for_a_later_flush(start_redis):
    server = start_redis()
    pair = Pair(server.url).train(0, 1, 2)
    server.command("CONFIG", "SET", "maxmemory", 1)
    with pytest.raises(StoreError, match=r"maxmemory.* 8 rows are kept"):
        pair.train(3).sparse.flush()
    server.command("CONFIG", "SET", "maxmemory", 0)
    pair.sparse.flush()
    assert describe(server.url)["tables"]["a"]["occupancy"] == 8
    pair.assert_reads_alike()


def test_a_redis_that_deletes_keys_when_full_is_refused(start_redis):
    server = start_redis("--maxmemory", "50mb", "--maxmemory-policy", "allkeys-lru")
    with pytest.raises(StoreError, match="maxmemory-policy noeviction"):
        Pair(server.url)


def test_a_redis_user_needs_only_the_hash_commands(start_redis, tmp_path):
    server = start_redis()
    rights = ["on", ">word", "~mc-modules:*", "+hmget", "+hset", "+hscan"]
    server.command("ACL", "SETUSER", "trainer", *rights)
    pair = Pair(server.url.replace("//", "//trainer:word@")).train(*range(6), 0, 1)
    assert sum(len(ids) for ids, _ in pair.sparse.scan_vectors("a")) == 60
    checkpoint.save(tmp_path, pair.sparse)
    step(pair.small, block(9))
    checkpoint.load(tmp_path, pair.sparse)
    pair.train(2, 3, 4).assert_reads_alike()
    pair.sparse.close()


def test_a_scan_does_not_go_on_across_a_redis_restart(start_redis):
    server = start_redis(*DURABLE)
    store = RedisStore(server.url)
    store.write("a", {b"%d" % number: b"row" for number in range(5000)})
    next(items := store.scan("a"))
    server.kill()
    server.start()
    with pytest.raises(StoreError, match="restarted during a scan"):
        list(items)


def test_the_io_thread_outlives_any_exception_of_a_store(eager_writer, caplog):
    pair = Pair(store := DictStore()).train(0, 1, 2)
    store.write = mock.Mock(side_effect=asyncio.CancelledError("cancelled"))
    pair.train(3)
    waiting.until(lambda: "cancelled" in caplog.text, "the write to fail")
    del store.write
    pair.train(4, 0).assert_reads_alike()


def export_past_a_broken_rank(folder):
    trainer = Trainer(with_store(Case((Spec("a", ("x",)),), sequence=True), store := DictStore()))
    step(trainer, block(0))
    store.scan = None if torch.distributed.get_rank() else store.scan
    with pytest.raises(StoreError, match="Could not scan"):
        serving.export(trainer.model, folder)


def test_a_store_error_in_an_export_is_one_on_every_rank(ranks, tmp_path):
    ranks(2, export_past_a_broken_rank, tmp_path)
