"""A store in Redis. A table is one hash for its notes, and up to 64 for its ids.

Ids are spread over those by their partition in a map of 64, so a rank scans only the hashes that
its own partitions meet. Format version 1 kept the ids beside the notes. While the header says that
there may be such ids they are found there too, and each moves when it is next written.
"""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice, pairwise
from typing import Any, TypeVar

import numpy as np

from ..files.locations import (
    FOLDER_HINT,
    for_pickle,
    is_redis,
    is_url,
    is_well_formed,
    remember,
    shown,
    with_secrets,
)
from .base import NAMESPACE, Store, StoreError, client_library
from .drivers import Driver, driver_of
from .header import FORMAT_KEY, may_have_version_1
from .keys import KEY_BYTES, Items, Share, ids_of, partitions_of, without_notes
from .redis_client import Client, Command

T = TypeVar("T")
Group = tuple[bytes, list[bytes]]  # the name of a hash, and as many of its keys as a command takes

_HASHES = 64
_FIELDS_PER_COMMAND = 2048  # the server answers nobody else during a command
_KEYS_PER_TRIP = 1 << 15


class RedisStore(Store):
    """What `store="redis://host:port/0"` makes. Ranks on many machines can share it.

    Args:
        url: `redis://`, `rediss://` or `unix://`, with any options that redis-py takes in a URL.
        retry_seconds: How long a lost connection or a failover is retried before the call fails.
    """

    def __init__(self, url: str, *, retry_seconds: float = 30.0) -> None:
        if not isinstance(url, str):
            raise TypeError(f"The store's URL must be a string, not {type(url).__name__}.")
        url = url.rstrip("\r\n")  # as redis-py does
        if not (is_redis(url) and is_well_formed(url)):
            raise ValueError(
                f"The store's URL {shown(url) if is_url(url) else '***'} is not of the form "
                "redis://[user:password@]host[:port][/database number]. Pass it as a string, with "
                "no blanks or quotes around it, and percent-encode any of / ? # @ [ ] in a "
                f"password. Any other store is on a local disk. {FOLDER_HINT}"
            )
        if not isinstance(retry_seconds, int | float) or not retry_seconds >= 0:
            raise ValueError(f"retry_seconds must be 0 or more, not {retry_seconds!r}.")
        self._url, self._retry_seconds = remember(url), retry_seconds
        self._client: Client | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_url": for_pickle(self._url), "_client": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _url=remember(state["_url"].strip("\r\n")))

    def __str__(self) -> str:
        return shown(self._url).replace("***@", "").partition("?")[0]

    def read(self, table: str, keys: Sequence[bytes]) -> list[bytes | None]:
        parts = (_read(_client(self), _names(table), own) for own in _batched(keys, _KEYS_PER_TRIP))
        return list(chain.from_iterable(parts))

    def write(self, table: str, values: Mapping[bytes, bytes]) -> int:
        client, names, added = _client(self), _names(table), 0
        for keys in _batched(values, _KEYS_PER_TRIP):
            commands: list[Command] = [
                [b"HSET", name, *[word for key in own for word in (key, values[key])]]
                for name, own in reversed(names.groups(keys))  # a note vouches for what came before
            ]
            (format_,), *counts = client.run([names.get_format, *commands])
            added += sum(counts)
            if may_have_version_1(format_):  # if they must stay, the new ones hide them
                moved = names.beside_notes(key for key in keys if len(key) == KEY_BYTES)
                client.run_if_allowed(_commands(b"HDEL", moved))
        return added

    def delete(self, table: str, keys: Sequence[bytes]) -> None:
        names = _names(table)
        for part in _batched(keys, _KEYS_PER_TRIP):
            _client(self).run(_commands(b"HDEL", names.beside_notes(part) + names.groups(part)))

    def scan(self, table: str) -> Iterator[tuple[bytes, bytes]]:
        return _scan(self, _names(table), range(_HASHES))

    def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            client.connection.disconnect()


def _client(store: RedisStore) -> Client:
    if store._client is None or store._client.process != os.getpid():
        store._client = Client(with_secrets(store._url), store._retry_seconds)
    return store._client


