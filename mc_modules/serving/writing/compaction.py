"""Publishes a version that a folder holds as a new base, without the model."""

from dataclasses import replace

import numpy as np

from ...files import Folder, Location, folder_at
from ..errors import SnapshotError
from ..manifest import Manifest, pick_version, read_history
from ..reading.contents import Contents
from ..reading.version import Version
from ..storage.extra import fault_of
from ..storage.mirror import disk_for
from .publishing import Draft, Writer
from .shares import Chunk, Share, write_file


def compact(folder: Location, *, version: int | None = None) -> int:
    """Fold a base and its deltas into a new base of the same contents, in bounded memory.

    Needs neither TorchRec nor a process group: call it in one process. The folder keeps as many
    versions as it was last told to. Returns the new version, or the latest if that is the one to
    fold and has no deltas.

    Args:
        folder: Where `export` wrote.
        version: The version to fold; by default the latest. An earlier one that the folder keeps
            becomes the newest, which rolls every server back at its next `refresh`.
    """
    place = folder_at(folder)
    read_history(place)  # so that a mistyped folder is not created
    with Writer(place) as writer:
        history = writer.history or read_history(place)
        manifest = pick_version(history, version, place)
        if manifest is not history.latest or len(manifest.exports) > 1:
            writer.publish(manifest := _folded(place, manifest, writer.draft))
    disk_for(place).tidy()
    return manifest.version


def _folded(folder: Folder, manifest: Manifest, draft: Draft) -> Manifest:
    source = Version(folder, manifest)
    if manifest.extra:  # the new version shares this file
        source.files[manifest.extra].check_all()
    if manifest.from_caller is None:  # its export did not check the values
        for name, value in source.extra.items():
            if fault := fault_of(name, value):
                raise SnapshotError(f"In version {manifest.version}, extra[{name!r}] {fault}.")
    shares = [_share(table, manifest.version) for table in source.tables.values()]
    file, written, _ = write_file(disk_for(folder), draft.file_name(0), shares)
    (base,) = draft.exports(False, written, 0, [file] if file else [])
    return replace(manifest, exports=[replace(base, copy_of=manifest.version)])


def _share(table: Contents, version: int) -> Share:
    def finite(rows: np.ndarray) -> np.ndarray:
        if table.encoding.dtype == "float32" and not np.isfinite(rows.view("<f4")).all():
            raise SnapshotError(
                f"In version {version}, table '{table.name}' has NaN or infinite values. Choose "
                "another version, or export a new base."
            )
        return rows

    chunks = (Chunk(ids, finite(rows)) for ids, rows in table.chunks())
    fallback = np.arange(table.spec.num_partitions), finite(table.fallback_rows())
    return Share(table.name, table.spec, table.encoding, table.positions, chunks, *fallback)
