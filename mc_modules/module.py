"""One table's map, behind the interface of TorchRec's managed-collision modules."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torchrec.sparse.jagged_tensor import JaggedTensor

from .core.checks import as_ids
from .core.id_map import IdMap, map_ids
from .core.stats import Changes, Stats
from .reused import ReusedRows


class ManagedCollisionModule(nn.Module):
    """Remaps the ids of one table's features to rows: `dict[str, JaggedTensor]` to the same.

    Args:
        num_rows: The table's `num_embeddings`.
        read_only_features: Features that read rows, but neither admit ids nor raise their counts.
        **options: Those of `IdMap`.
    """

    def __init__(
        self, num_rows: int, *, read_only_features: Iterable[str] = (), **options: Any
    ) -> None:
        super().__init__()
        if isinstance(read_only_features, str):
            raise TypeError(f"read_only_features takes a list: [{read_only_features!r}].")
        self.id_map = IdMap(num_rows, **options)
        self._read_only_features = frozenset(read_only_features)
        self._input_hash: Callable[[torch.Tensor], torch.Tensor] | None = None
        self._reused = ReusedRows()

    def forward(
        self, features: dict[str, JaggedTensor], mutate_miss_lengths: bool = True
    ) -> dict[str, JaggedTensor]:
        """All features are one step. Lengths never change, whatever `mutate_miss_lengths` is."""
        return _step(self, self.preprocess(features))

    def preprocess(self, features: dict[str, JaggedTensor]) -> dict[str, JaggedTensor]:
        """Apply `MCHManagedCollisionModule`'s `input_hash_func`, if there is one."""
        if self._input_hash is None:
            return features
        return {k: _with_values(f, self._hashed(f.values())) for k, f in features.items()}

    def profile(self, features: dict[str, JaggedTensor]) -> dict[str, JaggedTensor]:
        """In training, admit and count preprocessed `features`. Returns them unchanged."""
        if self.id_map.training:
            _step(self, features)
        return features

    @torch.compiler.disable
    def remap(
        self, features: dict[str, JaggedTensor], mutate_miss_lengths: bool = True
    ) -> dict[str, JaggedTensor]:
        """Remap preprocessed `features` without admitting, counting or changing anything."""
        return {
            name: _with_values(feature, self.id_map._peek(feature.values()))
            for name, feature in features.items()
        }

    def evict(self) -> torch.Tensor | None:
        """The rows that went from one id to another since the last `evict()`, or None.

        Inside an embedding collection, which refreshes those rows itself, it is always None.
        """
        return self._reused.take()

    def open_slots(self) -> torch.Tensor:
        """int64[1]: the number of free rows."""
        stats = self.stats()
        return torch.tensor([stats.capacity - stats.occupancy], device=self.device)

    def stats(self) -> Stats:
        return self.id_map.stats()

    def last_changes(self) -> Changes:
        return self.id_map.last_changes()

    def output_size(self) -> int:
        return self.id_map.num_rows

    def input_size(self) -> int:
        return 2**63 - 1

    def buckets(self) -> int:
        """The number of partitions, which TorchRec calls buckets."""
        return self.id_map.num_partitions

    @property
    def device(self) -> torch.device:
        return self.id_map.device

    def _hashed(self, ids: torch.Tensor) -> torch.Tensor:
        ids = as_ids(ids, self.id_map._label)
        if self._input_hash is None:
            return ids
        hashed = as_ids(self._input_hash(ids), f"{self.id_map._label}'s input_hash_func")
        if hashed.shape != ids.shape:
            raise ValueError(f"{self.id_map._label}: input_hash_func must keep the ids' shape.")
        return hashed

    def _log_reused_rows(self, id_map: IdMap) -> None:
        """The caller passes this module's map, since nn.Module's attribute lookup is slow."""
        if id_map.training and (admissions := id_map._activity.admissions) is not None:
            self._reused.add(admissions, len(id_map._rows))

    def _shard(self, partitions: range, device: torch.device) -> "ManagedCollisionModule":
        shard = copy.copy(self)
        shard.__dict__.update(vars(nn.Module()), training=self.training, _reused=ReusedRows())
        shard.id_map = self.id_map._shard(partitions, device)
        return shard


def counted_ids(sizes: list[int], read_only: list[bool], like: torch.Tensor) -> torch.Tensor | None:
    """int32[ids]: -1 for the read-only features of these sizes, else 1. None if none is."""
    if not any(read_only):
        return None
    signs = zip(sizes, [-1 if flag else 1 for flag in read_only], strict=True)
    return torch.cat([like.new_full((size,), sign, dtype=torch.int32) for size, sign in signs])


def _with_values(feature: JaggedTensor, values: torch.Tensor) -> JaggedTensor:
    return JaggedTensor(
        values, feature.weights_or_none(), feature.lengths_or_none(), feature.offsets_or_none()
    )


@torch.compiler.disable
def _step(
    module: ManagedCollisionModule, features: dict[str, JaggedTensor]
) -> dict[str, JaggedTensor]:
    if not features:
        return {}
    id_map = module.id_map
    id_map._refuse_part()
    parts = [id_map._flatten(feature.values()) for feature in features.values()]
    ids, sizes = parts[0] if len(parts) == 1 else torch.cat(parts), [len(part) for part in parts]
    counted = counted_ids(sizes, [name in module._read_only_features for name in features], ids)
    rows = map_ids([id_map], ids, (0, len(ids)), counted)
    module._log_reused_rows(id_map)
    id_map._warn_of_overflow()
    pieces = zip(features.items(), rows.split(sizes), strict=True)
    return {name: _with_values(feature, piece) for (name, feature), piece in pieces}
