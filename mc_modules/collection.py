"""The maps of several tables: a KeyedJaggedTensor of ids to one of rows."""

import sys
import traceback
from abc import ABCMeta
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.modules.embedding_modules import EmbeddingBagCollection
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from .batch.features import Outline
from .batch.outputs import remapped_features
from .batch.select import is_traceable, select
from .core.guards import is_exporting
from .core.leaves import kept_by_graph
from .core.state_dicts import check_entries, check_steps
from .core.state_keys import table_in_collection
from .core.stats import Changes, Stats, numbers_of, stats_from
from .legacy.states import State, collection_state
from .module import ManagedCollisionModule
from .settings import Embeddings, check_configs, check_map_class, refuse_torchrecs_own, tables_in
from .store.locations import AnyStore
from .store.table_store import set_aside
from .tables.module_weights import ModuleStack, ModuleWeights
from .tables.ranks import Ranks
from .tables.table import Table
from .tables.table_set import TableSet
from .tables.wrappers import is_sharded_module

# In earlier releases, a graph takes sizes from tensors only if it has been told to.
_CAPTURES_SIZES = torch.__version__ >= "2.13"


class _NamesItsSharders(ABCMeta):
    """Where TorchRec finds no sharder for a class, all that its error has of ours is this."""

    def __repr__(cls) -> str:
        if is_sharded_module(cls):
            return super().__repr__()
        return f"{super().__repr__()[:-1]}, whose sharder is in sharding.default_sharders()>"


class HasTables(nn.Module, metaclass=_NamesItsSharders):
    """A collection, of maps or of embeddings. It refuses a state dict before loading any part."""

    _tables: TableSet

    @property
    def table_set(self) -> TableSet:
        """For this library's own use."""
        return self._tables

    def __setattr__(self, name: str, value: Any) -> None:
        # DistributedModelParallel assigns each child again of a module that it has no sharder for.
        if name == "_tables" and value is getattr(self, name, None) and _has_replicas():
            for table in self._tables.tables.values():
                if table.id_map is not None:
                    table.id_map.activity.is_replicated = True
        super().__setattr__(name, value)

    def __getstate__(self) -> State:
        self._tables.finish_step()
        return super().__getstate__()

    def _load_from_state_dict(
        self, state_dict: State, prefix: str, metadata: Any, strict: bool, *args: Any
    ) -> None:
        # A state dict with none of the module's keys is left to `strict`, as for any module.
        given = {key: value for key, value in state_dict.items() if key.startswith(prefix)}
        with self._tables.ranks.call("load_state_dict") as arguments:
            if given:
                for name, child in self.named_modules():
                    if isinstance(child, ManagedCollisionModule):
                        child.id_map.check_format(given, f"{prefix}{name}.id_map.")
                with set_aside(self._tables.stores):
                    own = self.state_dict(keep_vars=True)
                if not _is_strict(strict):
                    given, own = _of_common_tables(given, prefix, own)
                check_entries(given, prefix, own, type(self).__name__)
                self._tables.refuse_tied_weights()
            names = {table_in_collection(key.removeprefix(prefix)) for key in given}
            arguments += sorted(filter(None, names)) or ["without this collection's keys"]
        if given:
            self._check_maps(state_dict, prefix)
        self._tables.is_loading = bool(given)
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, *args)

    def _check_maps(self, state_dict: State, prefix: str) -> None:
        """Refuse maps that contradict themselves, if this is the collection that has them."""


