"""Reads Parquet, a batch at a time."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import pyarrow as pa
from pyarrow import parquet

from . import files, names
from .log import Column, LogError, quoted

MAGIC = b"PAR1"
_BATCH_ROWS = 1 << 18


class ParquetFile:
    """The chosen columns of a Parquet file, which stays open as long as `stack`."""

    def __init__(self, path: str, columns: Sequence[Column], stack: ExitStack) -> None:
        stream = stack.enter_context(open(path, "rb"))  # noqa: SIM115
        if stream.read(len(MAGIC)) != MAGIC:  # compressed whole, and Parquet is read by seeking
            path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/log"
            with files.open_bytes(stream.name) as packed, open(path, "wb") as unpacked:
                shutil.copyfileobj(packed, unpacked)
        source = stack.enter_context(pa.OSFile(path))
        self._file = parquet.ParquetFile(source, pre_buffer=False)
        header = self._file.schema_arrow.names
        self._names = [header[names.position(column, header, len(header))] for column in columns]
        if repeated := [name for name in self._names if header.count(name) > 1]:
            raise LogError(f"several columns are named {quoted(repeated[0])}. Rename one.")

    def batches(self) -> Iterator[list[pa.Array]]:
        columns = sorted(set(self._names))
        for batch in self._file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
            yield [_plain(batch[name]) for name in self._names]

    def notes(self) -> list[str]:
        return []


def _plain(cells: pa.Array) -> pa.Array:
    """`cells` in one of the few types that the parsers know."""
    if isinstance(cells, pa.ExtensionArray):  # such as UUIDs
        cells = cells.storage
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_nested(cells.type):
        return cells
    if any(kind in str(cells.type) for kind in ("string", "decimal", "null")):
        return cells.cast(pa.string())
    return cells.cast(pa.binary()) if "binary" in str(cells.type) else cells
