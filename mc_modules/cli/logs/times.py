"""Parses times into keys that sort as they do: numbers as they are, dates as microseconds."""

import re
from datetime import datetime
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .cells import CellError, Parser, Readings, cast, first_where, plain_digits
from .log import Column, LogError, quoted
from .numbers import Numbers, is_number

_DAY_FIRST, _MONTH_FIRST = "day first", "month first"
# 24-01-31 often has its year first. With slashes or dots that is rare, and gets a note only.
_SHORT_YEAR_FIRST, _SHORT_DATE = "year first", re.compile(r"\d\d([-/.])\d\d\1\d\d(?!\d)")
_FORMATS = {
    _DAY_FIRST: ("%d %m %Y", "%d %m %y"),
    _MONTH_FIRST: ("%m %d %Y", "%m %d %y"),
    _SHORT_YEAR_FIRST: ("%y %m %d",),
}
_YEAR_FIRST = ("%Y %m %d", "%Y%m%d", "%Y %b %d", "%Y %m")
_NAMED_MONTH = ("%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y", "%b %Y")
# Hours ahead of UTC. Where a name has several meanings, any of them orders one zone's log alike.
_ZONES = {
    **{"": 0, "Z": 0, "UTC": 0, "GMT": 0, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3},
    **{"MSK": 3, "IST": 5.5, "SGT": 8, "HKT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11},
    **{"EDT": -4, "EST": -5, "CDT": -5, "CST": -6, "MDT": -6, "MST": -7, "PDT": -7, "PST": -8},
}
_CLOCK = (
    r"(?P<hour>\d\d?)[:.](?P<minute>\d\d)(?:[:.](?P<second>\d\d(?:[.,]\d+)?))?"
    rf" ?(?:(?P<half>[AaPp])\.?[Mm]\.?)? ?(?P<zone>{'|'.join(_ZONES)})"
    r" ?(?:(?P<zone_hours>[-+]\d\d):?(?P<zone_minutes>\d\d)?)?(?: \([^)]*\))?"
)
# The year comes last in `Wed Oct 10 20:19:24 +0000 2018`.
_DATE_AND_CLOCK = rf"^(?P<date>.+?)(?:(?:[T:_]|,? +){_CLOCK}(?P<year> \d{{4}})?)?$"
_COMPACT_CLOCK = r"^(\d{8})[T _-](\d\d)(\d\d)(\d\d)"
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*")
_NOT_A_TIME = "is not a date that can be read. Write times as 2024-01-31 13:45:00, or as numbers."


class Times(Parser):
    """A column of numbers or of dates, as its first cell decides."""

    def __init__(self, column: Column, day_first: bool | None) -> None:
        super().__init__(column)
        self._column, self._day_first = column, day_first
        self._parser: Parser = Numbers(column, exact=True)
        self._started = False

    def add(self, cells: pa.Array) -> None:
        if pa.types.is_temporal(cells.type):
            cells = cells.view(pa.int64() if cells.type.bit_width == 64 else pa.int32())
        if not self._started and pa.types.is_string(cells.type) and not is_number(cells[:1]):
            self._parser = _Dates(self._column, self._day_first, cells[0].as_py())
        self._started = True
        self._parser.add(cells)

    def finish(self) -> np.ndarray:
        self.notes = self._parser.notes
        return self._parser.finish()


class _Dates(Parser):
    """Dates like `example`, with or without a time of day. One without a zone is taken as UTC."""

    def __init__(self, column: Column, day_first: bool | None, example: str) -> None:
        super().__init__(column)
        orders = {True: [_DAY_FIRST], False: [_MONTH_FIRST], None: [_DAY_FIRST, _MONTH_FIRST]}
        self._orders, self._example = orders[day_first], example
        if day_first is None and (short := _SHORT_DATE.match(example)):
            if short[1] == "-":
                self._orders.append(_SHORT_YEAR_FIRST)
            else:
                self.notes.append(f"Took the year to come last in {quoted(short[0])}.")
        self._readings = Readings(self._orders)

    def add(self, cells: pa.Array) -> None:
        for zone in (None, "UTC"):
            if (iso := cast(cells, pa.timestamp("us", zone))) is not None:
                self._readings.add(lambda order: iso.view(np.int64))
                return
        plain = plain_digits(cells)
        if re.match(_COMPACT_CLOCK, self._example):
            plain = pc.replace_substring_regex(plain, _COMPACT_CLOCK, r"\1T\2:\3:\4")
        parts = pc.extract_regex(plain, _DATE_AND_CLOCK)
        if parts.null_count:
            raise CellError(first_where(cells, parts.is_null()), _NOT_A_TIME)
        dates = pc.binary_join_element_wise(parts.field("date"), parts.field("year"), "")
        dates, clock = dates.dictionary_encode(), _microseconds(parts, cells)
        self._readings.add(lambda order: _days(dates, order, cells) * 86_400_000_000 + clock)

    def finish(self) -> np.ndarray:
        keys, *others = self._readings.finish()
        orders = (each.argsort(kind="stable") for each in others)
        if any(not np.array_equal(order, keys.argsort(kind="stable")) for order in orders):
            parts = "day, month or year" if _SHORT_YEAR_FIRST in self._orders else "day or month"
            raise LogError(
                f"in {self.label}, dates like {quoted(self._example)} could have the {parts} "
                "first. Write them as 2024-01-31, or give --day-first or "
                "--month-first."
            )
        return keys


def _days(dates: pa.DictionaryArray, order: str, cells: pa.Array) -> np.ndarray:
    distinct = [_day(date, order) for date in dates.dictionary.to_pylist()]
    if None in distinct:
        cell = first_where(cells, pc.equal(dates.indices, distinct.index(None)))
        raise CellError(cell, _NOT_A_TIME)
    return np.array(distinct, np.int64)[dates.indices.to_numpy()]


@lru_cache(maxsize=1 << 15)
def _day(date: str, order: str) -> int | None:
    """Days since 1970."""
    words = re.findall(r"\d+|[a-z]+", _WEEKDAY.sub("", date.lower()))
    plain = " ".join(
        word if word.isdigit() else word[:3]
        for word in words
        if word not in ("st", "nd", "rd", "th")
    )
    for format_ in (*_FORMATS[order], *_YEAR_FIRST, *_NAMED_MONTH):
        try:
            return (datetime.strptime(plain, format_) - datetime(1970, 1, 1)).days
        except ValueError:
            continue
    return None


def _microseconds(parts: pa.StructArray, cells: pa.Array) -> np.ndarray:
    """The time of day, in UTC."""

    def number(name: str) -> np.ndarray:
        digits = pc.replace_substring(parts.field(name), ",", ".")
        return pc.if_else(pc.equal(digits, ""), "0", digits).cast(pa.float64()).to_numpy()

    hour, minute, second = number("hour"), number("minute"), number("second")
    if (wrong := (hour > 24) | (minute > 59) | (second >= 61)).any():
        raise CellError(cells[wrong.argmax()].as_py(), _NOT_A_TIME)
    half = pc.ascii_lower(parts.field("half"))
    twelve_hours, afternoon = np.array(pc.not_equal(half, "")), np.array(pc.equal(half, "p"))
    hour = np.where(twelve_hours, hour % 12 + 12 * afternoon, hour)
    zone_hours = number("zone_hours")
    zone = 60 * zone_hours + np.copysign(number("zone_minutes"), zone_hours)
    named = pc.index_in(parts.field("zone"), pa.array(list(_ZONES))).to_numpy()
    zone = np.where(zone, zone, 60 * np.array(list(_ZONES.values()))[named])
    return np.rint(((60 * hour + minute - zone) * 60 + second) * 1e6).astype(np.int64)
