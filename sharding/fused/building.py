"""Joins a rank's maps with its rows in FBGEMM's modules."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torchrec.modules.embedding_configs import data_type_to_dtype

from mc_modules.store.locations import AnyStore
from mc_modules.tables.starting import draw_sample
from mc_modules.tables.table import Table
from mc_modules.tables.table_set import TableSet

from ..torchrec_internals import fbgemm_modules
from .kernels import row_kernels
from .waiting import WaitingGradients
from .weights import FusedStack, FusedWeights

_COPIED_VALUES = 1 << 24  # at once, since a copy to a device can go by way of a temporary there


def fused_tables(
    whole: TableSet,
    maps: TableSet,
    child: Any,
    stores: Mapping[str, AnyStore],
    accumulators: Mapping[str, float],
    step_in_backward: bool,
) -> tuple[TableSet, FusedStack]:
    """The tables of a sharded embedding collection, and their weights.

    Args:
        whole: The tables of the unsharded collection, whose weights are carried over.
        maps: The tables of the sharded maps.
        child: TorchRec's sharded embedding collection.
        stores: By table.
        accumulators: By table, what Adagrad's sum of squares starts from.
        step_in_backward: Whether gradients are applied at once.
    """
    modules, names, ranks = list(fbgemm_modules(child)), list(whole.tables), maps.ranks
    local = {name: own for module in modules for name, own in module.tables.items()}
    # A step's lookups are in the order of FBGEMM's tables, so each module takes one run of them.
    order = {name: place for place, name in enumerate(dict.fromkeys([*local, *names]))}
    lookups = sorted(whole.outline.lookups, key=lambda lookup: order[lookup.table])
    places, kernels = np.array([order[lookup.table] for lookup in lookups]), []
    for module in modules if ranks.device.type != "meta" else ():
        first = order[next(iter(module.tables))]
        start, stop = np.searchsorted(places, [first, first + len(module.tables)]).tolist()
        kernels.append(row_kernels(maps.kernels, module, places[start:stop] - first, start))
    numbers = np.array([names.index(lookup.table) for lookup in lookups])
    dims = np.array([whole[lookup.table].config.embedding_dim for lookup in lookups])
    rows = [len(maps[name].rows) for name in names]
    waiting = None if step_in_backward else WaitingGradients(lookups, numbers, dims, rows, ranks)
    stack, tables = FusedStack(kernels, numbers, dims, waiting, ranks.device), []
    for index, (name, source) in enumerate(whole.tables.items()):
        config, dtype = source.config, data_type_to_dtype(source.config.data_type)
        nothing = torch.empty(0, config.embedding_dim, dtype=dtype, device=ranks.device)
        weights = FusedWeights(stack, index, *local.get(name, (nothing, {})), accumulators[name])
        weights.learns = source.weights.learns
        tables.append(Table(config, maps[name].mapping, weights, ranks, maps[name].owners))
        _carry_over(source, tables[-1])
    own = TableSet(tables, whole.outline, stores, lookups=lookups)
    if waiting is not None:
        waiting.shown_in = own._parameters  # which are in no state dict
    return own, stack


def _carry_over(source: Table, table: Table) -> None:
    """TorchRec initialises CPU tables anew."""
    if source.weight.is_meta:
        draw_sample(table)
    else:
        size = max(_COPIED_VALUES // table.config.embedding_dim, 1)
        given = source.weight[table.rows.start : table.rows.stop]
        for target, rows in zip(table.weight.split(size), given.split(size), strict=True):
            target.copy_(rows)
    table.zero_fallback_rows()
