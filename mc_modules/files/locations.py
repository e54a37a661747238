"""Tells folders from URLs, and keeps the secrets of a URL out of messages and pickles.

A secret is what stands before the host, and any option but the harmless ones. Nobody can say where
it is in a mistyped URL, so that is refused, and no more than its scheme is shown.
"""

import errno
import os
import re
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.reduction import ForkingPickler
from multiprocessing.resource_sharer import DupFd
from pathlib import Path
from urllib.parse import urlsplit

Location = str | os.PathLike[str]

FOLDER_HINT = (
    "If it is a folder, give it as a string that starts with ./, and keep any password out of its "
    "name."
)

_FLAGS = re.IGNORECASE | re.DOTALL | re.VERBOSE
_SCHEME = r"(?:rediss?|valkeys?|unix|s3a?|gc?s|az|abfss?|hdfs|https?|s?ftp|ssh|smb|memory|file)"
_IP = r"(?:localhost|\d+\.\d+\.\d+\.\d+|\[[\da-f]*:[\da-f:.]*\])"
_SERVER = rf"(?:{_IP}:\d+|[a-z][\w.-]*:\d\d+)(?![^/?])"
_PASSWORD_OPTION = r"(?:^|[?&,;\s])\w*(?:password|passwd|pwd)="
_TIME_OF_DAY = re.compile(r"(?<![\d.:])\d\d:\d\d(?::\d\d)?Z?(?![^\W_])")
_URL_LIKE = re.compile(
    rf"""
    # Anywhere in a path, since pathlib turns // into / and may have put a folder in front:
      :// | {_PASSWORD_OPTION}
    | ^(?!\./).*/{_SCHEME}:/                     # /home/s3:/bucket
    | /:.*@ | /{_SCHEME}[:;]/?(?:.*@|{_SERVER})  # /home/redis:/me:pw@host
    | :.*@(?:{_SERVER}|{_IP})                    # /home/me:pw@host:6379
    # At the start of a relative path:
    | ^(?!\.\.?/|~) (?:
          \$[\w{{(] | %\w+%                           # $REDIS_URL
        | [^/]{{2,}}[:;][/\\]                         # any:/host
        | {_SCHEME} (?:\s*[:;\\]|\W*//|/{_SERVER})    # s3:bucket, s3//bucket
        | (?:{_SCHEME}/|\w*//)? (?:
              [^/]*:(?!\d+/).*@                                  # me:pw@host
            | [^/]*@(?:{_SERVER}|{_IP}(?![^/?]))                 # pw@host:6379
            | (?:{_IP}|[\w.-]+\.[a-z]{{2,}}):\d+(?![^/?:])       # localhost:6379
            | [\w.-]+(?::\d+)?(?:/\d*)?\?\w+=                    # host/0?db=1
        )
    )""",
    _FLAGS,
)
_ADDRESS = re.compile(
    rf"(?:\w*//)? (?:{_IP}(?:/\d+)? | (?:[a-z][\w.-]*)?:(?:\d{{4,5}}/?|\d+/\d+))", _FLAGS
)
_URL = re.compile(
    r"""
    (?!(?:s3a?|gc?s)://(?!arn:)[^/]*[:@])  # these would take a password for the name of a bucket
    (?:\w+(?:://[^:]*)?::)* [a-z][\w+.-]*:// (?:[^/?\#]*@)?
    (?:arn:[\w:-]+|\[[\w:.%]+\]|[^/?\#@:]*) (?::\d*)? (?:[/?].*)? (?<![\s'"])
    """,
    _FLAGS,
)
# Before the host, these schemes have the name of a user or a container if it stands alone.
_USER = re.compile(
    r"\b(?!(?:abfss?|az|hdfs|oci|s?ftp|smb|ssh)://[^/:@]*@[^/@]*(?:/|$))(\w+://)[^/]*@"
)
_HARMLESS_OPTION = re.compile(
    r"(?:db|protocol|username|timeout|encoding|(?:client|decode|encoding|health|legacy|lib|max"
    r"|retry|socket|ssl)_(?!pass)\w+)=[^?;=\s]*"
)
_WITHHELD = re.compile(r"://\*\*\*@|[?&]\*\*\*(?:&|$)")

# The URLs with a secret that this process has been given, by their public forms.
_given: dict[str, str] = {}


