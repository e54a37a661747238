"""A checkpoint that is open to be read into a model: one of ours, or a folder of `dcp.save`."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch

from ..core.layout import Layout
from ..core.lifecycle import digest_from
from ..core.refill import Pace, pace_of
from ..core.state_dicts import FORMAT_KEY, CheckpointError, check_format
from ..files import Folder
from ..legacy import checkpoints as version_1
from ..store import io_thread
from ..store.journal import Journal
from ..store.keys import PartitionRange, pieces
from ..store.ledger import Moment
from ..store.records import Records, decode_sound
from ..store.table_store import TableStore
from ..tables.moving import Stream, TableContents
from .checksums import CheckedFiles
from .manifest import MANIFEST, METADATA, Manifest, read_manifest
from .model import MODEL, Model, PlacedTable
from .optimizer_state import STATE_METADATA, SavedState, states_in_dcp
from .optimizers import Slot
from .pickles import RankState, unpickled
from .stored_rows import EarlierSave, SavedRows, read_rows
from .tensors import SavedTensors

_SCORED_ROWS = 1 << 18


@contextmanager
def open_checkpoint(folder: Folder, model: Model, weights_only: bool) -> Iterator["SavedModel"]:
    """Every rank calls it, and checks a share of the files against their checksums."""
    ranks = model.ranks
    with ExitStack() as stack:
        with ranks.together(slow=True):
            manifest = read_manifest(folder)
            if manifest is None and METADATA not in folder.files():
                raise FileNotFoundError(
                    f"There is no checkpoint in {folder}: it has neither a {MANIFEST} of "
                    f"mc_modules.checkpoint.save nor a {METADATA}."
                )
            files = CheckedFiles(folder, manifest.files if manifest else {})
            stack.enter_context(closing(files)).hold()
            saved = SavedModel(files, manifest, model, weights_only)
        if len(set(ranks.gather(manifest and manifest.token))) > 1:
            raise CheckpointError(f"The ranks see different checkpoints in {folder}.")
        with ranks.together(slow=True):
            if manifest is None:
                saved.tensors.verify_crcs(ranks.rank, ranks.size)
            else:
                files.verify(sorted(manifest.files)[ranks.rank :: ranks.size])
        files.mark_verified()
        yield saved


class SavedModel:
    """What a checkpoint has, by the names of `model`. One of `dcp.save` has no `manifest`."""

    def __init__(
        self, files: CheckedFiles, manifest: Manifest | None, model: Model, weights_only: bool
    ) -> None:
        self.files, self.folder, self.manifest, self._model = files, files.folder, manifest, model
        self.tensors = SavedTensors(files, f"{manifest.tensors}/" if manifest else "", weights_only)
        entries = self.tensors.entries
        self.prefix = MODEL if manifest else _prefix_in(entries, model)
        # What the checkpoint calls each key of the saved model.
        self.keys = {
            model.own_name(key.removeprefix(self.prefix)): key
            for key in entries
            if key.startswith(self.prefix)
        }
        self._renamed = {id(entries[key]): n for n, key in self.keys.items() if n in model.state}
        self.has_same_ranks = manifest is not None and manifest.ranks == model.ranks.size
        self.rank_state = self._rank_state(manifest, weights_only) if manifest else None

    def _rank_state(self, manifest: Manifest, weights_only: bool) -> RankState:
        """This rank's, or else rank 0's."""
        name = manifest.rank_file(self._model.ranks.rank if self.has_same_ranks else 0)
        with self.files.open(name) as file:
            fields = unpickled(f"The extra of {self.folder}", file, weights_only)
        own = version_1.rank_state(fields) if manifest.format_version == 1 else RankState(**fields)
        if self.has_same_ranks:
            self.tensors.prefer(own.entries)
        return own

    def key(self, model_key: str) -> str | None:
        """What the checkpoint calls an entry of the model, under any of its names, if it has it."""
        return next((self.keys[n] for n in self._model.names(model_key) if n in self.keys), None)

    def rows(self, model_key: str, rows: range) -> torch.Tensor:
        return self.tensors.rows(self.key(model_key) or model_key, rows)

    def optimizer_states(self, slots: list[Slot], by_position: bool) -> list[SavedState]:
        """With the model's names for parameters."""
        if self.manifest is None:
            ours = {self.key(key) for key in self._model.state}
            keys = [key for key in self.tensors.entries if key not in ours]
            return states_in_dcp(self.tensors, keys, self._model, slots, by_position)
        fields = self.tensors.value(STATE_METADATA)
        if self.manifest.format_version == 1:
            states = version_1.saved_states(fields, self.tensors, {slot.kind for slot in slots})
        else:
            states = [SavedState(**own) for _, own in sorted(fields.items())]
        for own in states:
            own.key = self._first_name(own.key)
        return states

    def table_field(self, placed: PlacedTable, name: str) -> Any:
        """A field of the manifest's entry for a table; None if there is none."""
        entries = self.manifest.tables.items() if self.manifest else ()
        own = (fields for key, fields in entries if self._first_name(key) == placed.weight_key)
        return next((fields[name] for fields in own if name in fields), None)

    def _first_name(self, name: str) -> str:
        """The model's for a saved tensor. The saved names of one tensor share its metadata."""
        name = self._model.own_name(name)
        if name in self.keys and name not in self._model.state:
            name = self._renamed.get(id(self.tensors.entries[self.keys[name]]), name)
        return self._model.names(name)[0]

    def layout(self, map_prefix: str) -> Layout | None:
        """That of a saved map; None if the checkpoint has none there."""
        if (key := self.key(map_prefix + FORMAT_KEY)) is None:
            check_format(dict.fromkeys(self.keys), map_prefix, Layout(0, 0), f"'{map_prefix}'")
            return None
        return Layout(*self.tensors.value(key).tolist()[1:])


