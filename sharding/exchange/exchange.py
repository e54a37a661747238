"""The exchange of one collection: requests go to the ids' owners, and a sum comes back for each.

What a rank sends follows from its own batch, and so does not grow with the number of ranks.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torchrec.distributed.comm_ops import alltoall_sequence, get_gradient_division
from torchrec.distributed.dist_data import KJTAllToAll
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from mc_modules.batch.features import Batch
from mc_modules.batch.outputs import assemble, keyed, remapped_features
from mc_modules.batch.select import select
from mc_modules.core.memory import upload
from mc_modules.tables.ranks import describe_failure, failure_from
from mc_modules.tables.table_set import TableSet

from ..torchrec_internals import InputDist
from . import sums
from .layout import Costs, Requests, Routes
from .parcel import Parcel
from .requests import plan_requests
from .segments import places_in, repeat, starts_of


@dataclass
class Sent:
    """What a rank keeps of its own batch. None of it shares memory with the user's features."""

    batch: Batch  # for the output
    terms: Batch  # its bags, with the places of replies for ids
    asks: np.ndarray  # [lookups, ranks]

    def record_stream(self, stream: torch.Stream) -> None:
        self.batch.record_stream(stream)
        self.terms.record_stream(stream)


class Received(NamedTuple):
    """What all ranks ask of this one."""

    batch: Batch  # with a bag for each request
    places: torch.Tensor  # of each request's reply, in the tensor of its width
    asks: np.ndarray  # [lookups, ranks]
    shapes: list[tuple[int, int]]  # of those tensors


