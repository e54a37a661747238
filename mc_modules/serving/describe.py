"""A summary of a snapshot folder, for the command line."""

from typing import Any

from ..files import Folder, LocalFolder, folder_at
from .errors import SnapshotError
from .manifest import FORMAT_VERSION, MANIFEST, Manifest, history_if_any
from .reading.contents import Contents
from .reading.version import open_version
from .snapshot import load


def describe(path: str, verify: bool = False) -> dict[str, Any] | None:
    """A JSON-ready summary, or None if `path` is no snapshot folder.

    Raises `SnapshotError` if the manifest, or a file's size or header, is damaged. Reads no rows,
    and at a URL no headers either, unless it is to `verify` the latest version.
    """
    folder = folder_at(path)
    if (history := history_if_any(folder)) is None:
        return None
    if verify:
        load(path).verify()
    manifest, sizes = history.latest, {}
    if isinstance(folder, LocalFolder):
        version = open_version(folder, manifest)
        manifest = version.manifest
        sizes = {name: _bytes_of(table) for name, table in version.tables.items()}
    else:
        _check_sizes(folder, manifest)
    return {
        "kind": "snapshot",
        "format_version": FORMAT_VERSION,
        "version": manifest.version,
        "loadable_versions": [kept.version for kept in history.versions],
        "deltas": len(manifest.exports) - 1,
        "dtype": manifest.dtype,
        "bytes": sum(file.size for file in manifest.files),
        "extra_bytes": manifest.extra.size if manifest.extra else None,
        "exports": [
            {
                "version": export.version,
                "kind": "base" if export.parent is None else "delta",
                "written": export.written,
                "removed": export.removed,
                "files": len(export.files),
                "bytes": sum(file.size for file in export.files),
            }
            for export in manifest.exports
        ],
        "tables": {
            name: {**_table(manifest, name), "bytes": sizes.get(name)} for name in manifest.tables
        },
    }


def _table(manifest: Manifest, name: str) -> dict[str, Any]:
    spec = manifest.tables[name]
    return {
        "managed": spec.managed,
        "rows": spec.num_rows,
        "partitions": spec.num_partitions,
        "capacity": spec.num_rows - spec.num_partitions,
        "occupancy": manifest.num_ids[name],  # stored rows count, so it can exceed the capacity
        "dim": spec.dim,
        "dtype": manifest.dtype,
        "features": spec.features,
    }


def _bytes_of(table: Contents) -> int:
    parts = [part for layer in table.layers for part in layer]
    arrays = [array for part in parts for array in (part.ids, part.directory, part.vectors)]
    return sum(array.nbytes for array in arrays if array is not None)


def _check_sizes(folder: Folder, manifest: Manifest) -> None:
    sizes = folder.files()
    for file in manifest.files:
        if sizes.get(file.name) != file.size:
            raise SnapshotError(
                f"{folder.path_of(file.name)} is missing, or has not the {file.size:,} bytes that "
                f"{MANIFEST} says."
            )
