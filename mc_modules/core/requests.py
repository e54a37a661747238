"""How requests and replies are laid out on their way between ranks.

A request asks the owner of some ids for the sum of their vectors, and has one int32 kind:

    k > 0     by id: one id, which the sender has k times in this lookup
    k <= 0    by part: the ids of one bag that this owner holds, from its segment's -k-th on

A segment is what one rank asks of another in one lookup. The int32 words for a rank are a header,
the ids of all its segments in two words each, their scales if there are any, and the kinds. The
replies for a rank are float vectors, one after the other.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch

from .bags import Bags
from .memory import empty

# A lookup: its table, its share of the batch, and then each rank's first partition or row. An
# unmanaged table has no PARTITIONS, and if it has weights, ids must be under its NUM_ROWS.
PARTITIONS, NUM_ROWS, OWNERS, REQUEST_BYTES, ID_BYTES, FIRST, SIZE, FIRST_BAG, BAGS = range(9)
LOOKUP_FIELDS = 9

# A segment: its numbers of ids and of requests, where each of its pieces starts among the words
# and the replies, and the ids and requests in the segments before it. An owner takes BASE off ids.
IDS, REQUESTS, IDS_AT, SCALES_AT, KINDS_AT, REPLIES_AT, DIM, FIRST_ID, FIRST_REQUEST = range(9)
BASE, SEGMENT_FIELDS = 9, 10


class Form(IntEnum):
    """The requests that a sender may make."""

    CHEAPER = 0  # by id or by part, for each lookup
    BY_ID = 1
    BY_PART = 2
    SINGLY = 3  # by id, but with a request for each occurrence


class Counted(NamedTuple):
    """A batch whose requests have been counted, and not written yet."""

    counts: np.ndarray  # [2, lookups, ranks]: ids and requests
    is_bad: np.ndarray  # [lookups]: whether an id is no row of an unmanaged table
    # Takes the segments and the words to fill. Returns the batch's bags, with the starts of replies
    # for rows. Where all requests are by id, those have one term for each id.
    write: Callable[[np.ndarray, torch.Tensor], Bags]


class Unpacked(NamedTuple):
    """The requests that a rank got, as bags of ids."""

    ids: torch.Tensor  # int64[n]
    counts: torch.Tensor  # int32[n]: how many of a sender's ids each stands for
    scales: torch.Tensor | None
    offsets: torch.Tensor  # int64[requests + 1]
    places: torch.Tensor  # int64[requests]: where each one's reply starts

    @classmethod
    def allocate(cls, segments: np.ndarray, scaled: bool, device: torch.device) -> "Unpacked":
        last = segments[-1, -1].tolist()
        ids, requests = last[FIRST_ID] + last[IDS], last[FIRST_REQUEST] + last[REQUESTS]
        return cls(
            empty((ids,), torch.int64, device),
            empty((ids,), torch.int32, device),
            empty((ids,), torch.float32, device) if scaled else None,
            empty((requests + 1,), torch.int64, device),
            empty((requests,), torch.int64, device),
        )


class WireLayout(NamedTuple):
    """The segments between one rank and all, and their totals for each of those."""

    segments: np.ndarray  # [lookups, ranks, SEGMENT_FIELDS]
    words: list[int]
    replies: list[int]  # floats, a multiple of the `unit`

    @classmethod
    def of(
        cls,
        counts: np.ndarray,
        dims: np.ndarray,
        has_scales: bool,
        unit: int = 1,
        header: int = 0,
        order: np.ndarray | None = None,
    ) -> "WireLayout":
        """For these `counts`, after an even number of words of `header`.

        An owner lists the lookups in an `order` of its own.
        """
        lookups, ranks = counts.shape[1:]
        segments = np.zeros((SEGMENT_FIELDS, lookups, ranks), np.int64)
        segments[IDS : REQUESTS + 1], segments[DIM] = counts, dims[:, None]
        sizes = np.concatenate([2 * counts[0], has_scales * counts[0], counts[1]])
        starts, words = _packed(sizes, 2, header)  # so that ids stay aligned
        segments[IDS_AT : KINDS_AT + 1] = starts.reshape(3, lookups, ranks)
        segments[REPLIES_AT], replies = _packed(counts[1] * segments[DIM], unit)
        if order is not None:
            segments = segments[:, order]
        own = segments[IDS : REQUESTS + 1].reshape(2, -1)
        segments[FIRST_ID : FIRST_REQUEST + 1] = (own.cumsum(1) - own).reshape(2, lookups, ranks)
        return cls(np.ascontiguousarray(segments.transpose(1, 2, 0)), words, replies)


def _packed(sizes: np.ndarray, unit: int, first: int = 0) -> tuple[np.ndarray, list[int]]:
    """Where [pieces, ranks] start in order of rank, and each rank's total in whole `unit`s."""
    ends = sizes.cumsum(0) + first
    totals = ends[-1] + -ends[-1] % unit
    return ends - sizes + (totals.cumsum() - totals), totals.tolist()
