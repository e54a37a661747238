"""One module's table in a store, as the training thread sees it. The I/O thread does the work."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch

from ..core.id_map import IdMap
from ..core.lifecycle import digest_of
from . import io_thread
from .base import RESTORE, StoreError, reporting
from .drivers import CHUNK_ROWS
from .header import DTYPE_BYTES, Header, check_fit, states_in_words
from .journal import Journal
from .keys import NO_IDS, PartitionRange
from .ledger import NOTHING_STORED, WAY_ON, Ledger, Moment, emptied
from .locations import AnyStore, driver_of
from .memory_store import MemoryStore
from .open_table import OpenTable, ReadResult, close_table, open_table
from .records import Records, state_dtype


class Resident(Protocol):
    """What a store must know of the rows that are in the table."""

    learns: bool

    @property
    def tensor(self) -> torch.Tensor: ...

    @property
    def has_optimizer(self) -> bool: ...

    def state_widths(self) -> dict[str, int] | None:
        """Each state's values per row; None while an optimizer may still make some."""

    def with_states(self, records: Records, widths: Mapping[str, int]) -> Records:
        """Records that have no optimizer state, with that of a new parameter."""


class TableStore:
    """The stored rows of the table `name` whose ids belong to `id_map`. Connects at first use.

    Anyone may read. `tables.ownership` must have made it the owner before it changes anything.
    """

    def __init__(self, store: AnyStore, name: str, id_map: IdMap, weights: Resident) -> None:
        self.store, self.name, self.id_map, self._weights = store, name, id_map, weights
        self.is_in_memory = isinstance(store, MemoryStore)
        self.is_closed = self.is_set_aside = False
        self.header: Header | None = None  # the latest that the store has shown
        self.journal: Journal | None = None  # if a checkpoint may build on an earlier one
        self.label = driver_of(store, name).label
        if isinstance(store, MemoryStore):
            store.users.add(self)
        self._table: OpenTable | None = None
        # The map's version when it was last found to fit the store, and its steps less its calls.
        self._settled: tuple[tuple[int, int], int] | None = None
        self._flushed_calls = -1
        self._compared: object = None  # its version when a reader last looked
        self._copied_resets: int | None = None
        self._has_warned = False

    @property
    def table(self) -> OpenTable:
        """For the I/O thread."""
        if self.is_closed:
            raise StoreError(f"{self.label} was closed. Build a new collection to use it again.")
        if self._table is None:
            self._table = io_thread.call(open_table, self.store, self.name, self)
        return self._table

    @property
    def share(self) -> PartitionRange:
        """The ids that this rank owns."""
        partitions = self.id_map.partitions
        return PartitionRange(partitions.start, partitions.stop, self.id_map.num_partitions)

    @property
    def is_holder(self) -> bool:
        return self._table is not None and self._table.owner() is self

    @property
    def is_owner(self) -> bool:
        """Whether it holds the store, and no load has since replaced the table's contents."""
        if not self.is_holder or self._settled is None:
            return False
        (resets, overwrites), lead = self._settled
        if self._version() == (resets, overwrites):
            return True
        # dcp.load writes in place, just after a state dict's flush. Others may write equal values.
        id_map = self.id_map
        is_load = id_map.resets != resets or id_map.calls == self._flushed_calls
        self.settle(not is_load and id_map.steps() - id_map.calls == lead)
        return self._settled is not None

    def _version(self) -> tuple[int, int]:
        return self.id_map.resets, self.id_map.count_overwrites()

    def settle(self, fits: bool = True) -> None:
        """From now on the table and the store change together, or else they do not."""
        lead = self.id_map.steps() - self.id_map.calls
        self._settled = (self._version(), lead) if fits else None
        self._compared = self._version() if fits else None  # a fork of the owner may read

    def moment(self) -> Moment:
        return Moment(self.id_map.steps(), digest_of(self.id_map, self.id_map.partitions))

    def place(self) -> str | None:
        """See `Driver.place`."""
        with reporting(self.store, "open"):
            return io_thread.call(driver_of(self.store, self.name).place)

    def wanted(self, states: Mapping[str, int] | None = None) -> Header:
        """The header of a store that fits the table."""
        weight = self._weights.tensor
        if (dtype := str(weight.dtype).removeprefix("torch.")) not in DTYPE_BYTES:
            raise TypeError(f"{self.label} takes weights of {list(DTYPE_BYTES)}, not {dtype}.")
        return Header(weight.shape[1], dtype, states)

    def open(self) -> None:
        """Refuse a store that cannot be reached or has another width. The dtype may yet change."""
        self.header = io_thread.call(self.table.read, NO_IDS, False).header
        if self.header is not None:
            check_fit(self.header, self.wanted()._replace(dtype=self.header.dtype), self.label)

    def is_half_restored(self) -> bool:
        header = io_thread.call(self.table.read, NO_IDS, False).header
        return header is not None and header.is_restoring

    def ledger(self, to_write: bool = False) -> Ledger:
        """The ledger of a store that fits the table, and its optimizer too if it is `to_write`."""
        header, ledger = io_thread.call(self.table.ledger)
        self._accept(header, self._weights.state_widths() if to_write else None)
        return ledger

    def has(self, ids: np.ndarray) -> np.ndarray:
        """A mask of the distinct `ids` that are stored, whole or damaged."""
        return np.isin(ids, self._read(ids).ids())

    def read_ahead(self, ids: np.ndarray) -> None:
        """Have the I/O thread fetch distinct `ids` meanwhile. It changes no result."""
        if self._table is not None and len(ids):
            io_thread.start(self._table.read_ahead, ids, self.is_owner)

    def scan(self, chunk_rows: int = CHUNK_ROWS) -> Iterator[ReadResult]:
        """Each stored id of this rank once, those that also have a row included.

        Ids may be stored and deleted meanwhile. New ones may be missed, and the others are current.
        """
        if self.id_map.partitions:
            results = self.table.scan(self.share, chunk_rows, self.is_owner)
            while (result := io_thread.call(next, results, None)) is not None:
                self._accept(result.header)
                self._refuse_damage(result.damaged[self._lack_rows(result.damaged)])
                yield result

    def records(self, chunk_rows: int = CHUNK_ROWS, whole: bool = True) -> Iterator[Records]:
        """Those of `scan` whose ids have no row. If `whole`, all have optimizer state."""
        self._refuse_another_moment()
        for result in self.scan(chunk_rows):
            for records in result.parts:
                if not (rowless := self._lack_rows(records.ids.numpy())).all():
                    records = records.pick(torch.from_numpy(rowless))
                if len(records.ids):
                    yield self._whole(records) if whole else records

    def count_unless_flushes_do(self) -> None:
        """Raise if rows are lost, in a store that can be counted only by a scan."""
        if io_thread.call(self.table.count) is None:
            deque(self.scan(), maxlen=0)

    def changed(self, ids: np.ndarray) -> Iterator[Records]:
        """The `records` of distinct `ids` that were stored, as they are, in chunks."""
        ids = ids[self._lack_rows(ids)]
        result = self._read(ids)
        self._refuse_damage(result.damaged)
        if sum(len(records.ids) for records in result.parts) < len(ids):
            raise StoreError(f"{self.label} has lost rows that were written to it. {RESTORE}")
        return iter(result.parts)

    def _read(self, ids: np.ndarray) -> ReadResult:
        result = io_thread.call(self.table.read, ids, self.is_owner)
        self._accept(result.header)
        return result

    def _lack_rows(self, ids: np.ndarray) -> np.ndarray:
        """A mask of the `ids` whose stored copies count, since a row in the table outranks one."""
        return self.id_map.find(torch.from_numpy(ids).to(self.id_map.device)).cpu().numpy() < 0

    def prepare_to_write(self, states: Mapping[str, int] | None = None) -> None:
        """Refuse rows that the store could not take. `states` are theirs, if the table has none."""
        assert self.header is not None
        known = self._weights.state_widths()
        if self.header.states is None and (known is not None or states):
            named = dict(sorted((states or {}).items())) if known is None else known
            self.header = io_thread.call(self.table.set_states, named) or self.header
        check_fit(self.header, self.wanted(known), self.label)

    def check_optimizer_state(self, learns: bool) -> None:
        """A table with no optimizer state cannot hold that of the rows that pass through it."""
        if not (self.header and self.header.states) or self._weights.state_widths() is not None:
            return
        holds = f"{self.label} holds the optimizer state {states_in_words(self.header.states)}"
        if learns and self._weights.learns and not self._weights.has_optimizer:
            raise StoreError(
                f"{holds}, which would be lost. Build the table's optimizer before training, and "
                "if it is built already, pass it to attach_optimizer()."
            )
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{holds}, and the table has none yet, so the ids that enter or leave it now start "
                "theirs afresh. Build the optimizer and load its state first.",
                RuntimeWarning,
                stacklevel=1,
            )

    def make_room(self) -> None:
        """Wait while too many changes are unwritten, and repeat a write that failed."""
        io_thread.call(self.table.make_room)

    def refuse_unless_it_deletes(self) -> None:
        with reporting(self.store, "open"):
            can_delete = io_thread.call(self.table.driver.can_delete)
        if not can_delete:
            raise StoreError(
                f"{self.label} cannot delete rows. A Store of your own needs a delete(table, keys) "
                "method, a folder must be writable, and a Redis user needs HDEL."
            )

    def put(self, records: Records) -> None:
        """Queue rows, whose tensors nobody else may change. It neither waits nor fails.

        State that the header does not name is left out. Repeating it does no harm.
        """
        if not len(records.ids):
            return
        assert self.header is not None
        dtype, states = getattr(torch, self.header.dtype), sorted(records.states.items())
        if {name: state.shape[1] for name, state in states} != self.header.states:
            states = []
        kept = {name: state.to("cpu", state_dtype(dtype)) for name, state in states}
        ids, vectors = records.ids.cpu(), records.vectors.detach().to("cpu", dtype)
        if self.journal is not None:
            self.journal.add(ids.numpy())
        io_thread.start(self.table.put, Records(ids, records.uses.cpu(), vectors, kept))

    def put_moved(self, records: Records) -> None:
        """Queue rows from elsewhere. Their state is kept if this table has no optimizer yet."""
        self.prepare_to_write({name: own.shape[1] for name, own in records.states.items()})
        self.make_room()
        self.put(records)

    def delete(self, ids: torch.Tensor) -> None:
        """Queue the removal of any ids, as `put` does."""
        if len(ids):
            self.journal = None  # earlier checkpoints' files hold these rows, and no later one may
            io_thread.start(self.table.put, Records.gone(ids.cpu().numpy().copy()))

    def flush(self) -> None:
        """Return once every row is durable in a store that has lost none."""
        if self._table is not None and self.id_map.partitions and not self.is_set_aside:
            moment = self.moment() if self.is_owner else None
            header, self._flushed_calls = (
                io_thread.call(self._table.flush, moment),
                self.id_map.calls,
            )
            if header is None and self.header is not None:
                raise emptied(self.label)

    def release(self) -> None:
        """Become a reader, after a flush."""
        self.settle(False)
        if self.is_holder:
            io_thread.call(self.table.release)

    def disconnect(self, for_good: bool = False) -> None:
        """`release`, and leave the store. Unless that is `for_good`, any use connects again."""
        self.release()
        table, self._table, self.is_closed = self._table, None, self.is_closed or for_good
        if table is not None:
            io_thread.call(close_table, table, self, for_good)

    def note_copy(self) -> None:
        """This belongs to a deep copy, which is known to read whatever the original writes."""
        self._copied_resets = None if self.is_in_memory else self.id_map.resets

    def take(self, result: ReadResult) -> Records | None:
        """The records that were read, with all of their optimizer state."""
        self._accept(result.header)
        self._refuse_another_moment()
        self._refuse_damage(result.damaged)
        parts = list(map(self._whole, result.parts))
        return None if not parts else parts[0] if len(parts) == 1 else Records.joined(parts)

    def _accept(self, header: Header | None, states: Mapping[str, int] | None = None) -> None:
        if header is None:
            if self.header is not None:
                raise emptied(self.label)
            return
        if header.is_restoring:
            raise StoreError(
                f"{self.label} is half restored: a load or a resize into it has not finished. "
                "If that was stopped, repeat it."
            )
        check_fit(header, self.wanted(states), self.label)
        self.header = header

    def _refuse_damage(self, ids: np.ndarray) -> None:
        if len(ids):
            others = f" and {len(ids) - 1:,} more" * (len(ids) > 1)
            raise StoreError(
                f"{self.label} is damaged: the checksum or the length is wrong for the row of id "
                f"{ids[0]}{others}. {RESTORE}"
            )

    def _whole(self, records: Records) -> Records:
        widths = self.header and self.header.states
        return (
            records if records.states or not widths else self._weights.with_states(records, widths)
        )

    def _refuse_another_moment(self) -> None:
        """Check a reader once after each load. A new model is taken to be a viewer of the store."""
        is_copy = self._copied_resets == self.id_map.resets
        if self.is_owner or is_copy or self._compared == self._version():
            return
        if step := self.id_map.steps():
            entries = self.ledger().entries
            said = (
                own.objection(Moment(step)) for own in entries if own.share.overlaps(self.share)
            )
            if objection := next(filter(None, said), None if self.header else NOTHING_STORED):
                raise StoreError(f"{self.label} {objection}. {WAY_ON}")
        self._compared = self._version()


def start_reading(
    requests: Sequence[tuple[TableStore, np.ndarray, bool]],
) -> Callable[[], list[Records | None]]:
    """Returns a wait for each store's records of some distinct ids. Called again, it reads again.

    Where a request says so, its owner is about to write, so this also makes room.
    """
    reads = [(store.table, ids, store.is_owner, writes) for store, ids, writes in requests]

    def work() -> list[ReadResult]:
        for table, _, _, writes in reads:
            if writes:
                table.make_room()
        return [table.read(ids, is_owner) for table, ids, is_owner, _ in reads]

    def wait() -> list[Records | None]:
        results = started.pop()() if started else io_thread.call(work)
        return [store.take(result) for (store, *_), result in zip(requests, results, strict=True)]

    started = [io_thread.start(work) if reads else work]
    return wait


@contextmanager
def set_aside(stores: Iterable[TableStore]) -> Iterator[None]:
    """In the block, taking a state dict does not flush `stores`."""
    own = [store for store in stores if not store.is_set_aside]
    try:
        for store in own:
            store.is_set_aside = True
        yield
    finally:
        for store in own:
            store.is_set_aside = False
