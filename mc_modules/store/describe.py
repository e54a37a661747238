"""Says what a store holds, without PyTorch and without changing it."""

import os
from contextlib import closing
from typing import Any

from .base import reporting
from .header import FORMAT_VERSION, HEADER_KEYS, parse_header, states_in_words
from .lmdb_store import looking_at
from .locations import is_url
from .redis_store import RedisStore


def describe(path: str) -> dict | None:
    """A JSON-ready outline of the store in a folder or at a URL; None if there is none.

    Raises StoreError if it cannot be reached or read.
    """
    path = os.fspath(path)
    if is_url(path):
        with closing(RedisStore(path, retry_seconds=0)) as store, reporting(store, "read"):
            return _outline(store, str(store))
    with reporting(path, "read"), looking_at(path) as environment:
        return None if environment is None else _outline(environment, path)


def _outline(source: Any, name: str) -> dict | None:
    names, tables = source._tables(), {}
    for table in names:
        values = source.read(table, HEADER_KEYS)
        header = parse_header(values[0], values[1], f"Table '{table}': the store {name}")
        if header is not None:
            tables[table] = {
                "occupancy": source._count(table) - sum(value is not None for value in values),
                "dim": header.embedding_dim,
                "dtype": header.dtype,
                "optimizer_state": states_in_words(header.states),
            }
    return {"kind": "store", "format_version": FORMAT_VERSION, "tables": tables} if names else None
