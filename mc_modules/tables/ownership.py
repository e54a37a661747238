"""Makes a table its store's one writer, and only while the two are at the same moment.

Every rank makes each call, with the same tables. All that can be refused is, for all tables and on
all ranks, before a store changes. `ranks` are those of the call: a table may be unsharded.
"""

import gc
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, NoReturn

from ..core.lifecycle import digest_of
from ..core.state import COUNT_BITS, MAX_STEP
from ..store import io_thread
from ..store.base import StoreError
from ..store.claim import HEARTBEAT_SECONDS
from ..store.header import FORMAT_VERSION, Header
from ..store.keys import PartitionRange
from ..store.ledger import (
    NOTHING_STORED,
    WAY_ON,
    LedgerEntry,
    Moment,
    Process,
    in_words,
    lost_rows,
    new_owner,
)
from ..store.table_store import TableStore
from .garbage import still_holds
from .ranks import Ranks
from .table import Table

GRACE_SECONDS = 1.0  # for a process that has just been killed to end
LEASE_SECONDS = 20.0  # a holder on another machine that is silent for so long is taken for dead
_POLL_SECONDS = 0.05

# The moment of some partitions of a table that is to be moved into another.
Moments = Callable[[PartitionRange], Moment]


class _Fit(NamedTuple):
    """What a rank's claim is to note of a store that fits."""

    rows: int
    since: Moment | None
    until: Moment


class _Stores:
    """Those of some tables, each once."""

    def __init__(self, tables: Iterable[Table], ranks: Ranks) -> None:
        self.ranks = ranks
        self.is_sharded = {t.store: bool(t.ranks) for t in tables if t.store is not None}
        self.all = list(self.is_sharded)
        self.own = [store for store in self.all if store.id_map.partitions]  # with rows here

    def gather(self, values: Mapping[TableStore, object]) -> dict[TableStore, list]:
        """For each store here, the values of the ranks that share its table."""
        gathered = self.ranks.gather([values.get(store) for store in self.all])
        return {
            store: [own[i] for own in gathered if own[i] is not None]
            if self.is_sharded[store]
            else [values[store]]
            for i, store in enumerate(self.all)
            if store in values
        }

    @contextmanager
    def reserving(self) -> Iterator[dict[TableStore, bytes | None]]:
        """Refuse stores that another holds, and give each `owner` value. A failure lets them go."""
        new = [store for store in self.all if not store.is_holder]
        try:
            with self.ranks.together(slow=True):
                for store in self.all:
                    if still_holds(partial(_is_taken, store)):
                        _refuse(
                            store, "another collection of this process with a table of this name"
                        )
                places = [None if self.is_sharded[s] else s.place() for s in self.all]
            ours, theirs = zip(*self.ranks.gather((Process.current(), places)), strict=True)
            for store, own in zip(self.all, zip(*theirs, strict=True), strict=True):
                if any(own.count(place) > 1 for place in filter(None, own)):
                    _refuse(store, "this unsharded table's copies on other ranks")
            with self.ranks.together(slow=True):
                owners = _wait_out(self.own, ours)
            yield owners
        except BaseException:
            for store in new:
                store.release()
            raise

    def compare(
        self, counts: bool, to_write: bool, others: Mapping[TableStore, Moments] | None = None
    ) -> dict[TableStore, _Fit]:
        """Refuse stores that are not at their tables' moments, or at those of `others`.

        If it `counts`, it reads them whole, and refuses those that have lost a row.
        """
        with self.ranks.together(slow=True):
            ledgers = {store: store.ledger(to_write) for store in self.own}
        entries = {
            s: [e for e in ledgers[s].entries if e.share.overlaps(s.share)] for s in self.own
        }
        digests = self.gather(
            {s: {e.share: _digest(s, e.share) for e in entries[s]} for s in self.own}
        )
        found = {}
        with self.ranks.together(slow=True):
            for store in self.own:
                moments = others[store] if others else partial(_moment, store, digests[store])
                since = until = (
                    Moment(moments(PartitionRange(0, 0)).step) if others else store.moment()
                )
                if store.header is None and until.step:
                    _refuse_moment(store, NOTHING_STORED)
                for entry in entries[store]:
                    _refuse_moment(store, entry.objection(moments(entry.share)))
                    if entry.share == store.share and entry.since is not None:
                        since = entry.since
                found[store] = _Fit(0, since, until)
        return self._count(entries, found) if counts else found

    def _count(
        self, entries: Mapping[TableStore, list[LedgerEntry]], found: dict[TableStore, _Fit]
    ) -> dict[TableStore, _Fit]:
        counts = {store: Counter[PartitionRange]() for store in self.own}
        with self.ranks.together(slow=True):
            for store in (own for own in self.own if own.header is not None):
                rows = newest = 0
                for result in store.scan():
                    rows += len(ids := result.ids())
                    for entry in entries[store]:
                        counts[store][entry.share] += int(entry.share.has(ids).sum())
                    for records in result.parts if not entries[store] else ():
                        newest = int(records.uses.numpy().max(initial=newest))
                found[store] = found[store]._replace(rows=rows)
                if not entries[store]:  # its format has no ledger, but its rows have their steps
                    dated = LedgerEntry(
                        store.share, None, 0, Moment(newest >> COUNT_BITS), Moment(MAX_STEP)
                    )
                    _refuse_moment(store, dated.objection(found[store].until))
        gathered = self.gather(counts)
        with self.ranks.together(slow=True):
            for store in self.own:
                for entry in entries[store]:
                    if (rows := sum(own[entry.share] for own in gathered[store])) < entry.rows:
                        raise lost_rows(store.label, rows, entry.rows)
        return found

    def take(
        self,
        owners: Mapping[TableStore, bytes | None],
        found: Mapping[TableStore, _Fit],
        headers: Mapping[TableStore, Header],
    ) -> None:
        """Write the claims, unless the `owners` have changed. `headers` replace the stores' own."""
        process = Process.current()
        with self.ranks.together(slow=True):
            for store in self.own:
                _refuse_if_claimed_since(store, owners[store])
        entries = {store: LedgerEntry(store.share, process, *found[store]) for store in self.own}
        gathered = self.gather({store: (entry, new_owner()) for store, entry in entries.items()})
        with self.ranks.together(slow=True):
            for store in self.own:
                ours, (owner, *_) = zip(*gathered[store], strict=True)
                header = headers.get(store) or store.header or store.wanted()
                store.header, store.journal = header._replace(version=FORMAT_VERSION), None
                store.settle(False)
                io_thread.call(
                    store.table.take, store.header, owner, ours, ours.index(entries[store])
                )
        with self.ranks.together(slow=True):
            time.sleep(max((store.table.driver.settling_seconds for store in self.own), default=0))
            for store in self.own:
                _refuse_if_claimed_since(store, gathered[store][0][1])
        self._migrate()

    def _migrate(self) -> None:
        old = [store for store in self.own if store.header and store.header.has_version_1]
        with self.ranks.together(slow=True):
            for store in old:
                io_thread.call(store.table.migrate)
        self.finish_headers(old)

    def finish_headers(self, stores: Collection[TableStore]) -> None:
        """Every rank has made its rows durable, so no header need say that they are in transit."""
        with self.ranks.together(slow=True):
            for store in stores:
                store.header = io_thread.call(store.table.finish_header)


