"""Changes what a folder holds in one step: new files first, then the manifest that lists them."""

import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import TypeVar

from .base import Folder
from .local import LocalFolder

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
        self.is_in_doubt = False  # whether a manifest that failed to be written may yet arrive

    @abstractmethod
    def begin(self) -> None:
        """Look at the `previous` manifest, and refuse a folder that cannot be written to."""

    @abstractmethod
    def written(self) -> Iterable[str]:
        """The names that this commit has made."""

    @abstractmethod
    def unlisted(self) -> Iterable[str]:
        """The names that commits have made, and that the current manifest does not need."""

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
            self.begin()
            self._delete_unlisted()
            self._turn = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        """A request that failed may still arrive, so once its manifest is sent, files stay."""
        with self._turn:
            if not self._is_sent:
                with suppress(OSError):
                    self.delete(self.written())
            self._delete_unlisted()

    def replace(self, manifest: bytes, sizes: Mapping[str, int]) -> None:
        """Put the new manifest in place, if the folder has these files, which any rank wrote."""
        absent = self.folder.first_absent(sizes)
        if self.folder.read_if_there(self.MANIFEST) != self.previous:
            raise self.REFUSAL(
                f"Another writer published to {self.folder} meanwhile, so what this one wrote is "
                "dropped. Write it again, and from one job at a time."
            )
        if absent is not None:
            raise self.REFUSAL(
                f"Rank 0 cannot see {self.folder.path_of(absent)}, which was written. Use a folder "
                "that all ranks share, or a URL, and from one job at a time."
            )
        self._is_sent = self.is_in_doubt = True
        self.folder.replace(self.MANIFEST, manifest)
        self.is_in_doubt = False

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError):
                self.folder.delete(name)

    def _delete_unlisted(self) -> None:
        with suppress(OSError, self.REFUSAL):  # what is left goes with the next commit
            self.delete(self.unlisted())
