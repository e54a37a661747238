"""A summary of a snapshot folder, for the command line."""

from typing import Any

from ..files import LocalFolder, folder_at
from .manifest import FORMAT_VERSION, MANIFEST, Manifest, SnapshotError, history_if_any
from .mapped_table import MappedTable
from .version import open_version


def describe(path: str, verify: bool = False) -> dict[str, Any] | None:
    """A JSON-ready summary, or None if `path` is no snapshot folder.

    Raises `SnapshotError` if the manifest, or a file's size or header, is damaged. Reads no rows,
    and at a URL no headers either, unless it is to `verify` the latest version.
    """
    folder = folder_at(path)
    if (history := history_if_any(folder)) is None:
        return None
    manifest, sizes = history.latest, {}
    if verify or isinstance(folder, LocalFolder):
        version = open_version(folder, manifest)
        if verify:
            version.verify()
        manifest = version.manifest
        sizes = {name: _bytes_of(table) for name, table in version.tables.items()}
    elif absent := folder.first_absent({file.name: file.size for file in manifest.files}):
        raise SnapshotError(
            f"{folder.path_of(absent)} is missing, or has not the size that {MANIFEST} says."
        )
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


def _table(manifest: Manifest, name: str) -> dict[str, object]:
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


def _bytes_of(table: MappedTable) -> int:
    segments = [segment for layer in table.layers for segment in layer]
    arrays = [array for own in segments for array in (own.ids, own.directory, own.vectors)]
    return sum(array.nbytes for array in arrays if array is not None)
