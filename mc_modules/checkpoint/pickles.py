"""Pickles what is no tensor, and reads it back without running code that the file names."""

import io
import pickle
import re
from collections.abc import Mapping
from enum import EnumMeta
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from ..core.state_dicts import CheckpointError

# Schedulers make learning rates of NumPy's numbers, and its random state is an array.
_PLAIN: list[Any] = [
    *(bytes, frozenset, range),
    np.float64().__reduce__()[0],
    np.empty(0).__reduce__()[0],
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bhilqBHILQefdFDSUMm"},
]
_IN_METADATA = {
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


class Ignored:
    """Stands in for any class or function that a pickle names and that we do not trust."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class MetadataUnpickler(pickle.Unpickler):
    """PyTorch's own reader would run whatever a folder's metadata tells it to."""

    def find_class(self, module: str, name: str) -> object:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in _IN_METADATA.get(module, ()):
            return super().find_class(module, name)
        return _member if (module, name) == ("builtins", "getattr") else Ignored


def _member(kind: object, name: str) -> object:
    """Early releases of Python 3.11 pickle an enum's member as a call of `getattr`."""
    return kind[name] if isinstance(kind, EnumMeta) else Ignored()


class RankState(NamedTuple):
    """What one rank has of its own. Its file is a pickled dict of these fields."""

    extra: object
    generators: dict[str, torch.Tensor]  # the states of PyTorch's, by kind of device
    entries: Mapping[str, torch.Tensor | bytes]  # those that differ between the ranks

    @classmethod
    def now(cls, extra: object, entries: Mapping[str, torch.Tensor | bytes]) -> "RankState":
        generators = {"cpu": torch.get_rng_state()}
        if torch.cuda.is_initialized():
            generators["cuda"] = torch.cuda.get_rng_state()
        return cls(extra, generators, entries)

    def restore_generators(self) -> None:
        torch.set_rng_state(self.generators["cpu"])
        if "cuda" in self.generators and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(self.generators["cuda"])


def pickled(what: str, value: object) -> bytes:
    try:
        torch.save(value, data := io.BytesIO())
    except Exception as error:  # pickling raises whatever the object makes it
        raise TypeError(f"{what} cannot be pickled: {error}") from error
    return data.getvalue()


def unpickled(what: str, file: IO[bytes], weights_only: bool) -> Any:
    """Tensors are where they were, if this machine has such a device."""
    device = None if torch.cuda.is_available() else "cpu"
    allowed = torch.serialization.get_safe_globals()  # leaving the block would disallow these
    try:
        with torch.serialization.safe_globals([own for own in _PLAIN if own not in allowed]):
            return torch.load(file, map_location=device, weights_only=weights_only)
    except pickle.UnpicklingError as error:
        if not weights_only:
            raise
        raise CheckpointError(
            f"{what} holds more than tensors and plain data ({refusal_in(error)}), so loading it "
            "could run any code. If you trust the checkpoint, load it with weights_only=False, or "
            "allow that class with torch.serialization.add_safe_globals."
        ) from None


def refusal_in(error: Exception) -> str:
    """PyTorch puts the cause among paragraphs of advice."""
    cause = re.search(r"(Unsupported|Trying to|Can only) .*?(?=\. |$)", str(error), re.M)
    return cause[0] if cause else "an unknown instruction"
