"""The I/O thread, which does the work of all stores, first in and first out.

A signal's handler can raise, or use a store, between any two bytecodes of the main thread. So that
thread takes no lock: it queues a task in one atomic operation. A task whose caller is interrupted
runs to its end, and the next, even a handler's, queues behind it.
"""

import _thread
import logging
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from queue import Empty, SimpleQueue
from typing import Generic, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_POLL_SECONDS = 0.1  # a signal that another thread received does not end a wait


class Writer(Protocol):
    """Has changes to write between tasks. Its failures are logged."""

    def write_behind(self) -> bool:
        """Write a batch, if one is due. Says whether it was."""

    def before_fork(self) -> None: ...

    def after_fork_in_child(self) -> None: ...

    def at_exit(self) -> None: ...


writers: list[Writer] = []
# No fork happens while this is held. A child that closed an LMDB folder in mid-call would hang.
fork_lock = threading.RLock()


class _Task(Generic[T]):
    def __init__(self, function: Callable[[], T]) -> None:
        self._functions = [function]
        self._results: list[T] = []
        self._errors: list[BaseException] = []
        self._done = threading.Lock()
        self._done.acquire()

    def run(self) -> None:
        try:
            self._results.append(self._functions.pop()())
        except BaseException as error:
            self._errors.append(error)
        self._done.release()

    def result(self) -> T:
        while not self._done.acquire(timeout=_POLL_SECONDS):
            pass
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()


class _IoThread:
    def __init__(self) -> None:
        self.tasks: SimpleQueue[_Task] = SimpleQueue()
        self.turn, self._started = threading.RLock(), threading.Lock()
        self.ident: int | None = None

    def submit(self, task: _Task[T]) -> _Task[T]:
        is_inline = self.ident == threading.get_ident() or sys.is_finalizing()
        if self.ident is None and not is_inline:
            try:
                _thread.start_new_thread(self._serve, ())  # `Thread.start` takes locks
            except RuntimeError:  # Python is exiting, and starts no more threads
                is_inline = True
        if is_inline:
            task.run()
        else:
            self.tasks.put(task)
        return task

    def _serve(self) -> None:
        if not self._started.acquire(blocking=False):
            return
        self.ident, write_at = threading.get_ident(), 0.0
        # Unlike `atexit`, this also runs in the children of `multiprocessing`.
        multiprocessing.util.Finalize(None, call, (_each, "at_exit"), exitpriority=0)
        while True:
            with suppress(Empty):
                wait = max(write_at - time.monotonic(), 0.0) if writers else None
                task = self.tasks.get(timeout=wait)
                with self.turn:
                    task.run()
                del task  # its error would keep its caller's frames
            # Tasks come first, but cannot keep the writers waiting for long.
            if time.monotonic() >= write_at + (0 if self.tasks.empty() else _POLL_SECONDS):
                with self.turn:
                    has_more = self._write_behind()
                write_at = time.monotonic() + (0 if has_more else _POLL_SECONDS)

    def _write_behind(self) -> bool:
        for writer in list(writers):
            writers.append(writers.pop(0))  # so that all get their turn
            if _logging_failure(writer.write_behind) or not self.tasks.empty():
                return True
        return False


_io = _IoThread()


def start(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Callable[[], T]:
    """Run `function` after all that was queued before. The result waits for what it gives."""
    return _io.submit(_Task(partial(function, *args, **kwargs))).result


def call(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    return start(function, *args, **kwargs)()


def off_main_thread(function: Callable[P, T]) -> Callable[P, T]:
    """For a `function` that takes a lock, and that users may call themselves."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if threading.get_ident() == threading.main_thread().ident:
            return call(function, *args, **kwargs)
        return function(*args, **kwargs)

    return run


def _each(method: str) -> None:
    for writer in list(writers):
        _logging_failure(getattr(writer, method))


def _logging_failure(function: Callable[[], object]) -> object:
    try:
        return function()
    except BaseException as error:  # the thread must go on
        logging.getLogger("mc_modules.store").warning("%s", error)
        return None


def _before_fork() -> None:
    if _io.ident is not None:
        call(_each, "before_fork")
    _io.turn.acquire()
    fork_lock.acquire()


def _after_fork_in_parent() -> None:
    fork_lock.release()
    _io.turn.release()


def _after_fork_in_child() -> None:
    global _io
    _after_fork_in_parent()
    _io = _IoThread()
    _each("after_fork_in_child")


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
