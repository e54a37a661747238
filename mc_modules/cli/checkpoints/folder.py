"""Describes a folder of `mc_modules.checkpoint` or of `torch.distributed.checkpoint`."""

from contextlib import closing
from functools import partial
from typing import Any

from ...checkpoint.checksums import CheckedFiles
from ...checkpoint.manifest import METADATA, Manifest, read_manifest
from ...checkpoint.stored_rows import SavedRows
from ...checkpoint.tensors import SavedTensors
from ...core.checkpoint import CheckpointError
from ...files import Folder
from ..errors import CommandError
from .saved import SavedTensor, damaged
from .tables import describe_tables, table_key


def describe_folder(folder: Folder, verify: bool) -> dict[str, Any] | None:
    """None if it has only somebody else's file of the manifest's name."""
    if (manifest := read_manifest(folder)) is not None:
        return _describe_ours(folder, manifest, verify)
    if METADATA not in (sizes := folder.files()):
        if not any(name.endswith(".distcp") for name in sizes):
            return None
        raise CommandError(
            f"the checkpoint has no {METADATA} file: its save did not finish, or hidden "
            "files were left out of a copy."
        )
    try:
        with closing(CheckedFiles(folder, {})) as files:
            _check_lengths(sizes, saved := SavedTensors(files))
            if verify:
                saved.verify_stock()
            tables = describe_tables(_tensors(saved), verify)
    except CommandError:
        raise
    except CheckpointError as error:
        raise damaged(str(error).partition("is damaged: ")[2]) from error
    except Exception as error:  # a damaged pickle can raise anything
        raise damaged(error) from error
    return {"kind": "checkpoint", "saved_by": "torch.distributed.checkpoint", **tables}


def _describe_ours(folder: Folder, manifest: Manifest, verify: bool) -> dict[str, Any]:
    tables = {}
    with closing(CheckedFiles(folder, manifest.files)) as checked:
        if verify:
            checked.verify(manifest.files)
        elif name := folder.first_absent(manifest.sizes):
            raise damaged(f"{name} is missing or has another size")
        if any("input_hash" in entry for entry in manifest.tables.values()):  # so it is managed
            saved = SavedTensors(checked, f"{manifest.tensors}/")
            tables = describe_tables(_tensors(saved), verify)["tables"]
    for key, entry in manifest.tables.items():
        if "store" in entry:
            files = [
                file for part in SavedRows.from_json(entry["store"]).parts for file in part.files
            ]
            name = (
                entry["name"]
                if entry["name"] in tables
                else table_key(f"model.{key}", entry["name"])
            )
            tables[name]["store_bytes"] = sum(manifest.files[file.name].size for file in files)
    return {
        "kind": "checkpoint",
        "saved_by": "mc_modules.checkpoint",
        "format_version": manifest.format_version,
        "ranks": manifest.ranks,
        "bytes": sum(manifest.sizes.values()),
        "tables": tables,
    }


def _tensors(saved: SavedTensors) -> dict[str, SavedTensor]:
    """Every tensor, whole, however many ranks saved it."""
    return {
        key: SavedTensor(tuple(shape), saved.dtype(key), partial(saved.value, key))
        for key in saved.entries
        if (shape := saved.shape(key)) is not None
    }


def _check_lengths(sizes: dict[str, int], saved: SavedTensors) -> None:
    """Finds a missing or short part, though it may hold nothing that we read."""
    ends: dict[str, int] = {}
    for item in saved.metadata.storage_data.values():
        ends[item.relative_path] = max(ends.get(item.relative_path, 0), item.offset + item.length)
    for name, end in ends.items():
        if name not in sizes:
            raise ValueError(f"{name} is missing")
        if sizes[name] < end:
            raise ValueError(f"{name} has {sizes[name]:,} of its {end:,} bytes")
