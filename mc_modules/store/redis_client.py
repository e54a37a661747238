"""Sends batches of commands to Redis, and retries them through restarts and failovers."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, TypeVar

from .base import client_library

T = TypeVar("T")
Command = Sequence[bytes]

_SOCKET_SECONDS = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


def _will_pass(error: Exception) -> bool:
    """Whether it is that of a server that is restarting, loading its data or failing over."""
    errors = client_library("redis").exceptions
    if isinstance(error, errors.AuthenticationError | errors.AuthorizationError):
        return False
    if isinstance(error, errors.ResponseError) and str(error).startswith(("NOREPLICAS", "BUSY ")):
        return True
    kinds = errors.ConnectionError, errors.TimeoutError, errors.ReadOnlyError
    return isinstance(error, (*kinds, errors.MasterDownError))


def _packed(commands: Sequence[Command]) -> bytes:
    """In Redis's protocol. redis-py's pipeline takes 20 microseconds for each command."""
    parts = []
    for words in commands:
        parts.append(b"*%d\r\n" % len(words))
        parts += [b"$%d\r\n%b\r\n" % (len(word), word) for word in words]
    return b"".join(parts)


class Client:
    """One connection of one process. A pool would reconnect unseen, maybe to older data."""

    def __init__(self, url: str, retry_seconds: float) -> None:
        redis = client_library("redis")
        pool = redis.ConnectionPool.from_url(
            url,
            socket_timeout=_SOCKET_SECONDS,
            socket_connect_timeout=_SOCKET_SECONDS,
            retry=redis.retry.Retry(redis.backoff.NoBackoff(), 0),
        )
        options = pool.connection_kwargs
        options["decode_responses"] = False
        self.address = options.get("path") or (options.get("host"), options.get("port", 6379))
        self.database, self.connection = int(options.get("db", 0)), pool.make_connection()
        self.process, self._retry_seconds = os.getpid(), retry_seconds
        self._turn, self._is_retrying = threading.RLock(), False

    def run(self, commands: Sequence[Command]) -> list[Any]:
        """The replies to `commands`, in one round trip. They must be safe to repeat."""
        return self.retrying(lambda: self._run_once(commands)) if commands else []

    def run_if_allowed(self, commands: Sequence[Command]) -> list[Any] | None:
        """None if this user may not."""
        with suppress(client_library("redis").exceptions.NoPermissionError):
            return self.run(commands)
        return None

    def info(self, section: bytes) -> dict[str, str]:
        """Empty if this user may not ask."""
        with suppress(client_library("redis").ResponseError):
            lines = self.run([(b"INFO", section)])[0].decode(errors="replace").splitlines()
            return dict(line.split(":", 1) for line in lines if ":" in line)
        return {}

    def run_id(self) -> str:
        """It changes when the server restarts."""
        return self.info(b"server").get("run_id", "?")

    def retrying(self, call: Callable[[], T], patient: bool = True) -> T:
        """Repeat all of the outermost `call` for a time, on new connections."""
        with self._turn:
            if self._is_retrying:
                return call()
            try:
                self._is_retrying = True
                return self._repeat(call, self._retry_seconds if patient else 0.0)
            finally:
                self._is_retrying = False

    def _repeat(self, call: Callable[[], T], seconds: float) -> T:
        deadline, attempts = None, count()
        while True:
            try:
                return call()
            except Exception as error:
                if not _will_pass(error):
                    raise
                # After a failover, the connection still leads to the server that was demoted.
                self.connection.disconnect()
                deadline = deadline or time.monotonic() + seconds
                # The first failure can be that of a connection that was dropped while idle.
                if (attempt := next(attempts)) and time.monotonic() >= deadline:
                    raise
            backoff = client_library("redis").backoff.EqualJitterBackoff
            time.sleep(backoff(_LONGEST_PAUSE, _FIRST_PAUSE).compute(min(attempt, 16)))

    def _run_once(self, commands: Sequence[Command]) -> list[Any]:
        refusal, replies, errors = client_library("redis").ResponseError, [], []
        try:
            self.connection.send_packed_command([_packed(commands)], check_health=False)
            for _ in commands:
                try:
                    replies.append(self.connection.read_response())
                except refusal as error:
                    errors.append(error)
        except BaseException as error:
            self.connection.disconnect()  # other replies may be on their way
            if isinstance(error, refusal):
                # A server that lacks HELLO or AUTH quotes their arguments, which are the password.
                error.args = (str(error).partition(", with args")[0],)
            raise
        if errors:
            raise errors[0]
        return replies
