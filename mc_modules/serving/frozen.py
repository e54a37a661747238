"""One version of a table in buffers, looked up with stock PyTorch ops."""

import numpy as np
import torch
from torch import nn
from torch.nn.functional import embedding

from ..core import hashing
from .input_hash import InputHashFunc, hashed
from .reading.contents import Contents
from .storage import order

_SIGN = -(2**63)


class FrozenTable(nn.Module):
    """Rows in the order of their keys, then the fallback rows. They keep their stored dtype."""

    keys: torch.Tensor
    rows: torch.Tensor
    terms: torch.Tensor | None

    def __init__(self, contents: Contents, function: InputHashFunc | None) -> None:
        super().__init__()
        self._name, self._spec, self._function = contents.name, contents.spec, function
        encoding, dim = contents.encoding, contents.spec.dim
        chunks = list(contents.chunks())
        ids = np.concatenate([np.empty(0, np.int64), *(ids for ids, _ in chunks)])
        rows = np.concatenate([*(rows for _, rows in chunks), contents.fallback_rows()])
        del chunks
        terms = None
        if encoding.dtype == "int8":
            terms = torch.from_numpy(rows[:, dim:].copy().view("<f4"))
            rows = rows[:, :dim].copy()
        # With the sign flipped, keys sort as int64. A last, largest one ends every search.
        keys = order.keys_of(ids if self._spec.managed else ids[:0], True).view(np.int64) ^ _SIGN
        self._count = len(ids)
        self.register_buffer("keys", torch.from_numpy(np.append(keys, ~_SIGN)))
        self.register_buffer("rows", torch.from_numpy(rows.view(encoding.element)))
        self.register_buffer("terms", terms)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """float32[n, dim] for int64[n]."""
        rows = self._rows_of(ids) if self._spec.managed else ids
        vectors = embedding(rows, self.rows).float()
        if self.terms is None:
            return vectors
        terms = embedding(rows, self.terms)
        return vectors * terms[:, :1] + terms[:, 1:]

    def _rows_of(self, ids: torch.Tensor) -> torch.Tensor:
        if self._function is not None and self._spec.input_hash is not None:
            ids = hashed(ids, self._function, self._spec.input_hash, self._name)
        keys = hashing.id_hash(ids) ^ _SIGN
        rows = torch.searchsorted(self.keys, keys)
        found = (self.keys.index_select(0, rows) == keys) & (rows < self._count)
        fallback = self._count + hashing.partition_of(ids, self._spec.num_partitions)
        return torch.where(found, rows, fallback)
