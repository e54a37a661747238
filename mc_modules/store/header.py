"""What a store says about a table: notes in JSON, under keys that no id has.

    format      format_version, table, embedding_dim and dtype; has_version_1 until every row
                has been migrated; and is_restoring while its rows are being replaced
    optimizer   states: the values per row of each; absent or null until an optimizer is known

`ledger.py` has the others. Each note has a `checksum` of its other fields, except in version 1,
where `optimizer` is the bare states.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from .base import StoreError
from .keys import Items
from .values import SEAL_BYTES, USES_BYTES

FORMAT_VERSION = 3
FORMAT_KEY, OPTIMIZER_KEY = HEADER_KEYS = b"format", b"optimizer"
DTYPE_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


def encode_note(**fields: Any) -> bytes:
    """`fields` as JSON, with their checksum."""
    checksum = xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())
    return json.dumps({**fields, "checksum": checksum}, sort_keys=True).encode()


def decode_note(note: bytes) -> dict[str, Any]:
    """The fields that `encode_note` was given. Raises ValueError if they are damaged."""
    fields = json.loads(note)
    if not isinstance(fields, dict) or not fields.pop("checksum", None):
        raise ValueError("it has no checksum")
    if encode_note(**fields) != note:
        raise ValueError("its checksum is wrong")
    return fields


@contextmanager
def reading_notes(owner: str) -> Iterator[None]:
    """Turn a failure to make sense of a note into a StoreError."""
    try:
        yield
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise StoreError(
            f"{owner} has a damaged header. Restore it from a copy, or load a checkpoint into a "
            "model with a new store."
        ) from error


class Header(NamedTuple):
    embedding_dim: int
    dtype: str
    states: Mapping[str, int] | None = None  # in order of name; None if they are not known
    has_version_1: bool = False  # whether some rows may have no checksum
    is_restoring: bool = False
    version: int = FORMAT_VERSION

    def encoded(self, table: str) -> Items:
        """The keys and their values, in the current version."""
        fields = {"table": table, "embedding_dim": self.embedding_dim, "dtype": self.dtype}
        flags = {name: True for name in ("has_version_1", "is_restoring") if getattr(self, name)}
        format_ = encode_note(format_version=FORMAT_VERSION, **fields, **flags)
        return {FORMAT_KEY: format_, OPTIMIZER_KEY: encode_note(states=self.states)}

    def value_bytes(self) -> tuple[int, int]:
        """The length of a row's value, without optimizer state and with it."""
        size = DTYPE_BYTES[self.dtype]
        bare = USES_BYTES + self.embedding_dim * size + SEAL_BYTES
        return bare, bare + sum((self.states or {}).values()) * max(size, 4)


@lru_cache(maxsize=1024)
def parse_header(format_: bytes | None, optimizer: bytes | None, owner: str) -> Header | None:
    """The header with these values of its keys; None if the table has not been written."""
    if format_ is None:
        return None
    with reading_notes(owner):
        fields = json.loads(format_)
        if (version := fields["format_version"]) not in range(1, FORMAT_VERSION + 1):
            raise StoreError(
                f"{owner} has format version {version}, and this release reads versions 1 to "
                f"{FORMAT_VERSION}. Upgrade mc-modules."
            )
        if version != 1 or "checksum" in fields:
            fields = decode_note(format_)
        if fields["dtype"] not in DTYPE_BYTES:
            raise ValueError(fields["dtype"])
        is_old = version == 1 or fields.get("has_version_1", False)
        dim, is_restoring = int(fields["embedding_dim"]), fields.get("is_restoring", False)
        states = None if optimizer is None else _states(optimizer, is_old or is_restoring)
        return Header(dim, fields["dtype"], states, is_old, is_restoring, version)


def may_have_version_1(format_: bytes | None) -> bool:
    """Whether a table with this value of its `format` key may have rows of version 1."""
    try:
        header = parse_header(format_, None, "")
    except StoreError:
        return False
    return header is not None and header.has_version_1


def _states(note: bytes, may_be_old: bool) -> dict[str, int] | None:
    states = json.loads(note)
    if not may_be_old or isinstance(states.get("checksum"), str):
        states = decode_note(note)["states"]
    return None if states is None else {name: int(width) for name, width in sorted(states.items())}


def states_in_words(states: Mapping[str, int] | None) -> str:
    """Such as "sum[64]"."""
    if states is None:
        return "unknown"
    return ", ".join(f"{name}[{width}]" for name, width in states.items()) or "none"


def check_fit(stored: Header, wanted: Header, owner: str) -> None:
    """Refuse rows of another width, dtype or optimizer."""
    pairs: dict[str, tuple[object, object]] = {
        "embedding_dim": (stored.embedding_dim, wanted.embedding_dim),
        "dtype": (stored.dtype, wanted.dtype),
    }
    if stored.states is not None and wanted.states is not None:
        pairs["optimizer state"] = states_in_words(stored.states), states_in_words(wanted.states)
    for name, (theirs, ours) in pairs.items():
        if theirs != ours:
            raise StoreError(
                f"{owner} was written with {name} {theirs}, and the table has {ours}. Build the "
                "table and its optimizer as they were, or give it a new store."
            )
