"""The methods that all managed embedding collections have, pooled or sequence, sharded or not."""

import warnings
from typing import cast

import torch
from torch import nn

from . import vectors as by_id
from .collection import MapsByTable
from .core.stats import Changes, Stats
from .keeper import Keeper
from .loading import LoadsWhole


class ManagedEmbeddings(LoadsWhole):
    """An embedding collection and the maps in front of it."""

    _embedding_module: nn.Module
    _managed_collision_collection: MapsByTable
    _return_remapped_features: bool
    # Set by `manage`: the output is the embedding collection's own, not a pair.
    _returns_bare_output = False

    @property
    def embedding_module(self) -> nn.Module:
        """The embedding collection inside, which takes rows rather than ids."""
        return self._embedding_module

    @property
    def managed_collision_collection(self) -> MapsByTable:
        return self._managed_collision_collection

    @property
    def _keeper(self) -> Keeper:
        return cast(Keeper, self._managed_collision_collection._remapper)

    def stats(self, *, all_ranks: bool = False) -> dict[str, Stats]:
        """Each table's stats. Sharded, `all_ranks` sums them, and every rank must call it."""
        self._warn_if_replaced()
        return self._managed_collision_collection.stats(all_ranks=all_ranks)

    def last_changes(self) -> dict[str, Changes]:
        """What each table admitted and evicted in the latest training call, on this rank."""
        return self._managed_collision_collection.last_changes()

    def read_vectors(self, table: str, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The float32 vector that each id reads in evaluation, and whether it is the id's own.

        A vector in the store is the id's own. Changes nothing. Sharded, every rank must call it,
        each with any ids.
        """
        self._warn_if_replaced()
        return by_id.read_vectors(self._keeper, table, ids)

    def write_vectors(self, table: str, ids: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
        """Give each id a row, whatever the admission rule, and set its vector.

        It is one training step of that table, in which each id is seen once, so a full table
        evicts. The last vector given for an id wins. Returns which ids were written, and warns
        unless all were; with a store it is no step, and ids that have no row are written there.
        Sharded, every rank must call it, each with any ids.
        """
        self._warn_if_replaced()
        return by_id.write_vectors(self._keeper, table, ids, vectors)

    def flush(self) -> None:
        """Return once the stores have every row that this rank evicted. `state_dict()` calls it."""
        for store in self._keeper.stores.values():
            store.flush()

    def close(self) -> None:
        """Flush, and release the stores for good. A process that exits without it loses nothing."""
        self.flush()  # so that a failure leaves all of them open
        for store in self._keeper.stores.values():
            store.close()

    def _warn_if_replaced(self) -> None:
        keeper = self._keeper
        if keeper.sharded_at == keeper.steps:
            warnings.warn(
                f"This collection of the tables {list(keeper.tables)} was sharded, and it is the "
                "sharded copy that trains. Reach that through the model's `module` attribute.",
                RuntimeWarning,
                stacklevel=3,
            )
