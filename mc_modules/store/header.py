"""The format of a table in a store: its header, and the bytes of its rows.

The header is two metadata keys, whose values are JSON. `ledger.py` has the others. Each value has a
`checksum` of its other fields, except in version 1, where `optimizer` is the bare states.

    format      format_version, table, embedding_dim and dtype; has_version_1 until every row
                has been migrated; and is_restoring while its rows are being replaced
    optimizer   states: the values per row of each; absent or null until an optimizer is known

In a row's value, all numbers are little-endian.

    body        int64 `uses` (last step << 24 | count), the vector in the table's dtype, and then
                each optimizer state in order of name, as float32 (float64 in a float64 table)
    checksum    the low 32 bits of the body's XXH3-64, with the id as the unsigned seed
    version     one byte, 2

The body ends after the vector if the row had no optimizer state yet. A value with an empty body is
a tombstone: it says that the id is gone, in a store that cannot delete.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from ..legacy.old_stores import bodies_of_version_1, is_of_version_1
from .base import StoreError
from .keys import NO_IDS, Items, ids_of, keys_of, pieces

FORMAT_VERSION = 3
FORMAT_KEY, OPTIMIZER_KEY = HEADER_KEYS = b"format", b"optimizer"
DTYPE_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
_USES_BYTES = 8
_TRAILER_BYTES = TOMBSTONE_BYTES = 5  # a row's checksum and version
_ROW_VERSION = 2
_CACHED_ROWS = 1024

Block = tuple[np.ndarray, np.ndarray]  # int64[n] ids, and their values as uint8[n, length]


def to_checked_json(**fields: object) -> bytes:
    """`fields` as JSON, with their checksum."""
    checksum = xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())
    return json.dumps({**fields, "checksum": checksum}, sort_keys=True).encode()


def from_checked_json(value: bytes) -> dict[str, Any]:
    """The fields that `to_checked_json` was given. Raises ValueError if they are damaged."""
    fields = json.loads(value)
    if not isinstance(fields, dict) or not fields.pop("checksum", None):
        raise ValueError("it has no checksum")
    if to_checked_json(**fields) != value:
        raise ValueError("its checksum is wrong")
    return fields


@contextmanager
def parsing_metadata(label: str) -> Iterator[None]:
    """Turn a failure to make sense of metadata into a StoreError that begins with `label`."""
    try:
        yield
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise StoreError(
            f"{label} has a damaged header. Restore it from a copy, or load a checkpoint into a "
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
        format_ = to_checked_json(format_version=FORMAT_VERSION, **fields, **flags)
        return {FORMAT_KEY: format_, OPTIMIZER_KEY: to_checked_json(states=self.states)}

    def value_bytes(self) -> tuple[int, int]:
        """The length of a row's value, without optimizer state and with it."""
        size = DTYPE_BYTES[self.dtype]
        bare = _USES_BYTES + self.embedding_dim * size + _TRAILER_BYTES
        return bare, bare + sum((self.states or {}).values()) * max(size, 4)


def header_in(metadata: Items, label: str) -> Header | None:
    """None if the table has not been written."""
    if FORMAT_KEY not in metadata:
        return None
    return _parsed(metadata[FORMAT_KEY], metadata.get(OPTIMIZER_KEY), label)


def may_have_version_1(format_: bytes | None) -> bool:
    """Whether a table with this value of its `format` key may have rows of version 1."""
    try:
        return format_ is not None and _parsed(format_, None, "").has_version_1
    except StoreError:
        return False


@lru_cache(maxsize=1024)  # every read brings the header
def _parsed(format_: bytes, optimizer: bytes | None, label: str) -> Header:
    with parsing_metadata(label):
        fields = json.loads(format_)
        if (version := fields["format_version"]) not in range(1, FORMAT_VERSION + 1):
            raise StoreError(
                f"{label} has format version {version}, and this release reads versions 1 to "
                f"{FORMAT_VERSION}. Upgrade mc-modules."
            )
        if version != 1 or "checksum" in fields:
            fields = from_checked_json(format_)
        if fields["dtype"] not in DTYPE_BYTES:
            raise ValueError(fields["dtype"])
        is_old = version == 1 or fields.get("has_version_1", False)
        dim, is_restoring = int(fields["embedding_dim"]), fields.get("is_restoring", False)
        states = None if optimizer is None else _states(optimizer, is_old or is_restoring)
        return Header(dim, fields["dtype"], states, is_old, is_restoring, version)


