"""However a process ends, its store opens and holds whole rows. See processes.py."""

import json
import signal
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import waiting
from mc_modules import checkpoint
from mc_modules.store.describe import describe

from ..models import Trainer
from .support import ONE, DictStore, Pair, with_store


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    """For a scenario's name: its exit status, what it printed, and its store's folder."""
    root = tmp_path_factory.mktemp("processes")
    command = [sys.executable, "-m", "tests.store.processes", str(root)]
    result = waiting.run(command, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stderr
    statuses = json.loads(result.stdout.splitlines()[-1])
    return lambda name: (statuses[name], (root / f"{name}.log").read_text(), str(root / name))


@pytest.mark.parametrize(
    "name",
    [
        "never_closes",
        "in_multiprocessing",
        "mended_before_exit",
        "full_disk",
        "forks_while_training",
    ],
)
def test_it_exits_with_status_0_and_every_evicted_row_is_stored(ended, name):
    status, printed, folder = ended(name)
    assert status == 0 and "Traceback" not in printed, printed
    pair, ids = Pair(DictStore()).train(*range(8)), torch.arange(80)
    vectors, found = Trainer(with_store(ONE, folder)).sparse.read_vectors("a", ids)
    assert found.sum() == pair.sparse.stats()["a"].evictions == 48
    assert torch.equal(vectors[found], pair.large.sparse.read_vectors("a", ids)[0][found])


def test_a_full_disk_is_named(ended):
    _, printed, folder = ended("full_disk")
    assert f"Could not write to the store {folder}" in printed and "rows are kept" in printed


def test_a_store_that_is_broken_at_exit_is_reported_and_does_not_hang(ended):
    status, printed, _ = ended("broken_at_exit")
    assert status == 0
    assert "unwritten rows are lost" in printed and "48 rows" in printed


def test_a_child_that_could_miss_its_parents_rows_refuses_to_read(ended):
    status, printed, _ = ended("forks_with_a_broken_store")
    assert status == 1 and "Call flush() before forking" in printed


def test_a_child_uses_a_folder_that_its_parents_threads_were_in(ended):
    status, printed, _ = ended("forks_while_threads_use_the_folder")
    assert status == 0, printed


@pytest.mark.parametrize("number", range(2))
def test_after_kill_9_the_store_opens_and_has_no_torn_row(ended, number, tmp_path):
    status, _, folder = ended(f"killed_{number}")
    assert status == -signal.SIGKILL
    assert describe(folder)["tables"]["a"]["occupancy"] >= 3000 - 32
    sparse = Trainer(with_store(ONE, folder)).sparse
    vectors, found = sparse.read_vectors("a", torch.arange(3000))
    assert found.sum() >= 3000 - 32
    assert vectors[found].eq(vectors[found, :1]).all() and vectors[found].ge(2).all()
    checkpoint.save(tmp_path, Pair(DictStore()).train(0).sparse)
    checkpoint.load(tmp_path, sparse)  # the dead writer's lock is no obstacle
    assert sparse.read_vectors("a", torch.arange(3000))[1].sum() == 10
