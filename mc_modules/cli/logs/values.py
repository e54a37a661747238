"""Parses numbers and dates under each convention that fits them all, and refuses to guess."""

import re
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache

import dateutil.parser  # type: ignore[import-untyped]
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .cells import NO_VALUE, CellError, LogError, cast, plain_digits, quoted, refuse

# For each decimal mark, what may stand between thousands.
_THOUSANDS = {".": "[, ']", ",": "[. ']"}
_NOT_A_NUMBER = "is not a finite number. Correct the cell, or empty it."
_NOT_A_TIME = "is not a date that can be read. Write times as 2024-01-31 13:45:00, or as numbers."
# Hours ahead of UTC. Where a name has several meanings, any of them orders one zone's log alike.
_ZONES = {
    **{"": 0, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "MSK": 3, "IST": 5.5},
    **{"SGT": 8, "HKT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11},
    **{"EDT": -4, "EST": -5, "CDT": -5, "CST": -6, "MDT": -6, "MST": -7, "PDT": -7, "PST": -8},
}
_CLOCK = (
    r"^(?P<date>.*?\d.*?)(?:[T:_, ]+(?P<hour>\d\d?)[:.](?P<minute>\d\d)"
    r"(?:[:.](?P<second>\d\d(?:[.,]\d+)?))?(?: ?(?P<half>[AaPp])\.?[Mm]\.?)?"
    r"(?P<zone>[ A-Z+-].*)?)?$"
)
_COMPACT_CLOCK = r"^(\d{8})[T _-](\d\d)(\d\d)(\d\d)"
_NO_YEAR = datetime(2, 1, 1)
_WORDS = dateutil.parser.parserinfo()

# Gives a batch's values under one convention, or raises a CellError that rules it out.
_Reader = Callable[[str], np.ndarray]


class Values:
    """A column of numbers. If `is_time`, its first cell can make it dates, read as microseconds.

    A convention is a decimal mark, or what comes first in a date: "day", "month" or "year".
    """

    empty = NO_VALUE

    def __init__(self, label: str, is_time: bool, day_first: bool | None) -> None:
        self.label, self._is_time, self._day_first = label, is_time, day_first
        self.notes: list[str] = []
        self._readings: dict[str, list[np.ndarray]] = {}  # by convention
        self._ruled_out: list[CellError] = []
        self._date: str | None = None  # the first cell, if it is one
        self._with_comma: str | None = None

    def add(self, cells: pa.Array) -> None:
        if not self._readings:
            self._readings = {convention: [] for convention in self._conventions(cells[:1])}
        read = _date_reader(cells) if self._date else self._number_reader(cells)
        for convention in list(self._readings):
            try:
                self._readings[convention].append(read(convention))
            except CellError as error:
                del self._readings[convention]
                self._ruled_out.append(error)
        if not self._readings:
            first, last = self._ruled_out[0], self._ruled_out[-1]
            at_odds = f"and {quoted(first.cell)} do not fit one format. Correct one of them."
            raise last if first.cell == last.cell else CellError(last.cell, at_odds)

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
            order = np.concatenate(other).argsort(kind="stable")
            if (order != values.argsort(kind="stable")).any():
                raise LogError(
                    f"in {self.label}, dates like {quoted(self._date)} can be read in several "
                    "orders. Write them as 2024-01-31, or give --day-first or --month-first."
                )
        return values

    def _conventions(self, first: pa.Array) -> list[str]:
        """Those to try on a column that starts with this cell."""
        if not self._is_time or _is_number(first):
            return list(_THOUSANDS)
        self._date = str(np.array(first)[0])
        if self._day_first is not None:
            return ["day" if self._day_first else "month"]
        # 24-01-31 often has its year first. With slashes or dots that is rare, and gets a note.
        if short := re.match(r"\d\d([-/.])\d\d\1\d\d(?!\d)", self._date):
            if short[1] == "-":
                return ["day", "month", "year"]
            self.notes.append(f"Took the year to come last in {quoted(short[0])}.")
        return ["day", "month"]

    def _number_reader(self, cells: pa.Array) -> _Reader:
        """Integers stay int64, to keep nanoseconds."""
        if pa.types.is_string(cells.type):
            if (values := cast(cells, pa.int64())) is None:
                plain = plain_digits(cells)
                if not self._with_comma and (found := plain.filter(pc.match_substring(plain, ","))):
                    self._with_comma = found[0].as_py()
                return lambda mark: _numbers(plain, mark)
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


def _numbers(cells: pa.Array, mark: str) -> np.ndarray:
    if mark != "." or (values := cast(cells, pa.float64())) is None:
        refuse(cells, pc.invert(_fits(cells, mark)), _NOT_A_NUMBER)
        plain = pc.replace_substring_regex(cells, _THOUSANDS[mark], "")
        values = np.array(pc.replace_substring(plain, mark, ".").cast(pa.float64()))
    refuse(cells, ~np.isfinite(values), _NOT_A_NUMBER)
    return values


def _date_reader(cells: pa.Array) -> _Reader:
    """Microseconds since 1970. A date without a zone is taken as UTC."""
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        iso: np.ndarray | None = np.array(cells.cast(pa.timestamp("us"), safe=False))
    else:
        cells = cells.cast(pa.string())
        iso = cast(cells, pa.timestamp("us"), pa.timestamp("us", "UTC"))
    if iso is not None:
        return lambda first: iso.view(np.int64)
    # dateutil is too slow for every cell. So the clock is taken out, and it parses each day once.
    plain = pc.replace_substring_regex(plain_digits(cells), _COMPACT_CLOCK, r"\1T\2:\3:\4")
    parts = pc.extract_regex(plain, _CLOCK)
    refuse(cells, parts.is_null(), _NOT_A_TIME)
    clock = _time_of_day(parts, cells)
    days = pc.binary_join_element_wise(parts.field("date"), parts.field("zone"), "\n")
    days = days.dictionary_encode()

    def read(first: str) -> np.ndarray:
        starts = [_start(*day.split("\n"), first) for day in days.dictionary.to_pylist()]
        seconds = pa.array(starts, pa.int64()).take(days.indices)
        refuse(cells, seconds.is_null(), _NOT_A_TIME)
        return seconds.to_numpy() * 1_000_000 + clock

    return read


def _time_of_day(parts: pa.StructArray, cells: pa.Array) -> np.ndarray:
    """In microseconds."""
    hour, minute, second = (
        np.array(pc.utf8_lpad(pc.replace_substring(parts.field(name), ",", "."), 1, "0").cast("f8"))
        for name in ("hour", "minute", "second")
    )
    refuse(cells, (hour > 24) | (minute > 59) | (second >= 61), _NOT_A_TIME)
    half = pc.ascii_lower(parts.field("half"))
    twelve_hours, afternoon = np.array(pc.not_equal(half, "")), np.array(pc.equal(half, "p"))
    hour = np.where(twelve_hours, hour % 12 + 12 * afternoon, hour)
    return np.rint(((60 * hour + minute) * 60 + second) * 1e6).astype(np.int64)


@lru_cache(maxsize=1 << 15)
def _start(date: str, zone: str, first: str) -> int | None:
    """Seconds from 1970 to the start of `date`, or None. `zone` is all that followed the clock."""
    date = re.sub("[_年月日]", " ", date)
    leading = re.findall(r"\d+", date)[0]
    has_order = len(leading) <= 2 and not any(map(_WORDS.month, re.findall("[A-Za-z]+", date)))
    # dateutil would turn the sign of GMT+0100 round, as POSIX does.
    zone = re.sub(r"[A-Z]+(?=[-+]\d)|\(.*\)", "", zone)
    try:
        time = dateutil.parser.parse(
            f"{date} 0:00 {zone}" if zone else date,
            default=_NO_YEAR,
            dayfirst=has_order and first == "day",
            yearfirst=has_order and first == "year",
            tzinfos=lambda name, ahead: int(3600 * _ZONES[name or ""]) if ahead is None else ahead,
        )
        seconds = int(time.timestamp())
    except (ValueError, KeyError, ArithmeticError):
        return None
    # It also takes another order where this one does not fit, and makes a date of a bare number.
    if has_order and getattr(time, first) % 100 != int(leading):
        return None
    return seconds if time.year != _NO_YEAR.year and len(leading) in (1, 2, 4, 8) else None
