"""Jobs that are really killed: a few of the kill benchmark's, and the example."""

import re
import sys
from pathlib import Path

from benchmarks import waiting

from ..test_docs import output_of


def test_a_job_of_two_ranks_that_is_killed_anywhere_resumes_exactly():
    command = [sys.executable, "-W", "ignore", "-m", "benchmarks.kills", "--kills", "3"]
    result = waiting.run(command, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"LMDB: differences after 3 kills +0 ", result.stdout)


def test_the_example_survives_torchruns_restarts(tmp_path):
    launch = "-m torch.distributed.run --nproc-per-node 2 --max-restarts 1 --rdzv-backend c10d "
    launch += "--rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    example = Path(__file__).parents[2] / "examples/restarts.py"
    output = output_of(*launch.split(), example, "job", folder=tmp_path)
    assert "Start 2 goes on from step 20." in output
    assert float(re.search(r"after 60 steps: (\S+)", output)[1]) < 0.2
