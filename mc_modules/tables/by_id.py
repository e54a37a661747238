"""Reads and writes a table's vectors by id. Sharded, every rank makes each call, with any ids."""

import warnings

import torch

from ..batch.features import Batch, Lookup
from ..core.checks import as_ids
from ..store.paging import Fetch, Found
from ..store.records import Records
from ..store.table_store import TableStore
from .ranks import Delivery
from .table import Table
from .table_set import TableSet


def table_of_call(tables: TableSet, name: str, *arguments: str) -> Table:
    """A managed table, which all ranks must have named, with the same other `arguments`."""
    calls = tables.ranks.gather(", ".join([repr(name), *arguments]))
    if len(set(calls)) > 1:
        raise ValueError(f"Every rank must make the same call, but they passed, in order: {calls}.")
    tables[name].managed_map  # noqa: B018  (raises unless there is one)
    return tables[name]


def deliver(
    tables: TableSet,
    name: str,
    ids: torch.Tensor,
    writes: bool,
    vectors: torch.Tensor | None = None,
) -> tuple[Table, Delivery, torch.Tensor]:
    """A table, the way to the owners of a user's `ids`, and the ids that this rank owns.

    Bad arguments on any rank raise on all.
    """
    with tables.ranks.together():
        table = tables[name]
        id_map = table.managed_map
        flat = table.hashed(as_ids(ids, id_map.label).view(-1).to(id_map.device))
        shape = (*ids.shape, table.config.embedding_dim)
        if vectors is not None and vectors.shape != shape:
            raise ValueError(
                f"Table '{name}': these ids need vectors of shape {list(shape)}, "
                f"not {list(vectors.shape)}."
            )
        table.prepare(writes)
    table_of_call(tables, name)
    delivery = Delivery(table.ranks, table.owner_ranks(flat) if table.ranks else flat)
    return table, delivery, delivery.send(flat)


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
    table, delivery, asked = deliver(tables, name, ids, writes=False)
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
    table, delivery, asked = deliver(tables, name, ids, writes=True, vectors=vectors)
    distinct, copies = asked.unique(return_inverse=True)
    given = delivery.send(vectors.reshape(-1, vectors.shape[-1]).to(table.weight))
    places = torch.arange(len(copies), device=copies.device)
    given = given[torch.zeros_like(distinct).scatter_reduce_(0, copies, places, "amax")]
    stored = fetch(table, distinct, to_write=True)
    if table.store is None:  # a store takes new ids itself, so that no load leaves every row held
        bag = Batch([Lookup(name, "", "")], distinct, [len(distinct)], distinct[:0], [0])
        step = tables.step(bag, [name], is_write=True)
        Table.refresh([handover for _, handover in step.handovers])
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
