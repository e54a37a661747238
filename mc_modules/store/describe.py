"""Says what a store holds and whether it is sound, without changing it."""

import importlib
import importlib.util
import os
from collections import Counter
from contextlib import closing
from itertools import islice
from typing import Any

from ..files.locations import is_redis, is_url
from ..legacy.store_v1 import of_version_1
from .base import StoreError, client_library, reporting
from .drivers import CHUNK_ROWS
from .header import (
    FORMAT_KEY,
    FORMAT_VERSION,
    HEADER_KEYS,
    Header,
    decode_note,
    parse_header,
    reading_notes,
    states_in_words,
)
from .keys import Rows, without_notes
from .lmdb_environment import Environment, looking_at
from .lmdb_file import file_identity
from .progress import NOTE_KEYS, PROGRESS_KEYS
from .redis_store import RedisDriver, RedisStore
from .shelter import sheltered
from .values import blocks_of, damaged_ids

Source = Environment | RedisDriver


@sheltered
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
    with reporting(path, "read"), looking_at(path) as environment:
        if verify:
            _verify_pages(environment)
        return _outline(environment, path, verify)


def _outline(source: Source, name: str, verify: bool) -> dict | None:
    names, tables, versions = source.tables(), {}, set()
    for table in names:
        owner = f"Table '{table}': the store {name}"
        notes = dict(zip(NOTE_KEYS, source.read(table, NOTE_KEYS), strict=True))
        header = parse_header(notes[HEADER_KEYS[0]], notes[HEADER_KEYS[1]], owner)
        occupancy = source.count(table) - sum(note is not None for note in notes.values())
        if header is not None:
            versions.add(header.version)
            tables[table] = {
                "occupancy": occupancy,
                "dim": header.embedding_dim,
                "dtype": header.dtype,
                "optimizer_state": states_in_words(header.states),
            } | ({"half_restored": True} if header.is_restoring else {})
            if verify:
                _verify_notes(table, header, notes, owner)
                tables[table] |= _verify_rows(source, table, header, owner)
        elif verify and source.count(table):
            raise _damaged(owner, "it has rows but no header")
    if not names:
        return None
    return {
        "kind": "store",
        "format_version": max(versions, default=FORMAT_VERSION),
        "tables": tables,
    }


def _damaged(owner: str, finding: str) -> StoreError:
    return StoreError(
        f"{owner} is damaged: {finding}. Restore it from a copy, or load a checkpoint with "
        "mc_modules.checkpoint.load."
    )


def _verify_pages(environment: Environment) -> None:
    """LMDB trusts its pages, and a broken one can end the process. py-lmdb 3 can check them."""
    client_library("lmdb")
    if importlib.util.find_spec("lmdb.verify") is not None:
        with environment.lmdb.begin():  # so that no writer reuses a page meanwhile
            findings = importlib.import_module("lmdb.verify").verify(environment.folder)
        if findings:
            raise _damaged(f"The store {environment.folder}", findings[0])
    if lost := environment.lost_tables():
        raise _damaged(f"The store {environment.folder}", f"it has lost the tables {lost}")


def _verify_notes(table: str, header: Header, notes: dict[bytes, Any], owner: str) -> None:
    if header.is_restoring:
        raise _damaged(owner, "it is half restored")
    with reading_notes(owner):
        for key in PROGRESS_KEYS:
            if notes[key] is not None:
                decode_note(notes[key])
        name = table if header.version == 1 else decode_note(notes[FORMAT_KEY])["table"]
    if name != table:
        raise _damaged(owner, f"it was written under the name '{name}'")


def _verify_rows(source: Source, table: str, header: Header, owner: str) -> dict[str, int]:
    """Checks that each row is whole and can be found by its id, and that none is missing."""
    counts: Counter[str] = Counter()
    examples: list[int] = []
    items = source.scan_all(table)
    while chunk := dict(islice(items, CHUNK_ROWS)):
        rows = without_notes(chunk)
        counts["have a key that is no id"] += len(chunk.keys() - rows.keys() - set(NOTE_KEYS))
        counts["cannot be found by their ids"] += list(source.read(table, list(rows))).count(None)
        counts["old"] += len(of_version_1(rows)) if header.has_version_1 else 0
        damaged = _damaged_among(header.current(rows), header)
        counts["have a wrong checksum or length"] += len(damaged)
        examples = examples or damaged[:1]
    old = counts.pop("old", 0)
    counts["are missing"] = source.missing(table)
    if findings := [f"{count:,} rows {what}" for what, count in counts.items() if count]:
        raise _damaged(owner, ", ".join(findings) + "".join(f" (id {i} is one)" for i in examples))
    return {"rows_without_checksum": old} if old else {}


def _damaged_among(rows: Rows, header: Header) -> list[int]:
    damaged: list[int] = []
    for ids, values in blocks_of(rows):
        fits = values.shape[1] in header.value_bytes()
        damaged += (damaged_ids(ids, values) if fits else ids).tolist()
    return damaged
