"""A save harms nothing in its folder, and other jobs and slow files harm no save or load."""

import resource
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import product

import fsspec
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fsspec.implementations.local import LocalFileSystem

import mc_modules as mc
from mc_modules import checkpoint, serving
from mc_modules.checkpoint import checksums, tensors
from mc_modules.checkpoint.manifest import CheckpointCommit, Manifest, read_manifest
from mc_modules.files import RemoteFolder, folder_at
from mc_modules.files.commit import Commit
from mc_modules.store import MemoryStore
from mc_modules.store.header import from_checked_json, to_checked_json
from mc_modules.tables import ranks as rank_module

from ..store.support import DictStore
from .support import Job, case_of, trained
from .towers import Tower, combined, spread, train


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in paths}


@pytest.mark.parametrize("text", ['{"epoch": 3}', '{"format_version": 1}', "", "step-7"])
def test_somebody_elses_file_of_the_manifests_name_is_kept(tmp_path, text):
    (path := tmp_path / "checkpoint.json").write_text(text)
    with pytest.raises(mc.CheckpointError, match="is not the manifest"):
        checkpoint.save(tmp_path, Tower())
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        checkpoint.load(tmp_path, Tower())
    assert files_in(tmp_path) == {path: text.encode()}


def test_a_later_releases_checkpoint_is_kept_and_a_damaged_one_is_replaced(tmp_path):
    checkpoint.save(tmp_path, net := Tower())
    text = (path := tmp_path / "checkpoint.json").read_bytes()
    path.write_bytes(to_checked_json(**from_checked_json(text) | {"format_version": 3}))
    before = files_in(tmp_path)
    for call in (checkpoint.save, checkpoint.load):
        with pytest.raises(mc.CheckpointError, match="Upgrade"):
            call(tmp_path, net)
    assert files_in(tmp_path) == before
    for damaged in (text[: len(text) // 2], b""):
        path.write_bytes(damaged)
        checkpoint.save(tmp_path, net, extra=5)
        assert checkpoint.load(tmp_path, net) == 5 and len(list(tmp_path.glob("tensors-*"))) == 1


def test_pytorchs_checkpoint_in_the_same_folder_is_kept_and_never_taken_for_the_latest(tmp_path):
    dcp.save((net := Tower()).state_dict(), checkpoint_id=tmp_path, no_dist=True)
    theirs = files_in(tmp_path)
    checkpoint.save(tmp_path, net, extra=1)
    for path in (next(tmp_path.glob("tensors-*")) / "notes.txt", tmp_path / "rows" / "mine.rows"):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(theirs.setdefault(path, b"mine"))
    checkpoint.save(tmp_path, net, extra=2)
    assert checkpoint.load(tmp_path, net) == 2 and theirs.items() < files_in(tmp_path).items()
    assert len(list(tmp_path.glob("tensors-*/*.distcp"))) == 1
    with pytest.warns(UserWarning, match="existing checkpoint"):
        dcp.save(net.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises(mc.CheckpointError, match="has two checkpoints"):
        checkpoint.load(tmp_path, net)
    checkpoint.save(tmp_path, net, extra=3)
    assert checkpoint.load(tmp_path, net) == 3
    (tmp_path / "__0.metadata").write_bytes(b"as with use_collectives=False")
    with pytest.raises(mc.CheckpointError, match="has two checkpoints"):
        checkpoint.load(tmp_path, net)


@pytest.mark.parametrize("second", ["first", "second"])
def test_damage_to_an_earlier_checkpoint_does_not_reach_the_next(tmp_path, second):
    job = trained(case_of(DictStore()))
    job.save(tmp_path / "first")
    with next(tmp_path.glob("first/rows/*")).open("r+b") as file:
        file.write(b"flipped")
    job.train(1)
    job.save(tmp_path / second)
    assert Job(case_of(DictStore())).load(tmp_path / second).rows() == job.rows()
    assert len(list(tmp_path.glob(f"{second}/rows/*"))) == 1


def test_at_a_url_a_damaged_file_is_not_copied_over_a_sound_one(tmp_path):
    job = trained(case_of(DictStore()))
    for name in "ab":
        (tmp_path / name / "rows").mkdir(parents=True)
        job.save(f"slow://{tmp_path}/{name}")
    sound = files_in(tmp_path / "a" / "rows")
    next(tmp_path.glob("b/rows/*")).write_bytes(b"flipped")
    job.save(f"slow://{tmp_path}/a")
    assert files_in(tmp_path / "a" / "rows") == sound


def save_to_a_full_disk(folder):
    checkpoint.save(folder, net := Tower(9000), extra="old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    with pytest.raises(OSError, match="distcp"):
        checkpoint.save(folder, net)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return checkpoint.load(folder, net), len(list(folder.glob("tensors-*")))


def test_a_full_disk_is_named_and_leaves_the_old_checkpoint(ranks, tmp_path):
    assert ranks(1, save_to_a_full_disk, tmp_path) == [("old", 1)]


@pytest.mark.parametrize("at_url", [False, True])
@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_killed_saves_do_not_pile_up(tmp_path, monkeypatch, at_url, has_checkpoint):
    job, folder = trained(case_of(DictStore())), f"{'slow://' * at_url}{tmp_path}"
    if has_checkpoint:
        job.save(folder)
    monkeypatch.setattr(Commit, "replace", lambda *_: None)
    monkeypatch.setattr(Commit, "__exit__", lambda self, *_: self._turn.close())
    for _ in range(3):
        job.save(folder)
        assert len(list(tmp_path.glob("tensors-*"))) == 1 + has_checkpoint


@pytest.mark.parametrize(
    ("at_url", "moment"),
    [
        (False, (checksums.CheckedFiles, "hold")),
        (False, (checksums.CheckedFiles, "verify")),  # from here on, it holds local files open
        (True, (checksums.CheckedFiles, "verify")),
        (True, (checksums.CheckedFiles, "mark_verified")),
        (True, (tensors.SavedTensors, "rows")),
    ],
)
def test_a_load_during_a_save_gives_the_old_or_the_new(
    tmp_path, monkeypatch, small_files, at_url, moment
):
    job, folder = trained(case_of(DictStore())), f"{'slow://' * at_url}{tmp_path}"
    job.save(folder)
    rows, method = {job.steps: job.rows()}, getattr(*moment)

    def saving_first(*args):
        monkeypatch.setattr(*moment, method)
        with torch.enable_grad():
            job.train(30)
        job.save(folder)
        rows[job.steps] = job.rows()
        return method(*args)

    monkeypatch.setattr(*moment, saving_first)
    loaded = Job(case_of(DictStore(), rows=120)).load(folder)
    assert len(rows) == 2 and loaded.rows() == rows[loaded.steps]


def commit_one_file(folder):
    """What rank 0 of a save does to its folder. Returns whether that was published."""
    try:
        with CheckpointCommit(folder) as commit:
            manifest = Manifest(commit.token, 1)
            with checksums.creating(folder, manifest.rank_file(0), manifest.files) as file:
                file.write(b"data")
            commit.publish(manifest)
    except OSError as error:
        assert "one job at a time" in str(error)
        return False
    return True


class Overlap:
    """The first job makes some changes, the second some, and then each runs to its end."""

    def __init__(self, first, second):
        self.left, self.turns = [first, second], [threading.Semaphore(0) for _ in range(2)]
        self.job, self.is_over = threading.local(), [False, False]

    def before_change(self):
        if (job := getattr(self.job, "number", None)) is not None:
            self.left[job] -= 1
            if self.left[job] == -1 and not self.is_over[1 - job]:
                self.turns[1 - job].release()
                assert self.turns[job].acquire(timeout=60)

    def run(self, job, folder):
        self.job.number = job
        assert job == 0 or self.turns[job].acquire(timeout=60)
        try:
            return commit_one_file(folder)
        finally:
            self.is_over[job] = True
            self.turns[1 - job].release()


def test_two_saves_to_one_url_leave_a_whole_checkpoint_however_they_overlap(tmp_path, monkeypatch):
    def waiting(method):
        return lambda *args: (overlap.before_change(), method(*args))[1]

    for name in ("upload", "replace", "delete"):
        monkeypatch.setattr(RemoteFolder, name, waiting(getattr(RemoteFolder, name)))
    folder, overlap, outcomes = folder_at(f"memory://{tmp_path}"), Overlap(999, 999), set()
    commit_one_file(folder)
    overlap.run(0, folder)
    with ThreadPoolExecutor(2) as pool:
        for pauses in product(range(1000 - overlap.left[0]), repeat=2):
            before, overlap = folder.read("checkpoint.json"), Overlap(*pauses)
            outcomes.add(published := tuple(pool.map(overlap.run, range(2), [folder] * 2)))
            assert folder.first_absent(read_manifest(folder).sizes) is None, pauses
            assert (folder.read("checkpoint.json") != before) == any(published)
            assert commit_one_file(folder) and len(folder.folders()) == len(folder.files()) == 1
    assert outcomes >= {(True, True), (True, False), (False, True)}


def test_a_manifest_that_arrives_after_its_save_has_failed_finds_its_files(tmp_path, monkeypatch):
    def time_out(*request):
        delayed.extend(request)
        raise TimeoutError

    url, delayed = f"slow://{tmp_path}", []
    checkpoint.save(url, net := Tower(), extra="old")
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(RemoteFolder, "replace", time_out)
        checkpoint.save(url, net, extra="late")
    checkpoint.save(url, net, extra="meanwhile")
    assert checkpoint.load(url, net) == "meanwhile"
    RemoteFolder.replace(*delayed)
    assert checkpoint.load(url, net) == "late"
    monkeypatch.setattr("mc_modules.files.commit.MARKER_SECONDS", 0)
    checkpoint.save(url, net, extra="new")
    assert checkpoint.load(url, net) == "new" and len(list(tmp_path.iterdir())) == 2


class Slow(LocalFileSystem):
    """A local folder at a URL, whose next transfer and next deletion take `seconds`."""

    protocol, seconds = "slow", {}

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("slow://"))

    def put_file(self, *args, **kwargs):
        time.sleep(self.seconds.pop("put", 0))
        return super().put_file(*args, **kwargs)

    def get_file(self, *args, **kwargs):
        time.sleep(self.seconds.pop("get", 0))
        return shutil.copyfile(*args)

    def rm(self, *args, **kwargs):
        time.sleep(self.seconds.pop("rm", 0))
        return super().rm(*args, **kwargs)


fsspec.register_implementation("slow", Slow, clobber=True)


def use_slow_files(folder, cache):
    model = spread(net := Tower(24, store=MemoryStore()))
    train(model, optimizer := combined(model), range(3))
    checkpoint.save(folder, model, optimizer)
    dist.barrier()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MC_MODULES_CACHE", str(cache))
        patch.setattr(rank_module, "HEARTBEAT_SECONDS", 0.05)
        vectors = net.read()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1.5))
        Slow.seconds = [{"rm": 1.8}, {"put": 1.8, "get": 1.8}][dist.get_rank()]
        checkpoint.save(folder, model, optimizer)
        checkpoint.load(folder, model, optimizer)
        assert not Slow.seconds
        Slow.seconds = {"put": 1.8 * dist.get_rank()}
        serving.export(model, f"{folder}/served")
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=60))
    assert torch.equal(net.read(), vectors)


