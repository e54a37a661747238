"""Reads and updates the tables of one FBGEMM module: by its own kernels, or on a CPU by ours."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType

from mc_modules.batch.features import Batch, bag_offsets, pick
from mc_modules.tables.table import Table

from .. import cpu
from ..cpu import rows as cpu_rows
from ..cpu.pages import use_huge_pages
from ..exchange.segments import places_in, repeat
from ..torchrec_internals import without_a_step

_OUR_OPTIMIZERS = (
    EmbOptimType.EXACT_SGD,
    EmbOptimType.EXACT_ADAGRAD,
    EmbOptimType.EXACT_ROWWISE_ADAGRAD,
)
# With any other of FBGEMM's options set, its own kernels run. Ours follow the first three of
# these, and the rest have no effect on these optimizers' float32 rows.
_OUR_OPTIONS = {
    *("optimizer", "learning_rate", "eps", "beta1", "beta2", "stochastic_rounding"),
    *("cache_precision", "cache_load_factor", "bounds_check_mode"),
}

ByWidth = Mapping[int, torch.Tensor]


class Reads(NamedTuple):
    """Bags of rows, and each bag's line in the tensor of its width."""

    batch: Batch
    places: torch.Tensor

    def pick(self, positions: Sequence[int]) -> "Reads":
        return Reads(self.batch.pick(positions), pick(self.places, self.batch.bags, positions))


class RowKernels(ABC):
    """For the `tables` that FBGEMM's `module` holds, in its order."""

    def __init__(self, module: Any, tables: Sequence[Table]) -> None:
        self._module, self._tables = module, {table.name: table for table in tables}

    @abstractmethod
    def read(self, reads: Reads, sums: ByWidth, learning: Collection[str]) -> Any:
        """Write the sum of each bag of these tables. `update` may follow for those `learning`.

        Returns what makes an update of the very same reads cheaper, or None.
        """

    @abstractmethod
    def update(
        self, reads: Reads, gradients: ByWidth, learning: Collection[str], kept: Any = None
    ) -> None:
        """Take one step of the optimizer in those of these tables that are `learning`."""


def row_kernels(
    module: Any, options: Mapping[str, Any], tables: Sequence[Table], pooled: bool
) -> RowKernels:
    """Ours where they cover the `options` that `module` was built with, else FBGEMM's."""
    states = [state.tensor for table in tables for state in table.weights.states().values()]
    if (
        cpu.suits(tables[0].weight.device)
        and module.optimizer in _OUR_OPTIMIZERS
        and all(name in _OUR_OPTIONS or not value for name, value in options.items())
        and all(t.dtype == torch.float32 for t in (*states, *(table.weight for table in tables)))
    ):
        return NumbaKernels(module, tables)
    return FbgemmKernels(module, tables, pooled)


class NumbaKernels(RowKernels):
    """FBGEMM's backward on a CPU sorts every id, and takes several times as long as this."""

    def __init__(self, module: Any, tables: Sequence[Table]) -> None:
        super().__init__(module, tables)
        for table in tables:
            for tensor in (table.weight, *(own.tensor for own in table.weights.states().values())):
                use_huge_pages(tensor)

    def read(self, reads: Reads, sums: ByWidth, learning: Collection[str]) -> cpu_rows.Bags:
        bags = self._bags(reads)
        cpu_rows.sum_rows(bags, self._parts(reads.batch, sums, self._tables))
        return bags

    def update(
        self, reads: Reads, gradients: ByWidth, learning: Collection[str], kept: Any = None
    ) -> None:
        if not (parts := self._parts(reads.batch, gradients, learning)):
            return
        bags, rate = kept or self._bags(reads), self._module.get_learning_rate()
        if self._module.optimizer == EmbOptimType.EXACT_SGD:
            cpu_rows.spread_over_rows(bags, parts, -rate)
        else:
            most = max(span.stop - span.start for span in reads.batch.spans().values())
            cpu_rows.step_adagrad(bags, parts, most, rate, self._module.optimizer_args.eps)

    @staticmethod
    def _bags(reads: Reads) -> cpu_rows.Bags:
        batch = reads.batch
        return cpu_rows.Bags(batch.ids, bag_offsets(batch.lengths), batch.scales, reads.places)

    def _parts(self, batch: Batch, sums: ByWidth, names: Collection[str]) -> list[cpu_rows.Part]:
        ends = {x.table: end for x, end in zip(batch.lookups, accumulate(batch.bags), strict=True)}
        parts, start = [], 0
        for name, end in ends.items():
            if name in names and (table := self._tables.get(name)) is not None:
                weight, state = table.weight, table.weights.states().get("sum")
                own = sums[weight.shape[1]]
                parts.append(cpu_rows.Part(range(start, end), weight, own, state and state.tensor))
            start = end
        return parts


