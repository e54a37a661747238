"""Folders of files, on a local disk or at an fsspec URL. Loads without torch and without fsspec.

Whatever fails raises an `OSError` that names the file, and a missing file `FileNotFoundError`. No
message shows the password or the query of a URL.
"""

import errno
import fcntl
import os
import posixpath
import re
import secrets
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

Location = str | os.PathLike[str]

# With one slash too, which is what pathlib leaves of a URL. A single letter would be a drive.
_SCHEME = re.compile(r"(?:\w+::)*[a-z][\w+.-]+:/", re.IGNORECASE)
# Up to the last @, since people leave an @ or a slash in a password unescaped.
_USER = re.compile(r"(:/+)(?:[^/]*:.*|[^/]*)@", re.DOTALL)
_QUERY = re.compile(r"\?.*", re.DOTALL)


def is_url(location: Location) -> bool:
    """Whether `location` is a URL, or one that `pathlib` has robbed of a slash."""
    text = os.fsdecode(location)
    return "://" in text or bool(_SCHEME.match(text))


def shown(location: Location) -> str:
    """`location` for a message: a URL loses its user, its password and its query."""
    text = os.fsdecode(location)
    return _without_secrets(text) if is_url(text) else text


def _without_secrets(url: str) -> str:
    user = _USER.search(url)
    if user and "?" in user[0]:  # the @ may be the query's, and what follows it a secret
        return f"{url[: user.end(1)].partition('?')[0]}***"
    return _QUERY.sub("?***", _USER.sub(r"\1***@", url))


def local_path(location: Location, what: str) -> Path:
    """The absolute path of something that cannot be at a URL. `what` names it in the refusal."""
    if is_url(location):
        raise ValueError(f"{what} must be a local path, not the URL {shown(location)}.")
    return Path(location).expanduser().absolute()


def folder_at(location: Location) -> "Folder":
    """The folder at a path or a URL, which need not exist. Refuses a URL that nothing handles."""
    if not isinstance(location, str | os.PathLike):
        raise TypeError(f"A folder is a path or a URL, not {type(location).__name__}.")
    text = os.fsdecode(location)
    if not is_url(text):
        return LocalFolder(Path(text).expanduser().absolute())
    if "://" not in text:
        raise ValueError(
            f"{shown(text)} looks like a URL that has lost a slash, as in a pathlib.Path. Pass a "
            "URL as a string, or a local folder of this name by its absolute path."
        )
    scheme, _, rest = text.partition("://")
    if scheme in ("file", "local"):
        return LocalFolder(Path(rest).expanduser().absolute())
    _require_handler(text)
    return RemoteFolder(f"{scheme}://{rest.rstrip('/')}")


def _require_handler(url: str) -> None:
    try:
        import fsspec
        from fsspec.implementations.cached import CachingFileSystem

        schemes = [link.partition("://")[0] for link in url.partition("://")[0].split("::")]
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
    def share(self, source: "Folder", name: str) -> bool:
        """Take in a file of `source` without moving its bytes through this process, if possible.

        Either folder can then delete the file, and the other keeps it. Neither may change it.
        """

    def path_of(self, name: str) -> str:
        """A file's whole name, for a message."""
        return str(self / name)

    def __str__(self) -> str:
        return shown(self.location)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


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
        with _naming(self.path / name), open(self.path / name, "rb") as file:
            yield file

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        path = self.path / name
        with _naming(path):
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
        with _naming(path):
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

    def share(self, source: Folder, name: str) -> bool:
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


@contextmanager
def _naming(path: Location) -> Iterator[None]:
    """The system's errors for an open file, such as a full disk, do not say which file it is."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = os.fspath(path)
        raise


@dataclass(frozen=True, repr=False)
class RemoteFolder(Folder):
    """A folder at a URL. Its client finds keys and endpoints in its own settings."""

    url: str

    @property
    def location(self) -> str:
        return self.url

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
            with _naming(path), open(path, "x+b") as file:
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
            for file in client.find(path):  # rm would take a * or a [ in the path for a pattern
                client.rm_file(file)
            if client.isdir(path):
                with suppress(OSError):  # an object store drops an empty folder by itself
                    client.rmdir(path)

    def lock(self) -> AbstractContextManager[None]:
        return nullcontext()

    def share(self, source: Folder, name: str) -> bool:
        """The server makes a copy."""
        if source == self or not isinstance(source, RemoteFolder):
            return source == self
        with suppress(OSError), (source / name)._client() as (other, theirs):
            with (self / name)._client() as (client, ours):
                if client is other and theirs != ours:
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
    def _client(self) -> Iterator[tuple[Any, str]]:
        """fsspec's file system, which it keeps for each process, and this folder's path in it."""
        import fsspec

        try:
            client, path = fsspec.core.url_to_fs(self.url)
            if client.async_impl:
                _CLIENTS[id(client)] = client
            client.invalidate_cache(path)  # or it would answer from a listing that it remembers
            yield client, path
        except Exception as error:  # each client has its own, and they quote URLs
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> OSError:
        number = getattr(error, "errno", None)
        if not isinstance(number, int):
            known = (code for kind, code in _ERRNOS.items() if isinstance(error, kind))
            number = next(known, errno.EIO)
        cause = type(error).__name__
        if number == errno.ENOENT:
            cause = os.strerror(number)
        elif str(self) == self.url:  # else a client could quote any piece of the secret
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


def _has_directories(client: Any) -> bool:
    """Whether it is a file system with a rename of its own, as SFTP is, and no object store."""
    import fsspec

    return type(client).mv is not fsspec.AbstractFileSystem.mv and not client.async_impl
