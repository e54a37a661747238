"""The named tensors that are published with the tables, in a data file of their own."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ..manifest import FileSpec
from .encoding import CHUNK_BYTES
from .mirror import Disk
from .tensor_files import MappedFile, TensorWriter

_PREFIX = "extra/"
# By safetensors' codes.
_DTYPES = {
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
# Beside its name and its shape: a tensor's line in the header, and that of its padding.
_HEADER_BYTES_PER_TENSOR = 240


def check_extra(extra: Mapping[str, torch.Tensor] | None) -> None:
    """Refuse what `write_extra` could not store, before anything is written."""
    if extra is not None and not isinstance(extra, Mapping):
        raise TypeError(f"extra takes a dict of tensors by name, not {type(extra).__name__}.")
    for name, tensor in (extra or {}).items():
        if not isinstance(name, str):
            raise TypeError(f"The names in extra must be strings, not {name!r:.60}.")
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"extra[{name!r}] must be a tensor, not {type(tensor).__name__}.")
        if fault := _fault_of(tensor):
            raise ValueError(f"extra[{name!r}] {fault}.")


def _fault_of(tensor: torch.Tensor) -> str | None:
    if hasattr(tensor, "local_shards") or hasattr(tensor, "full_tensor"):
        return "is sharded. Gather it on rank 0 first, or leave it out if it is a managed table's"
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return "has no values yet"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "is sparse or nested. Make it dense first"
    return None if tensor.dtype in _CODES else f"is of {tensor.dtype}, which cannot be stored"


def write_extra(
    disk: Disk, name: str, extra: Mapping[str, torch.Tensor], published: FileSpec | None
) -> FileSpec | None:
    """The file that holds `extra`: `published` if that has the same bytes, or else a new one."""
    if not extra:
        return None
    lines = sum(len(json.dumps([key, list(tensor.shape)])) for key, tensor in extra.items())
    with disk.create(name) as file:
        writer = TensorWriter(file, lines + _HEADER_BYTES_PER_TENSOR * (len(extra) + 1))
        for key, tensor in extra.items():
            writer.add_bytes(_PREFIX + key, _CODES[tensor.dtype], tensor.shape, _bytes_of(tensor))
        spec = writer.finish(name)
        if published and (published.size, published.checksum) == (spec.size, spec.checksum):
            file.truncate(0)
            return published
    return spec


def _bytes_of(tensor: torch.Tensor) -> Iterator[np.ndarray]:
    values, step = tensor.detach().reshape(-1), CHUNK_BYTES // tensor.element_size()
    for at in range(0, len(values), step):
        chunk = values[at : at + step]
        copy = torch.empty(len(chunk), dtype=tensor.dtype, device="cpu").copy_(chunk)
        yield copy.view(torch.uint8).numpy()


class Extra(Mapping[str, torch.Tensor]):
    """One version's named tensors. Each is copied when it is read: the file is mapped read-only."""

    def __init__(self, file: MappedFile | None) -> None:
        names = [name for name in file.codes if name.startswith(_PREFIX)] if file else []
        self._files = {name.removeprefix(_PREFIX): file for name in names if file}

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._files:
            raise KeyError(f"The snapshot has no extra {name!r}, only {list(self)!s:.300}.")
        file = self._files[name]
        stored, dtype = file.whole(_PREFIX + name), _DTYPES[file.codes[_PREFIX + name]]
        tensor = torch.empty(stored.size, dtype=dtype, device="cpu")
        if stored.size:
            tensor.view(torch.uint8).numpy()[:] = stored.reshape(-1).view(np.uint8)
        return tensor.view(stored.shape)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __repr__(self) -> str:
        return f"Extra({list(self)})"
