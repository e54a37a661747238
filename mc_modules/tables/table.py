"""One table as a rank sees it: its map, its weights and its store, kept in step.

One map can serve several tables: whichever takes a step, the rows of all are refreshed. One weight
cannot serve two maps, since each would hand out the other's rows. A table counts only while its
collection is alive, so a model can be built again from the parts of one that was dropped.
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

import torch

from ..core.backends import backend_for
from ..core.hashing import InputHashFunc, partition_of
from ..core.id_map import IdMap
from ..core.lifecycle import owned_rows
from ..core.policies import Rules
from ..core.state import MAX_STEP, STEP
from ..store.records import Records
from ..store.table_store import TableStore
from .garbage import still_holds
from .initializer import Initializer
from .ranks import Ranks
from .reused import ReusedRows
from .weights import Revision, Weights

if TYPE_CHECKING:
    from torchrec.modules.embedding_configs import BaseEmbeddingConfig


@dataclass
class TableMap:
    """A table's map, with the options that its module puts around it."""

    id_map: IdMap
    reused: ReusedRows
    is_read_only: Callable[[str], bool]  # of a feature
    input_hash: Callable[[torch.Tensor], torch.Tensor] | None = None
    input_size: int = 2**63 - 1
    input_hash_func: InputHashFunc | None = None  # the user's own


class Columns(Enum):
    """What a scan's records have at least, beside ids and uses."""

    NONE, VECTORS, ALL = range(3)


class SharedMap:
    """The tables behind one map, and what has lately been done to it."""

    def __init__(self, num_rows: int = 0, calls: int = 0) -> None:
        self._num_rows = num_rows
        self._members: list[weakref.ref[Table]] = []
        # When the last table joined: how many had weights, and whether any had a store.
        self.with_weights, self.has_store = 0, False
        self.resets = 0  # the map's, as far as these tables have seen
        self.writes = range(0)  # the latest run of the map's calls that were writes
        # Its calls when it was built, loaded or reset; None after a gradient, write or removal.
        self.dry_since: int | None = calls
        self.reused: weakref.WeakSet[ReusedRows] = weakref.WeakSet()  # of the map's modules

    @classmethod
    def of(cls, id_map: IdMap) -> "SharedMap":
        if id_map not in _shared:
            id_map.activity.owner = _shared[id_map] = cls(len(id_map.rows), id_map.calls)
        return _shared[id_map]

    def tables(self) -> list["Table"]:
        return [t for member in self._members if (t := member()) is not None and t.is_alive]

    def add(self, table: "Table") -> None:
        tables = dict.fromkeys([*self.tables(), table])
        self._members = [weakref.ref(member) for member in tables]
        self.with_weights = sum(member.has_weights for member in tables)
        self.has_store = any(member.own_store is not None for member in tables)
        Revision.advance()

    def before_removal(self, rows: torch.Tensor) -> None:
        """The map itself was told to free `rows`. Only a user who owns the vectors may do that."""
        self._refuse_if_embedded("Call remove() or expire() on that collection.")
        for reused in self.reused:
            reused.add_rows(rows, self._num_rows)

    def before_step(self) -> None:
        """The map itself was called in training mode, so its new ids would get no fresh rows."""
        self._refuse_if_embedded("Train it through that collection. find() only looks ids up.")

    def _refuse_if_embedded(self, advice: str) -> None:
        if self.with_weights and still_holds(lambda: any(t.has_weights for t in self.tables())):
            raise RuntimeError(
                f"Table '{self.tables()[0].name}': its map is in an embedding collection, which "
                f"holds the ids' vectors. {advice}"
            )


_shared: weakref.WeakKeyDictionary[IdMap, SharedMap] = weakref.WeakKeyDictionary()
# By the address of some weights, the table whose ids they hold.
_writers: "weakref.WeakValueDictionary[int, Table]" = weakref.WeakValueDictionary()


