"""Reads delimited text, whose separator, header and first row follow from its first lines.

Titles above the header, a row of units, blank rows, the repeated header of joined files, and a last
line that is a total or a remark are ignored. A row with too many or too few cells is refused, and
so is a stray quote that would swallow rows.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice, pairwise
from typing import NamedTuple

import pyarrow as pa
import pyarrow.csv as arrow_csv

from . import LogOptions, files
from .cells import NO_VALUE, LogError, quoted
from .columns import NamedColumns, matches

_SPACES = " "  # any run of spaces and tabs
# pyarrow and csv split at one character, so longer separators are replaced by this one.
_UNIT_SEPARATOR = "\x1f"
# Where two fit equally well the first wins: cells hold commas more often than tabs.
_SEPARATORS = ("::", "\t", "\x01", ";", "|", ",")
_SAMPLE_ROWS, _MOST_LINES_ABOVE, _MOST_CELLS = 200, 50, 100_000
# Numbers and dates, in any spelling.
_FIGURE = re.compile(r"[-+]?[.,]?\d[\d\s.,;|:/'TZeE+-]*|.*\d:\d\d.*|\d+[ -][A-Za-z]{3,9}[ -]\d+")
_END = "end"


class _Dialect(NamedTuple):
    """What the first lines of a file say about the rest."""

    separator: str
    width: int  # cells in a row
    header: list[str] | None
    header_line: str | None  # if a line like it further down can only be a repeat
    start: int  # lines before the first row of data
    notes: list[str]  # guesses that a user may want to check


class _Row(NamedTuple):
    line: int
    cells: list[str]


class DelimitedFile:
    """The wanted columns of a file, as strings, a block of lines at a time."""

    def __init__(self, path: str, columns: NamedColumns, options: LogOptions) -> None:
        sample = ""
        for block in files.blocks(path, options, 1 << 16):
            sample += block
            if sample.count("\n") >= _SAMPLE_ROWS or len(sample) > files.LONGEST_LINE:
                break
        self._blocks = partial(files.blocks, path, options)
        self._dialect = _dialect(sample, columns, options.separator, options.list_separator)
        self._delimiter = _delimiter(self._dialect.separator)
        positions = columns.positions(self._dialect.header, self._dialect.width)
        self._keys = [str(at) for at in positions]
        self._inner_lines = 0

    def batches(self, notes: list[str]) -> Iterator[list[pa.Array]]:
        notes += self._dialect.notes
        above = self._dialect.start
        for block, following in pairwise(chain(self._blocks(), [""])):
            *skipped, block = block.split("\n", above)
            above -= len(skipped)
            text = self._tidy("" if above else block)
            table = self._parse(text if following else self._without_footer(text, notes))
            yield [table[key].combine_chunks() for key in self._keys]
        if self._inner_lines:
            notes.append(f"{self._inner_lines:,} line break(s) are inside quoted cells.")

    def _tidy(self, block: str) -> str:
        """The lines, each between two line feeds, without blank rows or repeats of the header."""
        text = "\n" + block.removesuffix("\n") + "\n"
        if self._dialect.header_line:
            text = text.replace(f"\n{self._dialect.header_line}\n", "\n")
        text = _delimited(text, self._dialect.separator)
        blank = rf"[ \t\xa0\x1a{re.escape(self._delimiter)}]*"
        return re.sub(rf"\n(?:{blank}|```\w*)(?=\n)", "", text)

    def _without_footer(self, text: str, notes: list[str]) -> str:
        start = text.rfind("\n", 0, -1) + 1
        line = text[start:-1]
        cells = [cell.strip('" ') for cell in line.split(self._delimiter)]
        ends_a_quoted_cell = line.count('"') % 2
        if not start or ends_a_quoted_cell or not _is_footer(cells, self._dialect.width):
            return text
        notes.append(f"Ignored the last line: {self._shown(line)}.")
        return text[:start]

    def _parse(self, text: str) -> pa.Table:
        width, ragged = self._dialect.width, []

        def refuse(row: arrow_csv.InvalidRow) -> str:
            ragged.append(row)
            return "error"

        # A quote that is never closed swallows all that follows, and so this last row too.
        data = (text + self._delimiter.join([_END] * width)).encode()
        names, types = [str(at) for at in range(width)], dict.fromkeys(self._keys, pa.string())
        reading = arrow_csv.ReadOptions(
            column_names=names, block_size=len(data) + 1, use_threads=False
        )
        parsing = arrow_csv.ParseOptions(
            delimiter=self._delimiter, newlines_in_values=True, invalid_row_handler=refuse
        )
        converting = arrow_csv.ConvertOptions(include_columns=list(types), column_types=types)
        try:
            table = arrow_csv.read_csv(pa.BufferReader(data), reading, parsing, converting)
        except pa.ArrowInvalid:
            if not ragged:
                raise
            raise LogError(self._describe(ragged[0])) from None
        if table[0][-1].as_py() != _END:
            raise LogError('a quote (") opens a cell and is never closed. Close it or remove it.')
        if inner_lines := text.count("\n") - len(table):
            self._refuse_stray_quotes(text)
            self._inner_lines += inner_lines
        return table[:-1]

    def _refuse_stray_quotes(self, text: str) -> None:
        """The lines of a long cell do not look like rows: too few cells, or text for numbers."""
        lines = text.strip("\n").split("\n")
        rows = [line.split(self._delimiter) for line in lines]
        if any(len(row) != self._dialect.width for row in rows):
            return
        has_digits = {
            tuple(bool(re.search(r"\d", row[int(k)])) for k in self._keys) for row in rows
        }
        if len(has_digits) == 1:
            first = next((line for line in lines if line.count('"') % 2), lines[0])
            raise LogError(
                f"a quote in the row {quoted(first)} is closed in a later one, and would swallow "
                "the rows between them. Remove the quotes, or double them inside quoted cells."
            )

    def _shown(self, line: str) -> str:
        return quoted(line.replace(self._delimiter, self._dialect.separator))

    def _describe(self, row: arrow_csv.InvalidRow) -> str:
        line = self._shown(row.text.split("\n")[0])
        if "\n" in row.text and row.text.count('"') % 2:
            return f"a quote in the row {line} is never closed. Close it or remove it."
        return (
            f"the row {line} has {row.actual_columns} cell(s) where the others have "
            f"{row.expected_columns}. Correct or remove it, or quote cells that hold the separator."
        )


def _delimiter(separator: str) -> str:
    """The one character that is between the cells once text is `_delimited`."""
    return separator if len(separator) == 1 and separator.isascii() else _UNIT_SEPARATOR


def _delimited(text: str, separator: str) -> str:
    """`text` with one character between its cells, and no space before an opening quote."""
    if separator == _SPACES:
        text = text.replace("\t", " ")
        while "  " in text:
            text = text.replace("  ", " ")
        return text.replace(" \n", "\n").replace("\n ", "\n").strip(" ")
    mark = _delimiter(separator)
    if mark != separator:
        text = text.replace(separator, mark)
    if ' "' in text:  # quoted cells are matched whole, so that nothing inside one changes
        text = re.sub(rf'(?:^|(?<=[\n{re.escape(mark)}])) *("[^"]*(?:""[^"]*)*")', r"\1", text)
    return text


def _is_footer(cells: list[str], width: int) -> bool:
    """Whether a last row is a total or a remark, where rows of data have `width` cells."""
    if re.fullmatch(r"\(\d+ rows?\)", " ".join(cells)):
        return True
    is_total = re.fullmatch(r"(grand )?totals?:?", cells[0], re.IGNORECASE) is not None
    return width > 1 and (is_total or (len(cells) == 1 and " " in cells[0]))


def _dialect(
    sample: str, columns: NamedColumns, separator: str | None, list_separator: str | None
) -> _Dialect:
    """The dialect that best fits `sample`, among those that have the named columns if any does."""
    lines = sample.split("\n")
    if hint := re.fullmatch(r'"?sep=(.)"?\W*', lines[0], re.IGNORECASE):
        lines[0], separator = "", separator or hint[1]
    splits = {separator: _split(lines, separator)} if separator else _ranked(lines, list_separator)
    if columns.expected:
        for each, rows in splits.items():
            if (at := _named_row(rows, columns.expected)) is not None:
                return _with_header(lines, each, rows, at, [])
    # Words split at spaces too, so without a header's word for it, some column must be figures.
    for each, rows in splits.items():
        if separator or each != _SPACES or _figure_columns(rows, _width(rows)):
            break
    header, notes = _guessed_header(rows, columns.names), []
    if each == _SPACES and not separator:
        notes.append("Spaces were taken to separate the cells.")
    if header is not None:
        notes.append(f"Took {quoted(lines[rows[header].line].strip())} for a header.")
    elif not _figure_columns(rows, _width(rows)):
        notes.append("Took the first row for data. If it is a header, give the column by name.")
    return _with_header(lines, each, rows, header, notes)


def _split(lines: list[str], separator: str) -> list[_Row]:
    """The first rows that are not blank."""
    csv.field_size_limit(max(csv.field_size_limit(), 4 * files.LONGEST_LINE))
    text = _delimited("\n".join(lines), separator).replace("\0", "")
    reader = csv.reader(text.split("\n"), delimiter=_delimiter(separator))
    rows, line = [], 0
    for cells in islice(reader, _SAMPLE_ROWS):
        cells = [cell.strip() for cell in cells[: _MOST_CELLS + 1]]
        if any(cells) and not cells[0].startswith("```"):
            rows.append(_Row(line, cells))
        line = reader.line_num
    if not rows:
        raise LogError("the file is empty.")
    return rows


def _width(rows: list[_Row]) -> int:
    """The commonest number of cells; of equally common ones, the one furthest down."""
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]


def _ranked(lines: list[str], list_separator: str | None) -> dict[str, list[_Row]]:
    """The rows under each separator that splits most of them, best first; then as one column."""

    def evenness(separator: str) -> float:
        rows, width = splits[separator], _width(splits[separator])
        return sum(len(row.cells) == width for row in rows) / len(rows)

    splits = {each: _split(lines, each) for each in (*_SEPARATORS, _SPACES, _UNIT_SEPARATOR)}
    fitting = [each for each in (*_SEPARATORS, _SPACES) if _width(splits[each]) > 1]
    order = sorted(
        fitting, key=lambda each: (each == _SPACES, each == list_separator, -evenness(each))
    )
    if (
        list_separator in order and evenness(list_separator) < 0.9
    ):  # rows as long as the lists in them
        order.remove(list_separator)
    # One column is read as CSV, so that a later row with more cells is refused.
    order.append(_UNIT_SEPARATOR if "," in (*fitting, list_separator) else ",")
    return {each: splits[each] for each in order}


def _named_row(rows: list[_Row], wanted: list[str]) -> int | None:
    """The first row with all the wanted names, preferring a full one to a title or a remark."""
    found = [
        at
        for at, row in enumerate(rows[:_MOST_LINES_ABOVE])
        if all(matches(name, row.cells) for name in wanted)
    ]
    if not found:
        return None
    width = _width(rows)
    full = [at for at in found if sum(map(bool, rows[at].cells)) == width]
    first = next(iter(full or [at for at in found if _fits(rows, at, width)]), None)
    if first is None and len(rows[found[0]].cells) > 1:
        line, cells = rows[found[0]]
        raise LogError(
            f"the header on line {line + 1} has {len(cells)} names and most rows have {width} "
            "cells. Correct the header, or give the columns by number."
        )
    return first


def _fits(rows: list[_Row], at: int, width: int) -> bool:
    """Whether row `at` can name the rows below: they differ by trailing separators at most."""
    shorter = min(len(rows[at].cells), width)
    compared = [rows[at], *(row for row in rows[at:] if len(row.cells) == width)]
    return not any(any(row.cells[shorter:]) for row in compared)


def _figure_columns(rows: list[_Row], width: int) -> list[int]:
    """The columns that hold only numbers or dates, judging by the lower half of `rows`."""
    if rows and _is_footer(rows[-1].cells, width):
        rows = rows[:-1]
    upper, lower = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    # Files that were joined repeat their header.
    words = {tuple(row.cells) for row in upper if not any(map(_FIGURE.fullmatch, row.cells))}
    data = [row.cells for row in lower if len(row.cells) == width and tuple(row.cells) not in words]
    filled = [[cell for cell in cells if cell not in NO_VALUE] for cells in zip(*data, strict=True)]
    return [at for at, cells in enumerate(filled) if cells and all(map(_FIGURE.fullmatch, cells))]


def _is_heading(cells: list[str], figures: list[int]) -> bool:
    """Whether a row has words, and no figure, where the data has figures."""
    filled = [cells[at] for at in figures if at < len(cells) and cells[at] not in NO_VALUE]
    return bool(filled) and not any(map(_FIGURE.fullmatch, filled))


def _guessed_header(rows: list[_Row], wanted: list[str]) -> int | None:
    """The header, where names did not find it: the fullest heading above the data."""
    width = _width(rows)
    figures, headings = _figure_columns(rows, width), []
    for at, row in enumerate(rows[:_MOST_LINES_ABOVE]):
        if len(row.cells) == 1 < width:  # a title
            continue
        if _is_heading(row.cells, figures):
            headings.append(at)
        elif len(row.cells) == width and all(row.cells[column] for column in figures):
            break
    if not headings:
        # With no figures to tell by, a user who gives names expects a header.
        return 0 if wanted and not figures else None
    if width == 1:  # a title looks the same, and comes first
        return headings[-1]
    return max(headings, key=lambda at: sum(map(bool, rows[at].cells)))


def _with_header(
    lines: list[str], separator: str, rows: list[_Row], header: int | None, notes: list[str]
) -> _Dialect:
    if (width := _width(rows)) > _MOST_CELLS:
        raise LogError(f"its rows have over {_MOST_CELLS:,} cells. Put each event on its own line.")
    if header is None:
        first = next(at for at, row in enumerate(rows) if len(row.cells) == width)
    else:
        first, figures = header + 1, _figure_columns(rows[header + 1 :], width)
        # A row of units. One word in one column could as well be an id.
        if len(figures) > 1 and _is_heading(rows[first].cells, figures):
            first += 1
    ignored = [lines[row.line].strip() for at, row in enumerate(rows[:first]) if at != header]
    if ignored:
        notes = [*notes, f"Ignored {len(ignored)} line(s) above the data: {quoted(ignored[0])}."]
    start = rows[first].line if first < len(rows) else rows[-1].line + 1
    if header is None:
        return _Dialect(separator, width, None, None, start, notes)
    line, cells = rows[header]
    named = cells[:width] if _fits(rows, header, width) else None
    could_be_an_id = width == 1 and not _figure_columns(rows, width)
    return _Dialect(separator, width, named, None if could_be_an_id else lines[line], start, notes)
