"""A real S3 server for tests: SeaweedFS on loopback, with made-up keys."""

import json
import math
import os
import re
import select
import shutil
import socket
import subprocess
import threading
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from benchmarks import waiting

KEY, SECRET = "made-up-key", "made-up-secret-4f9a"
BUCKET = "tests"
_PORTS = [
    f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


def free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        return [probe.getsockname()[1] for probe in probes]


def settings_for(endpoint):
    """The environment that points a client at `endpoint`, and at nothing else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",
        "NO_PROXY": "127.0.0.1",
    }


def use_s3(settings):
    """Point this process's client at a server. Ranks, which are reused, call it first."""
    import fsspec.config
    import s3fs

    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"):
        os.environ.pop(name, None)
    os.environ.update(settings)
    fsspec.config.conf["s3"] = {"endpoint_url": settings["AWS_ENDPOINT_URL"]}
    s3fs.S3FileSystem.clear_instance_cache()
    s3fs.S3FileSystem.retries = 1


class S3Server:
    def __init__(self, folder):
        if shutil.which("weed") is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)("SeaweedFS is not installed")
        ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
        self.port = ports["s3.port"]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        keys = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "volume.minFreeSpace": "0",
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
        self._log = folder / "log"
        # Newer releases make these sockets whatever the options say, and a kill leaves them.
        self._sockets = [
            Path(f"/tmp/seaweedfs-{name.split('.')[0]}-grpc-{port}.sock")
            for name, port in ports.items()
            if name.endswith(".grpc")
        ]
        # One volume: before it adds a second, a new server waits 15 s for others to join.
        settings = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        with open(self._log, "wb") as log:
            self._process = subprocess.Popen(
                command, cwd=folder, env=settings, stdout=log, stderr=log
            )

    def wait_until_ready(self):
        import fsspec

        deadline = time.monotonic() + 90
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                socket.create_connection(("127.0.0.1", self.port), 5).close()
                client = fsspec.filesystem("s3")
                client.makedirs(BUCKET, exist_ok=True)
                return client.pipe_file(f"{BUCKET}/ready", bytes(1 << 16))
            except OSError:
                time.sleep(0.05)
        raise RuntimeError(f"SeaweedFS did not start:\n{self._log.read_text()[-3000:]}")

    def kill(self):
        waiting.stop(self._process)
        for path in self._sockets:
            path.unlink(missing_ok=True)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """One server for the session. The settings stay after it, so no client turns to AWS."""
    server = S3Server(tmp_path_factory.mktemp("s3"))
    try:
        use_s3(settings_for(server.endpoint))
        server.wait_until_ready()
        yield server
    finally:
        server.kill()


@pytest.fixture
def s3_settings(s3_server, tmp_path):
    """This process and those that it starts use the server. Pass it to `use_s3` on ranks."""
    settings = settings_for(s3_server.endpoint) | {"MC_MODULES_CACHE": str(tmp_path / "cache")}
    use_s3(settings)
    return settings


@pytest.fixture
def s3_url(s3_settings):
    """The URL of a folder that does not exist yet."""
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


class Link:
    """A relay on loopback between the client and the server, which counts bytes and can be cut.

    Set `up_left` or `down_left` to the bytes that may still pass that way. Once either is spent,
    every connection is dropped, as if the server had gone, until `mend` is called.
    """

    def __init__(self, port):
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.mend()
        threading.Thread(target=self._accept, daemon=True).start()

    def mend(self):
        self.up_left = self.down_left = math.inf
        self.up, self.down = bytearray(), 0

    def cut(self):
        self.up_left = 0

    def requests(self, method):
        """The names of the files that were asked for with `method` since `mend`."""
        pattern = rb"%b /\S*/([^/?\s]+)\S* HTTP/1.1\r\n" % method.encode()
        return [name.decode() for name in re.findall(pattern, self.up)]

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=(client,), daemon=True).start()

    def _relay(self, client):
        with (
            suppress(OSError),
            client,
            socket.create_connection(("127.0.0.1", self._port)) as server,
        ):
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([client, server], [], [])[0][0]
                data = source.recv(1 << 14)
                if source is client:
                    self.up += data
                    self.up_left -= len(data)
                else:
                    self.down += len(data)
                    self.down_left -= len(data)
                if not data or min(self.up_left, self.down_left) < 0:
                    return
                (server if source is client else client).sendall(data)


@pytest.fixture
def s3_link(s3_server, s3_settings):
    """Puts a `Link` between this process and the server."""
    link = Link(s3_server.port)
    use_s3(s3_settings | settings_for(link.endpoint))
    yield link
    link.close()
