"""What every folder offers."""

import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO

from .locations import Location


class Folder(ABC):
    """Files by name. A folder holds no connection, so it can be pickled and used after a fork."""

    @property
    @abstractmethod
    def location(self) -> str:
        """What `folder_at` takes, secrets included. For a message, use `str(folder)`."""

    @abstractmethod
    def __truediv__(self, name: str) -> "Folder":
        """The folder `name` inside this one."""

    @abstractmethod
    def files(self) -> dict[str, int]:
        """The size of each file directly in the folder. Empty if there is no such folder."""

    @abstractmethod
    def folders(self) -> list[str]:
        """The names of the folders directly in this one."""

    @abstractmethod
    def read(self, name: str) -> bytes:
        """The whole of a small file."""

    @abstractmethod
    def open(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """A file to read and to seek in."""

    @abstractmethod
    def create(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """A file to write and to seek in, which is stored for good once the block has ended.

        A writer that is killed can leave a part of it, so use a name that nothing refers to yet.
        """

    @abstractmethod
    def replace(self, name: str, data: bytes) -> None:
        """Write a small file in one step: a reader gets all of the old one or all of the new."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Delete a file, or a folder with all that is in it. It need not exist."""

    @abstractmethod
    def lock(self) -> AbstractContextManager[None]:
        """Wait for others who have locked the folder. At a URL there is no lock, and no wait."""

    @abstractmethod
    def link_or_copy(self, source: "Folder", name: str) -> bool:
        """Take in a file of `source` without moving its bytes through this process, if possible.

        Either folder can then delete the file, and the other keeps it. Neither may change it, and
        a file of that name that is here already is never overwritten.
        """

    def read_if_there(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return self.read(name)
        return None

    def first_absent(self, sizes: Mapping[str, int]) -> str | None:
        """The name of a file that is missing or has another size. It may be in a subfolder."""
        present = {
            posixpath.join(inner, name): size
            for inner in set(map(posixpath.dirname, sizes))
            for name, size in (self / inner if inner else self).files().items()
        }
        return next((name for name, size in sizes.items() if present.get(name) != size), None)

    def path_of(self, name: str) -> str:
        """A file's whole name, for a message."""
        return str(self / name)

    def __str__(self) -> str:
        return self.location

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


@contextmanager
def naming(path: Location) -> Iterator[None]:
    """The system's errors for an open file, such as a full disk, do not say which file it is."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = os.fspath(path)
        raise
