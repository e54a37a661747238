"""Picks a collection's features out of a KeyedJaggedTensor by name, and puts results back."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from .core.checks import as_ids


class Lookup(NamedTuple):
    """One feature looked up in one table."""

    table: str
    feature: str
    name: str  # its key in outputs: `feature`, or `feature@table` if several tables have it


def lookups_of(configs: Sequence[BaseEmbeddingConfig]) -> list[Lookup]:
    """Every lookup of these tables, in the order of a collection's outputs."""
    pairs = [(c.name, feature) for c in configs for feature in c.feature_names or [c.name]]
    uses = Counter(feature for _, feature in pairs)
    return [Lookup(table, f, f"{f}@{table}" if uses[f] > 1 else f) for table, f in pairs]


@dataclass
class Batch:
    """The ids of some lookups, one lookup after the other.

    `lengths` is padded with empty bags to one width of at least 1. So variable batch sizes per
    feature and empty batches take the same path as any other, through kernels and collectives.
    """

    lookups: Sequence[Lookup]
    ids: torch.Tensor  # int64[n]
    offsets: list[int]  # lookup i has ids[offsets[i]:offsets[i + 1]]
    lengths: torch.Tensor  # [lookups, width]
    weights: torch.Tensor | None  # [n]
    bags: list[int]  # each lookup's number of bags before padding
    variable: bool = False  # whether the batch size was given per feature
    inverse: torch.Tensor | None = None  # [lookups, samples]: each sample's bag

    @property
    def sizes(self) -> list[int]:
        """Each lookup's number of ids."""
        return [stop - start for start, stop in zip(self.offsets, self.offsets[1:], strict=False)]

    @property
    def is_padded(self) -> bool:
        return any(bags != self.lengths.shape[1] for bags in self.bags)

    def record_stream(self, stream: torch.Stream) -> None:
        for tensor in (self.ids, self.lengths, self.weights, self.inverse):
            if tensor is not None:
                tensor.record_stream(stream)


def key_positions(keys: Sequence[str], lookups: Sequence[Lookup]) -> list[int]:
    """Where each lookup's feature is among `keys`."""
    position = {key: index for index, key in enumerate(keys)}
    for table, feature, _ in lookups:
        if feature not in position:
            raise KeyError(
                f"Table '{table}' needs the feature '{feature}', and the batch has only "
                f"{list(keys)}. Add it, with lengths of 0 if it has no ids."
            )
        if len(position) < len(keys) and keys.count(feature) > 1:
            raise ValueError(f"Table '{table}': the batch has '{feature}' twice. Drop one.")
    return [position[lookup.feature] for lookup in lookups]


def _pick(values: torch.Tensor, sizes: list[int], positions: list[int]) -> torch.Tensor:
    if positions == list(range(len(sizes))):
        return values
    pieces = values.split(sizes)
    return torch.cat([pieces[position] for position in positions])


def select(features: KeyedJaggedTensor, lookups: Sequence[Lookup]) -> Batch:
    """The batch of `lookups`. Other keys are ignored."""
    if not isinstance(features, KeyedJaggedTensor):
        features = maybe_td_to_kjt(features, None)
    if not isinstance(features, KeyedJaggedTensor):
        raise TypeError(f"Features must be a KeyedJaggedTensor, not {type(features).__name__}.")
    positions = key_positions(features.keys(), lookups)
    owner = f"Table '{lookups[0].table}'"
    values, all_sizes = as_ids(features.values(), owner), features.length_per_key()
    if values.shape != (sum(all_sizes),):
        raise ValueError(
            f"{owner}: the batch's lengths add up to {sum(all_sizes)}, but its values have the "
            f"shape {list(values.shape)}."
        )
    all_bags = features.stride_per_key()
    bags = [all_bags[position] for position in positions]
    lengths, width = _pick(features.lengths().reshape(-1), all_bags, positions), max(*bags, 1)
    if min(bags) < width:
        lengths = torch.cat([pad(part, (0, width - len(part))) for part in lengths.split(bags)])
    lengths = lengths.to(torch.int32).contiguous().view(len(lookups), width)
    if lengths.is_cpu and int(lengths.min()) < 0:  # on a GPU, this would cost a host sync
        raise ValueError(f"{owner}: the batch has a negative length.")
    weights, inverse = features.weights_or_none(), features.inverse_indices_or_none()
    return Batch(
        lookups,
        _pick(values, all_sizes, positions),
        [0, *accumulate(all_sizes[position] for position in positions)],
        lengths,
        None if weights is None else _pick(weights, all_sizes, positions),
        bags,
        features.variable_stride_per_key(),
        None if inverse is None else inverse[1][key_positions(inverse[0], lookups)].long(),
    )


def remapped_features(
    lookups: Sequence[Lookup], parts: Sequence[tuple[Batch, torch.Tensor]]
) -> KeyedJaggedTensor:
    """The features with rows for ids, keyed and ordered by `lookups`, from (batch, rows) parts."""
    batch, rows = parts[0]
    names = [lookup.name for lookup in lookups]
    if batch.lookups == lookups and not batch.variable and not batch.is_padded:
        return KeyedJaggedTensor(
            names,
            rows,
            batch.weights,
            batch.lengths.view(-1),
            stride=batch.bags[0],
            length_per_key=batch.sizes,
        )
    pieces: dict[str, Mapping[str, Any]] = {}
    for part, part_rows in parts:
        for i, lookup in enumerate(part.lookups):
            span = slice(part.offsets[i], part.offsets[i + 1])
            pieces[lookup.name] = {
                "rows": part_rows[span],
                "lengths": part.lengths[i, : part.bags[i]],
                "weights": None if part.weights is None else part.weights[span],
                "inverse": None if part.inverse is None else part.inverse[i],
            }

    def column(field: str) -> list[torch.Tensor]:
        return [pieces[name][field] for name in names]

    return KeyedJaggedTensor(
        names,
        torch.cat(column("rows")),
        None if batch.weights is None else torch.cat(column("weights")),
        torch.cat(column("lengths")),
        stride_per_key_per_rank=[[len(x)] for x in column("lengths")] if batch.variable else None,
        length_per_key=[len(piece) for piece in column("rows")],
        inverse_indices=None if batch.inverse is None else (names, torch.stack(column("inverse"))),
    )
