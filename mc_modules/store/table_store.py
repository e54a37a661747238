"""One table's rows in a store: the header that they must fit, and who may write them."""

import copy
import gc
import math
import warnings
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core.state import STEP
from ..owners import owner_ranks
from ..table import StoredRows, Table, UnshardedTable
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


def _is_stateless(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> bool:
    return isinstance(optimizer, torch.optim.SGD) and not group["momentum"]


def _state_widths(table: Table) -> dict[str, int] | None:
    """The values per row of each state; None while an optimizer may still make some."""
    if isinstance(table, UnshardedTable):
        pairs = table.optimizers()
        if not pairs or not all(
            o.state.get(table.parameter) or _is_stateless(o, g) for o, g in pairs
        ):
            return None
    elif not table.rows:
        return None
    states = sorted(table.optimizer_state().items())
    return {name: math.prod(state.tensor.shape[1:]) for name, state in states}


class TableStore:
    """Connects at first use, so also after it is unpickled."""

    def __init__(self, store: Store, table: Table) -> None:
        self.store, self.table = store, table
        self.header: Header | None = None  # the fullest that the store has shown
        self._channel: Channel | None = None
        self._is_closed = self._is_copy = self._is_superseded = False
        self._warnings: set[str] = set()
        self._parsed: tuple[bytes | None, bytes | None] = (None, None)

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        return {"store": self.store, "table": self.table}

    def __setstate__(self, state: dict[str, Any]) -> None:
        TableStore.__init__(self, state["store"], state["table"])

    def __deepcopy__(self, memo: dict[int, Any]) -> "TableStore":
        twin = memo[id(self)] = TableStore(self.store, self.table)
        twin.table, twin._is_copy = copy.deepcopy(self.table, memo), True
        return twin

    @property
    def owner(self) -> str:
        """How messages begin."""
        return f"Table '{self.table.name}': the store {self.store}"

    @property
    def channel(self) -> Channel:
        if self._is_closed:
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
        return Request(self.channel.start_read(self.table.name, keys, background), expects_header)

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
        initial = {name: state.initial for name, state in self.table.optimizer_state().items()}
        return decode(rows, self.header or self._wanted(), initial, self.owner)

    def prepare_to_write(self) -> None:
        """Everything about a write that can fail or wait, so call it before changing the table."""
        self.channel.make_room()
        if self.header is None or self.header.states is None:
            self._read_header()
        self._agree_on(self._wanted(_state_widths(self.table)))

    def prepare_to_evict(self, learns: bool) -> None:
        """The same, for the one module of this process that trains the table."""
        trainers, name = self.channel.trainers, self.table.name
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
            self.channel.put(self.table.name, pack(records))

    def put_moved(self, records: Records) -> None:
        """Queue rows of another table. Their state is kept if this one has no optimizer yet."""
        self.prepare_to_write()
        if records.states and self.header is not None and self.header.states is None:
            states = sorted(records.states.items())
            self._agree_on(self._wanted({name: state.shape[1] for name, state in states}))
        self.put(records._replace(vectors=records.vectors.to(self.table.weight.dtype)))

    def stamps(self, ids: torch.Tensor) -> torch.Tensor:
        """The map's step, for each of `ids`."""
        return self.table.managed_map.clock[0, STEP].to(ids.device).repeat(len(ids))

    def records(self, chunk_rows: int) -> Iterator[Records]:
        """Flush, then yield each id that this rank owns once."""
        if chunk_rows < 1:
            raise ValueError(f"chunk_rows must be at least 1, not {chunk_rows}.")
        if not self.table.rows:
            return
        self.channel.flush()
        self.answer(self.request(np.empty(0, np.int64)))
        items = (item for item in self.channel.scan(self.table.name) if len(item[0]) == KEY_BYTES)
        while rows := dict(islice(items, chunk_rows)):
            records = self.decode(rows)
            if (group := self.table.group) is not None:
                records = records.pick(owner_ranks(self.table, records.ids) == group.rank())
            if len(records.ids):
                yield records
        self._read_header()

    def scan(self, chunk_rows: int) -> Iterator[StoredRows]:
        """See `Stored`."""
        for records in self.records(chunk_rows):
            yield StoredRows(records.ids, records.stamps, records.vectors)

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
        self._is_closed = True
        self._leave(close=True)

    def _leave(self, close: bool) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            if channel.trainers.get(self.table.name) is self:
                del channel.trainers[self.table.name]
            channels.leave(channel, self, close)

    def _refuse_second_trainer(self) -> None:
        if self._is_superseded:
            raise StoreError(
                f"{self.owner} has since been trained through another module with a table of this "
                "name, and two would overwrite each other's rows. Give each its own store or table "
                "name. To resume with this one, load a checkpoint into it."
            )
        if self._is_copy and self.table.name in self.channel.trainers:
            gc.collect()  # modules refer to themselves, so a dropped one may linger
            if self.table.name in self.channel.trainers:
                raise StoreError(
                    f"{self.owner} is being trained through another module, so this copy can only "
                    "read it. Call eval() on the copy, or close() on the other."
                )

    def _mind_stored_state(self, learns: bool) -> None:
        """A table with no optimizer state cannot hold that of the rows that pass through it."""
        table, states = self.table, self.header and self.header.states
        if not states or not isinstance(table, UnshardedTable) or _state_widths(table) is not None:
            return
        holds = f"{self.owner} holds the optimizer state {states_in_words(states)}"
        if learns and table.parameter.requires_grad and not table.optimizers():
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
        dtype = str(self.table.weight.dtype).removeprefix("torch.")
        if dtype not in DTYPE_BYTES:
            raise TypeError(f"{self.owner} takes weights of {list(DTYPE_BYTES)}, not {dtype}.")
        return Header(self.table.config.embedding_dim, dtype, states)

    def _agree_on(self, wanted: Header) -> None:
        if self.header is not None:
            check_fit(self.header, wanted, self.owner)
        if self.header is None or (self.header.states is None and wanted.states is not None):
            self.channel.write_now(self.table.name, wanted.encoded())
            self.header = wanted

    def _read_header(self) -> None:
        expects_header = self.header is not None
        self._take_header(self.channel.read(self.table.name, HEADER_KEYS), expects_header)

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
        clock = self.table.managed_map.clock
        if self.header is None and not clock.is_meta and clock[:, STEP].any():
            self._warn_once(
                f"{self.owner} has nothing of this table, which has been trained. Any id that was "
                "evicted starts afresh. If that run had a store, name the same one."
            )
