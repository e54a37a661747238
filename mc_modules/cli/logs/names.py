"""Finds the columns that a user named."""

import re
import unicodedata
from collections.abc import Sequence

from .log import Column, LogError, quoted

_MOST_LISTED = 20


def is_number(column: Column) -> bool:
    return isinstance(column, int) or column.strip().isdecimal()


def _folded(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip("# ")


def _untyped(name: str) -> str:
    """A name without the type that RecBole's files append, as in `item_id:token`."""
    return re.sub(r":(token|float)$", "", _folded(name))


def matches(name: str, header: Sequence[str]) -> list[int]:
    """The positions of `name`, under the strictest comparison that finds any."""
    for key in (str, str.strip, _folded, _untyped):
        if found := [at for at, cell in enumerate(header) if key(cell) == key(name)]:
            return found
    return []


def position(column: Column, header: Sequence[str] | None, width: int) -> int:
    """The column's place in a row, counted from 0."""
    if is_number(column) and 1 <= int(column) <= width:
        return int(column) - 1
    found = matches(str(column), header or ())
    if len(found) == 1:
        return found[0]
    if found:
        numbers = " and ".join(str(at + 1) for at in found)
        raise LogError(f"columns {numbers} are all named {quoted(column)}. Give its number.")
    if is_number(column):
        raise LogError(f"there is no column {column}. They are numbered from 1 to {width}.")
    if header is None:
        raise LogError(
            f"there is no header that names a column {quoted(column)}. Give its number, from 1 "
            f"to {width}."
        )
    listed = ", ".join(quoted(name, 30) for name in header[:_MOST_LISTED])
    more = f" and {len(header) - _MOST_LISTED} more" if len(header) > _MOST_LISTED else ""
    raise LogError(
        f"there is no column {quoted(column)}. Give a number, or one of the names: {listed}{more}."
    )