def _is_strict(strict: bool) -> bool:
    """PyTorch hands True to every module, and keeps what its caller asked for to itself."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is nn.Module.load_state_dict.__code__:
            return bool(frame.f_locals["strict"])
    return strict


def _of_common_tables(given: State, prefix: str, own: State) -> tuple[State, State]:
    """Both state dicts without what PyTorch will report: stray keys, and tables that one lacks."""
    theirs = {key: table_in_collection(key.removeprefix(prefix)) for key in given}
    common = set(theirs.values()) & set(map(table_in_collection, own))

    def matters(key: str) -> bool:
        return key.removeprefix(prefix) in own or ".id_map." in key

    return (
        {key: value for key, value in given.items() if theirs[key] in common and matters(key)},
        {key: value for key, value in own.items() if table_in_collection(key) in common},
    )


def _has_replicas() -> bool:
    return torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1


class MapsByTable(HasTables):
    """What sharded and unsharded collections of maps have in common."""

    _managed_collision_modules: nn.ModuleDict
    _embedding_configs: Sequence[BaseEmbeddingConfig]

    def _check_maps(self, state_dict: State, prefix: str) -> None:
        """These maps are the first part of their collection to be loaded. All ranks raise alike."""
        maps = {
            path: own.id_map
            for name, own in self.managed_collision_modules.items()
            if (path := f"{prefix}_managed_collision_modules.{name}.id_map.") + "ids" in state_dict
        }
        with self._tables.ranks.together():
            steps = {path: own.check_contents(state_dict, path) for path, own in maps.items()}
        gathered = self._tables.ranks.gather(steps)
        for path, id_map in maps.items():
            check_steps(set().union(*(theirs[path] for theirs in gathered)), id_map.label)

    def embedding_configs(self) -> Sequence[BaseEmbeddingConfig]:
        refuse_torchrecs_own()
        return self._embedding_configs

    @property
    def managed_collision_modules(self) -> dict[str, ManagedCollisionModule]:
        """Each managed table's module. On a rank, it holds and counts that rank's rows only."""
        return cast(
            dict[str, ManagedCollisionModule], dict(self._managed_collision_modules.items())
        )

    def evict(self) -> dict[str, torch.Tensor | None]:
        self._tables.finish_step()
        return {name: module.evict() for name, module in self.managed_collision_modules.items()}

    def open_slots(self) -> dict[str, torch.Tensor]:
        return {name: m.open_slots() for name, m in self.managed_collision_modules.items()}

    def stats(self, *, all_ranks: bool = False) -> dict[str, Stats]:
        """Each table's stats. Sharded, `all_ranks` sums them, and every rank must call it."""
        modules = self.managed_collision_modules
        ranks = self._tables.ranks if all_ranks and modules else Ranks()
        with ranks.call("stats", list(modules)):
            stats = {name: module.stats() for name, module in modules.items()}
        sums = ranks.sum([numbers_of(own) for own in stats.values()])
        return {name: stats_from(own) for name, own in zip(stats, sums, strict=True)}

    def last_changes(self) -> dict[str, Changes]:
        """What each table admitted and evicted in the latest training call, on this rank."""
        changes = {}
        for name, module in self.managed_collision_modules.items():
            local, first = module.last_changes(), module.id_map.rows.start
            changes[name] = local._replace(
                admitted_rows=local.admitted_rows + first, evicted_rows=local.evicted_rows + first
            )
        return changes


