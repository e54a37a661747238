"""What the parsers of ids, numbers and dates share."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_SPREADSHEET_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!"}
# How databases, spreadsheets and data frames write an empty cell.
NO_TEXT = frozenset({"", "NULL", "null", "\\N", "NaN", "nan", "<NA>"}) | _SPREADSHEET_ERRORS
# These too, where the column is not text. Where it is, they can be ids: NA is Namibia.
NO_VALUE = NO_TEXT | {"NA", "N/A", "n/a", "None", "NaT", "-"}


class CellError(Exception):
    """Raised with a cell, and what follows "the cell ..." in a message. The reader adds its row."""


def without(cells: pa.Array, markers: Collection[str]) -> pa.Array:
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


def first_where(cells: pa.Array, mask: pa.Array | np.ndarray) -> Any:
    """The first cell under `mask`, or None."""
    at = pc.index(pa.array(mask), True).as_py()
    return None if at < 0 else cells[at].as_py()


def refuse(cells: pa.Array, mask: pa.Array | np.ndarray, problem: str) -> None:
    """Raise a CellError for the first cell under `mask`, if there is one."""
    if (cell := first_where(cells, mask)) is not None:
        raise CellError(cell, problem)


def plain_digits(cells: pa.Array) -> pa.Array:
    """`cells` with ASCII in place of full-width digits, no-break spaces and the minus sign."""
    if not pc.string_is_ascii(cells).false_count:
        return cells
    return pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "\N{MINUS SIGN}", "-")
