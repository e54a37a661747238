"""Parses numbers, written with a decimal point or a decimal comma."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .cells import CellError, Parser, Readings, cast, first_not_matching, first_where, plain_digits
from .log import Column, LogError, quoted

# For each decimal mark, what may stand between thousands.
_THOUSANDS = {".": "[, ']", ",": "[. ']"}
_NOT_A_NUMBER = "is not a finite number. Mend the cell, or empty it."


def _pattern(mark: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}({_THOUSANDS[mark]}\d{{3}})+)"
    return rf"[-+]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"


def is_number(cells: pa.Array) -> bool:
    """Whether all of these strings are numbers, under one convention or the other."""
    return first_not_matching(plain_digits(cells), "|".join(map(_pattern, _THOUSANDS))) is None


class Numbers(Parser):
    """Finite float64 values. With `exact`, int64 while all are integers, to keep nanoseconds."""

    def __init__(self, column: Column, exact: bool = False) -> None:
        super().__init__(column)
        self._exact = exact
        self._readings = Readings(_THOUSANDS)
        self._with_comma: str | None = None

    def add(self, cells: pa.Array) -> None:
        if (values := self._unambiguous(cells)) is not None:
            self._readings.add(lambda mark: values)
            return
        cells = plain_digits(cells)
        self._with_comma = self._with_comma or first_where(cells, pc.match_substring(cells, ","))
        self._readings.add(lambda mark: _parse(cells, mark))

    def finish(self) -> np.ndarray:
        values, *others = self._readings.finish()
        if others and self._with_comma:
            raise LogError(
                f"in {self.label}, the comma of {quoted(self._with_comma)} could mark decimals or "
                "thousands. Save the numbers with a decimal point and no thousands separator."
            )
        return values

    def _unambiguous(self, cells: pa.Array) -> np.ndarray | None:
        """The values, unless they are strings that may have a mark in them."""
        if pa.types.is_string(cells.type):
            values = cast(cells, pa.int64())
        elif pa.types.is_integer(cells.type) or pa.types.is_boolean(cells.type):
            values = np.array(cells)
        elif pa.types.is_floating(cells.type):
            return _finite(np.array(cells, np.float64), cells)
        else:
            raise self.wrong_type(cells, "numbers")
        return values if self._exact or values is None else values.astype(np.float64)


def _parse(cells: pa.Array, mark: str) -> np.ndarray:
    values = cast(cells, pa.float64()) if mark == "." else None
    if values is None:
        if (cell := first_not_matching(cells, _pattern(mark))) is not None:
            raise CellError(cell, _NOT_A_NUMBER)
        plain = pc.replace_substring_regex(cells, _THOUSANDS[mark], "")
        values = np.array(pc.replace_substring(plain, mark, ".").cast(pa.float64()))
    return _finite(values, cells)


def _finite(values: np.ndarray, cells: pa.Array) -> np.ndarray:
    if not (finite := np.isfinite(values)).all():
        raise CellError(cells[finite.argmin()].as_py(), _NOT_A_NUMBER)
    return values
