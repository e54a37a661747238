"""The maps of several tables: a KeyedJaggedTensor of ids to one of rows."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import nn
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from .core.stats import Changes, Stats
from .exporting import exported_remap
from .features import lookups_of, remapped_features, select
from .loading import LoadsWhole
from .module import ManagedCollisionModule
from .remapper import Remapper


class MapsByTable(LoadsWhole):
    """What sharded and unsharded collections of maps have in common."""

    _managed_collision_modules: nn.ModuleDict
    _remapper: Remapper
    _embedding_configs: Sequence[BaseEmbeddingConfig]

    def embedding_configs(self) -> Sequence[BaseEmbeddingConfig]:
        return self._embedding_configs

    @property
    def managed_collision_modules(self) -> dict[str, ManagedCollisionModule]:
        """Each managed table's module. On a rank, it holds and counts that rank's rows only."""
        return cast(dict[str, ManagedCollisionModule], dict(self._managed_collision_modules))

    def evict(self) -> dict[str, torch.Tensor | None]:
        return {name: module.evict() for name, module in self.managed_collision_modules.items()}

    def open_slots(self) -> dict[str, torch.Tensor]:
        return {name: m.open_slots() for name, m in self.managed_collision_modules.items()}

    def stats(self, *, all_ranks: bool = False) -> dict[str, Stats]:
        """Each table's stats. Sharded, `all_ranks` sums them, and every rank must call it."""
        return {name: module.stats() for name, module in self.managed_collision_modules.items()}

    def last_changes(self) -> dict[str, Changes]:
        """What each table admitted and evicted in the latest training call, on this rank."""
        changes = {}
        for name, module in self.managed_collision_modules.items():
            local, first = module.last_changes(), module.id_map._rows.start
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
        _check_tables(managed_collision_modules, embedding_configs)
        modules = {
            config.name: module
            for config in embedding_configs
            if (module := managed_collision_modules[config.name]) is not None
        }
        for name, module in modules.items():
            module.id_map._label = f"Table '{name}'"
        self._managed_collision_modules = nn.ModuleDict(modules)
        self._embedding_configs = embedding_configs
        self.need_preprocess = need_preprocess
        self._remapper = Remapper(modules, lookups_of(embedding_configs), need_preprocess)

    def forward(
        self, features: KeyedJaggedTensor, mutate_miss_lengths: bool = True
    ) -> KeyedJaggedTensor:
        """Lengths never change, whatever `mutate_miss_lengths` is."""
        return _remap_features(self._remapper, self._managed_collision_modules, features)


@torch.fx.wrap
def _remap_features(
    remapper: Remapper, modules: nn.ModuleDict, features: KeyedJaggedTensor
) -> KeyedJaggedTensor:
    """An fx leaf. Passing `modules` keeps them in a traced module, which then sets their mode."""
    if torch.compiler.is_exporting():
        return exported_remap(remapper, features)
    return _remap_eagerly(remapper, features)


@torch.compiler.disable
def _remap_eagerly(remapper: Remapper, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    batch = select(features, remapper.lookups)
    rows = remapper.remap(remapper.preprocess(batch))
    return remapped_features(remapper.lookups, [(batch, rows)])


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
        if sum(other is module for other in modules.values()) > 1:
            raise ValueError(f"{owner} shares its module with another table. Give each its own.")
        if module.output_size() != config.num_embeddings:
            raise ValueError(
                f"{owner} has {config.num_embeddings} rows, and its module {module.output_size()}. "
                "Make them equal."
            )
        features = config.feature_names or [config.name]
        if unknown := sorted(module._read_only_features.difference(features)):
            raise ValueError(
                f"{owner}: the read-only {unknown} are not among its features, {features}."
            )