def _states(value: bytes, may_be_old: bool) -> dict[str, int] | None:
    states = json.loads(value)
    if not may_be_old or isinstance(states.get("checksum"), str):
        states = from_checked_json(value)["states"]
    return None if states is None else {name: int(width) for name, width in sorted(states.items())}


def states_in_words(states: Mapping[str, int] | None) -> str:
    """Such as "sum[64]"."""
    if states is None:
        return "unknown"
    return ", ".join(f"{name}[{width}]" for name, width in states.items()) or "none"


def check_fit(stored: Header, wanted: Header, label: str) -> None:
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
                f"{label} was written with {name} {theirs}, and the table has {ours}. Build the "
                "table and its optimizer as they were, or give it a new store."
            )


def with_checksums(ids: np.ndarray, bodies: np.ndarray) -> np.ndarray:
    """The uint8 values of int64 `ids` with these uint8 `bodies`."""
    return np.concatenate([bodies, _trailers(ids, bodies)], axis=1)


def items_of(ids: np.ndarray, values: np.ndarray) -> Items:
    """As a store takes them."""
    return dict(zip(keys_of(ids), _as_bytes(values), strict=True))


def tombstones(ids: np.ndarray) -> Items:
    return items_of(ids, with_checksums(ids, np.empty((len(ids), 0), np.uint8)))


def checked(items: Items, header: Header) -> tuple[list[Block], np.ndarray]:
    """The sound rows among `items`, in the current version, and the ids of the damaged ones.

    A tombstone is neither.
    """
    sound, damaged = [], [NO_IDS]
    for ids, values in _blocks_of(items):
        if header.has_version_1 and is_of_version_1(values.shape[1]):
            values = with_checksums(ids, bodies_of_version_1(values))
        if values.shape[1] not in (TOMBSTONE_BYTES, *header.value_bytes()):
            damaged.append(ids)
            continue
        bodies, trailers = values[:, :-_TRAILER_BYTES], values[:, -_TRAILER_BYTES:]
        if (is_damaged := (_trailers(ids, bodies) != trailers).any(axis=1)).any():
            damaged.append(ids[is_damaged])
            ids, values = ids[~is_damaged], values[~is_damaged]
        if len(ids) and values.shape[1] != TOMBSTONE_BYTES:
            sound.append((ids, values))
    return sound, np.concatenate(damaged)


def _blocks_of(items: Items) -> Iterator[Block]:
    """One for each length of value."""
    groups: dict[int, Items] = defaultdict(dict)
    if len(lengths := set(map(len, items.values()))) == 1:
        groups[lengths.pop()] = items
    else:
        for key, value in items.items():
            groups[len(value)][key] = value
    for length, group in groups.items():
        values = np.frombuffer(b"".join(group.values()), np.uint8)
        yield ids_of(group), values.reshape(len(group), length)


def _trailers(ids: np.ndarray, bodies: np.ndarray) -> np.ndarray:
    copies = chain.from_iterable(map(_as_bytes, pieces(bodies, _CACHED_ROWS)))
    digests = map(xxh3_64_intdigest, copies, ids.view(np.uint64).tolist())
    words = np.fromiter(digests, "<u8", len(ids)).view(np.uint8).reshape(-1, 8)
    words[:, _TRAILER_BYTES - 1] = _ROW_VERSION
    return words[:, :_TRAILER_BYTES]


def _as_bytes(lines: np.ndarray) -> list[bytes]:
    if not lines.size:
        return [b""] * len(lines)
    return lines.view(f"V{lines.shape[1]}")[:, 0].tolist()
