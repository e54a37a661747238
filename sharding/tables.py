"""A rank's rows of tables that live in FBGEMM's fused kernels."""

from typing import Any

import torch
import torch.distributed as dist
from torchrec.modules.embedding_configs import BaseEmbeddingConfig, data_type_to_dtype

from mc_modules.core.id_map import IdMap
from mc_modules.table import RowState, Table

from .collection import ShardedManagedCollisionCollection
from .torchrec_internals import local_tables


class FusedTable(Table):
    """FBGEMM's own row reset covers one optimizer, on CUDA only, so we write to its tensors."""

    def __init__(
        self,
        config: BaseEmbeddingConfig,
        id_map: IdMap | None,
        owners: list[range],
        group: dist.ProcessGroup,
        weight: torch.Tensor,
        states: dict[str, torch.Tensor],
    ) -> None:
        super().__init__(config, id_map)
        self.owners, self.group = owners, group
        self.rows = owners[group.rank()] if id_map is None else id_map._rows
        self._weight = weight.data
        self._states = {
            name: RowState(tensor.data, 0.0)
            for name, tensor in states.items()
            if tensor.shape[:1] == weight.shape[:1] and name != "iter"
        }

    @property
    def weight(self) -> torch.Tensor:
        return self._weight

    def optimizer_state(self) -> dict[str, RowState]:
        return self._states


def fused_tables(
    child: Any, maps: ShardedManagedCollisionCollection, unsharded: dict[str, Table]
) -> list[Table]:
    """Every table of a sharded embedding collection, with the weights that `unsharded` has."""
    local = {name: (weight, states) for name, weight, states in local_tables(child)}
    id_maps = {name: module.id_map for name, module in maps.managed_collision_modules.items()}
    tables: list[Table] = []
    for name, whole in unsharded.items():
        config, dtype = whole.config, data_type_to_dtype(whole.config.data_type)
        nothing = torch.empty(0, config.embedding_dim, dtype=dtype, device=maps._device)
        weight, states = local.get(name, (nothing, {}))
        table = FusedTable(
            config, id_maps.get(name), maps._owners[name], maps._group, weight, states
        )
        if not whole.weight.is_meta:  # TorchRec initialises CPU tables anew
            table.weight.copy_(whole.weight[table.rows.start : table.rows.stop])
        table.zero_fallback_rows()
        tables.append(table)
    return tables
