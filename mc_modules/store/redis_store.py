"""A store in Redis. A table is one hash for its notes, and up to 64 for its ids.

Ids are spread over those by their partition in a map of 64, so a rank scans only the hashes that
its own partitions meet. Format version 1 kept the ids beside the notes. Those are still found
there, and each moves when it is next written.

One more hash counts the ids, so that lost ones show. It is raised after a write and lowered before
a delete, so a failure can only leave it too low.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, compress, islice, pairwise
from typing import Any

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
from .keys import KEY_BYTES, Rows, Share, ids_of, partitions_of, without_notes
from .redis_client import Client, Command, passing_errors
from .shelter import sheltered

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

    @sheltered
    def read(self, table: str, keys: Sequence[bytes]) -> list[bytes | None]:
        parts = (RedisDriver(self).read(table, part) for part in _batched(keys, _KEYS_PER_TRIP))
        return list(chain.from_iterable(parts))

    @sheltered
    def write(self, table: str, values: Mapping[bytes, bytes]) -> None:
        for part in _batched(values, _KEYS_PER_TRIP):
            RedisDriver(self).set(table, part, values)

    @sheltered
    def delete(self, table: str, keys: Sequence[bytes]) -> None:
        for part in _batched(keys, _KEYS_PER_TRIP):
            RedisDriver(self).unset(table, part)

    def scan(self, table: str) -> Iterator[tuple[bytes, bytes]]:
        return RedisDriver(self).scan_all(table)

    @sheltered
    def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            client.pool.disconnect()


def _batched(keys: Iterable[bytes], size: int) -> Iterator[list[bytes]]:
    rest = iter(keys)
    while part := list(islice(rest, size)):
        yield part


class _Names:
    """Those of a table's hashes. No table has a dot in its own."""

    def __init__(self, table: str) -> None:
        self.notes = (NAMESPACE + table).encode()
        self.count = self.notes + b".count"
        self.ids = [b"%b.%02x" % (self.notes, number) for number in range(_HASHES)]
        self.look_for_old_ids: Command = b"HSCAN", self.notes, (b"0", b"COUNT", b"32")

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
    return [(verb, name, keys) for name, keys in groups]


def _paired(groups: Iterable[Group], answers: Iterable[list[Any]]) -> Iterator[tuple[bytes, Any]]:
    keys = chain.from_iterable(keys for _, keys in groups)
    return zip(keys, chain.from_iterable(answers), strict=True)


def _of_ids(groups: Sequence[Group], counts: Sequence[int]) -> int:
    """The sum of the `counts` of those groups that hold ids."""
    return sum(n for (_, keys), n in zip(groups, counts, strict=True) if len(keys[0]) == KEY_BYTES)


def _may_have_old_ids(answer: tuple[bytes, list[bytes]]) -> bool:
    cursor, items = answer
    return cursor != b"0" or KEY_BYTES in map(len, items[::2])


class _Seen:
    """The keys that a scan has given, at 8 bytes for an id: HSCAN may repeat one."""

    def __init__(self) -> None:
        self._notes: set[bytes] = set()
        self._runs: list[np.ndarray] = []  # each is sorted, and longer than the next

    def new_among(self, rows: Rows) -> Rows:
        of_ids = without_notes(rows)
        notes = {key: rows[key] for key in rows.keys() - of_ids.keys() - self._notes}
        self._notes.update(notes)
        ids, is_new = ids_of(of_ids), np.ones(len(of_ids), bool)
        for run in self._runs:
            is_new &= run[np.minimum(run.searchsorted(ids), len(run) - 1)] != ids
        if len(run := ids[is_new]):
            while self._runs and len(self._runs[-1]) <= 2 * len(run):
                run = np.concatenate([self._runs.pop(), run])
            self._runs.append(np.sort(run))
        return notes | dict(compress(of_ids.items(), is_new.tolist()))


