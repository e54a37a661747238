"""Jobs that are really killed: a few of the kill benchmark's, and the example."""

import multiprocessing
import os
import re
import runpy
import sys
from pathlib import Path

import torch

import sharding  # noqa: F401  (so that no rank of the example has to import it)
from benchmarks import waiting


def run_module(name, arguments, folder):
    os.chdir(folder)
    os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    torch.set_num_threads(1)
    sys.argv[1:] = arguments
    runpy.run_module(name, run_name="__main__")


def output_of(name, arguments, folder):
    """That of `python -m`, in a process that has imported TorchRec already."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torchrec.distributed"])
    (process := context.Process(target=run_module, args=(name, arguments, folder))).start()
    waiting.join(process, waiting.COMMAND_SECONDS)
    assert process.exitcode == 0, (folder / "output").read_text()
    return (folder / "output").read_text()


def test_a_job_of_two_ranks_that_is_killed_anywhere_resumes_exactly(tmp_path):
    output = output_of("benchmarks.kills", ["--kills", "3", "--no-redis"], tmp_path)
    assert re.search(r"LMDB: differences after 3 kills +0 ", output)


def test_the_example_survives_torchruns_restarts(tmp_path):
    launch = "--nproc-per-node 2 --max-restarts 1 --run-path --start-method fork "
    launch += "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    example = Path(__file__).parents[2] / "examples/restarts.py"
    output = output_of("torch.distributed.run", [*launch.split(), str(example), "job"], tmp_path)
    assert "Start 2 goes on from step 20." in output
    assert float(re.search(r"after 60 steps: (\S+)", output)[1]) < 0.2
