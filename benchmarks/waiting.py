"""Waits with deadlines, for the benchmarks and the tests. One that fails leaves nothing running."""

import faulthandler
import os
import shlex
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

# Far more than any wait needs, even on a busy machine that has yet to compile the kernels.
SECONDS, COMMAND_SECONDS = 120, 200


def _late(what: str, seconds: float) -> TimeoutError:
    return TimeoutError(f"Waited {seconds:g} s in vain for {what}.")


def until(is_done: Callable[[], object], what: str, seconds: float = SECONDS) -> None:
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            raise _late(what, seconds)
        time.sleep(0.002)


def receive(connection: Connection, what: str, seconds: float = SECONDS) -> Any:
    if not connection.poll(seconds):
        raise _late(what, seconds)
    return connection.recv()  # no deadline: it has arrived


def join(worker: threading.Thread | BaseProcess, seconds: float = SECONDS) -> None:
    """A process that is late is killed."""
    try:
        worker.join(seconds)
        if worker.is_alive():
            raise _late(f"{worker} to end", seconds)
    finally:
        if isinstance(worker, BaseProcess) and worker.is_alive():
            kill_descendants(worker.pid)
            worker.kill()
            worker.join(SECONDS)


def listening(server: subprocess.Popen, port: int) -> None:
    """Wait until a server that was just started takes connections on loopback."""

    def answers() -> bool:
        if server.poll() is not None:
            raise RuntimeError(f"{server.args[0]} exited with status {server.returncode}.")
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port), SECONDS):
            return True
        return False

    try:
        until(answers, f"{server.args[0]} to listen on port {port}")
    except BaseException:
        stop(server)
        raise


def stop(process: subprocess.Popen) -> None:
    if process.poll() is None:  # or its id may be another's by now
        kill_descendants(process.pid)
        process.kill()
        process.wait(SECONDS)


def run(
    command: Sequence[Any], seconds: float = COMMAND_SECONDS, capture: bool = True, **options: Any
) -> subprocess.CompletedProcess[str]:
    """`subprocess.run`, with text. However it ends, all that the command started is killed."""
    # Files, since a process that the command left behind would keep a pipe open.
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        streams = {"stdout": out, "stderr": errors} if capture else {}
        process = subprocess.Popen(command, start_new_session=True, **streams | options)
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            status = process.returncode
        finally:
            stop(process)
            kill_descendants(process.pid)  # the orphans in its session
        out.seek(0)
        errors.seek(0)
        printed = out.read(), errors.read()
    if status is None:
        error = _late(f"`{shlex.join(map(str, command))}` to end", seconds)
        raise TimeoutError("\n".join([str(error), *filter(None, printed)]))
    return subprocess.CompletedProcess(command, status, *printed)


def _processes() -> Iterator[tuple[int, int, int]]:
    """The id, parent and session of each process that has not ended (Linux)."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            stat = Path("/proc", pid, "stat").read_bytes()
            state, parent, _, session, *_ = stat.rpartition(b")")[2].split()
            if state != b"Z":
                yield int(pid), int(parent), int(session)


def kill_descendants(root: int) -> None:
    """Also the orphans in sessions that `root` or they lead.

    Killing a process group is not enough: torchrun gives each rank a session of its own.
    """
    family = {root}

    def are_gone() -> bool:
        processes = list(_processes())
        while more := {pid for pid, *elders in processes if family.intersection(elders)} - family:
            family.update(more)
        living = family.intersection(pid for pid, _, _ in processes) - {root}
        for pid in living:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return not living

    until(are_gone, f"the descendants of process {root} to die")


def start_watchdog(what: str, seconds: float, stream: int = 2) -> threading.Timer:
    """Unless it is cancelled, it prints each thread's stack, and ends this process and its own."""

    def end() -> None:
        try:
            os.write(stream, f"\n{_late(what, seconds)}\n".encode())
            faulthandler.dump_traceback(stream)
            kill_descendants(os.getpid())
        finally:
            os._exit(1)

    timer = threading.Timer(seconds, end)
    timer.daemon = True
    timer.start()
    return timer


@contextmanager
def watchdog(what: str, seconds: float = SECONDS) -> Iterator[None]:
    """For waits that take no timeout, or that no exception can end."""
    timer = start_watchdog(what, seconds)
    try:
        yield
    finally:
        timer.cancel()
        timer.join(SECONDS)
