"""What the commands show: errors, aligned figures and progress."""

import importlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm

# Between the lines of progress, where standard error is a file or a pipe.
LINE_SECONDS = 10.0


class CommandError(Exception):
    """Something that the user can put right. The message is one line: the cause and the fix."""


def require_library(module: str, purpose: str, package: str | None = None) -> None:
    """Import an optional library, or raise a CommandError with the command that installs it."""
    try:
        importlib.import_module(module)
    except ImportError as cause:
        message = f"{purpose} needs {module} ({cause}). Run: pip install {package or module}"
        raise CommandError(message) from None


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """One line for each row, with the cells right-aligned in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in rows]


def byte_size(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{count} B"


def progress_bar(description: str) -> "tqdm":
    """A bar on a terminal, and plain lines elsewhere. Short work shows neither."""
    from tqdm import tqdm

    class Lines(tqdm):
        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            if msg is None:  # any other message would erase the bar
                print(self, file=sys.stderr, flush=True)

    options = {"desc": description, "unit": " events", "unit_scale": True, "leave": False}
    if sys.stderr.isatty():
        return tqdm(delay=1, **options)
    return Lines(delay=LINE_SECONDS, mininterval=LINE_SECONDS, miniters=1, ncols=0, **options)
