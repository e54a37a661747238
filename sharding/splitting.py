"""Refuses to shard a table that several modules share, since each would get a copy of its own."""

import gc
from collections import Counter, defaultdict

from torch import nn

from mc_modules.interface import ManagedEmbeddings
from mc_modules.tables.module_weights import ModuleWeights
from mc_modules.tables.sharing import still_holds


def refuse_splitting(collection: ManagedEmbeddings, path: str | None) -> None:
    """Raise if the collection at `path` in its model has a table in common with another module."""
    tables = collection.table_set
    if path != tables.sharded_as and still_holds(tables.sharded_copy):
        raise ValueError(
            f"The collection of the tables {list(tables.tables)} is in the model twice, as "
            f"'{tables.sharded_as}' and '{path}', and sharding would make two of it. Keep it under "
            "one name, and pass its output to the modules that need it."
        )
    if still_holds(lambda: _shared_tables(collection)):
        raise ValueError(
            f"The tables {_shared_tables(collection)} share their maps or their weights with "
            "another module, and sharding would give each module a copy of its own. Give one "
            "collection all features of such a table. To read it both pooled and as a sequence, "
            "make that an EmbeddingCollection, and pool some of its sequences."
        )
    tables.sharded_as = path


def _shared_tables(collection: ManagedEmbeddings) -> list[str]:
    # A sharder is shown one module. Only the collector knows the model around it.
    parents: dict[int, list[nn.Module]] = defaultdict(list)
    holders: Counter[int] = Counter()
    for module in gc.get_objects():
        if issubclass(type(module), nn.Module):  # isinstance would raise for a dead proxy
            holders.update(map(id, vars(module).get("_parameters", {}).values()))
            for child in vars(module).get("_modules", {}).values():
                parents[id(child)].append(module)

    def around(module: nn.Module) -> set[int]:
        """The modules that hold it other than through the collection."""
        found, waiting = set(), [module]
        while waiting:
            for parent in parents[id(waiting.pop())]:
                if parent is not collection and id(parent) not in found:
                    found.add(id(parent))
                    waiting.append(parent)
        return found

    model = around(collection)
    return [
        name
        for name, table in collection.table_set.tables.items()
        if isinstance(weights := table.weights, ModuleWeights)
        and (
            holders[id(weights.parameter)] > 1
            or model & around(weights.holder)
            or (table.id_map and len(table.sharers()) > 1)
        )
    ]