def _batched(keys: Iterable[bytes], size: int) -> Iterator[list[bytes]]:
    rest = iter(keys)
    while part := list(islice(rest, size)):
        yield part


class _Names:
    """Those of a table's hashes. No table has a dot in its own."""

    def __init__(self, table: str) -> None:
        self.notes = (NAMESPACE + table).encode()
        self.ids = [b"%b.%02x" % (self.notes, number) for number in range(_HASHES)]
        self.get_format: Command = b"HMGET", self.notes, FORMAT_KEY

    def beside_notes(self, keys: Iterable[bytes]) -> list[Group]:
        return [(self.notes, part) for part in _batched(keys, _FIELDS_PER_COMMAND)]

    def groups(self, keys: Sequence[bytes]) -> list[Group]:
        """`keys` by the hash that they belong in, the notes first."""
        groups = self.beside_notes(key for key in keys if len(key) != KEY_BYTES)
        if id_keys := [key for key in keys if len(key) == KEY_BYTES]:
            numbers = partitions_of(ids_of(id_keys), _HASHES).astype(np.uint8)
            ordered = list(map(id_keys.__getitem__, numbers.argsort(kind="stable").tolist()))
            ends = np.bincount(numbers).cumsum().tolist()
            groups += [
                (name, ordered[at : min(at + _FIELDS_PER_COMMAND, stop)])
                for name, (start, stop) in zip(self.ids, pairwise([0, *ends]), strict=False)
                for at in range(start, stop, _FIELDS_PER_COMMAND)
            ]
        return groups


_names = lru_cache(maxsize=1024)(_Names)


def _commands(verb: bytes, groups: Iterable[Group]) -> list[Command]:
    return [(verb, name, *keys) for name, keys in groups]


def _paired(groups: Iterable[Group], answers: Iterable[list[Any]]) -> Iterator[tuple[bytes, Any]]:
    keys = chain.from_iterable(keys for _, keys in groups)
    return zip(keys, chain.from_iterable(answers), strict=True)


def _read(client: Client, names: _Names, keys: Sequence[bytes]) -> list[bytes | None]:
    groups = names.groups(keys)
    (format_,), *answers = client.run([names.get_format, *_commands(b"HMGET", groups)])
    found = dict(_paired(groups, answers))
    if may_have_version_1(format_):
        missing = [key for key, value in found.items() if value is None and len(key) == KEY_BYTES]
        # The new place is asked again, and last, since an id may be moving there.
        groups = names.beside_notes(missing) + names.groups(missing)
        pairs = _paired(groups, client.run(_commands(b"HMGET", groups)))
        found.update((key, value) for key, value in pairs if value is not None)
    return list(map(found.get, keys))


def _scan(store: RedisStore, names: _Names, numbers: range) -> Iterator[tuple[bytes, bytes]]:
    """The items beside a table's notes, and then those of the hashes with these `numbers`."""
    client, first = _client(store), set[bytes]()
    run, is_old = _run_id(client), may_have_version_1(*client.run([names.get_format])[0])
    for items in _scan_hash(store, names.notes, run, first):
        old = list(without_notes(items))
        latest = _read(client, names, old) if is_old else [None] * len(old)
        items |= zip(old, latest, strict=True)  # type: ignore[arg-type]
        yield from (item for item in items.items() if item[1] is not None)
    for number in numbers:
        for items in _scan_hash(store, names.ids[number], run, first if is_old else set()):
            yield from items.items()
    _refuse_if_restarted(store, run)


def _scan_hash(store: RedisStore, name: bytes, run: str, seen: set[bytes]) -> Iterator[Items]:
    """HSCAN may repeat a key, so this leaves out those that have been `seen`."""
    cursor, size = b"0", b"%d" % _FIELDS_PER_COMMAND
    while True:
        ((cursor, words),) = _client(store).run([(b"HSCAN", name, cursor, b"COUNT", size)])
        items = dict(zip(words[::2], words[1::2], strict=True))
        for key in items.keys() & seen:
            del items[key]
        seen.update(items)
        yield items
        if cursor == b"0":
            return
        _refuse_if_restarted(store, run)


