"""Reads and writes a table's vectors by id. Sharded, every rank makes each call, with any ids."""

import warnings

import numpy as np
import torch

from ..core.checks import as_ids
from ..core.state import COUNT_BITS
from ..store.records import Records
from ..store.table_store import TableStore
from .paging import Found, find_ids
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


def read_vectors(
    tables: TableSet, name: str, ids: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The vector that each id reads in evaluation, and whether it is the id's own."""
    table, delivery, asked = deliver(tables, "read_vectors", name, ids, writes=False)
    found = table.managed_map.find(asked) >= 0
    vectors = table.weight[table.managed_map.peek(asked)].float()
    if (stored := find_ids(table, asked)) is not None:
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
    stored = find_ids(table, distinct, writes=True)
    # A store takes new ids itself, so that no load leaves every row held.
    stepped = distinct if table.store is None else distinct[table.managed_map.find(distinct) >= 0]
    stack = Stack([table], [name], is_write=True)
    stack.refresh(stack.remap(stepped, np.array([[0, len(stepped)]])))
    rows = table.managed_map.find(distinct)
    table.weight[rows[rows >= 0]] = given[rows >= 0]
    table.weights.copy_to_states(rows)
    if table.store is not None:
        _write_to_store(table.store, distinct.cpu(), given.cpu(), (rows < 0).cpu(), stored)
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
    """Write the `rowless` of distinct `ids`. Those that were `stored` keep state and count."""
    step = store.id_map.steps()
    store.id_map.counters.store_writes += int(rowless.sum())
    if stored is not None:
        known = stored.used_at(step, None).pick(torch.from_numpy(stored.picks))
        store.put(known._replace(vectors=vectors[stored.places]))
        rowless[stored.places] = False
    uses = torch.full_like(ids, step << COUNT_BITS | 1)
    store.put(Records(ids, uses, vectors, {}).pick(rowless))
