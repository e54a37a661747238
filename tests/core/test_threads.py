"""The kernels beside forks, other threads and other processes."""

import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import pytest
import torch
from torch.utils.data import DataLoader

import mc_modules as mc
from benchmarks import waiting
from mc_modules.core.cpu.launch import ARGS, Kernel
from mc_modules.core.stack import map_ids

IDS = torch.arange(100_000)
FIND = "import torch, mc_modules as mc; print(mc.IdMap(9).eval()(torch.arange(2)).tolist())"
LOADED = "[8, 8]"
COMPILED = (
    "mc_modules is compiling its CPU kernels. This takes some seconds, and they are cached.\n"
    + LOADED
)
CAPPED = """
import resource, torch, mc_modules as mc
torch.set_num_threads(1)
mc.IdMap(1_000_000)(ids := torch.arange(500_000))
for megabytes in range(0, 150, 10):
    id_map = mc.IdMap(1_000_000)
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    _, most = limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), most))
    try:
        rows = id_map(ids)
    except (MemoryError, RuntimeError):
        rows = None
    resource.setrlimit(resource.RLIMIT_AS, limits)
    if rows is None:
        assert not (id_map.uses.any() or id_map.clock.any() or id_map.stats().lookups)
    else:
        assert rows.min() >= 0 and torch.equal(rows, id_map.find(ids))
    print("raised" if rows is None else "ran")
"""
FORK = """
import os, signal, torch, mc_modules as mc
torch.set_num_threads(2)
id_map, ids = mc.IdMap(1_000_000), torch.arange(20_000)
if not os.fork():
    signal.alarm(150)
    os._exit(len(set(id_map(ids).tolist())) != len(ids))
assert os.wait()[1] == 0
"""


@pytest.fixture
def id_map():
    original = torch.get_num_threads()
    torch.set_num_threads(2)
    id_map = mc.IdMap(150_000)
    id_map(IDS)
    yield id_map
    torch.set_num_threads(original)


def test_a_data_loader_can_fork_after_the_kernels_ran(id_map):
    def look_up(batch):
        torch.set_num_threads(2)
        return id_map.find(batch[0]).tolist()

    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    assert list(DataLoader([IDS], collate_fn=look_up, **options)) == [id_map.find(IDS).tolist()]


def test_threads_can_look_up_at_once(id_map):
    expected, before = id_map.eval().find(IDS), id_map.stats().lookups
    with ThreadPoolExecutor(6) as pool:
        results = list(
            pool.map(lambda call: call(IDS), [id_map.find, id_map] * 20, timeout=waiting.SECONDS)
        )
    assert all(torch.equal(rows, expected) for rows in results)
    assert id_map.stats().lookups - before == 20 * len(IDS)


@pytest.mark.parametrize("admission", ["always", "auto"])
def test_threads_that_share_a_batch_with_counts_leave_the_same_map(id_map, admission):
    maps = [mc.IdMap(30_000, admission=admission, hold_steps=1) for _ in range(2)]
    generator = torch.Generator().manual_seed(0)
    for _ in range(6):
        ids = (torch.rand(15_000, generator=generator) ** 2 * 200_000).long()
        counts = torch.tensor([-2, 1, 1, 3]).int()[torch.randint(4, (15_000,), generator=generator)]
        results = []
        for threads, each in zip((1, 3), maps, strict=True):
            torch.set_num_threads(threads)
            rows, _ = map_ids([each], ids, (0, len(ids)), counts)
            results.append([rows, each.state_dict(), each.last_changes()])
        torch.testing.assert_close(*results, rtol=0, atol=0)
    assert maps[0].stats() == maps[1].stats()
    assert maps[0].stats().evictions > 1000


def test_a_child_can_train_a_map_that_its_parent_built_and_never_used():
    assert waiting.run([sys.executable, "-c", FORK], capture=False).returncode == 0


def run_at_once(count, folder, **variables):
    """What each of `count` processes printed, to either stream."""
    environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"} | variables
    command = [sys.executable, "-c", FIND]
    options = {"cwd": folder, "env": environment, "stdout": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen(command, stderr=subprocess.STDOUT, **options) for _ in range(count)
    ]
    try:
        return [each.communicate(timeout=waiting.COMMAND_SECONDS)[0].strip() for each in processes]
    finally:
        for process in processes:
            waiting.stop(process)


def test_ranks_can_compile_into_one_cache_at_the_same_moment(tmp_path):
    outputs = run_at_once(2, tmp_path, NUMBA_CACHE_DIR=str(tmp_path))
    assert COMPILED in outputs
    assert set(outputs) <= {COMPILED, LOADED}
    assert run_at_once(1, tmp_path, NUMBA_CACHE_DIR=str(tmp_path)) == [LOADED]


@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_truncated_cache_mends_itself(tmp_path, monkeypatch, suffix, share):
    def answer(job):
        job[ARGS] = 42

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    Kernel(answer)([0])
    (path,) = tmp_path.rglob(f"*.{suffix}")
    os.truncate(path, int(path.stat().st_size * share))
    assert Kernel(answer)([0])[ARGS] == 42
    mended = path.stat()
    assert Kernel(answer)([0])[ARGS] == 42
    assert path.stat().st_mtime_ns == mended.st_mtime_ns
    assert pickle.loads(path.read_bytes())


def test_kernels_run_where_no_folder_can_take_their_cache(tmp_path):
    package = Path(mc.__file__).parent
    shutil.copytree(package, tmp_path / "mc_modules", ignore=shutil.ignore_patterns("__pycache__"))
    # Files in the place of the cache folders, since permissions do not stop root.
    (tmp_path / "mc_modules/core/cpu/__pycache__").touch()
    (home := tmp_path / "home").touch()
    assert run_at_once(1, tmp_path, HOME=str(home), XDG_CACHE_HOME=str(home)) == [COMPILED]
    assert not list(tmp_path.rglob("*.nbc"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_step_that_runs_out_of_memory_raises_and_leaves_the_map_whole():
    output = subprocess.check_output([sys.executable, "-c", CAPPED], text=True, timeout=200)
    assert set(output.split()) == {"raised", "ran"}
