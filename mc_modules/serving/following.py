"""How the tables and modules that were taken from a snapshot follow its `refresh`."""

import logging
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import nn

from ..files import Folder
from .manifest import Manifest, SnapshotError
from .version import Version

Misfit = Callable[[Manifest], str | None]  # why a version cannot be followed, if it cannot


class Follower:
    """Holds the latest version that fits a table or a module.

    So no refresh changes what that takes or returns.
    """

    def __init__(self, version: Version, misfit: Misfit) -> None:
        self._version: Version | None = version
        self._folder, self._misfit = version.folder, misfit

    @property
    def version(self) -> Version:
        if (version := self._version) is None:
            raise _closed(self._folder)
        return version

    def offer(self, version: Version | None) -> None:
        """The snapshot has taken up another version, or has been closed."""
        if version is None or (misfit := self._misfit(version.manifest)) is None:
            self._version = version
            return
        logging.getLogger("mc_modules").warning(
            "In version %d of %s, %s. What was taken from the snapshot to read that table stays at "
            "version %d, until you take it again.",
            *(version.manifest.version, self._folder, misfit, self.version.manifest.version),
        )


class SnapshotBase(ABC):
    """The side of a `Snapshot` that its tables and modules use, and users do not."""

    def __init__(self, version: Version, follows: bool) -> None:
        """`follows` is False if it was loaded by a version's number."""
        self._served: Version | None = version
        self._folder, self._follows = version.folder, follows
        self._followers: set[weakref.ref[Follower]] = set()

    @abstractmethod
    def module(self, table: str | None = None, *, frozen: bool = False) -> nn.Module:
        """The pickle of a served module calls it."""

    def served(self) -> Version:
        """A call reads this once and keeps that version, and so its files, until it returns."""
        if (version := self._served) is None:
            raise _closed(self._folder)
        return version

    def at(self, version: Version) -> "SnapshotBase":
        """This snapshot, or one of the version that a follower stays at."""
        return self if version is self.served() else type(self)(version, self._follows)

    def follower(self, version: Version, misfit: Misfit) -> Follower:
        """It starts at `version`, and is offered each later one."""
        follower = Follower(version, misfit)
        self._followers.add(weakref.ref(follower, self._followers.discard))
        offered: Version | None = version
        while (latest := self._served) is not offered:  # another thread's refresh came between
            follower.offer(offered := latest)
        return follower

    def _serve(self, version: Version | None) -> None:
        self._served = version
        for reference in self._followers.copy():
            if (follower := reference()) is not None:
                follower.offer(version)


def misfit_of(name: str, dim: int, managed: bool, manifest: Manifest) -> str | None:
    """Why a version cannot answer for a table that had this width and kind, if it cannot."""
    if (table := manifest.tables.get(name)) is None:
        return f"there is no table '{name}'"
    if (table.dim, table.managed) != (dim, managed):
        return f"table '{name}' has another width, or is managed in only one of the versions"
    return None


def _closed(folder: Folder) -> SnapshotError:
    return SnapshotError(f"The snapshot of {folder} is closed. Load it again.")
