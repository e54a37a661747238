"""Reads and updates the tables of one FBGEMM module: by its kernels, or by the back end's."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType

from mc_modules.batch.features import Reads
from mc_modules.core import bags as fields
from mc_modules.core.backends import Backend, SteppingBackend
from mc_modules.core.bags import FLOAT_BYTES, Bags, edges_of, parts_of
from mc_modules.core.memory import upload, use_huge_pages

from ..torchrec_internals import FbgemmModule, Slots, without_a_step

_OUR_OPTIMIZERS = (
    EmbOptimType.EXACT_SGD,
    EmbOptimType.EXACT_ADAGRAD,
    EmbOptimType.EXACT_ROWWISE_ADAGRAD,
)
# With any other of FBGEMM's options set, its own kernels run. Ours follow the first three of
# these, and the rest have no effect on these optimizers' float32 rows.
_OUR_OPTIONS = {
    *("optimizer", "learning_rate", "eps", "beta1", "beta2", "stochastic_rounding"),
    *("cache_precision", "cache_load_factor", "bounds_check_mode", "output_dtype"),
}
_SLOTS_PER_LOOKUP = 8


class Forward(NamedTuple):
    """FBGEMM's output, where the sums of its bags belong, and the bags of each of its slots."""

    output: torch.Tensor
    places: torch.Tensor | None
    columns: np.ndarray  # each slot's first byte in a line of the output
    dims: np.ndarray
    edges: np.ndarray


class RowKernels(ABC):
    """For the tables of a `module`. `tables` has the place among those of each lookup's table.

    Those lookups follow each other in a step's reads, from `first` on.
    """

    def __init__(
        self, kernels: Backend, module: FbgemmModule, tables: np.ndarray, first: int
    ) -> None:
        self._kernels, self.module = kernels, module.module
        self._tables, self.lookups = tables, first + np.arange(len(tables))
        self._dims = np.array([weight.shape[1] for weight, _ in module.tables.values()])

    @abstractmethod
    def read(self, reads: Reads, sums: torch.Tensor, learning: np.ndarray) -> Forward | None:
        """Write the sum of each bag. `update` may follow for the lookups that are `learning`.

        Returns what makes an update of the very same reads cheaper, or None.
        """

    @abstractmethod
    def update(
        self,
        reads: Reads,
        gradient: torch.Tensor,
        learning: np.ndarray,
        kept: Forward | None = None,
    ) -> None:
        """Take one step of the optimizer, for the lookups that are `learning`."""


def row_kernels(
    kernels: Backend, module: FbgemmModule, tables: np.ndarray, first: int
) -> RowKernels:
    """The back end's if it has any that cover how `module` was built, else FBGEMM's."""
    tensors = [
        own for weight, states in module.tables.values() for own in (weight, *states.values())
    ]
    is_covered = (
        kernels.STEPS_ROWS
        and module.module.optimizer in _OUR_OPTIMIZERS
        and all(name in _OUR_OPTIONS or not value for name, value in module.options.items())
        and all(tensor.dtype == torch.float32 for tensor in tensors)
    )
    return (OwnKernels if is_covered else FbgemmKernels)(kernels, module, tables, first)


class OwnKernels(RowKernels):
    """FBGEMM's backward on a CPU sorts every id, and takes several times as long as these."""

    _kernels: SteppingBackend

    def __init__(
        self, kernels: Backend, module: FbgemmModule, tables: np.ndarray, first: int
    ) -> None:
        super().__init__(kernels, module, tables, first)
        # The first lookup of each table, and then the end of the last.
        self._edges = first + np.searchsorted(tables, np.arange(len(self._dims) + 1))
        # All tables' weights are in one storage, and so are their sums of squares.
        weights = [weight for weight, _ in module.tables.values()]
        states = [own.get("sum", weight) for weight, own in module.tables.values()]
        self._storages = weights[0].untyped_storage(), states[0].untyped_storage()
        rows, squares = (
            FLOAT_BYTES * np.array([t.storage_offset() for t in own]) for own in (weights, states)
        )
        self._parts = parts_of(rows, self._dims, 0, 1, self._dims, self._edges)
        self._parts[:, fields.STATE] = squares
        self._parts[:, fields.STATE_DIM] = [state[0].numel() for state in states]
        use_huge_pages(weights[0])
        use_huge_pages(states[0])

    def _parts_for(self, reads: Reads, sums: torch.Tensor) -> np.ndarray:
        parts, edges = self._parts.copy(), edges_of(reads.bags)[self._edges]
        parts[:, fields.FIRST_BAG], parts[:, fields.END_BAG] = edges[:-1], edges[1:]
        parts[:, fields.ROWS] += self._storages[0].data_ptr()
        parts[:, fields.STATE] += self._storages[1].data_ptr()
        parts[:, fields.SUMS] = sums.data_ptr()
        return parts

    def read(self, reads: Reads, sums: torch.Tensor, learning: np.ndarray) -> None:
        self._kernels.sum_rows(self._parts_for(reads, sums), reads.for_kernels(), sums.device)

    def update(
        self,
        reads: Reads,
        gradient: torch.Tensor,
        learning: np.ndarray,
        kept: Forward | None = None,
    ) -> None:
        if not len(parts := self._parts_for(reads, gradient)[learning[self._edges[:-1]]]):
            return
        self.module.iter.add_(1)  # FBGEMM's count of steps, which a checkpoint has
        bags, rate = reads.for_kernels(), self.module.get_learning_rate()
        if self.module.optimizer == EmbOptimType.EXACT_SGD:
            self._kernels.step_sgd(parts, bags, rate)
        else:
            edges = edges_of(reads.sizes)[self._edges]
            most = int((edges[1:] - edges[:-1]).max())
            self._kernels.step_adagrad(parts, bags, most, rate, self.module.optimizer_args.eps)


