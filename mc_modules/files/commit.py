"""Changes what a folder holds in one step: new files first, then the manifest that lists them.

Where there is no lock, as at a URL, another job may be writing too, and it takes this one's files
for leftovers. It must not delete them between the check that they are there and the new manifest.
So a job puts a marker down before it publishes or deletes, and then looks for the other's. At least
one of them sees the other: the publisher then gives up, or the deleter spares its files.
"""

import re
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import TypeVar

from .base import Folder
from .local import LocalFolder

MARKER_SECONDS = 3600  # after which its job is taken for dead
_MARKER = re.compile(r"(?P<kind>\w+)\.[0-9a-f]{16}-(?P<nanoseconds>\d+)\.busy")

_Self = TypeVar("_Self", bound="Commit")
_under_way: set[tuple[Folder, int]] = set()


class Commit(ABC):
    """One writer's turn at a folder, as a context manager. Its files have `token` in their names.

    It waits for other writers where there is a lock. It deletes unlisted files at its start, since
    a full disk may be why the last writer died, and at its end.
    """

    MANIFEST: str
    REFUSAL: type[Exception]

    def __init__(self, folder: Folder) -> None:
        self.folder, self.token = folder, secrets.token_hex(8)
        self.previous: bytes | None = None  # the manifest at the start
        self.is_locked = self._is_sent = False
        self._kind = self.MANIFEST.partition(".")[0]

    @abstractmethod
    def begin(self) -> None:
        """Look at the `previous` manifest, and refuse a folder that cannot be written to."""

    @abstractmethod
    def names(self) -> list[str]:
        """Those of the files and folders that any commit has made."""

    def deletable(self) -> list[str]:
        """Those of the `names` that are leftovers, unless a manifest lists them."""
        return self.names()

    def __enter__(self: _Self) -> _Self:
        turn = self.folder, threading.get_ident()
        if turn in _under_way and isinstance(self.folder, LocalFolder):  # it would wait for itself
            raise RuntimeError(
                f"This process is already writing to {self.folder}, and was interrupted."
            )
        with ExitStack() as stack:
            stack.callback(_under_way.discard, turn)
            _under_way.add(turn)
            with suppress(OSError):  # not every file system has locks
                stack.enter_context(self.folder.lock())
                self.is_locked = isinstance(self.folder, LocalFolder)
            self.previous = self.folder.read_if_there(self.MANIFEST)
            self._earlier_markers = self._markers()
            self.begin()
            self._delete_unlisted()
            self._turn = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        """A request that failed may still arrive, so once its manifest is sent, files stay."""
        with self._turn:
            if not self._is_sent:
                with suppress(OSError):
                    self._delete(name for name in self.names() if self.token in name)
            self._delete_unlisted()

    def replace(self, manifest: bytes, sizes: Mapping[str, int]) -> None:
        """Put the new manifest in place, if the folder has these files, which any rank wrote."""
        with ExitStack() as unmark:
            self._mark(manifest, unmark)
            self._refuse_to_publish(sizes)
            self._is_sent, if_it_arrives = True, unmark.pop_all()
            self.folder.replace(self.MANIFEST, manifest)
            if_it_arrives.close()

    def _refuse_to_publish(self, sizes: Mapping[str, int]) -> None:
        # A job whose marker was there at the start listed leftovers before our new files existed.
        is_busy = any(self.token not in name for name in self._markers() - self._earlier_markers)
        absent = self.folder.first_absent(sizes)
        if is_busy or self.folder.read_if_there(self.MANIFEST) != self.previous:
            raise self.REFUSAL(
                f"Another writer {'is busy in' if is_busy else 'published to'} {self.folder} "
                "meanwhile, so what this one wrote is dropped. Write it again, and from one job at "
                "a time."
            )
        if absent is not None:
            raise self.REFUSAL(
                f"Rank 0 cannot see {self.folder.path_of(absent)}, which was written. Use a folder "
                "that all ranks share, or a URL, and from one job at a time."
            )

    def _delete_unlisted(self) -> None:
        # What is left goes with the next commit.
        with suppress(OSError, self.REFUSAL), ExitStack() as unmark:
            self._delete(filter(_has_expired, self._markers()))
            if names := _unlisted(self.deletable(), self._texts([self.MANIFEST])):
                self._mark(b"", unmark)
                self._delete(_unlisted(names, self._possible_manifests()))

    def _possible_manifests(self) -> set[bytes]:
        """The folder's and those to come, which may build on one that has been replaced since."""
        texts: set[bytes] = set()
        # The manifest comes last, since a marker that has gone may have become it.
        while new := self._texts([*self._markers(), self.MANIFEST]) - texts:
            texts |= new
        return texts

    def _texts(self, names: list[str]) -> set[bytes]:
        return {self.folder.read_if_there(name) or b"" for name in names}

    def _mark(self, manifest: bytes, unmark: ExitStack) -> None:
        """A marker holds the manifest that is to come, if any."""
        if not self.is_locked:
            name = f"{self._kind}.{self.token}-{time.time_ns()}.busy"
            unmark.callback(self._delete, [name])
            with self.folder.create(name) as file:
                file.write(manifest)

    def _markers(self) -> set[str]:
        matches = filter(None, map(_MARKER.fullmatch, self.folder.files()))
        return {match[0] for match in matches if match["kind"] == self._kind}

    def _delete(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError):
                self.folder.delete(name)


def _unlisted(names: list[str], manifests: set[bytes]) -> list[str]:
    """By their text, so that a damaged one serves too."""
    return [name for name in names if not any(name.encode() in text for text in manifests)]


def _has_expired(marker: str) -> bool:
    return time.time() - int(_MARKER.sub(r"\g<nanoseconds>", marker)) / 1e9 > MARKER_SECONDS