def claim(tables: Iterable[Table], ranks: Ranks) -> None:
    """Make each of `tables` that has a store its owner, unless it is already."""
    tables = [table for table in tables if table.store is not None]
    if tables and (stores := _without_owners(tables, ranks)).all:
        with stores.reserving() as owners:
            stores.take(owners, stores.compare(counts=True, to_write=True), {})
        for store in stores.all:
            store.settle()


@contextmanager
def reading_whole(tables: Iterable[Table], ranks: Ranks) -> Iterator[None]:
    """For a block that copies `tables`: it starts and ends only if each fits its store."""
    if not (tables := [table for table in tables if table.store is not None]):
        yield
        return
    with ranks.together(slow=True):
        for store in _Stores(tables, ranks).all:
            store.flush()
    readers = _without_owners(tables, ranks)
    if readers.all:
        readers.compare(counts=True, to_write=False)
    yield
    if readers.all:  # an owner elsewhere may have gone on
        readers.compare(counts=False, to_write=False)


@contextmanager
def refilling(
    tables: Sequence[Table],
    ranks: Ranks,
    *,
    overwrites: bool = False,
    kept: Mapping[TableStore, Moments] | None = None,
    last_check: Callable[[], None] = lambda: None,
) -> Iterator[None]:
    """For a block that replaces the contents of `tables`, and may put rows in their stores.

    A store is emptied first, and refused to everyone until the block has ended well. It must be at
    its table's moment, so that it is nobody else's, unless `overwrites` or `kept` say otherwise.

    Args:
        overwrites: Whether a checkpoint is to replace the stores, whatever they hold.
        kept: Stores that keep their rows, with the moments of the table whose rows are moving in.
            They still fit that table if the block fails.
        last_check: Called once no store has refused, and before any changes.
    """
    stores, kept = _Stores(tables, ranks), kept or {}
    if not stores.all:
        last_check()
        yield
        return
    with stores.reserving() as owners:
        if emptied := [t for t in tables if t.store and not (overwrites or t.store in kept)]:
            _refuse_others_rows(emptied, ranks)
        found = _Stores([t for t in tables if t.store in kept], ranks).compare(True, True, kept)
        replaced = [store for store in stores.own if store not in kept]
        found |= dict.fromkeys(replaced, _Fit(0, None, Moment(0)))
        new = {s: s.wanted()._replace(is_restoring=True) for s in replaced}
        last_check()
        stores.take(owners, found, new)
    try:
        with ranks.together(slow=True):
            for store in stores.own:
                store.table.claim.is_changing = False
                if store in replaced:
                    io_thread.call(store.table.clear)
        yield
        with ranks.together(slow=True):
            for store in stores.own:
                io_thread.call(store.table.write_out)
    except BaseException:
        for store in stores.all:
            store.release()
        raise
    with ranks.together(slow=True):
        for store in stores.own:
            io_thread.call(store.table.unsettle)
    stores.finish_headers(replaced)
    with ranks.together(slow=True):
        for store in stores.all:
            store.settle()
            store.flush()


