"""Folds a folder's deltas into a new base, without the model."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from .contents import Contents
from .manifest import data_file_name, read_manifest
from .publishing import drafting, publish
from .version import Version
from .writing import Chunk, Share, write_file


def compact(folder: str | os.PathLike[str]) -> int:
    """Replace the base and its deltas with one base of the same contents, in bounded memory.

    Needs neither TorchRec nor a process group: call it in one process. Returns the new version,
    or the current one if there are no deltas.
    """
    path = Path(folder).expanduser()
    read_manifest(path)  # so that a mistyped folder is not created
    with drafting(path) as draft:
        manifest = draft.previous or read_manifest(path)
        if len(manifest.exports) == 1:
            return manifest.version
        shares = [_share(table) for table in Version(path, manifest).tables.values()]
        file, written, _ = write_file(path / data_file_name(draft.version, draft.token, 0), shares)
        exports = draft.exports(False, written, 0, [file] if file else [])
        publish(path, replace(manifest, exports=exports))
        return draft.version


def _share(table: Contents) -> Share:
    chunks = (Chunk(ids, rows) for ids, rows in table.chunks())
    fallback = np.arange(table.spec.num_partitions), table.fallback_rows()
    return Share(table.name, table.spec, table.encoding, table.positions, chunks, *fallback)
