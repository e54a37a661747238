"""A checkpoint that is open to be read into a model: one of ours, or a folder of `dcp.save`."""

from collections import Counter
from collections.abc import Collection
from typing import Any

import torch

from ..core.checkpoint import FORMAT_KEY, CheckpointError, check_format
from ..core.layout import Layout
from ..files import Folder
from ..legacy import checkpoints as version_1
from . import rank_state
from .checksums import CheckedFiles
from .manifest import MANIFEST, METADATA, read_manifest
from .model import MODEL, Model, PlacedTable
from .notes import NOTES, Note
from .optimizers import Slot
from .pickles import unpickled
from .stock import stock_notes
from .stored_rows import SavedRows
from .tensors import SavedTensors


class Saved:
    """Close it, whether or not `open` has failed."""

    def __init__(self, folder: Folder, model: Model) -> None:
        self.folder, self._model, self.files = folder, model, CheckedFiles(folder, {})
        self.own: dict[str, Any] | None = None  # what this rank had of its own, or else rank 0

    def close(self) -> None:
        self.files.close()

    def open(self, weights_only: bool) -> None:
        self.manifest = read_manifest(self.folder)
        if self.manifest is None and METADATA not in self.folder.files():
            raise FileNotFoundError(
                f"There is no checkpoint in {self.folder}: it has neither a {MANIFEST} of "
                f"mc_modules.checkpoint.save nor a {METADATA}."
            )
        self.files = CheckedFiles(self.folder, self.manifest.files if self.manifest else {})
        self.files.hold()
        inner = f"{self.manifest.tensors}/" if self.manifest else ""
        self.tensors = SavedTensors(self.files, inner, weights_only)
        entries, model = self.tensors.entries, self._model
        self.prefix = MODEL if self.manifest else _prefix_in(entries, model)
        # What the checkpoint calls each key of the saved model.
        self.keys = {
            model.own_name(key.removeprefix(self.prefix)): key
            for key in entries
            if key.startswith(self.prefix)
        }
        self._renamed = {id(entries[key]): n for n, key in self.keys.items() if n in model.state}
        if self.manifest is not None:
            name = self.manifest.rank_file(model.ranks.rank if self.has_same_ranks else 0)
            with self.files.open(name) as file:
                own = unpickled(f"The extra of {self.folder}", file, weights_only)
            self.own = version_1.rank_state(own) if self.manifest.format_version == 1 else own
            if self.has_same_ranks:
                self.tensors.own = rank_state.entries_in(self.own, weights_only)

    @property
    def has_same_ranks(self) -> bool:
        return self.manifest is not None and self.manifest.ranks == self._model.ranks.size

    def verify(self) -> None:
        """Check this rank's share of the checkpoint against its checksums."""
        ranks = self._model.ranks
        if self.manifest is None:
            self.tensors.verify_stock(ranks.rank, ranks.size)
        else:
            self.files.verify(sorted(self.manifest.files)[ranks.rank :: ranks.size])

    def key(self, model_key: str) -> str | None:
        """What the checkpoint calls an entry of the model, under any of its names, if it has it."""
        return next((self.keys[n] for n in self._model.names(model_key) if n in self.keys), None)

    def rows(self, model_key: str, rows: range) -> torch.Tensor:
        return self.tensors.rows(self.key(model_key) or model_key, rows)

    def notes(self, slots: list[Slot], by_position: bool) -> list[Note]:
        """Those of the saved optimizers, with the model's names for parameters."""
        if self.manifest is None:
            ours = {self.key(key) for key in self._model.state}
            keys = [key for key in self.tensors.entries if key not in ours]
            return stock_notes(self.tensors, keys, self._model, slots, by_position)
        fields = self.tensors.value(NOTES)
        if self.manifest.format_version == 1:
            notes = version_1.notes(fields, self.tensors, {slot.kind for slot in slots})
        else:
            notes = [Note(**own) for _, own in sorted(fields.items())]
        for note in notes:
            note.key = self._first_name(note.key)
        return notes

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

    def stored(self, placed: PlacedTable) -> SavedRows | None:
        fields = self.table_field(placed, "store")
        return None if fields is None else SavedRows.from_json(fields)

    def layout(self, map_prefix: str) -> Layout | None:
        """That of a saved map; None if the checkpoint has none there."""
        if (key := self.key(map_prefix + FORMAT_KEY)) is None:
            check_format(dict.fromkeys(self.keys), map_prefix, Layout(0, 0), f"'{map_prefix}'")
            return None
        return Layout(*self.tensors.value(key).tolist()[1:])


def _prefix_in(saved: Collection[str], model: Model) -> str:
    """What a stock folder has before the model's keys, such as "model."."""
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
