"""Run as a script: ends a frozen module's owner and two workers that share it in every order.

Takes the snapshot's folder and a device. PyTorch shares a GPU's memory only while its owner lives,
so workers that outlive the owner copy the module first.
"""

import copy
import multiprocessing
import signal
import sys

import torch
import torch.multiprocessing as mp

from benchmarks import waiting

from .orphans import report_statuses

SCENARIOS = ("worker_first", "parent_first", "worker_killed")
KEPT = []  # alive when the interpreter shuts down


def check(module, device, shift=0):
    """Id `i` below 100 has the vector of all `i`s, and the others have none."""
    import torchrec  # not before a fork, since it starts CUDA

    ids = torch.arange(200, device=device)
    output = module(torchrec.KeyedJaggedTensor(["f"], ids, lengths=torch.ones_like(ids))).values()
    assert output.device == ids.device
    assert output.tolist() == [[shift + (i if i < 100 else 0)] * 4 for i in range(200)]


def work(device, connection):
    module = waiting.receive(connection, "the module")
    check(module, device)
    connection.send("ready")
    order = waiting.receive(connection, "an order")
    if order == "outlive":
        module = copy.deepcopy(module)
    check(module, device, shift=1)  # the owner's write shows that the memory is shared
    connection.send("shared")
    while order == "loop":
        check(module, device, shift=1)
    if order == "outlive":
        waiting.until(lambda: not multiprocessing.parent_process().is_alive(), "the owner to end")
        check(module, device, shift=1)
    KEPT.append(module)


def own(folder, device, scenario):
    from mc_modules import serving

    with serving.load(folder) as snapshot:
        module = snapshot.module(frozen=True).to(device)
    context, workers, pipes = mp.get_context("spawn"), [], []
    for _ in range(2):
        ours, theirs = context.Pipe()
        workers.append(context.Process(target=work, args=(device, theirs)))
        workers[-1].start()
        theirs.close()
        ours.send(module)
        pipes.append(ours)
    assert [waiting.receive(pipe, "a worker to start") for pipe in pipes] == ["ready"] * 2
    max(module.buffers(), key=torch.numel).add_(1)
    check(module, device, shift=1)  # also waits for the GPU
    orders = {"parent_first": ["outlive"] * 2, "worker_killed": ["loop", "finish"]}
    for pipe, order in zip(pipes, orders.get(scenario, ["finish"] * 2), strict=True):
        pipe.send(order)
        assert waiting.receive(pipe, "a worker's check") == "shared"
    if scenario == "parent_first":
        multiprocessing.process._children.clear()  # or the exit would wait for them
        KEPT.extend([module, workers])
        return
    if scenario == "worker_killed":
        workers[0].kill()
    for worker in workers:
        waiting.join(worker)
    first = -signal.SIGKILL if scenario == "worker_killed" else 0
    assert [worker.exitcode for worker in workers] == [first, 0]
    check(module, device, shift=1)


if __name__ == "__main__":
    report_statuses(lambda scenario: own(*sys.argv[1:], scenario), SCENARIOS)
