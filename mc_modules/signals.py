"""Puts off Ctrl-C and a scheduler's signals while a map and its rows do not match."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Python's handlers for those signals run after the block, so they can raise or save."""
    if threading.current_thread() is not threading.main_thread():  # no handler runs here
        yield
        return
    arrived: list[tuple[int, Any]] = []
    handlers: dict[int, Any] = {}
    try:
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)):
                handlers[number] = handler
                signal.signal(number, lambda *call: arrived.append(call))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in arrived:
            handlers[number](number, frame)
