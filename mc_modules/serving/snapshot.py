"""A loaded snapshot: lookups, refreshing, and passing it to other processes."""

import operator
import os
import threading
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..core.hashing import InputHashFunc
from ..environment import require_torchrec
from ..files import LocalFolder, Location, RemoteFolder, folder_at
from ..files.locations import for_pickle, remember
from ..legacy.names import old_names_of
from .following import SnapshotBase, misfit_of
from .manifest import MANIFEST, History, SnapshotError, as_version, parse_history, read_manifest
from .mirror import disk_for
from .version import Version, open_version


def load(
    folder: Location,
    version: int | None = None,
    *,
    input_hash_funcs: Mapping[str, InputHashFunc] | None = None,
) -> "Snapshot":
    """Map a version of the snapshot in `folder`. Needs neither TorchRec nor a process group.

    Sizes and headers are checked now, and rows when they are first read or by `verify()`.

    Args:
        folder: Where `export` wrote. Files at a URL are mirrored into this machine's cache.
        version: One that the folder keeps. The snapshot then stays at it, whatever `refresh` finds.
            By default the latest.
        input_hash_funcs: By table name, for tables that were trained with an `input_hash_func`.
    """
    place, functions, follows = folder_at(folder), dict(input_hash_funcs or {}), version is None
    opened = open_version(place, read_manifest(place, version), functions, exactly=not follows)
    hashing = [name for name, table in opened.manifest.tables.items() if table.input_hash]
    if unused := sorted(functions.keys() - hashing):
        raise ValueError(f"input_hash_funcs names {unused}, but only {hashing} have one.")
    return Snapshot(opened, follows)


class Snapshot(SnapshotBase):
    """Read-only tables by name, made by `load`. Threads may share one, and it can be pickled.

    A pickle has only the folder's name and the manifest. Results outlive their snapshot.
    """

    def __init__(self, version: Version, follows: bool) -> None:
        super().__init__(version, follows)
        self._locks: dict[int, threading.Lock] = {}

    @property
    def version(self) -> int:
        """The number of the export being served."""
        return self.served().manifest.version

    @property
    def extra(self) -> Mapping[str, Any]:
        """The model's dense weights and the export's `extra`. Each read gives a new CPU tensor.

        The mapping stays at this version, so read the property again after a `refresh`.
        """
        return self.served().extra

    def __getitem__(self, table: str) -> "SnapshotTable":
        return SnapshotTable(self, table)

    def __iter__(self) -> Iterator[str]:
        return iter(self.served().tables)

    def __len__(self) -> int:
        return len(self.served().tables)

    def refresh(self) -> bool:
        """Take up newer exports, and return whether there were any.

        The new version is verified in full first. If that fails, the old one goes on being served.
        A snapshot that was loaded by its version's number stays at it. Tables and modules that were
        taken from it follow, except to a version that would change what they take or return.
        """
        with self._lock():
            served = self.served()
            old = served.manifest
            if not self._follows or (manifest := read_manifest(self._folder)) == old:
                return False
            if manifest.lineage == old.lineage and manifest.version < old.version:
                raise SnapshotError(
                    f"{self._folder.path_of(MANIFEST)} is out of order: it has version "
                    f"{manifest.version}, and {old.version} is being served. To go back, load() it "
                    "anew."
                )
            version = open_version(self._folder, manifest, served.functions, served)
            version.verify()
            self._serve(version)
            disk_for(self._folder).tidy()
            return True

    def changes(self, table: str, since: int) -> tuple[torch.Tensor, torch.Tensor]:
        """`(written_ids, removed_ids)`: how a table differs from what it was in version `since`.

        Written ids are new or have another vector. Raises `SnapshotError` if `since` is too old:
        from before the last base, and not among the versions that the folder keeps.
        """
        written, removed = self.served().changes(table, as_version(since))
        return torch.from_numpy(written), torch.from_numpy(removed)

    def pinned(self) -> "Snapshot":
        """A snapshot of this version that shares its memory, and ignores this one's `refresh`."""
        return Snapshot(self.served(), self._follows)

    def verify(self) -> None:
        """Check every byte against its checksum now, rather than at first use."""
        self.served().verify()

    def module(self, table: str | None = None, *, frozen: bool = False) -> nn.Module:
        """A module with the inputs and outputs of the trained collection. Needs TorchRec.

        TorchRec's `quantize_embeddings` leaves sequence tables in float32 unless its mapping has
        `EmbeddingCollection`.

        Args:
            table: Any table of the collection, if the snapshot has several collections.
            frozen: Copy this version into buffers, which can move to a GPU, be quantized and be
                scripted. Otherwise the module reads the mapped files and follows `refresh`.
        """
        require_torchrec()
        from .module import module_of

        return module_of(self, table, frozen)

    def close(self) -> None:
        """Let go of the files. Optional; results and pinned snapshots stay valid."""
        with self._lock():
            self._serve(None)

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, object]) -> "Snapshot":
        return self.pinned()  # a pickle would open the folder, which may have lost this version

    def __getstate__(self) -> dict[str, object]:
        version, where = self.served(), self._folder.location
        return {
            "folder": for_pickle(where) if isinstance(self._folder, RemoteFolder) else where,
            "manifest": History([version.manifest]).to_json(),
            "input_hash_funcs": version.functions,
            "follows": self._follows,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        where = state["folder"]  # not one that a user has typed, so no name is refused
        folder = RemoteFolder(remember(where)) if "://" in where else LocalFolder(Path(where))
        manifest, follows = parse_history(state["manifest"], folder).latest, state["follows"]
        version = open_version(folder, manifest, state["input_hash_funcs"], exactly=not follows)
        Snapshot.__init__(self, version, follows)

    def __repr__(self) -> str:
        served = self._served
        state = "closed" if served is None else f"version={served.manifest.version}"
        return f"Snapshot({str(self._folder)!r}, {state})"

    def _lock(self) -> threading.Lock:
        # One for each process: a fork copies a held lock, but not the thread that would free it.
        return self._locks.setdefault(os.getpid(), threading.Lock())


class SnapshotTable:
    """One table of a snapshot. It follows the snapshot's `refresh`."""

    def __init__(self, snapshot: Snapshot, name: str) -> None:
        served = snapshot.served()
        spec, self._snapshot, self._name = served.table(name).spec, snapshot, name
        self._follower = snapshot.follower(served, partial(misfit_of, name, spec.dim, spec.managed))

    @property
    def dim(self) -> int:
        return self._follower.version.tables[self._name].spec.dim

    def __len__(self) -> int:
        """The number of ids that have a vector."""
        return self._follower.version.tables[self._name].num_ids

    def lookup(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """float32[*ids.shape, dim] vectors, and whether each is its id's own or a fallback row.

        Both are new tensors, on the device of `ids`.
        """
        return self._follower.version.tables[self._name].lookup(ids)

    def scan_vectors(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Every id once with its float32 vector, in chunks of `(ids, vectors)` on the CPU.

        All chunks are of the version being served at the call.
        """
        return self._follower.version.tables[self._name].scan_vectors()

    def __reduce__(self) -> tuple[object, ...]:
        return operator.getitem, (self._snapshot.at(self._follower.version), self._name)

    def __repr__(self) -> str:
        return f"{self._snapshot!r}[{self._name!r}]"


__getattr__ = old_names_of(__name__)
