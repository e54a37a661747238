"""One table's rows in a store, as tensors: whether they fit the table, and who may write them."""

import gc
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import numpy as np
import torch

from ..core.id_map import IdMap
from ..core.state import COUNT_BITS
from . import channels
from .base import Store, StoreError, reporting
from .channel import Channel
from .drivers import CHUNK_ROWS
from .header import DTYPE_BYTES, Header, check_fit, states_in_words
from .keys import Rows, Share
from .raw_table import RawTable, Request
from .records import Records, decode, pack

_EXACT = "For an exact resume use mc_modules.checkpoint.save and load, which include the store."


class Resident(Protocol):
    """What a store must know of the rows that are in the table."""

    learns: bool

    @property
    def tensor(self) -> torch.Tensor: ...

    @property
    def has_optimizer(self) -> bool: ...

    def states(self) -> Mapping[str, Any]:
        """Each optimizer state, which has the `initial` value of a fresh row, or the weights."""

    def state_widths(self) -> dict[str, int] | None:
        """Each state's values per row; None while an optimizer may still make some."""


class TableStore:
    """The stored rows of the table `name` whose ids belong to `id_map`. Connects at first use."""

    def __init__(self, store: Store, name: str, id_map: IdMap, weights: Resident) -> None:
        self.store, self.name, self.id_map, self._weights = store, name, id_map, weights
        self.is_closed = False
        self._raw: RawTable | None = None
        self._is_copy = self._is_superseded = self._is_set_aside = False
        self._is_compared = self._is_loaded = False  # see `warn_unless_in_step`
        self._warnings: set[str] = set()

    @property
    def owner(self) -> str:
        """How messages begin."""
        return f"Table '{self.name}': the store {self.store}"

    @property
    def raw(self) -> RawTable:
        """The same rows, as bytes."""
        if self.is_closed:
            raise StoreError(f"{self.owner} was closed. Build a new collection to use it again.")
        if self._raw is None:
            with reporting(self.store, "open"):
                self._raw = RawTable(channels.join(self.store, self), self.name, self.owner)
        return self._raw

    @property
    def channel(self) -> Channel:
        return self.raw.channel

    @property
    def share(self) -> Share:
        """The ids that this rank owns."""
        partitions = self.id_map.partitions
        return Share(partitions.start, partitions.stop, self.id_map.num_partitions)

    @property
    def step(self) -> int:
        """The map's step; 0 on a rank that holds none of it."""
        return self.id_map.steps()

    def open(self) -> None:
        """Refuse a store that cannot be reached or has another width. The dtype may yet change."""
        if (header := self.raw.read_header()) is not None:
            check_fit(header, self.wanted()._replace(dtype=header.dtype), self.owner)

    def request(self, ids: np.ndarray, background: bool = False) -> Request:
        """Start to read distinct ids."""
        return self.raw.request(ids, background)

    def answer(self, request: Request) -> Rows:
        """The values of those requested ids that the store has."""
        rows = self.raw.answer(request)
        self._compare_at_first_use()
        if self.raw.header is not None:
            check_fit(self.raw.header, self.wanted(), self.owner)
        return rows

    def decode(self, rows: Rows) -> Records:
        """Checked, on the CPU, in ascending order of id."""
        initial = {name: state.initial for name, state in self._weights.states().items()}
        return decode(rows, self.raw.header or self.wanted(), initial, self.owner)

    def records(self, chunk_rows: int = CHUNK_ROWS) -> Iterator[Records]:
        """Each stored id that this rank owns, once. The map may have a newer row of it.

        Ids may be stored and deleted meanwhile. Whether those show is left open.
        """
        if chunk_rows < 1:
            raise ValueError(f"chunk_rows must be at least 1, not {chunk_rows}.")
        if self.id_map.partitions:
            self.answer(self.request(np.empty(0, np.int64)))
            yield from map(self.decode, self.raw.scan(self.share, chunk_rows))

    def records_outside(self, chunk_rows: int = CHUNK_ROWS) -> Iterator[Records]:
        """Those of `records` whose ids have no row in the map, in chunks that may be empty."""
        for records in self.records(chunk_rows):
            outside = (self.id_map.find(records.ids.to(self.id_map.device)) < 0).cpu()
            yield records if outside.all() else records.pick(outside)

    def prepare_to_write(self, states: Mapping[str, int] | None = None) -> None:
        """Everything about a write that can fail or wait, so call it before changing the table.

        `states` are the widths of the rows' optimizer state, for a table that has none yet.
        """
        self._compare_at_first_use()
        known = self._weights.state_widths()
        if (
            known is None
            and states
            and not (self.raw.header and self.raw.header.states is not None)
        ):
            known = dict(sorted(states.items()))
        self.raw.prepare_to_write(self.wanted(known), self.share, lambda: self.step)

    def prepare_to_delete(self) -> None:
        """Refuse a store that cannot delete. The module that does so becomes the one to train."""
        if not self.can_delete():
            raise StoreError(
                f"{self.owner} cannot delete rows. A Store of your own needs a delete(table, keys) "
                "method, a folder must be writable, and a Redis user needs HDEL."
            )
        with self._taking_over():
            self.prepare_to_write()

    def can_delete(self) -> bool:
        return self.channel.can_delete()

    def prepare_to_evict(self, learns: bool) -> None:
        """`prepare_to_write`, for the one module of this process that trains the table."""
        with self._taking_over():
            self.prepare_to_write()
            self._mind_stored_state(learns)

    @contextmanager
    def _taking_over(self) -> Iterator[None]:
        trainers, name = self.channel.trainers, self.name
        takes_over = trainers.get(name) is not self
        if takes_over:
            self._refuse_second_trainer()
        yield
        if takes_over:
            if (earlier := trainers.get(name)) is not None:
                earlier._is_superseded, earlier.raw.is_writer = True, False
            trainers[name], self._is_superseded = self, False

    def put(self, records: Records, is_edit: bool = False) -> None:
        """Queue rows, after `prepare_to_write`. State that the header does not name is left out.

        Unless it `is_edit`, the map's latest step evicted them. Repeating it does no harm.
        """
        if len(records.ids):
            widths = {name: state.shape[1] for name, state in records.states.items()}
            if self.raw.header is None or widths != self.raw.header.states:
                records = records._replace(states={})
            self.raw.put(pack(records), self.step, is_edit)

    def put_moved(self, records: Records) -> None:
        """Queue rows of another table. Their state is kept if this one has no optimizer yet."""
        self.prepare_to_write({name: state.shape[1] for name, state in records.states.items()})
        vectors = records.vectors.to(self._weights.tensor.dtype)
        self.put(records._replace(vectors=vectors), is_edit=True)

    def delete(self, ids: torch.Tensor) -> None:
        """Queue the removal of any ids, after `prepare_to_delete`. Reads see it at once."""
        if len(ids):
            self.raw.delete(ids.cpu().numpy(), self.step)

    def seen_once(self, ids: torch.Tensor) -> torch.Tensor:
        """For each of `ids`, the `uses` of an id that was first seen in the map's latest step."""
        return torch.full_like(ids, self.step << COUNT_BITS | 1)

    def note_copy(self) -> None:
        """This belongs to a deep copy, which may train only once the original has stopped."""
        self._is_copy = self._is_compared = True

    def note_load(self) -> None:
        """The table's contents were replaced, as in a resume."""
        self._is_superseded, self._is_loaded = False, not self._is_set_aside
        if self._raw is not None:
            self._raw.flushed_at = 0

    def warn_unless_in_step(self) -> None:
        """If a state dict was loaded, say so unless the store is as it was when that was taken."""
        if self._is_loaded and self.id_map.partitions:
            self._is_loaded = self._is_compared = False
            with suppress(StoreError):  # the next use raises it, or else compares
                self.compare_with(self.step)

    def flush(self) -> None:
        """Return once every row is durable in a store that still has the earlier ones."""
        if self._raw is None or self._is_set_aside:
            return
        if (loss := self._raw.flush(self.step)) is not None:
            warnings.warn(f"{self.owner} {loss} {_EXACT}", RuntimeWarning, stacklevel=2)

    def disconnect(self) -> None:
        """Flush, and leave the store open for other modules. Any use connects again."""
        self.flush()
        self._leave(close=False)

    def close(self) -> None:
        """If the flush fails, the store stays open and the rows are kept."""
        self.flush()
        self.is_closed = True
        self._leave(close=True)

    def _leave(self, close: bool) -> None:
        raw, self._raw = self._raw, None
        if raw is not None:
            if raw.channel.trainers.get(self.name) is self:
                del raw.channel.trainers[self.name]
            channels.leave(raw.channel, self, close)

    def _refuse_second_trainer(self) -> None:
        if self._is_superseded:
            raise StoreError(
                f"{self.owner} has since been trained through another module with a table of this "
                "name, and two would overwrite each other's rows. Give each its own store or table "
                "name. To resume with this one, load a checkpoint into it."
            )
        if self._is_copy and self.name in self.channel.trainers:
            gc.collect()  # modules refer to themselves, so a dropped one may linger
            if self.name in self.channel.trainers:
                raise StoreError(
                    f"{self.owner} is being trained through another module, so this copy can only "
                    "read it. Call eval() on the copy, or close() on the other."
                )

    def _mind_stored_state(self, learns: bool) -> None:
        """A table with no optimizer state cannot hold that of the rows that pass through it."""
        weights, states = self._weights, self.raw.header and self.raw.header.states
        if not states or weights.state_widths() is not None:
            return
        holds = f"{self.owner} holds the optimizer state {states_in_words(states)}"
        if learns and weights.learns and not weights.has_optimizer:
            raise StoreError(
                f"{holds}, which would be lost. Build the table's optimizer before training, and "
                "if it is built already, pass it to attach_optimizer()."
            )
        self._warn_once(
            f"{holds}, and the table has none yet, so the ids that enter or leave it now start "
            "theirs afresh. Build the optimizer and load its state first."
        )

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def wanted(self, states: Mapping[str, int] | None = None) -> Header:
        """The header of a store that fits the table."""
        dtype = str(self._weights.tensor.dtype).removeprefix("torch.")
        if dtype not in DTYPE_BYTES:
            raise TypeError(f"{self.owner} takes weights of {list(DTYPE_BYTES)}, not {dtype}.")
        return Header(self._weights.tensor.shape[1], dtype, states)

    def _compare_at_first_use(self) -> None:
        """A resume need not go through `load_state_dict`, as a pickle's does not."""
        if not self._is_compared and not self._is_set_aside and self.step:
            self.compare_with(self.step)
        self._is_compared = True

    def compare_with(self, step: int) -> None:
        """Warn unless the store is as it was when a state dict was taken at `step`."""
        header, mismatch = self.raw.read_header(), self.raw.mismatch(step)
        self._is_compared = True
        if header is None and step:
            self._warn_once(
                f"{self.owner} has nothing of this table, which has been trained. Any id that was "
                f"evicted starts afresh. If that run had a store, name the same one. {_EXACT}"
            )
        elif mismatch is not None:
            warnings.warn(f"{self.owner} {mismatch} {_EXACT}", RuntimeWarning, stacklevel=2)


@contextmanager
def set_aside(stores: Iterable[TableStore]) -> Iterator[None]:
    """In the block, taking or loading a state dict neither flushes `stores` nor compares them."""
    own = [store for store in stores if not store._is_set_aside]
    try:
        for store in own:
            store._is_set_aside = True
        yield
    finally:
        for store in own:
            store._is_set_aside = False
