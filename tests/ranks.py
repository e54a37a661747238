"""Runs a function on several gloo ranks, in processes that are reused from test to test."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

TIMEOUT = int(os.environ.get("RANKS_TIMEOUT", 120))


def _serve(connection):
    from torchrec.distributed import collective_utils

    torch.set_num_threads(1)
    while True:
        try:
            function, args, kwargs, rank, world_size, path = connection.recv()
        except EOFError:
            return
        os.environ.update(LOCAL_WORLD_SIZE=str(world_size), GLOO_SOCKET_IFNAME="lo")
        # TorchRec runs one broadcast once a process, and a new rank would wait for the old ones.
        collective_utils._INITIALIZED = False
        try:
            dist.init_process_group(
                "gloo",
                init_method=f"file://{path}",
                rank=rank,
                world_size=world_size,
                timeout=timedelta(seconds=TIMEOUT),
            )
            # Plain pickle, so that tensors travel by value and not through shared memory.
            reply = pickle.dumps((True, function(*args, **kwargs)))
            dist.barrier()
            dist.destroy_process_group()
        except BaseException:
            reply = pickle.dumps((False, f"rank {rank}:\n{traceback.format_exc(-12)}"))
        connection.send_bytes(reply)


class Ranks:
    """`ranks(n, function, *args)` calls a module-level function on n ranks, and lists results."""

    def __init__(self):
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["torchrec.distributed"])
        self._workers = []

    def __call__(self, world_size, function, *args, **kwargs):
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
                    task = (function, args, kwargs, rank, world_size, f"{folder}/group")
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
                raise TimeoutError(f"{len(pending)} ranks did not finish in {TIMEOUT} s")
            for connection in ready:
                succeeded, results[connection] = pickle.loads(connection.recv_bytes())
                if not succeeded:
                    raise AssertionError(results[connection])
        return [results[connection] for connection in connections]

    def close(self):
        for process, connection in self._workers:
            process.kill()
            process.join()
            connection.close()
        self._workers = []
