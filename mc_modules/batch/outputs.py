"""Builds a collection's outputs, the same way eager, exported, sharded and served."""

from collections.abc import Sequence

import torch
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from .features import Batch, Outline


def assemble(
    outline: Outline, batch: Batch, vectors: Sequence[torch.Tensor]
) -> KeyedTensor | dict[str, JaggedTensor]:
    """The output for `batch`, from each lookup's [bags, dim] sums or [ids, dim] vectors."""
    if not outline.pooled:
        return _sequences(outline, batch, vectors)
    columns = list(vectors)
    for i, lengths in enumerate(batch.lengths.split(batch.bags)) if outline.means else ():
        if batch.lookups[i].table in outline.means:
            columns[i] = columns[i] / lengths.clamp(min=1)[:, None]
    if batch.inverse is not None:
        pairs = zip(columns, batch.inverse, strict=True)
        columns = [sums.index_select(0, bags) for sums, bags in pairs]
    return keyed(batch, [column.shape[1] for column in columns], torch.cat(columns, dim=1))


def keyed(batch: Batch, dims: list[int], values: torch.Tensor) -> KeyedTensor:
    """A pooled output, from each sample's vectors side by side."""
    return KeyedTensor([lookup.name for lookup in batch.lookups], dims, values)


def remapped_features(batch: Batch, rows: torch.Tensor) -> KeyedJaggedTensor:
    """The features of `batch` with `rows` in place of its ids."""
    names = [lookup.name for lookup in batch.lookups]
    return KeyedJaggedTensor(
        names,
        rows,
        batch.weights,
        batch.lengths,
        stride=None if batch.variable else batch.bags[0],
        stride_per_key_per_rank=[[bags] for bags in batch.bags] if batch.variable else None,
        length_per_key=batch.sizes,
        inverse_indices=None if batch.inverse is None else (names, batch.inverse),
    )


def _sequences(
    outline: Outline, batch: Batch, all_vectors: Sequence[torch.Tensor]
) -> dict[str, JaggedTensor]:
    sequences = {}
    all_ids = batch.ids.split(batch.sizes) if outline.need_indices else None
    for i, lengths in enumerate(batch.lengths.split(batch.bags)):
        vectors, ids = all_vectors[i], None if all_ids is None else all_ids[i]
        if batch.inverse is not None:
            total = None if batch.written_out is None else batch.written_out[i]
            lengths, places = _repeat_bags(lengths, batch.inverse[i], total)
            vectors, ids = vectors[places], None if ids is None else ids[places]
        sequences[batch.lookups[i].name] = JaggedTensor(vectors, weights=ids, lengths=lengths)
    return sequences


def _repeat_bags(
    lengths: torch.Tensor, bags: torch.Tensor, total: int | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The lengths of `bags`, and the places of their ids. Without their `total`, it waits."""
    starts, repeated = (lengths.cumsum(0) - lengths)[bags], lengths[bags]
    shifts = (starts - (repeated.cumsum(0) - repeated)).repeat_interleave(
        repeated, output_size=total
    )
    return repeated, shifts + torch.arange(len(shifts), device=shifts.device)
