"""Reads and writes a table's vectors by id."""

import warnings

import torch

from .core.id_map import map_ids
from .core.policies import ALWAYS
from .keeper import Keeper
from .owners import Delivery, owner_ranks
from .signals import uninterrupted
from .store.paging import Fetch, Found
from .store.records import Records
from .store.table_store import TableStore
from .store.together import on_all_ranks
from .table import Table


def _table_and_ids(keeper: Keeper, name: str, ids: torch.Tensor) -> tuple[Table, torch.Tensor]:
    if name not in keeper.tables:
        raise KeyError(f"There is no table '{name}', only {list(keeper.tables)}.")
    table = keeper.tables[name]
    id_map = table.managed_map
    return table, keeper.hashed(name, id_map._flatten(ids).to(id_map.device))


def _fetch(store: TableStore | None, ids: torch.Tensor, to_write: bool) -> Found | None:
    """What the store has of those of `ids` that have no row."""
    if store is None:
        return None
    with on_all_ranks(store.table.group):
        if to_write and store.table.rows:
            store.prepare_to_evict(learns=False)
        found = Fetch(store, ids).finish()
    return found


def read_vectors(keeper: Keeper, name: str, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """See `ManagedEmbeddings.read_vectors`."""
    table, flat = _table_and_ids(keeper, name, ids)
    keeper.prepare(writes=False)
    delivery = Delivery(table.group, owner_ranks(table, flat))
    asked = delivery.send(flat)
    found = table.managed_map.find(asked) >= 0
    vectors = table.weight[table.managed_map._peek(asked)].float()
    if (stored := _fetch(keeper.stores.get(name), asked, to_write=False)) is not None:
        vectors[stored.places] = stored.records.vectors[stored.picks].to(vectors)
        found[stored.places] = True
    return (
        delivery.reply(vectors).view(*ids.shape, table.config.embedding_dim),
        delivery.reply(found).view(ids.shape),
    )


@torch.no_grad()
def write_vectors(
    keeper: Keeper, name: str, ids: torch.Tensor, vectors: torch.Tensor
) -> torch.Tensor:
    """See `ManagedEmbeddings.write_vectors`."""
    table, flat = _table_and_ids(keeper, name, ids)
    id_map, shape = table.managed_map, (*ids.shape, table.config.embedding_dim)
    if vectors.shape != shape:
        raise ValueError(
            f"Table '{name}': these ids need vectors of shape {list(shape)}, "
            f"not {list(vectors.shape)}."
        )
    keeper.prepare(writes=True)
    delivery = Delivery(table.group, owner_ranks(table, flat))
    distinct, copies = delivery.send(flat).unique(return_inverse=True)
    given = delivery.send(vectors.reshape(-1, shape[-1]).to(table.weight))
    places = torch.arange(len(copies), device=copies.device)
    last = torch.zeros_like(distinct).scatter_reduce_(0, copies, places, "amax")
    store = keeper.stores.get(name)
    stored = _fetch(store, distinct, to_write=True)
    with uninterrupted():
        if store is None:  # a store takes new ids itself, so that no load leaves every row held
            _admit(keeper, table, distinct)
        rows = id_map.find(distinct)
        table.weight[rows[rows >= 0]] = given[last[rows >= 0]]
    if store is not None:
        _write_to_store(store, distinct, given[last], rows < 0, stored)
        return torch.ones(ids.shape, dtype=torch.bool, device=flat.device)
    written = delivery.reply(rows[copies] >= 0).view(ids.shape)
    if not written.all():
        warnings.warn(
            f"Table '{name}' had no room for {int((~written).sum())} of these ids, and their "
            "vectors were not written. Give it about a ninth more rows than ids.",
            RuntimeWarning,
            stacklevel=2,
        )
    return written


def _admit(keeper: Keeper, table: Table, ids: torch.Tensor) -> None:
    keeper.steps += 1
    if table.rows:
        rules = table.managed_map._rules._replace(sightings=1, threshold=ALWAYS)
        map_ids([table.managed_map], ids, (0, len(ids)), rules=[rules])
        table.refresh()


def _write_to_store(
    store: TableStore,
    ids: torch.Tensor,
    vectors: torch.Tensor,
    rowless: torch.Tensor,
    stored: Found | None,
) -> None:
    """Write the `rowless` of distinct `ids`. Those that were `stored` keep their state."""
    if not rowless.any():
        return
    records = Records(ids.cpu(), store.stamps(ids).cpu(), vectors.cpu(), {})
    is_new = rowless.to("cpu", copy=True)
    if stored is not None:
        places = stored.places.cpu()
        states = stored.records.pick(stored.picks).states
        store.put(records.pick(places)._replace(states=states).pick(is_new[places]))
        is_new[places] = False
    store.put(records.pick(is_new))
