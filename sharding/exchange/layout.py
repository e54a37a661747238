"""How requests and replies are laid out. Arrays of [lookups, ranks] describe their segments.

A request asks the owner of some ids for the sum of their vectors, and has one int32 `kind`:

    k > 0    one id, which the sender has k times in this lookup
    k < 0    -k ids: the part of one bag that this owner holds

Replies of one width share a [requests, width] tensor, in order of rank and then of lookup.
"""

from typing import NamedTuple

import numpy as np
import torch

from .segments import starts_of


class Routes(NamedTuple):
    """What is fixed about a collection's lookups."""

    partitions: np.ndarray  # [lookups]: of the table, or 0 if its ids are rows
    firsts: np.ndarray  # [lookups, ranks]: each rank's first partition, or row
    dims: np.ndarray  # [lookups]

    @property
    def widths(self) -> list[int]:
        """The distinct dims."""
        return sorted(set(self.dims.tolist()))

    def reply_starts(self, asks: np.ndarray) -> np.ndarray:
        """Where each segment's replies start in the tensor of their width."""
        starts = np.empty(asks.shape, np.int64)
        for width in self.widths:
            starts[self.dims == width] = starts_of(asks[self.dims == width].T).T
        return starts

    def reply_sizes(self, asks: np.ndarray) -> np.ndarray:
        """[widths, ranks]: the numbers of replies."""
        return np.stack([asks[self.dims == width].sum(axis=0) for width in self.widths])


class Costs(NamedTuple):
    """The bytes that a lookup's requests take, there and back again with their gradient."""

    per_request: np.ndarray  # [lookups]
    per_id: int


class Requests(NamedTuple):
    """What a rank asks of all ranks, and how its bags are summed from their replies."""

    words: torch.Tensor  # int32: ids in two words each, kinds, and scales if there are any
    starts: np.ndarray  # [3, lookups, ranks]: of those three in `words`
    sizes: np.ndarray  # [lookups, ranks]: ids
    asks: np.ndarray  # [lookups, ranks]: requests
    by_id: list[bool]  # whether a lookup asks for each distinct id, or for parts of bags
    picks: torch.Tensor  # int64: for each bag in turn, the places of the replies that it sums
    lengths: torch.Tensor  # int32[bags]: their numbers
