"""Errors that the command line prints as one line."""

import importlib


class CommandError(Exception):
    """Something that the user can mend. The message is one line, with the cause and the fix."""


def require(library: str, purpose: str) -> None:
    """Import an optional library, or raise a CommandError with the command that installs it."""
    try:
        importlib.import_module(library)
    except ImportError as cause:
        message = f"{purpose} needs {library} ({cause}). Run: pip install {library}"
        raise CommandError(message) from None
