"""Reads each file of a log in batches, parses their columns, and sorts the events by time."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from . import LogOptions, files
from .cells import UNDECODED, CellError, LogError, cleaned, quoted
from .columns import Column, NamedColumns
from .delimited import DelimitedFile
from .ids import HoldsText, IntegerIds, TextIds, flattened
from .values import Values

_PARQUET_MAGIC = b"PAR1"
_CONTROL = re.compile(r"[\x00\x02-\x08\x0e-\x1a]")
_NO_RECORD = re.compile(r"\s*(#|//|```|$)")
_JSON_START = re.compile(r'\s*(\Z|((#|//|```).*\n\s*)*(\[\s*)?\{\s*")')  # or no text at all
_BATCH_ROWS, _BATCH_LISTS = 1 << 18, 1 << 13
# Numbers stay as they are written. Arrow's JSON reader would round an id of 2^63 or more, and
# refuse a field that is a number in one line and a string in the next.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_MOST_NOTES = 5
_Parser = IntegerIds | TextIds | Values


class EventLog(NamedTuple):
    """Columns of equal length, in time order."""

    ids: list[np.ndarray]  # int64, one for each id column
    numbers: list[np.ndarray]  # float64, one for each number column
    skipped: int  # rows dropped because a cell was empty
    notes: list[str]  # choices that the reader made, which a user may want to check


def read_log(
    paths: Sequence[str],
    id_columns: Sequence[Column],
    number_columns: Sequence[Column],
    time_column: Column | None,
    options: LogOptions,
    progress: Callable[[int], object] = lambda events: None,
) -> EventLog:
    """The named columns in time order, without the rows in which one of them is empty.

    A column is a name in the header, or a number counted from 1. The first id column may hold
    lists, each id of which is an event. A LogError is one line that names the file, the cause and
    the fix.
    """
    wanted = [*id_columns, *number_columns, *([] if time_column is None else [time_column])]
    labels = [f"column {each if isinstance(each, int) else quoted(each)}" for each in wanted]
    log, count = _LogFiles(paths, NamedColumns(wanted), options), len(id_columns)
    text: dict[str, str | bytes] = {}  # id columns found to hold text, with an example

    def parser(at: int, label: str) -> _Parser:
        if at >= count:
            return Values(label, at == count + len(number_columns), options.day_first)
        if label in text:
            return TextIds(label, text[label], may_be_lists=options.list_separator is None)
        return IntegerIds(label)

    while True:
        try:
            parsers = [parser(at, label) for at, label in enumerate(labels)]
            columns, skipped, notes = log.read(parsers, progress)
            break
        except HoldsText as found:
            text[found.label] = found.cell
    if time_column is not None:
        order = columns.pop().argsort(kind="stable")
        for at in range(len(columns)):  # one at a time, to hold one extra copy only
            columns[at] = columns[at][order]
    return EventLog(
        columns[:count], [each.astype(float) for each in columns[count:]], skipped, notes
    )


class _LogFiles:
    """The files of a log, one after the other."""

    def __init__(self, paths: Sequence[str], columns: NamedColumns, options: LogOptions) -> None:
        self._columns, self._options = columns, options
        self._name = paths[0] + " ..." * (len(paths) > 1)
        self._files, self._repeats = files.listed(paths)
        if len(self._files) > 1:  # a short file says too little about whether it has a header
            with _naming(largest := max(self._files, key=os.path.getsize)):
                next(_batches(largest, columns, options, []), None)
            columns.expected = columns.names or columns.known

    def read(
        self, parsers: list[_Parser], progress: Callable[[int], object]
    ) -> tuple[list[np.ndarray], int, list[str]]:
        """Each parser's column, the number of rows skipped, and the notes."""
        notes = [f"{path} was given more than once, and is read once." for path in self._repeats]
        kept = total = 0
        for path in self._files:
            above = total
            with _naming(path):
                for batch in _batches(path, self._columns, self._options, notes):
                    rows = self._feed(batch, parsers, total - above)
                    kept += int(np.count_nonzero(np.bincount(rows)))
                    total += len(batch[0])
                    progress(len(rows))
        with _naming(self._name):
            if not kept:
                empty = f"each of its {total:,} rows has an empty cell in the columns asked for."
                raise LogError(empty if total else "there are no rows of data.")
            columns = [parser.finish() for parser in parsers]
        notes = list(dict.fromkeys(notes))
        if (count := len(self._files)) > 1:
            notes[_MOST_NOTES:] = ["There are more such notes."] * (len(notes) > _MOST_NOTES)
            notes.insert(0, f"Read {count:,} files, from {self._files[0]} to {self._files[-1]}.")
        return columns, total - kept, notes + [n for each in parsers for n in each.notes]

    def _feed(self, batch: list[pa.Array], parsers: list[_Parser], above: int) -> np.ndarray:
        """Parse the events that have no empty cell. Returns the row of each in the batch."""
        ids, rows = flattened(batch[0], self._options.list_separator)
        batch = [ids, *(cells if ids is batch[0] else cells.take(rows) for cells in batch[1:])]
        batch = [cleaned(cells, each.empty) for each, cells in zip(parsers, batch, strict=True)]
        complete = reduce(pc.and_, [cells.is_valid() for cells in batch])
        for parser, cells in zip(parsers, batch if complete.true_count else (), strict=False):
            try:
                parser.add(cells.filter(complete))
            except CellError as error:
                at = [*cells.to_pylist(), error.cell].index(error.cell)
                row = f"data row {above + rows[at] + 1:,}, " if at < len(rows) else ""
                raise LogError(f"{row}{parser.label}: {error}") from None
        return rows[np.array(complete)]


