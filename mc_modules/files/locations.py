"""Tells paths from URLs, and shows a URL without its secrets."""

import os
import re
from pathlib import Path

Location = str | os.PathLike[str]

# With one slash too, which is what pathlib leaves of a URL. A single letter would be a drive.
_SCHEME = re.compile(r"(?:\w+::)*[a-z][\w+.-]+:/", re.IGNORECASE)
# Up to the last @, since people leave an @ or a slash in a password unescaped.
_USER = re.compile(r"(:/+)(?:[^/]*:.*|[^/]*)@", re.DOTALL)
_QUERY = re.compile(r"\?.*", re.DOTALL)


def is_url(location: Location) -> bool:
    """Whether `location` is a URL, or one that `pathlib` has robbed of a slash."""
    text = os.fsdecode(location)
    return "://" in text or bool(_SCHEME.match(text))


def shown(location: Location) -> str:
    """`location` for a message: a URL loses its user, its password and its query."""
    text = os.fsdecode(location)
    return _without_secrets(text) if is_url(text) else text


def _without_secrets(url: str) -> str:
    user = _USER.search(url)
    if user and "?" in user[0]:  # the @ may be the query's, and what follows it a secret
        return f"{url[: user.end(1)].partition('?')[0]}***"
    return _QUERY.sub("?***", _USER.sub(r"\1***@", url))


def local_path(location: Location, what: str) -> Path:
    """The absolute path of something that cannot be at a URL. `what` names it in the refusal."""
    if is_url(location):
        raise ValueError(f"{what} must be a local path, not the URL {shown(location)}.")
    return Path(location).expanduser().absolute()