def is_url(location: Location) -> bool:
    """Whether `location` is meant as a URL, however badly it is typed."""
    return bool(_URL_LIKE.search(_TIME_OF_DAY.sub("0", _unquoted(location))))


def is_address(location: Location) -> bool:
    """Whether it is like "cache:6379". Where no server can be meant, "step:1000" is a folder."""
    return bool(_ADDRESS.fullmatch(_unquoted(location)))


def _unquoted(location: Location) -> str:
    """Without what an environment file can leave around a value."""
    return os.fsdecode(location).strip(" \t\r\n'\"\ufeff")


def is_redis(url: str) -> bool:
    return url.lower().startswith(("redis://", "rediss://", "unix://"))


def is_well_formed(url: str) -> bool:
    """Whether its client would read all of `url` as it was meant."""
    if not _URL.fullmatch(url) or re.search(_PASSWORD_OPTION, public(url), _FLAGS):
        return False
    if not is_redis(url):
        return True
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:  # its message may quote the password
        return False
    if "#" in url or "@" in parts.query or (parts.netloc and "@" in parts.path):
        return False
    if parts.scheme == "unix":
        return bool(parts.path)
    return port != 0 and bool(
        re.fullmatch(r"[\w.:%-]+(/\d*)?", (parts.hostname or "") + parts.path)
    )


def local_path(location: Location, what: str) -> Path:
    """The absolute path of something that cannot be at a URL. `what` names it in the refusal."""
    if is_url(location):
        raise ValueError(
            f"{what} must be a local path, not the URL {shown(location)}. {FOLDER_HINT}"
        )
    return Path(location).expanduser().absolute()


def public(url: str) -> str:
    """A well-formed URL with *** for each secret. It still tells one place from another."""
    place, mark, query = url.partition("?")
    options = (each if _HARMLESS_OPTION.fullmatch(each) else "***" for each in query.split("&"))
    return _USER.sub(r"\1***@", place) + mark + ("&".join(options) if query else "")


def shown(location: Location) -> str:
    """Any location, for a message."""
    text = os.fsdecode(location)
    if not is_url(text):
        return text
    # An unescaped password can reach as far as the last @. After a ?, that may be an option's.
    spill = re.search(r"://[^/]*[:@].*[/?#].*@", text, re.DOTALL)
    url = text.replace(spill[0], "://***@") if spill else text
    if is_well_formed(url) and not (spill and "?" in spill[0]):
        return public(url)
    scheme = re.match(rf"{_SCHEME}:/+", text, _FLAGS)
    return f"{scheme[0] if scheme else ''}***"


def remember(url: str) -> str:
    """Note a URL's secrets for pickles that lack them. A public form gets those that are known."""
    if _WITHHELD.search(url):
        return _given.get(url, url)
    if (name := public(url)) != url:
        _given[name] = url
    return url


def with_secrets(url: str) -> str:
    """`url` for its client. Refuses a public form whose secrets this process was never given."""
    url = _given.get(url, url)
    if _WITHHELD.search(url):
        raise PermissionError(
            errno.EACCES,
            "A pickle holds no password, and this process has not been given this one. Before you "
            "unpickle, pass the whole URL to mc_modules.store.RedisStore or to serving.load",
            shown(url),
        )
    return url


def for_pickle(url: str) -> str:
    """What a pickle holds in place of `url`, and what `remember` turns back into it."""
    name = public(remember(url))
    return _Withheld(name) if name in _given else name


class _Withheld(str):
    """A public form. `multiprocessing` hands a worker its secrets apart, as it does tensors."""

    def __reduce__(self) -> tuple[object, ...]:
        return str, (str(self),)


def _send(name: _Withheld) -> tuple[Callable[..., str], tuple[object, ...]]:
    reader, writer = os.pipe()
    with open(reader, "rb"), open(writer, "wb") as pipe:
        pipe.write(os.fsencode(_given[name]))
        return _receive, (str(name), DupFd(reader))


def _receive(name: str, reader: DupFd) -> str:
    # The sender may have exited, or be of another job.
    with suppress(OSError, EOFError, AuthenticationError), open(reader.detach(), "rb") as pipe:
        return os.fsdecode(pipe.read())
    return name


ForkingPickler.register(_Withheld, _send)
