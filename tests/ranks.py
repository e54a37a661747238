"""Runs a function on several ranks, in processes that are reused from test to test."""

import gc
import io
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from benchmarks import waiting

TIMEOUT = int(os.environ.get("RANKS_TIMEOUT", 120))

_devices = [torch.device("cpu")]
this_call = ExitStack()  # on a rank, what is to last until its function returns


def device():
    """Where a test's tables and batches belong: this rank's device, and otherwise the CPU."""
    return _devices[-1]


@contextmanager
def using(kind, rank=0):
    """Make `device()` the "cpu", a "cuda" device or a "pretended" GPU."""
    try:
        if kind == "pretended":
            from .devices.pretended import DEVICE, pretending

            _devices.append(DEVICE)
            with pretending():
                yield
        else:
            _devices.append(torch.device("cuda", rank) if kind == "cuda" else torch.device("cpu"))
            if kind == "cuda":
                torch.cuda.set_device(rank)
            yield
    finally:
        _devices.pop()


class _ToTheHost(pickle.Pickler):
    """Plain pickle, so that tensors travel by value and not through shared memory."""

    def reducer_override(self, value):
        if isinstance(value, torch.Tensor) and value.is_cuda:
            return value.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _pickled(value):
    _ToTheHost(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _serve(connection):
    from torchrec.distributed import collective_utils

    torch.set_num_threads(1)
    gc.freeze()  # or every full collection walks all that the imports made
    while True:
        try:
            task = connection.recv()  # no deadline: it idles until the pool is closed
        except EOFError:
            return
        function, args, kwargs, rank, world_size, path, kind = task
        os.environ.update(LOCAL_WORLD_SIZE=str(world_size), GLOO_SOCKET_IFNAME="lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        # TorchRec runs one broadcast once a process, and a new rank would wait for the old ones.
        collective_utils._INITIALIZED = False
        try:
            with using(kind, rank), this_call:
                dist.init_process_group(
                    "nccl" if kind == "cuda" else "gloo",
                    init_method=f"file://{path}",
                    rank=rank,
                    world_size=world_size,
                    timeout=timedelta(seconds=TIMEOUT),
                    device_id=device() if kind == "cuda" else None,
                )
                result = function(*args, **kwargs)
            reply = _pickled((True, result))
            dist.barrier()
            dist.destroy_process_group()
        except BaseException:
            reply = pickle.dumps((False, f"rank {rank}:\n{traceback.format_exc(-12)}"))
        connection.send_bytes(reply)


class Ranks:
    """`ranks(n, function, *args)` calls a module-level function on n ranks, and lists results."""

    def __init__(self):
        # Importing TorchRec starts a GPU's driver, which a forked process could then not use.
        method = "spawn" if torch.cuda.is_available() else "forkserver"
        self._context = multiprocessing.get_context(method)
        self._context.set_forkserver_preload(["torchrec.distributed"])
        self._workers = []

    def __call__(self, world_size, function, *args, **kwargs):
        return self.on("cpu", world_size, function, *args, **kwargs)

    def on(self, kind, world_size, function, /, *args, **kwargs):
        """The same, `using` that kind of device. On "cuda" there is at most a rank for each GPU."""
        if kind == "cuda":
            world_size = min(world_size, torch.cuda.device_count())
        while len(self._workers) < world_size:
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        connections = [connection for _, connection in self._workers[:world_size]]
        try:
            with tempfile.TemporaryDirectory() as folder:
                for rank, connection in enumerate(connections):
                    task = (function, args, kwargs, rank, world_size, f"{folder}/group", kind)
                    connection.send_bytes(pickle.dumps(task))
                return self._collect(connections)
        except BaseException:
            self.close()  # the other ranks may be waiting in a collective
            raise

    def _collect(self, connections):
        results, deadline = {}, time.monotonic() + TIMEOUT
        while pending := [c for c in connections if c not in results]:
            ready = wait(pending, max(deadline - time.monotonic(), 0))
            if not ready:
                late = [connections.index(connection) for connection in pending]
                raise TimeoutError(f"Waited {TIMEOUT} s in vain for ranks {late} to finish.")
            for connection in ready:
                succeeded, results[connection] = pickle.loads(connection.recv_bytes())
                if not succeeded:
                    raise AssertionError(results[connection])
        return [results[connection] for connection in connections]

    def close(self):
        for process, connection in self._workers:
            process.kill()
            waiting.join(process)
            connection.close()
        self._workers = []
