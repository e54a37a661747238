"""Makes a table its store's one writer, and only while the two are at the same moment.

Every rank makes each call, with the same tables. All that can be refused is, for all tables and on
all ranks, before a store changes. `ranks` are those of the call: a table may be unsharded.
"""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

from ..core.lifecycle import digest_of
from ..core.state import COUNT_BITS
from ..store import worker
from ..store.base import StoreError
from ..store.header import FORMAT_VERSION, Header
from ..store.keys import Share
from ..store.ledger import (
    NOTHING_STORED,
    Moment,
    Part,
    Process,
    in_words,
    lost_rows,
    new_owner,
)
from ..store.table_store import TableStore
from .ranks import Ranks
from .sharing import still_holds
from .table import Table

GRACE_SECONDS = 1.0  # for a process that has just been killed to end
LEASE_SECONDS = 20.0  # a holder on another machine that is silent for so long is taken for dead
_POLL_SECONDS = 0.05
_WAY_ON = (
    "Resume with mc_modules.checkpoint.load, which restores a table and its store together, or "
    "give a new model a new store. To give a trained table a new store, load it into a collection "
    "that has none, and move it over with mc_modules.resize."
)


class _Stores:
    """Those of some tables, each once."""

    def __init__(self, tables: Iterable[Table], ranks: Ranks) -> None:
        self.ranks = ranks
        self.is_sharded = {t.store: bool(t.ranks) for t in tables if t.store is not None}
        self.all = list(self.is_sharded)
        self.own = [store for store in self.all if store.id_map.partitions]  # with rows here
        self._owners: dict[TableStore, bytes | None] = {}  # the notes, when they were reserved
        self.rows: Counter[TableStore] = Counter()
        self._since: dict[TableStore, Moment | None] = {}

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
    def reserving(self) -> Iterator[None]:
        """Refuse stores that another holds. If the block fails, those not claimed are let go."""
        new = [store for store in self.all if not store.is_holder]
        try:
            with self.ranks.together():
                for store in self.all:
                    if still_holds(partial(_is_taken, store)):
                        _refuse(
                            store, "another collection of this process, with a table of this name"
                        )
            ours = self.ranks.gather(us := Process.current())
            with self.ranks.together():
                self._owners = _wait_out(
                    {s: ours if self.is_sharded[s] else [us] for s in self.own}
                )
            yield
        except BaseException:
            for store in new:
                store.release()
            raise

    def compare(self, steps: Mapping[TableStore, int], counts: bool, to_write: bool) -> None:
        """Refuse stores that are not at their tables' moments, or at these other `steps`.

        If it `counts`, it reads them whole, and refuses those that have lost a row.
        """
        with self.ranks.together():
            ledgers = {store: store.ledger(to_write) for store in self.own}
        parts = {s: [p for p in ledgers[s].parts if p.share.overlaps(s.share)] for s in self.own}
        digests = self.gather(
            {s: {p.share: _digest(s, p.share) for p in parts[s]} for s in self.own}
        )
        moments = {store: Moment(steps.get(store, store.id_map.steps())) for store in self.own}
        with self.ranks.together():
            for store, moment in moments.items():
                if store.header is None and moment.step:
                    _refuse_moment(store, NOTHING_STORED)
                for part in parts[store]:
                    digest = sum(own.get(part.share, 0) for own in digests[store]) % 2**64
                    own = moment if store in steps else moment._replace(digest=digest)
                    _refuse_moment(store, part.objection(own))
                    if part.share == store.share and store not in steps:
                        self._since[store] = part.since
        if counts:
            self._count(parts, moments)

    def _count(
        self, parts: Mapping[TableStore, list[Part]], moments: dict[TableStore, Moment]
    ) -> None:
        found = {store: Counter[Share]() for store in self.own}
        with self.ranks.together():
            for store in (own for own in self.own if own.header is not None):
                newest = 0
                for answer in store.scan():
                    self.rows[store] += len(ids := answer.ids())
                    for part in parts[store]:
                        found[store][part.share] += int(part.share.has(ids).sum())
                    for records in answer.parts if not parts[store] else ():
                        newest = records.uses.numpy().max(initial=newest)
                if not parts[store]:  # its format has no ledger, but its rows have their steps
                    dated = Part(
                        store.share, None, 0, Moment(int(newest) >> COUNT_BITS), Moment(2**63)
                    )
                    _refuse_moment(store, dated.objection(moments[store]))
        gathered = self.gather(found)
        with self.ranks.together():
            for store in self.own:
                for part in parts[store]:
                    if (rows := sum(own[part.share] for own in gathered[store])) < part.rows:
                        raise lost_rows(store.label, rows, part.rows)

    def take(self, headers: Mapping[TableStore, Header]) -> None:
        """Write the claims. A store that has one of `headers` is to be replaced."""
        parts, process = {}, Process.current()
        with self.ranks.together():
            for store in self.own:
                _refuse_if_claimed_since(store, self._owners[store])
                moment, rows = store.moment(), 0 if store in headers else self.rows[store]
                since = None if store in headers else self._since.get(store, moment)
                parts[store] = Part(store.share, process, rows, since, moment), new_owner()
        gathered, owners = self.gather(parts), {}
        with self.ranks.together():
            for store in self.own:
                ours, (owners[store], *_) = zip(*gathered[store], strict=True)
                header = headers.get(store) or store.header or store.wanted()
                store.header, store.journal = header._replace(version=FORMAT_VERSION), None
                store.settle(False)
                index = ours.index(parts[store][0])
                worker.call(store.table.take, store.header, owners[store], ours, index)
        with self.ranks.together():
            time.sleep(max((store.table.driver.settling_seconds for store in self.own), default=0))
            for store in self.own:
                _refuse_if_claimed_since(store, owners[store])
        self._migrate()

    def _migrate(self) -> None:
        old = [store for store in self.own if store.header and store.header.has_version_1]
        with self.ranks.together():
            for store in old:
                worker.call(store.table.migrate)
        self.finish_headers(old)

    def finish_headers(self, stores: Collection[TableStore]) -> None:
        """Every rank has made its rows durable, so no header need say that they are in transit."""
        with self.ranks.together():
            for store in stores:
                store.header = worker.call(store.table.finish_header)


