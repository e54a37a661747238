"""A map's tensors: how they are made, handed to kernels, sharded, moved, saved and pickled."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from ..legacy.states import id_map_state
from . import guards, memory, state_dicts
from .activity import Activity, Log
from .backends import Backend, BackendName, backend_for
from .checks import as_ids, check_tensor
from .hashing import mix
from .jobs import MapState, describe_maps
from .layout import Layout, local_starts
from .leaves import Leaf
from .policies import Admission, AfterSightings, ByCount, Eviction, Rules
from .state import ROW_BUFFERS, STEP, buffer_outlines
from .state_dicts import StateDict
from .stats import Counters

_Map = TypeVar("_Map", bound="MapBuffers")


class MapBuffers(Leaf):
    """The part of an `IdMap` that holds its state, and all that a `MapStack` needs of it."""

    tag_bytes: torch.Tensor
    ids: torch.Tensor
    uses: torch.Tensor
    history: torch.Tensor
    clock: torch.Tensor
    _buffers: dict[str, torch.Tensor]  # type: ignore[assignment]
    # The options, which `IdMap` sets.
    layout: Layout
    rules: Rules
    seed: int
    backend: BackendName
    label: str
    is_shard: bool
    frozen: bool
    activity: Activity
    _eviction: Eviction
    _admission: Admission
    _hold_steps: int

    def _allocate(self, partitions: range, device: torch.device) -> None:
        self.partitions = partitions
        self.rows = self.layout.rows(partitions)  # those of the whole table that this map holds
        for name, (dtype, shape) in buffer_outlines(len(self.rows), len(partitions)).items():
            self.register_buffer(name, memory.zeros(shape, dtype, device))
        self.register_buffer(
            state_dicts.FORMAT_KEY, state_dicts.format_record(self.layout).to(device)
        )
        self.counters, self.activity.version = Counters(device), self._version_of_ids()

    def clear(self, device: torch.device | None = None) -> None:
        """Return to the untrained state."""
        self.activity.note_reset()
        self._allocate(self.partitions, device or self.device)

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
        return self._buffers["ids"].device

    @property
    def tags(self) -> torch.Tensor:
        return self.tag_bytes.view(torch.int16).squeeze(1)

    @property
    def is_learning(self) -> bool:
        """Whether a call now would be a training step."""
        return self.training and not self.frozen

    def steps(self) -> int:
        """The training steps so far, those before a checkpoint included. The first is step 1.

        It is 0 on a rank that holds none of the map.
        """
        return 0 if self.clock.is_meta or not self.partitions else int(self.clock[0, STEP])

    def fallback_rows(self) -> torch.Tensor:
        """The fallback row of each partition that this map holds."""
        return local_starts(self.layout, self.partitions, self.device)[1:] - 1

    @property
    def initial_weights(self) -> int:
        """A word that says how the table's user initialised it, kept here to be saved. Or 0."""
        return int(self.ids[self.fallback_rows()[0]])

    @initial_weights.setter
    def initial_weights(self, word: int) -> None:
        self.ids.data[self.fallback_rows()] = word

    def find(self, ids: torch.Tensor) -> torch.Tensor:
        """Each id's row, or -1, outside any graph."""
        flat = as_ids(ids, self.label).view(-1)
        if not self.partitions:
            return torch.full_like(ids, -1, dtype=torch.int64)
        kernels, rows = self.kernels(flat), torch.empty_like(flat)
        kernels.find(describe_maps([self.state()], (0, len(flat))), flat, rows)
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

    def refuse_part(self) -> None:
        """Raise on a rank's share of a map, where a call would misplace other ranks' ids."""
        if len(self.partitions) < self.layout.num_partitions:
            raise RuntimeError(f"{self.label}: this rank holds a part of it. Call the collection.")

    def state(self, rules: Rules | None = None) -> MapState:
        """What a kernel needs of this map. It is kept until something replaces a buffer."""
        buffers = self._buffers  # nn.Module's attribute lookup is slow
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
            except state_dicts.CheckpointError as error:
                raise RuntimeError(
                    f"{self.label}: its map was overwritten with other values than a map's, as "
                    "when buffers are averaged. Copy them from the trained model instead, as "
                    "AveragedModel does with use_buffers=False."
                ) from error
            activity.version, activity.overwrites = version, activity.overwrites + 1
        return activity.overwrites

    def _version_of_ids(self) -> int:
        """PyTorch counts its own writes, and not those of the kernels or through `data`."""
        ids = self._buffers["ids"]
        return 0 if ids.is_inference() else ids._version

    def shard(self: _Map, partitions: range, device: torch.device, empty: bool = False) -> _Map:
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

    def _apply(
        self: _Map, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
    ) -> _Map:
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

    def _save_to_state_dict(
        self, destination: dict[str, torch.Tensor], prefix: str, keep_vars: bool
    ) -> None:
        if not keep_vars:  # a load asks for these, and must be able to repair the map
            self.count_overwrites()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Made afresh, since whoever materialises meta buffers fills them with zeros.
        record = state_dicts.format_record(self.layout)
        destination[prefix + state_dicts.FORMAT_KEY] = record.to(self.device)

    def check_format(self, state: StateDict, prefix: str) -> None:
        """Refuse a state dict whose map under `prefix` has another format or layout."""
        state_dicts.check_format(state, prefix, self.layout, self.label)

    def check_contents(self, state: StateDict, prefix: str) -> set[int]:
        """Refuse a state dict whose map under `prefix` contradicts itself. Returns its step."""
        return state_dicts.check_contents(state, prefix, self.layout, self.partitions, self.label)

    def _load_from_state_dict(
        self, state_dict: dict[str, torch.Tensor], prefix: str, *args: object
    ) -> None:
        if any(key.startswith(prefix) for key in state_dict):
            self.check_format(state_dict, prefix)
            state_dicts.check_entries(state_dict, prefix, self._buffers, self.label)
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
        self.counters = Counters(state["counters"]["training"].device)
        vars(self.counters).update(state["counters"])
        self.rules = Rules.of(self._eviction, self._admission, self._hold_steps, self.seed)
        if isinstance(latest, torch.Tensor):
            self.activity.log = Log.whole(latest)
