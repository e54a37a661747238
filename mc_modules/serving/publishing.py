"""Puts a version into a folder in one step: data files first, then the manifest by a rename."""

import fcntl
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .errors import SnapshotError
from .manifest import DATA_FILE, MANIFEST, Export, FileSpec, Manifest, read_manifest

_LOCK = ".lock"
_DRAFT = f".{MANIFEST}.tmp"


@dataclass(frozen=True)
class Draft:
    """An export that has not been published."""

    previous: Manifest | None
    token: str

    @property
    def version(self) -> int:
        return self.previous.version + 1 if self.previous else 1

    @property
    def lineage(self) -> str:
        return self.previous.lineage if self.previous else self.token

    def exports(
        self, delta: bool, written: int, removed: int, files: list[FileSpec]
    ) -> list[Export]:
        """The manifest's exports once this one is among them."""
        earlier = self.previous.exports if self.previous and delta else []
        parent = earlier[-1].token if earlier else None
        return [*earlier, Export(self.version, self.token, parent, written, removed, files)]


@contextmanager
def drafting(folder: Path) -> Iterator[Draft]:
    """Wait for other writers. Files that no manifest came to list are deleted before and after."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / _LOCK, "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the system frees it if the process is killed
        try:
            previous = _published(folder)
            if previous is not None:  # a full disk may be why the last writer died
                _delete_unlisted(folder, previous.files)
            draft = Draft(previous, secrets.token_hex(8))
            try:
                yield draft
            finally:
                if (latest := _published(folder)) is not None:
                    _delete_unlisted(folder, latest.files)
                else:
                    _delete(folder.glob(f"*-{draft.token}-*"))
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # closing would not, if a fork has copied the file


def publish(folder: Path, manifest: Manifest) -> None:
    """Make `manifest` the folder's. Its files are on the disk already."""
    for file in manifest.exports[-1].files:
        if not (folder / file.name).exists():
            raise SnapshotError(
                f"Rank 0 cannot see {folder / file.name}, which another rank wrote. Export to a "
                "folder that all ranks share."
            )
    with open(folder / _DRAFT, "w") as draft:
        draft.write(manifest.to_json())
        draft.flush()
        os.fsync(draft.fileno())
    _sync(folder)  # so that no power cut keeps the manifest and loses a file's name
    os.replace(folder / _DRAFT, folder / MANIFEST)
    _sync(folder)


def _published(folder: Path) -> Manifest | None:
    return read_manifest(folder) if (folder / MANIFEST).exists() else None


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _delete_unlisted(folder: Path, files: Iterable[FileSpec]) -> None:
    listed = {file.name for file in files}
    _delete(p for p in folder.iterdir() if DATA_FILE.fullmatch(p.name) and p.name not in listed)


def _delete(paths: Iterable[Path]) -> None:
    for path in list(paths):
        with suppress(OSError):  # the next export tries again
            path.unlink()
