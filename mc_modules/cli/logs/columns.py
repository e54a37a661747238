"""Finds the columns that a user named."""

import re
import unicodedata
from collections.abc import Sequence

from .cells import LogError, quoted

Column = str | int
_MOST_LISTED = 20


class NamedColumns:
    """The columns to read from each file of one log."""

    def __init__(self, wanted: Sequence[Column]) -> None:
        self._wanted = [str(column) for column in wanted]
        self.names = [column for column in self._wanted if not column.strip().isdecimal()]
        self.known: list[str] = []  # what the first file with a header calls them
        self.expected = self.names  # the names by which to look for a header

    def positions(self, header: Sequence[str] | None, width: int) -> list[int]:
        """Their places in a row of a file with this header, counted from 0."""
        found = [_position(column, header, width) for column in self._wanted]
        if header and max(found) < len(header):
            self.known = self.known or [header[at] for at in found]
            for at, name in zip(found, self.known, strict=True):
                if _untyped(header[at]) != _untyped(name):
                    raise LogError(
                        f"column {at + 1} is {quoted(header[at])} here, and {quoted(name)} in "
                        "another file. Give the columns by name."
                    )
        return found


def _folded(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip("# ")


def _untyped(name: str) -> str:
    """A name without the type that RecBole's files append, as in `item_id:token`."""
    return re.sub(r":(token|float)(?: seq)?$", "", _folded(name))


def matches(name: str, header: Sequence[str]) -> list[int]:
    """The positions of `name`, under the strictest comparison that finds any.

    The looser ones ignore stray spaces and letter case, and take `_` for a space.
    """
    for key in (str, str.strip, _folded, _untyped):
        if found := [at for at, cell in enumerate(header) if key(cell) == key(name)]:
            return found
    return []


def _position(column: str, header: Sequence[str] | None, width: int) -> int:
    is_number = column.strip().isdecimal()
    if is_number and 1 <= int(column) <= width:
        return int(column) - 1
    found = matches(column, header or ())
    if len(found) == 1:
        return found[0]
    if found:
        numbers = " and ".join(str(at + 1) for at in found)
        raise LogError(f"columns {numbers} are all named {quoted(column)}. Give its number.")
    if is_number:
        raise LogError(f"there is no column {column}. They are numbered from 1 to {width}.")
    if header is None:
        raise LogError(f"no header names {quoted(column)}. Give its number, from 1 to {width}.")
    listed = ", ".join(quoted(name, 30) for name in header[:_MOST_LISTED])
    more = f" and {len(header) - _MOST_LISTED} more" if len(header) > _MOST_LISTED else ""
    raise LogError(f"there is no column {quoted(column)}. The names are {listed}{more}.")
