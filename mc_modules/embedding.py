"""Unsharded embedding collections that take raw ids."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn, cast

import torch
from torch import nn
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.modules.embedding_modules import (
    EmbeddingBagCollection,
    EmbeddingBagCollectionInterface,
    EmbeddingCollection,
    EmbeddingCollectionInterface,
)
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from .batch.features import Batch, Lookup, lookups_of
from .batch.outputs import assemble, remapped_features
from .batch.select import select
from .collection import ManagedCollisionCollection, enters_graph
from .core.guards import keeps_values
from .core.leaves import kept_by_graph
from .inference.collections import ReadOnlyBags, ReadOnlySequences
from .inference.quantizing import (
    become,
    conversion_of,
    is_preparing_inference,
    keep_from_pytorch,
    tables_from,
    unmark,
)
from .interface import ManagedEmbeddings
from .legacy.states import State, embeddings_state
from .settings import (
    Embeddings,
    check_configs,
    check_map_class,
    check_modules,
    refuse_torchrecs_own,
    tables_in,
)
from .store.locations import StoreOption, stores_by_table
from .tables.lookup import look_up
from .tables.module_weights import ModuleStack
from .tables.optimizers import group_of, nested_optimizers, note_optimizer
from .tables.starting import draw_sample
from .tables.table_set import TableSet, stage
from .tables.wrappers import is_sharded_module

# The output, and the remapped features if they were asked for.
Outputs = tuple[KeyedTensor | dict[str, JaggedTensor], KeyedJaggedTensor | None]


@torch.compiler.disable
def take_batch(tables: TableSet, features: KeyedJaggedTensor, with_remapped: bool) -> Outputs:
    """The path of a batch in one process."""
    with stage("route"):
        batch, reads = _route(tables, features)
    with stage("remap"):
        step = tables.remap(reads)
    with stage("refresh"):
        tables.refresh(step)
    with stage("look_up"):
        vectors = look_up(step, reads, tables.outline.pooled)
    with stage("return"):
        output = assemble(tables.outline, batch, vectors)
    return output, remapped_features(batch, step.rows) if with_remapped else None


def trace_batch(tables: TableSet, features: KeyedJaggedTensor, with_remapped: bool) -> Outputs:
    """The same in evaluation, in ops that a graph can hold."""
    batch, reads = _route(tables, features)
    rows = tables.traced_rows(reads)
    vectors = cast(ModuleStack, tables.weights).read(replace(reads, ids=rows), None)
    output = assemble(tables.outline, batch, vectors)
    return output, remapped_features(batch, rows) if with_remapped else None


def _route(tables: TableSet, features: KeyedJaggedTensor) -> tuple[Batch, Batch]:
    """The checked batch, with the user's ids and with those that the maps take."""
    batch = select(features, tables.outline)
    tables.refuse_bad_rows(batch)
    return batch, tables.hashed(batch)


@torch.fx.wrap
def embed(
    maps: nn.Module,
    embeddings: nn.Module,
    tables: TableSet,
    features: KeyedJaggedTensor,
    with_remapped: bool,
    *kept: nn.Module,
) -> Outputs:
    """An fx leaf. Given the modules, a traced module keeps them and sets their mode."""
    check_modules(maps, embeddings, tables)
    path = trace_batch if enters_graph(tables, features) else take_batch
    return path(tables, features, with_remapped)


def _outline(configs: Sequence[BaseEmbeddingConfig]) -> tuple[dict[str, int], list[Lookup]]:
    return {config.name: config.num_embeddings for config in configs}, lookups_of(configs)