class FbgemmKernels(RowKernels):
    """FBGEMM takes equally many bags for each lookup, so the others are padded with empty ones."""

    def __init__(self, module: Any, tables: Sequence[Table], pooled: bool) -> None:
        super().__init__(module, tables)
        self._pooled = pooled
        # FBGEMM has a slot for each feature of each table.
        self._slots = [
            (table.name, feature, table.config.embedding_dim)
            for table in tables
            for feature in table.config.feature_names or [table.name]
        ]

    def read(self, reads: Reads, sums: ByWidth, learning: Collection[str]) -> Any:
        if all(name in learning for name in self._tables):
            kept = output, links = self._forward(reads, self._tables)
        else:
            with without_a_step(self._module):
                kept, (output, links) = None, self._forward(reads, self._tables)
        for lines, index, places in self._views(output.detach(), links):
            sums[lines.shape[-1]][places] = lines[index].float()
        return kept

    def update(
        self, reads: Reads, gradients: ByWidth, learning: Collection[str], kept: Any = None
    ) -> None:
        if any(name in learning for name in self._tables):
            output, links = kept or self._forward(reads, learning)
            gradient = torch.zeros_like(output)
            for lines, index, places in self._views(gradient, links):
                lines[index] = gradients[lines.shape[-1]][places].to(gradient.dtype)
            output.backward(gradient)

    def _forward(self, reads: Reads, names: Collection[str]) -> tuple[torch.Tensor, Any]:
        """FBGEMM's output for the tables of these `names`, and each slot's bags and places."""
        given = {x[:2]: i for i, x in enumerate(reads.batch.lookups) if x.table in names}
        positions = [given.get(slot[:2]) for slot in self._slots]
        batch, places = reads.pick([i for i in positions if i is not None])
        bags = np.array([0 if i is None else reads.batch.bags[i] for i in positions])
        most, device = max(int(bags.max()), 1), places.device
        lengths = batch.lengths.new_zeros(len(bags) * most)
        lengths[places_in(np.arange(len(bags)) * most, bags, device)] = batch.lengths
        if not self._pooled:  # a stored id leaves an empty bag, and that has no line of output
            places = places.repeat_interleave(batch.lengths, output_size=len(batch.ids))
        with torch.enable_grad():
            return self._module(batch.ids, bag_offsets(lengths), batch.scales), (bags, places)

    def _views(
        self, output: torch.Tensor, links: tuple[np.ndarray, torch.Tensor]
    ) -> Iterator[tuple[torch.Tensor, Any, torch.Tensor]]:
        """For each run of one width: a view of `output`, its bags' index, and their places."""
        bags, places = links
        if not self._pooled:
            yield output, slice(None), places
            return
        slot = column = first = 0
        for dim, run in groupby(dim for _, _, dim in self._slots):
            own = bags[slot : slot + len(list(run))]
            lines = output[:, column : column + len(own) * dim].unflatten(1, (len(own), dim))
            index = (
                places_in(own * 0, own, places.device),
                repeat(np.arange(len(own)), own, places.device),
            )
            yield lines, index, places[first : first + own.sum()]
            slot, column, first = slot + len(own), column + len(own) * dim, first + own.sum()
