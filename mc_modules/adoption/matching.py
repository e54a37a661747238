"""Pairs each table and dense weight of a target with the source's, or refuses the two models."""

import re
from typing import NamedTuple

import torch
from torch.nn.parameter import is_lazy

from ..checkpoint.model import Model, PlacedTable, is_object
from ..core.shards import shards_of
from ..core.state_keys import EMBEDDINGS, MAPS, table_in_model, weight_keys
from ..tables.table import Table

_INSIDE = re.compile(rf"(?<![^.]){EMBEDDINGS}\.")  # what `manage` adds to a table's key


class Pairs(NamedTuple):
    """By the target's keys or tables, the source's key of each."""

    tables: dict[PlacedTable, str]  # those of the target's managed collections
    dense: dict[str, str]
    unmatched: list[str]  # dense weights that the source lacks


def pair_up(source: Model, target: Model) -> Pairs:
    """By name. A table whose collection has another path is found by its own name."""
    by_name = {_INSIDE.sub("", key): source.names(key)[0] for key in source.state}

    def same_name(key: str) -> str | None:
        names = (_INSIDE.sub("", name) for name in target.names(key))
        return next((by_name[name] for name in names if name in by_name), None)

    tables = {
        own: same_name(own.weight_key) or _only_table(source, own.table.name)
        for own in target.tables
    }
    managed = {own.weight_key: own.table for own in source.tables if own.table.id_map}
    for own, key in tables.items():
        _check_table(own.table, source, key, managed.get(key))
    inside = {own.weight_key for own in tables}
    inside |= {key for own in tables if own.table.id_map for key in target.keys_of(own.map_prefix)}
    rest = {key: same_name(key) for key in target.state if target.names(key)[0] not in inside}
    for key, found in rest.items():
        if found is None and key.endswith(".weight") and (table := table_in_model(key)):
            keys = _tables_named(source, table)
            found = rest[key] = keys[0] if len(keys) == 1 else None
        if found is not None:
            _check_dense(key, target.state[key], source.state[found], found in managed)
    dense = {key: found for key, found in rest.items() if found is not None}
    return Pairs(tables, dense, [key for key in rest if key not in dense])


def _tables_named(source: Model, name: str) -> list[str]:
    return sorted({source.names(key)[0] for key in weight_keys(source.state, name)})


def _only_table(source: Model, name: str) -> str:
    if not (keys := _tables_named(source, name)):
        raise ValueError(
            f"Table '{name}': the source has no EmbeddingBagCollection or EmbeddingCollection with "
            "a table of this name. Give the target's tables the names that the source's have."
        )
    if len(keys) > 1:
        raise ValueError(
            f"Table '{name}' is in the source several times, as {keys}. Give the target's "
            "collection the path of one of them, or adopt one collection at a time."
        )
    return keys[0]


def _check_table(table: Table, source: Model, key: str, managed: Table | None) -> None:
    owner, config, theirs = f"Table '{table.name}'", table.config, shards_of(source.state[key])
    maps = f"{key.partition(f'{EMBEDDINGS}.')[0]}{MAPS}.{table.name}."
    if managed is None and any(own.startswith(maps) for own in source.state):
        raise ValueError(
            f"{owner} has one of TorchRec's managed-collision modules in the source, so its rows "
            "follow from no hash. Take it over with mc_modules.convert()."
        )
    if not theirs.dtype.is_floating_point:
        raise TypeError(f"{owner} is quantized in the source. Pass the model that was trained.")
    if theirs.shape[1] != config.embedding_dim:
        raise ValueError(
            f"{owner} has the width {theirs.shape[1]} in the source, and {config.embedding_dim} in "
            "the target. Make them equal."
        )
    if table.id_map is None and (managed or theirs.shape[0] != config.num_embeddings):
        raise ValueError(
            f"{owner} is not managed in the target, so the source's must be a plain table of the "
            f"same {config.num_embeddings:,} rows. Manage it, or keep its size."
        )
    addresses = {own.untyped_storage().data_ptr() for own in theirs.local.values()}
    if table.weight.numel() and table.weight.untyped_storage().data_ptr() in addresses:
        raise ValueError(
            f"{owner}: the source and the target share its weights, since manage() uses a "
            "collection in place. Manage a new collection, or a copy.deepcopy(). Load the source "
            "again first: manage() has zeroed a few of its rows."
        )


def _check_dense(key: str, ours: torch.Tensor, theirs: torch.Tensor, is_managed: bool) -> None:
    if is_managed:
        raise ValueError(f"'{key}' is a managed table in the source. Manage it in the target too.")
    if is_lazy(theirs):
        raise ValueError(f"'{key}' has no values yet in the source. Load the source first.")
    if is_object(key, ours) or is_object(key, theirs) or is_lazy(ours):
        return
    if (was := shards_of(theirs).shape) != (shape := shards_of(ours).shape):
        raise ValueError(
            f"'{key}' has the shape {list(was)} in the source, and {list(shape)} in the target. "
            "Make them equal, or give it another name to leave it as it is."
        )
