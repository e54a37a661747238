"""Modules that pickles of the first release name, and that no longer exist.

Each is an alias that imports nothing until a pickle asks it for a name.
"""

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any

_MOVED = {
    "accumulation": {"PendingGradient": "old_pickles.Remnant"},
    "features": {"Lookup": "batch.features.Lookup"},
    "forward": {"UnshardedKeeper": "old_pickles.Remapper", "embed": "old_pickles.embed"},
    "initializer": {"Initializer": "old_pickles.Remnant"},
    "remapper": {"Remapper": "old_pickles.Remapper"},
    "reused": {"ReusedRows": "tables.reused.ReusedRows"},
    "table": {"UnshardedTable": "old_pickles.Remnant"},
}


def _find(old_module: str, name: str) -> Any:
    if name not in _MOVED[old_module]:
        raise AttributeError(f"module '{__package__}.{old_module}' has no attribute {name!r}")
    module, _, attribute = _MOVED[old_module][name].rpartition(".")
    return getattr(importlib.import_module(f".{module}", __package__), attribute)


def install() -> None:
    """Make the old modules importable."""
    for old_module in _MOVED:
        alias = sys.modules[f"{__package__}.{old_module}"] = ModuleType(
            f"{__package__}.{old_module}"
        )
        vars(alias)["__getattr__"] = partial(_find, old_module)
