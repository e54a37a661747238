"""The interface of TorchRec's embedding collections, around tables that can only be read."""

from collections.abc import Sequence

import torch
from torch import nn
from torchrec.modules.embedding_configs import (
    BaseEmbeddingConfig,
    EmbeddingBagConfig,
    EmbeddingConfig,
)
from torchrec.modules.embedding_modules import (
    EmbeddingBagCollectionInterface,
    EmbeddingCollectionInterface,
)
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from ..batch.features import Outline
from ..settings import refuse_torchrecs_own

Output = KeyedTensor | dict[str, JaggedTensor]


def _traced(module: nn.Module, replaced: nn.Module) -> nn.Module:
    graph = torch.fx.symbolic_trace(module)
    graph.meta["replaced"] = replaced  # TorchScript knows it by its address, so it must live on
    return graph


class ReadOnlyTables(nn.Module):
    """Takes features, and returns a collection's output."""

    def __init__(
        self, configs: Sequence[BaseEmbeddingConfig], outline: Outline, returns_pair: bool
    ) -> None:
        super().__init__()
        self.configs, self.outline, self.returns_pair = list(configs), outline, returns_pair

    def scriptable(self) -> "ReadOnlyTables":
        """Tables with the same outputs, whose fx graph TorchScript can compile."""
        raise NotImplementedError

    def __prepare_scriptable__(self) -> nn.Module:
        return _traced(self.scriptable(), self)


class ReadOnlyCollection(nn.Module):
    def __init__(self, tables: ReadOnlyTables) -> None:
        super().__init__()
        self.tables = tables

    def forward(self, features: KeyedJaggedTensor, mutate_miss_lengths: bool = True):  # type: ignore[no-untyped-def]
        """The output; `(output, None)` if the trained collection returned a pair.

        It has no annotation, so that TorchScript infers the type of a traced one's result.
        """
        output = self.tables(features)
        return (output, None) if self.tables.returns_pair else output

    def __prepare_scriptable__(self) -> nn.Module:
        return _traced(ReadOnlyCollection(self.tables.scriptable()), self)


class ReadOnlyBags(ReadOnlyCollection, EmbeddingBagCollectionInterface):
    """Pooled tables, with the interface of an `EmbeddingBagCollection`."""

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        refuse_torchrecs_own()
        return self.tables.configs

    def is_weighted(self) -> bool:
        return self.tables.outline.is_weighted


class ReadOnlySequences(ReadOnlyCollection, EmbeddingCollectionInterface):
    """Sequence tables, with the interface of an `EmbeddingCollection`."""

    def embedding_configs(self) -> list[EmbeddingConfig]:
        refuse_torchrecs_own()
        return self.tables.configs

    def need_indices(self) -> bool:
        return self.tables.outline.need_indices

    def embedding_dim(self) -> int:
        return self.tables.configs[0].embedding_dim

    def embedding_names_by_table(self) -> list[list[str]]:
        lookups = self.tables.outline.lookups
        return [[x.name for x in lookups if x.table == own.name] for own in self.tables.configs]
