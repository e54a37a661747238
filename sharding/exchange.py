"""The exchange of one collection: requests go to the ids' owners, and a sum comes back for each.

What a rank sends follows from its own batch, and so does not grow with the number of ranks.
"""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torchrec.distributed.comm_ops import get_gradient_division
from torchrec.distributed.dist_data import KJTAllToAll
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.types import Awaitable, QuantizedCommCodecs
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.streamable import Multistreamable

from mc_modules.batch.features import Batch, Reads
from mc_modules.batch.outputs import keyed, remapped_features, sequences, written_out
from mc_modules.batch.select import select
from mc_modules.core import requests as wire
from mc_modules.core.bags import Bags, edges_of
from mc_modules.core.memory import empty, repeat, upload
from mc_modules.core.requests import Form, WireLayout
from mc_modules.tables.ranks import PREFIX, describe_failure, error_in, headers_of, numbers_in
from mc_modules.tables.stack import Step
from mc_modules.tables.table_set import TableSet

from .fused.weights import FusedStack
from .torchrec_internals import InputDist, mark_as_waited
from .transport import Deferred, PackedRequests, Replies, Wire

# A sum of many gradients fits these types if each of them does.
_WIDE_RANGE = torch.float32, torch.bfloat16


class Sent(NamedTuple):
    """What a rank keeps of its own batch. None of it shares memory with the user's features."""

    batch: Batch  # for the output
    terms: Bags  # its bags, with the starts of replies for ids
    layout: WireLayout


class Received(NamedTuple):
    """What all ranks ask of this one."""

    reads: Reads  # with a bag for each request
    layout: WireLayout


@dataclass
class Context(Multistreamable):
    """One batch on its way. A pipeline has several at once."""

    error: Exception | None = None  # if the batch is bad, in place of `sent`
    sharding_contexts: list[PackedRequests] = field(default_factory=list)  # TorchRec fills them in
    sent: Sent = field(init=False)
    received: Received = field(init=False)
    step: Step = field(init=False)

    def record_stream(self, stream: torch.Stream) -> None:
        if hasattr(self, "sent"):
            self.sent.batch.record_stream(stream)
            self.sent.terms.record_stream(stream)


