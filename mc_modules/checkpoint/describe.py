"""Describes the tables of a checkpoint. Runs none of its code, and reads weights only to verify."""

import math
import pickle
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from ..core.id_map import IdMap
from ..core.layout import Layout
from ..core.state import FORMAT_VERSION, OCCUPIED, STEP
from ..core.state_dicts import FORMAT_KEY, CheckpointError, check_contents
from ..core.state_keys import EMBEDDINGS, has_torchrecs_maps, weight_key
from ..files import Folder
from .checksums import CheckedFiles
from .manifest import METADATA, Manifest, read_manifest
from .pickles import Ignored, refusal_in
from .stored_rows import SavedRows
from .tensors import SavedTensors, check_crcs

_MAP_KEY = re.compile(r"(?P<prefix>(.*\.)?)(format_v(?P<version>\d+)|clock)")
_IN_COLLECTION = re.compile(
    r"(?P<owner>.*?)(_managed_collision_collection\.)?"
    r"_managed_collision_modules\.(?P<name>[^.]+)\.id_map\."
)


class _LazyTensor(NamedTuple):
    """A tensor that stays on the disk until it is `read`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _damaged(cause: object) -> CheckpointError:
    """The error for a checkpoint that cannot be read, with the first sentence of `cause`."""
    sentence = " ".join(str(cause).split()).split(". ")[0][:300] or type(cause).__name__
    return CheckpointError(f"the checkpoint is damaged or cut short ({sentence}). Use another one.")


def describe_file(path: Path, verify: bool) -> dict:
    """The tables of a `torch.save` file, wherever they are in its nested dicts and lists."""
    with _reading():
        tensors = dict(_nested_tensors(_load(path), (), set()))
        if verify and not zipfile.is_zipfile(path):
            raise CheckpointError(
                "this file has PyTorch's old format, which has no checksums to verify."
            )
        if verify:
            check_crcs(path)
    return {
        "kind": "checkpoint",
        "saved_by": "torch.save",
        "format_version": FORMAT_VERSION,
        "tables": _tables(tensors, verify),
    }


def describe_folder(folder: Folder, verify: bool) -> dict | None:
    """None if it has only somebody else's file of the manifest's name."""
    if (manifest := read_manifest(folder)) is not None:
        return _describe_ours(folder, manifest, verify)
    if METADATA not in (sizes := folder.files()):
        if not any(name.endswith(".distcp") for name in sizes):
            return None
        raise CheckpointError(
            f"the checkpoint has no {METADATA} file: its save did not finish, or hidden "
            "files were left out of a copy."
        )
    with _reading(), closing(CheckedFiles(folder, {})) as files:
        _check_lengths(sizes, saved := SavedTensors(files))
        if verify:
            saved.verify_crcs()
        tables = _tables(_tensors(saved), verify)
    return {
        "kind": "checkpoint",
        "saved_by": "torch.distributed.checkpoint",
        "format_version": FORMAT_VERSION,
        "tables": tables,
    }


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"torch.load(weights_only=True) refuses the file ({refusal_in(error)}). "
            "Save the state dict alone, with the default pickle protocol."
        ) from error
    except Exception as error:  # a damaged file can raise anything
        raise _damaged(error) from error


def _load(path: Path) -> object:
    zipped = zipfile.is_zipfile(path)
    foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
    if any(name.endswith((".ShardedTensor", ".DTensor")) for name in foreign):
        raise CheckpointError(
            "this is one rank's part of a sharded model. Save all the parts with "
            "torch.distributed.checkpoint, and name its folder."
        )
    # Training scripts save their options and the like beside the state dict.
    stand_ins = torch.serialization.safe_globals([(Ignored, name) for name in foreign])
    with stand_ins, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)


def _nested_tensors(
    value: object, keys: tuple[str, ...], seen: set[int]
) -> Iterator[tuple[str, _LazyTensor]]:
    if isinstance(value, torch.Tensor):
        yield ".".join(keys), _LazyTensor(tuple(value.shape), value.dtype, lambda: value)
    elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _nested_tensors(each, (*keys, str(key)), seen)


def _describe_ours(folder: Folder, manifest: Manifest, verify: bool) -> dict:
    tables = {}
    with closing(CheckedFiles(folder, manifest.files)) as checked:
        if verify:
            checked.verify(manifest.files)
        elif name := folder.first_absent(manifest.sizes):
            raise _damaged(f"{name} is missing or has another size")
        if any("input_hash" in entry for entry in manifest.tables.values()):  # so it is managed
            saved = SavedTensors(checked, f"{manifest.tensors}/")
            tables = _tables(_tensors(saved), verify)
    for key, entry in manifest.tables.items():
        if "store" in entry:
            parts, name = SavedRows.from_json(entry["store"]).parts, entry["name"]
            if name not in tables:  # another table has its name
                name = f"model.{key}".partition(f"{EMBEDDINGS}.")[0] + name
            files = [file for part in parts for file in part.files]
            tables[name]["store_bytes"] = sum(manifest.files[file.name].size for file in files)
    return {
        "kind": "checkpoint",
        "saved_by": "mc_modules.checkpoint",
        "format_version": manifest.format_version,
        "ranks": manifest.ranks,
        "bytes": sum(manifest.sizes.values()),
        "tables": tables,
    }


def _tensors(saved: SavedTensors) -> dict[str, _LazyTensor]:
    """Every tensor, whole, however many ranks saved it."""
    return {
        key: _LazyTensor(tuple(shape), saved.dtype(key), partial(saved.value, key))
        for key in saved.entries
        if (shape := saved.shape(key)) is not None
    }


def _check_lengths(sizes: dict[str, int], saved: SavedTensors) -> None:
    """Finds a missing or short part, though it may hold nothing that we read."""
    ends: dict[str, int] = {}
    for item in saved.metadata.storage_data.values():
        ends[item.relative_path] = max(ends.get(item.relative_path, 0), item.offset + item.length)
    for name, end in ends.items():
        if name not in sizes:
            raise ValueError(f"{name} is missing")
        if sizes[name] < end:
            raise ValueError(f"{name} has {sizes[name]:,} of its {end:,} bytes")


def _tables(tensors: Mapping[str, _LazyTensor], verify: bool) -> dict[str, dict]:
    """The id maps among the tensors, each with the weights that belong to it."""
    prefixes = _map_prefixes(tensors)
    if not prefixes:
        if has_torchrecs_maps(tensors):
            raise CheckpointError(
                "this is a checkpoint of TorchRec's own managed-collision modules. Convert it "
                "with mc_modules.convert(state_dict, module)."
            )
        raise CheckpointError(
            f"none of the checkpoint's {len(tensors):,} tensors belongs to an id map. Save the "
            "state_dict() of a model that has managed tables."
        )
    named = Counter(map(_name, prefixes))
    tables = {
        _name(prefix) if named[_name(prefix)] == 1 else _full_name(prefix): _table(tensors, prefix)
        for prefix in prefixes
    }
    for prefix in prefixes if verify else ():
        _verify(tensors, prefix)
    return dict(sorted(tables.items()))


def _verify(tensors: Mapping[str, _LazyTensor], prefix: str) -> None:
    layout = Layout(*tensors[prefix + FORMAT_KEY].read().tolist()[1:])
    state = {name: tensors[prefix + name].read() for name in ("tag_bytes", "ids", "uses", "clock")}
    check_contents(state, "", layout, range(layout.num_partitions), f"'{prefix}'")


def _map_prefixes(tensors: Mapping[str, _LazyTensor]) -> set[str]:
    """What comes before the keys of each map. Other modules may have a `clock` too."""
    prefixes = set()
    for match in filter(None, map(_MAP_KEY.fullmatch, tensors)):
        prefix, version = match["prefix"], match["version"]
        if (
            prefix.endswith("id_map.")
            or f"{prefix}uses" in tensors
            or f"{prefix}history" in tensors
        ):
            if version and int(version) != FORMAT_VERSION:
                raise CheckpointError(
                    f"the checkpoint has format version {version}, and this release reads version "
                    f"{FORMAT_VERSION}. Upgrade mc-modules."
                )
            prefixes.add(prefix)
    return prefixes


def _name(prefix: str) -> str:
    match = _IN_COLLECTION.fullmatch(prefix)
    return match["name"] if match else _full_name(prefix)


def _full_name(prefix: str) -> str:
    if match := _IN_COLLECTION.fullmatch(prefix):
        return match["owner"] + match["name"]
    return prefix.removesuffix(".") or "id_map"


def _table(tensors: Mapping[str, _LazyTensor], prefix: str) -> dict:
    record = _checked(tensors, prefix + FORMAT_KEY, (3,), torch.int64)
    _, rows, partitions = record.read().tolist()
    expected = IdMap(rows, num_partitions=partitions, device="meta").state_dict()
    saved = {
        key: _checked(tensors, prefix + key, tuple(like.shape), like.dtype)
        for key, like in expected.items()
    }
    counts, capacity = saved["clock"].read(), rows - partitions
    if not 0 <= (occupancy := int(counts[:, OCCUPIED].sum())) <= capacity:
        raise _damaged(f"'{prefix}clock' counts {occupancy:,} ids in {rows:,} rows")
    weight = _weight(tensors, prefix, rows)
    return {
        "rows": rows,
        "partitions": partitions,
        "occupancy": occupancy,
        "percent_full": round(100 * occupancy / capacity, 1),
        "steps": int(counts[:, STEP].max()),
        "dim": weight.shape[1] if weight else None,
        "dtype": str(weight.dtype).removeprefix("torch.") if weight else None,
        "map_bytes": sum(each.nbytes for each in saved.values()),
        "weights_bytes": weight.nbytes if weight else None,
    }


def _weight(tensors: Mapping[str, _LazyTensor], prefix: str, rows: int) -> _LazyTensor | None:
    """The table's weights, if its map is a part of an embedding collection."""
    if match := _IN_COLLECTION.fullmatch(prefix):
        for pooled in (True, False):
            key = f"{match['owner']}{EMBEDDINGS}.{weight_key(match['name'], pooled)}"
            if weight := tensors.get(key):
                return _checked(tensors, key, (rows, *weight.shape[-1:]), weight.dtype)
    return None


def _checked(
    tensors: Mapping[str, _LazyTensor], key: str, shape: tuple[int, ...], dtype: torch.dtype
) -> _LazyTensor:
    if (tensor := tensors.get(key)) is None:
        raise _damaged(f"'{key}' is missing")
    if (tensor.shape, tensor.dtype) != (shape, dtype):
        raise _damaged(f"'{key}' is {tensor.dtype}{list(tensor.shape)}, not {dtype}{list(shape)}")
    return tensor