@contextmanager
def _naming(path: str) -> Iterator[None]:
    """Turns whatever goes wrong in reading `path` into a LogError that starts with it."""
    try:
        yield
    except LogError as error:
        raise LogError(f"{path}: {error}") from None
    except UnicodeError as error:
        raise LogError(f"{path}: it cannot be decoded ({error}). Check --encoding.") from error
    except (OSError, pa.ArrowException) as error:
        damaged = f"the file is damaged or cut short ({' '.join(str(error).split())})"
        raise LogError(f"{path}: {getattr(error, 'strerror', None) or damaged}.") from error
    finally:
        pa.default_memory_pool().release_unused()


def _batches(
    path: str, columns: NamedColumns, options: LogOptions, notes: list[str]
) -> Iterator[list[pa.Array]]:
    """The wanted columns of one file, for some rows at a time. Its start tells its format."""
    with open(path, "rb") as file:  # a name such as .parquet.gz often speaks of the pages inside
        is_plain_parquet = file.read(4) == _PARQUET_MAGIC
    with open(path, "rb") if is_plain_parquet else files.open_bytes(path, options) as stream:
        is_parquet = stream.read(4) == _PARQUET_MAGIC
    if not is_parquet and not _JSON_START.match(_text_start(path, options)):
        return DelimitedFile(path, columns, options).batches(notes)
    if options.separator is not None:
        notes.append("--separator does not apply to Parquet or JSON Lines.")
    return (_parquet_batches if is_parquet else _json_batches)(path, columns, options)


def _text_start(path: str, options: LogOptions) -> str:
    """The first lines. Refuses a binary file, whose bytes could pass for ids."""
    start = next(files.blocks(path, options, 4096), "")
    has_signature = UNDECODED in start[:32] and _CONTROL.search(start[:32])
    if has_signature or len(_CONTROL.findall(start[:4096])) > max(len(start[:4096]) // 16, 1):
        raise LogError(files.NOT_TEXT)
    return start


def _parquet_batches(
    path: str, columns: NamedColumns, options: LogOptions
) -> Iterator[list[pa.Array]]:
    with pa.OSFile(path) as source, tempfile.TemporaryFile() as unpacked:
        if packed := source.read(4) != _PARQUET_MAGIC:  # and Parquet is read by seeking
            with files.open_bytes(path, options) as stream:
                shutil.copyfileobj(stream, unpacked)
        file = parquet.ParquetFile(unpacked if packed else source, pre_buffer=False)
        header = file.schema_arrow.names
        names = [header[at] for at in columns.positions(header, len(header))]
        if repeated := [name for name in names if header.count(name) > 1]:
            raise LogError(f"several columns are named {quoted(repeated[0])}. Rename one.")
        rows = _BATCH_LISTS if file.schema_arrow.field(names[0]).type.num_fields else _BATCH_ROWS
        for batch in file.iter_batches(rows, columns=sorted(set(names)), use_threads=False):
            yield [batch[name] for name in names]


def _json_batches(
    path: str, columns: NamedColumns, options: LogOptions
) -> Iterator[list[pa.Array]]:
    names: list[str] = []
    for block in files.blocks(path, options):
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
