"""All tables of a folder as one manifest describes them."""

from pathlib import Path

from .contents import Contents
from .errors import SnapshotError
from .manifest import MANIFEST, FileSpec, Manifest, read_manifest
from .tensor_files import MappedFile


class Version:
    """Maps the manifest's files, sharing those that `earlier` has mapped already."""

    files: dict[FileSpec, MappedFile]

    def __init__(self, folder: Path, manifest: Manifest, earlier: "Version | None" = None) -> None:
        self.manifest = manifest
        known = earlier.files if earlier else {}
        self.files = {spec: known.get(spec) or MappedFile(folder, spec) for spec in manifest.files}
        exports = [[self.files[spec] for spec in export.files] for export in manifest.exports]
        if not exports[0]:
            raise SnapshotError(f"{folder / MANIFEST}: its base has no files.")
        self.tables = {name: Contents(name, manifest, exports) for name in manifest.tables}
        self._check_counts(folder)
        if earlier is not None and self._extends(earlier.manifest):
            for name, table in self.tables.items():
                table.inherit(earlier.tables[name])

    def table(self, name: str) -> Contents:
        if name not in self.tables:
            raise KeyError(f"The snapshot has no table {name!r}, only {list(self.tables)}.")
        return self.tables[name]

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

    def _check_counts(self, folder: Path) -> None:
        for index, export in enumerate(self.manifest.exports):
            parts = [part for table in self.tables.values() for part in table.layers[index]]
            removed = sum(len(part.ids) for part in parts if part.vectors is None)
            written = sum(len(part.ids) for part in parts) - removed
            if (written, removed) != (export.written, export.removed):
                raise SnapshotError(
                    f"{folder / MANIFEST} says that version {export.version} writes "
                    f"{export.written:,} ids and removes {export.removed:,}, but its files write "
                    f"{written:,} and remove {removed:,}."
                )


def open_version(folder: Path, manifest: Manifest, earlier: Version | None = None) -> Version:
    """The version of `manifest`; or the folder's latest, if a new base has deleted its files."""
    while True:
        try:
            return Version(folder, manifest, earlier)
        except SnapshotError:
            latest = read_manifest(folder)
            if latest == manifest:
                raise
            manifest = latest
