"""What the private objects in a pickle of version 1 become. `names` leads here."""

from typing import Any

import torch
from torch import nn
from torchrec.modules.embedding_configs import EmbeddingConfig

from ..collection import ManagedCollisionCollection
from ..embedding import take_batch
from ..tables.table_set import TableSet


class Remnant:
    """Takes the place of a private object in an old pickle, of which a few fields are read."""


class Remapper(TableSet):
    """The tables of a collection of maps, with the stores of the embedding collection around it."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        modules, features = state["by_table"], {lookup.table: [] for lookup in state["lookups"]}  # type: ignore[var-annotated]
        for lookup in state["lookups"]:
            features[lookup.table].append(lookup.feature)
        configs = [  # maps alone need no size but their own, and no width
            EmbeddingConfig(1, 1, name, feature_names=names) for name, names in features.items()
        ]
        built = ManagedCollisionCollection.build_tables(
            nn.ModuleDict(modules), configs, state["hashes"], None, {}
        )
        super().__init__(list(built.tables.values()), built.outline, recipe=built.recipe)
        self.first_stores = {name: own.store for name, own in state.get("stores", {}).items()}


@torch.fx.wrap
def embed(maps: Any, embeddings: nn.Module, features: Any, with_remapped: bool) -> Any:
    """The leaf of a traced embedding collection, which kept its tables in its maps."""
    if not hasattr(maps, "embedding_tables"):
        maps.embedding_tables = maps.tables_for(embeddings, maps.first_stores)
    return take_batch(maps.embedding_tables, features, with_remapped)
