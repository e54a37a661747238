"""Makes the rows that changed hands in a step fresh, for all tables in one launch."""

from collections.abc import Mapping, Sequence
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import cast

import numpy as np
import torch

from ..batch.features import picked
from ..core import jobs
from ..core.backends import backend_for
from ..core.jobs import RowReset
from ..core.stack import Log
from ..core.state import Admissions
from .reused import ReusedRows
from .row_access import fill_rows, suits_kernels
from .table import Table
from .weights import WeightStack

_LOG_BYTES = 8
_IS_CONTIGUOUS = torch.Tensor.is_contiguous


class FreshRows:
    """It keeps addresses, so it holds only while no weight or state is replaced.

    Args:
        tables: By the number of a map in the stack, the tables whose rows that hands out.
    """

    def __init__(self, tables: Mapping[int, Sequence[Table]]) -> None:
        self._backend = "auto"
        members: dict[WeightStack, list[tuple[int, int]]] = {}
        resets: dict[int, tuple[int, RowReset]] = {}  # by address, since weights can be shared too
        self._others: list[tuple[int, torch.Tensor, float]] = []  # that kernels cannot write
        self._copying: list[tuple[int, Table]] = []  # with a state that starts as the weights
        self._bare: list[tuple[int, ReusedRows, int]] = []  # their user refreshes the rows
        for index, table in ((i, table) for i, own in tables.items() for table in reversed(own)):
            id_map = table.managed_map
            self._backend, no_rows = id_map.backend, id_map.ids[:0]
            if not table.has_weights:
                assert table.mapping is not None
                self._bare.append((index, table.mapping.reused, len(table.rows)))
                continue
            weights = table.weights
            members.setdefault(weights.stack, []).append((index, weights.index))
            if not table.rows:
                continue
            resets[weights.address] = index, table.initializer.reset(table.weight, no_rows, no_rows)
            for tensor, value in weights.fills():
                if suits_kernels(tensor, id_map.device):
                    resets[tensor.data_ptr()] = index, RowReset(tensor, no_rows, value)
                else:
                    self._others.append((index, tensor, value))
            if weights.has_copies:
                self._copying.append((index, table))
        # For the weights of each collection: some maps, and the table that each has there.
        self.members = {weights: np.array(own).T for weights, own in members.items()}
        self._maps = np.array([index for index, _ in resets.values()], np.int64)
        self._lines = jobs.describe_resets([reset for _, reset in resets.values()])
        self._sources = [reset.source for _, reset in resets.values()]  # a pool must stay

    def reset(self, log: Log) -> None:
        """Give the rows in `log` new weights and a new parameter's state, and no gradient."""
        if not (sizes := log.sizes()).any():
            return
        maps, lines, others = self._with_gradients()
        lines[:, jobs.COUNT] = sizes[maps]
        lines[:, jobs.ROWS] = log.columns.data_ptr() + _LOG_BYTES * log.begins[maps]
        lines[:, jobs.ROW_IDS] = lines[:, jobs.ROWS] + _LOG_BYTES * log.columns.shape[1]
        backend_for(self._backend, log.columns.device).launch_resets(lines, log.columns.device)
        begins, ends = log.begins, log.begins + sizes
        for index, tensor, value in others:
            fill_rows(tensor, log.columns[0, begins[index] : ends[index]], value)
        for index, table in self._copying:
            table.weights.copy_to_states(log.columns[0, begins[index] : ends[index]])
        for index, reused, rows in self._bare:
            reused.add(Admissions(log.columns, begins[index], ends[index]), rows)

    def _with_gradients(
        self,
    ) -> tuple[np.ndarray, np.ndarray, list[tuple[int, torch.Tensor, float]]]:
        """A parameter's gradient is another tensor in every step."""
        maps, lines, others = [self._maps], [self._lines], self._others
        for weights, (own, tables) in self.members.items():
            if not (gradients := weights.gradients()):
                continue
            gradients = picked(gradients, tables.tolist())
            exist = [*map(is_not, gradients, repeat(None))]
            own, found = own[exist], cast(list[torch.Tensor], [*compress(gradients, exist)])
            if any(map(attrgetter("is_sparse"), found)) or not all(map(_IS_CONTIGUOUS, found)):
                others = [*others, *zip(own.tolist(), found, repeat(0.0))]
            else:
                maps.append(own)
                lines.append(jobs.describe_zeroing(found))
        return np.concatenate(maps), np.concatenate(lines), others
