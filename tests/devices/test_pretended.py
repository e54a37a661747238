"""The pretended GPU objects to what a real one would, so that passing on it means something."""

import numpy as np
import pytest
import torch

from mc_modules.core import cpu

from .pretended import DEVICE, DeviceError, PretendedGpu, pretending


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.arange(3),
        lambda x: torch.cat([x, torch.from_numpy(np.arange(3))]),
        lambda x: x.clone().index_add(0, x.cpu(), x),
        lambda x: torch.arange(3)[x],
        lambda x: x.__setitem__(x, torch.arange(3)),
        lambda x: x[1:].numpy(),
        lambda x: cpu.gather_rows(torch.zeros(9, 1), x),
    ],
)
def test_tensors_on_the_wrong_device_are_refused(mistake):
    with pretending(), pytest.raises(DeviceError):
        mistake(torch.arange(3, device=DEVICE))


def item_in_a_backward(x):
    leaf = x.float().requires_grad_()
    leaf.register_hook(lambda gradient: gradient * gradient[0].item())
    leaf.sum().backward()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: bool(x.any()),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x[: x[1]],
        lambda x: x.nonzero(),
        lambda x: x.repeat_interleave(x),
        lambda x: x.new_tensor([1]),
        lambda x: torch.tensor([1], device=DEVICE),
        lambda x: torch.arange(3).to(x),
        item_in_a_backward,
    ],
)
def test_waits_are_listed(call):
    with pretending():
        x = torch.arange(3).to(DEVICE, non_blocking=True)
        x[x].repeat_interleave(x, output_size=3)
        assert (x.device, x.is_cpu, PretendedGpu.current.waits) == (DEVICE, False, [])
        call(x)
        assert len(PretendedGpu.current.waits) == 1


def test_another_streams_tensor_must_be_recorded():
    with pretending():
        with PretendedGpu.current.other_stream():
            x = torch.arange(3, device=DEVICE)
        with pytest.raises(DeviceError, match="not recorded"):
            x[1:].sum()
        x.record_stream(torch.Stream("cpu"))
        assert x[1:].sum() == 3
