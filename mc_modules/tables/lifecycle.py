"""Lists a table's ids, tells how they were used, and removes them from its rows and its store.

Sharded, every rank makes each call but `scan_vectors`, and acts on the ids that it owns.
"""

import tempfile
from collections.abc import Iterator

import numpy as np
import torch

from ..core import lifecycle
from ..core.lifecycle import CHUNK
from ..core.state import MAX_STEP
from ..store.drivers import CHUNK_ROWS
from .by_id import deliver
from .ownership import claim
from .paging import find_ids, rowless
from .table import Columns, Table
from .table_set import TableSet

_SCAN_BYTES = 4 << 20


def steps(tables: TableSet, name: str) -> int:
    """The table's training steps so far."""
    with tables.ranks.call("steps", name):
        id_map = tables[name].managed_map
    return tables.ranks.sum(lifecycle.steps_of(id_map) if 0 in id_map.partitions else 0)


def set_frozen(tables: TableSet, name: str, frozen: bool) -> None:
    """Stop or restart both a table's learning and its admission."""
    with tables.ranks.call("freeze" if frozen else "unfreeze", name):
        table = tables[name]
    table.set_frozen(frozen)
    table.weights.stack.recount()


def usage(tables: TableSet, name: str, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each id's count and the step of its last use, from its row or else from the store."""
    table, delivery, asked = deliver(tables, "usage", name, ids, writes=False)
    uses = lifecycle.uses_of(table.managed_map, asked)
    if (stored := find_ids(table.keeper(), asked)) is not None:
        uses[stored.places] = stored.records.uses[stored.picks].to(uses.device)
    return lifecycle.counts_and_steps(delivery.reply(uses).view(ids.shape))


def remove(tables: TableSet, name: str, ids: torch.Tensor) -> torch.Tensor:
    """Remove `ids`. Returns which had a row or were stored. All that can fail comes first."""
    table, delivery, asked = deliver(tables, "remove", name, ids, writes=True)
    keeper = _prepare_to_remove(table)
    rows = table.managed_map.find(asked)
    found = rows >= 0
    if keeper.store is not None:
        with table.ranks.together():
            if table.rows:
                places, missing = rowless(asked, rows)
                wanted, copies = np.unique(missing, return_inverse=True)
                found[places[keeper.store.has(wanted)[copies]]] = True
        keeper.store.delete(asked[found])
    _take_out(table, asked, lifecycle.distinct_rows(rows))
    if found.any():
        table.shared.dry_since = None
    table.weights.stack.recount()
    return delivery.reply(found).view(ids.shape)


def expire(tables: TableSet, name: str, before: int) -> int:
    """Remove the ids that were last used before a step. Returns their number over all ranks."""
    with tables.ranks.call("expire", name) as arguments:
        table = tables[name]
        taken = lifecycle.steps_of(id_map) if (id_map := table.managed_map).partitions else MAX_STEP
        newest = lifecycle.newest_expired(before, taken, f"Table '{name}'")
        arguments.append(f"before={int(before)}")
    keeper, removed = _prepare_to_remove(table), 0
    with table.ranks.together(slow=True):
        for ids, rows in _expired(keeper, newest):
            if keeper.store is not None:
                keeper.store.make_room()
                keeper.store.delete(ids)
            _take_out(table, ids, rows)
            removed += len(ids)
            table.shared.dry_since = None
    table.weights.stack.recount()
    return table.ranks.sum(removed)


def scan_vectors(tables: TableSet, name: str) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Chunks of this rank's ids and their float32 vectors. Bad arguments raise at the call."""
    table = tables[name]
    id_map = table.managed_map
    table.prepare(writes=False)
    version = id_map.calls, id_map.resets

    def refuse_if_changed() -> None:
        if (id_map.calls, id_map.resets) != version:
            raise RuntimeError(
                f"Table '{name}' was trained or loaded during scan_vectors(), which could then "
                "miss ids or repeat them. Finish the scan first."
            )

    def chunks() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        refuse_if_changed()
        size = min(max(_SCAN_BYTES // (4 * table.config.embedding_dim), 1), CHUNK)
        for records in table.scan(size, Columns.VECTORS):
            yield records.ids.to(id_map.device), records.vectors.to(id_map.device).float()
            refuse_if_changed()

    return chunks()


def _prepare_to_remove(table: Table) -> Table:
    """Refuse on every rank what cannot be removed on one. Returns the table's keeper."""
    with table.ranks.together():
        for sharer in table.sharers():
            sharer.prepare(writes=True)
        keeper = table.keeper()
        if keeper.store is not None and table.rows:
            keeper.store.refuse_unless_it_deletes()
    if keeper.store is not None:
        claim([keeper], table.ranks)
        with table.ranks.together():
            keeper.store.make_room()
    return keeper


def _expired(keeper: Table, newest: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Chunks of the ids whose `uses` are at most `newest`, with the rows of those that have one.

    Stored ids come first: once an id has lost its row, its outdated copy would count again.
    """
    id_map = keeper.managed_map
    if keeper.store is not None:
        with tempfile.TemporaryFile() as spool:  # a user's store may not bear deletes in a scan
            for records in keeper.scan(CHUNK_ROWS, Columns.NONE, in_rows=False):
                spool.write(records.ids[records.uses <= newest].numpy().tobytes())
            spool.seek(0)
            while block := bytearray(spool.read(8 * CHUNK)):
                ids = torch.frombuffer(block, dtype=torch.int64).to(id_map.device)
                yield ids, ids[:0]
    for rows in lifecycle.owned_rows(id_map, CHUNK, newest):
        yield id_map.ids[rows], rows


def _take_out(table: Table, ids: torch.Tensor, rows: torch.Tensor) -> None:
    """The rows are freed last, so that a call that was interrupted can be repeated."""
    lifecycle.forget_counts(table.managed_map, ids)
    if len(rows):
        for sharer in table.sharers():
            sharer.weights.wipe(rows)
        lifecycle.free_rows(table.managed_map, rows)
