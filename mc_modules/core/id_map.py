"""The id map: gives raw ids rows of a table of fixed size."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ..legacy.names import old_names_of
from ..legacy.states import id_map_state
from . import checkpoint, guards, leaves, lifecycle, memory, ops  # noqa: F401  (registers the ops)
from .backends import Backend, BackendName, backend_for, check_backend_name
from .chances import ByCount
from .checks import as_ids, check_tensor
from .hashing import mix
from .jobs import describe_maps
from .layout import Layout, local_starts
from .policies import Admission, AfterSightings, Eviction, Rules
from .stack import Activity, Log, Owner, map_ids
from .state import (
    NUM_COUNTERS,
    OCCUPIED,
    ROW_BUFFERS,
    STEP,
    MapState,
    buffer_outlines,
)
from .stats import Changes, Counters, Stats


class IdMap(leaves.Leaf):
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

    def _allocate(self, partitions: range, device: torch.device) -> None:
        self.partitions = partitions
        self.rows = self.layout.rows(partitions)  # those of the whole table that this map holds
        for name, (dtype, shape) in buffer_outlines(len(self.rows), len(partitions)).items():
            self.register_buffer(name, memory.zeros(shape, dtype, device))
        self.register_buffer(
            checkpoint.FORMAT_KEY, checkpoint.format_record(self.layout).to(device)
        )
        self.counters, self.activity.version = Counters(device), self._version_of_ids()

    @property
    def num_rows(self) -> int:
        """The whole table's size, on a shard too."""
        return self.layout.num_rows

    @property
    def num_partitions(self) -> int:
        """The whole table's partition count, on a shard too."""
        return self.layout.num_partitions

    @property
    def device(self) -> torch.device:
        return self._buffers["ids"].device  # type: ignore[union-attr]

    @property
    def tags(self) -> torch.Tensor:
        return self.tag_bytes.view(torch.int16).squeeze(1)

    @property
    def is_learning(self) -> bool:
        """Whether a call now would be a training step."""
        return self.training and not self.frozen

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

    @property
    def initial_weights(self) -> int:
        """A word that says how the table's user initialised it, kept here to be saved. Or 0."""
        return int(self.ids[self.fallback_rows()[0]])

    @initial_weights.setter
    def initial_weights(self, word: int) -> None:
        self.ids.data[self.fallback_rows()] = word

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """int64 rows of the same shape. An id that has no row gets a fallback row."""
        if isinstance(ids, torch.fx.Proxy):
            return leaves.record(self, "forward", ids)
        flat = self._flatten(ids)
        if torch.compiler.is_compiling():
            return self.traced_forward(flat).view(ids.shape)
        return self._eager_forward(flat).view(ids.shape)

    def find(self, ids: torch.Tensor) -> torch.Tensor:
        """Each id's row, or -1. Changes nothing, not even `stats()`."""
        if isinstance(ids, torch.fx.Proxy):
            return leaves.record(self, "find", ids)
        flat = self._flatten(ids)
        if torch.compiler.is_compiling():
            return self._traced_find(flat, fall_back=False).view(ids.shape)
        if not self.partitions:
            return torch.full_like(ids, -1, dtype=torch.int64)
        kernels, rows = self.kernels(flat), torch.empty_like(flat)
        kernels.find(describe_maps([self.state()], (0, len(flat))), flat, rows)
        return rows.view(ids.shape)

    def items(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Every id that has a row, and those rows, in ascending order of rows."""
        rows = self.tags.nonzero().squeeze(1)
        return self.ids[rows], rows

    def steps(self) -> int:
        """The training steps so far, those before a checkpoint included. The first is step 1."""
        return lifecycle.steps_of(self)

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

    def ask_before_changes(self, owner: Owner) -> None:
        """Have the calls that change this map alone ask `owner` first, which may refuse."""
        self.activity.owner = owner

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
        reused = order[latest.reused[order] != 0]
        rows = latest.rows
        return Changes(latest.ids[order], rows[order], latest.evicted_ids[reused], rows[reused])

    def extra_repr(self) -> str:
        return (
            f"{self.num_rows}, eviction={self._eviction!r}, admission={self._admission!r}, "
            f"hold_steps={self._hold_steps}, num_partitions={self.num_partitions}"
        )

    def clear(self, device: torch.device | None = None) -> None:
        """Return to the untrained state."""
        self.activity.note_reset()
        self._allocate(self.partitions, device or self.device)

    def fallback_rows(self) -> torch.Tensor:
        """The fallback row of each partition that this map holds."""
        return local_starts(self.layout, self.partitions, self.device)[1:] - 1

    def peek(self, ids: torch.Tensor) -> torch.Tensor:
        """The rows that `ids` read in evaluation, without counting them."""
        flat = self._flatten(ids)
        if not len(flat):
            return flat.view(ids.shape)
        state = self.state()._replace(counters=flat.new_zeros(NUM_COUNTERS))
        kernels, rows = self.kernels(flat), torch.empty_like(flat)
        kernels.read(describe_maps([state], (0, len(flat))), flat, None, rows)
        return rows.view(ids.shape)

    @property
    def screens_ids(self) -> bool:
        """Whether its admission has a part that the kernels do not know."""
        rule = self._admission
        return isinstance(rule, ByCount) or (
            isinstance(rule, AfterSightings) and bool(rule.interval)
        )

    def screen(self, ids: torch.Tensor, counts: torch.Tensor, rules: Rules) -> None:
        """Do that part before a step under `rules`. An id is turned away by a negative count."""
        rule, step = self._admission, self.clock[0, STEP]
        if isinstance(rule, ByCount) and not rules.sightings:
            rule.withhold(ids, counts, self.find(ids) < 0, mix((step // rule.period) ^ rules.key))
        elif isinstance(rule, AfterSightings) and rule.interval and int(step) % rule.interval == 0:
            self.history.zero_()

    def _flatten(self, ids: torch.Tensor) -> torch.Tensor:
        return as_ids(ids, self.label).view(-1)

    def kernels(self, ids: torch.Tensor) -> Backend:
        """The back end for `ids`, which are refused unless they are on the map's device."""
        kernels = backend_for(self.backend, self.device)
        if not self.partitions:
            self.refuse_part()
        self.refuse_call(ids)
        return kernels

    def refuse_call(self, ids: torch.Tensor) -> None:
        """Raise unless the kernels can take `ids` now."""
        guards.refuse_recording(self.label)
        if ids.device != (device := self.device):
            raise ValueError(
                f"{self.label}: the ids are on {ids.device} and the map is on {device}. "
                "Move one of them with .to()."
            )

    def state(self, rules: Rules | None = None) -> MapState:
        """What a kernel needs of this map. It is kept until something replaces a buffer."""
        buffers: Any = self._buffers  # nn.Module's attribute lookup is slow
        state = self.activity.state
        self.count_overwrites()
        if (
            state is None
            or state.tags.data_ptr() != buffers["tag_bytes"].data_ptr()
            or state.ids is not buffers["ids"]
            or state.uses is not buffers["uses"]
            or state.history is not buffers["history"]
            or state.clock is not buffers["clock"]
            or state.counters is not self.counters.training
            or state.rules is not self.rules
        ):
            for name, outline in buffer_outlines(len(self.rows), len(self.partitions)).items():
                check_tensor(f"{self.label}: '{name}'", buffers[name], *outline, self.ids)
            self.counters.move_to(self.device)
            state = self.activity.state = MapState(
                self.tags,
                self.ids,
                self.uses,
                self.history,
                self.clock,
                self.counters.training,
                local_starts(self.layout, self.partitions, self.device),
                self.layout.num_partitions,
                self.partitions.start,
                self.rules,
            )
        return state if rules is None else state._replace(rules=rules)

    def count_overwrites(self) -> int:
        """How often others have written into the buffers. Raises if they left no valid map."""
        activity = self.activity
        if (version := self._version_of_ids()) != activity.version:
            try:
                self.check_contents(self._buffers, "")
            except checkpoint.CheckpointError as error:
                raise RuntimeError(
                    f"{self.label}: its map was overwritten with other values than a map's, as "
                    "when buffers are averaged. Copy them from the trained model instead, as "
                    "AveragedModel does with use_buffers=False."
                ) from error
            activity.version, activity.overwrites = version, activity.overwrites + 1
        return activity.overwrites

    def _version_of_ids(self) -> int:
        """PyTorch counts its own writes, and not those of the kernels or through `data`."""
        ids: Any = self._buffers["ids"]
        return 0 if ids.is_inference() else ids._version

    def refuse_part(self) -> None:
        """Raise on a rank's share of a map, where a call would misplace other ranks' ids."""
        if len(self.partitions) < self.layout.num_partitions:
            raise RuntimeError(f"{self.label}: this rank holds a part of it. Call the collection.")

    def _eager_forward(self, ids: torch.Tensor) -> torch.Tensor:
        self.refuse_part()
        return map_ids([self], ids, (0, len(ids)))[0]

    def warn_of_overflow(self) -> None:
        self.activity.warned = True
        warnings.warn(
            f"{self.label} is full: some ids found every row they could take in use, and read "
            "a fallback row. Give it more rows, or let it evict sooner. A row is also in use "
            "while its gradient waits for the optimizer's step() or zero_grad(). "
            "stats().overflows counts them; this warning comes once.",
            RuntimeWarning,
            stacklevel=2,
        )

    def _traced_find(self, ids: torch.Tensor, fall_back: bool) -> torch.Tensor:
        self.refuse_part()
        return torch.ops.mc_modules.find(
            ids, self.tags, self.ids, self.num_partitions, fall_back, self.backend
        )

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

    def shard(self, partitions: range, device: torch.device, empty: bool = False) -> "IdMap":
        """A copy that holds only `partitions`, and counts rows from the first of them."""
        shard = object.__new__(type(self))
        vars(shard).update(vars(self) | vars(nn.Module()), training=self.training, is_shard=True)
        shard.activity = Activity()
        shard._allocate(partitions, device)
        if not empty and not self.ids.is_meta:
            rows = shard.rows
            for name in ROW_BUFFERS:
                getattr(shard, name).data.copy_(getattr(self, name)[rows.start : rows.stop])
            shard.clock.copy_(self.clock[partitions.start : partitions.stop])
        return shard

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """A shard shows a model's `buffers()` empty ones, since wrappers copy those between ranks.

        TorchRec's `shard_modules` requires that their names stay.
        """
        for name, module in super().named_modules(*args, **kwargs):
            if self.is_shard:
                module = nn.Module()
                module._buffers = {key: getattr(self, key).new_empty(0) for key in self._buffers}
            yield name, module

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> "IdMap":
        self.activity.state = None
        buffers = (getattr(self, name) for name in self._buffers)
        if any(fn(buffer[:0]).dtype != buffer.dtype for buffer in buffers):
            raise TypeError(f"{self.label}: its integers cannot be cast. Use .to(dtype) instead.")
        if guards.keeps_values(fn, self.device):
            self.count_overwrites()
            super()._apply(fn, recurse)
            self.activity.version = self._version_of_ids()
            self.counters.move_to(self.device)
        else:  # to_empty() would leave arbitrary bytes
            self.clear(fn(self.ids[:0]).device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if not keep_vars:  # a load asks for these, and must be able to mend the map
            self.count_overwrites()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Made afresh, since whoever materialises meta buffers fills them with zeros.
        record = checkpoint.format_record(self.layout)
        destination[prefix + checkpoint.FORMAT_KEY] = record.to(self.device)

    def check_format(self, state: Mapping[str, Any], prefix: str) -> None:
        """Refuse a state dict whose map under `prefix` has another format or layout."""
        checkpoint.check_format(state, prefix, self.layout, self.label)

    def check_contents(self, state: Mapping[str, Any], prefix: str) -> set[int]:
        """Refuse a state dict whose map under `prefix` contradicts itself. Returns its step."""
        return checkpoint.check_contents(state, prefix, self.layout, self.partitions, self.label)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if any(key.startswith(prefix) for key in state_dict):
            self.check_format(state_dict, prefix)
            checkpoint.check_entries(state_dict, prefix, self._buffers, self.label)
            self.check_contents(state_dict, prefix)
            for name in self._buffers:  # assign=True hands these very tensors to the kernels
                state_dict[prefix + name] = state_dict[prefix + name].contiguous()
            self.activity.note_reset()
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.activity.version = self._version_of_ids()
        self.counters.move_to(self.device)

    def __getstate__(self) -> dict[str, Any]:
        """Plain values in place of this package's private classes.

        The latest changes stay out, since they can name an id that has been removed.
        """
        self.count_overwrites()
        state = super().__getstate__()
        del state["rules"], state["activity"], state["is_shard"]
        state["counters"] = dict(vars(self.counters))
        state["layout"] = self.num_rows, self.num_partitions
        if isinstance(self._admission, ByCount):
            state["_admission"] = vars(self._admission)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = id_map_state(state)
        latest = state.pop("latest", None)
        if isinstance(state["_admission"], dict):
            state["_admission"] = ByCount(**state["_admission"])
        super().__setstate__(state)
        self.layout, self.activity = Layout(*state["layout"]), Activity()
        self.is_shard = len(self.partitions) < self.num_partitions
        self.activity.version = self._version_of_ids()
        self.counters = Counters.from_values(state["counters"])
        self.rules = Rules.of(self._eviction, self._admission, self._hold_steps, self.seed)
        if isinstance(latest, torch.Tensor):
            self.activity.log = Log.whole(latest)


__getattr__ = old_names_of(__name__)
