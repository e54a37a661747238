"""What a checkpoint needs to know of a model: its ranks, and where its tables are in its state."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..store.table_store import TableStore, set_aside
from ..tables.ranks import Ranks
from ..tables.table import Table
from ..tables.table_set import TableSet, table_sets

MODEL = "model."  # before each key of the model's state dict


def plain_key(key: str) -> str:
    """A state dict's key, as it would be without `torch.compile`."""
    return key.replace("_orig_mod.", "")


def by_prefix(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module with what goes before its keys, which leave DistributedModelParallel out."""
    yield prefix, module
    if hasattr(module, "_dmp_wrapped_module"):
        yield from by_prefix(module.get_submodule("module"), prefix)
        return
    for name, child in vars(module)["_modules"].items():  # named_children() would skip a repeat
        if child is not None:
            yield from by_prefix(child, plain_key(f"{prefix}{name}."))


def is_sharded(value: Any) -> bool:
    """Whether it is a ShardedTensor or a DTensor."""
    return hasattr(value, "local_shards") or hasattr(value, "device_mesh")


def shape_of(value: Any) -> torch.Size:
    """The whole shape. Asking a ShardedTensor itself prints a deprecation warning."""
    return value.metadata().size if hasattr(value, "local_shards") else value.shape


@dataclass
class PlacedTable:
    table: Table
    weight_key: str
    map_prefix: str


class Model:
    """A user's model, without the wrappers that would change its keys."""

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"Expected the model, an nn.Module, not {type(module).__name__}.")
        module = getattr(module, "_orig_mod", module)
        groups: list[Any] = []
        if isinstance(module, DistributedDataParallel):
            module, groups = module.module, [module.process_group]
        self.module, self._sets = module, table_sets(module)
        self.stores: list[TableStore] = [s for own in self._sets for s in own.stores]
        with set_aside(self.stores):
            self.state: dict[str, Any] = module.state_dict()
        self.tables = self._place_tables()
        self.ranks = self._find_ranks(groups)

    def refuse_meta(self) -> None:
        for key, value in self.state.items():
            if isinstance(value, torch.Tensor) and not is_sharded(value) and value.is_meta:
                raise ValueError(f"'{key}' is on the meta device. Shard it or call to_empty().")

    def is_of_table(self, key: str) -> bool:
        return any(key == t.weight_key or key.startswith(t.map_prefix) for t in self.tables)

    def _place_tables(self) -> list[PlacedTable]:
        placed, keys = [], set(map(plain_key, self.state))
        for path, own in by_prefix(self.module):
            if isinstance(own, TableSet) and any(own is other for other in self._sets):
                prefix = path.removesuffix("_tables.")
                maps = f"{prefix}_managed_collision_collection._managed_collision_modules"
                for name, table in own.tables.items():
                    key = f"{prefix}_embedding_module.embedding_bags.{name}.weight"
                    if key not in keys:
                        key = f"{prefix}_embedding_module.embeddings.{name}.weight"
                    placed.append(PlacedTable(table, key, f"{maps}.{name}.id_map."))
        # Of those that share a map, the one with the store decides which ids it holds.
        return sorted(placed, key=lambda own: own.table.own_store is None)

    def _find_ranks(self, groups: list[dist.ProcessGroup]) -> Ranks:
        sharded = {own.ranks.group: own.ranks for own in self._sets if own.ranks}
        if len(sharded) > 1:
            raise ValueError("The model's collections are sharded over different process groups.")
        if sharded:
            return sharded.popitem()[1]
        if not groups and any(map(is_sharded, self.state.values())):
            groups = [dist.group.WORLD]  # type: ignore[list-item]
        if not groups:
            return Ranks()
        if dist.get_backend(groups[0]) == "nccl":
            return Ranks(groups[0], torch.device("cuda", torch.cuda.current_device()))
        return Ranks(groups[0], torch.device("cpu"))
