"""A summary of a snapshot folder, for the command line."""

from pathlib import Path
from typing import Any

from .contents import Contents
from .manifest import FORMAT_VERSION, MANIFEST, read_manifest
from .version import open_version


def describe(path: str) -> dict[str, Any] | None:
    """A JSON-ready summary, or None if `path` is no snapshot folder.

    Raises `SnapshotError` if the manifest, or a file's size or header, is damaged. Reads no rows.
    """
    folder = Path(path)
    if not (folder / MANIFEST).is_file():
        return None
    version = open_version(folder, read_manifest(folder))
    manifest = version.manifest
    return {
        "kind": "snapshot",
        "format_version": FORMAT_VERSION,
        "version": manifest.version,
        "deltas": len(manifest.exports) - 1,
        "dtype": manifest.dtype,
        "bytes": sum(file.size for file in manifest.files),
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
        "tables": {name: _table(table) for name, table in version.tables.items()},
    }


def _table(table: Contents) -> dict[str, Any]:
    spec, parts = table.spec, [part for layer in table.layers for part in layer]
    arrays = [array for part in parts for array in (part.ids, part.directory, part.vectors)]
    return {
        "managed": spec.managed,
        "rows": spec.num_rows,
        "partitions": spec.num_partitions,
        "capacity": spec.num_rows - spec.num_partitions,
        "occupancy": table.num_ids,  # rows from a store count, so it can exceed the capacity
        "dim": spec.dim,
        "dtype": table.encoding.dtype,
        "features": spec.features,
        "bytes": sum(array.nbytes for array in arrays if array is not None),
    }
