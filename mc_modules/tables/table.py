"""One table as a rank sees it: its map, its weights and its store, kept in step."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from ..core.backends import Backend, RowReset
from ..core.hashing import partition_of
from ..core.id_map import IdMap
from ..core.lifecycle import steps_of
from ..core.policies import Rules
from ..core.state import MAX_STEP, STEP, Admissions
from ..store.paging import Found
from ..store.records import Records
from ..store.table_store import TableStore
from .initializer import Initializer
from .ranks import Ranks
from .reused import ReusedRows
from .sharing import SharedMap, claim_weights, rival_of, shared
from .weights import Weights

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


@dataclass(slots=True)
class Handover:
    """The rows of one map that go to new ids in one step.

    It is recorded before the map changes, and every stage of `Table.refresh` can be repeated. So
    whatever interrupts a step, the next use of the table can finish it.
    """

    table: "Table"  # the one with the store, if the map's tables have any
    others: list["Table"]  # the rest of those that have weights
    resets: int  # of the map, which make this void
    found: Found | None  # the stored rows of ids that may be admitted
    counts: torch.Tensor | None  # of the table's ids in the batch, if any was found
    log: Admissions  # where the kernels write, among columns whose row is -1
    admissions: Admissions | None = None  # known once the map's call has returned
    evicted: Records | None = None  # copied from their rows before those were reset

    def admitted(self) -> Admissions | None:
        """The rows that changed hands, however far the map's call got; None if this is void."""
        if self.resets != self.table.managed_map.resets:
            return None
        if self.admissions is not None:
            return self.admissions
        log = self.log.log[:, self.log.start : self.log.stop][:, self.log.rows >= 0].contiguous()
        return Admissions(log, 0, log.shape[1])


@dataclass
class Removal:
    """A link in the chain of a table's removals. A backward follows it from its own forward's."""

    rows: torch.Tensor | None = None
    later: "Removal | None" = None


