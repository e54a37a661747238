"""A store in Redis. A table is one hash for its metadata, and up to 64 for its ids.

Ids are spread over those by their partition in a map of 64, so a rank scans only the hashes that
its own partitions meet. Format version 1 kept the ids beside the metadata. While the header says
that there may be such ids they are found there too, and each moves when it is next written.
"""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, pairwise
from typing import TypeVar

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
from .base import NAMESPACE, Store, StoreError, client_library, reporting
from .drivers import Driver
from .header import FORMAT_KEY, may_have_version_1
from .keys import KEY_BYTES, Items, PartitionRange, ids_of, partitions_of, pieces, without_metadata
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

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_url": for_pickle(self._url), "_client": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._url = remember(self._url.strip("\r\n"))

    def __str__(self) -> str:
        return shown(self._url).replace("***@", "").partition("?")[0]

    def read(self, table: str, keys: Sequence[bytes]) -> list[bytes | None]:
        client, hashes = _client(self), _hashes(table)
        trips = (_read(client, hashes, some) for some in pieces(list(keys), _KEYS_PER_TRIP))
        return list(chain.from_iterable(trips))

    def write(self, table: str, values: Mapping[bytes, bytes]) -> int:
        client, hashes, added = _client(self), _hashes(table), 0
        for keys in pieces(list(values), _KEYS_PER_TRIP):
            commands: list[Command] = [
                [b"HSET", name, *[word for key in own for word in (key, values[key])]]
                for name, own in reversed(hashes.groups(keys))  # metadata vouches for earlier rows
            ]
            (format_,), *counts = client.run([hashes.get_format, *commands])
            added += sum(counts)
            if may_have_version_1(format_):  # if they must stay, the new ones hide them
                moved = hashes.beside_metadata([key for key in keys if len(key) == KEY_BYTES])
                client.run_if_allowed(_commands(b"HDEL", moved))
        return added

    def delete(self, table: str, keys: Sequence[bytes]) -> None:
        hashes = _hashes(table)
        for some in pieces(list(keys), _KEYS_PER_TRIP):
            groups = hashes.beside_metadata(some) + hashes.groups(some)
            _client(self).run(_commands(b"HDEL", groups))

    def scan(self, table: str) -> Iterator[tuple[bytes, bytes]]:
        return _scan(self, _hashes(table), range(_HASHES))

    def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            client.connection.disconnect()


def _client(store: RedisStore) -> Client:
    if store._client is None or store._client.process != os.getpid():
        store._client = Client(with_secrets(store._url), store._retry_seconds)
    return store._client


class _Hashes:
    """The names of a table's hashes. No table has a dot in its own."""

    def __init__(self, table: str) -> None:
        self.metadata = (NAMESPACE + table).encode()
        self.ids = [b"%b.%02x" % (self.metadata, number) for number in range(_HASHES)]
        self.get_format: Command = b"HMGET", self.metadata, FORMAT_KEY

    def beside_metadata(self, keys: list[bytes]) -> list[Group]:
        return [(self.metadata, some) for some in pieces(keys, _FIELDS_PER_COMMAND)]

    def groups(self, keys: Sequence[bytes]) -> list[Group]:
        """`keys` by the hash that they belong in, the metadata keys first."""
        groups = self.beside_metadata([key for key in keys if len(key) != KEY_BYTES])
        if id_keys := [key for key in keys if len(key) == KEY_BYTES]:
            numbers = partitions_of(ids_of(id_keys), _HASHES).astype(np.uint8)
            ordered = list(map(id_keys.__getitem__, numbers.argsort(kind="stable").tolist()))
            ends = np.bincount(numbers).cumsum().tolist()
            for name, (start, stop) in zip(self.ids, pairwise([0, *ends]), strict=False):
                groups += [(name, own) for own in pieces(ordered[start:stop], _FIELDS_PER_COMMAND)]
        return groups


_hashes = lru_cache(maxsize=1024)(_Hashes)


def _commands(verb: bytes, groups: Iterable[Group]) -> list[Command]:
    return [(verb, name, *keys) for name, keys in groups]


def _found(groups: Iterable[Group], replies: Iterable[list[bytes | None]]) -> Items:
    keys = chain.from_iterable(keys for _, keys in groups)
    pairs = zip(keys, chain.from_iterable(replies), strict=True)
    return {key: value for key, value in pairs if value is not None}


def _read(client: Client, hashes: _Hashes, keys: Sequence[bytes]) -> list[bytes | None]:
    groups = hashes.groups(keys)
    (format_,), *replies = client.run([hashes.get_format, *_commands(b"HMGET", groups)])
    found = _found(groups, replies)
    if may_have_version_1(format_):
        missing = [key for key in keys if key not in found and len(key) == KEY_BYTES]
        # The new place is asked again, and last, since an id may be moving there.
        groups = hashes.beside_metadata(missing) + hashes.groups(missing)
        found |= _found(groups, client.run(_commands(b"HMGET", groups)))
    return list(map(found.get, keys))


