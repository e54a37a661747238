"""All tables of a folder as one manifest describes them."""

from ...files import Folder
from ..errors import SnapshotError
from ..manifest import MANIFEST, FileSpec, Manifest, read_manifest
from ..storage.extra import Extra
from ..storage.mirror import disk_for
from ..storage.tensor_files import MappedFile
from .contents import Contents
from .stack import Stack


class Version:
    """Maps the manifest's files, sharing those that `earlier` has mapped already."""

    files: dict[FileSpec, MappedFile]

    def __init__(
        self, folder: Folder, manifest: Manifest, earlier: "Version | None" = None
    ) -> None:
        self.manifest, where = manifest, folder.path_of(MANIFEST)
        known, disk = earlier.files if earlier else {}, disk_for(folder)
        self.files = {spec: known.get(spec) or disk.map(spec) for spec in manifest.files}
        exports = [[self.files[spec] for spec in export.files] for export in manifest.exports]
        if not exports[0]:
            raise SnapshotError(f"{where}: its base has no files.")
        self.tables = {name: Contents(name, manifest, exports, where) for name in manifest.tables}
        self.extra = Extra(self.files[manifest.extra] if manifest.extra else None)
        self._check_counts(where)
        self._stacks: dict[tuple[str, ...], Stack] = {}
        if earlier is not None and self._extends(earlier.manifest):
            for name, table in self.tables.items():
                table.inherit(earlier.tables[name])

    def table(self, name: str) -> Contents:
        if name not in self.tables:
            raise KeyError(f"The snapshot has no table {name!r}, only {list(self.tables)}.")
        return self.tables[name]

    def stack(self, tables: tuple[str, ...]) -> Stack:
        """For lookups that read these tables, one each."""
        if (stack := self._stacks.get(tables)) is None:
            stack = self._stacks[tables] = Stack([self.tables[name] for name in tables])
        return stack

    def verify(self) -> None:
        for file in self.files.values():
            file.check_all()
        for table in self.tables.values():
            table.verify()

    def _extends(self, earlier: Manifest) -> bool:
        ours = self.manifest
        return ours.exports[: len(earlier.exports)] == earlier.exports and (
            {name: table.managed for name, table in ours.tables.items()}
            == {name: table.managed for name, table in earlier.tables.items()}
        )

    def _check_counts(self, where: str) -> None:
        for index, export in enumerate(self.manifest.exports):
            parts = [part for table in self.tables.values() for part in table.layers[index]]
            removed = sum(len(part.ids) for part in parts if part.vectors is None)
            written = sum(len(part.ids) for part in parts) - removed
            if (written, removed) != (export.written, export.removed):
                raise SnapshotError(
                    f"{where} says that version {export.version} writes "
                    f"{export.written:,} ids and removes {export.removed:,}, but its files write "
                    f"{written:,} and remove {removed:,}."
                )


def open_version(
    folder: Folder, manifest: Manifest, earlier: Version | None = None, *, exactly: bool = False
) -> Version:
    """The version of `manifest`.

    If a later export has deleted its files, the folder's latest version instead; or, with
    `exactly`, an error that says which versions are left.
    """
    while True:
        try:
            return Version(folder, manifest, earlier)
        except SnapshotError:
            current = read_manifest(folder, manifest.version if exactly else None)
            if current == manifest or exactly:
                raise
            manifest = current
