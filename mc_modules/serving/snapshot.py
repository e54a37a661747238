"""A loaded snapshot: lookups, refreshing, and passing it to other processes."""

import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..environment import require_torchrec
from ..files import LocalFolder, Location, RemoteFolder, folder_at
from ..files.locations import for_pickle, remember
from ..legacy.names import old_names_of
from .errors import SnapshotError
from .input_hash import InputHashFunc, refuse_unused
from .manifest import MANIFEST, History, Manifest, as_version, parse_history, read_manifest
from .reading.differences import changes_since
from .served import Follower, Origin, Served, closed, misfit_of
from .storage.mirror import disk_for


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
    place = folder_at(folder)
    origin = Origin(place, dict(input_hash_funcs or {}), follows=version is None)
    served = origin.open(read_manifest(place, version))
    refuse_unused(served.version.manifest, origin.functions)
    return Snapshot(served)


class Snapshot:
    """Read-only tables by name, made by `load`. Threads may share one, and it can be pickled."""

    def __init__(self, served: Served) -> None:
        self._folder = served.origin.folder
        # A call reads this once and keeps that version, and so its files, until it returns.
        self._served: Served | None = served
        self._locks: dict[int, threading.Lock] = {}
        self._followers: set[weakref.ref[Follower]] = set()

    @property
    def version(self) -> int:
        """The number of the export being served."""
        return self.served().version.manifest.version

    @property
    def extra(self) -> Mapping[str, Any]:
        """The model's dense weights and the export's `extra`. Each read gives a new CPU tensor.

        The mapping stays at this version, so read the property again after a `refresh`.
        """
        return self.served().version.extra

    def __getitem__(self, table: str) -> "SnapshotTable":
        return SnapshotTable(self, table)

    def __iter__(self) -> Iterator[str]:
        return iter(self.served().version.tables)

    def __len__(self) -> int:
        return len(self.served().version.tables)

    def refresh(self) -> bool:
        """Take up newer exports, and return whether there were any.

        The new version is verified in full first. If that fails, the old one goes on being served.
        A snapshot that was loaded by its version's number stays at it. Tables and modules that were
        taken from it follow, except to a version that would change what they take or return.
        """
        with self._lock():
            origin, version, first_known = self.served()
            old = version.manifest
            if not origin.follows or (manifest := read_manifest(self._folder)) == old:
                return False
            if manifest.lineage == old.lineage and manifest.version < old.version:
                raise SnapshotError(
                    f"{self._folder.path_of(MANIFEST)} is out of order: it has version "
                    f"{manifest.version}, and {old.version} is being served. To go back, load() it "
                    "anew."
                )
            version = origin.open(manifest, version).version
            version.verify()
            new = version.manifest
            if new.lineage != old.lineage or new.version == old.version:
                first_known = max(first_known, new.version, old.version + 1)
            self._serve(Served(origin, version, first_known))
            disk_for(self._folder).tidy()
            return True

    def changes(self, table: str, since: int) -> tuple[torch.Tensor, torch.Tensor]:
        """`(written_ids, removed_ids)`: how a table differs from what it was in version `since`.

        Written ids are new or have another vector. Raises `SnapshotError` if `since` is too old:
        from before the last base, and not among the versions that the folder keeps.
        """
        (_, version, first_known), since = self.served(), as_version(since)
        if since < first_known:
            raise SnapshotError(
                f"Version {since} is too old to compare with: {self._folder} has been replaced, "
                "and numbers its versions anew. Call serving.load() again, and start from its "
                "scan_vectors()."
            )
        written, removed = changes_since(self._folder, version, table, since)
        return torch.from_numpy(written), torch.from_numpy(removed)

    def pinned(self) -> "Snapshot":
        """A snapshot of this version that shares its memory, and ignores this one's `refresh`."""
        return Snapshot(self.served())

    def verify(self) -> None:
        """Check every byte against its checksum now, rather than at first use."""
        self.served().version.verify()

    def module(self, table: str | None = None, *, frozen: bool = False) -> nn.Module:
        """A module with the inputs and outputs of the trained collection. Needs TorchRec.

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

    def __deepcopy__(self, memo: dict[int, Any]) -> "Snapshot":
        return self.pinned()  # a pickle would open the folder, which may have lost this version

    def __getstate__(self) -> dict[str, Any]:
        origin, version, _ = self.served()
        where = origin.folder.location
        return {
            "folder": for_pickle(where) if isinstance(origin.folder, RemoteFolder) else where,
            "manifest": History([version.manifest]).to_json(),
            "input_hash_funcs": origin.functions,
            "follows": origin.follows,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        where = state["folder"]  # not one that a user has typed, so no name is refused
        folder = RemoteFolder(remember(where)) if "://" in where else LocalFolder(Path(where))
        origin = Origin(folder, state["input_hash_funcs"], state["follows"])
        Snapshot.__init__(self, origin.open(parse_history(state["manifest"], origin.folder).latest))

    def __repr__(self) -> str:
        served = self._served
        state = "closed" if served is None else f"version={served.version.manifest.version}"
        return f"Snapshot({str(self._folder)!r}, {state})"

    def _lock(self) -> threading.Lock:
        # One for each process: a fork copies a held lock, but not the thread that would free it.
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def served(self) -> Served:
        """For the library's own use: what is being served, which stays valid after a refresh."""
        served = self._served
        if served is None:
            raise closed(self._folder)
        return served

    def at(self, served: Served) -> "Snapshot":
        """For the library's own use: this one, or one of the version that a follower stays at."""
        return self if served is self.served() else Snapshot(served)

    def follower(self, served: Served, misfit: Callable[[Manifest], str | None]) -> Follower:
        """For the library's own use: it starts at `served`, and is offered each later version."""
        follower = Follower(served, misfit)
        self._followers.add(weakref.ref(follower, self._followers.discard))
        offered: Served | None = served
        while (latest := self._served) is not offered:  # another thread's refresh came between
            follower.offer(offered := latest)
        return follower

    def _serve(self, served: Served | None) -> None:
        self._served = served
        for reference in self._followers.copy():
            if (follower := reference()) is not None:
                follower.offer(served)


class SnapshotTable:
    """One table of a snapshot. It follows the snapshot's `refresh`."""

    def __init__(self, snapshot: Snapshot, name: str) -> None:
        served = snapshot.served()
        spec, self._snapshot, self._name = served.version.table(name).spec, snapshot, name
        self._follower = snapshot.follower(served, partial(misfit_of, name, spec.dim, spec.managed))

    @property
    def dim(self) -> int:
        return self._follower.served.version.table(self._name).spec.dim

    def __len__(self) -> int:
        """The number of ids that have a vector."""
        return self._follower.served.version.table(self._name).num_ids

    def lookup(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """float32[*ids.shape, dim] vectors, and whether each is its id's own or a fallback row.

        Both are new tensors, on the device of `ids`.
        """
        return self._follower.served.lookup(self._name, ids)

    def scan_vectors(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Every id once with its float32 vector, in chunks of `(ids, vectors)` on the CPU.

        All chunks are of the version being served at the call.
        """
        return self._follower.served.version.table(self._name).scan_vectors()

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self._snapshot.at(self._follower.served), self._name)

    def __repr__(self) -> str:
        return f"{self._snapshot!r}[{self._name!r}]"


__getattr__ = old_names_of(__name__)
