"""Sends batches of commands to Redis, and retries them through restarts and failovers."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, TypeVar

from .base import client_library
from .shelter import sheltered

T = TypeVar("T")
Command = tuple[bytes, bytes, Sequence[bytes]]  # a verb, a Redis key, and the other arguments

_SOCKET_SECONDS = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


def passing_errors() -> tuple[type[Exception], ...]:
    """Those of a server that is restarting, loading its data or failing over."""
    redis = client_library("redis")
    return redis.ConnectionError, redis.TimeoutError, redis.ReadOnlyError


def _packed(commands: Sequence[Command]) -> bytes:
    """In Redis's protocol. redis-py's pipeline takes 20 microseconds for each command."""
    parts = []
    for verb, key, rest in commands:
        words = (verb, key, *rest)
        parts.append(b"*%d\r\n" % len(words))
        parts += [b"$%d\r\n%b\r\n" % (len(word), word) for word in words]
    return b"".join(parts)


class Client:
    """Its pool of connections is safe across threads and forks."""

    def __init__(self, url: str, retry_seconds: float) -> None:
        redis = client_library("redis")
        self.redis = redis.Redis.from_url(
            url,
            socket_timeout=_SOCKET_SECONDS,
            socket_connect_timeout=_SOCKET_SECONDS,
            retry=redis.retry.Retry(redis.backoff.NoBackoff(), 0),
        )
        self.pool, self._retry_seconds = self.redis.connection_pool, retry_seconds
        self.pool.connection_kwargs["decode_responses"] = False

    def run(self, commands: Sequence[Command]) -> list[Any]:
        """The answers to `commands`, which must be safe to repeat."""
        return self.retrying(lambda: self.run_once(commands))

    def run_if_allowed(self, commands: Sequence[Command]) -> bool:
        """Run `commands`, unless this user may not."""
        with suppress(client_library("redis").exceptions.NoPermissionError):
            self.run(commands)
            return True
        return False

    @sheltered
    def run_once(self, commands: Sequence[Command]) -> list[Any]:
        """The answers to `commands`, in one round trip."""
        try:
            connection = self.pool.get_connection()
        except TypeError:  # redis-py before 5.3 wants a command's name
            connection = self.pool.get_connection("PING")
        try:
            connection.send_packed_command([_packed(commands)])
            return [connection.read_response() for _ in commands]
        except BaseException:
            connection.disconnect()  # other answers may be on their way
            raise
        finally:
            self.pool.release(connection)

    def info(self, section: str) -> dict[str, Any]:
        with suppress(client_library("redis").ResponseError):  # this user may not ask
            return self.retrying(lambda: self.redis.info(section))
        return {}

    @sheltered
    def retrying(self, call: Callable[[], T]) -> T:
        """Retry for a time: redis-py's own retries are counted, whatever each of them takes."""
        redis, deadline, attempts = client_library("redis"), None, count()
        while True:
            try:
                return call()
            except (redis.AuthenticationError, redis.exceptions.AuthorizationError):
                raise
            except passing_errors():
                # After a failover, open connections still lead to the server that was demoted.
                self.pool.disconnect(inuse_connections=False)
                deadline = deadline or time.monotonic() + self._retry_seconds
                if time.monotonic() >= deadline:
                    raise
                backoff = redis.backoff.EqualJitterBackoff(_LONGEST_PAUSE, _FIRST_PAUSE)
                time.sleep(backoff.compute(min(next(attempts), 16)))
            except redis.ResponseError as error:
                # A server that lacks HELLO or AUTH quotes their arguments, which are the password.
                error.args = (str(error).partition(", with args")[0],)
                raise
