"""The collections' evaluation path in a form that `torch.export` can trace with any batch size."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from .core.checks import as_ids
from .features import Lookup, key_positions

if TYPE_CHECKING:
    from .remapper import Remapper


class Feature(NamedTuple):
    values: torch.Tensor
    lengths: torch.Tensor
    weights: torch.Tensor | None


def split_features(features: KeyedJaggedTensor, lookups: Sequence[Lookup]) -> list[Feature]:
    """Each lookup's feature, with int64 values. Nothing here depends on a size being known."""
    if features.variable_stride_per_key() or features.inverse_indices_or_none() is not None:
        raise ValueError("An exported program takes one batch size for all features.")
    positions = key_positions(features.keys(), lookups)
    count, flat = len(features.keys()), features.lengths()
    # Through a tensor, since torch.export assumes that a size taken from a shape is not 0 or 1.
    bags: Any = torch.full((), flat.shape[0], device="cpu").div(count, rounding_mode="floor").item()
    torch._check(bags >= 0)
    lengths = flat.split([bags] * count)
    sizes = torch.stack([each.sum() for each in lengths]).tolist()
    values = as_ids(features.values(), f"Table '{lookups[0].table}'").split(sizes)
    all_weights = features.weights_or_none()
    weights = [None] * len(sizes) if all_weights is None else all_weights.split(sizes)
    return [Feature(values[i], lengths[i], weights[i]) for i in positions]


def exported_rows(
    remapper: "Remapper", lookups: Sequence[Lookup], features: Sequence[Feature]
) -> list[torch.Tensor]:
    """Each feature's rows."""
    rows = []
    for lookup, feature in zip(lookups, features, strict=True):
        module, ids = remapper.by_table.get(lookup.table), feature.values
        if module is not None:
            ids = module.id_map._traced_forward(remapper.hashed(lookup.table, ids))
        rows.append(ids)
    return rows


def exported_pooled_output(
    lookups: Sequence[Lookup],
    features: Sequence[Feature],
    sums: Sequence[torch.Tensor],
    mean_tables: Collection[str],
) -> KeyedTensor:
    """The pooled output, from each lookup's [bags, dim] sums."""
    pooled = [
        own / feature.lengths.clamp(min=1)[:, None] if lookup.table in mean_tables else own
        for lookup, feature, own in zip(lookups, features, sums, strict=True)
    ]
    return KeyedTensor.from_tensor_list([lookup.name for lookup in lookups], pooled)


def exported_sequence_output(
    lookups: Sequence[Lookup],
    features: Sequence[Feature],
    vectors: Sequence[torch.Tensor],
    need_indices: bool,
) -> dict[str, JaggedTensor]:
    """The sequence output, from each lookup's [ids, dim] vectors."""
    return {
        lookup.name: JaggedTensor(own, weights=ids if need_indices else None, lengths=lengths)
        for lookup, (ids, lengths, _), own in zip(lookups, features, vectors, strict=True)
    }


def join_features(
    lookups: Sequence[Lookup], features: Sequence[Feature], rows: Sequence[torch.Tensor]
) -> KeyedJaggedTensor:
    """The remapped features."""
    weights = [feature.weights for feature in features if feature.weights is not None]
    return KeyedJaggedTensor(
        [lookup.name for lookup in lookups],
        torch.cat(list(rows)),
        torch.cat(weights) if weights else None,
        torch.cat([feature.lengths for feature in features]),
    )


def exported_remap(remapper: "Remapper", features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """What `ManagedCollisionCollection` returns."""
    split = split_features(features, remapper.lookups)
    return join_features(remapper.lookups, split, exported_rows(remapper, remapper.lookups, split))