def moments_of(sources: Mapping[Table, Table], ranks: Ranks) -> dict[TableStore, Moments]:
    """For `refilling` to keep each table's store: the moment of its source, after a flush."""
    with reading_whole(sources.values(), ranks):
        steps = {
            table.store: max(source.ranks.gather(source.managed_map.steps()))
            for table, source in sources.items()
            if table.store is not None
        }
    return {store: partial(_at_step, step) for store, step in steps.items()}


def _at_step(step: int, _: PartitionRange) -> Moment:
    return Moment(step)


def _refuse_others_rows(tables: Sequence[Table], ranks: Ranks) -> None:
    """A store that is half restored is of use to nobody."""
    with ranks.together(slow=True):
        whole = [int(not (table.store and table.store.is_half_restored())) for table in tables]
    tables = [table for table, n in zip(tables, ranks.sum(whole), strict=True) if n == ranks.size]
    stores = _without_owners(tables, ranks)
    stores.compare(counts=False, to_write=True)


def _without_owners(tables: Sequence[Table], ranks: Ranks) -> _Stores:
    """A load in place shows only on the ranks that have some of a table."""
    lacking = ranks.sum([int(not (table.store and table.store.is_owner)) for table in tables])
    return _Stores([table for table, n in zip(tables, lacking, strict=True) if n], ranks)


def _digest(store: TableStore, share: PartitionRange) -> int:
    theirs, ours = share.among(store.share.total), store.id_map.partitions
    return digest_of(
        store.id_map, range(max(theirs.start, ours.start), min(theirs.stop, ours.stop))
    )


def _moment(
    store: TableStore, digests: Sequence[Mapping[PartitionRange, int]], share: PartitionRange
) -> Moment:
    return Moment(store.id_map.steps(), sum(own.get(share, 0) for own in digests) % 2**64)


def _is_taken(store: TableStore) -> bool:
    return not io_thread.call(store.table.reserve, store)


def _wait_out(
    stores: Sequence[TableStore], ours: Collection[Process]
) -> dict[TableStore, bytes | None]:
    """Each store's `owner` value, once nobody else holds this rank's share; or else raise.

    One of `ours` may hold a store under another name, or only the one that this is a copy of. Like
    a process that cannot be seen, it is judged by its heartbeats.
    """
    began, owners = time.monotonic(), dict[TableStore, bytes | None]()
    first: dict[TableStore, set[LedgerEntry]] = {}
    while waiting := [store for store in stores if store not in owners]:
        time.sleep(_POLL_SECONDS if first else 0.0)
        for store in waiting:
            owner, holders, is_locked = io_thread.call(store.table.holders, store.share)
            processes = [entry.process for entry in holders if entry.process]
            others, waited = set(processes) - set(ours), time.monotonic() - began
            if holders and not (others or first):
                gc.collect()  # a collection that was dropped may linger in a cycle
            if is_locked or any(process.is_alive() for process in others):
                if waited > GRACE_SECONDS:
                    _refuse(store, in_words(owner, processes))
            elif not first.get(store, set(holders)).issuperset(holders):
                _refuse(store, in_words(owner, processes))
            elif not holders or waited > (LEASE_SECONDS if others else 1.5 * HEARTBEAT_SECONDS):
                owners[store] = owner
            first.setdefault(store, set(holders))
    return owners


def _refuse_if_claimed_since(store: TableStore, owner: bytes | None) -> None:
    if (latest := io_thread.call(store.table.read_owner)) != owner:
        _refuse(store, in_words(latest, []))


def _refuse(store: TableStore, holder: str) -> NoReturn:
    raise StoreError(
        f"{store.label} is held by {holder}, and takes one writer at a time. Give this one a store "
        "or a table name of its own, or else stop, close() or delete the other. To look at a "
        "checkpoint meanwhile, load it with another store, such as a MemoryStore()."
    )


def _refuse_moment(store: TableStore, objection: str | None) -> None:
    if objection is not None:
        raise StoreError(f"{store.label} {objection}. {WAY_ON}")
