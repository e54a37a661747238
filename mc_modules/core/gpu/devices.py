"""Which devices the kernels run on, and copies to and from them that never wait."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
import triton
import triton.language as tl

from .. import memory

# Triton reads TRITON_INTERPRET as each function is defined: for its own, such as tl.sum, when it
# is first imported, and for ours now.
_OURS_INTERPRETED = bool(triton.knobs.runtime.interpret)
_ITS_INTERPRETED = not isinstance(tl.sum, triton.JITFunction)


def check_device(device: torch.device) -> None:
    """Refuse a device that the kernels cannot run on in this process."""
    if device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"No back end runs on {device}. Move the id map to a CUDA device or to the CPU."
        )
    if device.type == "cpu" and not (_OURS_INTERPRETED and _ITS_INTERPRETED):
        raise RuntimeError(
            "backend='triton' takes CPU tensors only in Triton's interpreter. Use backend='auto', "
            "move the id map to a CUDA device, or set TRITON_INTERPRET=1 before starting Python."
        )
    if device.type == "cuda" and (_OURS_INTERPRETED or _ITS_INTERPRETED):
        raise RuntimeError(
            f"TRITON_INTERPRET is set, and the interpreter cannot reach an id map on {device}. "
            "Unset it before starting Python, or move the id map to the CPU."
        )


def launching_on(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device's current stream, wherever its arguments lie."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def upload(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """The lines that describe a launch, on `device`."""
    # A replay would read the pinned copy after its memory had gone to something else.
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "An id map cannot be captured in a CUDA graph. Call it outside the graph, and pass "
            "in the rows that it returns."
        )
    return memory.upload(values, device)


class Download:
    """A copy of a tensor on its way to the host."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._host, self._copied = tensor.to("cpu", non_blocking=True), None
        if tensor.is_cuda:
            self._copied = torch.cuda.current_stream(tensor.device).record_event()

    def column(self, index: int) -> np.ndarray | None:
        """Some of the tensor's values, or None while they have not arrived."""
        return self._host.numpy()[:, index] if arrived(self._copied) else None


def arrived(copied: torch.cuda.Event | None) -> bool:
    return copied is None or copied.query()
