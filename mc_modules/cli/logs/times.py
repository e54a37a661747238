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

_DAY_FIRST, _MONTH_FIRST = "%d %m", "%m %d"
_YEAR_FIRST = ("%Y %m %d", "%Y%m%d", "%Y %b %d")
_NAMED_MONTH = ("%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y")
_CLOCK = (
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r" ?(?:(?P<half>[AaPp])\.?[Mm]\.?)? ?(?:Z|UTC|GMT)?"
    r" ?(?:(?P<zone_hours>[-+]\d\d):?(?P<zone_minutes>\d\d)?)?"
)
# The year comes last in `Wed Oct 10 20:19:24 +0000 2018`.
_DATE_AND_CLOCK = rf"^(?P<date>.+?)(?:(?:[T:_]|,? +){_CLOCK}(?P<year> \d{{4}})?)?$"
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*")
_NOT_A_TIME = "is not a date that can be read. Write times as 2024-01-31 13:45:00, or as numbers."


class Times(Parser):
    """A column of numbers or of dates, as its first cell decides."""

    def __init__(self, column: Column, day_first: bool | None) -> None:
        super().__init__(column)
        self._kinds = Numbers(column, exact=True), _Dates(column, day_first)
        self._parser: Parser | None = None

    def add(self, cells: pa.Array) -> None:
        if pa.types.is_temporal(cells.type):
            cells = cells.view(pa.int64() if cells.type.bit_width == 64 else pa.int32())
        if self._parser is None:
            self._parser = self._kinds[pa.types.is_string(cells.type) and not is_number(cells[:1])]
        self._parser.add(cells)

    def finish(self) -> np.ndarray:
        return (self._parser or self._kinds[0]).finish()


class _Dates(Parser):
    """Dates, with or without a time of day. One without a zone is taken as UTC."""

    def __init__(self, column: Column, day_first: bool | None) -> None:
        super().__init__(column)
        orders = {True: [_DAY_FIRST], False: [_MONTH_FIRST], None: [_DAY_FIRST, _MONTH_FIRST]}
        self._readings = Readings(orders[day_first])
        self._example = ""

    def add(self, cells: pa.Array) -> None:
        self._example = self._example or cells[0].as_py()
        for zone in (None, "UTC"):
            if (iso := cast(cells, pa.timestamp("us", zone))) is not None:
                self._readings.add(lambda order: iso.view(np.int64))
                return
        parts = pc.extract_regex(plain_digits(cells), _DATE_AND_CLOCK)
        if parts.null_count:
            raise CellError(first_where(cells, parts.is_null()), _NOT_A_TIME)
        dates = pc.binary_join_element_wise(parts.field("date"), parts.field("year"), "")
        dates, clock = dates.dictionary_encode(), _microseconds(parts, cells)
        self._readings.add(lambda order: _days(dates, order, cells) * 86_400_000_000 + clock)

    def finish(self) -> np.ndarray:
        keys, *others = self._readings.finish()
        if others and not np.array_equal(*(k.argsort(kind="stable") for k in (keys, *others))):
            raise LogError(
                f"in {self.label}, dates like {quoted(self._example)} could have the day or the "
                "month first. Write them as 2024-01-31, or give mc-modules size --day-first or "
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
    for format_ in (f"{order} %Y", f"{order} %y", *_YEAR_FIRST, *_NAMED_MONTH):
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
    return np.rint(((60 * hour + minute - zone) * 60 + second) * 1e6).astype(np.int64)
