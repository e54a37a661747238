"""What a store says about a table, in format version 1. Each of the two keys is written once.

    format      {"format_version": 1, "embedding_dim": 64, "dtype": "float32"}
    optimizer   {"sum": 1}: the values per row of each state; absent until an optimizer is known

Every other key is an id, and has 8 bytes.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from .base import StoreError

FORMAT_VERSION = 1
FORMAT_KEY, OPTIMIZER_KEY = HEADER_KEYS = b"format", b"optimizer"
KEY_BYTES = 8
DTYPE_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


class Header(NamedTuple):
    embedding_dim: int
    dtype: str
    states: Mapping[str, int] | None = None  # in order of name; None if they are not known

    def encoded(self) -> dict[bytes, bytes]:
        """The keys and their values."""
        shape = {"embedding_dim": self.embedding_dim, "dtype": self.dtype}
        values: dict[bytes, Any] = {FORMAT_KEY: {"format_version": FORMAT_VERSION, **shape}}
        if self.states is not None:
            values[OPTIMIZER_KEY] = self.states
        return {key: json.dumps(value, sort_keys=True).encode() for key, value in values.items()}


def parse_header(format_: bytes | None, optimizer: bytes | None, owner: str) -> Header | None:
    """The header with these values of its keys; None if the table has not been written."""
    if format_ is None:
        return None
    try:
        fields = json.loads(format_)
        if (version := fields["format_version"]) != FORMAT_VERSION:
            raise StoreError(
                f"{owner} has format version {version}, and this release reads version "
                f"{FORMAT_VERSION}. Upgrade mc-modules."
            )
        states = None
        if optimizer is not None:
            states = {name: int(width) for name, width in sorted(json.loads(optimizer).items())}
        if fields["dtype"] not in DTYPE_BYTES:
            raise ValueError(fields["dtype"])
        return Header(int(fields["embedding_dim"]), fields["dtype"], states)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise StoreError(f"{owner} has a damaged header. Restore it from a copy.") from error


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
