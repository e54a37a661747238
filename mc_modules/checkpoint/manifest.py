"""A checkpoint's folder, and the manifest that makes its files count.

    checkpoint.json     the manifest: every other file, with its size and its XXH3-64
    tensors-<token>/    a torch.distributed.checkpoint folder, and a file for each rank's own state
    rows/               the stores' rows, in files that checkpoints can share

Each save takes a new token, so it overwrites no file of an earlier one. It replaces the manifest
last, and then deletes the files that are no longer listed.
"""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from xxhash import xxh3_64_hexdigest

from ..core.state_dicts import CheckpointError
from ..files import Folder
from ..files.commit import Commit
from ..store.header import from_checked_json, to_checked_json
from .checksums import Checksum, damaged

FORMAT_VERSION = 2
MANIFEST, METADATA, ROWS = "checkpoint.json", ".metadata", "rows"
_KIND = "mc-modules checkpoint"
_TENSORS = re.compile("tensors-[0-9a-f]{16}")
_TENSOR_FILE = re.compile(r"\.metadata|__\d+(_\d+)+\.distcp|rank-\d+\.pt")
_MARKER = re.compile(r"checkpoint\.[0-9a-f]{16}-(\d+)\.busy")  # with a token and a time
_MARKER_SECONDS = 3600  # after which its job is taken for dead
_ROW_FILE = re.compile(r"[0-9a-f]{16}(-\d+)+\.rows")


@dataclass
class Manifest:
    token: str
    ranks: int
    files: dict[str, Checksum] = field(default_factory=dict)
    # By the key of each table's weights: its `name`, its `input_hash` and its `store`, if any.
    tables: dict[str, dict[str, Any]] = field(default_factory=dict)
    beside: str | None = None  # the checksum of the METADATA of an older checkpoint of PyTorch's
    format_version: int = FORMAT_VERSION

    @property
    def tensors(self) -> str:
        """The name of the folder of tensors."""
        return f"tensors-{self.token}"

    @property
    def sizes(self) -> dict[str, int]:
        return {name: own.size for name, own in self.files.items()}

    def rank_file(self, rank: int) -> str:
        return f"{self.tensors}/rank-{rank}.pt"


def read_manifest(folder: Folder) -> Manifest | None:
    """None if the folder has no checkpoint of ours. Refuses one that another has followed."""
    text = folder.read_if_there(MANIFEST)
    if text is None or not (_is_ours(text) or _has_tensors(folder)):
        return None
    manifest = _parsed(text, folder)
    if _other_checkpoint(folder) not in (None, manifest.beside):
        raise CheckpointError(
            f"{folder} has two checkpoints: torch.distributed.checkpoint wrote to it after "
            f"mc_modules.checkpoint.save did. Move {MANIFEST} away to load the newer one, or "
            f"the files that end in {METADATA} to load the older."
        )
    return manifest


def _is_ours(text: bytes) -> bool:
    """Whether a file of the manifest's name is one, damaged or not."""
    return _KIND.encode() in text or bool(_TENSORS.search(text.decode(errors="replace")))


def _has_tensors(folder: Folder) -> bool:
    return any(map(_TENSORS.fullmatch, folder.folders()))


def _parsed(text: bytes, folder: Folder) -> Manifest:
    try:
        fields = from_checked_json(text)
    except ValueError as error:
        raise damaged(folder, f"{MANIFEST} does not match its checksum") from error
    if (version := fields["format_version"]) > FORMAT_VERSION:
        raise CheckpointError(
            f"The checkpoint {folder} has format version {version}, and this release reads "
            f"versions 1 to {FORMAT_VERSION}. Upgrade mc-modules."
        )
    del fields["kind"]
    fields["files"] = {name: Checksum(*own) for name, own in fields["files"].items()}
    return Manifest(**fields)


def _other_checkpoint(folder: Folder) -> str | None:
    """The checksum of the metadata that `dcp.save` has written, with collectives or without."""
    found = [folder.read_if_there(name) for name in (METADATA, f"__0{METADATA}")]
    return xxh3_64_hexdigest(b"".join(filter(None, found))) if any(found) else None


class CheckpointCommit(Commit):
    """Rank 0's turn at a checkpoint's folder.

    Where there is no lock, another job may be saving too, and it takes this one's files for
    leftovers. It must not delete them between the check that they are there and the new manifest.
    So a job puts a marker down before it publishes or deletes, and then looks for the other's. At
    least one of them sees the other: the publisher then gives up, or the deleter spares its files.
    """

    MANIFEST, REFUSAL = MANIFEST, OSError

    def begin(self) -> None:
        """A damaged checkpoint can be replaced, and one of a later release cannot."""
        self._earlier_markers = self._markers()
        if self.previous is None or (not self.previous.strip(b"\0") and _has_tensors(self.folder)):
            return
        if not _is_ours(self.previous):
            raise CheckpointError(
                f"{self.folder.path_of(MANIFEST)} is not the manifest of a checkpoint, and a save "
                "would replace it. Move it away, or save to another folder."
            )
        with suppress(ValueError):
            from_checked_json(self.previous)
            _parsed(self.previous, self.folder)

    def publish(self, manifest: Manifest) -> None:
        manifest.beside = _other_checkpoint(self.folder)
        fields = json.loads(json.dumps(asdict(manifest)))
        with self._marked(text := to_checked_json(kind=_KIND, **fields)):
            # A job whose marker was there at the start listed its leftovers before ours existed.
            if any(self.token not in name for name in self._markers() - self._earlier_markers):
                raise OSError(
                    f"Another job is saving to {self.folder} at this moment, so what this one "
                    "wrote is dropped. Save again, and from one job at a time."
                )
            self.replace(text, manifest.sizes)

    def written(self) -> list[str]:
        return [name for name in self._names() if self.token in name]

    def unlisted(self) -> Iterator[str]:
        """By the manifest's text, so that a damaged one serves too."""
        names = list(self._names())
        with self._marked(b""):  # until the caller has deleted the last
            yield from filter(_has_expired, self._markers())
            # The manifest comes last, since a marker that has gone may have become it.
            lists = [self.folder.read_if_there(name) for name in (*self._markers(), MANIFEST)]
            text = b"".join(filter(None, lists))
            yield from (name for name in names if name.encode() not in text)

    @contextmanager
    def _marked(self, manifest: bytes) -> Iterator[None]:
        """A marker holds the manifest that is to come, and stays while that may yet arrive."""
        markers = [] if self.is_locked else [f"checkpoint.{self.token}-{time.time_ns()}.busy"]
        try:
            for name in markers:
                with self.folder.create(name) as file:
                    file.write(manifest)
            yield
        finally:
            if not (manifest and self.is_in_doubt):
                self.delete(markers)

    def _markers(self) -> set[str]:
        return set(filter(_MARKER.fullmatch, self.folder.files()))

    def _names(self) -> Iterator[str]:
        """What saves have written. A folder stands for its files, unless it has others too."""
        for name in filter(_TENSORS.fullmatch, self.folder.folders()):
            files = list((inner := self.folder / name).files())
            ours = [f"{name}/{own}" for own in files if _TENSOR_FILE.fullmatch(own)]
            yield from ours if len(ours) < len(files) or inner.folders() else [name]
        yield from (f"{ROWS}/{n}" for n in (self.folder / ROWS).files() if _ROW_FILE.fullmatch(n))


def _has_expired(marker: str) -> bool:
    nanoseconds = int(_MARKER.sub(r"\1", marker))
    return time.time() - nanoseconds / 1e9 > _MARKER_SECONDS
