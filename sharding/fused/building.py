"""Joins a rank's maps with its rows in FBGEMM's modules."""

from collections.abc import Mapping
from typing import Any

import torch
from torchrec.modules.embedding_configs import data_type_to_dtype

from mc_modules.store import Store
from mc_modules.tables.starting import draw_sample
from mc_modules.tables.table import Table
from mc_modules.tables.table_set import TableSet

from ..torchrec_internals import fbgemm_modules
from .kernels import row_kernels
from .lookup import FusedLookup
from .weights import FusedWeights, PendingGradients


def fused_tables(
    whole: TableSet,
    maps: TableSet,
    child: Any,
    stores: Mapping[str, Store],
    accumulators: Mapping[str, float],
    step_in_backward: bool,
) -> tuple[TableSet, FusedLookup]:
    """The tables of a sharded embedding collection, and their look-up.

    Args:
        whole: The tables of the unsharded collection, whose weights are carried over.
        maps: The tables of the sharded maps.
        child: TorchRec's sharded embedding collection.
        stores: By table.
        accumulators: By table, what Adagrad's sum of squares starts from.
        step_in_backward: Whether gradients are applied at once.
    """
    modules = list(fbgemm_modules(child))
    local = {name: own for module in modules for name, own in module.tables.items()}
    pending = PendingGradients({n: table.config.embedding_dim for n, table in whole.tables.items()})
    tables = []
    for name, source in whole.tables.items():
        config, dtype = source.config, data_type_to_dtype(source.config.data_type)
        nothing = torch.empty(0, config.embedding_dim, dtype=dtype, device=maps.ranks.device)
        weights = FusedWeights(name, *local.get(name, (nothing, {})), accumulators[name], pending)
        weights.learns = source.weights.learns
        table = Table(config, maps[name].mapping, weights, maps.ranks, maps[name].owners)
        if not source.weight.is_meta:  # TorchRec initialises CPU tables anew
            table.weight.copy_(source.weight[table.rows.start : table.rows.stop])
        else:
            draw_sample(table)
        table.zero_fallback_rows()
        tables.append(table)
    own = TableSet(tables, whole.outline, stores)
    kernels = [
        row_kernels(module, options, [own[name] for name in held], whole.outline.pooled)
        for module, options, held in modules
    ]
    return own, FusedLookup(own, kernels, pending, step_in_backward)
