"""Opens the snapshot that a pickle of version 1 names."""

from pathlib import Path

from ..core.hashing import InputHashFunc
from ..files import LocalFolder
from ..serving.manifest import Manifest
from ..serving.snapshot import Snapshot
from ..serving.version import open_version


def open_snapshot(
    folder: Path, manifest: Manifest, functions: dict[str, InputHashFunc]
) -> Snapshot:
    version = open_version(LocalFolder(Path(folder).absolute()), manifest, functions)
    return Snapshot(version, follows=True)
