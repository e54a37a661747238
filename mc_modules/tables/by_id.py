"""Reads, writes, lists and removes a table's ids, in its rows and in its store.

Sharded, every rank makes each call but `scan_vectors`, with any ids, and acts on those it owns.
"""

import tempfile
import warnings
from collections.abc import Iterator

import numpy as np
import torch

from ..core import lifecycle
from ..core.checks import as_ids
from ..core.lifecycle import CHUNK
from ..core.state import COUNT_BITS, MAX_STEP
from ..store.drivers import CHUNK_ROWS
from ..store.records import Records
from ..store.table_store import TableStore
from .ownership import claim
from .paging import Found, Missing, find_stored
from .ranks import Delivery
from .stack import Stack
from .table import Columns, Table
from .table_set import TableSet

_SCAN_BYTES = 4 << 20


def read_vectors(
    tables: TableSet, name: str, ids: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The vector that each id reads in evaluation, and whether it is the id's own."""
    with tables.call("read_vectors", name):
        flat = _checked_ids(table := tables[name], ids, writes=False)
    delivery, asked = _to_owners(table, flat)
    found = table.managed_map.find(asked) >= 0
    vectors = table.weight[table.managed_map.peek(asked)].float()
    if (stored := find_stored(table, asked)) is not None:
        vectors[stored.places] = stored.records.vectors[stored.picks].to(vectors)
        found[stored.places] = True
    shape = *ids.shape, table.config.embedding_dim
    return delivery.reply(vectors).view(shape), delivery.reply(found).view(ids.shape)


def usage(tables: TableSet, name: str, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each id's count and the step of its last use, from its row or else from the store."""
    with tables.call("usage", name):
        flat = _checked_ids(table := tables[name], ids, writes=False)
    delivery, asked = _to_owners(table, flat)
    uses = lifecycle.uses_of(table.managed_map, asked)
    if (stored := find_stored(table.store_owner(), asked)) is not None:
        uses[stored.places] = stored.records.uses[stored.picks].to(uses.device)
    return lifecycle.counts_and_steps(delivery.reply(uses).view(ids.shape))


def scan_vectors(table: Table) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Chunks of this rank's ids and their float32 vectors. Bad arguments raise at the call."""
    id_map = table.managed_map
    table.prepare(writes=False)
    version = id_map.calls, id_map.resets

    def refuse_if_changed() -> None:
        if (id_map.calls, id_map.resets) != version:
            raise RuntimeError(
                f"Table '{table.name}' was trained or loaded during scan_vectors(), which could "
                "then miss ids or repeat them. Finish the scan first."
            )

    def chunks() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        refuse_if_changed()
        size = min(max(_SCAN_BYTES // (4 * table.config.embedding_dim), 1), CHUNK)
        for records in table.scan(size, Columns.VECTORS):
            yield records.ids.to(id_map.device), records.vectors.to(id_map.device).float()
            refuse_if_changed()

    return chunks()


def write_vectors(
    tables: TableSet, name: str, ids: torch.Tensor, vectors: torch.Tensor
) -> torch.Tensor:
    """Set the vectors of `ids`, in the table or its store. Returns which were written."""
    with tables.call("write_vectors", name):
        flat = _checked_ids(table := tables[name], ids, writes=True)
        vectors = _checked_vectors(table, ids, vectors)
    delivery, asked = _to_owners(table, flat)
    written = delivery.reply(_write(table, asked, delivery.send(vectors))).view(ids.shape)
    if not written.all():
        warnings.warn(
            f"Table '{name}' had no room for {int((~written).sum())} of these ids, and their "
            "vectors were not written. Give it about a ninth more rows than ids, or a store.",
            RuntimeWarning,
            stacklevel=3,
        )
    return written


def _write(table: Table, ids: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    """Give each of this rank's `ids` the last of its `vectors`."""
    distinct, copies = ids.unique(return_inverse=True)
    places = torch.arange(len(copies), device=copies.device)
    vectors = vectors[torch.zeros_like(distinct).scatter_reduce_(0, copies, places, "amax")]
    stored = find_stored(table, distinct, writes=True)
    # A store takes new ids itself, so that no load leaves every row held.
    stepped = distinct if table.store is None else distinct[table.managed_map.find(distinct) >= 0]
    stack = Stack([table], [table.name], is_write=True)
    stack.refresh(stack.remap(stepped, np.array([[0, len(stepped)]])))
    rows = table.managed_map.find(distinct)
    table.weight[rows[rows >= 0]] = vectors[rows >= 0]
    table.weights.copy_to_states(rows)
    if table.store is None:
        return rows[copies] >= 0
    _write_to_store(table.store, distinct.cpu(), vectors.cpu(), (rows < 0).cpu(), stored)
    return torch.ones_like(ids, dtype=torch.bool)


def _write_to_store(
    store: TableStore,
    ids: torch.Tensor,
    vectors: torch.Tensor,
    rowless: torch.Tensor,
    stored: Found | None,
) -> None:
    """Write the `rowless` of distinct `ids`. Those that were `stored` keep state and count."""
    step = store.id_map.steps()
    store.id_map.counters.store_writes += int(rowless.sum())
    if stored is not None:
        known = stored.used_at(step, None).pick(torch.from_numpy(stored.picks))
        store.put(known._replace(vectors=vectors[stored.places]))
        rowless[stored.places] = False
    uses = torch.full_like(ids, step << COUNT_BITS | 1)
    store.put(Records(ids, uses, vectors, {}).pick(rowless))


def remove(tables: TableSet, name: str, ids: torch.Tensor) -> torch.Tensor:
    """Remove `ids`. Returns which had a row or were stored. All that can fail comes first."""
    with tables.call("remove", name):
        flat = _checked_ids(table := tables[name], ids, writes=True)
    delivery, asked = _to_owners(table, flat)
    store = _prepare_to_remove(table).store
    rows = table.managed_map.find(asked)
    found = rows >= 0
    if store is not None:
        with table.ranks.together():
            if table.rows:
                missing = Missing.among(asked, rows)
                wanted, copies = np.unique(missing.ids, return_inverse=True)
                found[missing.places[store.has(wanted)[copies]]] = True
        store.delete(asked[found])
    _take_out(table, asked, lifecycle.distinct_rows(rows))
    if found.any():
        table.shared.dry_since = None
    table.weights.stack.recount()
    return delivery.reply(found).view(ids.shape)


def expire(tables: TableSet, name: str, before: int) -> int:
    """Remove the ids that were last used before a step. Returns their number over all ranks."""
    with tables.call("expire", name) as arguments:
        table = tables[name]
        taken = id_map.steps() if (id_map := table.managed_map).partitions else MAX_STEP
        newest = lifecycle.newest_expired(before, taken, f"Table '{name}'")
        arguments.append(f"before={int(before)}")
    owner, removed = _prepare_to_remove(table), 0
    with table.ranks.together(slow=True):
        for ids, rows in _expired(owner, newest):
            if owner.store is not None:
                owner.store.make_room()
                owner.store.delete(ids)
            _take_out(table, ids, rows)
            removed += len(ids)
            table.shared.dry_since = None
    table.weights.stack.recount()
    return table.ranks.sum(removed)


def _prepare_to_remove(table: Table) -> Table:
    """Refuse on every rank what cannot be removed on one. Returns the store's owner."""
    with table.ranks.together():
        for own in table.shared_tables():
            own.prepare(writes=True)
        owner = table.store_owner()
        if owner.store is not None and table.rows:
            owner.store.refuse_unless_it_deletes()
    if owner.store is not None:
        claim([owner], table.ranks)
        with table.ranks.together():
            owner.store.make_room()
    return owner


def _expired(owner: Table, newest: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Chunks of the ids whose `uses` are at most `newest`, with the rows of those that have one.

    Stored ids come first: once an id has lost its row, its outdated copy would count again.
    """
    id_map = owner.managed_map
    if owner.store is not None:
        with tempfile.TemporaryFile() as spool:  # a user's store may not bear deletes in a scan
            for records in owner.scan(CHUNK_ROWS, Columns.NONE, in_rows=False):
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
        for own in table.shared_tables():
            own.weights.wipe(rows)
        lifecycle.free_rows(table.managed_map, rows)


def _checked_ids(table: Table, ids: torch.Tensor, writes: bool) -> torch.Tensor:
    """`ids`, flat and as the map takes them, once the table is ready for them."""
    id_map = table.managed_map
    flat = table.hashed(as_ids(ids, id_map.label).view(-1).to(id_map.device))
    table.prepare(writes)
    return flat


def _checked_vectors(table: Table, ids: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    shape, owner = (*ids.shape, table.config.embedding_dim), f"Table '{table.name}'"
    if not isinstance(vectors, torch.Tensor):
        raise TypeError(f"{owner}: vectors must be a tensor, not {type(vectors).__name__}.")
    if vectors.shape != shape:
        raise ValueError(
            f"{owner}: these ids need vectors of shape {list(shape)}, not {list(vectors.shape)}."
        )
    return vectors.detach().to_dense().reshape(-1, shape[-1]).to(table.weight)


def _to_owners(table: Table, ids: torch.Tensor) -> tuple[Delivery, torch.Tensor]:
    """The way to the ranks that hold `ids`, and the ids that have come here by it."""
    delivery = Delivery(table.ranks, table.owner_ranks(ids) if table.ranks else ids)
    return delivery, delivery.send(ids)
