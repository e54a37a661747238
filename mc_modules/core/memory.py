"""Allocation of large, randomly read tensors, and copies to a device that never wait."""

import contextlib
import ctypes
import math
import mmap
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch

HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14
_MADV_COLLAPSE = 25  # Linux 6.1. An older kernel refuses it, and collapses pages in its own time.
_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def zeros(size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.zeros`, on huge pages where Linux grants them: each probe then misses the TLB less.

    It maps its own memory, since malloc's is neither aligned to a huge page nor untouched.
    """
    count = math.prod(size)
    nbytes = count * dtype.itemsize
    if device.type != "cpu" or nbytes < HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(size, dtype=dtype, device=device)
    pages, offset = mapped(nbytes)
    # Touched now, so that no training step pays for the page faults.
    return torch.frombuffer(pages, dtype=dtype, count=count, offset=offset).zero_().view(size).data


def mapped(nbytes: int) -> tuple[mmap.mmap, int]:
    """Untouched zeros, and where in them `nbytes` start. If those are many, they get huge pages."""
    if nbytes < HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), 0
    pages = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    offset = -ctypes.addressof(ctypes.c_char.from_buffer(pages)) % HUGE_PAGE
    with contextlib.suppress(OSError):  # advice only: a refusal leaves ordinary pages
        pages.madvise(mmap.MADV_HUGEPAGE, offset, nbytes)
    return pages, offset


def upload(values: np.ndarray | Sequence[int], device: torch.device) -> torch.Tensor:
    """An array, or some numbers as int64, on `device`. On a CPU it shares the array's memory.

    CUDA may wait for the stream before it copies from memory that is not pinned. PyTorch keeps the
    pinned copy until the stream has read it.
    """
    dtype = values.dtype if isinstance(values, np.ndarray) else np.int64
    host = torch.from_numpy(np.ascontiguousarray(values, dtype))
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


def repeat(
    values: np.ndarray, sizes: Sequence[int] | np.ndarray, device: torch.device
) -> torch.Tensor:
    """Each of `values` on `device`, as often as its size says."""
    times = upload(sizes, device)
    return upload(values, device).repeat_interleave(times, output_size=int(np.sum(sizes)))


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty` for a step's large tensors, which a CPU's allocator maps anew each time.

    On huge pages they take one page fault for 512.
    """
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.nbytes >= 2 * HUGE_PAGE and tensor.is_cpu:
        _advise(tensor, _MADV_HUGEPAGE)
    return tensor


def use_huge_pages(tensor: torch.Tensor) -> None:
    """Move all of a CPU tensor's storage onto huge pages."""
    _advise(tensor, _MADV_HUGEPAGE)
    _advise(tensor, _MADV_COLLAPSE)


def _advise(tensor: torch.Tensor, advice: int) -> None:
    storage = tensor.untyped_storage()
    start = storage.data_ptr() + -storage.data_ptr() % HUGE_PAGE
    size = (storage.data_ptr() + storage.nbytes() - start) // HUGE_PAGE * HUGE_PAGE
    if size > 0 and (library := _library_with_huge_pages()) is not None:
        library.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)


@cache
def _library_with_huge_pages() -> ctypes.CDLL | None:
    """The C library, unless this system has no huge pages or has them off."""
    is_on = _SETTING.exists() and "[never]" not in _SETTING.read_text()
    return ctypes.CDLL(None) if is_on else None
