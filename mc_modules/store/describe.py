"""Says what a store holds and whether it is sound, without changing it."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import closing

from ..files.locations import is_redis, is_url
from ..legacy.old_stores import is_of_version_1
from .base import RESTORE, Store, StoreError, reporting
from .drivers import CHUNK_ROWS, Driver
from .header import (
    FORMAT_KEY,
    FORMAT_VERSION,
    HEADER_KEYS,
    Header,
    checked,
    from_checked_json,
    header_in,
    states_in_words,
)
from .io_thread import off_main_thread
from .keys import KEY_BYTES, PartitionRange, chunks_of, without_metadata
from .ledger import ENTRY_PREFIX, FIXED_KEYS, read_ledger
from .lmdb_environment import file_identity
from .lmdb_store import opened_to_read
from .locations import driver_of
from .redis_store import RedisStore, table_names


@off_main_thread
def describe(path: str, verify: bool = False) -> dict | None:
    """A JSON-ready outline of the store in a folder or at a URL; None if there is none.

    Raises StoreError if it cannot be reached or read, or if `verify` finds it damaged.
    """
    path = os.fspath(path)
    if is_url(path):
        if not is_redis(path):
            return None
        with closing(RedisStore(path, retry_seconds=0)) as server, reporting(server, "read"):
            return _outline(server, table_names(server), str(server), verify)
    if file_identity(path) is None:
        return None
    with reporting(path, "read"), opened_to_read(os.path.abspath(path)) as (store, environment):
        if verify and (finding := environment.damage(store.folder)):
            raise _damaged(f"The store {path}", finding)
        return _outline(store, environment.tables(), path, verify)


def _outline(store: Store, names: Sequence[str], shown: str, verify: bool) -> dict | None:
    if not names:
        return None
    tables, versions = {}, set()
    for table in names:
        driver, label = driver_of(store, table), f"Table '{table}': the store {shown}"
        header = header_in(driver.read(HEADER_KEYS), label)
        if (occupancy := driver.count()) is None:
            occupancy = sum(len(key) == KEY_BYTES for key, _ in driver.scan(PartitionRange()))
        if header is not None:
            versions.add(header.version)
            tables[table] = {
                "occupancy": occupancy,
                "dim": header.embedding_dim,
                "dtype": header.dtype,
                "optimizer_state": states_in_words(header.states),
            } | ({"half_restored": True} if header.is_restoring else {})
            if verify:
                _verify_header(driver, header, label)
                tables[table] |= _verify_rows(driver, header, label)
        elif verify and (occupancy or driver.read(FIXED_KEYS)):
            raise _damaged(label, "it has no header")
    version = max(versions, default=FORMAT_VERSION)
    return {"kind": "store", "format_version": version, "tables": tables}


def _verify_header(driver: Driver, header: Header, label: str) -> None:
    if header.is_restoring:
        raise _damaged(label, "it is half restored")
    if header.version > 1:
        name = from_checked_json(driver.read([FORMAT_KEY])[FORMAT_KEY])["table"]
        if name != driver.table:
            raise _damaged(label, f"it was written under the name '{name}'")


def _verify_rows(driver: Driver, header: Header, label: str) -> dict[str, int]:
    """Checks that each row is whole, and that none is missing unless a job is changing them."""
    before = read_ledger(driver)[1]
    counts, old, found = Counter[str](), 0, 0
    examples: list[int] = []
    for chunk in chunks_of(driver.scan(PartitionRange()), CHUNK_ROWS):
        items = without_metadata(chunk)
        others = chunk.keys() - items.keys() - set(FIXED_KEYS)
        sound, damaged = checked(items, header)
        counts["have a key that is no id"] += sum(
            not key.startswith(ENTRY_PREFIX) for key in others
        )
        counts["cannot be found by their ids"] += len(items) - len(driver.read(list(items)))
        counts["have a wrong checksum or length"] += len(damaged)
        found += len(damaged) + sum(len(ids) for ids, _ in sound)
        examples = examples or damaged[:1].tolist()
        if header.has_version_1:
            old += sum(is_of_version_1(len(value)) for value in items.values())
    if not read_ledger(driver)[1].has_changed_since(before):
        counts["are missing"] = max(before.rows - found, 0)
    else:
        del counts["cannot be found by their ids"]
    if findings := [f"{count:,} rows {what}" for what, count in counts.items() if count]:
        raise _damaged(label, ", ".join(findings) + "".join(f" (id {i} is one)" for i in examples))
    return {"rows_without_checksum": old} if old else {}


def _damaged(label: str, finding: str) -> StoreError:
    return StoreError(f"{label} is damaged: {finding}. {RESTORE}")
