"""Which devices the kernels run on, and copies to and from them that never wait."""

from array import array
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import triton
import triton.language as tl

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


def keep_for_stream(tensors: Sequence[torch.Tensor], device: torch.device) -> None:
    """Keep the memory of tensors made on another stream from reuse while this one reads them."""
    if device.type == "cuda":
        stream = torch.cuda.current_stream(device)
        for tensor in tensors:
            tensor.record_stream(stream)


def upload(values: Sequence[int], device: torch.device) -> torch.Tensor:
    """`values` as int64 on `device`. PyTorch keeps the pinned copy until the stream has read it."""
    host = torch.frombuffer(array("q", values), dtype=torch.int64)
    if device.type == "cuda":
        # A replay would read the pinned copy after its memory had gone to something else.
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "An id map cannot be captured in a CUDA graph. Call it outside the graph, and pass "
                "in the rows that it returns."
            )
        host = host.pin_memory()
    return host.to(device, non_blocking=True)


class Download:
    """A copy of a one-dimensional tensor on its way to the host."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._host, self._copied = tensor, None
        self._values: list[int] | None = None
        if tensor.is_cuda:
            self._host = torch.empty(len(tensor), dtype=tensor.dtype, device="cpu", pin_memory=True)
            self._host.copy_(tensor, non_blocking=True)
            self._copied = torch.cuda.current_stream(tensor.device).record_event()

    def values(self) -> list[int] | None:
        """The tensor's values, or None while they have not arrived."""
        if self._values is None and (self._copied is None or self._copied.query()):
            self._values = self._host.tolist()
        return self._values
