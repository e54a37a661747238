"""Picks a collection's features out of a KeyedJaggedTensor by name, and refuses a bad batch.

Kernels check no bounds, and a KeyedJaggedTensor checks nothing and caches much. So all that it
says of itself is compared here, before any state changes.
"""

from collections.abc import Sequence
from itertools import accumulate
from operator import itemgetter, sub
from typing import Any

import torch
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from ..core.bags import edges_of
from ..core.checks import as_ids, require
from ..core.guards import refuse_recording
from ..core.memory import upload
from .features import Batch, Lookup, Outline, bag_offsets, pick, picked


def select(features: KeyedJaggedTensor, outline: Outline, wait: bool = False) -> Batch:
    """The batch of a collection's lookups. Other keys are ignored.

    Checks of values on a GPU are assertions on the device, unless the caller can `wait` for it.
    """
    if not isinstance(features, KeyedJaggedTensor):
        features = maybe_td_to_kjt(features, None)
    if not isinstance(features, KeyedJaggedTensor):
        raise TypeError(f"Features must be a KeyedJaggedTensor, not {type(features).__name__}.")
    lookups, owner = outline.lookups, f"Table '{outline.lookups[0].table}'"
    refuse_recording(owner)
    positions = _positions(features.keys(), lookups)
    ids, lengths = as_ids(features.values(), owner), features.lengths().reshape(-1)
    if ids.dim() != 1 or ids.device != lengths.device:
        raise ValueError(f"{owner}: the batch's values must be flat, and on its lengths' device.")
    offsets = bag_offsets(lengths)
    measure = _traced_sizes if torch.compiler.is_compiling() else _checked_sizes
    sizes, bags = measure(features, lengths, offsets, owner, wait)
    own_lengths = _take(lengths, bags, positions)
    batch = Batch(
        lookups,
        _take(ids, sizes, positions),
        picked(sizes, positions),
        offsets if own_lengths is lengths else bag_offsets(own_lengths),
        picked(bags, positions),
        lengths=own_lengths.to(torch.int32).contiguous(),
        variable=features.variable_stride_per_key(),
    )
    weights = features.weights_or_none()
    if weights is not None and weights.shape[:1] == ids.shape:
        batch.weights = _take(weights, sizes, positions)
    if outline.is_weighted:
        batch.scales = _scales(batch, owner)
    if (inverse := features.inverse_indices_or_none()) is not None:
        batch.inverse = _checked_inverse(inverse[0], inverse[1], batch, owner, wait)
    elif outline.pooled and batch.variable and len(set(batch.bags)) > 1:
        raise ValueError(
            f"{owner}: the features have different batch sizes, {batch.bags}. Give the "
            "KeyedJaggedTensor inverse_indices, which say each sample's bag."
        )
    return batch


def is_traceable(features: object) -> bool:
    """Whether `select` can take `features` inside a graph, where sizes are not known."""
    return (
        isinstance(features, KeyedJaggedTensor)
        and not features.variable_stride_per_key()
        and features.inverse_indices_or_none() is None
    )


def _positions(keys: Sequence[str], lookups: Sequence[Lookup]) -> list[int]:
    """Where each lookup's feature is among `keys`."""
    position = dict(zip(keys, range(len(keys)), strict=True))
    wanted = list(map(itemgetter(1), lookups))
    is_sound = len(position) == len(keys) and all(map(position.__contains__, wanted))
    for table, feature, _ in () if is_sound else lookups:
        if feature not in position:
            raise KeyError(
                f"Table '{table}' needs the feature '{feature}', and the batch has only "
                f"{list(keys)}. Add it, with lengths of 0 if it has no ids."
            )
        if len(position) < len(keys) and keys.count(feature) > 1:
            raise ValueError(f"Table '{table}': the batch has '{feature}' twice. Drop one.")
    return list(map(position.__getitem__, wanted))


def _take(values: torch.Tensor, sizes: list[int], positions: list[int]) -> torch.Tensor:
    return pick(_resized(values, sizes), sizes, positions)


def _resized(values: torch.Tensor, sizes: list[int]) -> torch.Tensor:
    """In a graph, a copy of `values` whose length is the symbol `sum(sizes)`.

    torch.export assumes that an input has 2 entries or more. Splitting the input itself would pass
    that assumption on to `sizes`, and the program would refuse a batch of one sample.
    """
    if not torch.compiler.is_compiling():
        return values
    return values.index_select(0, torch.arange(sum(sizes), device=values.device))


