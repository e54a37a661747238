"""Puts a version into a folder in one step: the data files first, and the manifest last."""

import secrets
from collections.abc import Callable, Iterator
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
        self._may_be_published = False

    def publish(self, manifest: Manifest, keep: int) -> None:
        """Make `manifest` the folder's latest version. Its files are in the folder already."""
        folder, present = self._folder, self._folder.files()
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
        versions = [*(self.history.versions if self.history else []), manifest]
        self._may_be_published = True
        folder.replace(MANIFEST, History(versions[-keep:], keep).to_json().encode())

    def delete_unlisted(self, history: History | None) -> None:
        """Delete the data files that `history` does not list, unless a writer may yet list them."""
        if history is not None:
            locked, listed = isinstance(self._folder, LocalFolder), history.file_names
            last = history.latest.version
            self._delete(lambda name, version: name not in listed and (locked or version <= last))

    def clean_up(self) -> None:
        """Delete what a failed draft wrote, or what a published one has replaced.

        At a URL, replaced files stay until the next export begins: a server may be downloading
        them, and a second writer, which no lock holds back, may be publishing a delta on them. A
        request that failed may still arrive, so a draft's files stay once its manifest is sent.
        """
        if not self._may_be_published:
            self._delete(lambda name, _: self.draft.token in name)
        elif isinstance(self._folder, LocalFolder):
            with suppress(SnapshotError):
                self.delete_unlisted(history_if_any(self._folder))

    def _delete(self, is_unwanted: Callable[[str, int], bool]) -> None:
        """What cannot be deleted is left for the next export."""
        with suppress(OSError):
            for name in self._folder.files():
                if (version := version_of_file(name)) is not None and is_unwanted(name, version):
                    with suppress(OSError):
                        self._folder.delete(name)


@contextmanager
def drafting(folder: Folder) -> Iterator[Writer]:
    """Wait for other writers, where there is a lock, and delete unlisted files before and after."""
    with folder.lock():
        writer = Writer(folder)
        writer.delete_unlisted(writer.history)  # a full disk may be why the last writer died
        try:
            yield writer
        finally:
            writer.clean_up()