def _prefix_in(saved: Collection[str], model: Model) -> str:
    """What a folder of `dcp.save` has before the model's keys, such as "model."."""
    counts = Counter(
        key[:at]
        for key in saved
        for at in (0, *(at + 1 for at, letter in enumerate(key) if letter == "."))
        if model.own_name(key[at:]) in model.state
    )
    best = sorted((prefix for prefix, n in counts.items() if n == max(counts.values())), key=len)
    best = [own for own in best if own == best[0] or model.own_name(own.removeprefix(best[0]))]
    if len(best) > 1 and MODEL not in best:
        raise CheckpointError(f"The checkpoint has the model under each of {best}. Use dcp.load.")
    return best[0] if len(best) == 1 else MODEL


class SavedTable:
    """The rows of a saved table that may belong to this rank's share of `placed`, which is managed.

    Partitions are ranges of one hash in a table of any size, so those rows are one range.
    """

    def __init__(self, saved: SavedModel, placed: PlacedTable) -> None:
        self._saved, self._placed = saved, placed
        fields = saved.table_field(placed, "store")
        self._stored = None if fields is None else SavedRows.from_json(fields)
        id_map, layout = placed.table.managed_map, saved.layout(placed.map_prefix)
        assert layout is not None
        self._layout = layout
        self.stored_states = (self._stored and self._stored.header.states) or {}
        self._share = PartitionRange(
            id_map.partitions.start, id_map.partitions.stop, id_map.num_partitions
        )

    def source(self, columns: Mapping[str, str]) -> TableContents:
        """The table's own rows. `columns` has the saved key of each state that they are to have."""
        tensors, layout = self._saved.tensors, self._layout
        partitions = self._share.among(layout.num_partitions)
        ends = torch.tensor([layout.start(p + 1) - 1 for p in partitions], device="cpu").long()

        def read(rows: range) -> Records:
            states = {
                n: tensors.rows(k, rows).view(len(rows), widths[n]) for n, k in columns.items()
            }
            vectors = self._saved.rows(self._placed.weight_key, rows)
            return Records(self._of_map("ids", rows), self._of_map("uses", rows), vectors, states)

        def records(size: int) -> Iterator[Records]:
            for rows in pieces(self._rows(self._share), size):
                chunk, is_here = read(rows), (ends >= rows.start) & (ends < rows.stop)
                for kept, column in zip(own.columns(), chunk.columns(), strict=True):
                    kept[is_here] = column[ends[is_here] - rows.start]
                yield chunk.pick(self._used(rows))

        def fallback() -> Records:
            gathered = self._placed.table.ranks.gather((partitions, own))
            places = {p: at for at, p in enumerate(p for theirs, _ in gathered for p in theirs)}
            order = torch.tensor([places[p] for p in range(layout.num_partitions)], device="cpu")
            return Records.joined([part for theirs, part in gathered if theirs]).pick(order)

        widths = {name: tensors.entries[key].size[1:].numel() for name, key in columns.items()}
        first = self._rows(self._share).start
        own = read(range(first, first + 1)).pick(0 * ends)  # to be this rank's fallback rows
        return TableContents(
            Stream(records, widths, self._scores), pace=self._pace(), fallback=fallback
        )

    def moment(self, share: PartitionRange) -> Moment:
        """That of some of its partitions."""
        digest = sum(digest_from(c.ids, c.uses) for c in self._scores(_SCORED_ROWS, share))
        return Moment(self._pace().step, digest % 2**64)

    def restore(self, store: TableStore, columns: Mapping[str, str]) -> None:
        """Fill an emptied store. `columns` has the saved name of each state that rows are to have.

        The next save can share the checkpoint's files, if this rank's were one part of it.
        """
        if self._stored is None or not store.id_map.partitions:
            return
        header, manifest = self._stored.header, self._saved.manifest
        widths = self.stored_states
        store.prepare_to_write({name: widths[own] for name, own in columns.items()})
        assert store.header is not None and manifest is not None
        is_alike = columns == {name: name for name in widths} and store.header.dtype == header.dtype
        if not is_alike or (widths and store.header.states != widths):
            for chunk in self._stored_records(columns):
                store.put_moved(chunk)
            return
        for ids, values in read_rows(self._saved.files, self._stored, self._share):
            io_thread.call(store.table.restore, ids, values)
        for share, files in self._stored.parts:
            if share == self._share:
                checksums = {file.name: manifest.files[file.name] for file in files}
                store.journal = Journal(EarlierSave(self._saved.folder, files, checksums))

    def only_stored(self, columns: Mapping[str, str]) -> Stream | None:
        """The rows that were in the table's store only, for a table that has none."""
        weights = self._placed.table.weights
        widths = weights.widths_now()

        def records(_: int) -> Iterator[Records]:
            parts = [chunk.ids for chunk in self._scores(_SCORED_ROWS)]
            resident = torch.cat([torch.tensor([2**63 - 1], device="cpu"), *parts]).sort().values
            for chunk in self._stored_records(columns):
                chunk = chunk if chunk.states else weights.with_states(chunk, widths)
                places = torch.searchsorted(resident, chunk.ids)
                yield chunk.pick((resident[places] != chunk.ids) | (places == len(resident) - 1))

        return Stream(records, widths) if self._stored else None

    def _stored_records(self, columns: Mapping[str, str]) -> Iterator[Records]:
        assert self._stored is not None
        for ids, values in read_rows(self._saved.files, self._stored, self._share):
            chunk = decode_sound(ids, values, self._stored.header)
            states = {name: chunk.states[own] for name, own in columns.items() if chunk.states}
            yield chunk._replace(states=states)

    def _pace(self) -> Pace:
        return pace_of(self._of_map("clock", range(self._layout.num_partitions)))

    def _rows(self, share: PartitionRange) -> range:
        return self._layout.rows(share.among(self._layout.num_partitions))

    def _of_map(self, name: str, rows: range) -> torch.Tensor:
        return self._saved.rows(self._placed.map_prefix + name, rows)

    def _used(self, rows: range) -> torch.Tensor:
        return self._of_map("tag_bytes", rows).any(dim=1).bool()

    def _scores(self, size: int, share: PartitionRange | None = None) -> Iterator[Records]:
        for rows in pieces(self._rows(self._share if share is None else share), size):
            chunk = Records.bare(self._of_map("ids", rows), self._of_map("uses", rows))
            yield chunk.pick(self._used(rows))
