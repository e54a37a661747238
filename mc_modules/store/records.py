"""Rows as tensors, to and from the values that `values.py` describes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .header import Header
from .keys import KEY_BYTES, Rows
from .values import SEAL_BYTES, USES_BYTES, blocks_of, check, sealed


class Records(NamedTuple):
    """Some rows of a table, by id."""

    ids: torch.Tensor  # int64[n]
    uses: torch.Tensor  # int64[n]: the step of the last use << 24 | the count
    vectors: torch.Tensor  # [n, dim]
    states: dict[str, torch.Tensor]  # [n, width] each

    def pick(self, index: torch.Tensor) -> "Records":
        states = {name: state[index] for name, state in self.states.items()}
        return Records(self.ids[index], self.uses[index], self.vectors[index], states)

    def cpu(self) -> "Records":
        states = {name: state.cpu() for name, state in self.states.items()}
        return Records(self.ids.cpu(), self.uses.cpu(), self.vectors.cpu(), states)

    @classmethod
    def joined(cls, parts: Sequence["Records"]) -> "Records":
        ids, uses, vectors, states = zip(*parts, strict=True)
        named = {name: torch.cat([state[name] for state in states]) for name in states[0]}
        return cls(torch.cat(ids), torch.cat(uses), torch.cat(vectors), named)


def _state_dtype(vectors: torch.dtype) -> torch.dtype:
    return torch.promote_types(vectors, torch.float32)


def pack(records: Records) -> torch.Tensor:
    """uint8[n, bytes], on the records' device: each id, little-endian, and then its body."""
    wide = _state_dtype(records.vectors.dtype)
    states = [state.to(wide) for _, state in sorted(records.states.items())]
    columns = (records.ids, records.uses, records.vectors, *states)
    count = len(records.ids)
    return torch.cat(
        [c.contiguous().view(-1).view(torch.uint8).view(count, -1) for c in columns], 1
    )


def split(block: np.ndarray) -> Rows:
    """The keys and values in what `pack` made. They are copies."""
    return sealed(block[:, :KEY_BYTES].view("<i8")[:, 0].copy(), block[:, KEY_BYTES:])


def decode(rows: Rows, header: Header, initial: Mapping[str, Any], owner: str) -> Records:
    """Checked records in ascending order of id, on the CPU.

    A row without optimizer state gets `initial`'s numbers, or zeros. Where `initial` has a tensor,
    the state starts as the row's vector.
    """
    dtype, widths = getattr(torch, header.dtype), header.states or {}
    wide, full = _state_dtype(dtype), header.value_bytes()[1] - SEAL_BYTES
    id_parts, body_parts = [np.empty(0, np.int64)], []
    for ids, values in blocks_of(rows):
        header.check_length(values.shape[1], owner)
        check(ids, values, owner)
        bodies = values[:, :-SEAL_BYTES]
        if bodies.shape[1] < full:
            vectors = torch.from_numpy(bodies[:, USES_BYTES:].copy()).view(dtype).to(wide)
            starts = [(initial.get(name, 0.0), (len(ids), width)) for name, width in widths.items()]
            fresh = [vectors if torch.is_tensor(v) else vectors.new_full(s, v) for v, s in starts]
            bodies = np.concatenate([bodies, torch.cat(fresh, 1).numpy().view(np.uint8)], axis=1)
        id_parts.append(ids)
        body_parts.append(bodies)
    ids, start = np.concatenate(id_parts), 0
    order = ids.argsort(kind="stable")
    nothing = np.empty((0, full), np.uint8)
    block = body_parts[0] if len(body_parts) == 1 else np.concatenate([nothing, *body_parts])

    def column(width: int, kind: torch.dtype) -> torch.Tensor:
        nonlocal start
        begin, start = start, start + width * kind.itemsize
        integers = np.ascontiguousarray(block[order, begin:start]).view(f"<i{kind.itemsize}")
        return torch.from_numpy(integers).view(kind)

    uses, vectors = column(1, torch.int64).view(-1), column(header.embedding_dim, dtype)
    states = {name: column(width, wide) for name, width in widths.items()}
    return Records(torch.from_numpy(ids[order]), uses, vectors, states)
