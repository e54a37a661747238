"""A checkpoint's folder, in format version 1, and the manifest that makes its files count.

    checkpoint.json     the manifest: every other file, with its size and its XXH3-64
    tensors-<token>/    a torch.distributed.checkpoint folder, and a file for each rank's own state
    rows/               the stores' rows, in files that checkpoints can share

Each save takes a new token, so it overwrites no file of an earlier one. It replaces the manifest
last, and then deletes the files that are no longer listed.
"""

import json
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from typing import IO, Any, NamedTuple

from xxhash import xxh3_64

from ..core.checkpoint import CheckpointError
from ..files import Folder
from ..store.header import decode_note, encode_note

FORMAT_VERSION = 1
MANIFEST, ROWS = "checkpoint.json", "rows"
_KIND = "mc-modules checkpoint"
_TOKEN = "[0-9a-f]{16}"
_STOCK_FILE = re.compile(r"\.metadata|__\d+_\d+\.distcp")
_BLOCK_BYTES = 1 << 20


class Seal(NamedTuple):
    """What a file must be."""

    size: int
    checksum: str


@dataclass
class Manifest:
    token: str
    ranks: int
    files: dict[str, Seal] = field(default_factory=dict)
    # By the key of each table's weights: its `name`, its `input_hash` and its `store`, if any.
    tables: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def tensors(self) -> str:
        """The name of the folder of tensors."""
        return f"tensors-{self.token}"

    def rank_file(self, rank: int) -> str:
        return f"{self.tensors}/rank-{rank}.pt"

    def first_absent(self, folder: Folder) -> str | None:
        """The name of a file that `folder` lacks, or has in another size."""
        sizes = {
            f"{inner}/{name}": size
            for inner in (self.tensors, ROWS)
            for name, size in (folder / inner).files().items()
        }
        return next((n for n, seal in self.files.items() if sizes.get(n) != seal.size), None)


def new_token() -> str:
    return uuid.uuid4().hex[:16]


def damaged(folder: Folder, cause: object) -> CheckpointError:
    return CheckpointError(f"The checkpoint {folder} is damaged: {cause}. Use another one.")


def read_manifest(folder: Folder) -> Manifest | None:
    """None if the folder has none."""
    try:
        text = folder.read(MANIFEST)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        fields = decode_note(text)
    except ValueError as error:
        if _is_foreign(text):
            return None
        raise damaged(folder, f"{MANIFEST} does not match its checksum") from error
    if (version := fields["format_version"]) != FORMAT_VERSION:
        raise CheckpointError(
            f"The checkpoint {folder} has format version {version}, and this release reads "
            f"version {FORMAT_VERSION}. Upgrade mc-modules."
        )
    files = {name: Seal(*seal) for name, seal in fields["files"].items()}
    return Manifest(fields["token"], fields["ranks"], files, fields["tables"])


def _is_foreign(text: bytes) -> bool:
    """Whether a file of the manifest's name is somebody else's JSON."""
    try:
        json.loads(text)
    except ValueError:
        return False
    return _KIND.encode() not in text and b'"format_version"' not in text


def commit(folder: Folder, manifest: Manifest) -> None:
    """Make `manifest` the folder's checkpoint, and delete what earlier saves left there."""
    if name := manifest.first_absent(folder):
        raise OSError(
            f"{folder.path_of(name)} was written, and rank 0 does not see it. Save to a folder "
            "that all ranks share, or to a URL, and from one job at a time."
        )
    fields = json.loads(json.dumps(asdict(manifest)))
    folder.replace(MANIFEST, encode_note(kind=_KIND, format_version=FORMAT_VERSION, **fields))
    delete_unlisted(folder, manifest)
    for name in filter(_STOCK_FILE.fullmatch, folder.files()):
        folder.delete(name)


def delete_unlisted(folder: Folder, manifest: Manifest | None) -> None:
    """Delete the files of saves other than `manifest`'s, and nothing that is not ours."""
    for name in folder.folders():
        if re.fullmatch(f"tensors-{_TOKEN}", name) and not (manifest and name == manifest.tensors):
            folder.delete(name)
    for name in (folder / ROWS).files():
        is_listed = manifest is not None and f"{ROWS}/{name}" in manifest.files
        if re.fullmatch(rf"{_TOKEN}(-\d+)+\.rows", name) and not is_listed:
            folder.delete(f"{ROWS}/{name}")


def write_file(folder: Folder, name: str, parts: Iterable[Any]) -> Seal:
    """Write buffers one after another, for good."""
    digest = xxh3_64()
    with folder.create(name) as file:
        for part in parts:
            digest.update(part)
            file.write(part)
        size = file.tell()
    return Seal(size, digest.hexdigest())


@contextmanager
def open_file(folder: Folder, name: str, seal: Seal | None) -> Iterator[IO[bytes]]:
    """A file of a checkpoint, once it has been found to match its `seal`, if it has one."""
    with ExitStack() as stack:
        try:
            file = stack.enter_context(folder.open(name))
        except FileNotFoundError:
            raise damaged(folder, f"{name} is missing") from None
        if seal is not None:
            digest = xxh3_64()
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
            if (size := file.tell()) != seal.size:
                raise damaged(folder, f"{name} has {size:,} bytes where {seal.size:,} are due")
            if digest.hexdigest() != seal.checksum:
                raise damaged(folder, f"{name} does not match its checksum")
            file.seek(0)
        yield file


def verify_files(folder: Folder, files: Iterable[tuple[str, Seal]]) -> None:
    for name, seal in files:
        with open_file(folder, name, seal):
            pass
