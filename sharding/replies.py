"""Brings replies to the ranks that asked and adds them up; and their gradient the other way."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torchrec.distributed.comm_ops import get_gradient_division
from torchrec.distributed.types import NoOpQuantizedCommCodec

from mc_modules.batch.features import Batch
from mc_modules.core.backends import Backend
from mc_modules.core.bags import FLOAT_BYTES, ROWS, SUMS, Bags, edges_of, parts_of
from mc_modules.core.guards import is_last_backward
from mc_modules.core.memory import empty
from mc_modules.tables.ranks import Ranks

from .torchrec_internals import name_of_codec

_Arrival = Callable[[], torch.Tensor]


class Wire:
    """Carries flat float32 values in TorchRec's `codecs`, or else as `dtype`."""

    def __init__(self, ranks: Ranks, codecs: Any, dtype: torch.dtype) -> None:
        self.ranks = ranks
        self.codecs = (
            (codecs.forward, codecs.backward) if codecs else (NoOpQuantizedCommCodec(),) * 2
        )
        self._cast = torch.float32 if codecs else dtype
        self.dtypes = [
            self._cast if isinstance(own, NoOpQuantizedCommCodec) else own.quantized_dtype
            for own in self.codecs
        ]
        # What a rank gets is whole rows of the codecs.
        self.unit = math.lcm(
            *(max(getattr(c.create_context(), "row_dim", 1), 1) for c in self.codecs)
        )

        for codec in self.codecs if ranks.device.type != "meta" else ():
            self._refuse_unless_it_works(codec)

    def _refuse_unless_it_works(self, codec: Any) -> None:
        values, context = torch.ones(1, self.unit, device=self.ranks.device), codec.create_context()
        try:
            codec.decode(codec.encode(values, context), context).view(self.unit)
        except Exception as error:  # each of FBGEMM's kernels has its own way to refuse
            raise ValueError(
                f"The quantised comms {name_of_codec(codec)} do not work on {values.device}: "
                f"{error}. Choose another precision in QCommsConfig."
            ) from error

    def send(
        self, codec: Any, values: torch.Tensor, sent: list[int], received: list[int]
    ) -> _Arrival:
        """Start to send `sent[r]` of `values` to each rank `r`."""
        if self.ranks.size == 1:
            return values.detach
        context = codec.create_context()
        values = codec.encode(values.to(self._cast).view(-1, self.unit), context)
        if not isinstance(codec, NoOpQuantizedCommCodec):
            sent, received = (
                [codec.calc_quantized_size(n, context) for n in own] for own in (sent, received)
            )
        line, result = values.shape[1:], empty((sum(received),), values.dtype, values.device)
        work: Any = dist.all_to_all_single(
            output=result,
            input=values.view(-1),
            output_split_sizes=received,
            input_split_sizes=sent,
            group=self.ranks.group,
            async_op=True,
        )

        def arrival() -> torch.Tensor:
            work.wait()
            if result.is_cuda:  # a pipeline may have sent on another stream
                result.record_stream(torch.cuda.current_stream(result.device))
            return codec.decode(result.view(-1, *line), context).view(-1).float()

        return arrival


class Replies:
    """One batch's, on their way. Each rank is `sent` some of the `values`, and sends some."""

    def __init__(
        self, wire: Wire, values: torch.Tensor, sent: list[int], received: list[int]
    ) -> None:
        self._trip = _Trip(wire, sent, received)
        self._link = _Leave.apply(values, self._trip)

    def summed(self, kernels: Backend, terms: Bags, batch: Batch, dims: np.ndarray) -> torch.Tensor:
        """The sums of all lookups side by side; or if `terms` has no offsets, a vector for each id.

        `batch` has scales if those are learned.
        """
        if terms.offsets is None:
            edges, shape = edges_of(batch.sizes), (sum(batch.sizes), int(dims[0]))
            starts, is_padded = edges[:-1] * dims, False
        else:
            edges, shape = edges_of(batch.bags), (max(batch.bags), int(dims.sum()))
            starts, is_padded = dims.cumsum() - dims, min(batch.bags) < shape[0]
        job = (
            self._trip,
            kernels,
            terms,
            parts_of(0, 1, FLOAT_BYTES * starts, shape[1], dims, edges),
        )
        return _Arrive.apply(self._link, batch.scales, job, shape, is_padded)


@dataclass
class _Trip:
    wire: Wire
    sent: list[int]
    received: list[int]
    arrival: _Arrival | None = None  # of the replies, and later of their gradient

    def wait(self) -> torch.Tensor:
        arrival, self.arrival = self.arrival, None
        assert arrival is not None
        return arrival()


class _Leave(torch.autograd.Function):
    """Apart from `_Arrive`, so that dense layers run while values travel, in both directions."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, trip: _Trip) -> torch.Tensor:
        ctx.trip = trip
        trip.arrival = trip.wire.send(trip.wire.codecs[0], values, trip.sent, trip.received)
        return values.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor, None]:
        gradient, ranks = ctx.trip.wait(), ctx.trip.wire.ranks.size
        return gradient.div_(ranks) if ranks > 1 and get_gradient_division() else gradient, None


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        link: torch.Tensor,
        learned_scales: torch.Tensor | None,
        job: tuple[_Trip, Backend, Bags, np.ndarray],
        shape: tuple[int, int],
        is_padded: bool,
    ) -> torch.Tensor:
        trip, kernels, terms, parts = job
        replies = trip.wait()
        ctx.job = *job, None if learned_scales is None else replies
        sums = empty(shape, replies.dtype, replies.device)
        if is_padded:
            sums.zero_()
        kernels.sum_rows(_at(parts, replies, sums), terms, sums.device)
        return sums

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        trip, kernels, terms, parts, replies = ctx.job
        if is_last_backward():
            del ctx.job
        gradient, link, dots = gradient.contiguous(), None, None
        if ctx.needs_input_grad[0]:
            totals = empty((sum(trip.received),), gradient.dtype, gradient.device).zero_()
            link = gradient.new_empty(0)
            kernels.spread_sums(_at(parts, totals, gradient), terms, gradient.device)
            trip.arrival = trip.wire.send(trip.wire.codecs[1], totals, trip.received, trip.sent)
        if ctx.needs_input_grad[1]:
            dots = torch.empty_like(terms.scales)
            kernels.dot_rows(_at(parts, replies, gradient), terms, dots)
        return link, dots, None, None, None


def _at(parts: np.ndarray, rows: torch.Tensor, sums: torch.Tensor) -> np.ndarray:
    parts = parts.copy()
    parts[:, ROWS] += rows.data_ptr()
    parts[:, SUMS] += sums.data_ptr()
    return parts
