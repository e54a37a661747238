"""Describes the tables of a checkpoint. Reads none of their weights, and runs none of its code."""

from pathlib import Path
from typing import Any

_METADATA, _PART = ".metadata", ".distcp"


def describe(path: str) -> dict[str, Any] | None:
    """The checkpoint's format and tables, or None if `path` is no checkpoint."""
    if "://" in path:
        return None
    place = Path(path)
    if place.is_file() and (place.name == _METADATA or place.suffix == _PART):
        place = place.parent
    if place.is_dir() and ((place / _METADATA).exists() or any(place.glob(f"*{_PART}"))):
        from .folder import read_folder

        saved_by, tensors = "torch.distributed.checkpoint", read_folder(place, _METADATA)
    elif place.is_file() and _is_saved_by_torch(place):
        from .file import read_file

        saved_by, tensors = "torch.save", read_file(place)
    else:
        return None
    from .tables import describe_tables

    return {"kind": "checkpoint", "saved_by": saved_by, **describe_tables(tensors)}


def _is_saved_by_torch(path: Path) -> bool:
    """Told from the first bytes alone, so that a file that was cut short is reported as such."""
    with path.open("rb") as file:
        start = file.read(512)
    if start.startswith(b"PK\x03\x04"):
        return b"/data.pkl" in start
    return b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19" in start[:32]  # before torch 1.6
