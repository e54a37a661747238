"""The tables of a collection at one version, which one call of the kernel reads."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from ...batch.features import Reads
from . import kernels
from .contents import Contents

_CPU = torch.device("cpu")


class Stack:
    """`tables` has each lookup's table. It never changes, so threads share it."""

    def __init__(self, tables: Sequence[Contents]) -> None:
        self._tables, self._indices = tables, [table.index() for table in tables]
        self._files = list({file: None for table in tables for file in table.files})
        self.dims = [table.spec.dim for table in tables]
        self.has_input_hashes = any(table.spec.input_hash for table in tables)
        *columns, self._width = accumulate(self.dims, initial=0)
        means = [table.spec.pooling == "mean" for table in tables]
        self._layout = [*(index.address for index in self._indices), *columns, *means]

    def read(self, reads: Reads, pooled: bool) -> torch.Tensor:
        """Each id's vector; or each lookup's bags side by side, padded to the most of any."""
        for file in self._files:
            file.check_size()
        ids, offsets, scales, sizes = reads.ids.cpu(), None, None, reads.sizes
        if pooled:
            offsets, sizes = reads.offsets.cpu(), reads.bags
            scales = None if reads.scales is None else reads.scales.cpu()
        shape = (max(sizes), self._width) if pooled else (ids.numel(), self.dims[0])
        vectors = torch.empty(shape, dtype=torch.float32, device=_CPU)
        while any(
            faults := kernels.look_up_all(self._layout, sizes, ids, vectors, offsets, scales)
        ):
            for table, fault, own in zip(self._tables, faults, ids.split(reads.sizes), strict=True):
                if fault:
                    table.clear_fault(fault, own.numpy())
        return vectors.to(reads.ids.device)
