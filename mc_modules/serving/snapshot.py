"""A loaded snapshot: lookups, refreshing, and passing it to other processes."""

import operator
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..core.checks import as_ids
from ..environment import require_torchrec
from .errors import SnapshotError
from .input_hash import InputHashFunc, check_functions, hashed
from .manifest import MANIFEST, Manifest, read_manifest
from .version import Version, open_version


def load(
    folder: str | os.PathLike[str], *, input_hash_funcs: Mapping[str, InputHashFunc] | None = None
) -> "Snapshot":
    """Map the latest version in `folder`. Needs neither TorchRec nor a process group.

    Sizes and headers are checked now, and rows when they are first read or by `verify()`.

    Args:
        folder: Where `export` wrote.
        input_hash_funcs: By table name, for tables that were trained with an `input_hash_func`.
    """
    path = Path(folder).expanduser().absolute()
    return _open(path, read_manifest(path), dict(input_hash_funcs or {}))


def _open(folder: Path, manifest: Manifest, functions: dict[str, InputHashFunc]) -> "Snapshot":
    version = open_version(folder, manifest)
    check_functions(version.manifest, functions)
    return Snapshot(folder, version, functions)


class Snapshot:
    """Read-only tables by name, made by `load`. Threads may share one, and it can be pickled."""

    def __init__(self, folder: Path, version: Version, functions: dict[str, InputHashFunc]) -> None:
        self._folder, self._functions = folder, functions
        # A call reads this once and keeps that version, and so its files, until it returns.
        self._version: Version | None = version
        self._locks: dict[int, threading.Lock] = {}

    @property
    def version(self) -> int:
        """The number of the export being served."""
        return self._current().manifest.version

    def __getitem__(self, table: str) -> "SnapshotTable":
        self._current().table(table)
        return SnapshotTable(self, table)

    def __iter__(self) -> Iterator[str]:
        return iter(self._current().tables)

    def __len__(self) -> int:
        return len(self._current().tables)

    def refresh(self) -> bool:
        """Take up newer exports, and return whether there were any.

        The new version is verified in full first. If that fails, the old one goes on being served.
        """
        with self._lock():
            old, manifest = self._current(), read_manifest(self._folder)
            if manifest == old.manifest:
                return False
            if manifest.lineage == old.manifest.lineage and manifest.version < old.manifest.version:
                raise SnapshotError(
                    f"{self._folder / MANIFEST} is out of order: it has version {manifest.version}"
                    f", and {old.manifest.version} is being served. To go back, load() it anew."
                )
            new = open_version(self._folder, manifest, old)
            check_functions(new.manifest, self._functions)
            new.verify()
            self._version = new
            return True

    def pinned(self) -> "Snapshot":
        """A snapshot of this version that shares its memory, and ignores this one's `refresh`."""
        return Snapshot(self._folder, self._current(), self._functions)

    def verify(self) -> None:
        """Check every byte against its checksum now, rather than at first use."""
        self._current().verify()

    def module(self, table: str | None = None, *, frozen: bool = False) -> nn.Module:
        """A module with the inputs and outputs of the trained collection. Needs TorchRec.

        Args:
            table: Any table of the collection, if the snapshot has several collections.
            frozen: Copy this version into buffers, which can move to a GPU. Otherwise the module
                reads the mapped files and follows `refresh`.
        """
        require_torchrec()
        from .module import module_of

        return module_of(self, table, frozen)

    def close(self) -> None:
        """Let go of the files. Optional; results and pinned snapshots stay valid."""
        with self._lock():
            self._version = None

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _open, (self._folder, self._current().manifest, self._functions)

    def __repr__(self) -> str:
        version = self._version
        state = "closed" if version is None else f"version={version.manifest.version}"
        return f"Snapshot({str(self._folder)!r}, {state})"

    def _lock(self) -> threading.Lock:
        # One for each process: a fork copies a held lock, but not the thread that would free it.
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def _current(self) -> Version:
        version = self._version
        if version is None:
            raise SnapshotError(f"The snapshot of {self._folder} is closed. Load it again.")
        return version


class SnapshotTable:
    """One table of a snapshot. It follows the snapshot's `refresh`."""

    def __init__(self, snapshot: Snapshot, name: str) -> None:
        self._snapshot, self._name = snapshot, name

    @property
    def dim(self) -> int:
        return self._snapshot._current().table(self._name).spec.dim

    def __len__(self) -> int:
        """The number of ids that have a vector."""
        return self._snapshot._current().table(self._name).num_ids

    def lookup(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """float32[*ids.shape, dim] vectors, and whether each is its id's own or a fallback row.

        Both are new tensors, on the device of `ids`.
        """
        name = self._name
        contents = self._snapshot._current().table(name)
        ids = as_ids(ids, f"Table '{name}'")
        if contents.spec.input_hash is not None:
            ids = hashed(ids, self._snapshot._functions[name], contents.spec.input_hash, name)
        if ids.is_cpu:
            return contents.lookup(ids)
        vectors, found = contents.lookup(ids.cpu())
        return vectors.to(ids.device), found.to(ids.device)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self._snapshot, self._name)

    def __repr__(self) -> str:
        return f"{self._snapshot!r}[{self._name!r}]"
