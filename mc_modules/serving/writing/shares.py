"""Writes one rank's file of an export."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..manifest import FileSpec, TableSpec
from ..storage.encoding import Encoding
from ..storage.mirror import Disk
from ..storage.parts import IdSpool
from ..storage.tensor_files import TensorWriter

NO_IDS = np.empty(0, np.int64)
# A table has two lines of metadata and at most seven tensors, each followed by padding.
_NAMES_PER_TABLE = 9
_HEADER_BYTES_PER_TABLE = 1600


class Chunk(NamedTuple):
    """Some of a table's entries. From chunk to chunk, ids come in the order of their keys."""

    ids: np.ndarray
    rows: np.ndarray  # uint8[len(ids), row_bytes]
    removed: np.ndarray = NO_IDS


class Share(NamedTuple):
    """What one rank writes of one table."""

    name: str
    spec: TableSpec
    encoding: Encoding
    positions: range
    chunks: Iterable[Chunk]
    fallback_partitions: np.ndarray
    fallback_rows: np.ndarray


class Written(NamedTuple):
    file: FileSpec | None  # None if there was nothing to write
    written: int
    removed: int


def write_file(disk: Disk, name: str, shares: Sequence[Share]) -> Written:
    """Stream the shares into a new file."""
    names = sum(len(json.dumps(share.name)) for share in shares)
    header_bytes = 128 + _NAMES_PER_TABLE * names + _HEADER_BYTES_PER_TABLE * len(shares)
    with disk.create(name) as file:
        writer = TensorWriter(file, header_bytes)
        counts = [_write_share(writer, share, disk.path) for share in shares]
        if writer.is_empty:
            return Written(None, 0, 0)
        spec = writer.finish(name)
    return Written(spec, sum(written for written, _ in counts), sum(gone for _, gone in counts))


def _write_share(writer: TensorWriter, share: Share, folder: Path) -> tuple[int, int]:
    prefix, element, row = f"{share.name}/", share.encoding.element, [share.encoding.width]
    with closing(IdSpool(folder)) as written, closing(IdSpool(folder)) as removed:

        def rows() -> Iterator[np.ndarray]:
            for chunk in share.chunks:
                written.append(chunk.ids)
                removed.append(chunk.removed)
                yield chunk.rows

        writer.add(f"{prefix}vectors", element, row, rows())
        written.write(writer, prefix, share.positions, share.spec.managed)
        removed.write(writer, f"{prefix}removed_", share.positions, share.spec.managed)
    writer.add(f"{prefix}fallback_partitions", "<i8", (), [share.fallback_partitions])
    writer.add(f"{prefix}fallback_vectors", element, row, [share.fallback_rows])
    if written.count or removed.count or len(share.fallback_partitions):
        writer.metadata[f"{prefix}positions"] = f"{share.positions.start} {share.positions.stop}"
        writer.metadata[f"{prefix}num_partitions"] = str(share.spec.num_partitions)
    return written.count, removed.count
