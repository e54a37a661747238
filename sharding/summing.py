"""Adds the replies that a rank got into its output, and the output's gradient into theirs."""

from typing import Any

import numpy as np
import torch

from mc_modules.batch.features import Batch
from mc_modules.core.backends import Backend
from mc_modules.core.bags import FLOAT_BYTES, ROWS, SUMS, Bags, edges_of, parts_of
from mc_modules.core.guards import is_last_backward


def sum_replies(
    kernels: Backend, replies: torch.Tensor, terms: Bags, batch: Batch, dims: np.ndarray
) -> torch.Tensor:
    """The sums of all lookups side by side; or if `terms` has no offsets, a vector for each id.

    `batch` has scales if those are learned.
    """
    if terms.offsets is None:
        edges, shape = edges_of(batch.sizes), (sum(batch.sizes), int(dims[0]))
        starts, is_padded = edges[:-1] * dims, False
    else:
        edges, shape = edges_of(batch.bags), (max(batch.bags), int(dims.sum()))
        starts, is_padded = dims.cumsum() - dims, min(batch.bags) < shape[0]
    parts = parts_of(0, 1, FLOAT_BYTES * starts, shape[1], dims, edges)
    return _Sums.apply(replies, batch.scales, (kernels, terms, parts), shape, is_padded)


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        replies: torch.Tensor,
        learned_scales: torch.Tensor | None,
        job: tuple[Backend, Bags, np.ndarray],
        shape: tuple[int, int],
        is_padded: bool,
    ) -> torch.Tensor:
        ctx.job, ctx.shape, (kernels, terms, parts) = job, replies.shape, job
        ctx.save_for_backward(None if learned_scales is None else replies)
        sums = replies.new_zeros(shape) if is_padded else replies.new_empty(shape)
        kernels.sum_rows(_at(parts, replies, sums), terms, sums.device)
        return sums

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (kernels, terms, parts), (replies,) = ctx.job, ctx.saved_tensors
        if is_last_backward():
            del ctx.job
        gradient, totals, dots = gradient.contiguous(), None, None
        if ctx.needs_input_grad[0]:
            totals = gradient.new_zeros(ctx.shape)
            kernels.spread_sums(_at(parts, totals, gradient), terms, gradient.device)
        if ctx.needs_input_grad[1]:
            dots = torch.empty_like(terms.scales)
            kernels.dot_rows(_at(parts, replies, gradient), terms, dots)
        return totals, dots, None, None, None


def _at(parts: np.ndarray, rows: torch.Tensor, sums: torch.Tensor) -> np.ndarray:
    parts = parts.copy()
    parts[:, ROWS] += rows.data_ptr()
    parts[:, SUMS] += sums.data_ptr()
    return parts
