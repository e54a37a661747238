"""Allocation of large, randomly read tensors, and copies to a device that never wait."""

import contextlib
import ctypes
import math
import mmap
from collections.abc import Sequence

import torch

_HUGE_PAGE = 2 << 20


def zeros(size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.zeros`, on huge pages where Linux grants them: each probe then misses the TLB less.

    It maps its own memory, since malloc's is neither aligned to a huge page nor untouched.
    """
    count = math.prod(size)
    nbytes = count * dtype.itemsize
    if device.type != "cpu" or nbytes < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(size, dtype=dtype, device=device)
    pages = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    offset = -ctypes.addressof(ctypes.c_char.from_buffer(pages)) % _HUGE_PAGE
    with contextlib.suppress(OSError):  # advice only: a refusal leaves ordinary pages
        pages.madvise(mmap.MADV_HUGEPAGE, offset, nbytes)
    # Touched now, so that no training step pays for the page faults.
    return torch.frombuffer(pages, dtype=dtype, count=count, offset=offset).zero_().view(size).data


def upload(values: torch.Tensor | Sequence[int], device: torch.device) -> torch.Tensor:
    """A CPU tensor, or some numbers as int64, on `device`.

    CUDA may wait for the stream before it copies from memory that is not pinned. PyTorch keeps the
    pinned copy until the stream has read it.
    """
    if not isinstance(values, torch.Tensor):
        values = torch.tensor(values, dtype=torch.int64, device="cpu")
    return (values.pin_memory() if device.type == "cuda" else values).to(device, non_blocking=True)
