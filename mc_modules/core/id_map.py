"""The id map: gives raw ids rows of a table of fixed size."""

import torch

from ..legacy.names import old_names_of
from . import guards, leaves, lifecycle, ops  # noqa: F401  (registers the ops)
from .activity import Activity
from .backends import BackendName, check_backend_name
from .buffers import MapBuffers
from .checks import as_ids
from .jobs import describe_maps
from .layout import Layout
from .policies import Admission, Eviction, Rules
from .stack import map_ids
from .state import NUM_COUNTERS, OCCUPIED
from .stats import Changes, Stats


class IdMap(MapBuffers):
    """Maps integer ids to rows in `[0, num_rows)`, admitting and evicting ids in training mode.

    Args:
        num_rows: The table's size, one fallback row for each partition included.
        eviction: `"frequency"`, `"lru"`, `"lfu"`, `"none"` or `TimeToLive(steps)`.
        admission: `"auto"`, `"always"`, `"contested"`, `AfterSightings(count)` or
            `WithProbability(probability)`.
        hold_steps: A row is not evicted for this many training calls, counting the one using it.
        num_partitions: By default one for each 4,096 rows, at most 1,024.
        seed: Seeds admission draws and, in an embedding collection, new rows' weights.
        backend: `"numba"`, `"triton"`, or `"auto"` to pick by device.
        device: Where the map lives.

    The API reference lists the members that are public. The others without an underscore are the
    interface for the rest of this library, and can change.
    """

    def __init__(
        self,
        num_rows: int,
        *,
        eviction: Eviction = "frequency",
        admission: Admission = "auto",
        hold_steps: int = 2,
        num_partitions: int | None = None,
        seed: int = 0,
        backend: BackendName = "auto",
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        check_backend_name(backend)
        self.layout = Layout.of(num_rows, num_partitions)
        self.rules = Rules.of(eviction, admission, hold_steps, seed)
        self._eviction, self._admission, self._hold_steps = eviction, admission, hold_steps
        self.seed, self.backend = int(seed), backend
        self.label = "IdMap"  # how messages name this map
        self.frozen = False  # if so, it acts as in evaluation whatever its mode
        self.is_shard = False
        self.activity = Activity()
        device = torch.get_default_device() if device is None else torch.device(device)
        self._allocate(range(self.layout.num_partitions), device)

    @property
    def calls(self) -> int:
        """The training steps that this object has begun. Equal on all ranks of a sharded map."""
        return self.activity.calls

    @property
    def resets(self) -> int:
        """How often all of the contents have been replaced, as by a load. Equal on all ranks."""
        return self.activity.resets

    @property
    def hold_steps(self) -> int:
        return self._hold_steps

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """int64 rows of the same shape. An id that has no row gets a fallback row."""
        if isinstance(ids, torch.fx.Proxy):
            return leaves.record(self, "forward", ids)
        flat = self._flatten(ids)
        if torch.compiler.is_compiling():
            return self.traced_forward(flat).view(ids.shape)
        return self._eager_forward(flat).view(ids.shape)

    def _eager_forward(self, ids: torch.Tensor) -> torch.Tensor:
        self.refuse_part()
        return map_ids([self], ids, (0, len(ids)))[0]

    def traced_forward(self, ids: torch.Tensor) -> torch.Tensor:
        """`forward` for flat int64 ids under `torch.compile` or `torch.export`."""
        if self.is_learning:
            if guards.is_exporting():
                raise RuntimeError(f"{self.label}: call eval() before torch.export.")
            # Warnings and the guard against DDP are Python, so training leaves the graph.
            return torch.compiler.disable(self._eager_forward)(ids)
        if guards.is_exporting():
            return self._traced_find(ids, fall_back=True)
        self.refuse_part()
        return torch.ops.mc_modules.read(
            ids, self.tags, self.ids, self.counters.evaluation, self.num_partitions, self.backend
        )

    def find(self, ids: torch.Tensor) -> torch.Tensor:
        """Each id's row, or -1. Changes nothing, not even `stats()`."""
        if isinstance(ids, torch.fx.Proxy):
            return leaves.record(self, "find", ids)
        if torch.compiler.is_compiling():
            return self._traced_find(self._flatten(ids), fall_back=False).view(ids.shape)
        return super().find(ids)

    def _traced_find(self, ids: torch.Tensor, fall_back: bool) -> torch.Tensor:
        self.refuse_part()
        return torch.ops.mc_modules.find(
            ids, self.tags, self.ids, self.num_partitions, fall_back, self.backend
        )

    def peek(self, ids: torch.Tensor) -> torch.Tensor:
        """The rows that `ids` read in evaluation, without counting them."""
        flat = self._flatten(ids)
        if not len(flat):
            return flat.view(ids.shape)
        state = self.state()._replace(counters=flat.new_zeros(NUM_COUNTERS))
        kernels, rows = self.kernels(flat), torch.empty_like(flat)
        kernels.read(describe_maps([state], (0, len(flat))), flat, None, rows)
        return rows.view(ids.shape)

    def _flatten(self, ids: torch.Tensor) -> torch.Tensor:
        return as_ids(ids, self.label).view(-1)

    def items(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Every id that has a row, and those rows, in ascending order of rows."""
        rows = self.tags.nonzero().squeeze(1)
        return self.ids[rows], rows

    def usage(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """How often training has seen each id, and in which step last; zeros if it has no row."""
        return lifecycle.counts_and_steps(lifecycle.uses_of(self, ids))

    def remove(self, ids: torch.Tensor) -> torch.Tensor:
        """Free the rows of `ids` and forget their counts. Returns which of them had a row."""
        rows = self.find(ids)
        self._remove(self._flatten(ids), lifecycle.distinct_rows(rows))
        return rows >= 0

    def expire(self, *, before: int) -> int:
        """Remove the ids that were last used before step `before`. Returns their number."""
        self._remove(self.ids[:0], self.ids[:0])  # a map that refuses does so whatever it holds
        newest, removed = lifecycle.newest_expired(before, self.steps(), self.label), 0
        for rows in lifecycle.owned_rows(self, lifecycle.CHUNK, newest):
            self._remove(self.ids[rows], rows)
            removed += len(rows)
        return removed

    def _remove(self, ids: torch.Tensor, rows: torch.Tensor) -> None:
        self.refuse_part()
        self.kernels(ids)  # refuses a map on the meta device
        if self.activity.owner is not None:
            self.activity.owner.before_removal(rows)
        lifecycle.forget_counts(self, ids)
        lifecycle.free_rows(self, rows)

    def stats(self) -> Stats:
        """The counters and the occupancy."""
        capacity = len(self.rows) - len(self.partitions)
        if self.ids.is_meta:
            return Stats(capacity=capacity)
        return self.counters.stats(int(self.clock[:, OCCUPIED].sum()), capacity)

    def last_changes(self) -> Changes:
        """The ids that the latest training call admitted and evicted."""
        if not (latest := self.activity.log.of(self.activity.index)):
            return Changes(*self.ids.new_empty((4, 0)))
        order = latest.rows.argsort()
        order = order[latest.rows[order] >= 0]
        reused = order[latest.evicted_uses[order] != 0]
        rows = latest.rows
        return Changes(latest.ids[order], rows[order], latest.evicted_ids[reused], rows[reused])

    def extra_repr(self) -> str:
        return (
            f"{self.num_rows}, eviction={self._eviction!r}, admission={self._admission!r}, "
            f"hold_steps={self._hold_steps}, num_partitions={self.num_partitions}"
        )


__getattr__ = old_names_of(__name__)
