import copy
import errno
import json
import multiprocessing
import os
import pickle
import pickletools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from benchmarks import waiting
from mc_modules import serving
from mc_modules.serving import snapshot as snapshot_module
from mc_modules.tables.table_set import tables_of

from ..models import ids_only
from .helpers import STEPS, answers, assert_equal, assert_serves, filled, one_table

FORK = multiprocessing.get_context("fork")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def exit_statuses(script, folder, *arguments):
    """By scenario, of processes that serve a base and a delta. Also what they wrote to stderr."""
    sparse, ids = one_table(400), torch.arange(100)
    sparse.write_vectors("t", ids[:60], ids[:60, None].expand(-1, 4))
    serving.export(sparse, folder)
    sparse.write_vectors("t", ids, ids[:, None].expand(-1, 4))
    serving.export(sparse, folder, delta=True)
    serving.load(folder)["t"].lookup(ids)  # or the script would say that it is compiling
    files = {path: path.read_bytes() for path in folder.iterdir()}
    command = [sys.executable, "-m", f"tests.serving.{script}", str(folder), *arguments]
    result = waiting.run(command, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stderr
    statuses = json.loads(result.stdout)
    assert all(set(codes) == {0} for codes in statuses.values()), (statuses, result.stderr)
    assert {path: path.read_bytes() for path in folder.iterdir()} == files
    return statuses, result.stderr


@linux_only
def test_every_order_of_exits_is_clean_and_needs_no_torchrec(folder):
    statuses, errors = exit_statuses("exits", folder)
    assert (len(statuses), errors) == (4, "")
    assert statuses["parent_first fork"] == [0, 0]  # the orphan's status was seen


@linux_only
@pytest.mark.gpu
def test_every_order_of_exits_is_clean_with_a_frozen_module_shared_on_a_gpu(folder):
    statuses, errors = exit_statuses("frozen_exits", folder, "cuda")
    assert len(statuses) == 3 and "Traceback" not in errors
    assert len(statuses["parent_first"]) >= 3  # the orphans' statuses were seen


@linux_only
def test_refreshing_lets_go_of_replaced_files(folder, published):
    def mapped():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return [line.split()[1] for line in lines if str(folder) in line]

    snapshot = serving.load(folder)
    pinned, before = snapshot.pinned(), answers(snapshot)
    assert mapped() == ["r--s"] * 3  # read-only and shared, so all processes have one copy
    published.train(STEPS[10:11])
    serving.export(published.model, folder)
    snapshot.refresh()
    assert_equal(answers(pinned), before)
    assert len(mapped()) == 4
    del pinned
    assert len(mapped()) == 1


def test_a_pickled_snapshot_keeps_its_version_while_that_exists(folder, published):
    snapshot = serving.load(folder)
    pickled, before = pickle.dumps(snapshot), answers(snapshot)
    assert len(pickled) < 4000
    published.train(STEPS[10:11])
    serving.export(published.model, folder, delta=True)
    assert_equal(answers(pickle.loads(pickled)), before)
    assert copy.deepcopy(snapshot).version == 3
    serving.compact(folder)
    assert_serves(pickle.loads(pickled), published.sparse)


def test_pickles_name_public_classes_only(folder, published):
    snapshot, features = serving.load(folder), ids_only(x=[0], y=[0], z=[0], p=[0])
    module = snapshot.module()
    module.note = "kept"
    pickled = pickle.dumps([snapshot, snapshot["a"], snapshot.extra, module], protocol=2)
    named = {name for op, name, _ in pickletools.genops(pickled) if op.name == "GLOBAL"}
    assert {name for name in named if "mc_" in name} == {"mc_modules.serving.snapshot Snapshot"}
    published.train(STEPS[10:11])
    snapshot, _, _, module = pickle.loads(pickled)
    serving.export(published.model, folder, delta=True)
    assert snapshot.refresh() and (module.note, module.training) == ("kept", False)
    assert_equal(module(features).values(), published.sparse.eval()(features).values())


def test_a_fork_during_a_refresh_can_refresh(folder, published, monkeypatch):
    snapshot, inside, leave = serving.load(folder), threading.Event(), threading.Event()
    serving.compact(folder)
    read, parent = snapshot_module.read_manifest, os.getpid()

    def slow_read(path):
        if os.getpid() == parent:
            inside.set()
            assert leave.wait(waiting.SECONDS)
        return read(path)

    monkeypatch.setattr(snapshot_module, "read_manifest", slow_read)
    with ThreadPoolExecutor(1) as pool:
        refreshed = pool.submit(snapshot.refresh)
        assert inside.wait(waiting.SECONDS)
        child = FORK.Process(target=lambda: sys.exit(snapshot.refresh() and 7), daemon=True)
        child.start()
        waiting.join(child, 60)
        leave.set()
    assert child.exitcode == 7
    assert refreshed.result(waiting.SECONDS)


def test_a_fork_can_look_up_after_its_parent_used_several_threads(folder):
    sparse, ids, vectors = filled(20_000)
    serving.export(sparse, folder)
    torch.set_num_threads(2)
    table = serving.load(folder)["t"]
    table.lookup(ids)

    def check():
        assert (table.lookup(ids)[0].numpy() == vectors.numpy()).all()

    child = FORK.Process(target=check, daemon=True)
    child.start()
    waiting.join(child, 60)
    assert child.exitcode == 0


def watch(snapshot, last, refreshes):
    """Every value of every table is its version's number. Returns the versions seen."""
    module, ids, seen = snapshot.module(), torch.arange(30), []
    features = ids_only(x=ids, y=ids, z=ids, p=ids)
    while not seen or seen[-1] < last:
        if refreshes:
            snapshot.refresh()
        pinned = snapshot.pinned()
        assert all((pinned[name].lookup(ids)[0] == pinned.version).all() for name in pinned)
        assert pinned.extra["version"] == pinned.version
        assert len(snapshot["a"].lookup(ids)[0].unique()) == 1
        (version,) = module(features).values().unique().tolist()
        assert version >= max(seen[-1:] or [0])
        seen.append(version)
    return seen


def test_readers_never_see_a_mixture_of_versions(folder, published):
    def publish(version):
        for table in tables_of(published.model).values():
            table.weight.fill_(version)
        options = {"delta": version % 4 != 0, "extra": {"version": torch.tensor(version)}}
        assert serving.export(published.model, folder, **options) == version

    publish(4)
    snapshot, last = serving.load(folder), 16
    snapshot.module()
    process = FORK.Process(target=watch, args=(snapshot, last, True), daemon=True)
    process.start()
    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(watch, snapshot, last, refreshes) for refreshes in (1, 1, 0)]
        try:
            for version in range(5, last + 1):
                publish(version)
            seen = {version for reader in readers for version in reader.result(60)}
        finally:
            snapshot.close()  # ends the readers
    waiting.join(process)
    assert process.exitcode == 0
    assert len(seen) > 2


