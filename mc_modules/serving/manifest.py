"""`snapshot.json`: what a folder holds, and the only file that is ever replaced."""

import json
import operator
import re
import typing
from dataclasses import asdict, dataclass, is_dataclass, replace
from itertools import pairwise
from typing import Any, Literal, SupportsIndex

import torch
import xxhash

from ..core.layout import MAX_PARTITIONS
from ..files import Folder

FORMAT = "mc-modules snapshot"
FORMAT_VERSION = 1
MANIFEST = "snapshot.json"
DATA_FILE = re.compile(r"(\d{8,})-([0-9a-f]{16})-(\d+|extra)\.safetensors", re.ASCII)
MAX_UNMANAGED_ROWS = 1 << 32
_MAX_DIM = 1 << 24

DType = Literal["float32", "float16", "int8"]


class SnapshotError(RuntimeError):
    """A snapshot's folder is missing, damaged, or does not fit what was asked of it."""


@dataclass(frozen=True)
class InputHash:
    """What is known of an `input_hash_func`, which as code cannot be stored."""

    size: int
    samples: list[int]  # its results for `sample_ids(size)`


def sample_ids(size: int) -> torch.Tensor:
    """The ids whose hashes tell one `input_hash_func` from another."""
    return torch.tensor([(7**power - 1) % size for power in range(0, 23, 2)], device="cpu")


@dataclass(frozen=True)
class TableSpec:
    dim: int
    num_rows: int  # of the trained table
    num_partitions: int  # 0 for a table that is not managed
    features: list[str]
    pooling: Literal["sum", "mean", "none"]
    input_hash: InputHash | None

    @property
    def managed(self) -> bool:
        return self.num_partitions > 0


@dataclass(frozen=True)
class CollectionSpec:
    tables: list[str]
    pooled: bool
    is_weighted: bool
    need_indices: bool
    returns_pair: bool


@dataclass(frozen=True)
class FileSpec:
    name: str
    size: int
    checksum: str  # of the file's header and its block checksums


@dataclass(frozen=True)
class Export:
    """A base or a delta."""

    version: int
    token: str
    parent: str | None  # the token of the export that a delta applies to
    written: int
    removed: int
    files: list[FileSpec]
    copy_of: int | None = None  # the version whose contents `compact` gave this base


@dataclass(frozen=True)
class Manifest:
    """One version of a snapshot."""

    lineage: str  # the token of the folder's first export
    dtype: DType
    tables: dict[str, TableSpec]
    collections: list[CollectionSpec]
    num_ids: dict[str, int]
    exports: list[Export]  # the base, then its deltas
    extra: FileSpec | None = None  # the file of the named tensors
    from_model: list[str] | None = None  # the state-dict names of the model's dense weights in it
    from_caller: list[str] | None = None  # the names that `export` was given; None if not recorded

    @property
    def version(self) -> int:
        return self.exports[-1].version

    @property
    def files(self) -> list[FileSpec]:
        files = [file for export in self.exports for file in export.files]
        return [*files, self.extra] if self.extra else files


@dataclass(frozen=True)
class History:
    """The versions that can be loaded from a folder."""

    versions: list[Manifest]  # consecutive, the oldest first
    keep: int = 1

    @property
    def latest(self) -> Manifest:
        return self.versions[-1]

    @property
    def file_names(self) -> set[str]:
        return {file.name for manifest in self.versions for file in manifest.files}

    def find(self, version: int) -> Manifest | None:
        return next((each for each in self.versions if each.version == version), None)

    def to_json(self) -> str:
        # A version that a delta follows has that delta's other exports, so they are left out.
        kept = [
            asdict(replace(older, exports=[]) if len(newer.exports) > 1 else older)
            for older, newer in pairwise(self.versions)
        ]
        content = {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(self.latest)}
        content |= {"keep": self.keep, "kept": kept}
        return json.dumps({**content, "checksum": _checksum(content)}, indent=1) + "\n"


def own_name(table: str) -> str:
    """A published table's name in its collection: without the path that tells it from another."""
    return table.rpartition(".")[2]


def data_file_name(version: int, token: str, part: int | str) -> str:
    """`part` is the rank that writes the file, or "extra"."""
    return f"{version:08d}-{token}-{part}.safetensors"


def version_of_file(name: str) -> int | None:
    """The version that wrote a data file; None for a name that is not one of ours."""
    match = DATA_FILE.fullmatch(name)
    return int(match[1]) if match else None


def read_manifest(folder: Folder, version: int | None = None) -> Manifest:
    """The manifest of a version that the folder keeps; by default, of the latest."""
    return pick_version(read_history(folder), version, folder)


