"""Allocation of large, randomly read tensors."""

import ctypes
import mmap

import torch

_HUGE_PAGE = 2 << 20


def zeros(size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.zeros`, on huge pages where Linux grants them: each probe then misses the TLB less."""
    tensor = torch.empty(size, dtype=dtype, device=device)
    if device.type == "cpu" and hasattr(mmap, "MADV_HUGEPAGE") and tensor.nbytes >= _HUGE_PAGE:
        first = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        length = (tensor.data_ptr() + tensor.nbytes - first) // mmap.PAGESIZE * mmap.PAGESIZE
        # Advice only: a refusal leaves ordinary pages.
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(first), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE
        )
    return tensor.zero_()