def _traced_sizes(
    features: KeyedJaggedTensor, lengths: torch.Tensor, _: torch.Tensor, owner: str, wait: bool
) -> tuple[list[int], list[int]]:
    """Each key's numbers of ids and of bags, as symbols that may be 0 or 1."""
    if not is_traceable(features):
        raise ValueError("An exported program takes one batch size for all features.")
    require((lengths >= 0).all(), f"{owner}: the batch has a negative length.", wait)
    keys = len(features.keys())
    # Through a tensor, since torch.export assumes that a size taken from a shape is not 0 or 1.
    total = torch.full((), lengths.shape[0], device="cpu")
    bags: Any = total.div(keys, rounding_mode="floor").item()
    torch._check(bags >= 0)
    sizes = torch.stack(
        [each.sum() for each in _resized(lengths, [bags] * keys).split([bags] * keys)]
    )
    message = f"{owner}: the batch's lengths do not add up to the number of its values."
    require(sizes.sum() == features.values().shape[0], message, wait)
    return sizes.tolist(), [bags] * keys


def _checked_sizes(
    features: KeyedJaggedTensor,
    lengths: torch.Tensor,
    offsets: torch.Tensor,
    owner: str,
    wait: bool,
) -> tuple[list[int], list[int]]:
    """Each key's numbers of ids and of bags. It waits for the device at most once."""
    keys, bags = len(features.keys()), features.stride_per_key()
    if len(bags) != keys or min(bags) < 0 or sum(bags) != len(lengths):
        raise ValueError(
            f"{owner}: the batch has {len(lengths)} lengths, and its stride gives its {keys} keys "
            f"{bags} bags. Give it one length for each bag of each key."
        )
    if min(bags) == max(bags) > 0:
        edges = offsets[:: bags[0]]
    else:
        edges = offsets[upload(edges_of(bags), offsets.device)]
    stale = "Build a new KeyedJaggedTensor rather than edit one, or leave out what it can derive."
    # Each of these is a number that is negative if its message is true.
    checks = {f"{owner}: the batch has a negative length.": lengths.min()} if len(lengths) else {}
    if (given := features.offsets_or_none()) is not None and len(lengths):
        message = f"{owner}: the batch's offsets are not the running sum of its lengths. {stale}"
        if given.numel() != len(offsets):
            raise ValueError(message)
        checks[message] = -(given.reshape(-1) != offsets).sum()
    cached = features.length_per_key_or_none()
    if cached is None or len(cached) != keys or offsets.is_cpu or wait:
        numbers = torch.cat([edges, *(own.view(1) for own in checks.values())]).tolist()
        for message, number in zip(checks, numbers[keys + 1 :], strict=True):
            if number < 0:
                raise ValueError(message)
        sizes = list(map(sub, numbers[1 : keys + 1], numbers))
    else:
        sizes, differs = list(cached), edges != upload(edges_of(cached), edges.device)
        checks[f"{owner}: length_per_key is wrong. {stale}"] = -differs.sum()
        for message, number in checks.items():
            require(number >= 0, message)
    if sum(sizes) != len(features.values()):
        raise ValueError(
            f"{owner}: the batch's lengths add up to {sum(sizes)}, but its values have the "
            f"shape {list(features.values().shape)}."
        )
    for name, claimed, right in [
        ("length_per_key", cached, sizes),
        ("offset_per_key", features.offset_per_key_or_none(), [0, *accumulate(sizes)]),
    ]:
        if claimed is not None and (list(claimed) != right or min(sizes) < 0):
            raise ValueError(
                f"{owner}: the batch's {name}, {claimed}, is not its lengths'. {stale}"
            )
    return sizes, bags


def _scales(batch: Batch, owner: str) -> torch.Tensor:
    weights = batch.weights
    if weights is None and not torch.compiler.is_compiling() and not len(batch.ids):
        return batch.ids.float()
    if weights is None or weights.dim() != 1 or weights.device != batch.ids.device:
        raise ValueError(f"{owner} is weighted, so the batch needs one weight for each id.")
    return weights.float().contiguous()


def _checked_inverse(
    keys: Sequence[str], inverse: torch.Tensor, batch: Batch, owner: str, wait: bool
) -> torch.Tensor:
    what = f"{owner}: the batch's inverse_indices"
    if inverse.dim() != 2 or len(inverse) != len(keys) or inverse.device != batch.ids.device:
        raise ValueError(f"{what} need a line for each of their keys, on the values' device.")
    inverse = as_ids(inverse, what)
    inverse = inverse[upload(_positions(keys, batch.lookups), inverse.device)]
    bags = upload(batch.bags, inverse.device)
    fits = (inverse >= 0) & (inverse < bags[:, None])
    require(fits.all(), f"{what} name a bag that is not among its {batch.bags}.", wait)
    return inverse
