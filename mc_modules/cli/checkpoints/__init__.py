"""Describes the tables of a checkpoint. Runs none of its code, and reads weights only to verify."""

from pathlib import Path
from typing import Any

from ...files import folder_at
from ...files.locations import is_redis

_MANIFEST, _METADATA, _PART = "checkpoint.json", ".metadata", ".distcp"


def describe(path: str, verify: bool = False) -> dict[str, Any] | None:
    """The checkpoint's format and tables, or None if `path` is no checkpoint."""
    if is_redis(path):
        return None
    if (place := Path(path)).is_file():
        if place.name not in (_MANIFEST, _METADATA) and place.suffix != _PART:
            return _describe_file(place, verify) if _is_saved_by_torch(place) else None
        path = str(place.parent)
    folder = folder_at(path)
    if not any(name in (_MANIFEST, _METADATA) or name.endswith(_PART) for name in folder.files()):
        return None
    from .folder import describe_folder  # which imports PyTorch

    return describe_folder(folder, verify)


def _describe_file(path: Path, verify: bool) -> dict[str, Any]:
    from .file import read_file, verify_file
    from .tables import describe_tables

    tensors = read_file(path)
    if verify:
        verify_file(path)
    return {"kind": "checkpoint", "saved_by": "torch.save", **describe_tables(tensors, verify)}


def _is_saved_by_torch(path: Path) -> bool:
    """Told from the first bytes alone, so that a file that was cut short is reported as such."""
    with path.open("rb") as file:
        start = file.read(512)
    if start.startswith(b"PK\x03\x04"):
        return b"/data.pkl" in start
    return b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19" in start[:32]  # before torch 1.6
