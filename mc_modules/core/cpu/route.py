"""Sorts a batch by destination rank: a counting sort in two passes."""

import numpy as np
import torch
from numba import int32, int64

from . import probe
from .intrinsics import advance, pointer, shift_right
from .launch import ARGS, Kernel, Pointer, inlined

_IDS, _LENGTHS, _ROUTES, _SENT, _SENT_LENGTHS, _POSITIONS = range(ARGS, ARGS + 6)
_FEATURES, _BATCH_SIZE, _RANKS = range(ARGS + 6, ARGS + 9)


@inlined
def _last_at_most(firsts: Pointer, count: int, key: int) -> int:
    """A binary search without branches on the key, which are unpredictable."""
    low = 0
    while count > 1:
        half = count >> 1
        low += half * (firsts[low + half] <= key)
        count -= half
    return low


@Kernel
def _route_kernel(job: Pointer) -> None:
    ids, lengths = pointer(job[_IDS], int64), pointer(job[_LENGTHS], int32)
    sent, sent_lengths = pointer(job[_SENT], int64), pointer(job[_SENT_LENGTHS], int32)
    positions = pointer(job[_POSITIONS], int64)
    features, batch_size, ranks = job[_FEATURES], job[_BATCH_SIZE], job[_RANKS]
    cursors, ends = np.zeros(ranks + 1, np.int64), np.zeros(features + 1, np.int64)
    at = 0
    for feature in range(features):
        route = advance(pointer(job[_ROUTES], int64), feature * (ranks + 1))
        partitions = route[0]
        for bag in range(feature * batch_size, (feature + 1) * batch_size):
            for _ in range(lengths[bag]):
                key = ids[at]
                if partitions:
                    key = probe.scale(shift_right(probe.id_hash(key), 32), partitions)
                rank = _last_at_most(advance(route, 1), ranks, key)
                positions[at] = rank
                sent_lengths[rank * features * batch_size + bag] += 1
                cursors[np.uint64(rank + 1)] += 1
                at += 1
        ends[feature + 1] = at
    for rank in range(ranks):
        cursors[rank + 1] += cursors[rank]
    for feature in range(features):
        route = advance(pointer(job[_ROUTES], int64), feature * (ranks + 1))
        for i in range(ends[feature], ends[feature + 1]):
            rank = np.uint64(positions[i])
            positions[i] = cursors[rank]
            sent[positions[i]] = ids[i] if route[0] else ids[i] - route[1 + int64(rank)]
            cursors[rank] += 1


def route(
    ids: torch.Tensor, lengths: torch.Tensor, routes: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    (features, batch_size), ranks = lengths.shape, routes.shape[1] - 1
    if lengths.numel() and (int(lengths.min()) < 0 or int(lengths.sum()) != ids.numel()):
        raise ValueError(f"The batch's lengths do not add up to its {ids.numel()} ids.")
    sent, positions = torch.empty_like(ids), torch.empty_like(ids)
    sent_lengths = lengths.new_zeros((ranks, features, batch_size))
    tensors = (ids, lengths, routes, sent, sent_lengths, positions)
    _route_kernel([*(tensor.data_ptr() for tensor in tensors), features, batch_size, ranks])
    return sent, sent_lengths, positions
