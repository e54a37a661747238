"""Snapshots at a URL, against a real S3 server. Trainer and server each have their own cache."""

import gc
import multiprocessing
import os
import pickle
import sys
import traceback
import uuid
from contextlib import contextmanager
from pathlib import Path

import fsspec.asyn
import pytest
import torch

from benchmarks import waiting
from mc_modules import serving
from mc_modules.files import RemoteFolder, commit, folder_at
from mc_modules.serving.describe import describe

from ..models import Trainer
from ..s3 import SECRET, use_s3
from .helpers import MIXED, STEPS, answers, assert_equal, filled, ids_in, one_table
from .test_damage import flip


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The serving machine's cache."""
    monkeypatch.setenv("MC_MODULES_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def export(cache, monkeypatch):
    """`serving.export` on another machine."""

    def export(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setenv("MC_MODULES_CACHE", f"{cache}-of-trainer")
            return serving.export(*arguments, **options)

    return export


@pytest.fixture
def memory_url():
    """For what does not depend on the protocol, since S3's client is slow."""
    return f"memory://{uuid.uuid4().hex}"


def stored(url):
    return sorted(name for name in folder_at(url).files() if name != "snapshot.json")


def cached(cache):
    return sorted(path.name for path in cache.glob("*/*") if path.name != ".lock")


def downloads(link):
    return sorted(name for name in link.requests("GET") if name.endswith(".safetensors"))


def test_a_refresh_downloads_only_the_new_files(s3_url, s3_link, cache, export):
    sparse, ids, vectors = filled(5000, dim=16)
    export(sparse, s3_url, extra={"w": torch.ones(9)}, keep=2)
    snapshot, base = serving.load(s3_url), stored(s3_url)
    assert downloads(s3_link) == base == cached(cache)
    s3_link.mend()
    sparse.write_vectors("t", ids[:50], vectors[:50] + 1)
    export(sparse, s3_url, delta=True, extra={"w": torch.ones(9)}, keep=2)
    assert downloads(s3_link) == []  # the trainer has the base that it wrote
    s3_link.mend()
    assert snapshot.refresh() and not snapshot.refresh()
    assert serving.load(s3_url).extra["w"].sum() == 9
    assert_equal(serving.load(s3_url, version=1)["t"].lookup(ids)[0], vectors)
    assert downloads(s3_link) == sorted(set(stored(s3_url)) - set(base))
    assert len(downloads(s3_link)) == 1 and s3_link.down < vectors.nbytes / 10
    assert_equal(snapshot["t"].lookup(ids), sparse.read_vectors("t", ids))
    assert describe(s3_url)["tables"]["t"]["occupancy"] == 5000


@pytest.mark.parametrize("scheme", ["s3", "memory"])
def test_replaced_files_leave_the_cache_and_the_bucket(
    request, scheme, cache, export, tmp_path, monkeypatch
):
    url = request.getfixturevalue(f"{scheme}_url")
    monkeypatch.chdir(tmp_path)
    sparse, ids, vectors = filled(50)
    export(sparse, url)
    folder_at(url).replace("notes.txt", b"not ours")
    snapshot = serving.load(url)
    pinned = snapshot.pinned()
    sparse.write_vectors("t", ids, vectors + 1)
    export(sparse, url, delta=True)
    serving.compact(url)
    export(sparse, url)
    assert snapshot.refresh()
    assert [name[:8] for name in stored(url)] == ["00000004", "notes.tx"]
    assert cached(cache) == cached(Path(f"{cache}-of-trainer")) == stored(url)[:1]
    assert_equal(pinned["t"].lookup(ids)[0], vectors)
    assert_equal(snapshot["t"].lookup(ids)[0], vectors + 1)
    assert sorted(os.listdir()) == ["cache", "cache-of-trainer"]


@pytest.mark.parametrize("way", ["base", "compact", "lower keep"])
def test_a_removed_ids_bytes_leave_the_url_and_every_cache(memory_url, cache, export, way):
    url, (sparse, ids, vectors) = memory_url, filled(50)

    def copies():
        files = [folder_at(url).read(name) for name in stored(url)]
        files += [path.read_bytes() for path in cache.parent.glob("cache*/*/*")]
        return sum(vectors[0].numpy().tobytes() in data for data in files)

    export(sparse, url)
    snapshot = serving.load(url)
    assert copies() == 3
    sparse.remove("t", ids[:1])
    export(sparse, url, delta=way == "compact", keep=2 if way == "lower keep" else None)
    snapshot.refresh()
    if way == "compact":
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MC_MODULES_CACHE", f"{cache}-of-trainer")
            serving.compact(url)
    elif way == "lower keep":
        export(sparse, url, delta=True, keep=1)
    snapshot.refresh()
    assert copies() == 0
    assert_equal(snapshot["t"].lookup(ids[1:])[0], vectors[1:])


def test_a_server_whose_files_go_during_a_refresh_takes_the_newest(memory_url, cache, export):
    url, (sparse, ids, vectors) = memory_url, filled(50)
    export(sparse, url)
    snapshot = serving.load(url)
    export(sparse, url)
    sparse.write_vectors("t", ids, vectors + 1)
    with just_before("download", lambda: export(sparse, url)):
        assert snapshot.refresh() and snapshot.version == 3
    assert_equal(snapshot["t"].lookup(ids)[0], vectors + 1)


@pytest.mark.parametrize("delta", [False, True])
def test_a_manifest_that_arrives_after_later_exports_finds_its_files(
    memory_url, cache, export, monkeypatch, delta
):
    def time_out(*request):
        delayed.extend(request)
        raise TimeoutError

    url, (sparse, ids, vectors), delayed = memory_url, filled(50), []
    export(sparse, url)
    sparse.write_vectors("t", ids[:9], vectors[:9] + 1)
    expected = sparse.read_vectors("t", ids)[0]
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(RemoteFolder, "replace", time_out)
        export(sparse, url, delta=delta)
    sparse.write_vectors("t", ids, vectors + 2)
    assert [export(sparse, url), export(sparse, url)] == [2, 3]
    RemoteFolder.replace(*delayed)
    assert_equal(serving.load(url)["t"].lookup(ids)[0], expected)
    monkeypatch.setattr(commit, "MARKER_SECONDS", 0)
    export(sparse, url)
    assert [name[:8] for name in stored(url)] == ["00000003"]


def refresh_and_report(pickled, barrier, results, cache):
    async def collect():
        gc.collect()

    snapshot = pickle.loads(pickled)
    barrier.wait(waiting.SECONDS)
    snapshot.refresh()
    fsspec.asyn.sync(fsspec.asyn.get_loop(), collect)  # must not close the parent's connections
    snapshot.refresh()
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    files = {(fields[1], fields[4]) for fields in maps if str(cache) in fields[-1]}
    results.put((snapshot.version, files))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_download_a_file_once_and_share_it(s3_url, s3_link, cache, export):
    sparse, ids, vectors = filled(5000, dim=16)
    export(sparse, s3_url)
    pickled = pickle.dumps(serving.load(s3_url))
    sparse.write_vectors("t", ids, vectors + 1)
    export(sparse, s3_url, delta=True)
    s3_link.mend()
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(2), context.Queue()
    gc.disable()
    for _ in range(2):
        arguments = (pickled, barrier, results, cache)
        context.Process(target=refresh_and_report, args=arguments, daemon=True).start()
    gc.enable()
    reports = [results.get(timeout=60) for _ in range(2)]
    files = {("r--s", str(path.stat().st_ino)) for path in cache.glob("*/*.safetensors")}
    assert reports == [(2, files)] * 2
    assert downloads(s3_link) == stored(s3_url)[1:]


@pytest.mark.parametrize("cut_in", ["0.safetensors", "extra.safetensors", "snapshot.json"])
def test_an_upload_cut_short_names_its_file_and_leaves_the_last_version(
    s3_url, s3_link, export, monkeypatch, cut_in
):
    sparse, ids, vectors = filled(5000)
    export(sparse, s3_url, extra={"w": torch.zeros(5000)})
    sparse.write_vectors("t", ids, vectors + 1)

    def cutting(method):
        def send(folder, *arguments):
            if any(isinstance(each, str) and each.endswith(cut_in) for each in arguments):
                s3_link.up_left = 1200  # the request's headers, and a part of its body
            return method(folder, *arguments)

        return send

    with monkeypatch.context() as patch, pytest.raises(OSError, match=f"{s3_url}/.*{cut_in}"):
        for name in ("upload", "replace"):
            patch.setattr(RemoteFolder, name, cutting(getattr(RemoteFolder, name)))
        export(sparse, s3_url, extra={"w": torch.ones(5000)})
    s3_link.mend()
    snapshot = serving.load(s3_url)
    assert_equal(snapshot["t"].lookup(ids)[0], vectors)
    assert not snapshot.extra["w"].any()
    if cut_in == "snapshot.json":  # which might yet arrive, until its marker has expired
        monkeypatch.setattr(commit, "MARKER_SECONDS", 0)
    assert export(sparse, s3_url, delta=True, extra={"w": torch.zeros(5000)}) == 2
    assert len(stored(s3_url)) == 3  # the debris has gone
    assert snapshot.refresh()
    assert_equal(snapshot["t"].lookup(ids)[0], vectors + 1)


@pytest.mark.parametrize(("bytes_left", "lost"), [(-1, "snapshot.json"), (50_000, "")])
def test_a_server_that_goes_away_stops_no_lookup(s3_url, s3_link, cache, export, bytes_left, lost):
    sparse, ids, vectors = filled(5000)
    export(sparse, s3_url)
    snapshot = serving.load(s3_url)
    sparse.write_vectors("t", ids, vectors + 1)
    export(sparse, s3_url, delta=True)
    s3_link.down_left = bytes_left
    with pytest.raises(serving.SnapshotError, match=f"{s3_url}/{lost}.* cannot be"):
        snapshot.refresh()
    assert len(cached(cache)) == 1
    for each in (snapshot, pickle.loads(pickle.dumps(snapshot))):  # a new worker needs no server
        assert_equal(each["t"].lookup(ids)[0], vectors)
    s3_link.mend()
    assert snapshot.refresh()
    assert_equal(snapshot["t"].lookup(ids)[0], vectors + 1)


def test_a_damaged_copy_is_downloaded_again_and_a_damaged_object_is_refused(s3_url, cache, export):
    sparse, ids, vectors = filled(5000)
    export(sparse, s3_url)
    serving.load(s3_url)
    (path,) = cache.glob("*/*.safetensors")
    os.truncate(path, 100)
    serving.load(s3_url).verify()
    flip(path, 50_000)
    damaged = path.read_bytes()
    with pytest.raises(serving.SnapshotError, match=r"is corrupt.*downloads it again"):
        serving.load(s3_url).verify()
    assert_equal(serving.load(s3_url)["t"].lookup(ids)[0], vectors)
    path.unlink()
    folder_at(s3_url).replace(path.name, damaged)
    with pytest.raises(serving.SnapshotError, match=f"{s3_url}/{path.name} is corrupt"):
        serving.load(s3_url)
    assert cached(cache) == []
    folder_at(s3_url).delete(path.name)
    for call in (serving.load, describe):
        with pytest.raises(serving.SnapshotError, match=f"{s3_url}/{path.name}"):
            call(s3_url)


def test_a_cache_that_cannot_be_written_names_its_variable(memory_url, cache, export):
    export(one_table(), memory_url)
    cache.write_text("a file")
    with pytest.raises(serving.SnapshotError, match="Set MC_MODULES_CACHE"):
        serving.load(memory_url)


@contextmanager
def just_before(method, action):
    """Run `action` once, before the next call of a remote folder's `method`."""
    original = getattr(RemoteFolder, method)

    def call(*arguments):
        setattr(RemoteFolder, method, original)
        action()
        return original(*arguments)

    setattr(RemoteFolder, method, call)
    try:
        yield
    finally:
        setattr(RemoteFolder, method, original)


def test_of_two_writers_the_slower_raises_and_in_a_tie_the_last_wins_whole(
    memory_url, cache, export
):
    ours, ids, vectors = filled(50)
    theirs, other_ids, other_vectors = filled(50, seed=1)
    export(ours, memory_url)
    with (
        just_before("upload", lambda: export(theirs, memory_url)),
        pytest.raises(serving.SnapshotError, match="Another writer published"),
    ):
        serving.export(ours, memory_url)
    assert_equal(serving.load(memory_url)["t"].lookup(other_ids)[0], other_vectors)
    assert len(stored(memory_url)) == 1

    snapshot = serving.load(memory_url)
    with just_before("replace", lambda: (export(theirs, memory_url), snapshot.refresh())):
        assert serving.export(ours, memory_url, delta=True) == snapshot.version == 3
    assert snapshot.refresh()
    assert_equal(snapshot["t"].lookup(ids)[0], vectors)
    with pytest.raises(serving.SnapshotError, match="has been replaced"):
        snapshot.changes("t", since=3)
    assert [name[:8] for name in stored(memory_url)] == ["00000002", "00000003"]


def train_and_export(settings, url):
    use_s3(settings)
    trainer = Trainer(MIXED)
    for start in (0, 2):
        trainer.train(STEPS[start : start + 2])
        serving.export(trainer.model, url, delta=start > 0)
    return {name: trainer.sparse.read_vectors(name, ids_in()) for name in "ab"}


def test_each_rank_uploads_its_own_file(ranks, s3_url, s3_settings, cache):
    settings = s3_settings | {"MC_MODULES_CACHE": f"{cache}-of-trainer"}
    expected = ranks(2, train_and_export, settings, s3_url)[0]
    served = answers(serving.load(s3_url))
    assert_equal({name: served[name] for name in "ab"}, expected)
    assert len(stored(s3_url)) == 4


@pytest.mark.parametrize("location", ["nothing://bucket/x", Path("memory://bucket/x")])
def test_a_url_that_nothing_handles_makes_no_local_folder(tmp_path, monkeypatch, location):
    monkeypatch.chdir(tmp_path)
    for call in (serving.load, serving.compact, lambda url: serving.export(one_table(), url)):
        with pytest.raises(ValueError, match="URL"):
            call(location)
    assert os.listdir() == []


def test_no_message_shows_a_secret(cache):
    url, texts = f"memory://me:{SECRET}@{uuid.uuid4().hex}", []
    serving.export(one_table(), url)
    snapshot = serving.load(url)
    for call in (
        lambda: serving.load(url, version=9),
        lambda: serving.load(f"{url}/empty"),
        lambda: snapshot.changes("t", since=9),
        lambda: (folder_at(url).replace("snapshot.json", b"{"), snapshot.refresh()),
        lambda: (snapshot.close(), snapshot.version),
    ):
        with pytest.raises(serving.SnapshotError, match=r"://\*\*\*@") as caught:
            call()
        texts += traceback.format_exception(caught.value)
    assert SECRET not in "".join([*texts, repr(snapshot), *map(str, cache.rglob("*"))])
