"""Runs in one fresh interpreter, which forks for each way that a process can end.

A fork that returns goes through Python's whole shutdown, which is slow. `os._exit` skips it.
"""

import gc
import json
import multiprocessing
import os
import resource
import signal
import sys
import threading
from itertools import count
from pathlib import Path

import torch

from benchmarks import waiting
from mc_modules.store import LmdbStore, StoreError, write_queue

from ..models import Trainer
from .support import ONE, DictStore, Pair, with_store

IDS = torch.arange(3000)


class SlowFolder(LmdbStore):
    def write(self, table, values):
        DictStore(delay=0.1).write(table, values)
        super().write(table, values)


def exit_code(child):
    with waiting.watchdog(f"the fork {child} to end"):
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])  # no deadline: the watchdog's


def never_closes(folder):
    global alive
    write_queue.LINGER_SECONDS = 1e9  # exit must cut it short
    alive = Pair(SlowFolder(folder)).train(*range(8))
    alive.sparse.table_set["a"].store.read_ahead(IDS.numpy())


def in_multiprocessing(folder):
    child = multiprocessing.get_context("fork").Process(target=never_closes, args=(folder,))
    child.start()
    waiting.join(child)
    os._exit(child.exitcode)


def mended_before_exit(folder):
    """The writer has given up, so the last flush has to write the rows."""
    store = LmdbStore(folder)
    pair = Pair(store).train(0)
    store.write = None
    try:
        pair.train(*range(1, 8)).sparse.flush()
    except StoreError:
        del store.write
    else:
        sys.exit("the write did not fail")


def broken_at_exit(folder):
    store = DictStore()
    pair = Pair(store).train(0)
    store.broken.add("write")
    write_queue.LINGER_SECONDS = 1e9
    pair.train(*range(1, 8))


def full_disk(folder):
    pair = Pair(folder).train(0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(f"{folder}/data.mdb"), limits[1]))
    try:
        pair.train(*range(1, 8)).sparse.flush()
    except StoreError as error:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        print(error, file=sys.stderr)
    pair.sparse.flush()
    os._exit(0)


def forks_while_training(folder):
    """The child reads rows that were pending at the fork, and the parent goes on."""
    pair = Pair(folder).train(*range(6))
    if not (child := os.fork()):
        pair.assert_reads_alike()
        return
    status = exit_code(child)
    pair.train(6, 7).assert_reads_alike()
    pair.sparse.flush()
    os._exit(status)


def forks_with_a_broken_store(folder):
    store = DictStore()
    pair = Pair(store).train(0)
    store.broken.add("write")
    pair.train(1, 2, 3)
    if not (child := os.fork()):
        pair.assert_reads_alike()
        return
    store.broken.clear()
    os._exit(exit_code(child))


def forks_while_threads_use_the_folder(folder):
    store, values, done = LmdbStore(folder), {b"%d" % n: b"row" for n in range(3000)}, False
    store.write("a", values)

    def repeat(call, argument):
        while not done:
            call("a", argument)

    calls = [(store.read, list(values)), (store.write, values)]
    for thread in (threads := [threading.Thread(target=repeat, args=call) for call in calls]):
        thread.start()
    failures = 0
    for _ in range(3):
        if not (child := os.fork()):
            signal.alarm(15)
            store.write("b", values)
            os._exit(store.read("a", list(values)) != list(values.values()))
        failures += exit_code(child) != 0
    done = True
    for thread in threads:
        waiting.join(thread)
    os._exit(failures)


def killed(folder, delay):
    """Writes vectors of one repeated number until it is killed, some time after a flush."""
    write_queue.LINGER_SECONDS = 0
    sparse = Trainer(with_store(ONE, folder)).sparse
    for version in count(1):
        sparse.write_vectors("a", IDS, torch.full((len(IDS), 4), float(version)))
        if version == 2:
            sparse.flush()
            if not os.fork():
                DictStore(delay).read("a", [])
                os.kill(os.getppid(), signal.SIGKILL)
                os._exit(0)


SCENARIOS = {
    function.__name__: function
    for function in (
        never_closes,
        in_multiprocessing,
        mended_before_exit,
        broken_at_exit,
        full_disk,
        forks_while_training,
        forks_with_a_broken_store,
        forks_while_threads_use_the_folder,
    )
} | {f"killed_{n}": lambda folder, n=n: killed(folder, 0.039 * n) for n in range(2)}


def main(root):
    torch.set_num_threads(1)
    Pair(DictStore()).train(*range(5)).sparse.close()  # loads the kernels once for all
    gc.freeze()  # or each shutdown walks all that the imports made
    statuses = {}
    for name, scenario in SCENARIOS.items():
        if not (child := os.fork()):
            os.dup2(os.open(root / f"{name}.log", os.O_WRONLY | os.O_CREAT), 2)
            signal.alarm(60)  # ends a child that hangs
            return scenario(str(root / name))
        statuses[name] = exit_code(child)
    print(json.dumps(statuses), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
