"""What a checkpoint needs to know of a model: its ranks, its state, and where its tables are."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.parameter import is_lazy

from ..core.id_map import IdMap
from ..core.shards import is_sharded
from ..core.state_dicts import FORMAT_KEY
from ..core.state_keys import EMBEDDINGS, MAPS, weight_key
from ..store.table_store import set_aside
from ..tables.ranks import Ranks
from ..tables.table import Table
from ..tables.table_set import TableSet, table_sets
from ..tables.wrappers import by_prefix, is_sharded_module, plain_name, without_wrappers

MODEL = "model."  # before each key of the model's state dict
EXTRA_STATE = "_extra_state"  # PyTorch's key for what `get_extra_state` returns
FSDP = fsdp.FullyShardedDataParallel


def is_object(key: str, value: object) -> bool:
    """Whether a state dict's entry is pickled whole, rather than kept as rows of numbers."""
    if key.endswith(EXTRA_STATE) or not isinstance(value, torch.Tensor):
        return True
    if is_sharded(value) or is_lazy(value):
        return False
    return value.layout != torch.strided or value.is_quantized or value.is_nested


def _is_expanded(value: object) -> bool:
    if type(value) is not torch.Tensor or is_object("", value) or not value.numel():
        return False
    return any(
        size > 1 and not step for size, step in zip(value.shape, value.stride(), strict=True)
    )


@dataclass(eq=False)
class PlacedTable:
    """A table, with its place in the model's state dict."""

    table: Table
    weight_key: str
    map_prefix: str


class Model:
    """A user's model, under the names that it has without wrappers. Every rank builds it."""

    def __init__(self, module: nn.Module, ranks: Ranks) -> None:
        self._module, self.ranks, self.sets = module, ranks, table_sets(module)
        self.modules = list(by_prefix(module))
        kinds = DistributedDataParallel | DataParallel
        self._replicated = [prefix for prefix, own in self.modules if isinstance(own, kinds)]
        self.has_fsdp = any(isinstance(own, FSDP) for _, own in self.modules)
        self.stores = [store for own in self.sets for store in own.stores]
        with self.unwrapped() as inner:
            self.state: dict[str, Any] = inner.state_dict(keep_vars=True)
        for key, value in self.state.items():
            if type(value) in (torch.Tensor, nn.Parameter) and value.is_meta:
                raise ValueError(f"'{key}' is on the meta device. Shard it or call to_empty().")
            if _is_expanded(value):
                raise ValueError(
                    f"'{key}' is expanded, so nothing can be loaded into it. Clone it."
                )
        maps = {prefix: own for prefix, own in self.modules if isinstance(own, IdMap)}
        self._names = self._same_entries(maps)
        self.maps = {prefix: own for prefix, own in maps.items() if self.is_first(prefix + "ids")}
        self.tables = self._place_tables()

    @contextmanager
    def unwrapped(self) -> Iterator[nn.Module]:
        """The model. In the block, its state dicts are whole under FSDP, and flush no store."""
        with (
            without_wrappers(self._module) as inner,
            set_aside(self.stores),
            _whole_state_dicts(inner, self.ranks.device.type != "cpu")
            if self.has_fsdp
            else nullcontext(),
        ):
            yield inner

    def finish_load(self, state: Mapping[str, object]) -> None:
        """Modules learn of a load by `load_state_dict`. Most of its tensors are theirs already."""
        with self.unwrapped() as module:
            module.load_state_dict(state, strict=False)
        for _, parameter in self.parameters():
            parameter.grad = None
        for own in self.sets:
            own.drop_gradients()

    def names(self, key: str) -> list[str]:
        """All keys of what is under `key`, in the state dict's order."""
        return self._names.get(key, [key])

    def is_first(self, key: str) -> bool:
        return self.names(key)[0] == key

    def table_at(self, key: str) -> Table | None:
        """The one whose weights are under `key`, if a managed collection has it."""
        return next((own.table for own in self.tables if own.weight_key == key), None)

    def keys_of(self, map_prefix: str) -> list[str]:
        """Those of a map's tensors."""
        buffers = self.maps[map_prefix].state_dict(keep_vars=True)
        return [map_prefix + name for name in buffers]

    def own_name(self, name: str) -> str:
        """A name from a state dict that was taken with the wrappers in place, without them."""
        name = plain_name(name)
        for prefix in self._replicated:
            if name not in self.state and name.startswith(f"{prefix}module."):
                name = prefix + name.removeprefix(f"{prefix}module.")
        return name

    def parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Each under each of its names. One of TorchRec's sharded modules lists its own."""
        for prefix, module in self.modules:
            if is_sharded_module(module):
                own = module.named_parameters()
            else:
                own = ((n, p) for n, p in module._parameters.items() if p is not None)
            yield from ((plain_name(prefix + name), parameter) for name, parameter in own)

    def _same_entries(self, maps: dict[str, IdMap]) -> dict[str, list[str]]:
        keys: dict[int, list[str]] = defaultdict(list)
        for key, value in self.state.items():
            if not is_object(key, value):  # a map makes one of its tensors afresh
                keys[id(maps.get(key.removesuffix(FORMAT_KEY), value))].append(key)
        return {key: same for same in keys.values() for key in same}

    def _place_tables(self) -> list[PlacedTable]:
        placed: dict[Table, PlacedTable] = {}
        for path, own in self.modules:
            if isinstance(own, TableSet) and own in self.sets:
                prefix = path.removesuffix("_tables.")
                for name, table in own.tables.items():
                    inside = weight_key(name, own.outline.pooled)
                    key = self.names(f"{prefix}{EMBEDDINGS}.{inside}")[0]
                    ids = self.names(f"{prefix}{MAPS}.{name}.id_map.ids")[0]
                    placed.setdefault(table, PlacedTable(table, key, ids.removesuffix("ids")))
        # Of those that share a map, the one with the store decides which ids it holds.
        return sorted(placed.values(), key=lambda own: own.table.own_store is None)


@contextmanager
def _whole_state_dicts(module: nn.Module, offloads: bool) -> Iterator[None]:
    # On a CPU, offloading gives tensors that FSDP then frees.
    kinds = fsdp.FullStateDictConfig(offloads), fsdp.FullOptimStateDictConfig(offloads)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"torch\.distributed|contextlib")  # deprecations
        with FSDP.state_dict_type(module, fsdp.StateDictType.FULL_STATE_DICT, *kinds):
            yield


def ranks_sharing(model: nn.Module, optimizers: Iterable[object] = ()) -> Ranks:
    """Those that share a model, or the state of one of its `optimizers`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected the model, an nn.Module, not {type(model).__name__}.")
    modules = [module for _, module in by_prefix(model)]
    sets = {
        own.ranks.group: own.ranks for own in modules if isinstance(own, TableSet) and own.ranks
    }
    if len(sets) > 1:
        raise ValueError("The model's collections are sharded over different process groups.")
    if sets:
        return sets.popitem()[1]
    wrappers = [own for own in modules if isinstance(own, DistributedDataParallel | FSDP)]
    held = (vars(own).get("process_group") for own in (*wrappers, *optimizers))
    group = next((own for own in held if isinstance(own, dist.ProcessGroup)), None)
    if group is None and any(
        is_sharded_module(own) or any(map(is_sharded, own._parameters.values())) for own in modules
    ):
        group = dist.group.WORLD
    if group is None:
        return Ranks()
    if dist.get_backend(group) == "nccl":
        return Ranks(group, torch.device("cuda", torch.cuda.current_device()))
    return Ranks(group, torch.device("cpu"))