def test_writers_take_turns(folder):
    sparse, ids, _ = filled(500)
    serving.export(sparse, folder)
    with ThreadPoolExecutor(3) as pool:
        exports = [pool.submit(serving.export, sparse, folder, delta=i % 3 > 0) for i in range(9)]
        assert sorted(export.result(waiting.SECONDS) for export in exports) == list(range(2, 11))
    assert_serves(serving.load(folder), sparse, ids)


FILE_CALLS = {"open", "flock", "write", "flush", "seek", "fsync", "replace", "unlink"}


def states_during(action, folder):
    """The files that a kill would leave, at each call that `action` makes to the file system."""
    states = []

    def note():
        if (files := {path.name: path.read_bytes() for path in folder.iterdir()}) not in states:
            states.append(files)

    def profile(frame, event, function):
        if event == "c_call" and function.__name__ in FILE_CALLS:
            note()

    sys.setprofile(profile)
    try:
        action()
    finally:
        sys.setprofile(None)
    note()
    return states


@pytest.mark.parametrize("kind", ["base", "delta", "compact"])
def test_a_writer_stopped_at_any_point_leaves_a_whole_version(folder, tmp_path, kind):
    sparse, ids, vectors = filled(40)
    serving.export(sparse, folder)
    sparse.write_vectors("t", ids[:9], vectors[:9] + 1)
    serving.export(sparse, folder, delta=True, extra={"n": torch.tensor(2)})
    old = sparse.read_vectors("t", ids)
    sparse.write_vectors("t", ids[5:20], vectors[5:20] + 2)
    expected = {2: old, 3: old if kind == "compact" else sparse.read_vectors("t", ids)}

    def action():
        if kind == "compact":
            return serving.compact(folder)
        return serving.export(sparse, folder, delta=kind == "delta", extra={"n": torch.tensor(3)})

    versions = []
    for number, files in enumerate(states_during(action, folder)):
        (left := tmp_path / str(number)).mkdir()
        for name, content in files.items():
            (left / name).write_bytes(content)
        snapshot = serving.load(left)
        snapshot.verify()
        assert_equal(snapshot["t"].lookup(ids), expected[snapshot.version])
        assert snapshot.extra["n"] == (2 if kind == "compact" else snapshot.version)
        versions.append(snapshot.version)
        serving.export(sparse, left, extra={})  # clears what was left
        assert len(list(left.iterdir())) == 3
    assert versions == sorted(versions)
    assert versions.count(2) > 4 and versions.count(3) > 1


def test_a_killed_writer_leaves_the_lock_free(folder):
    def export_and_die():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        serving.export(sparse, folder)

    serving.export(sparse := filled(40)[0], folder)
    (writer := FORK.Process(target=export_and_die)).start()
    waiting.join(writer)
    assert writer.exitcode == -signal.SIGKILL and len(list(folder.iterdir())) == 4
    assert serving.export(sparse, folder) == 2 and len(list(folder.iterdir())) == 3


def test_a_full_disk_leaves_the_last_version_and_no_debris(folder, published, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    files, before = sorted(folder.iterdir()), answers(serving.load(folder))
    published.train(STEPS[10:11])
    monkeypatch.setattr(os, "fsync", full)
    for target in (folder, folder.with_name("new")):
        with pytest.raises(OSError, match=rf"No space.*{target}/\d+-\w+-0.safetensors"):
            serving.export(published.model, target)
    assert sorted(folder.iterdir()) == files
    assert not list(folder.with_name("new").glob("*.safetensors"))
    assert_equal(answers(serving.load(folder)), before)
