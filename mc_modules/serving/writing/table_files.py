"""Writes one rank's tables into its data file of an export."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import numpy as np

from .. import order
from ..encoding import Encoding
from ..manifest import FileSpec, TableSpec
from ..mapped_table import Chunk
from ..mirror import Disk
from ..tensor_files import TensorWriter

_MAX_IDS = (1 << 32) - 1  # that a directory can count
# A table has two lines of metadata and at most seven tensors, each followed by padding.
_NAMES_PER_TABLE = 9
_HEADER_BYTES_PER_TABLE = 1600


class TableSection(NamedTuple):
    """What one file holds of one table."""

    name: str
    spec: TableSpec
    encoding: Encoding
    positions: range
    chunks: Iterable[Chunk]
    fallback_partitions: np.ndarray
    fallback_rows: np.ndarray


class FileSummary(NamedTuple):
    file: FileSpec | None  # None if there was nothing to write
    written: int
    removed: int


def write_tables(disk: Disk, name: str, sections: Sequence[TableSection]) -> FileSummary:
    """Stream the sections into a new file."""
    names = sum(len(json.dumps(section.name)) for section in sections)
    header_bytes = 128 + _NAMES_PER_TABLE * names + _HEADER_BYTES_PER_TABLE * len(sections)
    with disk.create(name) as file:
        writer = TensorWriter(file, header_bytes)
        counts = [_write_section(writer, section, disk.path) for section in sections]
        if writer.is_empty:
            return FileSummary(None, 0, 0)
        written, removed = map(sum, zip(*counts, strict=True))
        return FileSummary(writer.finish(name), written, removed)


def _write_section(writer: TensorWriter, section: TableSection, folder: Path) -> tuple[int, int]:
    """A file's tensors are written one by one, so the ids wait in temporary files."""
    prefix, element, row = f"{section.name}/", section.encoding.element, [section.encoding.width]
    with TemporaryFile(dir=folder) as written_ids, TemporaryFile(dir=folder) as removed_ids:

        def rows() -> Iterator[np.ndarray]:
            for chunk in section.chunks:
                written_ids.write(chunk.ids.tobytes())
                removed_ids.write(chunk.removed.tobytes())
                yield chunk.rows

        writer.add_rows(f"{prefix}vectors", element, row, rows())
        written = _write_ids(writer, prefix, written_ids, section)
        removed = _write_ids(writer, f"{prefix}removed_", removed_ids, section)
    writer.add_rows(f"{prefix}fallback_partitions", "<i8", (), [section.fallback_partitions])
    writer.add_rows(f"{prefix}fallback_vectors", element, row, [section.fallback_rows])
    if written or removed or len(section.fallback_partitions):
        positions = section.positions
        writer.metadata[f"{prefix}positions"] = f"{positions.start} {positions.stop}"
        writer.metadata[f"{prefix}num_partitions"] = str(section.spec.num_partitions)
    return written, removed


def _write_ids(writer: TensorWriter, prefix: str, file: IO[bytes], section: TableSection) -> int:
    """Write the ids in a temporary file, and their directory. Returns how many they are."""

    def chunks() -> Iterator[np.ndarray]:
        file.seek(0)
        while data := file.read(8 * order.IDS_PER_SLICE):
            yield np.frombuffer(data, np.int64)

    if (count := file.seek(0, os.SEEK_END) // 8) > _MAX_IDS:
        raise ValueError(f"'{prefix}' has over {_MAX_IDS:,} ids on one rank. Use more ranks.")
    if writer.add_rows(f"{prefix}ids", "<i8", (), chunks()):
        keys = (order.sort_keys(ids, section.spec.managed) for ids in chunks())
        directory = order.SlotOrder(section.positions, count).directory(keys)
        writer.add_rows(f"{prefix}directory", "<u4", (), directory)
    return count