@driver_of.register(RedisStore)
class RedisDriver(Driver):
    """The commands behind a `RedisStore`."""

    store: RedisStore

    @property
    def client(self) -> Client:
        store = self.store
        if store._client is None:
            store._client = Client(with_secrets(store._url), store._retry_seconds)
        return store._client

    def place(self) -> str:
        """The same for all clients of one database, by whatever name they reach its server."""
        database = int(self.client.pool.connection_kwargs.get("db", 0))
        return f"Redis database {database} of server {(self._run_id() or '?')[:8]}"

    def identity(self) -> Hashable:
        options = self.client.pool.connection_kwargs
        place = options.get("path") or (options["host"], options.get("port", 6379))
        return place, int(options.get("db", 0))

    def check(self) -> None:
        memory = self.client.info("memory")
        policy = str(memory.get("maxmemory_policy"))
        if memory.get("maxmemory") and policy.startswith("allkeys"):
            raise StoreError(
                f"The store {self.store} has maxmemory-policy {policy}, so it would delete rows "
                "when it is full. Configure it with maxmemory-policy noeviction."
            )

    def can_delete(self) -> bool:
        harmless = b"HDEL", NAMESPACE.encode(), [b"nothing"]
        return super().can_delete() and self.client.run_if_allowed([harmless])

    def items(self, table: str, share: Share) -> Iterator[tuple[bytes, bytes]]:
        if type(self.store).scan is not RedisStore.scan:
            return super().items(table, share)
        return self._walk(table, share.among(_HASHES))

    def clear(self, table: str, notes: Sequence[bytes]) -> None:
        if type(self.store) is RedisStore:  # a subclass may keep its rows in another way
            self.client.run_if_allowed([(b"UNLINK", _names(table).count, _names(table).ids)])
        super().clear(table, notes)

    def tables(self) -> list[str]:
        """The names of the tables that the database holds."""
        scan = self.client.redis.scan_iter
        found = self.client.retrying(lambda: set(scan(f"{NAMESPACE}*", 1000, "hash")))
        return sorted({name.decode().removeprefix(NAMESPACE).partition(".")[0] for name in found})

    def count(self, table: str) -> int:
        """The number of a table's keys."""
        names = _names(table)
        return sum(self.client.run([(b"HLEN", name, ()) for name in (names.notes, *names.ids)]))

    def missing(self, table: str) -> int:
        """At least how many ids have left a table other than by `delete` or `clear`."""
        names = _names(table)
        lengths: list[Command] = [(b"HLEN", name, ()) for name in names.ids]
        (due,), *held = self.client.run([(b"HMGET", names.count, [b"ids"]), *lengths])
        return max(int(due or 0) - sum(held), 0)

    def read(self, table: str, keys: Sequence[bytes]) -> list[bytes | None]:
        names = _names(table)
        groups = names.groups(keys)
        old, *answers = self.client.run([names.look_for_old_ids, *_commands(b"HMGET", groups)])
        found = dict(_paired(groups, answers))
        if _may_have_old_ids(old):
            missing = [k for k, value in found.items() if value is None and len(k) == KEY_BYTES]
            # The new place is asked again, and last, since an id may be moving there.
            groups = names.beside_notes(missing) + names.groups(missing)
            pairs = _paired(groups, self.client.run(_commands(b"HMGET", groups)))
            found.update((key, value) for key, value in pairs if value is not None)
        return list(map(found.get, keys))

    def set(self, table: str, keys: Sequence[bytes], values: Mapping[bytes, bytes]) -> None:
        names = _names(table)
        groups = names.groups(keys)
        commands: list[Command] = [
            (b"HSET", name, [word for key in own for word in (key, values[key])])
            for name, own in groups
        ]
        old, *added = self.client.run([names.look_for_old_ids, *commands])
        self._raise_count(names, _of_ids(groups, added))
        if _may_have_old_ids(old):  # if they must stay, the new ones hide them
            moved = names.beside_notes(key for key in keys if len(key) == KEY_BYTES)
            self.client.run_if_allowed(_commands(b"HDEL", moved))

    def unset(self, table: str, keys: Sequence[bytes]) -> None:
        names = _names(table)
        old, groups = names.beside_notes(keys), names.groups(keys)
        commands = _commands(b"HDEL", old + groups)
        self.client.run_if_allowed([(b"HINCRBY", names.count, (b"ids", b"%d" % -len(keys)))])
        try:  # a second try would not know how many the first had deleted
            deleted = self.client.run_once(commands)[len(old) :]
        except passing_errors():
            self.client.run(commands)
        else:
            self._raise_count(names, len(keys) - _of_ids(groups, deleted))

    def _raise_count(self, names: _Names, added: int) -> None:
        if added:
            with suppress(client_library("redis").RedisError):  # a second try might count twice
                self.client.run_once([(b"HINCRBY", names.count, (b"ids", b"%d" % added))])

    def scan_all(self, table: str) -> Iterator[tuple[bytes, bytes]]:
        return self._walk(table, range(_HASHES))

    def _walk(self, table: str, numbers: range) -> Iterator[tuple[bytes, bytes]]:
        """The items beside a table's notes, and then those of the hashes with these `numbers`."""
        names, run, seen, has_old_ids = _names(table), self._run_id(), _Seen(), False
        for rows in self._walk_hash(names.notes, run, seen):
            if old := list(without_notes(rows)):
                has_old_ids = True
                latest = rows | dict(zip(old, self.read(table, old), strict=True))
                rows = {key: value for key, value in latest.items() if value is not None}
            yield from rows.items()
        for number in numbers:
            for rows in self._walk_hash(names.ids[number], run, seen if has_old_ids else _Seen()):
                yield from rows.items()
        self._refuse_if_restarted(run)

    def _walk_hash(self, name: bytes, run: str | None, seen: _Seen) -> Iterator[Rows]:
        cursor, size = b"0", b"%d" % _FIELDS_PER_COMMAND
        while True:
            ((cursor, items),) = self.client.run([(b"HSCAN", name, (cursor, b"COUNT", size))])
            if items:
                yield seen.new_among(dict(zip(items[::2], items[1::2], strict=True)))
            if cursor == b"0":
                return
            self._refuse_if_restarted(run)

    def _run_id(self) -> str | None:
        run = self.client.info("server").get("run_id")
        return None if run is None else str(run)

    def _refuse_if_restarted(self, run: str | None) -> None:
        if self._run_id() != run:  # a cursor means nothing to a new server
            raise StoreError(f"The store {self.store} restarted during a scan. Try again.")
