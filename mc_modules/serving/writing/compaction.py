"""Publishes a version that a folder holds as a new base, without the model."""

from dataclasses import replace

import numpy as np

from ...files import Location, folder_at
from ..manifest import pick_version, read_history
from ..reading.contents import Contents
from ..reading.version import Version
from ..storage.mirror import disk_for
from .publishing import drafting
from .shares import Chunk, Share, write_file


def compact(folder: Location, *, version: int | None = None) -> int:
    """Fold a base and its deltas into a new base of the same contents, in bounded memory.

    Needs neither TorchRec nor a process group: call it in one process. The folder keeps as many
    versions as its last export asked for. Returns the new version, or the latest if that is the
    one to fold and has no deltas.

    Args:
        folder: Where `export` wrote.
        version: The version to fold; by default the latest. An earlier one that the folder keeps
            becomes the newest, which rolls every server back at its next `refresh`.
    """
    place = folder_at(folder)
    read_history(place)  # so that a mistyped folder is not created
    with drafting(place) as writer:
        history, draft = writer.history or read_history(place), writer.draft
        manifest = pick_version(history, version, place)
        if manifest is history.latest and len(manifest.exports) == 1:
            return manifest.version
        source, disk = Version(place, manifest), disk_for(place)
        if manifest.extra:  # the new version shares this file
            source.files[manifest.extra].check_all()
        shares = [_share(table) for table in source.tables.values()]
        file, written, _ = write_file(disk, draft.file_name(0), shares)
        (base,) = draft.exports(False, written, 0, [file] if file else [])
        base = replace(base, copy_of=manifest.version)
        writer.publish(replace(manifest, exports=[base]), history.keep)
    disk.tidy()
    return draft.version


def _share(table: Contents) -> Share:
    chunks = (Chunk(ids, rows) for ids, rows in table.chunks())
    fallback = np.arange(table.spec.num_partitions), table.fallback_rows()
    return Share(table.name, table.spec, table.encoding, table.positions, chunks, *fallback)
