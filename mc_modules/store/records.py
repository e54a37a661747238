"""Rows as tensors: a batch of them, a set of them by id, and their values as a store's bytes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from .header import TOMBSTONE_BYTES, Header, with_checksums
from .keys import NO_IDS


class Records(NamedTuple):
    """Some rows of a table, by id. To a store, those with no vectors say that ids are gone."""

    ids: torch.Tensor  # int64[n]
    uses: torch.Tensor  # int64[n]: the step of the last use << 24 | the count
    vectors: torch.Tensor  # [n, dim]
    states: dict[str, torch.Tensor]  # [n, width] each

    @classmethod
    def bare(cls, ids: torch.Tensor, uses: torch.Tensor) -> "Records":
        return cls(ids, uses, ids.new_empty((len(ids), 0)), {})

    @classmethod
    def gone(cls, ids: np.ndarray) -> "Records":
        return cls.bare(own := torch.from_numpy(ids), own)

    @classmethod
    def joined(cls, parts: Sequence["Records"]) -> "Records":
        ids, uses, vectors, states = zip(*parts, strict=True)
        named = {name: torch.cat([state[name] for state in states]) for name in states[0]}
        return cls(torch.cat(ids), torch.cat(uses), torch.cat(vectors), named)

    @property
    def are_gone(self) -> bool:
        return not self.vectors.shape[1]

    def pick(self, index: torch.Tensor) -> "Records":
        states = {name: state[index] for name, state in self.states.items()}
        return Records(self.ids[index], self.uses[index], self.vectors[index], states)

    def cpu(self) -> "Records":
        states = {name: state.cpu() for name, state in self.states.items()}
        return Records(self.ids.cpu(), self.uses.cpu(), self.vectors.cpu(), states)

    def columns(self) -> list[torch.Tensor]:
        return [self.ids, self.uses, self.vectors, *self.states.values()]


class RowSet:
    """The latest record of each id, in host memory. Records can differ in their optimizer state."""

    def __init__(self) -> None:
        from ..core.cpu.slab import Slab  # Numba is imported only by those who run it

        self._new_slab = Slab
        self._slabs: dict[tuple[tuple[str, ...], object], Slab] = {}  # by states and shapes

    def __len__(self) -> int:
        return sum(map(len, self._slabs.values()))

    @property
    def nbytes(self) -> int:
        return sum(len(slab) * slab.width for slab in self._slabs.values())

    def ids(self) -> np.ndarray:
        return np.concatenate([NO_IDS, *(s.ids() for s in self._slabs.values())])

    def get(self, ids: np.ndarray) -> tuple[list[Records], np.ndarray]:
        """Copies of the records of `ids`, and those ids that have none."""
        parts = []
        for (names, _), slab in self._slabs.items():
            if len(slab) and len(ids):
                (own, uses, vectors, *states), found = slab.get(ids)
                if len(own):
                    parts.append(Records(own, uses, vectors, dict(zip(names, states, strict=True))))
                    ids = ids[~found]
        return parts, ids

    def put(self, records: Records) -> None:
        columns = records.columns()
        form = tuple(records.states), tuple((own.shape[1:], own.dtype) for own in columns)
        if form not in self._slabs:
            self._slabs[form] = self._new_slab(columns)
        self._slabs[form].put(columns)
        for other, slab in self._slabs.items():
            if other != form and len(slab):
                slab.remove(records.ids.numpy())

    def remove(self, ids: np.ndarray) -> None:
        for slab in self._slabs.values():
            slab.remove(ids)

    def clear(self) -> None:
        self._slabs = {}


def state_dtype(vectors: torch.dtype) -> torch.dtype:
    """That in which optimizer state is stored."""
    return torch.float64 if vectors == torch.float64 else torch.float32


def encode(records: Records) -> np.ndarray:
    """uint8[n, bytes]: the values that `header.py` describes, of records on the CPU."""
    flat = (own.contiguous().view(-1).view(torch.uint8).numpy() for own in records.columns()[1:])
    bodies = np.concatenate([own.reshape(len(records.ids), -1) for own in flat], axis=1)
    return with_checksums(records.ids.numpy(), bodies)


def decode_sound(ids: np.ndarray, values: np.ndarray, header: Header) -> Records:
    """The records of `ids`, from uint8 `values` that have been checked."""
    if values.shape[1] == TOMBSTONE_BYTES:
        return Records.gone(ids)
    dtype, start = getattr(torch, header.dtype), 0

    def column(width: int, kind: torch.dtype) -> torch.Tensor:
        nonlocal start
        begin, start = start, start + width * kind.itemsize
        return torch.from_numpy(values[:, begin:start].copy().view(f"<i{kind.itemsize}")).view(kind)

    uses, vectors = column(1, torch.int64).view(-1), column(header.embedding_dim, dtype)
    widths = header.states or {} if values.shape[1] > header.value_bytes()[0] else {}
    states = {name: column(width, state_dtype(dtype)) for name, width in widths.items()}
    return Records(torch.from_numpy(ids), uses, vectors, states)
