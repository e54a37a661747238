"""Runs of elements whose starts and sizes the host knows, so that moving them needs no sync."""

import numpy as np
import torch

from mc_modules.core import memory

from .. import cpu
from ..cpu.segments import copy_segments

# Keys of `number << ROW_BITS | row` sort by table and then by row. A table has at most 2^40 rows.
ROW_BITS = 41


def starts_of(sizes: np.ndarray) -> np.ndarray:
    """Where segments of these sizes start if they follow each other, in the array's own order."""
    return (sizes.cumsum() - sizes.ravel()).reshape(sizes.shape)


def upload(values: np.ndarray | list[int], device: torch.device) -> torch.Tensor:
    """`values` as int64 on `device`, without waiting for it."""
    return memory.upload(torch.from_numpy(np.array(values, np.int64)), device)


def repeat(values: np.ndarray, sizes: np.ndarray, device: torch.device) -> torch.Tensor:
    """Each of `values`, as often as its size says."""
    pair = upload(np.stack([values.ravel(), sizes.ravel()]), device)
    return pair[0].repeat_interleave(pair[1], output_size=int(sizes.sum()))


def places_in(starts: np.ndarray, sizes: np.ndarray, device: torch.device) -> torch.Tensor:
    """The place of every element of the segments, one segment after the other."""
    shifts = repeat(starts - starts_of(sizes), sizes, device)
    return shifts.add_(torch.arange(len(shifts), device=device))


def gather(source: torch.Tensor, starts: np.ndarray, sizes: np.ndarray) -> torch.Tensor:
    """The segments of a flat `source`, joined."""
    if cpu.suits(source.device):
        return copy_segments(source, starts, sizes)
    return source.index_select(0, places_in(starts, sizes, source.device))