class Exchange:
    """`send`, `receive` and `reply`, which every rank calls in that order.

    Args:
        tables: A sharded collection's.
        needs_rows: Whether each id's row is returned, so that none may be summed by its owner.
        codecs: TorchRec's, for replies and their gradients.
        dtype: Of the replies and of the output.
        gradient_limits: For tables that clip the gradient of each vector in the output.
    """

    def __init__(
        self,
        tables: TableSet,
        needs_rows: bool,
        codecs: Any = None,
        dtype: torch.dtype = torch.float32,
        gradient_limits: Mapping[str, float] | None = None,
    ) -> None:
        self._tables, self._ranks, self._outline = tables, tables.ranks, tables.outline
        self._codecs, self._dtype = codecs, dtype
        self._device = torch.empty(0, device=tables.ranks.device).device  # "cuda" gets its index
        own = [tables[lookup.table] for lookup in tables.outline.lookups]
        owned = np.array([[len(span) for span in table.owners] for table in own], np.int64)
        self._dims = [table.config.embedding_dim if table.has_weights else 1 for table in own]
        self._routes = Routes(
            np.array([table.id_map.num_partitions if table.id_map else 0 for table in own]),
            owned.cumsum(axis=1) - owned,
            np.array(self._dims),
        )
        self._limits = gradient_limits and [gradient_limits.get(t.name, math.inf) for t in own]
        self._costs = None
        if tables.outline.pooled and not needs_rows:
            per_id = 12 if tables.outline.is_weighted else 8
            self._costs = Costs(4 + 2 * self._routes.dims * self._bytes_per_value(), per_id)
        self.input_dist = InputDist(KJTAllToAll(self._ranks.group, [1] * self._ranks.size))

    def send(self, features: KeyedJaggedTensor) -> tuple[Any, Sent | Exception]:
        """Start to send requests. It changes nothing, so a pipeline runs it a batch ahead.

        A bad batch is not raised here: its error travels instead, and `receive` raises it.
        """
        if self._ranks.device.type == "meta":
            raise RuntimeError(
                f"The tables {list(self._tables.tables)} were sharded onto the meta device, so "
                "they have shapes but no rows. Give DistributedModelParallel a real device."
            )
        try:
            batch = select(features, self._outline, wait=True)
            if batch.ids.device != self._device:
                raise ValueError(
                    f"Table '{batch.lookups[0].table}': the ids are on {batch.ids.device} and the "
                    f"table is on {self._device}. Move the batch with .to()."
                )
            learns_scales = batch.scales is not None and batch.scales.requires_grad
            hashed = self._tables.preprocess(batch, wait=True)
            requests = plan_requests(hashed, self._routes, None if learns_scales else self._costs)
            parcel = Parcel.of(requests, self._outline.is_weighted)
            sent = Sent(self._kept(batch), _terms(batch, requests), requests.asks)
        except Exception as error:
            shape = len(self._dims), self._ranks.size, self._device
            return self.input_dist(Parcel.of_failure(describe_failure(error), *shape)), error
        return self.input_dist(parcel), sent

    def receive(self, sent: Sent | Exception | None, parcel: Parcel) -> Received:
        """The requests that have arrived. If any rank had a bad batch, every rank raises."""
        ids, kinds, scales, sizes, asks, has_repeats, failures = parcel.contents
        for rank, failure in failures.items():
            error = failure_from(
                failure, f"Rank {rank} has a bad batch, so this collection took no step. "
            )
            raise error from sent if isinstance(sent, Exception) else None
        lengths, counts = (-kinds).clamp_(min=1), None
        if has_repeats:
            counts = kinds.clamp(min=1)
            if len(ids) > len(kinds):
                counts = counts.repeat_interleave(lengths, output_size=len(ids))
        totals = sizes.sum(axis=1).tolist(), asks.sum(axis=1).tolist()
        batch = Batch(self._outline.lookups, ids, totals[0], lengths, totals[1], scales, counts)
        places = places_in(self._routes.reply_starts(asks), asks, ids.device)
        replies = self._routes.reply_sizes(asks).sum(axis=1).tolist()
        return Received(batch, places, asks, list(zip(replies, self._routes.widths, strict=True)))

    def reply(
        self, sent: Sent, received: Received, replies: Sequence[torch.Tensor]
    ) -> Callable[[], Any]:
        """Start to return the vectors. The result waits for this rank's, and gives its output."""
        given, taken = (self._routes.reply_sizes(own.asks) for own in (received, sent))
        values, sizes = self._joined([reply.to(self._dtype) for reply in replies], given)
        pieces = self._pieces(taken)
        pending = alltoall_sequence(
            values.view(-1, 1),
            None,
            None,
            torch.empty(0, device="cpu"),  # no lengths: nothing is to be permuted
            pieces.sum(axis=1).tolist(),
            sizes,
            group=self._ranks.group,
            codecs=self._codecs,
        )
        return lambda: self._output(sent, self._parted(pending.wait().view(-1).float(), pieces))

    def reply_with_rows(
        self, sent: Sent, received: Received, rows: torch.Tensor
    ) -> KeyedJaggedTensor:
        """This rank's features, with rows of the whole tables for ids."""
        batch, device = received.batch, rows.device
        firsts = [self._tables[lookup.table].rows.start for lookup in batch.lookups]
        rows = rows + repeat(np.array(firsts), np.array(batch.sizes), device)
        by_rank = torch.empty_like(rows)
        by_rank[places_in(starts_of(received.asks.T).T, received.asks, device)] = rows
        sizes = received.asks.sum(axis=0).tolist(), sent.asks.sum(axis=0).tolist()
        by_rank = self._ranks.all_to_all(by_rank, *sizes)
        # Terms count their places within a width, so each width's rows are put in that order.
        starts, picks = starts_of(sent.asks.T).T, sent.terms.ids.split(sent.terms.sizes)
        by_width = {
            width: by_rank[places_in(starts[own].T, sent.asks[own].T, device)]
            for width in self._routes.widths
            for own in [self._routes.dims == width]
        }
        own_rows = [by_width[dim][own] for dim, own in zip(self._dims, picks, strict=True)]
        return remapped_features(sent.batch, torch.cat(own_rows))

    def _kept(self, batch: Batch) -> Batch:
        """A pipeline may free the user's features as soon as they have been sent."""
        tensors = {name: getattr(batch, name) for name in ("lengths", "weights", "inverse")}
        copies = {name: value.clone() for name, value in tensors.items() if value is not None}
        ids = batch.ids.clone() if self._outline.need_indices else batch.ids.new_empty(0)
        kept = replace(batch, ids=ids, scales=None, **copies)
        if batch.inverse is not None and not self._outline.pooled:  # here, where we may wait
            pairs = zip(batch.lengths.split(batch.bags), batch.inverse, strict=True)
            kept.written_out = torch.stack([own[bags].sum() for own, bags in pairs]).tolist()
        return kept

    def _output(self, sent: Sent, replies: list[torch.Tensor]) -> Any:
        batch, outline = sent.batch, self._outline
        if not outline.pooled:
            vectors = sums.in_sequence(sent.terms, replies[0]).to(self._dtype)
            self._clip_gradient(vectors, batch.sizes, (-1, 1))
            return assemble(outline, batch, vectors.split(batch.sizes))
        values = sums.pooled(sent.terms, self._dims, replies).to(self._dtype)
        self._clip_gradient(values, self._dims, (1, -1))
        if not outline.means and batch.inverse is None:
            return keyed(batch, self._dims, values)
        columns = zip(values.split(self._dims, dim=1), batch.bags, strict=True)
        return assemble(outline, batch, [own if len(own) == n else own[:n] for own, n in columns])

    def _clip_gradient(
        self, vectors: torch.Tensor, sizes: list[int], shape: tuple[int, int]
    ) -> None:
        """Clamp the gradient of `vectors`, of which each lookup has `sizes` lines or columns.

        FBGEMM's limit applies to a gradient that has been divided by the number of ranks.
        """
        if self._limits and vectors.requires_grad:
            divisor = self._ranks.size if get_gradient_division() else 1
            own = torch.from_numpy(np.array(self._limits) * divisor).to(vectors.dtype)
            lookups = repeat(np.arange(len(sizes)), np.array(sizes), vectors.device)
            limits = upload(own, vectors.device)[lookups].view(shape)
            vectors.register_hook(lambda gradient: gradient.clamp(-limits, limits))

    def _bytes_per_value(self) -> int:
        codec = self._codecs and self._codecs.forward
        return (
            getattr(codec, "quantized_dtype", self._dtype).itemsize
            if codec
            else self._dtype.itemsize
        )

    def _pieces(self, replies: np.ndarray) -> np.ndarray:
        """[ranks, widths + 1]: the values of each width, then padding to whole rows of a codec."""
        values, codecs = replies.T * self._routes.widths, self._codecs
        contexts = [] if codecs is None else [codecs.forward, codecs.backward]
        rows = [getattr(codec.create_context(), "row_dim", 1) for codec in contexts]
        padding = -values.sum(axis=1, keepdims=True) % math.lcm(*(max(row, 1) for row in rows))
        return np.concatenate([values, padding], axis=1)

    def _joined(
        self, replies: list[torch.Tensor], counts: np.ndarray
    ) -> tuple[torch.Tensor, list[int]]:
        """The replies of all widths as one flat tensor in order of rank, and each rank's share."""
        pieces = self._pieces(counts)
        values = replies[0]
        if len(replies) > 1 or pieces[:, -1].any():
            flat = [*(reply.view(-1) for reply in replies), values.new_zeros(pieces[:, -1].sum())]
            split = [own.split(sizes) for own, sizes in zip(flat, pieces.T.tolist(), strict=True)]
            values = torch.cat(
                [piece for for_rank in zip(*split, strict=True) for piece in for_rank]
            )
        return values, pieces.sum(axis=1).tolist()

    def _parted(self, values: torch.Tensor, pieces: np.ndarray) -> list[torch.Tensor]:
        """The inverse of `_joined`."""
        widths = self._routes.widths
        if len(widths) == 1 and not pieces[:, -1].any():
            return [values.view(-1, widths[0])]
        split, stride = values.split(pieces.ravel().tolist()), len(widths) + 1
        return [torch.cat(split[i::stride]).view(-1, width) for i, width in enumerate(widths)]


def _terms(batch: Batch, requests: Requests) -> Batch:
    parts = requests.asks.sum(axis=1).tolist()
    sizes = [n if one else p for n, p, one in zip(batch.sizes, parts, requests.by_id, strict=True)]
    scales = batch.scales
    if scales is not None:  # an owner scales the parts that it sums
        pieces = zip(scales.split(batch.sizes), sizes, requests.by_id, strict=True)
        scales = torch.cat([own if one else own.new_ones(size) for own, size, one in pieces])
    return Batch(batch.lookups, requests.picks, sizes, requests.lengths, batch.bags, scales)
