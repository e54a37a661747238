"""A checkpoint that is open to be read: one of ours, or a stock folder of `dcp.save`."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ..core.checkpoint import FORMAT_KEY, CheckpointError, check_format
from ..core.layout import Layout
from ..core.lifecycle import digest_from
from ..core.refill import pace_of
from ..files import Folder, LocalFolder
from ..store.keys import Share
from ..store.ledger import Moment
from ..store.records import Records, decode_sound
from ..tables.moving import Source, Stream, ranges_of, scores_only
from . import rank_state
from .manifest import MANIFEST, open_file, read_manifest, verify_files
from .model import MODEL, PlacedTable, plain_key
from .stored_rows import SavedRows, read_rows
from .tensor_reader import SavedTensors
from .tensor_writer import METADATA


class Saved:
    def __init__(self, folder: Folder, model_keys: Collection[str]) -> None:
        self.folder, self.manifest = folder, read_manifest(folder)
        self._to_check = {} if self.manifest is None else dict(self.manifest.files)  # when opened
        if self.manifest is not None:
            self.tensors = SavedTensors(folder, f"{self.manifest.tensors}/", self._to_check)
        elif METADATA in folder.files():
            self.tensors = SavedTensors(folder, "", {})
        else:
            raise FileNotFoundError(
                f"There is no checkpoint in {folder}: it has neither {MANIFEST} nor {METADATA}."
            )
        self._keys = {plain_key(key): key for key in self.tensors.entries}
        self.prefix = MODEL if self.manifest else _prefix_in(self._keys, model_keys)

    def verify(self, rank: int, size: int) -> None:
        """Check one rank's share of the checkpoint against its checksums."""
        if self.manifest is None:
            self.tensors.verify_stock(rank, size)
        else:
            verify_files(self.folder, sorted(self.manifest.files.items())[rank::size])

    def note_verified(self) -> None:
        """The ranks have checked every file. One at a URL is checked again with each download."""
        if isinstance(self.folder, LocalFolder):
            self._to_check.clear()

    def key(self, model_key: str) -> str | None:
        """What the checkpoint calls a key of the model's state dict; None if it lacks it."""
        return self._keys.get(self.prefix + model_key)

    def model_keys(self) -> list[str]:
        """The model's keys, without their prefix; none if there is no prefix to tell them by."""
        keys = [key for key in self._keys if key.startswith(self.prefix)]
        return [key.removeprefix(self.prefix) for key in keys] if self.prefix else []

    def rank_state(self, rank: int, size: int) -> tuple[dict[str, Any] | None, bool]:
        """What a rank had of its own, and whether it is this one's. If not, it is rank 0's."""
        if self.manifest is None:
            return None, False
        is_own = self.manifest.ranks == size
        name = self.manifest.rank_file(rank if is_own else 0)
        with open_file(self.folder, name, self.manifest.files[name]) as file:
            return rank_state.read(file), is_own

    def table_note(self, placed: PlacedTable, name: str) -> Any:
        """A field of the manifest's entry for a table; None if there is none."""
        return self.manifest and self.manifest.tables.get(placed.weight_key, {}).get(name)

    def stored(self, placed: PlacedTable) -> SavedRows | None:
        fields = self.table_note(placed, "store")
        return None if fields is None else SavedRows.from_json(fields)

    def stored_rows(
        self, saved: SavedRows, share: Share
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return read_rows(self.folder, self._to_check, saved, share)

    def moment(self, placed: PlacedTable, share: Share) -> Moment:
        """That of some partitions of a saved table."""
        names = ("clock", "tag_bytes", "ids", "uses")
        clock, *keys = (self._keys[f"{self.prefix}{placed.map_prefix}{name}"] for name in names)
        layout, digest = self.layout(placed), 0
        for rows in (
            ranges_of(layout.rows(share.among(layout.num_partitions)), 1 << 20) if layout else ()
        ):
            tags, ids, uses = (self.tensors.rows(key, rows) for key in keys)
            used = tags.any(dim=1).bool()
            digest += digest_from(ids[used], uses[used])
        return Moment(pace_of(self.tensors.value(clock)).step, digest % 2**64)

    def layout(self, placed: PlacedTable) -> Layout | None:
        """That of a table's saved map; None if the checkpoint has no map for it."""
        prefix = self.prefix + placed.map_prefix
        if (key := self.key(placed.map_prefix + FORMAT_KEY)) is None:
            others = dict.fromkeys(key for key in self._keys if key.startswith(prefix))
            check_format(others, prefix, Layout(0, 0), f"Table '{placed.table.name}'")
            return None
        return Layout(*self.tensors.value(key).tolist()[1:])


def _prefix_in(saved: Collection[str], model_keys: Collection[str]) -> str:
    """What a stock folder has before the model's keys, such as "model."."""
    longest = sorted(model_keys, key=len)[-8:]
    prefixes = {
        k.removesuffix(own) for own in longest for k in saved if f".{k}".endswith(f".{own}")
    }
    counts = {prefix: sum(prefix + key in saved for key in model_keys) for prefix in prefixes}
    best = sorted(prefix for prefix, count in counts.items() if count == max(counts.values()))
    if len(best) > 1 and MODEL not in best:
        raise CheckpointError(f"The checkpoint has the model under each of {best}. Use dcp.load.")
    return best[0] if len(best) == 1 else MODEL


class SavedTable:
    """The rows of a saved table that may belong to this rank's share of `placed`.

    Partitions are ranges of one hash in a table of any size, so those rows are one range.
    """

    def __init__(self, saved: Saved, placed: PlacedTable, states: Mapping[str, str]) -> None:
        self._saved, self._placed, self._states = saved, placed, states
        id_map, layout = placed.table.managed_map, saved.layout(placed)
        if layout is None:
            raise CheckpointError(f"Table '{placed.table.name}' has no map in the checkpoint.")
        self._share = Share(id_map.partitions.start, id_map.partitions.stop, id_map.num_partitions)
        self._layout, self._partitions = layout, self._share.among(layout.num_partitions)
        self._rows = layout.rows(self._partitions)

    def source(self) -> Source:
        """The table's own rows, without those of its store. Every rank calls it."""
        tensors, layout, ranks = self._saved.tensors, self._layout, self._placed.table.ranks
        widths = {name: tensors.entries[key].size[1:].numel() for name, key in self._states.items()}
        with ranks.together():
            ends = {partition: layout.start(partition + 1) for partition in self._partitions}
            own = {partition: self._read(range(end - 1, end)) for partition, end in ends.items()}
            pace = pace_of(self._of_map("clock", range(layout.num_partitions)))
        parts = [Records.joined(list(own.values()))] if own else []
        rows = {
            partition: part.pick(torch.tensor([index], device="cpu"))
            for partitions, theirs in ranks.gather((self._partitions, parts))
            for part in theirs
            for index, partition in enumerate(partitions)
        }
        fallback = Records.joined([rows[partition] for partition in range(layout.num_partitions)])
        return Source(Stream(self._records, widths, self._scores), pace=pace, fallback=fallback)

    def stored(self) -> Stream | None:
        """The rows that were in the table's store only."""
        saved, table = self._saved.stored(self._placed), self._placed.table
        if saved is None:
            return None
        widths = saved.header.states or {}

        def records(_: int) -> Iterator[Records]:
            parts = [chunk.ids for chunk in self._scores(1 << 18)]
            resident = torch.cat([torch.tensor([2**63 - 1], device="cpu"), *parts]).sort().values
            for ids, values in self._saved.stored_rows(saved, self._share):
                chunk = decode_sound(ids, values, saved.header)
                chunk = chunk if chunk.states else table.weights.with_states(chunk, widths)
                places = torch.searchsorted(resident, chunk.ids)
                yield chunk.pick((resident[places] != chunk.ids) | (places == len(resident) - 1))

        return Stream(records, widths)

    def _column(self, model_key: str, rows: range) -> torch.Tensor:
        return self._saved.tensors.rows(self._saved.key(model_key) or model_key, rows)

    def _of_map(self, name: str, rows: range) -> torch.Tensor:
        return self._column(self._placed.map_prefix + name, rows)

    def _read(self, rows: range) -> Records:
        tensors = self._saved.tensors
        states = {n: tensors.rows(key, rows).view(len(rows), -1) for n, key in self._states.items()}
        vectors = self._column(self._placed.weight_key, rows)
        return Records(self._of_map("ids", rows), self._of_map("uses", rows), vectors, states)

    def _used(self, rows: range) -> torch.Tensor:
        return self._of_map("tag_bytes", rows).any(dim=1).bool()

    def _records(self, size: int) -> Iterator[Records]:
        return (self._read(rows).pick(self._used(rows)) for rows in ranges_of(self._rows, size))

    def _scores(self, size: int) -> Iterator[Records]:
        for rows in ranges_of(self._rows, size):
            chunk = scores_only(self._of_map("ids", rows), self._of_map("uses", rows))
            yield chunk.pick(self._used(rows))
