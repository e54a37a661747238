"""Looks rows up in an unsharded embedding collection, one feature at a time.

The collection's own forward finds features by name, so it could not give one feature different
rows in different tables.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import embedding_bag, pad
from torchrec.modules.embedding_configs import PoolingType

from .features import Batch
from .stand_ins import StandIns


def mean_tables(configs: Sequence[Any]) -> set[str]:
    """The tables whose sums are divided by the lengths of their bags."""
    return {config.name for config in configs if config.pooling == PoolingType.MEAN}


def bag_offsets(lengths: torch.Tensor) -> torch.Tensor:
    """Along the last dimension: where each bag starts, then where the last ends."""
    return pad(lengths.cumsum(-1), (1, 0))


def sum_bags(
    bag: Any, rows: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor | None
) -> torch.Tensor:
    """float32[bags, dim]: sums of the rows of an `nn.EmbeddingBag`, whatever its mode."""
    table = bag.weight
    return embedding_bag(
        rows,
        table,
        offsets,
        mode="sum",
        sparse=bag.sparse,
        per_sample_weights=None if weights is None else weights.to(table.dtype),
        include_last_offset=True,
    ).float()


def pooled_sums(
    bags: Any,
    batch: Batch,
    rows: torch.Tensor,
    weights: torch.Tensor | None,
    stand_ins: StandIns | None = None,
) -> list[torch.Tensor]:
    """Each lookup's sums, from an `EmbeddingBagCollection`'s `embedding_bags`."""
    if stand_ins is not None:
        return stand_ins.added_to(pooled_sums(bags, *stand_ins.without(rows, weights)), weights)
    sizes = batch.sizes
    split_weights = [None] * len(sizes) if weights is None else weights.split(sizes)
    parts = zip(
        batch.lookups, rows.split(sizes), bag_offsets(batch.lengths), split_weights, strict=True
    )
    return [sum_bags(bags[lookup.table], r, offsets, w) for lookup, r, offsets, w in parts]


def sequence_vectors(
    embeddings: Any, batch: Batch, rows: torch.Tensor, stand_ins: StandIns | None = None
) -> list[torch.Tensor]:
    """Each lookup's vectors, from an `EmbeddingCollection`'s `embeddings`."""
    parts = zip(batch.lookups, rows.split(batch.sizes), strict=True)
    vectors = [embeddings[lookup.table](part).float() for lookup, part in parts]
    return vectors if stand_ins is None else stand_ins.put_in(vectors)
