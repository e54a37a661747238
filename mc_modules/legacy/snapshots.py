"""Opens the snapshot that a pickle of version 1 names."""

from pathlib import Path

from ..files import LocalFolder
from ..serving.manifest import Manifest
from ..serving.snapshot import InputHashFunc, Origin, Snapshot


def open_snapshot(
    folder: Path, manifest: Manifest, functions: dict[str, InputHashFunc]
) -> Snapshot:
    origin = Origin(LocalFolder(Path(folder).absolute()), functions, follows=True)
    return Snapshot(origin.open(manifest))
