"""The data file of an LMDB folder: makes it whole, and finds out if it is not."""

import importlib.util
import os
import subprocess
import sys
import uuid
from contextlib import suppress
from typing import Any

from .base import StoreError, client_library

# A compacting copy reads every page that is in use, and no other.
_READ_EVERY_PAGE = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
sys.path[:] = sys.argv[3:]
import lmdb
with lmdb.open(sys.argv[1], readonly=True, lock=sys.argv[2] == "True", map_size=0) as folder:
    folder.copyfd(os.open(os.devnull, os.O_WRONLY), compact=True)
"""


def data_file(folder: str) -> str:
    return os.path.join(folder, "data.mdb")


def file_identity(folder: str) -> tuple[int, int] | None:
    """Not the path: a folder can have several, and be deleted and made again."""
    try:
        status = os.stat(data_file(folder))
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_dev, status.st_ino


def create_if_missing(folder: str) -> None:
    """The file appears with its first pages, so an empty one can only be a truncated one."""
    os.makedirs(folder, exist_ok=True)
    if file_identity(folder) is not None or not os.access(folder, os.W_OK):
        return
    draft = os.path.join(folder, f"{uuid.uuid4().hex}.tmp")
    try:
        with client_library("lmdb").open(draft, 1 << 16, subdir=False, lock=False) as new:
            new.sync(True)
        with suppress(OSError):  # another rank was first; or there are no links, and LMDB makes it
            os.link(draft, data_file(folder))
    finally:
        with suppress(FileNotFoundError):
            os.remove(draft)


def _truncated(folder: str, held: str) -> StoreError:
    return StoreError(f"The store {folder} is truncated: data.mdb has {held}. Copy it again.")


def refuse_if_empty(folder: str) -> None:
    """LMDB would take an empty file for a new store."""
    if file_identity(folder) is not None and not os.path.getsize(data_file(folder)):
        raise _truncated(folder, "no bytes")


def _needed_bytes(environment: Any) -> int:
    return (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]


def refuse_if_truncated(folder: str, environment: Any) -> None:
    """Reading a page that the file lacks would end the process.

    LMDB does not write last pages that are free, so a short file may yet be whole. Only reading it
    can tell, which a child process does.
    """
    needed, held = _needed_bytes(environment), os.path.getsize(data_file(folder))
    if held >= needed:
        return
    locks = str(environment.flags()["lock"])
    command = [sys.executable, "-c", _READ_EVERY_PAGE, folder, locks, *map(str, sys.path)]
    if (
        held % environment.stat()["psize"]
        or subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode
    ):
        raise _truncated(folder, f"{held:,} of its {needed:,} bytes")


def extend_to_last_page(folder: str, environment: Any) -> None:
    """Spare the next process the reading of a short file. Call it in a write transaction."""
    if os.path.getsize(data_file(folder)) < (needed := _needed_bytes(environment)):
        os.truncate(data_file(folder), needed)


def broken_page(folder: str, environment: Any) -> str | None:
    """What is wrong with the first page that is damaged. Only py-lmdb 3 can tell."""
    if importlib.util.find_spec("lmdb.verify") is None:
        return None
    with environment.begin():  # so that no writer reuses a page meanwhile
        return next(iter(importlib.import_module("lmdb.verify").verify(folder)), None)
