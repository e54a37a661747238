"""What the reader takes, returns and raises."""

from dataclasses import dataclass

import numpy as np

from ..errors import CommandError

Column = str | int


class LogError(CommandError):
    """A log cannot be read, or could be read in more than one way."""


@dataclass(frozen=True)
class Log:
    """Columns of equal length, in time order."""

    ids: list[np.ndarray]  # int64, one for each id column
    numbers: list[np.ndarray]  # float64, one for each number column
    skipped: int  # rows dropped because a cell was empty
    notes: list[str]  # choices that the reader made, which a user may want to check


def quoted(text: object, limit: int = 60) -> str:
    """A cell or a line, short enough for a message."""
    text = str(text)
    return repr(text if len(text) <= limit else text[: limit - 3] + "...")
