"""All tables of a folder as one manifest describes them, and how they differ from another's."""

from collections.abc import Iterator

import numpy as np

from ..core.hashing import InputHashFunc
from ..files import Folder
from . import order
from .extra import Extra
from .manifest import (
    MANIFEST,
    FileSpec,
    Manifest,
    SnapshotError,
    read_history,
    read_manifest,
    sample_ids,
)
from .mapped_table import BatchedLookup, MappedTable, differences
from .mirror import disk_for
from .order import NO_IDS, Entries, merged
from .segments import count_ids, entries_in, live
from .tensor_files import MappedFile, check_sizes


class Version:
    """Maps the manifest's files. No refresh changes it, so a call that holds one reads only that.

    Args:
        functions: `load`'s `input_hash_funcs`. None if no raw id will be looked up.
        earlier: The version that a refresh replaces, whose mapped files this one shares.
    """

    files: dict[FileSpec, MappedFile]
    # Below this number, a version can be one that was served from a folder that is gone.
    _first_comparable: int

    def __init__(
        self,
        folder: Folder,
        manifest: Manifest,
        functions: dict[str, InputHashFunc] | None = None,
        earlier: "Version | None" = None,
    ) -> None:
        self.folder, self.manifest, self.functions = folder, manifest, functions or {}
        known, disk = earlier.files if earlier else {}, disk_for(folder)
        self.files = {spec: known.get(spec) or disk.map(spec) for spec in manifest.files}
        exports = [[self.files[spec] for spec in export.files] for export in manifest.exports]
        where = folder.path_of(MANIFEST)
        if not exports[0]:
            raise SnapshotError(f"{where}: its base has no files.")
        self.tables = {
            name: MappedTable(name, manifest, exports, where, self.functions.get(name))
            for name in manifest.tables
        }
        self.extra = Extra(self.files[manifest.extra] if manifest.extra else None)
        self._batched: dict[tuple[str, ...], BatchedLookup] = {}
        self._first_comparable = 0
        self._check_counts(where)
        if functions is not None:
            self._check_functions()
        if earlier is not None:
            self._inherit(earlier)

    def table(self, name: str) -> MappedTable:
        if name not in self.tables:
            raise KeyError(f"The snapshot has no table {name!r}, only {list(self.tables)}.")
        return self.tables[name]

    def batched(self, tables: tuple[str, ...]) -> BatchedLookup:
        """For lookups that read these tables, one each."""
        if (lookup := self._batched.get(tables)) is None:
            lookup = self._batched[tables] = BatchedLookup([self.tables[name] for name in tables])
        return lookup

    def verify(self) -> None:
        for file in self.files.values():
            file.check_all()
        for table in self.tables.values():
            table.verify()

    def changes(self, name: str, since: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids that are new or have another row than in version `since`, and those gone."""
        if since < self._first_comparable:
            raise SnapshotError(
                f"Version {since} is too old to compare with: {self.folder} has been replaced, "
                "and numbers its versions anew. Call serving.load() again, and start from its "
                "scan_vectors()."
            )
        table, base = self.table(name), self.manifest.exports[0]
        num_layers = 1 if since == base.copy_of else since - base.version + 1
        if 0 < num_layers <= len(table.layers):
            pairs = _touched_by_deltas(table, num_layers)
        else:
            pairs = _all_entries(self._kept_table(name, since), table)
        written, removed = [NO_IDS], [NO_IDS]
        for old, new in pairs:
            for chunk in differences(old, new, table.rows, table.encoding):
                written.append(chunk.ids)
                removed.append(chunk.removed)
        return np.concatenate(written), np.concatenate(removed)

    def _kept_table(self, name: str, since: int) -> MappedTable:
        folder, ours = self.folder, self.manifest
        manifest = read_history(folder).find(since)
        if manifest is None or manifest.lineage != ours.lineage:
            if not 0 < since < ours.version:
                raise SnapshotError(
                    f"{folder} has no version {since}; {ours.version} is being served."
                )
            raise SnapshotError(
                f"Version {since} is too old to compare with: {folder} has had a new base since, "
                f"in version {ours.exports[0].version}, and no longer keeps it. Start again from "
                "scan_vectors(), and export with a larger keep= to avoid that."
            )
        old, new = manifest.tables.get(name), ours.tables[name]
        if old is None or (old.managed, old.input_hash) != (new.managed, new.input_hash):
            raise SnapshotError(
                f"Version {since} is too old to compare with: it has no table '{name}' with ids of "
                "this kind. Start again from scan_vectors()."
            )
        return open_version(folder, manifest, exactly=True).table(name)

    def _inherit(self, earlier: "Version") -> None:
        old, new = earlier.manifest, self.manifest
        self._first_comparable = earlier._first_comparable
        if new.lineage != old.lineage or new.version == old.version:
            self._first_comparable = max(earlier._first_comparable, new.version, old.version + 1)
        if new.exports[: len(old.exports)] == old.exports and (
            {name: table.managed for name, table in new.tables.items()}
            == {name: table.managed for name, table in old.tables.items()}
        ):
            for name, table in self.tables.items():
                table.inherit(earlier.tables[name])

    def _check_counts(self, where: str) -> None:
        for index, export in enumerate(self.manifest.exports):
            segments = [own for table in self.tables.values() for own in table.layers[index]]
            removed = sum(len(own.ids) for own in segments if own.vectors is None)
            written = sum(len(own.ids) for own in segments) - removed
            if (written, removed) != (export.written, export.removed):
                raise SnapshotError(
                    f"{where} says that version {export.version} writes "
                    f"{export.written:,} ids and removes {export.removed:,}, but its files write "
                    f"{written:,} and remove {removed:,}."
                )

    def _check_functions(self) -> None:
        """A table with an `input_hash_func` stores hashed ids, so it must be given that one."""
        for name, table in self.tables.items():
            if (spec := table.spec.input_hash) is None:
                continue
            if table.input_hash_func is None:
                raise ValueError(
                    f"Table '{name}' was trained with an input_hash_func, and a snapshot holds no "
                    f"code. Pass it: serving.load(folder, input_hash_funcs={{'{name}': function}})."
                )
            if table.hashed(sample_ids(spec.size)).tolist() != spec.samples:
                raise ValueError(
                    f"Table '{name}': this input_hash_func gives other ids than the one that the "
                    "table was trained with. Pass the same function."
                )


def open_version(
    folder: Folder,
    manifest: Manifest,
    functions: dict[str, InputHashFunc] | None = None,
    earlier: Version | None = None,
    *,
    exactly: bool = False,
) -> Version:
    """The version of `manifest`.

    If a later export has deleted its files, the folder's latest version instead; or, with
    `exactly`, an error that says which versions are left.
    """
    while True:
        try:
            return Version(folder, manifest, functions, earlier)
        except SnapshotError:
            current = read_manifest(folder, manifest.version if exactly else None)
            if current == manifest or exactly:
                raise
            manifest = current


def _touched_by_deltas(table: MappedTable, num_layers: int) -> Iterator[tuple[Entries, Entries]]:
    """In slices: the ids that the later layers hold, as the first layers had them and as now."""
    check_sizes(table.files)
    earlier, deltas = table.layers[:num_layers], table.layers[num_layers:]
    for positions in order.slices(table.positions, count_ids(deltas)):
        new = merged(entries_in(deltas, positions))
        old = merged([own.entries_of(new) for layer in reversed(earlier) for own in layer])
        yield live(old), live(new)


def _all_entries(old: MappedTable, new: MappedTable) -> Iterator[tuple[Entries, Entries]]:
    everywhere = max(old.positions, new.positions, key=len)
    for positions in order.slices(everywhere, max(count_ids(old.layers), count_ids(new.layers))):
        before, after = old.entries(positions), new.entries(positions)
        if old.encoding != new.encoding:  # no row can be compared, so each counts as new
            before = before.pick(~np.isin(before.ids, after.ids))
        yield before, after
