"""Cleans cells for the parsers of ids, numbers and dates, and words what is wrong with one."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..console import CommandError

_SPREADSHEET_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!"}
# How databases, spreadsheets and data frames write an empty cell.
NO_TEXT = frozenset({"", "NULL", "null", "\\N", "NaN", "nan", "<NA>"}) | _SPREADSHEET_ERRORS
# These too, where the column is not text. Where it is, they can be ids: NA is Namibia.
NO_VALUE = NO_TEXT | {"NA", "N/A", "n/a", "None", "NaT", "-"}
# Stands for bytes that are not in the encoding. Unicode leaves it to programs, so no log has it.
UNDECODED = "\ufdd0"


class LogError(CommandError, ValueError):
    """A log cannot be read, or could be read in more than one way."""


class CellError(Exception):
    """A cell that cannot be parsed. The reader adds its row and its column."""

    def __init__(self, cell: object, problem: str) -> None:
        super().__init__(f"{quoted(cell)} {problem}")
        self.cell = cell


def quoted(cell: object, limit: int = 60) -> str:
    """A cell or a line, short enough for a message."""
    text = str(cell).replace(UNDECODED, "?")
    short = repr(text if len(text) <= limit else text[: limit - 3] + "...")
    return short + " (not decoded: give --encoding, such as cp1252)" * (UNDECODED in str(cell))


def cleaned(cells: pa.Array, markers: Collection[str]) -> pa.Array:
    """Trimmed `cells` in one of the few types that the parsers know, null for `markers` and NaN."""
    cells = getattr(cells, "storage", cells)  # of an extension type, such as UUIDs
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    kind = "nested" if pa.types.is_nested(cells.type) else str(cells.type)
    if pa.types.is_floating(cells.type):
        empty = pc.is_nan(cells)
    elif any(name in kind for name in ("string", "decimal", "null")):
        cells = pc.utf8_trim(cells.cast(pa.string()), " \t\n\0\xa0\u202f\u200b\u3000")
        empty = pc.is_in(cells, pa.array(list(markers)))
    else:
        return cells.cast(pa.binary()) if "binary" in kind else cells
    return pc.if_else(empty, None, cells) if empty.true_count else cells


def cast(cells: pa.Array, *types: pa.DataType) -> np.ndarray | None:
    """`cells` as the first of `types` to which all of them convert, or None."""
    for type_ in types:
        try:
            cells[:16].cast(type_)  # a failing cast is slow: it words an error for each cell
            return np.array(cells.cast(type_))  # a copy, so that Arrow's pool stays small
        except pa.ArrowInvalid:
            continue
    return None


def refuse(cells: pa.Array, mask: pa.Array | np.ndarray, problem: str) -> None:
    """Raise a CellError for the first cell under `mask`, if there is one."""
    if (at := pc.index(pa.array(mask), True).as_py()) >= 0:
        raise CellError(cells[at].as_py(), problem)


def plain_digits(cells: pa.Array) -> pa.Array:
    """`cells` with ASCII in place of full-width digits, no-break spaces and the minus sign."""
    if not pc.string_is_ascii(cells).false_count:
        return cells
    return pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "\N{MINUS SIGN}", "-")