class ManagedCollisionCollection(MapsByTable):
    """Remaps each feature with its table's module.

    The output has one key for each feature of each table, in the configs' order. A feature that
    several tables have is named `feature@table` there, as in an embedding collection's output.

    Args:
        managed_collision_modules: A module for each table, or None to leave its values as they are.
        embedding_configs: The tables.
        need_preprocess: Whether to apply the modules' `input_hash_func`.
    """

    def __init__(
        self,
        managed_collision_modules: Mapping[str, ManagedCollisionModule | None],
        embedding_configs: Sequence[BaseEmbeddingConfig],
        need_preprocess: bool = True,
    ) -> None:
        super().__init__()
        check_configs(embedding_configs)
        _check_tables(managed_collision_modules, embedding_configs)
        modules = {
            config.name: module
            for config in embedding_configs
            if (module := managed_collision_modules[config.name]) is not None
        }
        for name, module in modules.items():
            module.id_map.label = f"Table '{name}'"
        self._managed_collision_modules = nn.ModuleDict(modules)
        self._embedding_configs = embedding_configs
        self.need_preprocess = need_preprocess
        self._tables = self.tables_for(None, {})

    def forward(
        self, features: KeyedJaggedTensor, mutate_miss_lengths: bool = True
    ) -> KeyedJaggedTensor:
        """Lengths never change, whatever `mutate_miss_lengths` is."""
        kept = kept_by_graph(self, features)
        return _remap_features(self._tables, self._managed_collision_modules, features, *kept)

    def tables_for(self, embeddings: Embeddings | None, stores: Mapping[str, AnyStore]) -> TableSet:
        """For this library's own use: these maps with the weights of `embeddings`, if any."""
        parts = self._managed_collision_modules, self._embedding_configs, self.need_preprocess
        return ManagedCollisionCollection.build_tables(*parts, embeddings, stores)

    @staticmethod
    def build_tables(
        modules: Any,
        configs: Sequence[BaseEmbeddingConfig],
        hashes: bool,
        embeddings: Embeddings | None,
        stores: Mapping[str, AnyStore],
    ) -> TableSet:
        """What `tables_for` returns. Pickles call it, so its name and its arguments stay."""
        recipe = partial(
            ManagedCollisionCollection.build_tables, modules, configs, hashes, embeddings
        )
        stack, outline = None, Outline.of(configs, pooled=False)
        if embeddings is not None:
            holders, configs = tables_in(embeddings)
            if isinstance(embeddings, EmbeddingBagCollection):
                outline = Outline.of(configs, pooled=True, is_weighted=embeddings.is_weighted())
            else:
                outline = Outline.of(configs, pooled=False, need_indices=embeddings.need_indices())
            stack = ModuleStack(holders, outline)
        tables = [
            Table(
                config,
                modules[config.name].table_map(hashes) if config.name in modules else None,
                None if stack is None else ModuleWeights(stack, config.name),
            )
            for config in configs
        ]
        return TableSet(tables, outline, stores, recipe)

    def __setstate__(self, state: State) -> None:
        super().__setstate__(collection_state(state))


@torch.fx.wrap
def _remap_features(
    tables: TableSet, modules: nn.ModuleDict, features: KeyedJaggedTensor, *kept: nn.Module
) -> KeyedJaggedTensor:
    """An fx leaf. Passing `modules` keeps them in a traced module, which then sets their mode."""
    if not enters_graph(tables, features):
        return _remap(tables, features)
    batch = select(features, tables.outline)
    return remapped_features(batch, tables.traced_rows(tables.hashed(batch)))


@torch.compiler.disable
def _remap(tables: TableSet, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    batch = select(features, tables.outline)
    step = tables.remap(tables.hashed(batch))
    tables.refresh(step)
    return remapped_features(batch, step.rows)


def enters_graph(tables: TableSet, features: KeyedJaggedTensor) -> bool:
    """Whether a call is to be traced. One that changes a map or reads a store is a graph break."""
    return is_exporting() or (
        torch.compiler.is_compiling()
        and (_CAPTURES_SIZES or torch._dynamo.config.capture_scalar_outputs)
        and tables.is_traceable()
        and is_traceable(features)
    )


def _check_tables(
    modules: Mapping[str, ManagedCollisionModule | None], configs: Sequence[BaseEmbeddingConfig]
) -> None:
    names = [config.name for config in configs]
    if not names or sorted(names) != sorted(modules):
        raise ValueError(
            f"Each table needs one config and one module, but the configs are {names} and the "
            f"modules {list(modules)}. Give None for a table that is not to be managed."
        )
    for config in configs:
        module, owner = modules[config.name], f"Table '{config.name}'"
        if module is None:
            continue
        if not isinstance(module, ManagedCollisionModule):
            raise TypeError(
                f"{owner} has a {type(module).__module__}.{type(module).__name__}. "
                "Import the managed-collision module from mc_modules."
            )
        check_map_class(module, owner)
        if sum(other is module for other in modules.values()) > 1:
            raise ValueError(f"{owner} shares its module with another table. Give each its own.")
        if module.output_size() != config.num_embeddings:
            raise ValueError(
                f"{owner} has {config.num_embeddings} rows, and its module {module.output_size()}. "
                "Make them equal."
            )
        features = config.feature_names or [config.name]
        if unknown := sorted(module.read_only_features.difference(features)):
            raise ValueError(
                f"{owner}: the read-only {unknown} are not among its features, {features}."
            )
