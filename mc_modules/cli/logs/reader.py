"""Feeds a log's batches to one parser for each column, and puts the events in time order."""

import lzma
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import starmap
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import files, lists, records
from .cells import CellError, without
from .columns import Column, Columns, LogError, quoted
from .ids import HoldsText, IntegerIds, TextIds
from .text import TextFile
from .values import Values

_DAMAGE = (EOFError, OSError, UnicodeError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)
_MOST_NOTES = 5
_Parser = IntegerIds | TextIds | Values


class Log(NamedTuple):
    """Columns of equal length, in time order."""

    ids: list[np.ndarray]  # int64, one for each id column
    numbers: list[np.ndarray]  # float64, one for each number column
    skipped: int  # rows dropped because a cell was empty
    notes: list[str]  # choices that the reader made, which a user may want to check


def read_log(
    paths: str | os.PathLike[str] | list[str],
    id_columns: Sequence[Column],
    number_columns: Sequence[Column] = (),
    time_column: Column | None = None,
    *,
    separator: str | None = None,
    list_separator: str | None = None,
    day_first: bool | None = None,
    progress: Callable[[int], object] = lambda events: None,
) -> Log:
    """The named columns in time order, without the rows in which one of them is empty.

    A column is a name in the header, or a number counted from 1. The first id column may hold
    lists, each id of which is an event: `list_separator` splits text, and "" keeps cells whole.
    A LogError is one line that names the file, the cause and the fix.
    """
    names = [os.fspath(each) for each in (paths if isinstance(paths, list) else [paths])]
    wanted = [*id_columns, *number_columns, *([] if time_column is None else [time_column])]
    labels = [f"column {each if isinstance(each, int) else quoted(each)}" for each in wanted]
    source, count = _Source(names, Columns(wanted), separator, list_separator), len(id_columns)
    text: dict[str, str | bytes] = {}  # id columns found to hold text, with an example

    def parser(at: int, label: str) -> _Parser:
        if at >= count:
            return Values(label, at == count + len(number_columns), day_first)
        return (
            TextIds(label, text[label], list_separator is None)
            if label in text
            else IntegerIds(label)
        )

    while True:
        try:
            columns, skipped, notes = source.read([*starmap(parser, enumerate(labels))], progress)
            break
        except HoldsText as found:
            text[found.args[0]] = found.args[1]
    if time_column is not None:
        order = columns.pop().argsort(kind="stable")
        for at in range(len(columns)):  # one at a time, to hold one extra copy only
            columns[at] = columns[at][order]
    return Log(columns[:count], [each.astype(float) for each in columns[count:]], skipped, notes)


class _Source:
    """The files of a log, one after the other."""

    def __init__(
        self, paths: list[str], columns: Columns, separator: str | None, in_lists: str | None
    ) -> None:
        self._columns, self._separator, self._in_lists = columns, separator, in_lists
        self._name = paths[0] + " ..." * (len(paths) > 1)
        self._parts, self._repeats = files.listed(paths)
        if len(self._parts) > 1:  # a short part says too little about whether it has a header
            with _naming(largest := max(self._parts, key=os.path.getsize)):
                next(self._batches(largest, []), None)
            columns.expected = columns.names or columns.known

    def read(
        self, parsers: list[_Parser], progress: Callable[[int], object]
    ) -> tuple[list[np.ndarray], int, list[str]]:
        """Each parser's column, the number of rows skipped, and the notes."""
        notes = [f"{path} was given more than once, and is read once." for path in self._repeats]
        kept = total = 0
        for part in self._parts:
            above = total
            with _naming(part):
                for batch in self._batches(part, notes):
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
        if (count := len(self._parts)) > 1:
            notes[_MOST_NOTES:] = ["There are more such notes."] * (len(notes) > _MOST_NOTES)
            notes.insert(0, f"Read {count:,} files, from {self._parts[0]} to {self._parts[-1]}.")
        return columns, total - kept, notes + [n for each in parsers for n in each.notes]

    def _batches(self, path: str, notes: list[str]) -> Iterator[list[pa.Array]]:
        with files.open_bytes(path) as stream:
            is_parquet = stream.read(4) == records.PARQUET_MAGIC
        if not is_parquet and not records.JSON_START.match(next(files.blocks(path, 4096), "")):
            return TextFile(path, self._columns, self._separator, self._in_lists).batches(notes)
        if self._separator is not None:
            notes.append("--separator does not apply to Parquet or JSON Lines.")
        batches = records.parquet_batches if is_parquet else records.json_batches
        return batches(path, self._columns)

    def _feed(self, batch: list[pa.Array], parsers: list[_Parser], above: int) -> np.ndarray:
        """Parse the events that have no empty cell. Returns the row of each in the batch."""
        ids, rows = lists.flattened(batch[0], self._in_lists)
        batch = [ids, *(cells if ids is batch[0] else cells.take(rows) for cells in batch[1:])]
        batch = [without(cells, each.empty) for each, cells in zip(parsers, batch, strict=True)]
        complete = reduce(pc.and_, [cells.is_valid() for cells in batch])
        for parser, cells in zip(parsers, batch if complete.true_count else (), strict=False):
            try:
                parser.add(cells.filter(complete))
            except CellError as error:
                cell, problem = error.args
                at = [*cells.to_pylist(), cell].index(cell)
                row = f"data row {above + rows[at] + 1:,}, " if at < len(rows) else ""
                raise LogError(f"{row}{parser.label}: {quoted(cell)} {problem}") from None
        return rows[np.array(complete)]


@contextmanager
def _naming(path: str) -> Iterator[None]:
    """Turns whatever goes wrong in reading `path` into a LogError that starts with it."""
    try:
        yield
    except LogError as error:
        raise LogError(f"{path}: {error}") from None
    except (*_DAMAGE, pa.ArrowException) as error:
        damaged = f"the file is damaged or cut short ({' '.join(str(error).split())})"
        raise LogError(f"{path}: {getattr(error, 'strerror', None) or damaged}.") from error
    finally:
        pa.default_memory_pool().release_unused()
