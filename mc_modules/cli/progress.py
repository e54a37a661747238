"""Shows the progress of long work on standard error."""

import sys
from typing import Any

from tqdm import tqdm

# Between the lines of a run whose standard error is a file or a pipe.
LINE_SECONDS = 10.0


class _Lines(tqdm):
    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:  # any other message would erase the bar
            print(self, file=sys.stderr, flush=True)


def progress_bar(description: str) -> Any:
    """A bar on a terminal, and plain lines elsewhere. Short work shows neither."""
    options = {"desc": description, "unit": " events", "unit_scale": True, "leave": False}
    if sys.stderr.isatty():
        return tqdm(delay=1, **options)
    return _Lines(delay=LINE_SECONDS, mininterval=LINE_SECONDS, miniters=1, ncols=0, **options)
