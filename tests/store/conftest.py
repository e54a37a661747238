import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch

from benchmarks import waiting
from mc_modules.store import MemoryStore, io_thread


class RedisServer:
    """A redis-server on loopback, which keeps its port and its files across restarts."""

    def __init__(self, folder, *options):
        if shutil.which("redis-server") is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)("redis-server is not installed")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}/0"
        place = ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", str(folder)]
        self._command = ["redis-server", *place, "--save", "", *options]
        self.start()

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        waiting.listening(self._process, self.port)

    def kill(self):
        waiting.stop(self._process)

    def command(self, *words):
        import redis

        with redis.Redis("127.0.0.1", self.port, socket_timeout=waiting.SECONDS) as client:
            return client.execute_command(*words)


def forget_owners():
    """Or the I/O thread would go on with a server that has ended, and keep other tests waiting."""
    for table in list(io_thread.writers):
        table._drop_changes()
        table._let_go()


@pytest.fixture
def start_redis(tmp_path):
    servers = []

    def start(*options):
        servers.append(RedisServer(tmp_path, *options))
        return servers[-1]

    yield start
    try:
        io_thread.call(forget_owners)
    finally:
        for server in servers:
            server.kill()


@pytest.fixture(params=["lmdb", "redis"])
def location(request, tmp_path, start_redis):
    """A new store of each built-in kind."""
    return str(tmp_path / "store") if request.param == "lmdb" else start_redis().url


@pytest.fixture(params=["lmdb", "redis", "memory"])
def any_store(request, tmp_path, start_redis):
    if request.param == "memory":
        return MemoryStore()
    return str(tmp_path / "store") if request.param == "lmdb" else start_redis().url


@pytest.fixture
def busy_switching():
    """Python changes threads as often as it can, which brings races out."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def write_eagerly(monkeypatch):
    """Writes start at once, so that they are in flight while the test goes on."""
    for name in ("write_queue.LINGER_SECONDS", "write_queue._IDLE_FOR_BUSY"):
        monkeypatch.setattr(f"mc_modules.store.{name}", 0)
    monkeypatch.setattr("mc_modules.store.open_table._BACKGROUND_ROWS", 7)
    monkeypatch.setattr("mc_modules.store.io_thread._POLL_SECONDS", 0.001)


@pytest.fixture
def eager_writer(monkeypatch):
    write_eagerly(monkeypatch)


@pytest.fixture(autouse=True, scope="module")
def one_torch_thread():
    """The tensors are tiny, and idle OpenMP threads would spin on the core that a store needs."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