class Exchange:
    """`send`, `receive` and `reply`, which every rank calls in that order.

    Args:
        tables: A sharded collection's.
        needs_rows: Whether each id's row is returned, so that none may be summed by its owner.
        codecs: TorchRec's, for replies and their gradients.
        dtype: Of the output, and of the replies if there are no codecs.
        gradient_limits: For tables that clip the gradient of each vector in the output.
    """

    def __init__(
        self,
        tables: TableSet,
        needs_rows: bool,
        codecs: QuantizedCommCodecs | None = None,
        dtype: torch.dtype = torch.float32,
        gradient_limits: Mapping[str, float] | None = None,
    ) -> None:
        self._tables, self._ranks, self._outline = tables, tables.ranks, tables.outline
        self._dtype, self._needs_rows = dtype, needs_rows
        self._device = torch.empty(0, device=tables.ranks.device).device  # "cuda" gets its index
        lookups = tables.outline.lookups
        self._own = own = [tables[lookup.table] for lookup in lookups]
        self._digest = zlib.crc32(repr(lookups).encode())
        self._dims = np.array([t.config.embedding_dim if t.has_weights else 1 for t in own])
        self._order = np.array([lookups.index(lookup) for lookup in tables.lookups])
        self._first_rows = np.array([table.rows.start for table in own])[self._order]
        self._bases = self._first_rows * [own[i].id_map is None for i in self._order]
        self._limits = gradient_limits and [gradient_limits.get(t.name, math.inf) for t in own]

        self._wire = Wire(self._ranks, codecs, dtype)
        # Where a gradient travels in a narrow type, each sample's goes alone, as in TorchRec.
        self._merges = self._wire.dtypes[1] in _WIDE_RANGE

        owned = np.array([[len(span) for span in table.owners] for table in own], np.int64)
        self._routes = routes = np.zeros((len(own), wire.LOOKUP_FIELDS + owned.shape[1]), np.int64)
        routes[:, wire.PARTITIONS] = [t.id_map.num_partitions if t.id_map else 0 for t in own]
        routes[:, wire.NUM_ROWS] = owned.sum(1) * [t.has_weights and not t.id_map for t in own]
        routes[:, wire.OWNERS] = np.count_nonzero(owned, axis=1)
        both_ways = sum(dtype.itemsize for dtype in self._wire.dtypes)
        routes[:, wire.REQUEST_BYTES] = 4 + self._dims * both_ways
        routes[:, wire.ID_BYTES] = 12 if tables.outline.is_weighted else 8
        routes[:, wire.LOOKUP_FIELDS :] = owned.cumsum(axis=1) - owned
        self.input_dist = InputDist(KJTAllToAll(self._ranks.group, [1] * self._ranks.size))

    def send(self, ctx: Context, features: KeyedJaggedTensor) -> Awaitable:
        """Start to send the requests' sizes. It changes nothing, so a pipeline runs it ahead.

        A bad batch is not raised here: its error travels instead, and `receive` raises it.
        """
        if self._ranks.device.type == "meta":
            raise RuntimeError(
                f"The tables {list(self._tables.tables)} were sharded onto the meta device, so "
                "they have shapes but no rows. Give DistributedModelParallel a real device."
            )
        ranks, digest = self._ranks.size, self._call_digest()
        try:
            ctx.sent, words, counts = self._requests(features)
        except Exception as error:
            headers = headers_of(digest, f"\0{describe_failure(error)}", np.empty((ranks, 0)))
            words = torch.empty(headers.size, dtype=torch.int32, device=self._device)
            ctx.error, splits = error, [headers.shape[1]] * ranks
        else:
            headers = headers_of(digest, "", counts.reshape(-1, ranks).T)
            splits = ctx.sent.layout.words
        ctx.sharding_contexts = [packed := PackedRequests.of(headers, words, splits)]
        return self.input_dist(packed)

    def _call_digest(self) -> int:
        mode, weights = bytes([self._tables.training]), self._tables.weights
        if isinstance(weights, FusedStack):
            mode += (weights.learning & torch.is_grad_enabled()).tobytes()
        return zlib.crc32(mode, self._digest)

    def _requests(self, features: KeyedJaggedTensor) -> tuple[Sent, torch.Tensor, np.ndarray]:
        batch, pooled = select(features, self._outline, wait=True), self._outline.pooled
        if batch.ids.device != self._device:
            raise ValueError(
                f"Table '{batch.lookups[0].table}': the ids are on {batch.ids.device} and the "
                f"table is on {self._device}. Move the batch with .to()."
            )
        routes = self._routes.copy()
        routes[:, wire.SIZE], routes[:, wire.BAGS] = batch.sizes, batch.bags
        routes[1:, wire.FIRST] = routes[:-1, wire.SIZE].cumsum()
        routes[1:, wire.FIRST_BAG] = routes[:-1, wire.BAGS].cumsum()
        learns_scales = batch.scales is not None and batch.scales.requires_grad
        if pooled and not (self._needs_rows or learns_scales):
            form = Form.CHEAPER if self._merges else Form.BY_PART
        else:
            form = Form.BY_ID if self._merges else Form.SINGLY
        bags = Bags(self._tables.hashed(batch).ids, batch.offsets if pooled else None, batch.scales)
        counted = self._tables.kernels.count_requests(routes, bags, form)
        if counted.is_bad.any():
            raise ValueError(self._own[counted.is_bad.argmax()].rows_wanted)
        layout = self._layout(counted.counts)
        words = empty((sum(layout.words),), torch.int32, self._device)
        terms = counted.write(layout.segments, words)
        return Sent(self._kept(batch, learns_scales), terms, layout), words, counted.counts

    def _layout(self, counts: np.ndarray, order: np.ndarray | None = None) -> WireLayout:
        header, scaled = PREFIX + 2 * len(self._dims), self._outline.is_weighted
        return WireLayout.of(counts, self._dims, scaled, self._wire.unit, header, order)

    def _kept(self, batch: Batch, learns_scales: bool) -> Batch:
        """A pipeline may free the user's features as soon as they have been sent."""
        outline, inverse = self._outline, batch.inverse
        weights = batch.weights if self._needs_rows else None
        needs_lengths = outline.means or self._needs_rows or not outline.pooled
        return replace(
            batch,
            ids=batch.ids.clone() if outline.need_indices else batch.offsets[:0],
            scales=batch.scales.clone() if learns_scales and batch.scales is not None else None,
            lengths=batch.lengths.clone() if needs_lengths else batch.offsets[:0],
            weights=None if weights is None else weights.clone(),
            written_out=None if inverse is None or outline.pooled else written_out(batch),
        )

    def receive(self, ctx: Context, packed: PackedRequests) -> Received:
        """The requests that have arrived. If any rank had a bad batch, every rank raises."""
        ranks, scaled = self._ranks.size, self._outline.is_weighted
        if (numbers := numbers_in(packed.headers)) is None:
            preface = "Rank {} has a bad batch, so this collection took no step. "
            error = error_in(packed.words, packed.splits, preface)
            assert error is not None
            raise error from ctx.error
        counts = numbers.T.reshape(2, -1, ranks).astype(np.int64)
        layout = self._layout(counts, self._order)
        layout.segments[:, :, wire.BASE] = self._bases[:, None]
        own = self._tables.kernels.unpack_requests(layout.segments, packed.words, scaled)
        sizes, bags = counts.sum(2)[:, self._order].tolist()
        reads = Reads(self._tables.lookups, own.ids, sizes, own.offsets, bags, own.scales)
        reads.places, reads.extent, reads.counts = own.places, sum(layout.replies), own.counts
        return Received(reads, layout)

    def read_ahead(self, ctx: Context, packed: PackedRequests) -> None:
        """Have the stores start on requests that have arrived, unless any batch was bad."""
        if numbers_in(packed.headers) is not None:
            self._tables.read_ahead(self.receive(ctx, packed).reads)

    def reply(self, ctx: Context, vectors: torch.Tensor) -> Deferred:
        """Start to return the `vectors`. The result waits for this rank's, and is its output."""
        replies = Replies(self._wire, ctx.received.layout.replies, ctx.sent.layout.replies)
        return Deferred(partial(self._output, ctx.sent, replies, replies.send(vectors)))

    def _output(
        self, sent: Sent, replies: Replies, link: torch.Tensor
    ) -> KeyedTensor | dict[str, JaggedTensor]:
        batch, outline, dims = sent.batch, self._outline, self._dims
        sums = replies.summed(link, self._tables.kernels, sent.terms, batch, dims)
        self._clip_gradient(sums, batch)
        if outline.pooled:
            return keyed(outline, batch, dims.tolist(), sums, self._dtype)
        return sequences(outline, batch, sums, self._dtype)

    def _clip_gradient(self, sums: torch.Tensor, batch: Batch) -> None:
        """FBGEMM's limit applies to a gradient that has been divided by the number of ranks."""
        if self._limits and sums.requires_grad:
            own = np.array(self._limits, np.float32)
            own *= self._ranks.size if get_gradient_division() else 1
            if self._outline.pooled:
                limits = upload(own.repeat(self._dims), sums.device)
            else:
                limits = repeat(own, batch.sizes, sums.device)[:, None]
            sums.register_hook(lambda gradient: gradient.clamp(-limits, limits))

    def reply_with_rows(self, ctx: Context, rows: torch.Tensor) -> Deferred:
        """This rank's features, with rows of the whole tables for ids."""
        sent, (reads, layout), by_rank = ctx.sent, ctx.received, torch.empty_like(rows)
        assert reads.places is not None and sent.terms.picks is not None
        firsts = repeat(self._first_rows, reads.sizes, rows.device)
        by_rank[_numbered(reads.places, layout)] = rows + firsts
        sizes = (own.segments[:, :, wire.REQUESTS].sum(0).tolist() for own in (layout, sent.layout))
        by_rank = self._ranks.all_to_all(by_rank, *sizes)
        features = remapped_features(sent.batch, by_rank[_numbered(sent.terms.picks, sent.layout)])
        return Deferred(lambda: features)