def _run_id(client: Client) -> str:
    return client.info(b"server").get("run_id", "?")


def _refuse_if_restarted(store: RedisStore, run: str) -> None:
    if _run_id(_client(store)) != run:  # a cursor means nothing to a new server
        raise StoreError(f"The store {store} restarted during a scan. Try again.")


@driver_of.register(RedisStore)
class RedisDriver(Driver):
    store: RedisStore
    settling_seconds = 0.05

    def __init__(self, store: RedisStore) -> None:
        super().__init__(store)
        self.is_plain = type(store) is RedisStore

    @property
    def client(self) -> Client:
        return _client(self.store)

    def place(self) -> str:
        """The same for all clients of one database, by whatever name they reach its server."""
        database = int(self.client.options.get("db", 0))
        return f"Redis database {database} of server {_run_id(self.client)[:8]}"

    def identity(self) -> Hashable:
        options = self.client.options
        place = options.get("path") or (options["host"], options.get("port", 6379))
        return place, int(options.get("db", 0))

    def check(self) -> None:
        settings, errors = self.client.info(b"default"), client_library("redis").exceptions
        policy = settings.get("maxmemory_policy", "")
        if int(settings.get("maxmemory", 0)) and policy.startswith("allkeys"):
            raise StoreError(
                f"The store {self.store} has maxmemory-policy {policy}, so it would delete rows "
                "when it is full. Configure it with maxmemory-policy noeviction."
            )
        try:  # for a user who may not ask, a node sends some of these elsewhere
            self.client.run_if_allowed([(b"HMGET", name, b"") for name in _names("").ids])
        except errors.ResponseError as error:
            kinds = errors.AskError, errors.ClusterDownError  # which redis-py 5 leaves as text
            if not (isinstance(error, kinds) or str(error).startswith(("MOVED", "CLUSTERDOWN"))):
                raise
            settings["cluster_enabled"] = "1"
        if settings.get("cluster_enabled") == "1":
            raise StoreError(
                f"The store {self.store} is a node of a Redis Cluster, which is not supported. "
                "Use a server with cluster-enabled no."
            )

    def retrying(self, call: Callable[[], T], patient: bool = True) -> T:
        return self.client.retrying(call, patient)

    def can_delete(self) -> bool:
        harmless = b"HDEL", NAMESPACE.encode(), b"nothing"
        return super().can_delete() and self.client.run_if_allowed([harmless]) is not None

    def count(self, table: str) -> int | None:
        names = _names(table)
        answers = self.client.run_if_allowed([names.get_format, *((b"HLEN", n) for n in names.ids)])
        if answers is None or not self.is_plain or may_have_version_1(*answers[0]):
            return None
        return sum(answers[1:])

    def count_of_version_2(self, table: str) -> int:
        ((count,),) = self.client.run([(b"HMGET", _names(table).notes + b".count", b"ids")])
        return max(int(count or 0), 0) if self.is_plain else 0

    def items(self, table: str, share: Share) -> Iterator[tuple[bytes, bytes]]:
        if type(self.store).scan is not RedisStore.scan:
            return super().items(table, share)
        return _scan(self.store, _names(table), share.among(_HASHES))

    def clear(self, table: str, share: Share) -> None:
        if self.is_plain:
            names, client = _names(table), self.client
            client.run_if_allowed([(b"UNLINK", name) for name in names.ids])
            for items in _scan_hash(self.store, names.notes, _run_id(client), set()):
                if old := names.beside_notes(without_notes(items)):
                    client.run_if_allowed(_commands(b"HDEL", old))
        super().clear(table, share)

    def tables(self) -> list[str]:
        """The names of the tables that the database holds."""
        options = b"MATCH", f"{NAMESPACE}*".encode(), b"COUNT", b"1000", b"TYPE", b"hash"
        cursor, names = None, set()
        while cursor != b"0":
            ((cursor, found),) = self.client.run([(b"SCAN", cursor or b"0", *options)])
            names |= {name.decode().removeprefix(NAMESPACE).partition(".")[0] for name in found}
        return sorted(names)
