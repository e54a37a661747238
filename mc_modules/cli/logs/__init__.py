"""Reads columns of ids from an event log: delimited text or Parquet, compressed or not."""

import os
from collections.abc import Callable, Sequence

from ..errors import require
from .log import Column, Log, LogError

__all__ = ["Log", "LogError", "read_log"]


def read_log(
    path: str | os.PathLike[str],
    id_columns: Sequence[Column],
    number_columns: Sequence[Column] = (),
    time_column: Column | None = None,
    *,
    separator: str | None = None,
    day_first: bool | None = None,
    progress: Callable[[int], object] | None = None,
) -> Log:
    """The named columns in time order, without the rows in which one of them is empty.

    Args:
        path: The log. Its format is told from its content, not from its name.
        id_columns: Each a name in the header, or a number counted from 1.
        number_columns: Columns to read as float64.
        time_column: Numbers or dates that order the rows. Ties keep the file's order.
        separator: Between the cells of a text file; by default it is detected.
        day_first: Whether 01/02/2024 is in February. Needed only if no date settles it.
        progress: Called with the number of rows in each batch that has been read.

    Raises:
        LogError: With one line that names the file, the cause and the fix.
    """
    require("pyarrow", "Reading a log", LogError)
    from .reader import Request, read

    request = Request(id_columns, number_columns, time_column, separator, day_first)
    return read(os.fspath(path), request, progress or (lambda rows: None))
