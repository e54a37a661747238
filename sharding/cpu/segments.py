"""Joins segments of a tensor."""

import numpy as np
import torch
from numba import int64, uint8

from mc_modules.core.cpu.intrinsics import copy_bytes, pointer
from mc_modules.core.cpu.launch import ARGS, Kernel, Pointer

_SOURCE, _TARGET, _STARTS, _SIZES, _COUNT = range(ARGS, ARGS + 5)


@Kernel
def _copy_segments_kernel(job: Pointer) -> None:
    starts, sizes, target = pointer(job[_STARTS], int64), pointer(job[_SIZES], int64), job[_TARGET]
    for i in range(job[_COUNT]):
        copy_bytes(pointer(target, uint8), pointer(job[_SOURCE] + starts[i], uint8), sizes[i])
        target += sizes[i]


def copy_segments(source: torch.Tensor, starts: np.ndarray, sizes: np.ndarray) -> torch.Tensor:
    """The segments of a flat, contiguous `source`, one after the other."""
    result = source.new_empty(int(sizes.sum()))
    spans = np.array([starts.ravel(), sizes.ravel()], np.int64) * source.itemsize
    addresses = source.data_ptr(), result.data_ptr(), spans[0].ctypes.data, spans[1].ctypes.data
    _copy_segments_kernel((*addresses, sizes.size))
    return result
