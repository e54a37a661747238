"""Reads and writes a table's vectors by id. Sharded, every rank makes each call, with any ids."""

import warnings

import numpy as np
import torch

from ..core.checks import as_ids
from ..store.paging import Fetch, Found
from ..store.records import Records
from ..store.table_store import TableStore
from .ranks import Delivery
from .stack import Stack
from .table import Table
from .table_set import TableSet


def deliver(
    tables: TableSet, call: str, name: str, ids: torch.Tensor, writes: bool
) -> tuple[Table, Delivery, torch.Tensor]:
    """Open a `call`. Gives a table, the way to the owners of `ids`, and this rank's own."""
    with tables.ranks.call(call, name):
        table, flat = _checked(tables, name, ids, writes)
    return _delivered(table, flat)


def _checked(
    tables: TableSet, name: str, ids: torch.Tensor, writes: bool
) -> tuple[Table, torch.Tensor]:
    table = tables[name]
    id_map = table.managed_map
    flat = table.hashed(as_ids(ids, id_map.label).view(-1).to(id_map.device))
    table.prepare(writes)
    return table, flat


def _delivered(table: Table, ids: torch.Tensor) -> tuple[Table, Delivery, torch.Tensor]:
    delivery = Delivery(table.ranks, table.owner_ranks(ids) if table.ranks else ids)
    return table, delivery, delivery.send(ids)


def _checked_vectors(table: Table, ids: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    shape, owner = (*ids.shape, table.config.embedding_dim), f"Table '{table.name}'"
    if not isinstance(vectors, torch.Tensor):
        raise TypeError(f"{owner}: vectors must be a tensor, not {type(vectors).__name__}.")
    if vectors.shape != shape:
        raise ValueError(
            f"{owner}: these ids need vectors of shape {list(shape)}, not {list(vectors.shape)}."
        )
    return vectors.to_dense().reshape(-1, shape[-1]).to(table.weight)


def fetch(table: Table, ids: torch.Tensor, to_write: bool = False) -> Found | None:
    """What the table's store, if it has one, has of those of `ids` that have no row."""
    if table.store is None:
        return None
    with table.ranks.together():
        if to_write and table.rows:
            table.store.prepare_to_evict(learns=False)
        found = Fetch(table.store, ids).finish()
    return found


def read_vectors(
    tables: TableSet, name: str, ids: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The vector that each id reads in evaluation, and whether it is the id's own."""
    table, delivery, asked = deliver(tables, "read_vectors", name, ids, writes=False)
    found = table.managed_map.find(asked) >= 0
    vectors = table.weight[table.managed_map.peek(asked)].float()
    if (stored := fetch(table, asked)) is not None:
        vectors[stored.places] = stored.records.vectors[stored.picks].to(vectors)
        found[stored.places] = True
    return (
        delivery.reply(vectors).view(*ids.shape, table.config.embedding_dim),
        delivery.reply(found).view(ids.shape),
    )


@torch.no_grad()
def write_vectors(
    tables: TableSet, name: str, ids: torch.Tensor, vectors: torch.Tensor
) -> torch.Tensor:
    """Set the vectors of `ids`, in the table or its store. Returns which were written."""
    with tables.ranks.call("write_vectors", name):
        table, flat = _checked(tables, name, ids, writes=True)
        given = _checked_vectors(table, ids, vectors)
    table, delivery, asked = _delivered(table, flat)
    distinct, copies = asked.unique(return_inverse=True)
    given = delivery.send(given)
    places = torch.arange(len(copies), device=copies.device)
    given = given[torch.zeros_like(distinct).scatter_reduce_(0, copies, places, "amax")]
    stored = fetch(table, distinct, to_write=True)
    if table.store is None:  # a store takes new ids itself, so that no load leaves every row held
        stack = Stack([table], [name], is_write=True)
        stack.refresh(stack.remap(distinct, np.array([[0, len(distinct)]])))
    rows = table.managed_map.find(distinct)
    table.weight[rows[rows >= 0]] = given[rows >= 0]
    table.weights.copy_to_states(rows)
    if table.store is not None:
        _write_to_store(table.store, distinct, given, rows < 0, stored)
        table.managed_map.counters.store_writes += int((rows < 0).sum())
        return torch.ones(ids.shape, dtype=torch.bool, device=asked.device)
    written = delivery.reply(rows[copies] >= 0).view(ids.shape)
    if not written.all():
        warnings.warn(
            f"Table '{name}' had no room for {int((~written).sum())} of these ids, and their "
            "vectors were not written. Give it about a ninth more rows than ids, or a store.",
            RuntimeWarning,
            stacklevel=2,
        )
    return written


def _write_to_store(
    store: TableStore,
    ids: torch.Tensor,
    vectors: torch.Tensor,
    rowless: torch.Tensor,
    stored: Found | None,
) -> None:
    """Write the `rowless` of distinct `ids`. Those that were `stored` keep their state and uses."""
    if not rowless.any():
        return
    records = Records(ids.cpu(), store.seen_once(ids).cpu(), vectors.cpu(), {})
    is_new = rowless.to("cpu", copy=True)
    if stored is not None:
        places = stored.places.cpu()
        known = stored.records.pick(stored.picks)._replace(vectors=records.vectors[places])
        store.put(known.pick(is_new[places]), is_edit=True)
        is_new[places] = False
    store.put(records.pick(is_new), is_edit=True)
