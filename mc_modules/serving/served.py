"""What a snapshot serves at one moment, which no refresh changes, and what follows a refresh."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..core.checks import as_ids
from ..core.guards import refuse_recording
from ..files import Folder
from .errors import SnapshotError
from .input_hash import InputHashFunc, check_functions, hashed
from .manifest import Manifest
from .reading.version import Version, open_version


class Origin(NamedTuple):
    """The arguments of `load`."""

    folder: Folder
    functions: dict[str, InputHashFunc]
    follows: bool  # False if it was loaded by a version's number

    def open(self, manifest: Manifest, earlier: Version | None = None) -> "Served":
        version = open_version(self.folder, manifest, earlier, exactly=not self.follows)
        check_functions(version.manifest, self.functions)
        return Served(self, version)


class Served(NamedTuple):
    origin: Origin
    version: Version
    # Below this number, a version can be one that the snapshot served from a folder that is gone.
    first_known: int = 0

    def lookup(self, table: str, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The vectors of raw ids on any device, and which ids have their own."""
        contents = self.version.table(table)
        refuse_recording(owner := f"Table '{table}'")
        ids = as_ids(ids, owner)
        if contents.spec.input_hash is not None:
            ids = self.hashed(table, ids)
        if ids.is_cpu:
            return contents.lookup(ids)
        vectors, found = contents.lookup(ids.cpu())
        return vectors.to(ids.device), found.to(ids.device)

    def hashed(self, table: str, ids: torch.Tensor) -> torch.Tensor:
        """int64 `ids` after the table's `input_hash_func`, if it has one."""
        if (spec := self.version.manifest.tables[table].input_hash) is None:
            return ids
        return hashed(ids, self.origin.functions[table], spec, table)


class Follower:
    """What a table or a module that was taken from a snapshot serves: the latest version that fits.

    So no refresh changes what it takes or returns. `misfit` says why a version would, if it would.
    """

    def __init__(self, served: Served, misfit: Callable[[Manifest], str | None]) -> None:
        self._served: Served | None = served
        self._folder, self.misfit = served.origin.folder, misfit

    @property
    def served(self) -> Served:
        if (served := self._served) is None:
            raise closed(self._folder)
        return served

    def offer(self, served: Served | None) -> None:
        """The snapshot has taken up another version, or has been closed."""
        if served is None or (misfit := self.misfit(served.version.manifest)) is None:
            self._served = served
            return
        logging.getLogger("mc_modules").warning(
            "In version %d of %s, %s. What was taken from the snapshot to read that table stays at "
            "version %d, until you take it again.",
            *(served.version.manifest.version, self._folder, misfit),
            self.served.version.manifest.version,
        )


def misfit_of(name: str, dim: int, managed: bool, manifest: Manifest) -> str | None:
    """Why a version cannot answer for a table that had this width and kind, if it cannot."""
    if (table := manifest.tables.get(name)) is None:
        return f"there is no table '{name}'"
    if (table.dim, table.managed) != (dim, managed):
        return f"table '{name}' has another width, or is managed in only one of the versions"
    return None


def closed(folder: Folder) -> SnapshotError:
    return SnapshotError(f"The snapshot of {folder} is closed. Load it again.")