def _scan(store: RedisStore, hashes: _Hashes, numbers: range) -> Iterator[tuple[bytes, bytes]]:
    """The items beside a table's metadata, and then those of the hashes with these `numbers`."""
    client, first = _client(store), set[bytes]()
    run_id, is_old = client.run_id(), may_have_version_1(*client.run([hashes.get_format])[0])
    for items in _scan_hash(store, hashes.metadata, run_id, first):
        yield from ((key, value) for key, value in items.items() if len(key) != KEY_BYTES)
        if is_old and (old := list(without_metadata(items))):  # which may have moved since
            latest = zip(old, _read(client, hashes, old), strict=True)
            yield from ((key, value) for key, value in latest if value is not None)
    for number in numbers:
        for items in _scan_hash(store, hashes.ids[number], run_id, first if is_old else set()):
            yield from items.items()
    _refuse_if_restarted(store, run_id)


def _scan_hash(store: RedisStore, name: bytes, run_id: str, seen: set[bytes]) -> Iterator[Items]:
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
        _refuse_if_restarted(store, run_id)


def _refuse_if_restarted(store: RedisStore, run_id: str) -> None:
    if _client(store).run_id() != run_id:  # a cursor means nothing to a new server
        raise StoreError(f"The store {store} restarted during a scan. Try again.")


def table_names(store: RedisStore) -> list[str]:
    """The names of the tables that a database holds."""
    options = b"MATCH", f"{NAMESPACE}*".encode(), b"COUNT", b"1000", b"TYPE", b"hash"
    cursor, names = None, set()
    while cursor != b"0":
        ((cursor, found),) = _client(store).run([(b"SCAN", cursor or b"0", *options)])
        names |= {name.decode().removeprefix(NAMESPACE).partition(".")[0] for name in found}
    return sorted(names)


class RedisDriver(Driver):
    store: RedisStore
    settling_seconds, built_in = 0.05, RedisStore

    def place(self) -> str:
        """The same for all clients of one database, by whatever name they reach its server."""
        client = _client(self.store)
        return f"Redis database {client.database} of server {client.run_id()[:8]}"

    def identity(self) -> Hashable:
        client = _client(self.store)
        return client.address, client.database

    def open(self) -> None:
        client, errors = _client(self.store), client_library("redis").exceptions
        settings = client.info(b"default")
        policy = settings.get("maxmemory_policy", "")
        if int(settings.get("maxmemory", 0)) and policy.startswith("allkeys"):
            raise StoreError(
                f"The store {self.store} has maxmemory-policy {policy}, so it would delete rows "
                "when it is full. Configure it with maxmemory-policy noeviction."
            )
        try:  # for a user who may not ask, a node sends some of these elsewhere
            client.run_if_allowed([(b"HMGET", name, b"") for name in _hashes("").ids])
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

    def attempt(self, action: str, work: Callable[[], T], patient: bool = True) -> T:
        with reporting(self.store, action):
            return _client(self.store).retrying(work, patient)

    def scan(self, share: PartitionRange) -> Iterable[tuple[bytes, bytes]]:
        if type(self.store).scan is not RedisStore.scan:
            return super().scan(share)
        return _scan(self.store, _hashes(self.table), share.among(_HASHES))

    def can_delete(self) -> bool:
        harmless = b"HDEL", NAMESPACE.encode(), b"nothing"
        return super().can_delete() and _client(self.store).run_if_allowed([harmless]) is not None

    def clear(self, share: PartitionRange) -> None:
        if self._is_built_in:
            hashes, client = _hashes(self.table), _client(self.store)
            client.run_if_allowed([(b"UNLINK", name) for name in hashes.ids])
            for items in _scan_hash(self.store, hashes.metadata, client.run_id(), set()):
                old = hashes.beside_metadata(list(without_metadata(items)))
                client.run_if_allowed(_commands(b"HDEL", old))
        super().clear(share)

    def count(self) -> int | None:
        hashes = _hashes(self.table)
        commands = [hashes.get_format, *((b"HLEN", name) for name in hashes.ids)]
        replies = _client(self.store).run_if_allowed(commands)
        if replies is None or not self._is_built_in or may_have_version_1(*replies[0]):
            return None
        return sum(replies[1:])

    def count_of_version_2(self) -> int:
        command = b"HMGET", _hashes(self.table).metadata + b".count", b"ids"
        ((count,),) = _client(self.store).run([command])
        return max(int(count or 0), 0) if self._is_built_in else 0
