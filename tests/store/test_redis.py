"""What is special to Redis: its hashes, its scans and its failovers."""

import contextlib
import selectors
import socket
import threading
from itertools import pairwise

import numpy as np
import pytest

from benchmarks import waiting
from mc_modules.store import RedisStore, StoreError
from mc_modules.store.keys import PartitionRange, ids_of, keys_of
from mc_modules.store.locations import driver_of
from mc_modules.store.redis_client import Client

from .support import Pair

IDS = np.arange(-3000, 3000) * 1_000_003


@pytest.fixture
def store(start_redis):
    store = RedisStore(start_redis().url)
    store.write("a", dict.fromkeys(keys_of(IDS), b"row"))
    return store


@pytest.mark.parametrize("edges", [[0, 1024], [0, 341, 682, 1024], [0, 1, 1, 4, 7]])
def test_ranks_of_any_world_find_their_rows_and_fetch_few_others(store, edges):
    driver, found = driver_of(store, "a"), []
    for start, stop in pairwise(edges):
        share = PartitionRange(start, stop, edges[-1])
        fetched = dict(driver.scan(share))
        own = ids_of(share.pick(fetched)).tolist()
        assert sorted(own) == IDS[share.has(IDS)].tolist()
        assert len(fetched) < len(own) + len(IDS) / 20
        found += own
    assert sorted(found) == IDS.tolist()


def test_a_scan_gives_a_key_once_though_the_server_repeats_it(store, monkeypatch):
    run = Client.run

    def repeating(client, commands):
        """Each hash comes in four overlapping pages."""
        if commands[0][0] != b"HSCAN":
            return run(client, commands)
        ((verb, name, cursor, *rest),) = commands
        ((_, items),) = run(client, [(verb, name, b"0", *rest)])
        page = int(cursor) + 1
        return [(b"%d" % (page % 4), items[: len(items) // 2 * page // 4 * 2])]

    store.write("a", {b"note": b"text", b"other": b"text"})
    monkeypatch.setattr(Client, "run", repeating)
    keys = [key for key, _ in store.scan("a")]
    assert sorted(keys) == sorted([b"note", b"other", *keys_of(IDS)])


@contextlib.contextmanager
def address_of(ports):
    """A port whose new connections go to `ports[0]`, as a name does that a failover repoints."""
    listener, done = socket.create_server(("127.0.0.1", 0)), threading.Event()

    def relay():
        with selectors.DefaultSelector() as selector, contextlib.ExitStack() as stack:
            selector.register(listener, selectors.EVENT_READ)
            while not done.is_set():
                for (source, _, _, peer), _ in selector.select(0.02):
                    if peer is None:
                        near = stack.enter_context(listener.accept()[0])
                        far = stack.enter_context(socket.create_connection(("127.0.0.1", ports[0])))
                        selector.register(near, selectors.EVENT_READ, far)
                        selector.register(far, selectors.EVENT_READ, near)
                        continue
                    with contextlib.suppress(OSError):
                        if data := source.recv(1 << 16):
                            peer.sendall(data)
                            continue
                    selector.unregister(source)

    (thread := threading.Thread(target=relay)).start()
    with listener:
        try:
            yield listener.getsockname()[1]
        finally:
            done.set()
            waiting.join(thread)


def test_after_a_failover_it_reconnects_to_the_new_primary(start_redis):
    options = "--repl-diskless-sync-delay", "0"
    first = start_redis(*options)
    second = start_redis(*options, "--replicaof", "127.0.0.1", str(first.port))
    with address_of(ports := [first.port]) as port:
        pair = Pair(f"redis://127.0.0.1:{port}/0").train(*range(6))
        pair.sparse.flush()
        waiting.until(
            lambda: (
                second.command("DBSIZE") == first.command("DBSIZE") and first.command("WAIT", 1, 50)
            ),
            "the replica to catch up",
        )
        second.command("REPLICAOF", "NO", "ONE")
        first.command("REPLICAOF", "127.0.0.1", second.port)
        ports[0] = second.port
        pair.train(6, 7, 8).sparse.flush()
        pair.train(0, 1, 4).assert_reads_alike()
        pair.sparse.close()


def test_a_replica_that_stays_one_is_reported(start_redis):
    replica = start_redis("--replicaof", "127.0.0.1", str(start_redis().port))
    with pytest.raises(StoreError, match="ReadOnlyError"):
        Pair(RedisStore(replica.url, retry_seconds=0.05)).train(0)


def test_writes_wait_until_the_primary_has_its_replicas(start_redis):
    server = start_redis()
    pair = Pair(server.url).train(*range(6))
    server.command("CONFIG", "SET", "min-replicas-to-write", 1)
    mend = threading.Timer(0.3, server.command, ("CONFIG", "SET", "min-replicas-to-write", 0))
    mend.start()
    try:
        pair.sparse.flush()
    finally:
        waiting.join(mend)
    assert "errorstat_NOREPLICAS" in server.command("INFO", "errorstats")
    pair.train(0, 1).assert_reads_alike()


@pytest.mark.parametrize("may_ask", [True, False])
def test_a_cluster_is_refused_when_it_is_opened(start_redis, may_ask):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        bus = str(probe.getsockname()[1])
    server = start_redis("--cluster-enabled", "yes", "--cluster-port", bus)
    server.command("ACL", "SETUSER", "default", "+info" if may_ask else "-info")
    with pytest.raises(StoreError, match="Redis Cluster, which is not supported"):
        Pair(server.url)
