"""Puts a version into a folder in one step: the data files first, and the manifest last."""

import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from ...files import Folder, LocalFolder
from ..errors import SnapshotError
from ..manifest import (
    MANIFEST,
    Export,
    FileSpec,
    History,
    Manifest,
    data_file_name,
    history_if_any,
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


class Writer:
    """The one process that publishes a draft. `history` is what the folder held when it began."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self.history = folder, history_if_any(folder)
        self.draft = Draft(self.history.latest if self.history else None, secrets.token_hex(8))
        self._is_locked, self._may_be_published = isinstance(folder, LocalFolder), False

    def publish(self, manifest: Manifest, keep: int | None = None) -> None:
        """Make `manifest` the folder's latest version. Its files are in the folder already."""
        folder, history = self._folder, self.history or History([])
        keep = keep or history.keep
        with self._marked():
            present = folder.files()
            if history_if_any(folder) != self.history:
                raise SnapshotError(
                    f"Another writer published to {folder} during this export, which is therefore "
                    "dropped. Export again, and from one job at a time."
                )
            for file in manifest.exports[-1].files:
                if present.get(file.name) != file.size:
                    raise SnapshotError(
                        f"Rank 0 cannot see {folder.path_of(file.name)}, which another rank wrote. "
                        "Export to a folder that all ranks share."
                    )
            versions = [*history.versions, manifest][-keep:]
            self._may_be_published = True
            folder.replace(MANIFEST, History(versions, keep).to_json().encode())

    def delete_unlisted(self) -> None:
        """Delete the data files that the manifest does not list, unless a writer may yet list them.

        A writer puts its marker down before it checks the manifest, and the files are listed here
        after the manifest was written. So another writer of the latest version either fails its
        check, or has finished, or shows by its marker. It then does the deleting when it ends.
        """
        with suppress(OSError, SnapshotError):  # what is left goes with the next export
            names = list(self._folder.files())
            if (history := history_if_any(self._folder)) is None:
                return
            last, listed = history.latest.version, history.file_names
            markers = {name: int(match[1]) for name in names if (match := _MARKER.fullmatch(name))}
            busy = {version for name, version in markers.items() if name not in _SPENT_MARKERS}
            if self._is_locked or last not in busy:
                self._delete(
                    name
                    for name in names
                    if (version := markers.get(name, version_of_file(name))) is not None
                    and name not in listed
                    and (self._is_locked or version <= last)
                )

    def clean_up(self) -> None:
        """Delete what a failed draft wrote, and what a published one has replaced.

        A request that failed may still arrive, so a draft is not known to have failed once its
        manifest is sent.
        """
        if not self._may_be_published:
            with suppress(OSError):
                self._delete(name for name in self._folder.files() if self.draft.token in name)
        self.delete_unlisted()

    @contextmanager
    def _marked(self) -> Iterator[None]:
        markers = (
            [] if self._is_locked else [f"{self.draft.version:08d}-{self.draft.token}.publishing"]
        )
        try:
            for name in markers:
                with self._folder.create(name):
                    pass
            yield
        finally:
            _SPENT_MARKERS.update(markers)
            self._delete(markers)

    def _delete(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError):
                self._folder.delete(name)


@contextmanager
def drafting(folder: Folder) -> Iterator[Writer]:
    """Wait for other writers, where there is a lock, and delete unlisted files before and after."""
    with folder.lock():
        writer = Writer(folder)
        writer.delete_unlisted()  # a full disk may be why the last writer died
        try:
            yield writer
        finally:
            writer.clean_up()
