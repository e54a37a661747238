"""Turns looked-up vectors into a collection's outputs, the same way sharded or not."""

from collections.abc import Collection, Sequence

import torch
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedTensor

from .features import Batch, Lookup


def pooling_weights(batch: Batch, is_weighted: bool) -> torch.Tensor | None:
    """The weights to pool with. Also refuses a batch that cannot be pooled, before any remap."""
    owner = f"Table '{batch.lookups[0].table}'"
    if batch.inverse is None and len(set(batch.bags)) > 1:
        raise ValueError(
            f"{owner}: the features have different batch sizes, {batch.bags}. Give the "
            "KeyedJaggedTensor inverse_indices, which say each sample's bag."
        )
    if not is_weighted:
        return None
    if batch.weights is None and not len(batch.ids):
        return batch.ids.float()
    if batch.weights is None or batch.weights.shape != batch.ids.shape:
        raise ValueError(f"{owner} is weighted, so the batch needs one weight for each id.")
    return batch.weights.float().contiguous()


def pooled_output(
    lookups: Sequence[Lookup],
    parts: Sequence[tuple[Batch, Sequence[torch.Tensor]]],
    mean_tables: Collection[str],
) -> KeyedTensor:
    """The pooled output, from batches and the [width, dim] sums of each of their lookups."""
    pooled = {}
    for batch, sums in parts:
        for i, (lookup, vectors) in enumerate(zip(batch.lookups, sums, strict=True)):
            if lookup.table in mean_tables:
                vectors = vectors / batch.lengths[i].clamp(min=1).unsqueeze(1)
            if batch.inverse is not None:
                vectors = vectors.index_select(0, batch.inverse[i])
            elif batch.bags[i] < len(vectors):
                vectors = vectors[: batch.bags[i]]
            pooled[lookup.name] = vectors
    names = [lookup.name for lookup in lookups]
    columns = [pooled[name] for name in names]
    return KeyedTensor(names, [column.shape[1] for column in columns], torch.cat(columns, dim=1))


def sequence_output(
    lookups: Sequence[Lookup],
    parts: Sequence[tuple[Batch, Sequence[torch.Tensor]]],
    need_indices: bool,
) -> dict[str, JaggedTensor]:
    """The sequence output, from batches and the [ids, dim] vectors of each of their lookups."""
    sequences = {}
    for batch, all_vectors in parts:
        for i, (lookup, vectors) in enumerate(zip(batch.lookups, all_vectors, strict=True)):
            lengths = batch.lengths[i, : batch.bags[i]]
            ids = batch.ids[batch.offsets[i] : batch.offsets[i + 1]] if need_indices else None
            if batch.inverse is not None:
                lengths, places = _repeat_bags(lengths, batch.inverse[i])
                vectors, ids = vectors[places], None if ids is None else ids[places]
            sequences[lookup.name] = JaggedTensor(vectors, weights=ids, lengths=lengths)
    return {lookup.name: sequences[lookup.name] for lookup in lookups}


def _repeat_bags(lengths: torch.Tensor, bags: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The lengths of `bags`, and the places of their ids."""
    starts, repeated = (lengths.cumsum(0) - lengths)[bags], lengths[bags]
    shifts = (starts - (repeated.cumsum(0) - repeated)).repeat_interleave(repeated)
    return repeated, shifts + torch.arange(len(shifts), device=shifts.device)
