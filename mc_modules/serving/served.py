"""What a snapshot serves at one moment, as a value that no refresh changes."""

from typing import NamedTuple

import torch

from ..core.checks import as_ids
from ..files import Folder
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
    # Below this number, versions that the snapshot served were those of a folder that is gone.
    first_known: int = 0

    def lookup(self, table: str, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The vectors of raw ids on any device, and which ids have their own."""
        contents = self.version.table(table)
        ids = as_ids(ids, f"Table '{table}'")
        if contents.spec.input_hash is not None:
            ids = hashed(ids, self.origin.functions[table], contents.spec.input_hash, table)
        if ids.is_cpu:
            return contents.lookup(ids)
        vectors, found = contents.lookup(ids.cpu())
        return vectors.to(ids.device), found.to(ids.device)
