"""Says what a store holds and whether it is sound, without changing it."""

import os
from collections import Counter
from contextlib import closing
from functools import partial
from itertools import islice

from ..files.locations import is_redis, is_url
from ..legacy.old_stores import is_of_version_1, upgraded
from .base import RESTORE, StoreError, reporting
from .drivers import CHUNK_ROWS, Driver
from .header import (
    FORMAT_KEY,
    FORMAT_VERSION,
    HEADER_KEYS,
    Header,
    decode_note,
    parse_header,
    states_in_words,
)
from .keys import Share, without_notes
from .ledger import FIXED_KEYS, PART_PREFIX, read_ledger
from .lmdb_file import file_identity
from .lmdb_store import LmdbDriver, looking_at
from .redis_store import RedisDriver, RedisStore
from .values import SEAL_BYTES, blocks_of, damaged_among
from .worker import off_main_thread


@off_main_thread
def describe(path: str, verify: bool = False) -> dict | None:
    """A JSON-ready outline of the store in a folder or at a URL; None if there is none.

    Raises StoreError if it cannot be reached or read, or if `verify` finds it damaged.
    """
    path = os.fspath(path)
    if is_url(path):
        if not is_redis(path):
            return None
        with closing(RedisStore(path, retry_seconds=0)) as store, reporting(store, "read"):
            return _outline(RedisDriver(store), str(store), verify)
    if file_identity(path) is None:
        return None
    with reporting(path, "read"), looking_at(os.path.abspath(path)) as driver:
        if verify and (finding := driver.damage()):
            raise _damaged(f"The store {path}", finding)
        return _outline(driver, path, verify)


def _outline(driver: LmdbDriver | RedisDriver, name: str, verify: bool) -> dict | None:
    names, tables, versions = driver.tables(), {}, set()
    for table in names:
        label, notes = f"Table '{table}': the store {name}", driver.read(table, HEADER_KEYS)
        header = parse_header(*map(notes.get, HEADER_KEYS), label)
        if (occupancy := driver.count(table)) is None:
            occupancy = sum(map(len, driver.scan(table, Share())))
        if header is not None:
            versions.add(header.version)
            tables[table] = {
                "occupancy": occupancy,
                "dim": header.embedding_dim,
                "dtype": header.dtype,
                "optimizer_state": states_in_words(header.states),
            } | ({"half_restored": True} if header.is_restoring else {})
            if verify:
                if header.is_restoring:
                    raise _damaged(label, "it is half restored")
                if header.version > 1 and (own := decode_note(notes[FORMAT_KEY])["table"]) != table:
                    raise _damaged(label, f"it was written under the name '{own}'")
                tables[table] |= _verify_rows(driver, table, header, label)
        elif verify and (occupancy or driver.read(table, FIXED_KEYS)):
            raise _damaged(label, "it has no header")
    if not names:
        return None
    return {
        "kind": "store",
        "format_version": max(versions, default=FORMAT_VERSION),
        "tables": tables,
    }


def _damaged(label: str, finding: str) -> StoreError:
    return StoreError(f"{label} is damaged: {finding}. {RESTORE}")


def _verify_rows(driver: Driver, table: str, header: Header, label: str) -> dict[str, int]:
    """Checks that each row is whole, and that none is missing unless a job is changing them."""
    ledger = partial(read_ledger, driver, table)
    before, items = ledger()[1], driver.items(table, Share())
    counts, old, found = Counter[str](), 0, 0
    examples: list[int] = []
    while chunk := dict(islice(items, CHUNK_ROWS)):
        rows = without_notes(chunk)
        others = chunk.keys() - rows.keys() - set(FIXED_KEYS)
        counts["have a key that is no id"] += sum(not key.startswith(PART_PREFIX) for key in others)
        counts["cannot be found by their ids"] += len(rows) - len(driver.read(table, list(rows)))
        for ids, values in blocks_of(rows):
            if header.has_version_1 and is_of_version_1(values):
                old, values = old + len(ids), upgraded(ids, values)
            fits = values.shape[1] in (SEAL_BYTES, *header.value_bytes())
            damaged = ids[damaged_among(ids, values)] if fits else ids
            counts["have a wrong checksum or length"] += len(damaged)
            found += len(ids) if values.shape[1] != SEAL_BYTES else 0
            examples = examples or damaged[:1].tolist()
    if not ledger()[1].has_changed_since(before):
        counts["are missing"] = max(before.rows - found, 0)
    else:
        del counts["cannot be found by their ids"]
    if findings := [f"{count:,} rows {what}" for what, count in counts.items() if count]:
        raise _damaged(label, ", ".join(findings) + "".join(f" (id {i} is one)" for i in examples))
    return {"rows_without_checksum": old} if old else {}
