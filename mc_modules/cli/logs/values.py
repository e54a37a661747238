"""Parses numbers and dates under each convention that fits them all, and refuses to guess."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import dates
from .cells import NO_VALUE, CellError, cast, first_where, plain_digits, refuse
from .columns import LogError, quoted

# For each decimal mark, what may stand between thousands.
_THOUSANDS = {".": "[, ']", ",": "[. ']"}
_NOT_A_NUMBER = "is not a finite number. Mend the cell, or empty it."


class Values:
    """A column of numbers. If `is_time`, its first cell can make it dates, read as microseconds."""

    empty = NO_VALUE

    def __init__(self, label: str, is_time: bool, day_first: bool | None) -> None:
        self.label, self._is_time, self._day_first = label, is_time, day_first
        self.notes: list[str] = []
        self._readings: dict[str, list[np.ndarray]] = {}  # by decimal mark, or by order of a date
        self._ruled_out: list[CellError] = []
        self._date: str | None = None  # the first cell, if it is one
        self._with_comma: str | None = None

    def add(self, cells: pa.Array) -> None:
        if not self._readings and self._is_time and not _is_number(cells[:1]):
            self._date = str(np.array(cells[:1])[0])
            self._readings = {o: [] for o in dates.orders(self._date, self._day_first, self.notes)}
        self._readings = self._readings or {mark: [] for mark in _THOUSANDS}
        read = dates.reader(cells) if self._date else self._reader(cells)
        for convention in list(self._readings):
            try:
                self._readings[convention].append(read(convention))
            except CellError as error:
                del self._readings[convention]
                self._ruled_out.append(error)
        if not self._readings:
            first, (last, problem) = self._ruled_out[0].args[0], self._ruled_out[-1].args
            at_odds = f"and {quoted(first)} do not fit one format. Mend one of them."
            raise CellError(last, problem if first == last else at_odds)

    def finish(self) -> np.ndarray:
        chunks, *others = self._readings.values()
        others = [each for each in others if not all(map(np.array_equal, chunks, each))]
        values, self._readings = np.concatenate(chunks), {}
        if others and self._with_comma:
            raise LogError(
                f"in {self.label}, the comma of {quoted(self._with_comma)} could mark decimals or "
                "thousands. Save the numbers with a decimal point and no thousands separator."
            )
        for other in others if self._date else ():
            if (
                np.concatenate(other).argsort(kind="stable") != values.argsort(kind="stable")
            ).any():
                raise LogError(
                    f"in {self.label}, dates like {quoted(self._date)} can be read in several "
                    "orders. Write them as 2024-01-31, or give --day-first or --month-first."
                )
        return values

    def _reader(self, cells: pa.Array) -> Callable[[str], np.ndarray]:
        """Gives the numbers under a decimal mark. Integers stay int64, to keep nanoseconds."""
        if pa.types.is_string(cells.type):
            if (values := cast(cells, pa.int64())) is None:
                plain = plain_digits(cells)
                commas = pc.match_substring(plain, ",")
                self._with_comma = self._with_comma or first_where(plain, commas)
                return lambda mark: _parse(plain, mark)
        elif (values := np.array(cells)).dtype.kind not in "biuf":
            if not (pa.types.is_time(cells.type) or pa.types.is_duration(cells.type)):
                raise CellError(cells[0].as_py(), _NOT_A_NUMBER)
            values = np.array(cells.view(f"int{cells.type.bit_width}"))
        refuse(cells, ~np.isfinite(values), _NOT_A_NUMBER)
        return lambda mark: values


def _fits(cells: pa.Array, mark: str) -> pa.Array:
    whole = rf"(\d+|[1-9]\d{{0,2}}({_THOUSANDS[mark]}\d{{3}})+)"
    number = rf"^[-+]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"
    return pc.match_substring_regex(cells, number)


def _is_number(cell: pa.Array) -> bool:
    if not pa.types.is_string(cell.type):
        return not (pa.types.is_timestamp(cell.type) or pa.types.is_date(cell.type))
    return any(_fits(plain_digits(cell), mark).true_count for mark in _THOUSANDS)


def _parse(cells: pa.Array, mark: str) -> np.ndarray:
    if mark != "." or (values := cast(cells, pa.float64())) is None:
        refuse(cells, pc.invert(_fits(cells, mark)), _NOT_A_NUMBER)
        plain = pc.replace_substring_regex(cells, _THOUSANDS[mark], "")
        values = np.array(pc.replace_substring(plain, mark, ".").cast(pa.float64()))
    refuse(cells, ~np.isfinite(values), _NOT_A_NUMBER)
    return values