def pick_version(history: History, version: int | None, folder: Folder) -> Manifest:
    if version is None:
        return history.latest
    if manifest := history.find(as_version(version)):
        return manifest
    first, last = history.versions[0].version, history.latest.version
    kept = f"version {last}" if first == last else f"the versions {first} to {last}"
    hint = " To keep more, export with a larger keep=." if 0 < version < first else ""
    raise SnapshotError(f"{folder} has no version {version}, only {kept}.{hint}")


def as_version(value: SupportsIndex) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"A version is an integer, not {value!r:.60}.") from None


def read_history(folder: Folder) -> History:
    if history := history_if_any(folder):
        return history
    raise SnapshotError(
        f"{folder} holds no snapshot: {MANIFEST} is missing. Export a base to it first."
    )


def history_if_any(folder: Folder) -> History | None:
    """The folder's versions, checked in themselves but not against their files."""
    try:
        text = folder.read_if_there(MANIFEST)
    except OSError as error:
        raise SnapshotError(
            f"{folder.path_of(MANIFEST)} cannot be read: {error.strerror}."
        ) from error
    return None if text is None else parse_history(text, folder)


def parse_history(text: bytes | str, folder: Folder) -> History:
    path = folder.path_of(MANIFEST)
    try:
        return _parse_history(json.loads(text), path)
    except (ValueError, RecursionError) as error:
        raise SnapshotError(
            f"{path} is damaged: {error}. Copy it again, or delete it and export a new base."
        ) from None


def _checksum(content: dict[str, object]) -> str:
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return xxhash.xxh3_64_hexdigest(canonical.encode())


def _parse_history(content: object, path: str) -> History:
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"its format is not '{FORMAT}'")
    if content.get("format_version") != FORMAT_VERSION:
        raise SnapshotError(
            f"{path} has format version {content.get('format_version')}, and this release reads "
            f"version {FORMAT_VERSION}. Upgrade mc-modules."
        )
    recorded = content.pop("checksum", None)
    versions = [_checked(_parse(Manifest, content, "manifest"))]
    for older in reversed(_parse(list[Manifest], content.get("kept", []), "manifest.kept")):
        older = _checked(replace(older, exports=older.exports or versions[0].exports[:-1]))
        if older.version != versions[0].version - 1:
            raise ValueError(f"it keeps version {older.version} out of order")
        versions.insert(0, older)
    keep = _parse(int, content.get("keep", 1), "manifest.keep")
    if keep < len(versions):
        raise ValueError(f"keep is {keep}, but it has {len(versions)} versions")
    if recorded != _checksum(content):
        raise ValueError("its checksum does not match its contents")
    return History(versions, keep)


def _checked(manifest: Manifest) -> Manifest:
    _check_tables(manifest)
    _check_exports(manifest.exports)
    if manifest.extra and not DATA_FILE.fullmatch(manifest.extra.name):
        raise ValueError(f"{manifest.extra.name!r} is not the name of a data file")
    return manifest


def _parse(kind: object, value: object, where: str) -> Any:
    """A JSON value as the annotated type `kind`."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        fields = kind.__annotations__.items()
        return kind(*(_parse(t, value.get(name), f"{where}.{name}") for name, t in fields))
    if origin is list and isinstance(value, list):
        return [_parse(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: _parse(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if type(None) in arguments:
        return None if value is None else _parse(arguments[0], value, where)
    if type(value) is kind or (origin is Literal and value in arguments):
        return value
    raise ValueError(f"{where} cannot be {value!r:.60}")


def _check_tables(manifest: Manifest) -> None:
    names = sorted(manifest.tables)
    collected = sorted(name for collection in manifest.collections for name in collection.tables)
    if not names or names != collected or names != sorted(manifest.num_ids):
        raise ValueError("its tables, collections and num_ids do not name the same tables")
    if not all(collection.tables for collection in manifest.collections):
        raise ValueError("one of its collections has no table")
    for name, table in manifest.tables.items():
        if not (
            0 < table.dim <= _MAX_DIM
            and 0 <= table.num_partitions <= MAX_PARTITIONS
            and table.num_partitions < table.num_rows
            and (table.managed or table.num_rows <= MAX_UNMANAGED_ROWS)
            and (table.input_hash is None or table.input_hash.size > 0)
        ):
            raise ValueError(f"table '{name}' has impossible sizes")


def _check_exports(exports: list[Export]) -> None:
    if not exports or exports[0].parent is not None:
        raise ValueError("it does not begin with a base")
    for before, delta in pairwise(exports):
        if delta.parent != before.token or delta.version != before.version + 1:
            raise ValueError(
                f"delta {delta.version} does not follow version {before.version}, so a delta is "
                "missing or out of order"
            )
    for export in exports:
        names = [file.name for file in export.files]
        for name in names:
            match = DATA_FILE.fullmatch(name)
            if not match or name != data_file_name(export.version, export.token, match[3]):
                raise ValueError(f"{name!r} is not the name of a file of version {export.version}")
        if len(set(names)) < len(names):
            raise ValueError(f"version {export.version} lists a file twice")
