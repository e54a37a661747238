"""Every kind of folder behaves alike, and no URL becomes a local folder or shows its secret."""

import errno
import os
import pickle
import sys
import time
import traceback
import uuid
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from benchmarks import waiting
from mc_modules.files import RemoteFolder, folder_at, local_path
from mc_modules.files.commit import Commit

from .s3 import SECRET, use_s3


class Mounted(LocalFileSystem):
    """A file system with real directories and a rename, behind a URL."""

    protocol = "mounted"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("mounted://"))


fsspec.register_implementation("mounted", Mounted)


@pytest.fixture(params=["", "file://", "mounted://", "memory://", "s3"])
def folder(request, tmp_path):
    if request.param == "s3":
        return folder_at(request.getfixturevalue("s3_url") + "/a[1]")
    return folder_at(f"{request.param}{tmp_path}/{uuid.uuid4().hex}/a[1]/")


def test_files_are_written_listed_read_and_deleted(folder):
    assert (folder.files(), folder.folders()) == ({}, [])
    folder.replace("small", b"old")
    with folder.create("inner/large") as file:
        file.write(b"....456789")
        file.seek(0)
        file.write(b"0123")
    assert folder.read("small") == b"old"
    folder.replace("small", b"newer")
    folder = pickle.loads(pickle.dumps(folder))
    assert (folder.files(), folder.folders()) == ({"small": 5}, ["inner"])
    assert (folder / "inner").files() == {"large": 10}
    with (folder / "inner").open("large") as file:
        file.seek(2)
        assert file.read(4) == b"2345"
    for name in ("inner", "never"):
        folder.delete(name)
    assert ((folder / "inner").files(), folder.read("small")) == ({}, b"newer")
    folder.delete("small")
    with pytest.raises(FileNotFoundError) as caught:
        folder.read("small")
    assert caught.value.filename == folder.path_of("small")


def test_a_failed_write_names_its_file_and_leaves_none(folder):
    with pytest.raises(OSError, match=r"No space.*/part'"), folder.create("part") as file:
        file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert folder.files() == {}


@pytest.mark.parametrize("sent", [1500, 100_000])
def test_an_upload_cut_short_names_its_file_and_replaces_nothing(s3_url, s3_link, sent):
    folder = folder_at(s3_url)
    folder.replace("whole", b"old")
    s3_link.up_left = sent
    with pytest.raises(OSError, match=f"{s3_url}/whole"):
        folder.replace("whole", bytes(1 << 20))
    with pytest.raises(OSError, match=f"{s3_url}/part"), folder.create("part") as file:
        file.write(bytes(1 << 20))
    with pytest.raises(OSError, match=s3_url) as caught:
        folder.files()
    assert not isinstance(caught.value, FileNotFoundError)
    s3_link.mend()
    assert folder.read("whole") == b"old"
    folder.replace("whole", b"newer")
    assert folder.files() == {"whole": 5}


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("nothing://me:hunter2@host/x", r"Nothing handles the URL nothing://\*\*\*@host/x"),
        ("redis://127.0.0.1/0", "Nothing handles"),
        ("://x", "mistyped URL"),
        (" s3://bucket/x", "mistyped URL"),
        ("needs-a-package://x", "Nothing that is installed handles.*Install it"),
        ("simplecache::memory://x", "behind a cache"),
        (Path("memory://bucket/x"), "mistyped URL.*pathlib drops a slash"),
        (str(Path("s3://me:hunter2@bucket/x")), "drops a slash"),
    ],
)
def test_a_url_that_nothing_handles_is_refused(location, message, monkeypatch):
    absent = {"class": "no_such_package.FileSystem", "err": "Install it"}
    monkeypatch.setitem(
        sys.modules["fsspec.registry"].known_implementations, "needs-a-package", absent
    )
    with pytest.raises(ValueError, match=message) as caught:
        folder_at(location)
    assert "hunter2" not in str(caught.value)
    with pytest.raises(ValueError, match="A log must be a local path") as caught:
        local_path(location, "A log")
    assert "hunter2" not in str(caught.value)


def test_no_traceback_shows_a_secret(s3_url, s3_settings):
    use_s3(s3_settings | {"AWS_SECRET_ACCESS_KEY": f"wrong-{SECRET}"})
    with pytest.raises(OSError) as caught:
        folder_at(s3_url).replace("x", b"")
    text = "".join(traceback.format_exception(caught.value))
    assert SECRET not in text and "PermissionError" in text and s3_url in text


def test_local_folders_need_neither_torch_nor_fsspec(tmp_path):
    program = f"""
import sys
sys.modules.update(torch=None, fsspec=None)
from mc_modules.files import folder_at
folder_at({str(tmp_path)!r}).replace("x", b"1")
folder_at("memory://x")
"""
    result = waiting.run([sys.executable, "-c", program])
    assert "ValueError: Nothing that is installed handles" in result.stderr
    assert (tmp_path / "x").read_bytes() == b"1"


class Listing(Commit):
    MANIFEST, REFUSAL = "listing.json", OSError

    def begin(self):
        pass

    def names(self):
        return [name for name in self.folder.files() if name.endswith(".data")]


def test_a_writer_who_marks_old_files_while_another_reads_the_manifest_keeps_them(
    tmp_path, monkeypatch
):
    def read(folder, name, read=RemoteFolder.read):
        if name == Listing.MANIFEST and any(own.endswith(".busy") for own in folder.files()):
            folder.replace(marker, b"inherited.data")
        return read(folder, name)

    folder, marker = folder_at(f"memory://{tmp_path}"), f"listing.{'0' * 16}-{time.time_ns()}.busy"
    for name in ("inherited.data", "stray.data"):
        folder.replace(name, b"rows")
    monkeypatch.setattr(RemoteFolder, "read", read)
    with Listing(folder):
        assert sorted(folder.files()) == ["inherited.data", marker]
