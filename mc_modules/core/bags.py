"""Sums of rows over bags, as the kernels take them. All values are float32.

A launch has one part for each lookup or table, and each part reads its own range of the bags.
"""

from typing import NamedTuple

import numpy as np
import torch

# A part. Row `r` starts `r * ROW_STRIDE` floats after the address ROWS, and the sum of a bag
# `place * SUM_STRIDE` floats after SUMS. STATE is the address of Adagrad's sums of squares, of
# which a row has STATE_DIM.
ROWS, ROW_STRIDE, SUMS, SUM_STRIDE, DIM, FIRST_BAG, END_BAG, STATE, STATE_DIM = range(9)
PART_FIELDS = 9
FLOAT_BYTES = 4


class Bags(NamedTuple):
    """Bag `b` sums the rows `picks[offsets[b]:offsets[b + 1]]`, each times its scale.

    Where `picks` or `places` is None, a bag has its own number, counted from its part's first.
    """

    picks: torch.Tensor | None  # int64
    offsets: torch.Tensor | None = None  # int64; None if each bag has one row
    scales: torch.Tensor | None = None
    places: torch.Tensor | None = None  # int64: of each bag's sum
    # For a back end that adds in a fixed order by reading: for each row, the bags that have it,
    # and each part's first row and last.
    by_row: "tuple[Bags, np.ndarray] | None" = None

    def record_stream(self, stream: torch.Stream) -> None:
        for tensor in (*self[:4], *(self.by_row[0][:4] if self.by_row else ())):
            if tensor is not None:
                tensor.record_stream(stream)


def parts_of(
    rows: int | np.ndarray,
    row_stride: int | np.ndarray,
    sums: int | np.ndarray,
    sum_stride: int | np.ndarray,
    dims: np.ndarray,
    edges: np.ndarray,
) -> np.ndarray:
    """Parts of these `dims`, of which each has the bags from its entry of `edges` to the next."""
    parts = np.zeros((len(dims), PART_FIELDS), np.int64)
    parts[:, ROWS], parts[:, ROW_STRIDE] = rows, row_stride
    parts[:, SUMS], parts[:, SUM_STRIDE] = sums, sum_stride
    parts[:, DIM], parts[:, FIRST_BAG], parts[:, END_BAG] = dims, edges[:-1], edges[1:]
    return parts


def edges_of(sizes: "np.ndarray | list[int]") -> np.ndarray:
    """Where each of some consecutive pieces starts, then where the last ends."""
    edges = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, out=edges[1:])
    return edges
