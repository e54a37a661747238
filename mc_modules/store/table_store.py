"""One table's rows in a store: the header that they must fit, and who may write them."""

import gc
import warnings
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from ..core.hashing import partition_of
from ..core.id_map import IdMap
from ..core.state import STEP
from . import channels
from .base import Store, StoreError, reporting
from .channel import Channel, Read, Rows
from .header import (
    DTYPE_BYTES,
    FORMAT_KEY,
    HEADER_KEYS,
    KEY_BYTES,
    OPTIMIZER_KEY,
    Header,
    check_fit,
    parse_header,
    states_in_words,
)
from .records import Records, decode, keys_of, pack


class Request(NamedTuple):
    """A read of some ids, and of the header, which shows that the store still has the table."""

    read: Read
    expects_header: bool


class Resident(Protocol):
    """What a store must know of the rows that are in the table."""

    learns: bool

    @property
    def tensor(self) -> torch.Tensor: ...

    @property
    def has_optimizer(self) -> bool: ...

    def states(self) -> Mapping[str, Any]:
        """Each optimizer state, which has the `initial` value of a fresh row."""

    def state_widths(self) -> dict[str, int] | None:
        """Each state's values per row; None while an optimizer may still make some."""


class TableStore:
    """The stored rows of the table `name` whose ids belong to `id_map`. Connects at first use."""

    def __init__(self, store: Store, name: str, id_map: IdMap, weights: Resident) -> None:
        self.store, self.name, self.id_map, self._weights = store, name, id_map, weights
        self.header: Header | None = None  # the fullest that the store has shown
        self.is_closed = False
        self._channel: Channel | None = None
        self._is_copy = self._is_superseded = False
        self._warnings: set[str] = set()
        self._parsed: tuple[bytes | None, bytes | None] = (None, None)

    @property
    def owner(self) -> str:
        """How messages begin."""
        return f"Table '{self.name}': the store {self.store}"

    @property
    def channel(self) -> Channel:
        if self.is_closed:
            raise StoreError(f"{self.owner} was closed. Build a new collection to use it again.")
        if self._channel is None:
            with reporting(self.store, "open"):
                self._channel = channels.join(self.store, self)
        return self._channel

    def open(self) -> None:
        """Refuse a store that cannot be reached or has another width. The dtype may yet change."""
        self._read_header()
        if self.header is not None:
            check_fit(self.header, self._wanted()._replace(dtype=self.header.dtype), self.owner)

    def request(self, ids: np.ndarray, background: bool = False) -> Request:
        """Start to read distinct ids."""
        keys, expects_header = [*keys_of(ids), *HEADER_KEYS], self.header is not None
        return Request(self.channel.start_read(self.name, keys, background), expects_header)

    def answer(self, request: Request) -> Rows:
        """The values of those requested ids that the store has."""
        rows = self.channel.finish_read(request.read)
        self._take_header(rows, request.expects_header)
        if self.header is not None:
            check_fit(self.header, self._wanted(), self.owner)
        return rows

    def decode(self, rows: Rows) -> Records:
        """In ascending order of id."""
        if rows and self.header is None:
            raise StoreError(f"{self.owner} has rows but no header. Restore it from a copy.")
        initial = {name: state.initial for name, state in self._weights.states().items()}
        return decode(rows, self.header or self._wanted(), initial, self.owner)

    def prepare_to_write(self) -> None:
        """Everything about a write that can fail or wait, so call it before changing the table."""
        self.channel.make_room()
        if self.header is None or self.header.states is None:
            self._read_header()
        self._agree_on(self._wanted(self._weights.state_widths()))

    def prepare_to_evict(self, learns: bool) -> None:
        """`prepare_to_write`, for the one module of this process that trains the table."""
        trainers, name = self.channel.trainers, self.name
        takes_over = trainers.get(name) is not self
        if takes_over:
            self._refuse_second_trainer()
        self.prepare_to_write()
        self._mind_stored_state(learns)
        if takes_over:
            if (earlier := trainers.get(name)) is not None:
                earlier._is_superseded = True
            trainers[name], self._is_superseded = self, False

    def put(self, records: Records) -> None:
        """Queue rows, after `prepare_to_write`. State that the header does not name is left out."""
        if len(records.ids):
            widths = {name: state.shape[1] for name, state in records.states.items()}
            if self.header is None or widths != self.header.states:
                records = records._replace(states={})
            self.channel.put(self.name, pack(records))

    def put_moved(self, records: Records) -> None:
        """Queue rows of another table. Their state is kept if this one has no optimizer yet."""
        self.prepare_to_write()
        if records.states and self.header is not None and self.header.states is None:
            states = sorted(records.states.items())
            self._agree_on(self._wanted({name: state.shape[1] for name, state in states}))
        self.put(records._replace(vectors=records.vectors.to(self._weights.tensor.dtype)))

    def stamps(self, ids: torch.Tensor) -> torch.Tensor:
        """The map's step, for each of `ids`."""
        return self.id_map.clock[0, STEP].to(ids.device).repeat(len(ids))

    def records(self, chunk_rows: int) -> Iterator[Records]:
        """Flush, then yield each id that this rank owns once."""
        if chunk_rows < 1:
            raise ValueError(f"chunk_rows must be at least 1, not {chunk_rows}.")
        if not self.id_map.partitions:
            return
        self.channel.flush()
        self.answer(self.request(np.empty(0, np.int64)))
        items = (item for item in self.channel.scan(self.name) if len(item[0]) == KEY_BYTES)
        while rows := dict(islice(items, chunk_rows)):
            records = self.decode(rows)
            if len(own := self.id_map.partitions) < self.id_map.num_partitions:
                partitions = partition_of(records.ids, self.id_map.num_partitions)
                records = records.pick((partitions >= own.start) & (partitions < own.stop))
            if len(records.ids):
                yield records
        self._read_header()

    def note_copy(self) -> None:
        """This belongs to a deep copy, which may train only once the original has stopped."""
        self._is_copy = True

    def note_load(self) -> None:
        """The table's contents were replaced, as in a resume."""
        self._is_superseded = False

    def flush(self) -> None:
        """Return once every row is durable in a store that still has the earlier ones."""
        if self._channel is not None:
            self._channel.flush()
            if self.header is not None:
                self._read_header()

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
        channel, self._channel = self._channel, None
        if channel is not None:
            if channel.trainers.get(self.name) is self:
                del channel.trainers[self.name]
            channels.leave(channel, self, close)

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
        weights, states = self._weights, self.header and self.header.states
        if not states or weights.state_widths() is not None:
            return
        holds = f"{self.owner} holds the optimizer state {states_in_words(states)}"
        if learns and weights.learns and not weights.has_optimizer:
            raise StoreError(
                f"{holds}, which would be lost. Call attach_optimizer(optimizer) on the collection "
                "before training."
            )
        self._warn_once(
            f"{holds}, and the table has none yet, so the ids that enter or leave it now start "
            "theirs afresh. Attach the optimizer and load its state first."
        )

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _wanted(self, states: Mapping[str, int] | None = None) -> Header:
        dtype = str(self._weights.tensor.dtype).removeprefix("torch.")
        if dtype not in DTYPE_BYTES:
            raise TypeError(f"{self.owner} takes weights of {list(DTYPE_BYTES)}, not {dtype}.")
        return Header(self._weights.tensor.shape[1], dtype, states)

    def _agree_on(self, wanted: Header) -> None:
        if self.header is not None:
            check_fit(self.header, wanted, self.owner)
        if self.header is None or (self.header.states is None and wanted.states is not None):
            self.channel.write_now(self.name, wanted.encoded())
            self.header = wanted

    def _read_header(self) -> None:
        expects_header = self.header is not None
        self._take_header(self.channel.read(self.name, HEADER_KEYS), expects_header)

    def _take_header(self, rows: Rows, is_expected: bool) -> None:
        values = rows.pop(FORMAT_KEY, None), rows.pop(OPTIMIZER_KEY, None)
        if values[0] is None and is_expected:
            raise StoreError(
                f"{self.owner} has lost this table's rows: it was emptied, or restarted without "
                "persistence. Restore its data, since stored ids would be taken for new ones."
            )
        if values[0] is None:
            self._warn_if_resumed()
        elif values != self._parsed:
            header = parse_header(*values, self.owner)
            if header is not None and (self.header is None or header.states is not None):
                self.header = header
            self._parsed = values

    def _warn_if_resumed(self) -> None:
        clock = self.id_map.clock
        if self.header is None and not clock.is_meta and clock[:, STEP].any():
            self._warn_once(
                f"{self.owner} has nothing of this table, which has been trained. Any id that was "
                "evicted starts afresh. If that run had a store, name the same one."
            )
