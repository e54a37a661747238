"""Reads a step's vectors from unsharded weights, whose gradient then passes the step's guard."""

from __future__ import annotations  # PyTorch 2.9 cannot trace an inner function's `X | None`

from functools import partial
from typing import cast

import torch
from torch.nn.functional import embedding

from ..batch.features import Lookup
from ..batch.pooling import read_bags, sum_bags
from .module_weights import ModuleWeights
from .row_access import start_fill
from .step import Guard, Step
from .table import Table
from .table_set import TableSet


def look_up(tables: TableSet, step: Step) -> list[torch.Tensor]:
    """Each lookup's float32 vectors: one for each bag if the tables pool, else for each id."""
    is_watched = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    guard = Guard(tables.tables, step) if is_watched else None

    def read(
        lookup: Lookup,
        rows: torch.Tensor,
        offsets: torch.Tensor | None,
        scales: torch.Tensor | None,
    ) -> torch.Tensor:
        table = tables.tables[lookup.table]
        weights = cast(ModuleWeights, table.weights)
        holder, weight = weights.holder, cast(torch.Tensor, weights.parameter)
        if guard is not None and weight.requires_grad:
            weight = torch.ops.aten.alias.default(
                weight
            )  # its hook sees this read's gradient alone
            weight.register_hook(partial(_pass_gradient, guard, table))
        if offsets is not None:
            return sum_bags(weight, rows, offsets, scales, holder.sparse)
        by_frequency, sparse = holder.scale_grad_by_freq, holder.sparse
        return embedding(
            rows, weight, holder.padding_idx, scale_grad_by_freq=by_frequency, sparse=sparse
        )

    return read_bags(step.reads, read, tables.outline.pooled, step.stored)


def _pass_gradient(guard: Guard, table: Table, gradient: torch.Tensor) -> torch.Tensor | None:
    guard.check()
    guard.note_gradient(table.name)
    if (removed := guard.removed_rows(table.name)) is None:
        return None
    gradient = gradient.clone()  # a sparse one shares its values with the output's gradient
    table.managed_map.kernels(removed).reset_rows(start_fill(gradient, removed, 0.0))
    return gradient
