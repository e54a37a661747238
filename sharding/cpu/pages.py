"""Moves FBGEMM's rows onto huge pages, where a random row then misses the TLB far less."""

import ctypes
import mmap
from pathlib import Path

import torch

_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25  # Linux 6.1. An older kernel refuses it, and collapses pages in its own time.
_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def use_huge_pages(tensor: torch.Tensor) -> None:
    """Advise Linux about a contiguous CPU tensor, unless huge pages are off. No value changes."""
    start = tensor.data_ptr() + -tensor.data_ptr() % _HUGE_PAGE
    size = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
    if size > 0 and _SETTING.exists() and "[never]" not in _SETTING.read_text():
        for advice in (mmap.MADV_HUGEPAGE, _MADV_COLLAPSE):
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)
