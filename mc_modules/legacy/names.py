"""Finds what has moved since older pickles named it. Nothing is imported until then."""

import importlib
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

_PACKAGE = "mc_modules"
_GONE_MODULES = {
    "accumulation": {"PendingGradient": "legacy.objects.Remnant"},
    "features": {"Lookup": "batch.features.Lookup"},
    "forward": {"UnshardedKeeper": "legacy.objects.Remapper", "embed": "legacy.objects.embed"},
    "initializer": {"Initializer": "legacy.objects.Remnant"},
    "old_pickles": {"embed": "legacy.objects.embed"},  # in one that was loaded and saved again
    "remapper": {"Remapper": "legacy.objects.Remapper"},
    "reused": {"ReusedRows": "tables.reused.ReusedRows"},
    "table": {"UnshardedTable": "legacy.objects.Remnant"},
}
_GONE_NAMES = {
    "core.id_map": {"_Activity": "core.activity.Activity"},
    "mch": {"_call_with_size": "legacy.states.call_with_size"},
    "serving.frozen": {"FrozenTable": "legacy.objects.Remnant"},
    "serving.module": {
        "_FrozenTables": "legacy.frozen.TableByTable",
        "PooledStandIn": "serving.module.ServedEmbeddingBagCollection",
        "SequenceStandIn": "serving.module.ServedEmbeddingCollection",
    },
    "serving.snapshot": {"_open": "legacy.snapshots.open_snapshot"},
}


def _find(module: str, name: str) -> Any:
    names = (_GONE_MODULES | _GONE_NAMES)[module.removeprefix(f"{_PACKAGE}.")]
    if name not in names:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home, _, attribute = names[name].rpartition(".")
    return getattr(importlib.import_module(f"{_PACKAGE}.{home}"), attribute)


def old_names_of(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module that has lost some."""
    return partial(_find, module)


def install() -> None:
    """Make the modules that are gone importable."""
    for module in (f"{_PACKAGE}.{name}" for name in _GONE_MODULES):
        sys.modules[module] = ModuleType(module)
        vars(sys.modules[module])["__getattr__"] = old_names_of(module)
