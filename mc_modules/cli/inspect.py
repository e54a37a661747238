"""Describe a checkpoint, a store or a snapshot: its tables, sizes and occupancy.

PATH is a torch.save file, a folder of mc_modules.checkpoint or torch.distributed.checkpoint, a
store or a snapshot. --verify checks a checkpoint's files against their checksums (the CRCs of
torch.save, where PyTorch wrote them) and that each map's tensors agree. In a store it checks each
row's checksum, that the row can be found by its id, that none is missing and, with py-lmdb 3, the
file's pages. Rows in format 1 have no checksum and are counted apart, and rows are counted only if
no job writes meanwhile. In a snapshot it checks every row of the latest version.
"""

import argparse
import json
import os
from pathlib import Path

from ..files import folder_at, is_url, shown
from ..files.locations import is_redis
from .console import CommandError, aligned, byte_size

_MANIFEST, _METADATA, _PART = "checkpoint.json", ".metadata", ".distcp"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a file, a folder or a URL")
    parser.add_argument(
        "--verify", action="store_true", help="read all of it, and fail if any part is damaged"
    )


def run(args: argparse.Namespace) -> int:
    description = _describe(args.path, args.verify)
    print(json.dumps(description, indent=2) if args.json else _as_text(description))
    return 0


def _describe(path: str, verify: bool) -> dict:
    if not is_url(path) and not os.path.exists(path):
        raise CommandError(f"{path}: there is no such file or folder.")
    name = shown(path)
    try:
        description = _checkpoint(path, verify) or _store_or_snapshot(path, verify)
    except Exception as error:  # each kind, and each library under it, has its own
        cause = str(error) or type(error).__name__
        raise CommandError(cause if name in cause else f"{name}: {cause}") from error
    if description is None:
        raise CommandError(
            f"{name}: this is no checkpoint (a torch.save file, or a folder of "
            "mc_modules.checkpoint or torch.distributed.checkpoint), store or snapshot."
        )
    return description | {"verified": True} if verify else description


def _checkpoint(path: str, verify: bool) -> dict | None:
    """Imports PyTorch only for what looks like a checkpoint, as a store does without it."""
    if is_redis(path):
        return None
    if (file := Path(path)).is_file() and not _is_of_a_folder(file.name):
        if not _is_saved_by_torch(file):
            return None
        from ..checkpoint.describe import describe_file

        return describe_file(file, verify)
    folder = folder_at(file.parent if file.is_file() else path)
    if not any(map(_is_of_a_folder, folder.files())):
        return None
    from ..checkpoint.describe import describe_folder

    return describe_folder(folder, verify)


def _is_of_a_folder(name: str) -> bool:
    return name in (_MANIFEST, _METADATA) or name.endswith(_PART)


def _is_saved_by_torch(path: Path) -> bool:
    """Told from the first bytes alone, so that a file that was cut short is reported as such."""
    with path.open("rb") as file:
        start = file.read(512)
    if start.startswith(b"PK\x03\x04"):
        return b"/data.pkl" in start
    return b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19" in start[:32]  # before torch 1.6


def _store_or_snapshot(path: str, verify: bool) -> dict | None:
    from ..store.describe import describe as describe_store

    if description := describe_store(path, verify):
        return description
    from ..serving.describe import describe as describe_snapshot

    return describe_snapshot(path, verify)


def _as_text(description: dict) -> str:
    """The single facts, then a grid for each list of records, then the tables."""
    facts, grids = {}, []
    for key, value in description.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            grids.append(f"{_heading(key)}:\n{_grid(value)}")
        elif key != "tables":
            facts[_heading(key)] = _cell(key, value)
    width = max(map(len, facts))
    opening = "\n".join(f"{heading:<{width}}  {cell}" for heading, cell in facts.items())
    tables = [{"table": name, **fields} for name, fields in description["tables"].items()]
    return "\n\n".join([opening, *grids, _grid(tables) if tables else "No tables."])


def _grid(records: list[dict]) -> str:
    fields = list(dict.fromkeys(field for record in records for field in record))
    rows = [[_cell(field, record.get(field)) for field in fields] for record in records]
    return "\n".join(aligned([list(map(_heading, fields)), *rows]))


def _heading(field: str) -> str:
    return "size" if field == "bytes" else field.removesuffix("_bytes").replace("_", " ")


def _cell(field: str, value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, list | tuple):
        return ",".join(_cell(field, each) for each in value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return byte_size(value) if field.endswith("bytes") else f"{value:,}"
    return str(round(value, 4) if isinstance(value, float) else value)
