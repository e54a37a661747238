"""Errors that the command line prints as one line."""

import importlib


class CommandError(Exception):
    """Something that the user can mend. The message is one line, with the cause and the fix."""


def require(library: str, purpose: str, error: type[CommandError] = CommandError) -> None:
    """Import an optional library, or raise `error` with the command that installs it."""
    try:
        importlib.import_module(library)
    except ImportError as cause:
        raise error(f"{purpose} needs {library} ({cause}). Run: pip install {library}") from None
