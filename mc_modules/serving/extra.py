"""The named tensors that are published with the tables, in a data file of their own."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core.shards import is_sharded
from .encoding import CHUNK_BYTES
from .manifest import FileSpec
from .mirror import Disk
from .tensor_files import TENSOR_DTYPES, MappedFile, TensorWriter

_PREFIX = "extra/"
# Beside its name and its shape: a tensor's line in the header, and that of its padding.
_HEADER_BYTES_PER_TENSOR = 240
# A mask, or a limit such as an observer's `min_val`, is infinite by design.
_MAY_BE_INFINITE = re.compile(r"(?:^|[._])(?:mask|min|max|bound|boundaries)s?(?:_[^.]*)?$")


class TensorStream(NamedTuple):
    """A tensor that is never whole in memory. Its chunks are consecutive rows."""

    dtype: torch.dtype
    shape: torch.Size
    chunks: Iterator[torch.Tensor]


def check_extra(extra: Mapping[str, torch.Tensor] | None) -> None:
    """Refuse a caller's `extra`, unless it can be published."""
    if extra is not None and not isinstance(extra, Mapping):
        raise TypeError(f"extra takes a dict of tensors by name, not {type(extra).__name__}.")
    for name, tensor in (extra or {}).items():
        if not isinstance(name, str):
            raise TypeError(f"The names in extra must be strings, not {name!r:.60}.")
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"extra[{name!r}] must be a tensor, not {type(tensor).__name__}.")
        if fault := fault_of(name, tensor):
            raise ValueError(f"extra[{name!r}] {fault}.")


def fault_of(name: str, value: object) -> str | None:
    """Why `value` cannot be published, if it cannot."""
    if not isinstance(value, torch.Tensor):
        with suppress(TypeError, ValueError):
            if json.loads(json.dumps(value, allow_nan=False)) == value:
                return None
        return f"is a {type(value).__name__} that is neither a tensor nor plain JSON"
    if is_sharded(value):
        return "is sharded. Leave it out if it is the model's, or else gather it on rank 0 first"
    if value.is_meta or torch.nn.parameter.is_lazy(value):
        return "has no values yet. Initialise or load it first"
    if value.layout != torch.strided or value.is_nested:
        return "is sparse or nested. Make it dense first"
    if value.dtype not in TENSOR_DTYPES.values():
        return f"is of {value.dtype}, which cannot be stored"
    return _fault_in_values(name, value) if value.is_floating_point() else None


def _fault_in_values(name: str, tensor: torch.Tensor) -> str | None:
    def found(test: Callable[[torch.Tensor], torch.Tensor]) -> bool:
        # PyTorch has few ops for 8-bit floats.
        return any(test(c if c.itemsize > 1 else c.float()).any() for c in _chunks_of(tensor))

    if not found(lambda values: ~values.isfinite()):
        return None
    fix = "Check the training run, and load a checkpoint from before it diverged"
    if tensor.requires_grad or found(torch.isnan):
        return f"has NaN or infinite values. {fix}"
    is_mask = found(lambda x: x == 0) and not found(lambda x: (x != 0) & (x != -torch.inf))
    if is_mask or _MAY_BE_INFINITE.search(name):
        return None
    return (
        f"has infinite values. {fix}. If they are meant, put '_mask' or '_bounds' after its "
        "name, or make it a buffer with persistent=False"
    )


@contextmanager
def write_extra(
    disk: Disk, name: str, extra: Mapping[str, object], published: FileSpec | None
) -> Iterator[FileSpec | None]:
    """The file that holds `extra`: `published` if that has the same bytes, or else a new one.

    That is stored in the folder when the block ends.
    """
    if not extra:
        yield None
        return
    tensors = {
        key: own for key, own in extra.items() if isinstance(own, torch.Tensor | TensorStream)
    }
    texts = {_PREFIX + key: json.dumps(own) for key, own in extra.items() if key not in tensors}
    lines = sum(len(json.dumps([key, list(own.shape)])) for key, own in tensors.items())
    lines += sum(len(json.dumps(line)) for line in texts.items())
    with disk.create(name) as file:
        writer = TensorWriter(file, lines + _HEADER_BYTES_PER_TENSOR * (len(tensors) + 1))
        writer.metadata |= texts
        for key, tensor in tensors.items():
            writer.add_bytes(_PREFIX + key, tensor.dtype, tensor.shape, _bytes_of(tensor))
        spec = writer.finish(name)
        if published and (published.size, published.checksum) == (spec.size, spec.checksum):
            file.truncate(0)
            spec = published
        yield spec


def _chunks_of(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tensor.detach().reshape(-1).split(CHUNK_BYTES // tensor.itemsize)


def _bytes_of(tensor: torch.Tensor | TensorStream) -> Iterator[np.ndarray]:
    for rows in tensor.chunks if isinstance(tensor, TensorStream) else [tensor]:
        for chunk in _chunks_of(rows) if rows.numel() else ():
            copy = torch.empty(len(chunk), dtype=tensor.dtype, device="cpu").copy_(chunk)
            yield copy.view(torch.uint8).numpy()


class Extra(Mapping[str, Any]):
    """One version's named tensors. Each is copied when it is read: the file is mapped read-only."""

    def __init__(self, file: MappedFile | None) -> None:
        names = (
            [n for n in (*file.tensors, *file.metadata) if n.startswith(_PREFIX)] if file else []
        )
        self._files = {name.removeprefix(_PREFIX): file for name in names if file}

    def __getitem__(self, name: str) -> Any:
        if name not in self._files:
            raise KeyError(f"The snapshot has no extra {name!r}, only {list(self)!s:.300}.")
        file = self._files[name]
        if _PREFIX + name in file.metadata:  # a module's extra state
            return json.loads(file.metadata[_PREFIX + name])
        return file.read(_PREFIX + name)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)

    def __repr__(self) -> str:
        return f"Extra({list(self)})"
