"""What the private objects in a pickle of version 1 become. `names` leads here."""

from typing import Any

import torch
from torch import nn
from torchrec.modules.embedding_configs import EmbeddingConfig
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from ..collection import ManagedCollisionCollection, enters_graph
from ..embedding import Outputs, take_batch, trace_batch
from ..tables.table_set import TableSet


class Remnant:
    """Takes the place of a private object in an old pickle, of which a few fields are read."""


class Remapper(TableSet):
    """The tables of a collection of maps, with the stores of the embedding collection around it."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        features: dict[str, list[str]] = {}
        for lookup in state["lookups"]:
            features.setdefault(lookup.table, []).append(lookup.feature)
        configs = [  # maps alone need no size but their own, and no width
            EmbeddingConfig(1, 1, name, feature_names=names) for name, names in features.items()
        ]
        built = ManagedCollisionCollection.build_tables(
            nn.ModuleDict(state["by_table"]), configs, state["hashes"], None, {}
        )
        super().__init__(list(built.tables.values()), built.outline, recipe=built.recipe)
        self.first_stores = {name: own.store for name, own in state.get("stores", {}).items()}


@torch.fx.wrap
def embed(
    maps: Any, embeddings: nn.Module, features: KeyedJaggedTensor, with_remapped: bool
) -> Outputs:
    """The leaf of a traced embedding collection, which kept its tables in its maps."""
    if not hasattr(maps, "embedding_tables"):
        maps.embedding_tables = maps.tables_for(embeddings, maps.first_stores)
    path = trace_batch if enters_graph(maps.embedding_tables, features) else take_batch
    return path(maps.embedding_tables, features, with_remapped)
