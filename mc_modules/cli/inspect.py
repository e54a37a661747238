"""Describe a checkpoint, a store or a snapshot: its tables, sizes and occupancy."""

import argparse
import importlib
import json
import os
from typing import Any

from ..files import is_url, shown
from .errors import CommandError
from .printing import aligned, byte_size

# Each has `describe(path, verify)`, which gives None for a path of another kind.
_KINDS = ("mc_modules.cli.checkpoints", "mc_modules.store.describe", "mc_modules.serving.describe")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a file, a folder or a URL")
    parser.add_argument(
        "--verify", action="store_true", help="read all of it, and fail if any part is damaged"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    description = _describe(args.path, args.verify)
    print(json.dumps(description, indent=2) if args.json else _as_text(description))
    return 0


def _describe(path: str, verify: bool) -> dict[str, Any]:
    if not is_url(path) and not os.path.exists(path):
        raise CommandError(f"{path}: there is no such file or folder.")
    name = shown(path)
    for kind in _KINDS:
        describe = importlib.import_module(kind).describe
        try:
            description: dict[str, Any] | None = describe(path, verify)
        except Exception as error:  # each kind, and each library under it, has its own
            cause = str(error) or type(error).__name__
            raise CommandError(cause if name in cause else f"{name}: {cause}") from error
        if description is not None:
            return description | {"verified": True} if verify else description
    raise CommandError(
        f"{name}: this is no checkpoint (a torch.save file, or a folder of mc_modules.checkpoint "
        "or torch.distributed.checkpoint), store or snapshot."
    )


def _as_text(description: dict[str, Any]) -> str:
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


def _grid(records: list[dict[str, Any]]) -> str:
    fields = list(dict.fromkeys(field for record in records for field in record))
    rows = [[_cell(field, record.get(field)) for field in fields] for record in records]
    return "\n".join(aligned([list(map(_heading, fields)), *rows]))


def _heading(field: str) -> str:
    return "size" if field == "bytes" else field.removesuffix("_bytes").replace("_", " ")


def _cell(field: str, value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, list | tuple):
        return ",".join(_cell(field, each) for each in value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return byte_size(value) if field.endswith("bytes") else f"{value:,}"
    return str(round(value, 4) if isinstance(value, float) else value)