def claim(tables: Iterable[Table], ranks: Ranks) -> None:
    """Make each of `tables` that has a store its owner, unless it is already."""
    tables = [table for table in tables if table.store is not None]
    if tables and (stores := _without_owners(tables, ranks)).all:
        with stores.reserving():
            stores.compare({}, counts=True, to_write=True)
            stores.take({})
        for store in stores.all:
            store.settle()


@contextmanager
def reading_whole(tables: Iterable[Table], ranks: Ranks) -> Iterator[None]:
    """For a block that copies `tables`: it starts and ends only if each fits its store."""
    if not (tables := [table for table in tables if table.store is not None]):
        yield
        return
    with ranks.together():
        for store in _Stores(tables, ranks).all:
            store.flush()
    readers = _without_owners(tables, ranks)
    if readers.all:
        readers.compare({}, counts=True, to_write=False)
    yield
    if readers.all:  # an owner elsewhere may have gone on
        readers.compare({}, counts=False, to_write=False)


@contextmanager
def refilling(
    tables: Sequence[Table],
    ranks: Ranks,
    *,
    headers: Mapping[TableStore, Header] | None = None,
    steps: Mapping[TableStore, int] | None = None,
) -> Iterator[None]:
    """For a block that replaces the contents of `tables`, and may put rows in their stores.

    A store is emptied first, and refused to everyone until the block has ended well. It must be at
    its table's moment, so that it is nobody else's. There are two exceptions:

    Args:
        headers: Those of stores that a checkpoint is to replace, whatever they hold.
        steps: Stores that keep their rows, which must be those of a table at this step.
    """
    stores, headers, steps = _Stores(tables, ranks), dict(headers or {}), steps or {}
    if not stores.all:
        yield
        return
    with stores.reserving():
        if emptied := [t for t in tables if t.store and t.store not in {*headers, *steps}]:
            _refuse_others_rows(emptied, ranks)
        kept = _Stores([table for table in tables if table.store in steps], ranks)
        kept.compare(steps, counts=True, to_write=True)
        replaced = [store for store in stores.own if store not in steps]
        stores.rows = kept.rows
        stores.take({s: headers.get(s, s.wanted())._replace(is_restoring=True) for s in replaced})
    with ranks.together():
        for store in replaced:
            worker.call(store.table.clear)
    yield
    with ranks.together():
        for store in stores.own:
            worker.call(store.table.unsettle)
    stores.finish_headers(replaced)
    with ranks.together():
        for store in stores.all:
            store.settle()
            store.flush()


def _refuse_others_rows(tables: Sequence[Table], ranks: Ranks) -> None:
    """A store that is half restored is of use to nobody."""
    with ranks.together():
        whole = [not (table.store and table.store.is_half_restored()) for table in tables]
    tables = [table for table, n in zip(tables, ranks.sum(whole), strict=True) if n == ranks.size]
    stores = _without_owners(tables, ranks)
    stores.compare({}, counts=False, to_write=True)


def _without_owners(tables: Sequence[Table], ranks: Ranks) -> _Stores:
    """A load in place shows only on the ranks that have some of a table."""
    lacking = ranks.sum([int(not (table.store and table.store.is_owner)) for table in tables])
    return _Stores([table for table, n in zip(tables, lacking, strict=True) if n], ranks)


def _digest(store: TableStore, share: Share) -> int:
    theirs, ours = share.among(store.share.total), store.id_map.partitions
    return digest_of(
        store.id_map, range(max(theirs.start, ours.start), min(theirs.stop, ours.stop))
    )


def _is_taken(store: TableStore) -> bool:
    return not worker.call(store.table.reserve, store)


def _wait_out(ours: Mapping[TableStore, Collection[Process]]) -> dict[TableStore, bytes | None]:
    """Each store's owner note, once none but `ours` holds this rank's share; or else raise."""
    began, owners = time.monotonic(), dict[TableStore, bytes | None]()
    first: dict[TableStore, set[Part]] = {}
    while waiting := [store for store in ours if store not in owners]:
        time.sleep(_POLL_SECONDS if first else 0.0)
        for store in waiting:
            owner, holders, is_sure = worker.call(store.table.holders, store.share, ours[store])
            waited, has_beaten = (
                time.monotonic() - began,
                set(holders) - first.setdefault(store, set(holders)),
            )
            if waited > GRACE_SECONDS if is_sure else has_beaten:
                _refuse(store, in_words(owner, [part.process for part in holders if part.process]))
            if not is_sure and (not holders or waited > LEASE_SECONDS):
                owners[store] = owner
    return owners


def _refuse_if_claimed_since(store: TableStore, owner: bytes | None) -> None:
    if (latest := worker.call(store.table.owner_note)) != owner:
        _refuse(store, in_words(latest, []))


def _refuse(store: TableStore, holder: str) -> NoReturn:
    raise StoreError(
        f"{store.label} is held by {holder}, and takes one writer at a time. Give this one a store "
        "or a table name of its own, or stop the other or call its close(). To only read the "
        "store, load a state dict and call eval()."
    )


def _refuse_moment(store: TableStore, objection: str | None) -> None:
    if objection is not None:
        raise StoreError(f"{store.label} {objection}. {_WAY_ON}")
