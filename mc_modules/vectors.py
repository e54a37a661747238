"""Reads and writes a table's vectors by id."""

import warnings

import torch

from .core.id_map import map_ids
from .core.policies import ALWAYS
from .keeper import Keeper
from .owners import Delivery, owner_ranks
from .table import Table


def _table_and_ids(keeper: Keeper, name: str, ids: torch.Tensor) -> tuple[Table, torch.Tensor]:
    if name not in keeper.tables:
        raise KeyError(f"There is no table '{name}', only {list(keeper.tables)}.")
    table = keeper.tables[name]
    id_map = table.managed_map
    return table, keeper.hashed(name, id_map._flatten(ids).to(id_map.device))


def read_vectors(keeper: Keeper, name: str, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """See `ManagedEmbeddings.read_vectors`."""
    table, flat = _table_and_ids(keeper, name, ids)
    delivery = Delivery(table.group, owner_ranks(table, flat))
    asked = delivery.send(flat)
    found = table.managed_map.find(asked) >= 0
    vectors = table.weight[table.managed_map._peek(asked)].float()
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
    delivery = Delivery(table.group, owner_ranks(table, flat))
    distinct, copies = delivery.send(flat).unique(return_inverse=True)
    given = delivery.send(vectors.reshape(-1, shape[-1]).to(table.weight))
    places = torch.arange(len(copies), device=copies.device)
    last = torch.zeros_like(distinct).scatter_reduce_(0, copies, places, "amax")
    keeper.steps += 1
    if table.rows:
        rules = id_map._rules._replace(sightings=1, threshold=ALWAYS)
        map_ids([id_map], distinct, (0, len(distinct)), rules=[rules])
        table.refresh()
    rows = id_map.find(distinct)
    table.weight[rows[rows >= 0]] = given[last[rows >= 0]]
    written = delivery.reply(rows[copies] >= 0).view(ids.shape)
    if not written.all():
        warnings.warn(
            f"Table '{name}' had no room for {int((~written).sum())} of these ids, and their "
            "vectors were not written. Give it about a ninth more rows than ids.",
            RuntimeWarning,
            stacklevel=2,
        )
    return written
