"""Builds a collection's outputs, the same way eager, exported, sharded and served."""

from collections.abc import Sequence
from operator import itemgetter

import numpy as np
import torch
from torch.nn.functional import pad
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from ..core.bags import edges_of
from ..core.memory import upload
from .features import Batch, Outline, bag_offsets


def assemble(
    outline: Outline, batch: Batch, vectors: Sequence[torch.Tensor]
) -> KeyedTensor | dict[str, JaggedTensor]:
    """The output for `batch`, from each lookup's [bags, dim] sums or [ids, dim] vectors."""
    if not outline.pooled and batch.inverse is not None:
        return sequences(outline, batch, torch.cat(list(vectors)))
    if not outline.pooled:
        ids = batch.ids.split(batch.sizes) if outline.need_indices else [None] * len(vectors)
        return _jagged(batch, vectors, ids, batch.lengths.split(batch.bags))
    if batch.inverse is not None:
        most = max(batch.bags)
        vectors = [pad(sums, (0, 0, 0, most - len(sums))) for sums in vectors]
    if outline.means and torch.compiler.is_compiling():  # so that a graph needs no constants
        parts = zip(batch.lookups, vectors, batch.lengths.split(batch.bags), strict=True)
        vectors = [
            v / n.clamp(min=1)[:, None] if x.table in outline.means else v for x, v, n in parts
        ]
        outline = outline._replace(means=())
    dims = list(map(torch.Tensor.size, vectors, [1] * len(vectors)))
    return keyed(outline, batch, dims, torch.cat(list(vectors), dim=1))


def keyed(
    outline: Outline,
    batch: Batch,
    dims: list[int],
    sums: torch.Tensor,
    dtype: torch.dtype = torch.float32,
) -> KeyedTensor:
    """A pooled output, from each lookup's `sums` side by side, padded to the most bags of any."""
    if outline.means or batch.inverse is not None:
        lookup_of_column = upload(np.arange(len(dims)).repeat(dims), sums.device)
    if batch.inverse is not None:
        sums = sums.gather(0, batch.inverse.T[:, lookup_of_column])
    if outline.means:
        tables, means = map(itemgetter(0), batch.lookups), set(outline.means)
        is_mean = upload([*map(means.__contains__, tables)], sums.device)
        divisors = (_lengths_by_sample(batch).T * is_mean).clamp(min=1).to(sums.dtype)
        sums = sums / divisors.index_select(1, lookup_of_column)
    return KeyedTensor(_names(batch), dims, sums.to(dtype))


def sequences(
    outline: Outline, batch: Batch, vectors: torch.Tensor, dtype: torch.dtype = torch.float32
) -> dict[str, JaggedTensor]:
    """The output of a collection that does not pool, from the `vectors` of all ids."""
    ids, lengths, sizes = batch.ids, batch.lengths.split(batch.bags), batch.sizes
    if batch.inverse is not None:
        repeated, starts = _lengths_by_sample(batch), batch.offsets[_bags_by_sample(batch)]
        lengths, sizes = repeated.unbind(), batch.written_out or written_out(batch)
        shifts = starts.view(-1) - bag_offsets(repeated.view(-1))[:-1]
        places = shifts.repeat_interleave(repeated.view(-1), output_size=sum(sizes))
        places += torch.arange(len(places), device=places.device)
        vectors, ids = vectors[places], ids[places] if outline.need_indices else ids
    weights = ids.split(sizes) if outline.need_indices else [None] * len(sizes)
    return _jagged(batch, vectors.to(dtype).split(sizes), weights, lengths)


def _jagged(batch: Batch, *columns: Sequence[torch.Tensor | None]) -> dict[str, JaggedTensor]:
    return dict(zip(_names(batch), map(JaggedTensor, *columns), strict=True))


def written_out(batch: Batch) -> list[int]:
    """Each lookup's number of ids in all samples' bags. It waits for the device."""
    return _lengths_by_sample(batch).sum(1).tolist()


def remapped_features(batch: Batch, rows: torch.Tensor) -> KeyedJaggedTensor:
    """The features of `batch` with `rows` in place of its ids."""
    names = _names(batch)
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


def _names(batch: Batch) -> list[str]:
    return list(map(itemgetter(2), batch.lookups))


def _bags_by_sample(batch: Batch) -> torch.Tensor:
    assert batch.inverse is not None
    return batch.inverse + upload(edges_of(batch.bags)[:-1, None], batch.inverse.device)


def _lengths_by_sample(batch: Batch) -> torch.Tensor:
    """[lookups, samples]."""
    if batch.inverse is None:
        return batch.lengths.view(len(batch.bags), batch.bags[0])
    return batch.lengths[_bags_by_sample(batch)]
