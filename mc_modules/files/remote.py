"""A folder at an fsspec URL."""

import errno
import glob
import os
import posixpath
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from .base import Folder, naming
from .locations import for_pickle, remember, shown, with_secrets

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem


def require_handler(url: str) -> None:
    """Refuse a URL that nothing installed can serve, or that is behind a cache."""
    try:
        import fsspec
        from fsspec.implementations.cached import CachingFileSystem

        schemes = url.partition("://")[0].split("::")
        handlers = [fsspec.get_filesystem_class(scheme or "?") for scheme in schemes]
    except ImportError as error:
        raise ValueError(
            f"Nothing that is installed handles the URL {shown(url)}: {error}. For S3, install "
            "mc-modules[s3]."
        ) from None
    except ValueError:
        raise ValueError(
            f"Nothing handles the URL {shown(url)}. Use a local folder, or a URL that fsspec "
            "knows, such as s3://bucket/folder."
        ) from None
    if any(issubclass(handler, CachingFileSystem) for handler in handlers):
        raise ValueError(f"{shown(url)} would hide newer files behind a cache. Use the plain URL.")


@dataclass(frozen=True, repr=False)
class RemoteFolder(Folder):
    """A folder at a URL. Its client finds keys and endpoints in its own settings."""

    url: str

    @property
    def location(self) -> str:
        return self.url

    def __str__(self) -> str:
        return shown(self.url)

    def __getstate__(self) -> str:
        return for_pickle(self.url)

    def __setstate__(self, url: str) -> None:
        object.__setattr__(self, "url", remember(url))

    def __truediv__(self, name: str) -> "RemoteFolder":
        place, mark, query = self.url.partition("?")
        return RemoteFolder(f"{place}/{name}{mark}{query}")

    def files(self) -> dict[str, int]:
        entries = self._entries().items()
        return {name: entry["size"] for name, entry in entries if entry["type"] == "file"}

    def folders(self) -> list[str]:
        return [name for name, entry in self._entries().items() if entry["type"] == "directory"]

    def read(self, name: str) -> bytes:
        with (self / name)._client() as (client, path):
            return bytes(client.cat_file(path))

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        """The file is downloaded whole, to the system's folder for temporary files."""
        with tempfile.TemporaryDirectory() as scratch:
            self.download(name, Path(scratch, "file"))
            with open(Path(scratch, "file"), "rb") as file:
                yield file

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        """The file waits in the system's folder for temporary files until the block has ended."""
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, posixpath.basename(name))
            with naming(path), open(path, "x+b") as file:
                yield file
            self.upload(path, name)

    def replace(self, name: str, data: bytes) -> None:
        """The data goes to a draft first, since some servers keep an upload that was cut short."""
        with (self / name)._client() as (client, path):
            draft = f"{path}.{secrets.token_hex(8)}.tmp"
            if _has_directories(client):
                client.makedirs(posixpath.dirname(path), exist_ok=True)
            client.pipe_file(draft, data)
            (client.mv if _has_directories(client) else client.cp_file)(draft, path)
        inner, _, own = name.rpartition("/")
        parent = self / inner if inner else self
        with suppress(OSError):  # this draft and those of failed writers; else the next call tries
            for other in parent.files():
                if re.fullmatch(rf"{re.escape(own)}\.[0-9a-f]{{16}}\.tmp", other):
                    parent.delete(other)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), (self / name)._client() as (client, path):
            files = client.find(path)
            if any(map(glob.has_magic, files)):  # rm would take a * or a [ for a pattern
                for file in files:
                    client.rm_file(file)
            elif files:
                client.rm(files)  # up to a thousand in a request
            if client.isdir(path):
                with suppress(OSError):  # an object store drops an empty folder by itself
                    client.rmdir(path)

    def lock(self) -> AbstractContextManager[None]:
        return nullcontext()

    def link_or_copy(self, source: Folder, name: str) -> bool:
        """The server makes a copy."""
        if source == self or not isinstance(source, RemoteFolder):
            return source == self
        with suppress(OSError), (source / name)._client() as (other, theirs):
            with (self / name)._client() as (client, ours):
                if client is other and not client.exists(ours):
                    client.cp_file(theirs, ours)
            return client is other
        return False

    def upload(self, source: Path, name: str) -> None:
        """Copy a local file into the folder."""
        with (self / name)._client() as (client, path):
            if _has_directories(client):
                client.makedirs(posixpath.dirname(path), exist_ok=True)
            client.put_file(str(source), path)

    def download(self, name: str, target: Path) -> None:
        """Copy a file of the folder to a local path."""
        with (self / name)._client() as (client, path):
            client.get_file(path, str(target))

    def _entries(self) -> dict[str, dict[str, Any]]:
        with suppress(FileNotFoundError, NotADirectoryError), self._client() as (client, path):
            entries = {entry["name"].rstrip("/"): entry for entry in client.ls(path, detail=True)}
            inside = sorted(entries.keys() - {path})
            return {posixpath.basename(name): entries[name] for name in inside}
        return {}

    @contextmanager
    def _client(self) -> Iterator[tuple["AbstractFileSystem", str]]:
        """fsspec's file system, which it keeps for each process, and this folder's path in it."""
        import fsspec

        url = with_secrets(self.url)
        try:
            client, path = fsspec.core.url_to_fs(url)
            if client.async_impl:
                _CLIENTS[id(client)] = client
            client.invalidate_cache(path)  # or it would answer from a listing that it remembers
            yield client, path
        except Exception as error:  # each client has its own, and they quote URLs
            failure = self._failure(error)
            try:
                raise failure from None
            finally:  # "from None" only keeps it from being printed
                failure.__context__ = None

    def _failure(self, error: Exception) -> OSError:
        number = getattr(error, "errno", None)
        if not isinstance(number, int):
            known = (code for kind, code in _ERRNOS.items() if isinstance(error, kind))
            number = next(known, errno.EIO)
        cause = type(error).__name__
        if number == errno.ENOENT:
            cause = os.strerror(number)
        elif "***" not in str(self):  # else a client could quote any piece of the secret
            cause += f": {' '.join(map(shown, str(error).split()))}"
        return OSError(number, cause, str(self))


# fsspec lets go of its clients in a fork. Closing one there would take its sockets out of the event
# queue that the fork shares with its parent, whose next request would then wait in vain.
_CLIENTS: dict[int, object] = {}
_ERRNOS = {
    FileNotFoundError: errno.ENOENT,
    NotADirectoryError: errno.ENOTDIR,
    PermissionError: errno.EACCES,
}


def _has_directories(client: "AbstractFileSystem") -> bool:
    """Whether it is a file system with a rename of its own, as SFTP is, and no object store."""
    import fsspec

    return type(client).mv is not fsspec.AbstractFileSystem.mv and not client.async_impl
