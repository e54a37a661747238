"""Folders of files, on a local disk or at an fsspec URL. Loads without torch and without fsspec.

Whatever fails raises an `OSError` that names the file, and a missing file `FileNotFoundError`. No
message shows the password or the query of a URL.
"""

import os
from pathlib import Path

from .base import Folder
from .local import LocalFolder
from .locations import Location, is_url, local_path, shown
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
    if not is_url(text):
        return LocalFolder(Path(text).expanduser().absolute())
    if "://" not in text:
        raise ValueError(
            f"{shown(text)} looks like a URL that has lost a slash, as in a pathlib.Path. Pass a "
            "URL as a string, or a local folder of this name by its absolute path."
        )
    scheme, _, rest = text.partition("://")
    if scheme in ("file", "local"):
        return LocalFolder(Path(rest).expanduser().absolute())
    require_handler(text)
    return RemoteFolder(f"{scheme}://{rest.rstrip('/')}")