def _numbered(starts: torch.Tensor, layout: WireLayout) -> torch.Tensor:
    """For the replies that have these `starts`, how many come before each."""
    segments = layout.segments[layout.segments[:, :, wire.REQUESTS] > 0]
    segments = segments[segments[:, wire.REPLIES_AT].argsort()]
    columns = segments[:, wire.REPLIES_AT], segments[:, wire.DIM]
    before = edges_of(segments[:, wire.REQUESTS])[:-1]
    lines = upload(np.stack([*columns, before]), starts.device)
    firsts, dims, earlier = lines[:, torch.searchsorted(lines[0], starts, right=True) - 1]
    return earlier + (starts - firsts) // dims


class ReadingAhead(Awaitable):
    """Waits for the exchange of a batch's sizes, then for its requests, and shows the stores those.

    In a pipeline that is before the backward of the batch ahead, so reads from a store can overlap
    it. A fused exchange shows its requests to nobody until their own forward, so a collection
    with a store outside memory stays out of the fusion.
    """

    def __init__(self, exchange: Exchange, ctx: Context, sizes: Awaitable) -> None:
        super().__init__()
        self._exchange, self._ctx, self._sizes = exchange, ctx, sizes

    def _wait_impl(self) -> Awaitable:
        (requests,) = KJTListSplitsAwaitable([self._sizes], self._ctx).wait().awaitables
        packed = requests.wait()
        self._exchange.read_ahead(self._ctx, packed)
        mark_as_waited(requests, packed)
        return requests
