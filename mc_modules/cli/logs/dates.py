"""Parses dates, with or without a time of day, into microseconds since 1970."""

import re
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .cells import cast, plain_digits, refuse
from .columns import quoted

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
_WEEKDAY_OR_ORDINAL = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<![a-z])(st|nd|rd|th)\b")
_NOT_A_TIME = "is not a date that can be read. Write times as 2024-01-31 13:45:00, or as numbers."


def orders(example: str, day_first: bool | None, notes: list[str]) -> list[str]:
    """The orders of day, month and year to try on dates like `example`."""
    if day_first is not None:
        return [_DAY_FIRST if day_first else _MONTH_FIRST]
    if (short := _SHORT_DATE.match(example)) and short[1] != "-":
        notes.append(f"Took the year to come last in {quoted(short[0])}.")
    return list(_FORMATS) if short and short[1] == "-" else [_DAY_FIRST, _MONTH_FIRST]


def reader(cells: pa.Array) -> Callable[[str], np.ndarray]:
    """Gives the microseconds under one of the `orders`. A date without a zone is taken as UTC."""
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        iso: np.ndarray | None = np.array(cells.cast(pa.timestamp("us"), safe=False))
    else:
        cells = cells.cast(pa.string())
        iso = cast(cells, pa.timestamp("us"), pa.timestamp("us", "UTC"))
    if iso is not None:
        return lambda order: iso.view(np.int64)
    plain = plain_digits(cells)
    if re.match(_COMPACT_CLOCK, plain[0].as_py()):
        plain = pc.replace_substring_regex(plain, _COMPACT_CLOCK, r"\1T\2:\3:\4")
    parts = pc.extract_regex(plain, _DATE_AND_CLOCK)
    refuse(cells, parts.is_null(), _NOT_A_TIME)
    dates = pc.binary_join_element_wise(parts.field("date"), parts.field("year"), "")
    dates, clock = dates.dictionary_encode(), _microseconds(parts, cells)

    def read(order: str) -> np.ndarray:
        days = pa.array([_day(date, order) for date in dates.dictionary.to_pylist()], pa.int64())
        days = days.take(dates.indices)
        refuse(cells, days.is_null(), _NOT_A_TIME)
        return days.to_numpy() * 86_400_000_000 + clock

    return read


@lru_cache(maxsize=1 << 15)
def _day(date: str, order: str) -> int | None:
    """Days since 1970."""
    words = re.findall(r"\d+|[a-z]+", _WEEKDAY_OR_ORDINAL.sub("", date.lower()))
    plain = " ".join(word if word.isdigit() else word[:3] for word in words)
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
    refuse(cells, (hour > 24) | (minute > 59) | (second >= 61), _NOT_A_TIME)
    half = pc.ascii_lower(parts.field("half"))
    twelve_hours, afternoon = np.array(pc.not_equal(half, "")), np.array(pc.equal(half, "p"))
    hour = np.where(twelve_hours, hour % 12 + 12 * afternoon, hour)
    zone_hours = number("zone_hours")
    zone = 60 * zone_hours + np.copysign(number("zone_minutes"), zone_hours)
    named = pc.index_in(parts.field("zone"), pa.array(list(_ZONES))).to_numpy()
    zone = np.where(zone, zone, 60 * np.array(list(_ZONES.values()))[named])
    return np.rint(((60 * hour + minute - zone) * 60 + second) * 1e6).astype(np.int64)
