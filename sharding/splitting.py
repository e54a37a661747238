"""Refuses to shard a table that several modules share, since each would get a copy of its own."""

import gc
from typing import Any

from torch import nn

from mc_modules.tables.module_weights import ModuleWeights
from mc_modules.tables.sharing import still_holds
from mc_modules.tables.table_set import TableSet


def refuse_splitting(tables: TableSet, path: str | None) -> None:
    """Raise if the collection at `path` in its model has a table in common with another module."""
    if path != tables.sharded_as and still_holds(tables.sharded_copy):
        raise ValueError(
            f"The collection of the tables {list(tables.tables)} is in the model twice, as "
            f"'{tables.sharded_as}' and '{path}', and sharding would make two of it. Keep it under "
            "one name, and pass its output to the modules that need it."
        )
    if still_holds(lambda: _shared_tables(tables)):
        raise ValueError(
            f"The tables {_shared_tables(tables)} share their maps or their weights with another "
            "module, and sharding would give each module a copy of its own. Give one collection "
            "all features of such a table. To read it both pooled and as a sequence, make that an "
            "EmbeddingCollection, and pool some of its sequences."
        )
    tables.sharded_as = path


def _shared_tables(tables: TableSet) -> list[str]:
    weights = {
        name: table.weights.parameter
        for name, table in tables.tables.items()
        if isinstance(table.weights, ModuleWeights)
    }
    # A sharder is shown one module. Only the collector knows which others have its parameters.
    holders = [own for own in gc.get_referrers(*weights.values()) if _is_parameter_dict(own)]
    held = [id(weight) for own in holders if own is not weights for weight in own.values()]
    return [
        name
        for name, table in tables.tables.items()
        if held.count(id(weights[name])) > 1 or (table.id_map and len(table.sharers()) > 1)
    ]


def _is_parameter_dict(value: Any) -> bool:
    """Whether it is like a module's own parameters, whose names have no dots."""
    return isinstance(value, dict) and all(
        isinstance(name, str) and "." not in name and isinstance(own, nn.Parameter | None)
        for name, own in value.items()
    )
