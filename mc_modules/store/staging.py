"""Host buffers through which evicted rows leave a device."""

import threading
from typing import Any

import torch


class Buffer:
    """Host memory, pinned for a GPU, and the event of the latest copy into it."""

    def __init__(self) -> None:
        self.memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.event: Any = None
        self._device = torch.device("cpu")

    def fill(self, block: torch.Tensor) -> torch.Tensor:
        """Start to copy a uint8 `block`. The result is valid once `wait` has returned."""
        if len(self.memory) < block.numel() or block.device != self._device:
            with torch.inference_mode(False):  # or a later step could not write to it
                self.memory = torch.empty(
                    block.numel(), dtype=torch.uint8, device="cpu", pin_memory=block.is_cuda
                )
            self._device, self.event = block.device, torch.cuda.Event() if block.is_cuda else None
        copy = self.memory[: block.numel()].view(block.shape)
        copy.copy_(block, non_blocking=block.is_cuda)
        if block.is_cuda:
            self.event.record(torch.cuda.current_stream(block.device))
        return copy

    def is_complete(self) -> bool:
        return self.event is None or self.event.query()

    def wait(self) -> None:
        if self.event is not None:
            self.event.synchronize()


class StagingPool:
    """Makes at most `capacity` buffers, and lends each to one borrower at a time."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._idle: list[Buffer] = []
        self._lent: set[Buffer] = set()
        self._lock = threading.Lock()

    def borrow(self) -> Buffer | None:
        """A buffer with no copy under way; None if all are lent or still being copied to."""
        with self._lock:
            buffer = next((idle for idle in reversed(self._idle) if idle.is_complete()), None)
            if buffer is not None:
                self._idle.remove(buffer)
            elif len(self._idle) + len(self._lent) < self._capacity:
                buffer = Buffer()
            else:
                return None
            self._lent.add(buffer)
            return buffer

    def give_back(self, buffer: Buffer) -> None:
        with self._lock:
            if buffer not in self._lent:
                raise ValueError("This buffer is not on loan from this pool.")
            self._lent.remove(buffer)
            self._idle.append(buffer)
