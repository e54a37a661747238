"""Lists the tensors of a `torch.distributed.checkpoint` folder."""

import pickle
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from ..errors import CommandError
from .saved import Ignored, SavedTensor, damaged

_TRUSTED = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


class _Unpickler(pickle.Unpickler):
    """torch's own reader would run whatever the metadata's pickle tells it to."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in _TRUSTED.get(module, ()):
            return super().find_class(module, name)
        return Ignored


class _Reader(dcp.FileSystemReader):
    def __init__(self, folder: Path, metadata: dcp.Metadata) -> None:
        super().__init__(folder)
        self._known_metadata = metadata

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._known_metadata


def read_folder(folder: Path, metadata_name: str) -> dict[str, SavedTensor]:
    """Every tensor, whole, however many ranks saved it."""
    if not (folder / metadata_name).is_file():
        raise CommandError(
            f"the checkpoint has no {metadata_name} file: its save did not finish, or hidden "
            "files were left out of a copy."
        )
    with (folder / metadata_name).open("rb") as file:
        try:
            metadata = _Unpickler(file).load()
            _check_lengths(folder, metadata)
            reader = _Reader(folder, metadata)
            return {
                key: SavedTensor(tuple(e.size), e.properties.dtype, partial(_read, reader, key, e))
                for key, e in metadata.state_dict_metadata.items()
                if isinstance(e, dcp.TensorStorageMetadata)
            }
        except Exception as error:  # a damaged pickle can raise anything
            raise damaged(error) from error


def _check_lengths(folder: Path, metadata: dcp.Metadata) -> None:
    """Finds a missing or short part, though it may hold nothing that we read."""
    ends: dict[str, int] = {}
    for item in metadata.storage_data.values():
        ends[item.relative_path] = max(ends.get(item.relative_path, 0), item.offset + item.length)
    for name, end in ends.items():
        if not (folder / name).is_file():
            raise ValueError(f"{name} is missing")
        if (length := (folder / name).stat().st_size) < end:
            raise ValueError(f"{name} has {length:,} of its {end:,} bytes")


def _read(reader: _Reader, key: str, entry: dcp.TensorStorageMetadata) -> torch.Tensor:
    state = {key: torch.zeros(entry.size, dtype=entry.properties.dtype)}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that there is no process group
            dcp.load(state, storage_reader=reader, no_dist=True)
    except CheckpointException as error:
        raise damaged(f"'{key}' cannot be read") from error
    return state[key]
