"""Feeds a file's batches to one parser for each column, and puts the rows in time order."""

import lzma
import zipfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import reduce
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from . import files
from .cells import CellError, Parser
from .ids import HoldsText, IntegerIds, TextIds
from .log import Column, Log, LogError, quoted
from .numbers import Numbers
from .parquet import MAGIC, ParquetFile
from .text import TextFile
from .times import Times

_DAMAGE = (
    EOFError,
    OSError,
    UnicodeError,
    lzma.LZMAError,
    pa.ArrowException,
    zipfile.BadZipFile,
    zlib.error,
)


class Request(NamedTuple):
    """The arguments of `read_log`."""

    ids: Sequence[Column]
    numbers: Sequence[Column]
    time: Column | None
    separator: str | None
    day_first: bool | None


def read(path: str, request: Request, progress: Callable[[int], object]) -> Log:
    if isinstance(request.ids, str) or isinstance(request.numbers, str) or not request.ids:
        raise ValueError("id_columns and number_columns are lists, with at least one id column.")
    columns = [*request.ids, *request.numbers, *([] if request.time is None else [request.time])]
    try:
        with ExitStack() as stack:
            if files.first_bytes(path).startswith(MAGIC):
                return _collect(ParquetFile(path, columns, stack), request, progress)
            return _collect(TextFile(path, columns, request.separator), request, progress)
    except LogError as error:
        raise LogError(f"{path}: {error}") from None
    except _DAMAGE as error:
        damaged = f"the file is damaged or cut short ({' '.join(str(error).split())})"
        raise LogError(f"{path}: {getattr(error, 'strerror', None) or damaged}.") from error
    finally:
        pa.default_memory_pool().release_unused()


def _collect(
    source: TextFile | ParquetFile, request: Request, progress: Callable[[int], object]
) -> Log:
    text: dict[Column, str | bytes] = {}  # id columns found to hold text, with an example
    while True:
        parsers = _parsers(request, text)
        try:
            kept, skipped = _feed(source, parsers, progress)
            break
        except HoldsText as found:
            text[found.column] = found.example
    if not kept:
        raise LogError(
            f"each of its {skipped:,} rows has an empty cell in the columns asked for."
            if skipped
            else "there are no rows of data."
        )
    columns = [parser.finish() for parser in parsers]
    if request.time is not None:
        order = columns.pop().argsort(kind="stable")
        for at in range(len(columns)):  # one at a time, to hold one extra copy only
            columns[at] = columns[at][order]
    notes = [*source.notes(), *(note for parser in parsers for note in parser.notes)]
    return Log(columns[: len(request.ids)], columns[len(request.ids) :], skipped, notes)


def _parsers(request: Request, text: dict[Column, str | bytes]) -> list[Parser]:
    return [
        *(TextIds(each, text[each]) if each in text else IntegerIds(each) for each in request.ids),
        *(Numbers(each) for each in request.numbers),
        *([] if request.time is None else [Times(request.time, request.day_first)]),
    ]


def _feed(
    source: TextFile | ParquetFile, parsers: list[Parser], progress: Callable[[int], object]
) -> tuple[int, int]:
    """Parse every batch. Returns the numbers of rows kept and skipped."""
    kept = total = 0
    for batch in source.batches():
        columns = [parser.clean(cells) for parser, cells in zip(parsers, batch, strict=True)]
        complete = reduce(pc.and_, [cells.is_valid() for cells in columns])
        for parser, cells in zip(parsers, columns, strict=True):
            try:
                if complete.true_count:
                    parser.add(cells.filter(complete))
            except CellError as error:
                at = pc.index(cells, error.cell).as_py()
                row = f"data row {total + at + 1:,}, " if at >= 0 else ""
                raise LogError(
                    f"{row}{parser.label}: {quoted(error.cell)} {error.problem}"
                ) from None
        kept, total = kept + complete.true_count, total + len(complete)
        progress(len(complete))
    return kept, total - kept