class Table:
    """Rows are counted from `rows.start` here, as in the map and in the weights.

    Args:
        config: The whole table.
        mapping: None for a table that is not managed, whose ids are rows.
        weights: None in a collection of maps alone.
        ranks: Those that share the table.
        owners: For each rank its partitions, or its rows if the table is not managed.
    """

    def __init__(
        self,
        config: "BaseEmbeddingConfig",
        mapping: TableMap | None,
        weights: Weights | None = None,
        ranks: Ranks | None = None,
        owners: list[range] | None = None,
    ) -> None:
        self.config, self.name, self.mapping, self._weights = config, config.name, mapping, weights
        self.id_map = id_map = None if mapping is None else mapping.id_map
        self.ranks, self.has_weights = ranks or Ranks(), weights is not None
        self.owners = owners or [range(id_map.num_partitions if id_map else config.num_embeddings)]
        self.rows = self.owners[self.ranks.rank] if id_map is None else id_map.rows
        self.own_store: TableStore | None = None
        self.collection: Callable[[], object] = lambda: None
        self.shared = SharedMap() if id_map is None else SharedMap.of(id_map)
        self.has_warned = False  # of a late backward
        self._overwrites = 0
        # Users initialise weights after building a model, so the first write zeroes them again.
        self._needs_zeros, self._was_meta = True, False
        self.initializer = Initializer(config, 0 if id_map is None else id_map.seed)
        self.needs_start = id_map is not None and self.has_weights  # see `starting.py`

    def join(self, collection: object) -> None:
        """Start to follow the map's steps, for as long as `collection` lives."""
        self.collection = weakref.ref(collection)
        if self.id_map is not None:
            self.shared.resets = self.id_map.resets
            self.shared.add(self)

    @property
    def is_alive(self) -> bool:
        return self.collection() is not None and not (self.own_store and self.own_store.is_closed)

    @property
    def store(self) -> TableStore | None:
        """The one that has this table's evicted vectors.

        Tables with the same map and weights have one, also once the table that had it is gone.
        """
        if self.shared.with_weights > 1 and self.shared.has_store and self.has_weights:
            same = [own for own in self._behind_map() if own.weights.is_same(self.weights)]
            stores = [own.own_store for own in same if own.own_store is not None]
            if len({id(own.store) for own in stores}) == 1:
                for own in same:
                    own.own_store = max(stores, key=lambda store: store.is_holder)
        return self.own_store

    @property
    def weights(self) -> Weights:
        if self._weights is None:
            raise ValueError(f"Table '{self.name}' is a map alone, with no weights.")
        return self._weights

    @property
    def weight(self) -> torch.Tensor:
        """This rank's rows."""
        return self.weights.tensor

    @property
    def managed_map(self) -> IdMap:
        if self.id_map is None:
            raise ValueError(f"Table '{self.name}' is not managed: its values are rows already.")
        return self.id_map

    @property
    def is_meta(self) -> bool:
        return self.weight.is_meta or (self.id_map is not None and self.id_map.ids.is_meta)

    @property
    def dry_steps(self) -> int:
        """The steps since the map was built, loaded or reset; -1 if they have changed weights."""
        since = self.shared.dry_since
        return -1 if since is None or self.id_map is None else self.id_map.calls - since

    @property
    def is_untrained(self) -> bool:
        """Whether it has had only forwards with no backward, if any, and no load of others."""
        return self.managed_map.steps() <= self.dry_steps

    @property
    def rows_wanted(self) -> str:
        """The error for a value that an unmanaged table does not have."""
        rows = self.config.num_embeddings
        return f"Table '{self.name}' is not managed, so it takes rows under {rows:,}."

    def hashed(self, ids: torch.Tensor) -> torch.Tensor:
        """int64 `ids` after the table's `input_hash_func`, if it has one."""
        if self.mapping is None or self.mapping.input_hash is None:
            return ids
        return self.mapping.input_hash(ids)

    def owner_ranks(self, ids: torch.Tensor) -> torch.Tensor:
        """The rank that holds each id; for a table that is not managed, each row."""
        keys = ids if self.id_map is None else partition_of(ids, self.id_map.num_partitions)
        ends = ids.new_tensor([len(owned) for owned in self.owners]).cumsum(0)
        return torch.searchsorted(ends[:-1], keys, right=True)

    def scan(
        self,
        size: int,
        columns: Columns = Columns.ALL,
        *,
        in_rows: bool = True,
        in_store: bool = True,
    ) -> Iterator[Records]:
        """Each of this rank's ids once, at most `size` at a time. It waits for no other rank.

        Those `in_rows` come first, in order of row, and then those that are only `in_store`.
        Unmanaged, ids are row numbers.
        """
        if in_rows and self.id_map is not None:
            yield from (self.read(rows, columns) for rows in owned_rows(self.id_map, size))
        elif in_rows:
            for start in range(0, len(self.rows), size):
                stop = min(start + size, len(self.rows))
                yield self.read(torch.arange(start, stop, device=self.weight.device), columns)
        if in_store and self.store is not None:
            yield from self.store.records(size, whole=columns is Columns.ALL)

    def read(self, rows: torch.Tensor, columns: Columns = Columns.ALL) -> Records:
        """Copies of what some of this rank's rows hold."""
        if (id_map := self.id_map) is None:
            ids, uses, kernels = rows + self.rows.start, rows, backend_for("auto", rows.device)
        else:
            ids, uses = (own.index_select(0, rows) for own in (id_map.ids, id_map.uses))
            kernels = id_map.kernels(rows)
        if columns is Columns.NONE:
            return Records.bare(ids, uses)
        if columns is Columns.VECTORS:
            return Records(ids, uses, kernels.gather_rows(self.weight, rows), {})
        return Records(ids, uses, *self.weights.read(kernels, rows))

    def prepare(self, writes: bool) -> None:
        """Call before any use of the rows. It raises if they cannot be used."""
        self.finish_step()
        if self._weights is None:
            return
        if self.id_map is not None:
            self._weights.check((len(self.rows), self.config.embedding_dim), self.id_map.device)
            if self._overwrites != (overwrites := self.id_map.count_overwrites()):
                self._overwrites = overwrites  # torch.distributed.checkpoint loads in place
                self._weights.note_load()
            if writes:
                self._weights.states()  # refuses an optimizer whose state could not be reset
        self.claim_weights(writes)
        if self._was_meta or (self._needs_zeros and writes):
            self.zero_fallback_rows()
            self._needs_zeros = not writes

    def zero_fallback_rows(self) -> None:
        """Zero the fallback rows of a table that has not been trained, now and at first use."""
        self._needs_zeros, id_map = True, self.id_map
        if id_map is None or not self.rows:
            return
        self._was_meta = self.is_meta
        if not (self._was_meta or id_map.clock[:, STEP].any() or self._is_tied()):
            self.weight[id_map.fallback_rows().to(self.weight.device)] = 0

    def reset(self) -> None:
        """Return to the untrained state. The store keeps its rows."""
        self.finish_step()
        self.config.init_fn(self.weight)
        if self.id_map is not None:
            self.id_map.clear()
        self.note_load()
        self.zero_fallback_rows()

    def note_load(self) -> None:
        """Drop pending gradients, if the map's contents have been replaced."""
        if self.id_map is None or self.id_map.resets == self.shared.resets:
            return
        self.shared.resets, self.shared.dry_since = self.id_map.resets, self.id_map.calls
        self.shared.writes = range(0)
        Revision.advance()
        for table in self._behind_map():
            if table._weights is not None:
                table.needs_start = True
                table._weights.drop_gradient()
                table._weights.note_load()
                if not table._is_tied():
                    table.claim_weights(writes=True)

    def claim_weights(self, writes: bool) -> None:
        """Refuse weights that hold another map's ids. If it `writes`, they are now this table's."""
        if _writers.get(self.weights.address) is self:
            return
        if still_holds(self._is_tied):
            raise RuntimeError(
                f"Table '{self.name}': its weights already hold the ids of another map. They are "
                "tied, or manage() was called twice on them. Give each map weights of its own, or "
                "give both collections the same ManagedCollisionModule. If the other collection is "
                "no longer used, delete it."
            )
        if writes and self.id_map is not None:
            _writers[self.weights.address] = self
            Revision.advance()

    def _is_tied(self) -> bool:
        """Whether a table of another map has written to these weights."""
        address = self.weights.address
        other = _writers.get(address) if address else None
        if other is None or not other.is_alive or other.weights.address != address:
            return False
        # Two objects are one map if they share its tensors, as after load_state_dict(assign=True).
        return self.id_map is None or other.managed_map.ids.data_ptr() != self.id_map.ids.data_ptr()

    def shared_tables(self) -> list["Table"]:
        """The tables whose rows this one's map hands out. Only the first's weights have a store."""

        def has_two_stores() -> bool:
            first, *rest = self._behind_map()
            return any(
                own.store and not (own.store is first.store and own.weights.is_same(first.weights))
                for own in rest
            )

        if self.shared.with_weights > 1 and still_holds(has_two_stores):
            raise RuntimeError(
                f"Table '{self.name}': two collections share its map, and both have a store. "
                "Give the store to one of them."
            )
        return self._behind_map()

    def _behind_map(self) -> list["Table"]:
        """The tables with weights that a step of this one changes, or else itself."""
        others = [
            own
            for own in self.shared.tables()
            if own is not self and own.has_weights and own.weight.device == self.managed_map.device
        ]
        tables = [self] * self.has_weights + others
        return sorted(tables, key=lambda own: own.own_store is None) or [self]

    def store_owner(self) -> "Table":
        """The table whose store, if it has one, takes the ids that this one's map evicts."""
        return self.shared_tables()[0]

    def has_all_weights(self) -> bool:
        """Whether no weights but these are behind its map."""
        return all(own is self or own.weights.is_same(self.weights) for own in self.shared_tables())

    def rules(self, has_store: bool, is_write: bool) -> Rules:
        """The map's rules for its next step.

        A write admits every id. Writes in a row hold each other's rows, and what one call would.
        """
        rules = self.managed_map.rules
        if is_write:
            hold = min(rules.hold + len(self._latest_writes()), MAX_STEP)
            return rules.admitting_all()._replace(hold=hold)
        return rules.with_store() if has_store else rules

    def note_write(self) -> None:
        """The map's next call is a write."""
        stop = self.managed_map.calls + 1
        self.shared.writes = range(stop - 1 - len(self._latest_writes()), stop)
        self.shared.dry_since = None

    def _latest_writes(self) -> range:
        writes = self.shared.writes
        return writes if writes.stop == self.managed_map.calls else range(0)

    def finish_step(self) -> None:
        """Refresh the rows of a step that was interrupted, if there is one."""
        if self.id_map is not None and (finish := self.id_map.activity.log.unfinished) is not None:
            finish()
