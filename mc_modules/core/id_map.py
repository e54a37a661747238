"""The id map: gives raw ids rows of a table of fixed size."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from . import checkpoint, guards, memory, ops  # noqa: F401  (importing ops registers them)
from .backends import Backend, BackendName, backend_for, check_backend_name
from .checks import as_ids, check_tensor
from .layout import Layout, local_starts
from .policies import Admission, Eviction, Rules
from .state import (
    NUM_COUNTERS,
    OCCUPIED,
    ROW_BUFFERS,
    Admissions,
    MapState,
    buffer_outlines,
)
from .stats import Changes, Stats


class IdMap(nn.Module):
    """Maps integer ids to rows in `[0, num_rows)`, admitting and evicting ids in training mode.

    Args:
        num_rows: The table's size, one fallback row for each partition included.
        eviction: `"frequency"`, `"lru"`, `"lfu"`, `"none"` or `TimeToLive(steps)`.
        admission: `"always"`, `AfterSightings(count)` or `WithProbability(probability)`.
        hold_steps: A row is not evicted for this many training calls, counting the one using it.
        num_partitions: By default one for each 4,096 rows, at most 1,024.
        seed: Seeds admission draws and, in an embedding collection, new rows' weights.
        backend: `"numba"`, `"triton"`, or `"auto"` to pick by device.
        device: Where the map lives.
    """

    tag_bytes: torch.Tensor
    ids: torch.Tensor
    uses: torch.Tensor
    history: torch.Tensor
    clock: torch.Tensor

    def __init__(
        self,
        num_rows: int,
        *,
        eviction: Eviction = "frequency",
        admission: Admission = "always",
        hold_steps: int = 2,
        num_partitions: int | None = None,
        seed: int = 0,
        backend: BackendName = "auto",
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        check_backend_name(backend)
        self._layout = Layout.of(num_rows, num_partitions)
        self._rules = Rules.of(eviction, admission, hold_steps, seed)
        self._eviction, self._admission, self._hold_steps = eviction, admission, hold_steps
        self._seed, self._backend = int(seed), backend
        self._label = "IdMap"  # how messages name this map
        self._is_shard = False
        self._activity = _Activity()
        device = torch.get_default_device() if device is None else torch.device(device)
        self._allocate(range(self._layout.num_partitions), device)

    def _allocate(self, partitions: range, device: torch.device) -> None:
        self._partitions = partitions
        self._rows = self._layout.rows(partitions)  # those of the whole table that this map holds
        for name, (dtype, shape) in buffer_outlines(len(self._rows), len(partitions)).items():
            self.register_buffer(name, memory.zeros(shape, dtype, device))
        self.register_buffer(
            checkpoint.FORMAT_KEY, checkpoint.format_record(self._layout).to(device)
        )
        # Not a buffer: DDP would broadcast it, and torch.export would treat it as state.
        self._counters = self.clock.new_zeros(NUM_COUNTERS)

    @property
    def num_rows(self) -> int:
        """The whole table's size, on a shard too."""
        return self._layout.num_rows

    @property
    def num_partitions(self) -> int:
        """The whole table's partition count, on a shard too."""
        return self._layout.num_partitions

    @property
    def device(self) -> torch.device:
        return self._buffers["ids"].device  # type: ignore[union-attr]

    @property
    def tags(self) -> torch.Tensor:
        return self.tag_bytes.view(torch.int16).squeeze(1)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """int64 rows of the same shape. An id that has no row gets a fallback row."""
        flat = self._flatten(ids)
        if torch.compiler.is_compiling():
            return self._traced_forward(flat).view(ids.shape)
        return self._eager_forward(flat).view(ids.shape)

    def find(self, ids: torch.Tensor) -> torch.Tensor:
        """Each id's row, or -1. Changes nothing, not even `stats()`."""
        flat = self._flatten(ids)
        if torch.compiler.is_compiling():
            return self._traced_find(flat, fall_back=False).view(ids.shape)
        if not self._partitions:
            return torch.full_like(ids, -1, dtype=torch.int64)
        return self._kernels(flat).find([self._state()], flat, (0, len(flat))).view(ids.shape)

    def items(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Every id that has a row, and those rows, in ascending order of rows."""
        rows = self.tags.nonzero().squeeze(1)
        return self.ids[rows], rows

    def stats(self) -> Stats:
        """The counters and the occupancy."""
        capacity = len(self._rows) - len(self._partitions)
        if self.ids.is_meta:
            return Stats(capacity=capacity)
        counts = [*self._counters.tolist(), int(self.clock[:, OCCUPIED].sum()), capacity]
        return Stats(*counts)

    def last_changes(self) -> Changes:
        """The ids that the latest training call admitted and evicted."""
        latest = self._activity.admissions
        if latest is None:
            latest = Admissions(self.ids.new_empty((4, 0)), 0, 0)
        order = latest.rows.argsort()
        order = order[latest.rows[order] >= 0]
        reused = order[latest.reused[order] != 0]
        rows = latest.rows
        return Changes(latest.ids[order], rows[order], latest.evicted_ids[reused], rows[reused])

    def extra_repr(self) -> str:
        return (
            f"{self.num_rows}, eviction={self._eviction!r}, admission={self._admission!r}, "
            f"hold_steps={self._hold_steps}, num_partitions={self.num_partitions}"
        )

    def _fallback_rows(self) -> torch.Tensor:
        return local_starts(self._layout, self._partitions, self.device)[1:] - 1

    def _peek(self, ids: torch.Tensor) -> torch.Tensor:
        """The rows that `ids` read in evaluation, without counting them."""
        flat = self._flatten(ids)
        if not len(flat):
            return flat.view(ids.shape)
        state = self._state()._replace(counters=flat.new_zeros(NUM_COUNTERS))
        return self._kernels(flat).read([state], flat, (0, len(flat))).view(ids.shape)

    def _flatten(self, ids: torch.Tensor) -> torch.Tensor:
        return as_ids(ids, self._label).view(-1)

    def _kernels(self, ids: torch.Tensor) -> Backend:
        device = self.device
        kernels = backend_for(self._backend, device)
        if not self._partitions:
            self._refuse_part()
        if torch.jit.is_tracing():
            raise RuntimeError(f"{self._label}: torch.jit cannot record it. Use torch.export.")
        if ids.device != device:
            raise ValueError(
                f"{self._label}: the ids are on {ids.device} and the map is on {device}. "
                "Move one of them with .to()."
            )
        return kernels

    def _state(self, rules: Rules | None = None) -> MapState:
        """Kept from call to call, until something replaces a buffer."""
        buffers: Any = self._buffers  # nn.Module's attribute lookup is slow
        state = self._activity.state
        if (
            state is None
            or state.tags.data_ptr() != buffers["tag_bytes"].data_ptr()
            or state.ids is not buffers["ids"]
            or state.uses is not buffers["uses"]
            or state.history is not buffers["history"]
            or state.clock is not buffers["clock"]
            or state.counters is not self._counters
            or state.rules is not self._rules
        ):
            for name, outline in buffer_outlines(len(self._rows), len(self._partitions)).items():
                check_tensor(f"{self._label}: '{name}'", buffers[name], *outline, self.ids)
            self._move_counters()
            state = self._activity.state = MapState(
                self.tags,
                self.ids,
                self.uses,
                self.history,
                self.clock,
                self._counters,
                local_starts(self._layout, self._partitions, self.device),
                self._layout.num_partitions,
                self._partitions.start,
                self._rules,
            )
        return state if rules is None else state._replace(rules=rules)

    def _move_counters(self) -> None:
        if self._counters.is_meta:
            self._counters = self.ids.new_zeros(NUM_COUNTERS)
        self._counters = self._counters.to(self.device)

    def _refuse_part(self) -> None:
        """For the calls that would take another rank's ids for this one's."""
        if len(self._partitions) < self._layout.num_partitions:
            raise RuntimeError(f"{self._label}: this rank holds a part of it. Call the collection.")

    def _eager_forward(self, ids: torch.Tensor) -> torch.Tensor:
        self._refuse_part()
        rows = map_ids([self], ids, (0, len(ids)))
        self._warn_of_overflow()
        return rows

    def _warn_of_overflow(self) -> None:
        """Callers do this last, so that a warning turned into an error leaves no step half done."""
        if self._activity.overflowed and not self._activity.warned:
            self._activity.warned = True
            warnings.warn(
                f"{self._label} is full: some ids found every row they could take in use, and read "
                "a fallback row. Give it more rows, or let it evict sooner. stats().overflows "
                "counts them; this warning comes once.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _traced_find(self, ids: torch.Tensor, fall_back: bool) -> torch.Tensor:
        self._refuse_part()
        return torch.ops.mc_modules.find(
            ids, self.tags, self.ids, self.num_partitions, fall_back, self._backend
        )

    def _traced_forward(self, ids: torch.Tensor) -> torch.Tensor:
        if self.training:
            if torch.compiler.is_exporting():
                raise RuntimeError(f"{self._label}: call eval() before torch.export.")
            # Warnings and the guard against DDP are Python, so training leaves the graph.
            return torch.compiler.disable(self._eager_forward)(ids)
        if torch.compiler.is_exporting():
            return self._traced_find(ids, fall_back=True)
        self._refuse_part()
        return torch.ops.mc_modules.read(
            ids, self.tags, self.ids, self._counters, self.num_partitions, self._backend
        )

    def _shard(self, partitions: range, device: torch.device, empty: bool = False) -> "IdMap":
        """A copy that holds only `partitions`, and counts rows from the first of them."""
        shard = copy.copy(self)
        shard.__dict__.update(vars(nn.Module()), training=self.training, _is_shard=True)
        shard._activity = _Activity()
        shard._allocate(partitions, device)
        if not empty and not self.ids.is_meta:
            rows = shard._rows
            for name in ROW_BUFFERS:
                getattr(shard, name).copy_(getattr(self, name)[rows.start : rows.stop])
            shard.clock.copy_(self.clock[partitions.start : partitions.stop])
        return shard

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> "IdMap":
        self._activity.state = None
        if any(fn(buffer[:0]).dtype != buffer.dtype for buffer in self.buffers()):
            raise TypeError(f"{self._label}: its integers cannot be cast. Use .to(dtype) instead.")
        if guards.keeps_values(fn, self.device):
            super()._apply(fn, recurse)
            self._move_counters()
        else:  # to_empty() would leave arbitrary bytes
            self._allocate(self._partitions, fn(self.ids[:0]).device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Made afresh, since whoever materialises meta buffers fills them with zeros.
        record = checkpoint.format_record(self._layout)
        destination[prefix + checkpoint.FORMAT_KEY] = record.to(self.device)

    def _check_format(self, state: Mapping[str, Any], prefix: str) -> None:
        checkpoint.check_format(state, prefix, self._layout, self._label)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if any(key.startswith(prefix) for key in state_dict):
            self._check_format(state_dict, prefix)
            checkpoint.check_entries(state_dict, prefix, self._buffers, self._label)
            for name in self._buffers:  # assign=True hands these very tensors to the kernels
                state_dict[prefix + name] = state_dict[prefix + name].contiguous()
            self._activity.admissions = self._activity.state = None
            self._activity.loads += 1
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._move_counters()


class _Activity:
    """What changes with every call. Assigning to an nn.Module's attributes is slow."""

    def __init__(self) -> None:
        self.calls = self.loads = 0
        self.admissions: Admissions | None = None
        self.overflowed = self.warned = False
        self.state: MapState | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "state": None}


def map_ids(
    maps: Sequence[IdMap],
    ids: torch.Tensor,
    bounds: Sequence[int],
    counts: torch.Tensor | None = None,
    rules: Sequence[Rules] | None = None,
) -> torch.Tensor:
    """The rows of `ids[bounds[t]:bounds[t + 1]]` in `maps[t]`, in one launch for all maps.

    The maps share a mode and a back end. Giving `rules` makes it a training call under those.
    """
    kernels = [id_map._kernels(ids) for id_map in maps][0]  # noqa: RUF015  (checks every map)
    if rules is None and not maps[0].training:
        return kernels.read([id_map._state() for id_map in maps], ids, bounds, counts)
    guards.refuse_recomputation(maps[0]._label)
    if not maps[0]._is_shard:
        guards.refuse_replicas(maps[0], maps[0]._label)
    states = [id_map._state(rules[t] if rules else None) for t, id_map in enumerate(maps)]
    rows, admissions, overflows = kernels.remap(states, ids, bounds, counts)
    for id_map, admitted, overflow in zip(maps, admissions, overflows, strict=True):
        id_map._activity.calls += 1
        id_map._activity.admissions = admitted
        id_map._activity.overflowed |= overflow > 0
    return rows
