"""Tries jobs, and shrinks one that fails. A process that calls these is given over to them."""

import gc
import multiprocessing
import re
import tempfile
import threading
import time
import traceback
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice, zip_longest

import lmdb  # noqa: F401 (once for all of the forks)
import torch
from tqdm import tqdm

from benchmarks import waiting

from .processes import RankError, start_rank
from .programs import Capacity, Cluster, Job, Table, simpler, twin_of
from .referee import Referee

JOB_SECONDS = 600
_redis_url = None


@dataclass
class Failure:
    job: Job  # up to the call that failed
    error: str

    @property
    def kind(self):
        """The error's last line, without its numbers and particulars."""
        return re.sub(r"[-\d.e]*\d", "", self.error.strip().splitlines()[-1])[:60]

    def __str__(self):
        return f"{self.job}\n\n{self.error}"


def failure_of(job):
    """None, if the job and its twin do as the oracle says, and give their ids the same rows."""
    traces = []
    for own in (job, twin_of(job)) if job.twin is not None else (job,):
        with tempfile.TemporaryDirectory() as folder:
            referee = Referee(own, folder, _redis_url)
            try:
                traces.append(referee.run())
            except Exception as error:
                text = str(error) if isinstance(error, RankError) else traceback.format_exc(-6)
                return Failure(replace(own, calls=own.calls[: referee.done], twin=None), text)
    for ours, theirs in zip_longest(traces[0], traces[-1]):
        if ours != theirs:
            # A number is a checkpoint's tag: one of two saves that were killed got further.
            return None if isinstance(ours, int) else Failure(job, "Its twin has other rows.")
    return None


def is_whole(job):
    names = {table.name for table in job.tables if table.is_managed}
    calls = [getattr(call, "during", None) or call for call in job.calls]
    clusters = [own.cluster for own in (job, *job.calls) if hasattr(own, "cluster")]
    return {getattr(call, "table", job.tables[0].name) for call in calls} <= names and not (
        job.optimizer == "adam" and any(cluster.ranks for cluster in clusters)
    )


def shrunk(failure, seconds=120):
    """The simplest job that can be found in that time, and fails in the same way."""
    deadline, tried = time.monotonic() + seconds, set()
    while True:
        for job in filter(is_whole, simpler(failure.job)):
            if time.monotonic() > deadline:
                return failure
            if job not in tried:
                tried.add(job)
                if (other := failure_of(job)) and other.kind == failure.kind:
                    failure = other
                    break
        else:
            return failure


def _warm_up():
    """Import and compile what a rank needs, once for all of the forks."""
    tables = Table("a"), Table("b", "sequence")
    job = Job(tables, (), "rowwise", accumulates=True, capacity=Capacity(8, 1, "memory"))
    for cluster in (Cluster(), Cluster(1, "ours", is_pipelined=True), Cluster(1, backend="fbgemm")):
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            places = {name: f"{folder}/{name}" for name in (0, "served")}
            arguments = job, cluster, job.capacity, places, range(5)
            trainer = start_rank(stack, 0, f"{folder}/group", *arguments)
            trainer.adopt(0)
            trainer.train([True] * 4)
            trainer.evaluate(1)
            trainer.remove("a", 0)
            trainer.expire("a", 3)
            trainer.look(closely=True)
            trainer.save(0, 0)
            trainer.resize(Capacity())
            trainer.load(0)
            for dtype in ("float32", "float16", "int8", None):
                trainer.export(dtype)
    del trainer
    gc.collect()
    gc.freeze()


def _start(urls):
    global _redis_url
    _redis_url = urls.get(timeout=waiting.SECONDS)
    torch.set_num_threads(1)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a kill would leave behind
    _warm_up()


@contextmanager
def workers(count, redis_url):
    """A pool of processes for `failure_of` and `shrunk`. Each has a database of that server."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torchrec.distributed"])
    urls = context.Queue()
    for database in range(count):
        urls.put(f"{redis_url.rpartition('/')[0]}/{database}")
    pool = ProcessPoolExecutor(count, context, _start, (urls,))
    try:
        yield pool
    finally:
        for process in list(pool._processes.values()):
            waiting.kill_descendants(process.pid)
            process.kill()
        pool.shutdown(cancel_futures=True)


def outcomes(pool, jobs, ahead):
    """Yields the name, the job and the failure of each of the named `jobs`, in order."""
    started = ((name, job, pool.submit(failure_of, job)) for name, job in jobs.items())
    running = deque(islice(started, ahead))
    while running:
        name, job, future = running.popleft()
        yield name, job, future.result(JOB_SECONDS)
        running.extend(islice(started, 1))
