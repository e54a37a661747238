"""Rows as bytes, in format version 1.

    key     the id, 8 bytes, big-endian
    value   int64 stamp, the vector in the table's dtype, then each optimizer state in order of
            name, as float32 (float64 for a float64 table); all little-endian

A value ends after the vector if the row had no optimizer state yet.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from .base import StoreError
from .header import DTYPE_BYTES, KEY_BYTES, Header

_STAMP_BYTES = 8


class Records(NamedTuple):
    """Decoded rows, on the CPU."""

    ids: torch.Tensor  # int64[n]
    stamps: torch.Tensor  # int64[n]
    vectors: torch.Tensor  # [n, dim]
    states: dict[str, torch.Tensor]  # [n, width] each

    def pick(self, index: torch.Tensor) -> "Records":
        states = {name: state[index] for name, state in self.states.items()}
        return Records(self.ids[index], self.stamps[index], self.vectors[index], states)


def keys_of(ids: np.ndarray) -> list[bytes]:
    """The keys of int64 ids."""
    return ids.astype(">i8").view(f"V{KEY_BYTES}").tolist()


def _state_dtype(vectors: torch.dtype) -> torch.dtype:
    return torch.promote_types(vectors, torch.float32)


def pack(records: Records) -> torch.Tensor:
    """uint8[n, bytes], on the records' device: each id, little-endian, and then its value."""
    wide = _state_dtype(records.vectors.dtype)
    states = [state.to(wide) for _, state in sorted(records.states.items())]
    columns = (records.ids, records.stamps, records.vectors, *states)
    count = len(records.ids)
    return torch.cat(
        [c.contiguous().view(-1).view(torch.uint8).view(count, -1) for c in columns], 1
    )


def split(block: np.ndarray) -> dict[bytes, bytes]:
    """The keys and values in what `pack` made. They are copies."""
    keys = keys_of(block[:, :KEY_BYTES].view("<i8")[:, 0])
    values = block[:, KEY_BYTES:].view(f"V{block.shape[1] - KEY_BYTES}")[:, 0].tolist()
    return dict(zip(keys, values, strict=True))


def decode(
    values: Mapping[bytes, bytes], header: Header, initial: Mapping[str, float], owner: str
) -> Records:
    """Records in ascending order of id. One without state gets `initial`'s values, or zeros."""
    dtype, widths = getattr(torch, header.dtype), header.states or {}
    wide = _state_dtype(dtype)
    bare = _STAMP_BYTES + header.embedding_dim * DTYPE_BYTES[header.dtype]
    full = bare + sum(widths.values()) * wide.itemsize
    parts = list(values.values())
    if (sizes := set(map(len, parts))) - {bare, full}:
        raise StoreError(
            f"{owner} has rows of {sorted(sizes - {bare, full})} bytes, where {full} are due. "
            "It is damaged: restore it from a copy."
        )
    if sizes - {full}:
        fresh = [initial.get(name, 0.0) for name, width in widths.items() for _ in range(width)]
        padding = torch.tensor(fresh, dtype=wide, device="cpu").numpy().tobytes()
        parts = [part if len(part) == full else part + padding for part in parts]
    ids = np.frombuffer(b"".join(values), ">i8").astype(np.int64)
    order = ids.argsort(kind="stable")
    block, start = np.frombuffer(b"".join(parts), np.uint8).reshape(len(ids), full), 0

    def column(width: int, kind: torch.dtype) -> torch.Tensor:
        nonlocal start
        begin, start = start, start + width * kind.itemsize
        integers = np.ascontiguousarray(block[order, begin:start]).view(f"<i{kind.itemsize}")
        return torch.from_numpy(integers).view(kind)

    stamps, vectors = column(1, torch.int64).view(-1), column(header.embedding_dim, dtype)
    states = {name: column(width, wide) for name, width in widths.items()}
    return Records(torch.from_numpy(ids[order]), stamps, vectors, states)
