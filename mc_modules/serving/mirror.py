"""Where a snapshot's data files lie on this machine: in its folder, or in a cache of its URL."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO

import xxhash

from ..files import Folder, LocalFolder, RemoteFolder, local_path
from ..files.locations import public
from .manifest import FileSpec, SnapshotError, read_history, version_of_file
from .tensor_files import MappedFile

CACHE_VARIABLE = "MC_MODULES_CACHE"
_DOWNLOAD = ".download"


class Disk:
    """The data files of a local folder. Temporary files can go to `path` too."""

    def __init__(self, local: LocalFolder) -> None:
        self._local, self.path = local, local.path

    def map(self, spec: FileSpec) -> MappedFile:
        return MappedFile(self.path / spec.name, spec)

    def create(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """A new data file of the snapshot. One that is left empty must not be listed."""
        return self._local.create(name)

    def tidy(self) -> None:
        """Delete this machine's copies of files that the snapshot no longer has."""


class Mirror(Disk):
    """Copies of the data files at a URL, which all processes of a machine share."""

    def __init__(self, remote: RemoteFolder) -> None:
        name = xxhash.xxh3_128_hexdigest(public(remote.url).encode())
        super().__init__(LocalFolder(_cache() / name))
        self._remote, self._is_tidy = remote, False

    def map(self, spec: FileSpec) -> MappedFile:
        try:
            if copy := self._copy_of(spec):
                return copy
            with self._locked():  # so one process downloads, and the others then find the copy
                return self._copy_of(spec) or self._download(spec)
        except OSError as error:
            source = self._remote.path_of(spec.name)
            if error.filename == source:
                raise SnapshotError(
                    f"{source} cannot be downloaded to {self.path}: {error.strerror}."
                ) from error
            raise SnapshotError(
                f"{source} cannot be cached: {error}. Set {CACHE_VARIABLE} to a local folder with "
                "room for the snapshot."
            ) from error

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        """The file stays in the cache once it is uploaded, since the next delta reads it."""
        self._make_folder()
        with self._local.create(name) as file:
            yield file
            if file.seek(0, os.SEEK_END):
                file.flush()
                self._remote.upload(self.path / name, name)

    def tidy(self) -> None:
        with suppress(OSError), self._locked():
            self._delete_unlisted()

    def _copy_of(self, spec: FileSpec) -> MappedFile | None:
        with suppress(SnapshotError):
            if (self.path / spec.name).exists():
                return _Copy(self.path / spec.name, spec)
        return None

    def _download(self, spec: FileSpec) -> MappedFile:
        if not self._is_tidy:  # first, since the disk may be full
            self._delete_unlisted()
        with self._local.create(_DOWNLOAD):  # syncs the file, or deletes it after an error
            self._remote.download(spec.name, self.path / _DOWNLOAD)
            copy = _Copy(self.path / _DOWNLOAD, spec, source=self._remote.path_of(spec.name))
            copy.check_all()
        copy.path, copy.source = copy.path.replace(self.path / spec.name), None
        return copy

    def _delete_unlisted(self) -> None:
        """Deleting a file is safe for those who map it. An export may be writing the next one."""
        with suppress(SnapshotError):
            history, self._is_tidy = read_history(self._remote), True
            for name in self._local.files().keys() - history.file_names:
                is_old = version_of_file(name) not in (None, history.latest.version + 1)
                if is_old or name == _DOWNLOAD:  # downloads hold the lock, so that one was killed
                    self._local.delete(name)

    def _locked(self) -> AbstractContextManager[None]:
        self._make_folder()
        return self._local.lock()

    def _make_folder(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)  # others may have no key to the URL


class _Copy(MappedFile):
    """A cached file. Until it has been checked in full, a fault is that of its `source`."""

    def __init__(self, path: Path, spec: FileSpec, source: str | None = None) -> None:
        self.source = source
        super().__init__(path, spec)

    def refusal(self, fault: str) -> SnapshotError:
        if self.source is not None:
            return SnapshotError(f"{self.source} {fault}. Export a new base.")
        with suppress(OSError):
            self.path.unlink()
        return SnapshotError(f"{self.path} {fault}. The next load() downloads it again.")


def _cache() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mc-modules")
    return local_path(os.environ.get(CACHE_VARIABLE) or default, CACHE_VARIABLE)


def disk_for(folder: Folder) -> Disk:
    if isinstance(folder, RemoteFolder):
        return Mirror(folder)
    return Disk(LocalFolder(Path(folder.location)))
