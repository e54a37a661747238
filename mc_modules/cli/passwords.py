"""Keeps the passwords of URLs out of what is printed."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

_HIDDEN = "***"
# Up to the last @, since people leave one unescaped. redis-cli takes a lone name for a password,
# and pathlib drops one of the slashes.
_IN_AUTHORITY = re.compile(r":/+(?:[^/:]*:)?(.+)@")
_IN_QUERY = re.compile(r"[?&]\w*password=([^&]+)")


def _passwords(url: str) -> list[str]:
    found = _IN_QUERY.findall(url) + _IN_AUTHORITY.findall(url)
    return [*found, *map(unquote, found)]


def hide(text: str, arguments: Iterable[str]) -> str:
    """`text` without the passwords of those `arguments` that are URLs."""
    for password in (each for argument in arguments for each in _passwords(argument)):
        # As a whole word, or a short password would be given away by the holes that it left.
        text = re.sub(rf"(?<![^\W_]){re.escape(password)}(?![^\W_])", _HIDDEN, text)
    return text


def is_unescaped(url: str) -> bool:
    """Whether a parser would cut the password short, and quote a part of it as a bad port."""
    return any(set(password) & set("/?#[]") for password in _IN_AUTHORITY.findall(url))
