"""Reads the formats that name their own fields, Parquet and JSON Lines, a batch at a time."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator

import pyarrow as pa
from pyarrow import parquet

from . import files
from .columns import Columns, LogError, quoted

PARQUET_MAGIC = b"PAR1"
_NO_RECORD = re.compile(r"\s*(#|//|```|$)")
JSON_START = re.compile(r'\s*(\Z|((#|//|```).*\n\s*)*(\[\s*)?\{\s*")')  # or no text at all
_BATCH_ROWS, _BATCH_LISTS = 1 << 18, 1 << 13
# Numbers stay as they are written. Arrow's JSON reader would round an id of 2^63 or more, and
# refuse a field that is a number in one line and a string in the next.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


def parquet_batches(path: str, columns: Columns) -> Iterator[list[pa.Array]]:
    with pa.OSFile(path) as source, tempfile.TemporaryFile() as unpacked:
        if packed := source.read(4) != PARQUET_MAGIC:  # and Parquet is read by seeking
            with files.open_bytes(path) as stream:
                shutil.copyfileobj(stream, unpacked)
        file = parquet.ParquetFile(unpacked if packed else source, pre_buffer=False)
        header = file.schema_arrow.names
        names = [header[at] for at in columns.positions(header, len(header))]
        if repeated := [name for name in names if header.count(name) > 1]:
            raise LogError(f"several columns are named {quoted(repeated[0])}. Rename one.")
        rows = _BATCH_LISTS if file.schema_arrow.field(names[0]).type.num_fields else _BATCH_ROWS
        for batch in file.iter_batches(rows, columns=sorted(set(names)), use_threads=False):
            yield [batch[name] for name in names]


def json_batches(path: str, columns: Columns) -> Iterator[list[pa.Array]]:
    names: list[str] = []
    for block in files.blocks(path):
        records = [_record(line) for line in block.split("\n") if not _NO_RECORD.match(line)]
        if records and not names:
            header = list({name: None for record in records for name in record})
            names = [header[at] for at in columns.positions(header, len(header))]
        if records:
            yield [_strings([record.get(name) for record in records], name) for name in names]


def _record(line: str) -> dict[str, object]:
    try:
        if isinstance(record := _DECODER.decode(line), dict):
            return record
    except (ValueError, RecursionError):
        pass
    raise LogError(f"the line {quoted(line)} is not one whole JSON object. {files.FORMATS}")


def _strings(values: list[object], name: str) -> pa.Array:
    """A field's values as strings or, if any of them is a list, as lists of strings."""
    try:
        if list not in set(map(type, values)):
            return pa.array(values, pa.string())
        return pa.array([v if type(v) is list else [v] for v in values], pa.list_(pa.string()))
    except pa.ArrowTypeError:
        raise LogError(f"{quoted(name)} holds more than numbers, text and their lists.") from None
