"""Numbers the versions of a snapshot's folder, and knows which of its files they still need."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ...files.commit import Commit
from ..errors import SnapshotError
from ..manifest import (
    MANIFEST,
    Export,
    FileSpec,
    History,
    Manifest,
    data_file_name,
    history_if_any,
    parse_history,
    version_of_file,
)

# At a URL, which has no lock, an empty file of this name says that a writer is about to publish.
_MARKER = re.compile(r"(\d{8,})-[0-9a-f]{16}\.publishing", re.ASCII)
# Those of this process's finished writers, since a lost connection leaves one behind.
_SPENT_MARKERS: set[str] = set()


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

    def exports(
        self, delta: bool, written: int, removed: int, files: list[FileSpec]
    ) -> list[Export]:
        """The manifest's exports once this one is among them."""
        earlier = self.previous.exports if self.previous and delta else []
        parent = earlier[-1].token if earlier else None
        return [*earlier, Export(self.version, self.token, parent, written, removed, files)]


class Writer(Commit):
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
        with self._marked():
            self.replace(text.encode(), {own.name: own.size for own in manifest.exports[-1].files})

    def written(self) -> list[str]:
        return [name for name in self.folder.files() if self.token in name]

    def unlisted(self) -> list[str]:
        """The data files that the manifest does not list, unless a writer may yet list them.

        A writer puts its marker down before it checks the manifest, and the files are listed here
        after the manifest was written. So another writer of the latest version either fails its
        check, or has finished, or shows by its marker. It then does the deleting when it ends.
        """
        names = list(self.folder.files())
        if (history := history_if_any(self.folder)) is None:
            return []
        last, listed = history.latest.version, history.file_names
        markers = {name: int(match[1]) for name in names if (match := _MARKER.fullmatch(name))}
        busy = {version for name, version in markers.items() if name not in _SPENT_MARKERS}
        return [
            name
            for name in names
            if (version := markers.get(name, version_of_file(name))) is not None
            and name not in listed
            and (self.is_locked or (version <= last and last not in busy))
        ]

    @contextmanager
    def _marked(self) -> Iterator[None]:
        markers = [] if self.is_locked else [f"{self.draft.version:08d}-{self.token}.publishing"]
        try:
            for name in markers:
                with self.folder.create(name):
                    pass
            yield
        finally:
            _SPENT_MARKERS.update(markers)
            self.delete(markers)
