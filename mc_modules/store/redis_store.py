"""A store in Redis: one hash for each table."""

import re
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count, islice
from typing import Any, TypeVar
from urllib.parse import urlsplit

from .base import NAMESPACE, Store, StoreError, client_library

T = TypeVar("T")

SCHEMES = ("redis", "rediss", "unix")
_FIELDS_PER_COMMAND = 2048  # the server answers nobody else during a command
_SOCKET_SECONDS = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


def public_name(url: str) -> str:
    """`url` without its user, password and options, however badly they are escaped."""
    scheme, _, rest = url.partition("://")
    secret, _, place = rest.rpartition("@")
    return f"{scheme}://{'...' if '?' in secret else re.split('[?#]', place)[0]}"


def _is_well_formed(url: str) -> bool:
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:  # its message may quote the password
        return False
    if parts.scheme not in SCHEMES or parts.fragment or "@" in parts.query:
        return False
    if parts.scheme == "unix":
        return bool(parts.path)
    return bool(parts.hostname and port != 0 and re.fullmatch(r"(/\d*)?", parts.path))


class RedisStore(Store):
    """What `store="redis://host:port/0"` makes. Ranks on many machines can share it.

    Args:
        url: `redis://`, `rediss://` or `unix://`, with any options that redis-py takes in a URL.
        retry_seconds: How long a lost connection is retried before the call fails.
    """

    def __init__(self, url: str, *, retry_seconds: float = 30.0) -> None:
        if not isinstance(url, str):
            raise TypeError(f"The store's URL must be a string, not {type(url).__name__}.")
        if not _is_well_formed(url):
            shown = f" {public_name(url)}" if "://" in url else ""
            raise ValueError(
                f"The store's URL{shown} is not of the form redis://[user:password@]host[:port]"
                "[/database number]. Percent-encode any of / ? # @ in a password."
            )
        if not isinstance(retry_seconds, int | float) or not retry_seconds >= 0:
            raise ValueError(f"retry_seconds must be 0 or more, not {retry_seconds!r}.")
        self._url, self._retry_seconds = url, retry_seconds
        self._client: Any = None  # its pool of connections is safe across threads and forks

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_client": None}

    def __str__(self) -> str:
        return public_name(self._url)

    def read(self, table: str, keys: Sequence[bytes]) -> list[bytes | None]:
        values = []
        for start in range(0, len(keys), _FIELDS_PER_COMMAND):
            fields = keys[start : start + _FIELDS_PER_COMMAND]
            values += self._call(partial(self._redis().hmget, NAMESPACE + table, fields))
        return values

    def write(self, table: str, values: Mapping[bytes, bytes]) -> None:
        items = iter(values.items())
        while fields := dict(islice(items, _FIELDS_PER_COMMAND)):
            self._call(partial(self._redis().hset, NAMESPACE + table, mapping=fields))

    def scan(self, table: str) -> Iterator[tuple[bytes, bytes]]:
        # HSCAN repeats fields only if the hash shrinks, and none is ever deleted.
        run, cursor = self._info("server").get("run_id"), 0
        while True:
            step = partial(
                self._redis().hscan, NAMESPACE + table, cursor, None, _FIELDS_PER_COMMAND
            )
            cursor, values = self._call(step)
            if self._info("server").get("run_id") != run:  # a cursor means nothing to a new server
                raise StoreError(f"The store {self} restarted during a scan. Try again.")
            yield from values.items()
            if not cursor:
                return

    def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            client.connection_pool.disconnect()

    def _identity(self) -> Hashable:
        options = self._redis().connection_pool.connection_kwargs
        place = options.get("path") or (options["host"], options.get("port", 6379))
        return place, int(options.get("db", 0))

    def _place(self) -> str:
        """The same for all clients of one database, by whatever name they reach its server."""
        database = int(self._redis().connection_pool.connection_kwargs.get("db", 0))
        return f"Redis database {database} of server {self._info('server').get('run_id', '?')[:8]}"

    def _tables(self) -> list[str]:
        """The names of the tables that the database holds."""
        names = self._call(lambda: set(self._redis().scan_iter(f"{NAMESPACE}*", 1000, "hash")))
        return sorted(name.decode().removeprefix(NAMESPACE) for name in names)

    def _count(self, table: str) -> int:
        """The number of a table's keys."""
        return self._call(partial(self._redis().hlen, NAMESPACE + table))

    def _check(self) -> None:
        memory = self._info("memory")
        policy = str(memory.get("maxmemory_policy"))
        if memory.get("maxmemory") and policy.startswith("allkeys"):
            raise StoreError(
                f"The store {self} has maxmemory-policy {policy}, so it would delete rows when it "
                "is full. Configure it with maxmemory-policy noeviction."
            )

    def _info(self, section: str) -> dict[str, Any]:
        try:
            return self._call(partial(self._redis().info, section))
        except client_library("redis").ResponseError:  # this user may not ask
            return {}

    def _redis(self) -> Any:
        if self._client is None:
            redis = client_library("redis")
            client = redis.Redis.from_url(
                self._url,
                socket_timeout=_SOCKET_SECONDS,
                socket_connect_timeout=_SOCKET_SECONDS,
                retry=redis.retry.Retry(redis.backoff.NoBackoff(), 0),
            )
            client.connection_pool.connection_kwargs["decode_responses"] = False
            self._client = client
        return self._client

    def _call(self, command: Callable[[], T]) -> T:
        """Retry for a time: redis-py's own retries are counted, whatever each of them takes."""
        redis = client_library("redis")
        backoff = redis.backoff.EqualJitterBackoff(_LONGEST_PAUSE, _FIRST_PAUSE)
        deadline, attempts = None, count()
        while True:
            try:
                return command()
            except (redis.AuthenticationError, redis.exceptions.AuthorizationError):
                raise
            except (redis.ConnectionError, redis.TimeoutError):  # or it is still loading its data
                deadline = deadline or time.monotonic() + self._retry_seconds
                if time.monotonic() >= deadline:
                    raise
                time.sleep(backoff.compute(min(next(attempts), 16)))
