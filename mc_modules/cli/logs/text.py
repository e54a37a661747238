"""Reads delimited text, a block at a time, as strings."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import IO

import pyarrow as pa
from pyarrow import csv

from . import files, layout, names
from .log import Column, LogError, quoted

BLOCK_CHARACTERS = 4 << 20
_SAMPLE_LINES = 200
_MOST_LINES_IN_A_CELL = 1000
_END = "end"


class TextFile:
    """The chosen columns of a delimited file."""

    def __init__(self, path: str, columns: Sequence[Column], separator: str | None) -> None:
        with files.open_text(path) as stream:
            lines = [files.repaired(line) for line in islice(stream, _SAMPLE_LINES)]
        self._path, self._layout = path, layout.detect(lines, columns, separator)
        self._delimiter = layout.delimiter(self._layout.separator)
        header, width = self._layout.header, self._layout.width
        self._keys = [str(names.position(column, header, width)) for column in columns]
        self._inner_lines = 0
        self._footer: str | None = None

    def batches(self) -> Iterator[list[pa.Array]]:
        self._inner_lines = 0
        with files.open_text(self._path) as stream:
            for _ in range(self._layout.start):
                stream.readline()
            following = _read_block(stream)
            while block := following:
                text, following = self._tidy(block), _read_block(stream)
                table = self._parse(text if following else self._without_footer(text))
                yield [table[key].combine_chunks() for key in self._keys]

    def notes(self) -> list[str]:
        notes = list(self._layout.notes)
        if self._inner_lines:
            notes.append(f"{self._inner_lines:,} line break(s) are inside quoted cells.")
        if self._footer:
            notes.append(f"Ignored the last line: {quoted(self._footer)}.")
        return notes

    def _tidy(self, block: str) -> str:
        """The lines, each between two line feeds, without blank rows or repeats of the header."""
        text = "\n" + files.repaired(block).removesuffix("\n") + "\n"
        if self._layout.header_line:
            text = text.replace("\n" + self._layout.header_line, "\n")
        text = layout.delimited(text, self._layout.separator)
        blank = rf"[ \t\xa0\x1a{re.escape(self._delimiter)}]*"
        return re.sub(rf"\n(?:{blank}|```\w*)(?=\n)", "", text)

    def _without_footer(self, text: str) -> str:
        start = text.rfind("\n", 0, -1) + 1
        line = text[start:-1]
        cells = [cell.strip('" ') for cell in line.split(self._delimiter)]
        ends_a_quoted_cell = line.count('"') % 2
        if not start or ends_a_quoted_cell or not layout.is_footer(cells, self._layout.width):
            return text
        self._footer = line.replace(self._delimiter, self._layout.separator)
        return text[:start]

    def _parse(self, text: str) -> pa.Table:
        width, ragged = self._layout.width, []

        def refuse(row: csv.InvalidRow) -> str:
            ragged.append(row)
            return "error"

        # A quote that is never closed swallows all that follows, and so this last row too.
        data = (text + self._delimiter.join([_END] * width)).encode()
        try:
            table = csv.read_csv(
                pa.BufferReader(data),
                csv.ReadOptions(
                    column_names=[str(at) for at in range(width)],
                    block_size=len(data) + 1,
                    use_threads=False,
                ),
                csv.ParseOptions(
                    delimiter=self._delimiter, newlines_in_values=True, invalid_row_handler=refuse
                ),
                csv.ConvertOptions(
                    include_columns=sorted(set(self._keys)),
                    column_types=dict.fromkeys(self._keys, pa.string()),
                ),
            )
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
        if any(len(row) != self._layout.width for row in rows):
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

    def _describe(self, row: csv.InvalidRow) -> str:
        line = quoted(row.text.split("\n")[0].replace(self._delimiter, self._layout.separator))
        if "\n" in row.text and row.text.count('"') % 2:
            return f"a quote in the row {line} is never closed. Close it or remove it."
        return (
            f"the row {line} has {row.actual_columns} cell(s) where the others have "
            f"{row.expected_columns}. Mend or remove it, or quote cells that hold the separator."
        )


def _read_block(stream: IO[str]) -> str:
    """Whole lines, ending outside a quoted cell."""
    parts = [stream.read(BLOCK_CHARACTERS) + stream.readline()]
    quotes = parts[0].count('"')
    while quotes % 2 and len(parts) < _MOST_LINES_IN_A_CELL and (line := stream.readline()):
        parts.append(line)
        quotes += line.count('"')
    return "".join(parts)