class _UnshardedEmbeddings(ManagedEmbeddings):
    _embedding_module: Embeddings
    _managed_collision_collection: ManagedCollisionCollection

    def __init__(
        self,
        kind: type[Embeddings],
        embeddings: Embeddings,
        maps: ManagedCollisionCollection,
        return_remapped_features: bool,
        store: StoreOption,
    ) -> None:
        super().__init__()
        _check_kind(embeddings, kind)
        _, configs = tables_in(embeddings)
        if not isinstance(maps, ManagedCollisionCollection):
            raise TypeError(
                f"Expected a mc_modules.ManagedCollisionCollection, not a "
                f"{type(maps).__module__}.{type(maps).__name__}. Import it from mc_modules."
            )
        check_map_class(maps, "A managed collection")
        if _outline(configs) != _outline(maps.embedding_configs()):
            raise ValueError(
                "The embedding collection and the ManagedCollisionCollection differ in their "
                "tables, sizes or features. Build both from the same list of configs."
            )
        check_configs(configs)
        self._managed_collision_collection = maps
        self._embedding_module = embeddings
        self._return_remapped_features = return_remapped_features
        self._tables = maps.tables_for(
            embeddings, stores_by_table(store, maps.managed_collision_modules)
        )
        check_modules(maps, embeddings, self._tables)
        for own in self._tables.stores:
            own.open()
        self._start_untrained()

    def __setstate__(self, state: State) -> None:
        super().__setstate__(embeddings_state(state))

    def __setattr__(self, name: str, value: Any) -> None:
        # DistributedModelParallel assigns what it made of the children of a module that it skips.
        if name == "_embedding_module" and is_sharded_module(value):
            self._refuse_other_sharders()
        if name == "_embedding_module" and self._modules.get(name, value) is not value:
            self._tables = self._tables_around(value)
        super().__setattr__(name, value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if is_sharded_module(module):  # shard_modules' way to do the same
            self._refuse_other_sharders()
        super().add_module(name, module)

    def _refuse_other_sharders(self) -> NoReturn:
        raise RuntimeError(
            f"The embedding collection inside a {type(self).__name__} was sharded without its "
            "id maps. Pass sharders=sharding.default_sharders() to the planner and to "
            "DistributedModelParallel. Sharders match the exact class, so wrap the "
            "collection rather than subclass it."
        )

    def _tables_around(self, embeddings: nn.Module) -> TableSet:
        """The tables, with the weights of a collection that replaces the one inside."""
        kind = EmbeddingBagCollection if self._tables.outline.pooled else EmbeddingCollection
        if not isinstance(embeddings, kind):
            raise TypeError(
                f"The {kind.__name__} inside a {type(self).__name__} cannot be replaced by a "
                f"{type(embeddings).__name__}, whose rows could not be refreshed. To fuse an "
                "optimizer, shard the model with sharding.default_sharders(fused_params=...)."
            )
        _check_kind(embeddings, kind)
        self._tables.flush()
        for store in self._tables.stores:
            store.disconnect()
        return self._managed_collision_collection.tables_for(embeddings, self._tables.own_stores)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        """Quantization marks what it will swap while it walks through these."""
        yield from super().named_children()
        if "qconfig" in vars(self):
            keep_from_pytorch(self, cast(ModuleStack, self._tables.weights).holders.values())

    def __delattr__(self, name: str) -> None:
        """See `inference.quantizing`."""
        super().__delattr__(name)
        if name != "qconfig":
            return
        original, swapped = self._tables.recipe.args[-1], self._embedding_module  # type: ignore[union-attr]
        if swapped is not original or is_preparing_inference():
            self._modules["_embedding_module"] = original  # so that a failure loses nothing
            convert = conversion_of(original, swapped)
            try:
                tables = tables_from(self._tables, self.returns_pair, convert)
            except BaseException:
                unmark(self)
                raise
            become(self, (ReadOnlyBags if tables.outline.pooled else ReadOnlySequences)(tables))

    def _apply(
        self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
    ) -> "_UnshardedEmbeddings":
        emptied = not keeps_values(fn, self.device)
        super()._apply(fn, recurse)
        if emptied and recurse:
            self._start_untrained()
            for table in self._tables.tables.values():
                draw_sample(table)
        return self

    def _start_untrained(self) -> None:
        for table in self._tables.tables.values():
            table.note_load()
            table.zero_fallback_rows()

    def forward(self, features: KeyedJaggedTensor, mutate_miss_lengths: bool = True) -> Any:
        """`(output, remapped features or None)`; for the result of `manage`, the output alone."""
        maps, wanted = self._managed_collision_collection, self._return_remapped_features
        kept = kept_by_graph(self, features)
        result = embed(maps, self._embedding_module, self._tables, features, wanted, *kept)
        if not self.returns_pair:
            return result[0]
        return result[0], result[1] if wanted else None

    def attach_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Make known an optimizer that would not be found, and keep it alive until the next."""
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"Expected an optimizer, not {type(optimizer).__name__}.")
        if not any(group_of(optimizer, weight) for weight in self.parameters()):
            raise ValueError(
                f"This optimizer trains none of the tables {list(self._tables.tables)}. "
                "Build it from this collection's parameters()."
            )
        for inner in nested_optimizers(optimizer):
            note_optimizer(inner)
        self._tables.attached = [optimizer]

    @property
    def device(self) -> torch.device:
        return next(iter(self._tables.tables.values())).weight.device

    def reset_parameters(self) -> None:
        """Return to the untrained state: empty maps, and fresh weights. A store keeps its rows."""
        self._tables.refuse_tied_weights()
        for table in self._tables.tables.values():
            if not table.weight.is_meta:
                table.reset()


class ManagedCollisionEmbeddingBagCollection(_UnshardedEmbeddings, EmbeddingBagCollectionInterface):
    """An `EmbeddingBagCollection` behind id maps: features to `(KeyedTensor, features or None)`.

    Args:
        embedding_bag_collection: The tables.
        managed_collision_collection: Their maps, built from the same configs.
        return_remapped_features: Also return the features with rows in place of ids.
        allow_in_place_embed_weight_update: Has no effect: rows are always refreshed in place.
        store: Where evicted rows are kept until their ids return: a `MemoryStore()` or another
            store of `mc_modules.store`, a folder or a `redis://` URL. One for all tables, or a dict
            by table name.
    """

    def __init__(
        self,
        embedding_bag_collection: EmbeddingBagCollection,
        managed_collision_collection: ManagedCollisionCollection,
        return_remapped_features: bool = False,
        allow_in_place_embed_weight_update: bool = False,
        *,
        store: StoreOption = None,
    ) -> None:
        arguments = embedding_bag_collection, managed_collision_collection, return_remapped_features
        super().__init__(EmbeddingBagCollection, *arguments, store)

    @property
    def _embedding_bag_collection(self) -> EmbeddingBagCollection:
        return self._embedding_module

    @property
    def embedding_bags(self) -> nn.ModuleDict:
        return self._embedding_module.embedding_bags

    def embedding_bag_configs(self) -> list[BaseEmbeddingConfig]:
        # TorchRec's sharder of feature processors takes any collection in them for a plain one.
        if sys._getframe(1).f_globals.get("__name__") == "torchrec.distributed.embeddingbag":
            self._refuse_other_sharders()
        refuse_torchrecs_own()
        return self._embedding_module.embedding_bag_configs()

    def is_weighted(self) -> bool:
        return self._embedding_module.is_weighted()


class ManagedCollisionEmbeddingCollection(_UnshardedEmbeddings, EmbeddingCollectionInterface):
    """An `EmbeddingCollection` behind id maps: features to `(dict of sequences, features or None)`.

    The arguments are as for `ManagedCollisionEmbeddingBagCollection`. With `need_indices`, the
    sequences' weights are the raw ids.
    """

    def __init__(
        self,
        embedding_collection: EmbeddingCollection,
        managed_collision_collection: ManagedCollisionCollection,
        return_remapped_features: bool = False,
        allow_in_place_embed_weight_update: bool = False,
        *,
        store: StoreOption = None,
    ) -> None:
        arguments = embedding_collection, managed_collision_collection, return_remapped_features
        super().__init__(EmbeddingCollection, *arguments, store)

    @property
    def _embedding_collection(self) -> EmbeddingCollection:
        return self._embedding_module

    @property
    def embeddings(self) -> nn.ModuleDict:
        return self._embedding_module.embeddings

    def embedding_configs(self) -> list[BaseEmbeddingConfig]:
        refuse_torchrecs_own()
        return self._embedding_module.embedding_configs()

    def need_indices(self) -> bool:
        return self._embedding_module.need_indices()

    def embedding_dim(self) -> int:
        return self._embedding_module.embedding_dim()

    def embedding_names_by_table(self) -> list[list[str]]:
        return self._embedding_module.embedding_names_by_table()


def refuse_feature_processors(embeddings: nn.Module) -> None:
    """Raise if a collection that is to be managed has feature processors around it already."""
    if isinstance(embeddings, FeatureProcessedEmbeddingBagCollection):
        raise TypeError(
            "A FeatureProcessedEmbeddingBagCollection goes around a managed collection, not inside "
            "it: FeatureProcessedEmbeddingBagCollection(mc_modules.manage(bags), processors)."
        )


def _check_kind(embeddings: nn.Module, kind: type[Embeddings]) -> None:
    refuse_feature_processors(embeddings)
    if not isinstance(embeddings, kind):
        raise TypeError(f"Expected TorchRec's {kind.__name__}, not {type(embeddings).__name__}.")
    if type(embeddings).forward is not kind.forward:
        raise TypeError(
            f"{type(embeddings).__name__} overrides forward, which a managed collection would not "
            f"call. Manage a plain {kind.__name__}, and wrap the result."
        )