class FbgemmKernels(RowKernels):
    """FBGEMM takes equally many bags for each of its slots, and several slots can have one table.

    So a lookup gets as many slots as its bags fill, and only its last is padded. That is at most an
    eighth more bags, however unequal the lookups are, and under any optimizer.
    """

    def __init__(
        self, kernels: Backend, module: FbgemmModule, tables: np.ndarray, first: int
    ) -> None:
        super().__init__(kernels, module, tables, first)
        self._slots = Slots(module.module)
        # On a CPU, row-wise Adagrad follows these only in a table of several slots. There a lookup
        # keeps its one, as in TorchRec, or the result would depend on the other lookups' sizes.
        is_row_wise = module.module.optimizer == EmbOptimType.EXACT_ROWWISE_ADAGRAD
        has_options = any(map(module.options.get, ("weight_decay_mode", "max_norm")))
        self._keeps_slots = module.module.use_cpu and is_row_wise and has_options

    def read(self, reads: Reads, sums: torch.Tensor, learning: np.ndarray) -> Forward | None:
        if learning[self.lookups].all():
            kept = forward = self._forward(reads, self.lookups)
        else:
            with without_a_step(self.module):
                kept, forward = None, self._forward(reads, self.lookups)
        output, places, columns, dims, edges = forward
        rows = output.data_ptr() + columns
        copies = parts_of(rows, output.shape[1], sums.data_ptr(), 1, dims, edges)
        self._kernels.sum_rows(copies, Bags(None, places=places), sums.device)
        return kept

    def update(
        self,
        reads: Reads,
        gradient: torch.Tensor,
        learning: np.ndarray,
        kept: Forward | None = None,
    ) -> None:
        if len(lookups := self.lookups[learning[self.lookups]]):
            output, places, columns, dims, edges = kept or self._forward(reads, lookups)
            own = torch.empty_like(output)  # the lines of empty bags are never used
            sums = own.data_ptr() + columns
            copies = parts_of(gradient.data_ptr(), 1, sums, own.shape[1], dims, edges)
            self._kernels.sum_rows(copies, Bags(places), own.device)
            output.backward(own)

    def _forward(self, reads: Reads, lookups: np.ndarray) -> Forward:
        reads, device = reads.pick(lookups), reads.ids.device
        edges = edges_of(reads.bags)
        height = max(-(-int(edges[-1]) // (_SLOTS_PER_LOOKUP * len(lookups))), 1)
        counts = -((edges[:-1] - edges[1:]) // height)
        counts[0] = max(counts[0], 1)  # so that every rank counts every step
        if self._keeps_slots:
            height, counts = max(*reads.bags, 1), np.ones_like(counts)
        lookup = np.arange(len(lookups)).repeat(counts)
        firsts = edges[lookup] + height * (np.arange(len(lookup)) - edges_of(counts)[lookup])
        edges = np.append(firsts, edges[-1])
        tables = self._tables[lookups - self.lookups[0]][lookup]
        bounds = upload(np.append(edges, edges[-1])[:, None], device)
        bags = (bounds[:-1] + torch.arange(height, device=device)).clamp_(max=bounds[1:])
        offsets = reads.offsets[bags.view(-1)[: len(lookup) * height + 1]]
        self._slots.assign(tables, device)
        with torch.enable_grad():
            output = self.module(reads.ids, offsets, reads.scales)
        dims = self._dims[tables]
        return Forward(output, reads.places, FLOAT_BYTES * edges_of(dims)[:-1], dims, edges)
