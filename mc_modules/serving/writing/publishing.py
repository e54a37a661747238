"""Publishes a version: numbers it, replaces the manifest, and deletes the files that none needs.

`compact` is here too, since it publishes what the folder already holds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...files import Folder, Location, folder_at
from ...files.commit import Commit
from ..extra import fault_of
from ..manifest import (
    DATA_FILE,
    MANIFEST,
    Export,
    History,
    Manifest,
    SnapshotError,
    data_file_name,
    history_if_any,
    parse_history,
    pick_version,
    read_history,
    version_of_file,
)
from ..mapped_table import Chunk, MappedTable
from ..mirror import disk_for
from ..version import Version
from .table_files import FileSummary, TableSection, write_tables


@dataclass(frozen=True)
class Draft:
    """An export that has not been published."""

    previous: Manifest | None
    token: str

    @property
    def version(self) -> int:
        return self.previous.version + 1 if self.previous else 1

    @property
    def lineage(self) -> str:
        return self.previous.lineage if self.previous else self.token

    def file_name(self, part: int | str) -> str:
        return data_file_name(self.version, self.token, part)

    def exports(self, delta: bool, summaries: Sequence[FileSummary]) -> list[Export]:
        """The manifest's exports once this one, with these ranks' files, is among them."""
        earlier = self.previous.exports if self.previous and delta else []
        parent = earlier[-1].token if earlier else None
        files, written, removed = zip(*summaries, strict=True)
        contents = sum(written), sum(removed), [file for file in files if file]
        return [*earlier, Export(self.version, self.token, parent, *contents)]


class Publisher(Commit):
    """The one process that publishes a draft. `history` is what the folder held when it began."""

    MANIFEST, REFUSAL = MANIFEST, SnapshotError

    def begin(self) -> None:
        self.history = (
            parse_history(self.previous, self.folder) if self.previous is not None else None
        )
        self.draft = Draft(self.history.latest if self.history else None, self.token)

    def publish(self, manifest: Manifest, keep: int | None = None) -> None:
        """Make `manifest` the folder's latest version. Its files are in the folder already."""
        history = self.history or History([])
        keep = keep or history.keep
        text = History([*history.versions, manifest][-keep:], keep).to_json()
        self.replace(text.encode(), {own.name: own.size for own in manifest.exports[-1].files})

    def names(self) -> list[str]:
        return list(filter(DATA_FILE.fullmatch, self.folder.files()))

    def deletable(self) -> list[str]:
        """With no lock, the files of a version that is yet to come may be another writer's."""
        names = self.names()
        if (history := history_if_any(self.folder)) is None:
            return []
        last = history.latest.version
        return [name for name in names if self.is_locked or (version_of_file(name) or 0) <= last]


def compact(folder: Location, *, version: int | None = None) -> int:
    """Fold a base and its deltas into a new base of the same contents, in bounded memory.

    Needs neither TorchRec nor a process group: call it in one process. The folder keeps as many
    versions as it was last told to. Returns the new version, or the latest if that is the one to
    fold and has no deltas.

    Args:
        folder: Where `export` wrote.
        version: The version to fold; by default the latest. An earlier one that the folder keeps
            becomes the newest, which rolls every server back at its next `refresh`.
    """
    place = folder_at(folder)
    read_history(place)  # so that a mistyped folder is not created
    with Publisher(place) as publisher:
        history = publisher.history or read_history(place)
        manifest = pick_version(history, version, place)
        if manifest is not history.latest or len(manifest.exports) > 1:
            publisher.publish(manifest := _folded(place, manifest, publisher.draft))
    disk_for(place).tidy()
    return manifest.version


def _folded(folder: Folder, manifest: Manifest, draft: Draft) -> Manifest:
    source = Version(folder, manifest)
    if manifest.extra:  # the new version shares this file
        source.files[manifest.extra].check_all()
    if manifest.from_caller is None:  # its export did not check the values
        for name, value in source.extra.items():
            if fault := fault_of(name, value):
                raise SnapshotError(f"In version {manifest.version}, extra[{name!r}] {fault}.")
    sections = [_section(table, manifest.version) for table in source.tables.values()]
    (base,) = draft.exports(False, [write_tables(disk_for(folder), draft.file_name(0), sections)])
    return replace(manifest, exports=[replace(base, copy_of=manifest.version)])


def _section(table: MappedTable, version: int) -> TableSection:
    def finite(rows: np.ndarray) -> np.ndarray:
        if table.encoding.dtype == "float32" and not np.isfinite(rows.view("<f4")).all():
            raise SnapshotError(
                f"In version {version}, table '{table.name}' has NaN or infinite values. Choose "
                "another version, or export a new base."
            )
        return rows

    chunks = (Chunk(chunk.ids, finite(chunk.rows)) for chunk in table.chunks())
    fallback = np.arange(table.spec.num_partitions), finite(table.fallback_rows())
    return TableSection(table.name, table.spec, table.encoding, table.positions, chunks, *fallback)
