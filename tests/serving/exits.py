"""Run as a script, without TorchRec: ends a snapshot's owner and its worker in every order."""

import gc
import multiprocessing
import signal
import sys
from pathlib import Path

sys.modules.update(dict.fromkeys(["torchrec", "fbgemm_gpu"]))  # importing them now fails

import torch  # noqa: E402
import torch.multiprocessing as mp  # noqa: E402

from benchmarks import waiting  # noqa: E402
from mc_modules import serving  # noqa: E402

from .orphans import report_statuses  # noqa: E402

# A spawn takes seconds, and only a worker that lives to its shutdown differs from a forked one.
SCENARIOS = ("worker_first fork", "parent_first fork", "worker_killed fork", "parent_first spawn")
KEPT = []  # alive when the interpreter shuts down


def held(folder):
    """This process's mappings and descriptors of the snapshot's files, or of shared memory."""
    links = [path.resolve() for path in Path("/proc/self/fd").iterdir()]
    lines = [*Path("/proc/self/maps").read_text().splitlines(), *map(str, links)]
    return [line for line in lines if folder in line or "/dev/shm" in line]


def check(result):
    """Id `i` below 100 has the vector of all `i`s, and the others have none."""
    vectors, found = result
    assert found.tolist() == [True] * 100 + [False] * 100
    assert vectors.tolist() == [[i if i < 100 else 0] * 4 for i in range(200)]


def work(snapshot, table, connection):
    KEPT.append(table.lookup(torch.arange(200)))
    connection.send("ready")
    order = waiting.receive(connection, "an order")
    while order == "loop":
        table.lookup(torch.arange(200))
    if order == "outlive":
        waiting.until(lambda: not multiprocessing.parent_process().is_alive(), "the owner to end")
    assert not snapshot.refresh()
    check(snapshot["t"].lookup(torch.arange(200)))
    check(KEPT[0])
    KEPT.extend([snapshot, table])  # never closed


def own(folder, scenario, method):
    context, snapshot = mp.get_context(method), serving.load(folder)
    result = snapshot["t"].lookup(torch.arange(200))
    ours, theirs = context.Pipe()
    worker = context.Process(target=work, args=(snapshot, snapshot["t"], theirs))
    worker.start()
    theirs.close()
    assert waiting.receive(ours, "the worker to start") == "ready"
    if scenario == "parent_first":
        ours.send("outlive")
        multiprocessing.process._children.discard(worker)  # or the exit would wait for it
        KEPT.extend([snapshot, result, worker])
    elif scenario == "worker_killed":
        ours.send("loop")
        worker.kill()
        waiting.join(worker)
        assert worker.exitcode == -signal.SIGKILL
        check(snapshot["t"].lookup(torch.arange(200)))
        assert held(folder)
        snapshot.close()
        assert not held(folder)
    else:
        del snapshot  # before its worker has finished, and with no close()
        assert not held(folder)
        ours.send("finish")
        waiting.join(worker)
        assert worker.exitcode == 0
    check(result)


def main(folder):
    torch.set_num_threads(1)
    check(serving.load(folder)["t"].lookup(torch.arange(200)))  # loads the kernel for all forks
    gc.freeze()  # or each fork's shutdown would walk all that the imports made
    gc.disable()  # files must be let go when the last user goes, not at the next collection
    report_statuses(lambda scenario: own(folder, *scenario.split()), SCENARIOS)


if __name__ == "__main__":
    main(sys.argv[1])