def _last_of_each(resets: list[RowReset]) -> list[RowReset]:
    """One reset for each tensor. Tables that share a map can share their weights too."""
    return list({reset.tensor.data_ptr(): reset for reset in resets}.values())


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
        self.store: TableStore | None = None
        self.removal = Removal()  # the latest link
        self.collection: Callable[[], object] = lambda: None
        self.shared = SharedMap() if id_map is None else shared(id_map)
        self._has_warned, self._overwrites = False, 0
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
        return self.collection() is not None and not (self.store and self.store.is_closed)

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
    def is_untrained(self) -> bool:
        """Whether it has had only forwards with no backward, if any, and no load of others."""
        return steps_of(self.managed_map) <= self.shared.dry_steps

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
        claim_weights(self, writes)
        if self._was_meta or (self._needs_zeros and writes):
            self.zero_fallback_rows()
            self._needs_zeros = not writes

    def zero_fallback_rows(self) -> None:
        """Zero the fallback rows of a table that has not been trained, now and at first use."""
        self._needs_zeros, id_map = True, self.id_map
        if id_map is None or not self.rows:
            return
        self._was_meta = self.is_meta
        if not (self._was_meta or id_map.clock[:, STEP].any() or rival_of(self)):
            self.weight[id_map.fallback_rows().to(self.weight.device)] = 0

    def set_frozen(self, frozen: bool) -> None:
        """Stop or restart both learning and admission."""
        self.weights.learns = not frozen
        if frozen:
            self.weights.drop_gradient()
        if self.id_map is not None:
            self.id_map.frozen = frozen

    def reset(self) -> None:
        """Return to the untrained state. The store keeps its rows."""
        self.finish_step()
        self.config.init_fn(self.weight)
        if self.id_map is not None:
            self.id_map.clear()
        self.note_load()
        self.zero_fallback_rows()

    def note_load(self) -> None:
        """Drop pending gradients and tell the stores, if the map's contents have been replaced."""
        if self.id_map is None or self.id_map.resets == self.shared.resets:
            return
        self.shared.resets, self.shared.dry_steps = self.id_map.resets, 0
        self.shared.writing_since = None
        for table in self.shared.around(self):
            if table._weights is not None:
                table.needs_start = True
                table._weights.drop_gradient()
                table._weights.note_load()
                if rival_of(table) is None:
                    claim_weights(table, writes=True)
            if table.store is not None:
                table.store.note_load()

    def sharers(self) -> list["Table"]:
        """The tables whose rows this one's map hands out. The one with a store comes first."""
        return self.shared.with_one_store(self)

    def keeper(self) -> "Table":
        """The table whose store, if it has one, takes the ids that this one's map evicts."""
        return self.sharers()[0]

    def rules(self, sharers: list["Table"], is_write: bool) -> Rules:
        """The map's rules for its next step, under which rows with a pending gradient are held.

        A write admits every id. Writes in a row hold each other's rows, and what one call would.
        """
        id_map = self.managed_map
        rules = id_map.rules if sharers[0].store is None else id_map.rules.with_store()
        held = [table._weights.pending_since() for table in sharers if table._weights is not None]
        if is_write:
            rules = rules.admitting_all()
            earlier = id_map.calls + 1 - (self.shared.writing_since or id_map.calls + 1)
            rules = rules._replace(hold=min(rules.hold + earlier, MAX_STEP))
        for step in held:
            if step is not None:
                hold = min(id_map.calls - step + 2, MAX_STEP)
                rules = rules._replace(hold=max(hold, rules.hold))
        return rules

    def begin_step(
        self,
        sharers: list["Table"],
        found: Found | None,
        counts: torch.Tensor | None,
        log: Admissions,
        is_write: bool,
    ) -> Handover:
        """Record a step that the map is about to take."""
        id_map = self.managed_map
        handover = Handover(sharers[0], sharers[1:], id_map.resets, found, counts, log)
        self.shared.unfinished = handover
        self.shared.writing_since = (
            (self.shared.writing_since or id_map.calls + 1) if is_write else None
        )
        if self.shared.dry_steps >= 0:
            self.shared.dry_steps = -1 if is_write else self.shared.dry_steps + 1
        return handover

    def finish_step(self) -> None:
        """Refresh the rows of a step that was interrupted, if there is one."""
        if (handover := self.shared.unfinished) is not None:
            Table.refresh([handover])

    @staticmethod
    def refresh(handovers: Sequence[Handover]) -> None:
        """Save the evicted ids' rows, make them fresh, and restore the ids that have returned.

        One launch makes the rows of all tables fresh.
        """
        valid = [(own, admitted) for own in handovers if (admitted := own.admitted()) is not None]
        changed = [(own, admissions) for own, admissions in valid if admissions]
        for handover, admissions in changed:
            if (store := handover.table.store) is not None:
                handover.table._save(store, handover, admissions)
        launches: dict[Backend, list[RowReset]] = {}
        for handover, admissions in changed:
            resets = handover.table._start_reset(admissions)
            for table in handover.others:
                resets = _last_of_each(table._start_reset(admissions) + resets)
            if resets:
                kernels = handover.table.managed_map.kernels(admissions.log)
                launches.setdefault(kernels, []).extend(resets)
        for kernels, resets in launches.items():
            kernels.reset_rows(resets)
        for handover, admissions in changed:
            for table in (handover.table, *handover.others):
                if table._weights is not None:
                    table._weights.copy_to_states(admissions.rows)
        for handover, admissions in valid:
            if handover.found is not None:
                handover.table._restore(handover.found, handover.counts, admissions)
        for handover in handovers:
            handover.table.shared.unfinished = None

    def _save(self, store: TableStore, handover: Handover, admissions: Admissions) -> None:
        if handover.evicted is None and len(reused := admissions.reused.nonzero().view(-1)):
            columns = admissions.rows, admissions.evicted_ids, admissions.evicted_uses
            rows, ids, uses = (column.index_select(0, reused) for column in columns)
            vectors, states = self.weights.read(self.managed_map.kernels(rows), rows)
            if handover.evicted is None:  # or a signal's handler has just finished this step
                handover.evicted = Records(ids, uses, vectors, states)
                self.managed_map.counters.store_writes += len(ids)
        if handover.evicted is not None:
            store.put(handover.evicted)

    def _start_reset(self, admissions: Admissions) -> list[RowReset]:
        if self._weights is not None:
            rows = admissions.rows
            fresh = self.initializer.reset(self._weights.tensor, rows, admissions.ids)
            return [fresh, *self._weights.start_clearing(rows)]
        if self.mapping is not None:  # the user refreshes the rows that evict() lists
            self.mapping.reused.add(admissions, len(self.rows))
        return []

    def _restore(self, found: Found, counts: torch.Tensor | None, admissions: Admissions) -> None:
        """Stored ids that got no row stay stored, and are stamped there lest they expire."""
        id_map, (rows, records) = self.managed_map, found.admitted(admissions)
        if len(rows):
            self.weights.write(id_map.kernels(rows), rows, records.vectors, records.states)
        if self.store is not None and len(rows) < len(found.records.ids):
            used = found.used_at(id_map.steps(), counts)
            used = used.pick((id_map.find(used.ids.to(id_map.device)) < 0).cpu())
            self.store.put(used)
            id_map.counters.store_writes += len(used.ids)

    def forget(self, rows: torch.Tensor) -> None:
        """Wipe `rows`, whose ids have been removed, and keep any backward under way from them."""
        resets = []
        for table in self.sharers():
            table.removal.later = Removal(rows)
            table.removal = table.removal.later
            resets += [RowReset(table.weight, rows, 0.0), *table.weights.start_clearing(rows)]
        self.managed_map.kernels(rows).reset_rows(_last_of_each(resets))

    def warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"Table '{self.name}': {message}", RuntimeWarning, stacklevel=2)