def test_no_collective_lasts_as_long_as_another_ranks_files(ranks, tmp_path):
    ranks(2, use_slow_files, f"slow://{tmp_path}/saved", tmp_path / "cache")


def save_with_parted_steps(folder):
    model = spread(net := Tower())
    train(model, optimizer := combined(model), range(3))
    checkpoint.save(folder, model, optimizer, extra="good")
    net.sparse.table_set["t"].id_map.clock[:, 0] += dist.get_rank()
    with pytest.raises(mc.CheckpointError, match="its ranks are at the steps 3 to 4"):
        checkpoint.save(folder, model, optimizer)
    return checkpoint.load(folder, model, optimizer)


def test_ranks_whose_steps_have_parted_do_not_replace_a_good_checkpoint(ranks, tmp_path):
    assert ranks(2, save_with_parted_steps, tmp_path) == ["good"] * 2


def test_metadata_with_enums_by_name_loads_as_early_python_3_11_writes_it(tmp_path, monkeypatch):
    def by_name(member, protocol):
        return getattr, (type(member), member.name)

    monkeypatch.setattr(dcp.metadata._MEM_FORMAT_ENCODING, "__reduce_ex__", by_name)
    checkpoint.save(tmp_path, saved := Tower(seed=1))
    assert b"getattr" in next(tmp_path.rglob(".metadata")).read_bytes()
    checkpoint.load(tmp_path, loaded := Tower())
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict())
