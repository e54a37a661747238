"""A checkpoint's folder, and the manifest that makes its files count.

    checkpoint.json     the manifest: every other file, with its size and its XXH3-64
    tensors-<token>/    a torch.distributed.checkpoint folder, and a file for each rank's own state
    rows/               the stores' rows, in files that checkpoints can share

Each save takes a new token, so it overwrites no file of an earlier one. It replaces the manifest
last, and then deletes the files that are no longer listed.
"""

import json
import re
from contextlib import suppress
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
    """Rank 0's turn at a checkpoint's folder."""

    MANIFEST, REFUSAL = MANIFEST, OSError

    def begin(self) -> None:
        """A damaged checkpoint can be replaced, and one of a later release cannot."""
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
        self.replace(to_checked_json(kind=_KIND, **fields), manifest.sizes)

    def names(self) -> list[str]:
        """A folder of tensors stands for its files, unless it has others too."""
        names = []
        for name in filter(_TENSORS.fullmatch, self.folder.folders()):
            files = list((inner := self.folder / name).files())
            ours = [f"{name}/{own}" for own in files if _TENSOR_FILE.fullmatch(own)]
            names += ours if len(ours) < len(files) or inner.folders() else [name]
        rows = filter(_ROW_FILE.fullmatch, (self.folder / ROWS).files())
        return names + [f"{ROWS}/{name}" for name in rows]
