"""Carries requests and replies between ranks, and the replies' gradient back.

`mc_modules.tables.ranks` describes a header, and `mc_modules.core.requests` the words after it.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torchrec.distributed.comm_ops import get_gradient_division
from torchrec.distributed.types import (
    LazyAwaitable,
    LazyGetItemMixin,
    NoOpQuantizedCommCodec,
    QuantizedCommCodec,
    QuantizedCommCodecs,
)

from mc_modules.batch.features import Batch
from mc_modules.core.backends import Backend
from mc_modules.core.bags import FLOAT_BYTES, ROWS, SUMS, Bags, edges_of, parts_of
from mc_modules.core.guards import is_last_backward
from mc_modules.core.memory import empty, upload
from mc_modules.tables.ranks import Ranks

from .torchrec_internals import name_of_codec

_Arrival = Callable[[], torch.Tensor]


class _Key(str):
    """TorchRec hands `dist_init` nothing of the requests that left but a key."""

    requests: "PackedRequests"


class PackedRequests:
    """A rank's requests, with the methods of a KeyedJaggedTensor that `KJTAllToAll` calls.

    So their sizes travel in a pipeline's fused all-to-all, and their headers are read where
    TorchRec reads its own lengths: on the stream of the input dist, which may wait for the device.
    It has one key a rank, and is also the context in which TorchRec notes the `output_splits`.
    """

    def __init__(self, words: torch.Tensor, splits: list[int], header_size: int) -> None:
        self.words, self.splits, self._header_size = words, splits, header_size
        self.output_splits = splits
        # Once it has arrived: as much of each rank's words as our own header is long.
        self.headers: np.ndarray = np.empty(0)

    @classmethod
    def of(cls, headers: np.ndarray, words: torch.Tensor, splits: list[int]) -> "PackedRequests":
        """Each rank's share of `words` starts with room for its header."""
        packed = cls(words, splits, headers.shape[1])
        words.index_copy_(0, packed._header_places(), upload(headers.ravel(), words.device))
        return packed

    @classmethod
    def dist_init(
        cls, keys: list[_Key], tensors: list[torch.Tensor], **_: object
    ) -> "PackedRequests":
        """Those that have arrived."""
        left = keys[0].requests
        return cls(tensors[0], left.output_splits, left._header_size).sync()

    def sync(self) -> "PackedRequests":
        """A pipeline that looks up on another stream counts on this wait, which comes last."""
        headers = self.words.index_select(0, self._header_places()).cpu()
        self.headers = headers.numpy().reshape(len(self.splits), -1)
        return self

    def _header_places(self) -> torch.Tensor:
        edges = edges_of(self.splits)
        places = np.minimum(edges[:-1, None] + np.arange(self._header_size), edges[-1] - 1)
        return upload(places.ravel(), self.words.device)

    def keys(self) -> list[_Key]:
        (key := _Key("requests")).requests = self
        return [key] * len(self.splits)

    def values(self) -> torch.Tensor:
        return self.words

    def device(self) -> torch.device:
        return self.words.device

    def variable_stride_per_key(self) -> bool:
        return True  # so no stride is sent

    def dist_labels(self) -> list[str]:
        return ["values"]

    def dist_tensors(self) -> list[torch.Tensor]:
        return [self.words]

    def dist_splits(self, key_splits: list[int]) -> list[list[int]]:
        return [self.splits]

    def record_stream(self, stream: torch.Stream) -> None:
        self.words.record_stream(stream)


