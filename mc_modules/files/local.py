"""A folder on a local disk."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from .base import Folder, naming


@dataclass(frozen=True, repr=False)
class LocalFolder(Folder):
    path: Path

    @property
    def location(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "LocalFolder":
        return LocalFolder(self.path / name)

    def files(self) -> dict[str, int]:
        sizes = {}
        for path in self._entries():
            with suppress(FileNotFoundError):  # deleted since it was listed
                if path.is_file():
                    sizes[path.name] = path.stat().st_size
        return sizes

    def folders(self) -> list[str]:
        return [path.name for path in self._entries() if path.is_dir()]

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with naming(self.path / name), open(self.path / name, "rb") as file:
            yield file

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        path = self.path / name
        with naming(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # its other links, and those who map it, keep their bytes
            try:
                with open(path, "x+b") as file:
                    yield file
                _sync(path)
                _sync(path.parent)
            except BaseException:
                with suppress(OSError):
                    path.unlink()
                raise

    def replace(self, name: str, data: bytes) -> None:
        path = self.path / name
        draft = path.with_name(f".{path.name}.tmp")
        with LocalFolder(path.parent).create(draft.name) as file:
            file.write(data)
        with naming(path):
            os.replace(draft, path)
            _sync(path.parent)

    def delete(self, name: str) -> None:
        path = self.path / name
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    @contextmanager
    def lock(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        with open(self.path / ".lock", "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # the system frees it if the process is killed
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing would not, if a fork has copied the file

    def link_or_copy(self, source: Folder, name: str) -> bool:
        if not isinstance(source, LocalFolder):
            return False
        theirs, ours = source.path / name, self.path / name
        try:
            if not (ours.exists() and ours.samefile(theirs)):
                ours.parent.mkdir(parents=True, exist_ok=True)
                os.link(theirs, ours)
                _sync(ours.parent)
        except OSError:  # another disk, or one without hard links
            return False
        return True

    def _entries(self) -> list[Path]:
        try:
            return sorted(self.path.iterdir())
        except (FileNotFoundError, NotADirectoryError):
            return []


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
