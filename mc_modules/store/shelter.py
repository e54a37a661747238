"""Keeps store calls off the main thread, the only one where Python runs signal handlers.

A handler can raise, or call into a store, between any two bytecodes. So the main thread takes no
lock of a store and enters no client library. It hands each call to one helper thread, in a single
atomic operation, and waits. An interrupted call runs to its end there, and the next call, even a
handler's, queues behind it.
"""

import _thread
import os
import sys
import threading
from collections.abc import Callable
from functools import partial, wraps
from queue import SimpleQueue
from typing import Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_POLL_SECONDS = 0.2  # a signal that another thread received does not end a wait


class _Call(Generic[T]):
    def __init__(self, function: Callable[[], T]) -> None:
        self._function: Callable[[], T] | None = function
        self._results: list[T] = []
        self._errors: list[BaseException] = []
        self._done = threading.Lock()
        self._done.acquire()

    def run(self) -> None:
        function, self._function = self._function, None
        try:
            self._results.append(function())  # type: ignore[misc]
        except BaseException as error:
            self._errors.append(error)
        del function  # so that its arguments are freed by the caller, as in a direct call
        self._done.release()

    def result(self) -> T:
        while not self._done.acquire(timeout=_POLL_SECONDS):
            pass
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()


class _Helper:
    def __init__(self) -> None:
        self.forget_thread()

    def forget_thread(self) -> None:
        self._calls: SimpleQueue[_Call] = SimpleQueue()
        self._serving = threading.Lock()

    def call(self, function: Callable[[], T]) -> T:
        if not self._serving.locked():
            try:  # `Thread.start` takes locks, so it too runs elsewhere
                _thread.start_new_thread(self._start, ())
            except RuntimeError:  # Python is exiting, and starts no more threads
                return function()
        call = _Call(function)
        self._calls.put(call)
        return call.result()

    def _start(self) -> None:
        if self._serving.acquire(blocking=False):
            try:
                threading.Thread(None, self._serve, "mc-modules-store", daemon=True).start()
            except RuntimeError:
                self._serve()

    def _serve(self) -> None:
        while True:
            self._calls.get().run()


_helper = _Helper()
os.register_at_fork(after_in_child=_helper.forget_thread)


def sheltered(function: Callable[P, T]) -> Callable[P, T]:
    """Make `function` run whole or not at all, and in order, whatever interrupts its caller."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if threading.get_ident() != threading.main_thread().ident or sys.is_finalizing():
            return function(*args, **kwargs)
        return _helper.call(partial(function, *args, **kwargs))

    return call
