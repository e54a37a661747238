"""Folders of files, on a local disk or at an fsspec URL. Loads without torch and without fsspec.

Whatever fails raises an `OSError` that names the file, and a missing file `FileNotFoundError`. No
message and no pickle holds the secrets of a URL.
"""

import os
from pathlib import Path

from .base import Folder
from .local import LocalFolder
from .locations import FOLDER_HINT, Location, is_url, is_well_formed, local_path, remember, shown
from .remote import RemoteFolder, require_handler

__all__ = [
    "Folder",
    "LocalFolder",
    "Location",
    "RemoteFolder",
    "folder_at",
    "is_url",
    "local_path",
    "shown",
]


def folder_at(location: Location) -> Folder:
    """The folder at a path or a URL, which need not exist. Refuses a URL that nothing handles."""
    if not isinstance(location, str | os.PathLike):
        raise TypeError(f"A folder is a path or a URL, not {type(location).__name__}.")
    text = os.fsdecode(location)
    scheme, mark, rest = text.partition("://")
    path = rest if mark and scheme in ("file", "local") else text
    if not is_url(path):
        return LocalFolder(Path(path).expanduser().absolute())
    if path != text or not is_well_formed(text):
        raise ValueError(
            f"{shown(path)} looks like a mistyped URL. Write it as scheme://host/folder, with no "
            "blanks or quotes around it, and as a string, since pathlib drops a slash. S3's keys, "
            f"and a password with any of / ? #, go in the client's own settings. {FOLDER_HINT}"
        )
    require_handler(text)
    return RemoteFolder(remember(f"{scheme}://{rest.rstrip('/')}"))
