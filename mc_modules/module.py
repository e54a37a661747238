"""One table's map, behind the interface of TorchRec's managed-collision modules."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import nn
from torchrec.sparse.jagged_tensor import JaggedTensor

from .core.activity import Log
from .core.checks import as_ids
from .core.guards import is_exporting
from .core.id_map import IdMap
from .core.leaves import Leaf, proxy_in, record
from .core.stack import map_ids
from .core.stats import Changes, Stats
from .legacy.states import module_state
from .tables.garbage import still_holds
from .tables.reused import ReusedRows
from .tables.table import SharedMap, TableMap


class ManagedCollisionModule(Leaf):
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
        self.read_only_features = frozenset(read_only_features)
        self.input_hash_func: Callable[[torch.Tensor, int], torch.Tensor] | None = None
        self._reused = ReusedRows()

    def forward(
        self, features: dict[str, JaggedTensor], mutate_miss_lengths: bool = True
    ) -> dict[str, JaggedTensor]:
        """All features are one step. Lengths never change, whatever `mutate_miss_lengths` is."""
        if proxy_in(features) is not None:
            return record(self, "forward", features)
        return self._step(self.preprocess(features))

    def preprocess(self, features: dict[str, JaggedTensor]) -> dict[str, JaggedTensor]:
        """Apply `MCHManagedCollisionModule`'s `input_hash_func`, if there is one."""
        if proxy_in(features) is not None:
            return record(self, "preprocess", features)
        if self.input_hash_func is None:
            return features
        return {k: _with_values(f, self._hashed(f.values())) for k, f in features.items()}

    def profile(self, features: dict[str, JaggedTensor]) -> dict[str, JaggedTensor]:
        """In training, admit and count preprocessed `features`. Returns them unchanged."""
        if proxy_in(features) is not None:
            return record(self, "profile", features)
        if self.id_map.training:
            self._step(features)
        return features

    def remap(
        self, features: dict[str, JaggedTensor], mutate_miss_lengths: bool = True
    ) -> dict[str, JaggedTensor]:
        """Remap preprocessed `features` without admitting, counting or changing anything."""
        if proxy_in(features) is not None:
            return record(self, "remap", features)
        return self._peek(features)

    def evict(self) -> torch.Tensor | None:
        """The rows whose ids were evicted or removed since the last `evict()`, or None.

        Inside an embedding collection, which refreshes those rows itself, it is always None.

        If it is not called for eight steps, the module keeps one more byte a row to remember them.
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

    def validate_state(self) -> None:
        """Raise if the map's tensors do not fit it. Loading a state dict checks more."""
        self.id_map.state()

    def rebuild_with_output_id_range(self, *args: object, **kwargs: object) -> NoReturn:
        """Refuses TorchRec's sharder, which calls this."""
        raise RuntimeError(
            f"{self.id_map.label} cannot be sharded by TorchRec's own classes. Import the "
            "collections from mc_modules too, and pass sharders=sharding.default_sharders()."
        )

    def is_read_only(self, feature: str) -> bool:
        """Whether `feature` reads rows without admitting or counting ids."""
        return feature in self.read_only_features

    def table_map(self, hashes: bool) -> TableMap:
        """This module as a table takes it. `hashes` says whether to apply `input_hash_func`."""
        function = self.input_hash_func if hashes else None
        input_hash = None if function is None else self._hashed
        return TableMap(
            self.id_map, self._reused, self.is_read_only, input_hash, self.input_size(), function
        )

    def shard(self, partitions: range, device: torch.device) -> "ManagedCollisionModule":
        """A copy whose map holds only `partitions`."""
        shard = object.__new__(type(self))
        vars(shard).update(vars(self) | vars(nn.Module()), training=self.training)
        shard._reused, shard.id_map = ReusedRows(), self.id_map.shard(partitions, device)
        return shard

    def __setattr__(self, name: str, value: Any) -> None:
        old = getattr(self, name, value) if name == "id_map" else value
        if old is not value and still_holds(SharedMap.of(old).tables):
            raise RuntimeError(
                f"{old.label}: its id_map cannot be replaced once it is in a collection. Use "
                "load_state_dict() or mc_modules.resize(), or build a new collection."
            )
        super().__setattr__(name, value)
        if name in ("id_map", "_reused"):
            self._follow_removals()

    def _follow_removals(self) -> None:
        """Have `evict()` list the rows that the map's `remove` and `expire` free."""
        if hasattr(self, "id_map") and hasattr(self, "_reused"):
            SharedMap.of(self.id_map).reused.add(self._reused)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_reused": self._reused.peek()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = module_state(state)
        super().__setstate__(state | {"_reused": ReusedRows(state["_reused"])})
        self._follow_removals()

    def _hashed(self, ids: torch.Tensor) -> torch.Tensor:
        label = self.id_map.label
        ids = as_ids(ids, label)
        if self.input_hash_func is None:
            return ids
        hashed = as_ids(self.input_hash_func(ids, self.input_size()), f"{label}'s input_hash_func")
        if hashed.shape != ids.shape:
            raise ValueError(f"{label}: input_hash_func must keep the ids' shape.")
        return hashed

    @torch.compiler.disable
    def _peek(self, features: dict[str, JaggedTensor]) -> dict[str, JaggedTensor]:
        return {k: _with_values(f, self.id_map.peek(f.values())) for k, f in features.items()}

    def _step(self, features: dict[str, JaggedTensor]) -> dict[str, JaggedTensor]:
        if is_exporting() or (torch.compiler.is_compiling() and not self.id_map.is_learning):
            return {k: _with_values(f, self.id_map(f.values())) for k, f in features.items()}
        return self._eager_step(features)

    @torch.compiler.disable
    def _eager_step(self, features: dict[str, JaggedTensor]) -> dict[str, JaggedTensor]:
        if not features:
            return {}
        id_map = self.id_map
        id_map.refuse_part()
        parts = [as_ids(feature.values(), id_map.label).view(-1) for feature in features.values()]
        ids, sizes = parts[0] if len(parts) == 1 else torch.cat(parts), [len(p) for p in parts]
        counts, signs = None, [-1 if self.is_read_only(name) else 1 for name in features]
        if -1 in signs:
            counts = torch.cat([p.new_full(p.shape, s) for p, s in zip(parts, signs, strict=True)])
            counts = counts.int()

        def note_reused(log: Log) -> None:
            self._reused.add(log.of(0), len(id_map.rows))

        rows, _ = map_ids([id_map], ids, (0, len(ids)), counts, after=note_reused)
        pieces = zip(features.items(), rows.split(sizes), strict=True)
        return {name: _with_values(feature, piece) for (name, feature), piece in pieces}


def _with_values(feature: JaggedTensor, values: torch.Tensor) -> JaggedTensor:
    return JaggedTensor(
        values, feature.weights_or_none(), feature.lengths_or_none(), feature.offsets_or_none()
    )
