"""The ranks of one run of a job. Each is a fork of this process, and ends by SIGKILL."""

import gc
import itertools
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import ExitStack
from datetime import timedelta
from multiprocessing.connection import wait

import torch.distributed as dist
from pytest import MonkeyPatch
from torchrec.distributed import collective_utils

from benchmarks import waiting

from ..ranks import using
from ..store.conftest import write_eagerly
from .trainer import Trainer

EXPECTED_WARNINGS = ".*(is full|had no room|no room for|left out)"


def start_rank(stack, rank, path, job, cluster, *arguments):
    """A `Trainer`, with all that it needs for as long as `stack` is open."""
    stack.enter_context(warnings.catch_warnings())
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", RuntimeWarning)
    warnings.filterwarnings("ignore", EXPECTED_WARNINGS)
    logging.disable(logging.WARNING)
    if cluster.writes_at_once:
        write_eagerly(stack.enter_context(MonkeyPatch.context()))
    if cluster.backend == "triton":
        from ..backends.interpreter import interpreting

        stack.enter_context(interpreting())
    stack.enter_context(using("pretended" if cluster.backend == "pretended" else "cpu"))
    if cluster.ranks:
        os.environ.update(LOCAL_WORLD_SIZE=str(cluster.ranks), GLOO_SOCKET_IFNAME="lo")
        collective_utils._INITIALIZED = False  # or it skips a broadcast that it makes once
        timeout = timedelta(seconds=waiting.SECONDS)
        dist.init_process_group(
            "gloo", f"file://{path}", timeout=timeout, world_size=cluster.ranks, rank=rank
        )
        stack.callback(dist.destroy_process_group)
    return Trainer(job, cluster, *arguments)


def _die_after(fuse):
    calls = itertools.count()

    def count(frame, event, argument):
        if event in ("call", "c_call") and next(calls) >= fuse:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(count)


def _serve(connection, *arguments):
    gc.freeze()  # or a collection would copy every page of the parent
    try:
        trainer, result = start_rank(stack := ExitStack(), *arguments), None  # noqa: F841
        while True:
            connection.send((True, result))
            method, values, fuse = waiting.receive(connection, "the next call")
            if fuse is not None:
                _die_after(fuse)
            result = getattr(trainer, method)(*values)
    except BaseException:
        connection.send((False, traceback.format_exc(-14)))


class RankError(Exception):
    pass


class Processes:
    def __init__(self, folder, job, cluster, *arguments):
        context, path = multiprocessing.get_context("fork"), tempfile.mkdtemp(dir=folder) + "/group"
        self._processes, self._connections = [], []
        for rank in range(max(cluster.ranks, 1)):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(theirs, rank, path, job, cluster, *arguments)
            )
            process.start()
            theirs.close()
            self._processes.append(process)
            self._connections.append(ours)

    def __call__(self, method, *values, fuse=None):
        """Each rank's result of a method of its `Trainer`."""
        for connection in self._connections:
            connection.send((method, values, fuse))
        return self.results()

    def results(self):
        results, deadline = {}, time.monotonic() + waiting.SECONDS
        while pending := [own for own in self._connections if own not in results]:
            if not (ready := wait(pending, max(deadline - time.monotonic(), 0))):
                raise RankError("A rank hangs.")
            for connection in ready:
                try:
                    succeeded, results[connection] = connection.recv()  # no deadline: it is ready
                except (EOFError, ConnectionError):
                    raise RankError("A rank has died.") from None
                if not succeeded:
                    raise RankError(results[connection])
        return [results[connection] for connection in self._connections]

    def interrupted(self, fuse):
        """Makes calls that end, and so do all ranks, when the first has made `fuse` of its own."""

        def call(method, *values):
            try:
                self(method, *values, fuse=fuse)
            except RankError:
                waiting.until(self._has_lost_a_rank, "the kill that would explain an error", 10)
            self.kill()

        return call

    def _has_lost_a_rank(self):
        return any(process.exitcode == -signal.SIGKILL for process in self._processes)

    def kill(self):
        for process in self._processes:
            process.kill()
        for process, connection in zip(self._processes, self._connections, strict=True):
            waiting.join(process)
            connection.close()