class Wire:
    """Carries flat float32 values in TorchRec's `codecs`, or else as `dtype`."""

    def __init__(
        self, ranks: Ranks, codecs: QuantizedCommCodecs | None, dtype: torch.dtype
    ) -> None:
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

    def _refuse_unless_it_works(self, codec: QuantizedCommCodec) -> None:
        values, context = torch.ones(1, self.unit, device=self.ranks.device), codec.create_context()
        try:
            codec.decode(codec.encode(values, context), context).view(self.unit)
        except Exception as error:  # each of FBGEMM's kernels has its own way to refuse
            raise ValueError(
                f"The quantised comms {name_of_codec(codec)} do not work on {values.device}: "
                f"{error}. Choose another precision in QCommsConfig."
            ) from error

    def send(
        self, codec: QuantizedCommCodec, values: torch.Tensor, sent: list[int], received: list[int]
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
        work = dist.all_to_all_single(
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
    """One batch's, on their way. Each rank is `sent` some of the values, and sends some."""

    def __init__(self, wire: Wire, sent: list[int], received: list[int]) -> None:
        self.wire, self.sent, self.received = wire, sent, received
        self.arrival: _Arrival | None = None  # of the replies, and later of their gradient

    def send(self, values: torch.Tensor) -> torch.Tensor:
        """Returns a link to the `values` for autograd. Keeping it here would make a cycle."""
        return _Leave.apply(values, self)

    def wait(self) -> torch.Tensor:
        arrival, self.arrival = self.arrival, None
        assert arrival is not None
        return arrival()

    def summed(
        self, link: torch.Tensor, kernels: Backend, terms: Bags, batch: Batch, dims: np.ndarray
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
        job = self, kernels, terms, parts_of(0, 1, FLOAT_BYTES * starts, shape[1], dims, edges)
        return _Arrive.apply(link, batch.scales, job, shape, is_padded)


class _Leave(torch.autograd.Function):
    """Apart from `_Arrive`, so that dense layers run while values travel, in both directions."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, replies: Replies) -> torch.Tensor:
        ctx.replies, wire = replies, replies.wire
        replies.arrival = wire.send(wire.codecs[0], values, replies.sent, replies.received)
        return values.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor, None]:
        gradient, ranks = ctx.replies.wait(), ctx.replies.wire.ranks.size
        return gradient.div_(ranks) if ranks > 1 and get_gradient_division() else gradient, None


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        link: torch.Tensor,
        learned_scales: torch.Tensor | None,
        job: tuple[Replies, Backend, Bags, np.ndarray],
        shape: tuple[int, int],
        is_padded: bool,
    ) -> torch.Tensor:
        replies, kernels, terms, parts = job
        values = replies.wait()
        ctx.job = *job, None if learned_scales is None else values
        sums = empty(shape, values.dtype, values.device)
        if is_padded:
            sums.zero_()
        kernels.sum_rows(_at(parts, values, sums), terms, sums.device)
        return sums

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        replies, kernels, terms, parts, values = ctx.job
        if is_last_backward():
            del ctx.job
        gradient, link, dots = gradient.contiguous(), None, None
        if ctx.needs_input_grad[0]:
            totals = empty((sum(replies.received),), gradient.dtype, gradient.device).zero_()
            link = gradient.new_empty(0)
            kernels.spread_sums(_at(parts, totals, gradient), terms, gradient.device)
            wire = replies.wire
            replies.arrival = wire.send(wire.codecs[1], totals, replies.received, replies.sent)
        if ctx.needs_input_grad[1]:
            dots = torch.empty_like(terms.scales)
            kernels.dot_rows(_at(parts, values, gradient), terms, dots)
        return link, dots, None, None, None


def _at(parts: np.ndarray, rows: torch.Tensor, sums: torch.Tensor) -> np.ndarray:
    parts = parts.copy()
    parts[:, ROWS] += rows.data_ptr()
    parts[:, SUMS] += sums.data_ptr()
    return parts


class Deferred(LazyGetItemMixin, LazyAwaitable):
    """An output put together when it is first used, so that dense layers overlap its exchange."""

    def __init__(self, finish: Callable[[], object]) -> None:
        super().__init__()
        self._finish: Callable[[], object] | None = finish
        self._finished: object = None

    @torch.compiler.disable
    def _wait_impl(self) -> object:
        if self._finish is not None:
            self._finished, self._finish = self._finish(), None
        return self._finished
