"""Numba kernels for the exchange and the update of rows on a CPU.

Each has a twin in PyTorch's or FBGEMM's ops, which every other device takes.
"""

import torch

ENABLED = True  # tests turn it off, to run on a CPU what a GPU runs


def suits(device: torch.device) -> bool:
    """Whether to use these kernels on `device`."""
    return ENABLED and device.type == "cpu"
