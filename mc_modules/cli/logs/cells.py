"""What the parsers of ids, numbers and times share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .log import Column, LogError, quoted

_SPREADSHEET_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!"}
# How databases, spreadsheets and data frames write an empty cell.
NO_TEXT = frozenset({"", "NULL", "null", "\\N", "NaN", "nan", "<NA>"}) | _SPREADSHEET_ERRORS
# These too, where the column is not text. Where it is, they can be ids: NA is Namibia.
NO_VALUE = NO_TEXT | {"NA", "N/A", "n/a", "None", "NaT", "-"}


class CellError(Exception):
    """A cell cannot be parsed; `problem` goes on from "the cell ...". The reader finds its row."""

    def __init__(self, cell: Any, problem: str) -> None:
        super().__init__(problem)
        self.cell, self.problem = cell, problem


class Parser(ABC):
    """Collects one column, batch by batch."""

    def __init__(self, column: Column) -> None:
        self.label = f"column {column if isinstance(column, int) else quoted(column)}"
        self.notes: list[str] = []

    def clean(self, cells: pa.Array) -> pa.Array:
        """`cells` without spaces around them, and null where they are empty."""
        return without(cells, NO_VALUE)

    @abstractmethod
    def add(self, cells: pa.Array) -> None:
        """Take the next cells, which are clean and not null."""

    @abstractmethod
    def finish(self) -> np.ndarray:
        """All the values. There was at least one."""

    def wrong_type(self, cells: pa.Array, expected: str) -> LogError:
        return LogError(f"{self.label} holds {cells.type}, not {expected}. Name another column.")


class Readings:
    """The values of a column under each convention that has fitted all its cells so far."""

    def __init__(self, conventions: Collection[str]) -> None:
        self._chunks: dict[str, list[np.ndarray]] = {each: [] for each in conventions}
        self._ruled_out: list[CellError] = []

    def add(self, read: Callable[[str], np.ndarray]) -> None:
        for convention in list(self._chunks):
            try:
                self._chunks[convention].append(read(convention))
            except CellError as error:
                del self._chunks[convention]
                self._ruled_out.append(error)
        if not self._chunks:
            first, last = self._ruled_out[0], self._ruled_out[-1]
            if first.cell == last.cell:
                raise last
            # Two cells are at odds, or one of them is simply wrong.
            raise CellError(
                last.cell, f"and {quoted(first.cell)} do not fit one format. Mend one of them."
            )

    def finish(self) -> list[np.ndarray]:
        """The readings that differ, in the order of their conventions."""
        first, *others = self._chunks.values()
        self._chunks = {}
        different = [each for each in others if not all(map(np.array_equal, first, each))]
        return [np.concatenate(chunks) for chunks in (first, *different)]


def without(cells: pa.Array, markers: Collection[str]) -> pa.Array:
    """Trimmed `cells`, with null in place of `markers` and NaN."""
    if pa.types.is_floating(cells.type):
        empty = pc.is_nan(cells)
    elif pa.types.is_string(cells.type):
        cells = pc.utf8_trim(cells, " \t\n\0\xa0\u202f\u200b\u3000")
        empty = pc.is_in(cells, pa.array(list(markers)))
    else:
        return cells
    return pc.if_else(empty, None, cells) if pc.any(empty).as_py() else cells


def cast(cells: pa.Array, type_: pa.DataType) -> np.ndarray | None:
    """`cells` as `type_`, or None if one of them does not convert."""
    try:
        cells[:16].cast(type_)  # a failing cast is slow: it words an error for each cell
        return np.array(cells.cast(type_))  # a copy, so that Arrow's pool stays small
    except pa.ArrowInvalid:
        return None


def first_where(cells: pa.Array, mask: pa.Array) -> Any:
    """The first cell under `mask`, or None."""
    at = pc.index(mask, True).as_py()
    return None if at < 0 else cells[at].as_py()


def first_not_matching(cells: pa.Array, pattern: str) -> str | None:
    return first_where(cells, pc.invert(pc.match_substring_regex(cells, f"^(?:{pattern})$")))


def plain_digits(cells: pa.Array) -> pa.Array:
    """`cells` with ASCII in place of full-width digits, no-break spaces and the minus sign."""
    if pc.all(pc.string_is_ascii(cells)).as_py():
        return cells
    return pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "\N{MINUS SIGN}", "-")
