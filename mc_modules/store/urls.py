"""Checks a Redis URL, and names it without its secrets."""

import re
from urllib.parse import urlsplit

REDIS_SCHEMES = ("redis", "rediss", "unix")


def public_name(url: str) -> str:
    """`url` without its user, password and options, however badly they are escaped."""
    scheme, _, rest = url.partition("://")
    if not re.fullmatch(r"[A-Za-z0-9+.-]*", scheme):
        return "..."
    secret, _, place = rest.rpartition("@")
    return f"{scheme}://{'...' if '?' in secret else re.split('[?#]', place)[0]}"


def is_redis_url(url: str) -> bool:
    """Whether redis-py would read all of `url` as it was meant."""
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:  # its message may quote the password
        return False
    if parts.scheme not in REDIS_SCHEMES or parts.fragment or "@" in parts.query:
        return False
    if parts.scheme == "unix":
        return bool(parts.path)
    return bool(parts.hostname and port != 0 and re.fullmatch(r"(/\d*)?", parts.path))
