"""Sends ids to the ranks that own them, and rows back."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torchrec.distributed.dist_data import KJTAllToAll, SequenceEmbeddingsAllToAll
from torchrec.distributed.sharding.sequence_sharding import SequenceShardingContext
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from mc_modules.core.backends import backend_for
from mc_modules.features import Batch, Lookup

from .torchrec_internals import InputDist


class Exchange:
    """The all-to-all of the lookups that share a sharding type.

    Args:
        lookups: In the order in which the embedding kernels take them.
        routes: Row-wise: each table's partition count (0 if it is not managed), then each rank's
            first partition (or row). Table-wise: None, and `lookups` are in order of rank.
        per_rank: How many lookups each rank receives.
    """

    def __init__(
        self,
        lookups: Sequence[Lookup],
        routes: Mapping[str, list[int]] | None,
        per_rank: list[int],
        group: dist.ProcessGroup,
        device: torch.device,
        backend: str,
    ) -> None:
        self.lookups, self._group, self._backend = lookups, group, backend
        self.input_dist = InputDist(KJTAllToAll(group, per_rank))
        self._return_dist = SequenceEmbeddingsAllToAll(group, per_rank, device)
        self._names = [lookup.name for lookup in lookups]
        self._routes = None
        if routes is None:
            first = sum(per_rank[: group.rank()])
            self.local_lookups = lookups[first : first + per_rank[group.rank()]]
        else:
            self.local_lookups = lookups
            self._routes = torch.tensor([routes[lookup.table] for lookup in lookups], device=device)

    @property
    def is_row_wise(self) -> bool:
        return self._routes is not None

    def send(
        self, batch: Batch, weights: torch.Tensor | None
    ) -> tuple[Any, SequenceShardingContext]:
        """Start the exchange. TorchRec's awaitables fill in the context's splits."""
        names, ids, lengths, sizes = self._names, batch.ids, batch.lengths, batch.sizes
        positions = None
        if self._routes is not None:
            kernels = backend_for(self._backend, ids.device)
            ids, lengths, positions = kernels.route(ids, lengths, self._routes)
            names, sizes = names * self._group.size(), lengths.sum(dim=2).view(-1).tolist()
            if weights is not None:
                weights = torch.empty_like(weights).scatter_(0, positions, weights)
        else:  # a pipeline can free what was sent, and the output still needs the batch
            ids, lengths = ids.clone(), lengths.clone()
            weights = None if weights is None else weights.clone()
        features = KeyedJaggedTensor(
            names, ids, weights, lengths.view(-1), stride=lengths.shape[-1], length_per_key=sizes
        )
        context = SequenceShardingContext(unbucketize_permute_tensor=positions)
        return self.input_dist(features), context

    def received(self, features: KeyedJaggedTensor, context: SequenceShardingContext) -> Batch:
        """The ids that every rank sent to this one."""
        count, width = len(self.local_lookups), sum(context.batch_size_per_rank)
        lengths = context.lengths_after_input_dist = features.lengths().view(count, width)
        offsets = [0, *accumulate(features.length_per_key())]
        weights = features.weights_or_none()
        return Batch(
            self.local_lookups, features.values(), offsets, lengths, weights, [width] * count
        )

    def send_back(
        self, rows: torch.Tensor, context: SequenceShardingContext
    ) -> Callable[[], torch.Tensor]:
        """Start returning a row for each id received. The result waits for this rank's own."""
        pending = self._return_dist(
            rows.view(-1, 1),
            lengths=context.lengths_after_input_dist,
            input_splits=context.input_splits,
            output_splits=context.output_splits,
            unbucketize_permute_tensor=context.unbucketize_permute_tensor,
            batch_size_per_rank=context.batch_size_per_rank,
            sparse_features_recat=context.sparse_features_recat,
        )
        return lambda: pending.wait().view(-1)


def as_features(batch: Batch, rows: torch.Tensor) -> KeyedJaggedTensor:
    """A received batch with `rows` for its ids, as an embedding kernel takes it."""
    return KeyedJaggedTensor(
        [lookup.name for lookup in batch.lookups],
        rows,
        batch.weights,
        batch.lengths.view(-1),
        stride=batch.lengths.shape[1],
        length_per_key=batch.sizes,
        offset_per_key=batch.offsets,
    )
