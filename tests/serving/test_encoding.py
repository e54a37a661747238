"""Stored bytes do not depend on the device, or a delta would rewrite rows that did not change."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mc_modules.serving.encoding import Encoding

GENERATOR = torch.Generator().manual_seed(0)
SIZES = 10.0 ** torch.linspace(-42, 3, 4000)[:, None]  # down to subnormal numbers
VECTORS = torch.cat([torch.randn(4000, 12, generator=GENERATOR) * SIZES, -torch.zeros(1, 12)])


def int8_rows(vectors):
    """The format's formula, with IEEE division."""
    low = vectors.min(axis=1, keepdims=True) + np.float32(0)
    scale = np.abs(vectors.max(axis=1, keepdims=True) - low) / np.float32(255)
    steps = np.rint((vectors - low) / np.where(scale > 0, scale, np.float32(1))).clip(0, 255)
    return np.hstack([steps.astype(np.uint8), np.hstack([scale, low]).view(np.uint8)])


class DividingAsCuda(TorchDispatchMode):
    """CUDA divides by a number, or by a CPU tensor of no dimensions, through its reciprocal."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        divides = op.overloadpacket in (torch.ops.aten.div, torch.ops.aten.div_)
        if divides and not torch.as_tensor(args[1]).dim():
            return args[0] * float(np.float32(1) / np.float32(args[1]))
        return op(*args, **kwargs or {})


def test_int8_rows_follow_the_formula_however_a_device_divides_by_a_number():
    expected, encoding = int8_rows(VECTORS.numpy()), Encoding("int8", 12)
    assert np.array_equal(encoding.encode(VECTORS, "t"), expected)
    with DividingAsCuda():
        rows, quotients = encoding.encode(VECTORS, "t"), VECTORS / 255
    assert np.array_equal(rows, expected)
    assert not torch.equal(quotients, VECTORS / 255)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_a_gpu_stores_the_bytes_that_a_cpu_does(dtype):
    encoding = Encoding(dtype, 12)
    assert np.array_equal(encoding.encode(VECTORS.cuda(), "t"), encoding.encode(VECTORS, "t"))
