"""Reads delimited text, a block at a time, as strings."""

import re
from collections.abc import Iterator
from itertools import chain, pairwise

import pyarrow as pa
from pyarrow import csv

from . import files, layout
from .columns import Columns, LogError, quoted

_END = "end"


class TextFile:
    """The chosen columns of a delimited file. `in_lists` is between the ids within a cell."""

    def __init__(
        self, path: str, columns: Columns, separator: str | None, in_lists: str | None
    ) -> None:
        sample = ""
        for block in files.blocks(path, 1 << 16):
            sample += block
            if sample.count("\n") >= layout.SAMPLE_ROWS or len(sample) > files.LONGEST_LINE:
                break
        self._path, self._layout = path, layout.detect(sample, columns, separator, in_lists)
        self._delimiter = layout.delimiter(self._layout.separator)
        self._keys = [str(at) for at in columns.positions(self._layout.header, self._layout.width)]
        self._inner_lines = 0

    def batches(self, notes: list[str]) -> Iterator[list[pa.Array]]:
        notes += self._layout.notes
        above = self._layout.start
        for block, following in pairwise(chain(files.blocks(self._path), [""])):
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
        if self._layout.header_line:
            text = text.replace(f"\n{self._layout.header_line}\n", "\n")
        text = layout.delimited(text, self._layout.separator)
        blank = rf"[ \t\xa0\x1a{re.escape(self._delimiter)}]*"
        return re.sub(rf"\n(?:{blank}|```\w*)(?=\n)", "", text)

    def _without_footer(self, text: str, notes: list[str]) -> str:
        start = text.rfind("\n", 0, -1) + 1
        line = text[start:-1]
        cells = [cell.strip('" ') for cell in line.split(self._delimiter)]
        ends_a_quoted_cell = line.count('"') % 2
        if not start or ends_a_quoted_cell or not layout.is_footer(cells, self._layout.width):
            return text
        notes.append(f"Ignored the last line: {self._shown(line)}.")
        return text[:start]

    def _parse(self, text: str) -> pa.Table:
        width, ragged = self._layout.width, []

        def refuse(row: csv.InvalidRow) -> str:
            ragged.append(row)
            return "error"

        # A quote that is never closed swallows all that follows, and so this last row too.
        data = (text + self._delimiter.join([_END] * width)).encode()
        names, types = [str(at) for at in range(width)], dict.fromkeys(self._keys, pa.string())
        reading = csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False)
        parsing = csv.ParseOptions(
            delimiter=self._delimiter, newlines_in_values=True, invalid_row_handler=refuse
        )
        converting = csv.ConvertOptions(include_columns=list(types), column_types=types)
        try:
            table = csv.read_csv(pa.BufferReader(data), reading, parsing, converting)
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

    def _shown(self, line: str) -> str:
        return quoted(line.replace(self._delimiter, self._layout.separator))

    def _describe(self, row: csv.InvalidRow) -> str:
        line = self._shown(row.text.split("\n")[0])
        if "\n" in row.text and row.text.count('"') % 2:
            return f"a quote in the row {line} is never closed. Close it or remove it."
        return (
            f"the row {line} has {row.actual_columns} cell(s) where the others have "
            f"{row.expected_columns}. Mend or remove it, or quote cells that hold the separator."
        )
