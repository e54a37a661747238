"""The methods that all managed embedding collections have, pooled or sequence, sharded or not."""

from collections.abc import Iterator

import torch
from torch import nn

from .collection import HasTables, MapsByTable
from .core.stats import Changes, Stats
from .tables import by_id
from .tables.ranks import Ranks


class ManagedEmbeddings(HasTables):
    """An embedding collection and the maps in front of it."""

    _embedding_module: nn.Module
    _managed_collision_collection: MapsByTable
    _return_remapped_features: bool
    returns_pair = True  # false for the result of `manage`, which returns the output alone

    @property
    def embedding_module(self) -> nn.Module:
        """The embedding collection inside, which takes rows rather than ids."""
        return self._embedding_module

    @property
    def managed_collision_collection(self) -> MapsByTable:
        return self._managed_collision_collection

    @property
    def returns_remapped_features(self) -> bool:
        return self._return_remapped_features

    def stats(self, *, all_ranks: bool = False) -> dict[str, Stats]:
        """Each table's stats. Sharded, `all_ranks` sums them, and every rank must call it."""
        self._tables.refuse_if_sharded()
        return self._managed_collision_collection.stats(all_ranks=all_ranks)

    def last_changes(self) -> dict[str, Changes]:
        """What each table admitted and evicted in the latest training call, on this rank."""
        return self._managed_collision_collection.last_changes()

    def read_vectors(self, table: str, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The float32 vector that each id reads in evaluation, and whether it is the id's own.

        A vector in the store is the id's own. Changes nothing. Sharded, every rank must call it,
        each with any ids.
        """
        return by_id.read_vectors(self._tables, table, ids)

    def write_vectors(self, table: str, ids: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
        """Give each id a row, whatever the admission rule, and set its vector.

        It counts as one step of that table, in which each id is seen once. A full table evicts,
        but no id that was written since the last training step. The last vector given for an id
        wins. Returns which ids were written, and warns unless all were. With a store, ids that
        have no row are written there. Sharded, every rank must call it, with any ids.
        """
        return by_id.write_vectors(self._tables, table, ids, vectors)

    def scan_vectors(self, table: str) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Every id that has a vector of its own, once, in chunks of `(ids, float32 vectors)`.

        Stored ids are included. It changes nothing, and raises if the table takes a training step
        before the scan has ended. Sharded, it yields this rank's share, and waits for no other.

        The chunks are copies of about 4 MB on the table's device, in no fixed order.
        """
        self._tables.refuse_if_sharded()
        return by_id.scan_vectors(self._tables[table])

    def steps(self, table: str) -> int:
        """The table's training steps so far, those before a checkpoint included.

        The first is step 1. Sharded, every rank must call it.
        """
        with self._tables.call("steps", table):
            id_map = self._tables[table].managed_map
        return self._tables.ranks.sum(id_map.steps() if 0 in id_map.partitions else 0)

    def usage(self, table: str, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """How often training has seen each id, and in which step last.

        Both are 0 for an id that has no row and is not stored. Changes nothing. Sharded, every rank
        must call it, each with any ids.

        A read-only feature renews an id's last step without raising its count.
        """
        return by_id.usage(self._tables, table, ids)

    def remove(self, table: str, ids: torch.Tensor) -> torch.Tensor:
        """Delete ids with their vectors, optimizer state, counts, gradients and stored copies.

        Returns which of them had a row or were stored. An id that comes back is new. It is no
        training step. Sharded, every rank must call it, each with any ids.
        """
        return by_id.remove(self._tables, table, ids)

    def expire(self, table: str, *, before: int) -> int:
        """`remove` every id that training last used before step `before`, stored ones included.

        `before` is at most `steps() + 1`. Returns their number, over all ranks. Sharded, every
        rank must call it with the same step.

        It reads all of a store, and lists the ids to delete in a temporary file, at 8 bytes each.
        If the store fails midway, repeat the call.
        """
        return by_id.expire(self._tables, table, before)

    def freeze(self, table: str) -> None:
        """Stop a table from learning, and from admitting and counting ids, whatever the mode.

        A gradient that has not been applied is dropped. Sharded, every rank must call it.
        """
        self._set_frozen(table, True)

    def unfreeze(self, table: str) -> None:
        """Let a table learn and admit ids again. Sharded, every rank must call it."""
        self._set_frozen(table, False)

    def flush(self) -> None:
        """Return once the stores have every evicted row, and raise if they have lost any.

        Sharded and with a store, every rank must call it.
        """
        with self._ranks_with_stores().call("flush"):
            self._tables.flush()

    def close(self) -> None:
        """Flush, and let go of the stores for good, so that another module can write to them.

        A process that exits without it loses nothing. Sharded and with a store, every rank must
        call it.
        """
        with (ranks := self._ranks_with_stores()).call("close"):
            self._tables.flush()
        with ranks.together():
            for name in self._tables.own_stores:
                if (store := self._tables[name].own_store) is not None:
                    store.disconnect(for_good=True)

    def _ranks_with_stores(self) -> Ranks:
        # A program may close its stores after its process group.
        is_collective = self._tables.own_stores and torch.distributed.is_initialized()
        return self._tables.ranks if is_collective else Ranks()

    def _set_frozen(self, table: str, frozen: bool) -> None:
        with self._tables.call("freeze" if frozen else "unfreeze", table):
            own = self._tables[table]
        own.weights.learns = not frozen
        if frozen:
            own.weights.drop_gradient()
        if own.id_map is not None:
            own.id_map.frozen = frozen
        own.weights.stack.recount()
