"""Turns the `store` option into a store for each table, and finds each store's driver."""

import os
from collections.abc import Collection, Mapping

from ..files.locations import is_address, is_url, shown
from .base import Store
from .drivers import Driver
from .lmdb_store import LmdbDriver, LmdbStore
from .memory_store import MemoryDriver, MemoryStore
from .redis_store import RedisDriver, RedisStore

AnyStore = Store | MemoryStore
StoreLocation = str | os.PathLike[str] | AnyStore
StoreOption = StoreLocation | Mapping[str, StoreLocation | None] | None


def store_at(location: StoreLocation) -> AnyStore:
    """The store that a folder or a URL names. It is opened at first use."""
    if isinstance(location, AnyStore):
        return location
    if not isinstance(location, str | os.PathLike):
        raise TypeError(
            "store takes a folder, a redis:// URL, a mc_modules.store.MemoryStore() or a Store, or "
            f"a dict of those by table, not {type(location).__name__}."
        )
    text = os.fsdecode(location)
    return RedisStore(text) if is_url(text) or is_address(text) else LmdbStore(text)


def stores_by_table(option: StoreOption, managed: Collection[str]) -> dict[str, AnyStore]:
    """The store of each of the `managed` tables that has one."""
    if option is None:
        return {}
    if not isinstance(option, Mapping):
        return dict.fromkeys(managed, store_at(option))
    if unknown := [shown(str(name)) for name in option if name not in managed]:
        raise ValueError(f"store names {unknown}, but the managed tables are {list(managed)}.")
    return {name: store_at(place) for name, place in option.items() if place is not None}


def driver_of(store: AnyStore, table: str) -> Driver:
    if isinstance(store, MemoryStore):
        return MemoryDriver(store.metadata, table)
    if isinstance(store, LmdbStore):
        return LmdbDriver(store, table)
    if isinstance(store, RedisStore):
        return RedisDriver(store, table)
    return Driver(store, table)
