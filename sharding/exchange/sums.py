"""Adds the replies that a rank got into its own bags."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch.nn.functional import embedding, pad

from mc_modules.batch.features import Batch, bag_offsets
from mc_modules.batch.pooling import sum_bags
from mc_modules.core.guards import is_last_backward

from .. import cpu
from ..cpu.rows import Bags, Part, spread_over_rows, sum_rows


def pooled(terms: Batch, dims: list[int], replies: Sequence[torch.Tensor]) -> torch.Tensor:
    """[bags, all dims]: each lookup's sums side by side, padded to the most bags of any.

    `terms` has places among the `replies` of a lookup's width for ids.
    """
    if cpu.suits(terms.ids.device) and not (
        terms.scales is not None and terms.scales.requires_grad
    ):
        bags = Bags(terms.ids, bag_offsets(terms.lengths), terms.scales)
        return _SumOnCpu.apply(bags, terms.bags, dims, *replies)
    columns, most = {}, max(terms.bags)
    for reply in replies:
        positions = [i for i, dim in enumerate(dims) if dim == reply.shape[1]]
        own = terms.pick(positions)
        sums = sum_bags(reply, own.ids, bag_offsets(own.lengths), own.scales).split(own.bags)
        for i, part in zip(positions, sums, strict=True):
            columns[i] = part if len(part) == most else pad(part, (0, 0, 0, most - len(part)))
    return torch.cat([columns[i] for i in range(len(dims))], dim=1)


def in_sequence(terms: Batch, reply: torch.Tensor) -> torch.Tensor:
    """[ids, dim]: the reply for each id."""
    if cpu.suits(reply.device):
        return _SumOnCpu.apply(Bags(terms.ids, None), [len(terms.ids)], [reply.shape[1]], reply)
    return embedding(terms.ids, reply)


class _SumOnCpu(torch.autograd.Function):
    """Writes straight into the output, which PyTorch's ops would have to join from pieces."""

    @staticmethod
    def forward(
        ctx: Any, bags: Bags, counts: list[int], dims: list[int], *replies: torch.Tensor
    ) -> torch.Tensor:
        ctx.layout, ctx.shapes = (bags, counts, dims), [reply.shape for reply in replies]
        make = torch.empty if min(counts) == max(counts) else torch.zeros
        sums = make(max(counts), sum(dims), dtype=torch.float32, device="cpu")
        sum_rows(bags, _parts(counts, dims, [reply.contiguous() for reply in replies], sums))
        return sums

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        bags, counts, dims = ctx.layout
        if is_last_backward():
            del ctx.layout
        totals = [gradient.new_zeros(shape) for shape in ctx.shapes]
        spread_over_rows(bags, _parts(counts, dims, totals, gradient.contiguous()), 1.0)
        return None, None, None, *totals


def _parts(
    counts: list[int], dims: list[int], replies: Sequence[torch.Tensor], sums: torch.Tensor
) -> list[Part]:
    by_width = {reply.shape[1]: reply for reply in replies}
    spans = pairwise([0, *accumulate(counts)])
    parts = zip(spans, dims, sums.split(dims, dim=1), strict=True)
    return [Part(range(*span), by_width[dim], columns) for span, dim, columns in parts]
