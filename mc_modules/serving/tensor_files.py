"""Safetensors files with a checksum for each block.

The `safetensors` package reads them. It is not used here because it writes only tensors that are
whole in memory, and maps files as private, writable memory.
"""

import ctypes
import json
import math
import mmap
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from errno import ENOMEM
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import IO

import numpy as np
import torch
import xxhash
from numpy.typing import DTypeLike

from .manifest import FileSpec, SnapshotError

BLOCK = 1 << 16
CHECKSUMS = "checksums"
_ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
# By safetensors' codes.
TENSOR_DTYPES: dict[str, torch.dtype] = {
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
_CODES = {dtype: code for code, dtype in TENSOR_DTYPES.items()}

_libc, _WORD = ctypes.CDLL(None, use_errno=True), ctypes.c_ssize_t
_libc.mmap.argtypes = [_WORD, _WORD, ctypes.c_int, ctypes.c_int, ctypes.c_int, _WORD]
_libc.mmap.restype = _WORD
_libc.madvise.argtypes, _libc.munmap.argtypes = [_WORD, _WORD, ctypes.c_int], [_WORD, _WORD]


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def _torch_dtype(dtype: DTypeLike) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


class TensorWriter:
    """Streams tensors into `file`, then writes the header into the `header_bytes` kept for it."""

    def __init__(self, file: IO[bytes], header_bytes: int) -> None:
        self.metadata: dict[str, str] = {}
        self._file, self._entries = file, dict[str, object]()
        self._start = -(-(8 + header_bytes) // _ALIGNMENT) * _ALIGNMENT
        self._length = 0
        self._checksums = bytearray()
        self._block = xxhash.xxh3_64()
        # Writes that end on huge-page boundaries let the page cache keep the file in huge pages.
        self._pending = bytearray(self._start)

    @property
    def is_empty(self) -> bool:
        return not self._entries

    def add_rows(
        self, name: str, dtype: DTypeLike, row: Sequence[int], chunks: Iterable[np.ndarray]
    ) -> int:
        """Write a tensor whose rows have the shape `row`, unless it has none. Returns how many."""
        begin, rows = self._length, 0
        for chunk in chunks:
            if len(chunk):
                self._append(np.ascontiguousarray(chunk).data.cast("B"))
                rows += len(chunk)
        if rows:
            self._end_tensor(name, _CODES[_torch_dtype(dtype)], [rows, *row], begin)
        return rows

    def add_bytes(
        self, name: str, dtype: torch.dtype, shape: Sequence[int], chunks: Iterable[np.ndarray]
    ) -> None:
        """Write a tensor of any shape from its bytes."""
        begin = self._length
        for chunk in chunks:
            self._append(chunk.data)
        self._end_tensor(name, _CODES[dtype], list(shape), begin)

    def finish(self, name: str) -> FileSpec:
        """Complete the file."""
        if self._length % BLOCK:
            self._end_block()
        begin, self._length = self._length, self._length + len(self._checksums)
        self._record(CHECKSUMS, "I64", [len(self._checksums) // 8], begin)
        text = json.dumps({"__metadata__": self.metadata, **self._entries}, separators=(",", ":"))
        header = (self._start - 8).to_bytes(8, "little") + text.encode().ljust(self._start - 8)
        if len(header) > self._start:
            raise RuntimeError(f"{name}: the header outgrew its {self._start} bytes.")
        self._file.write(self._pending + self._checksums)
        self._file.seek(0)
        self._file.write(header)
        checksum = xxhash.xxh3_64_hexdigest(header + self._checksums)
        return FileSpec(name, self._start + self._length, checksum)

    def _end_tensor(self, name: str, code: str, shape: list[int], begin: int) -> None:
        self._record(name, code, shape, begin)
        if gap := -self._length % _ALIGNMENT:  # the format allows no holes
            self._append(memoryview(bytes(gap)))
            self._record(f"padding.{len(self._entries)}", "U8", [gap], self._length - gap)

    def _record(self, name: str, code: str, shape: list[int], begin: int) -> None:
        self._entries[name] = {"dtype": code, "shape": shape, "data_offsets": [begin, self._length]}

    def _append(self, data: memoryview) -> None:
        self._pending += data
        if whole := len(self._pending) // _HUGE_PAGE * _HUGE_PAGE:
            self._file.write(memoryview(self._pending)[:whole])
            self._pending = self._pending[whole:]
        while data:
            piece = data[: BLOCK - self._length % BLOCK]
            self._block.update(piece)
            self._length, data = self._length + len(piece), data[len(piece) :]
            if not self._length % BLOCK:
                self._end_block()

    def _end_block(self) -> None:
        self._checksums += self._block.intdigest().to_bytes(8, "little")
        self._block.reset()


def _mapped(descriptor: int, size: int) -> np.ndarray:
    """A file's bytes, read-only. They are unmapped when the last array that points into them goes.

    Before Python 3.13, `mmap.mmap` keeps a descriptor open, and a folder's deltas would use up all.
    """
    address = _libc.mmap(0, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if advice := getattr(mmap, "MADV_HUGEPAGE", 0):  # fewer TLB misses where it is taken
        _libc.madvise(address, size, advice)
    interface = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, True)}
    array = np.asarray(SimpleNamespace(__array_interface__=interface))
    weakref.finalize(array, _libc.munmap, address, size).atexit = False
    return array


def _size_by_name(path: Path, mapped: os.stat_result) -> int:
    """That of the file that was `mapped`. One that has been deleted or replaced stays as it was."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return mapped.st_size
    return status.st_size if os.path.samestat(status, mapped) else mapped.st_size


class MappedFile:
    """A file mapped read-only. It keeps a descriptor only while the process has plenty."""

    _size: Callable[[], int]  # the file's, now

    def __init__(self, path: Path, spec: FileSpec) -> None:
        self.path, self.spec = path, spec
        try:
            self._bytes = self._open()
        except FileNotFoundError:
            raise self.refusal("is missing") from None
        except OSError as error:
            advice = " Export a new base, which replaces its deltas." * (error.errno == ENOMEM)
            raise SnapshotError(f"{path} cannot be mapped: {error.strerror}.{advice}") from error
        try:
            self._read_header()
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise self.refusal(f"has a damaged header ({error!r:.100})") from None

    def refusal(self, fault: str) -> SnapshotError:
        return SnapshotError(f"{self.path} {fault}. Copy it again, or export a new base.")

    def rows(self, name: str, dtype: DTypeLike, row: Sequence[int] = ()) -> np.ndarray:
        """A view whose rows have the shape `row`; empty if there is none. `check` before use."""
        if name not in self.tensors:
            return np.empty((0, *row), dtype)
        (stored, shape, data), wanted = self.tensors[name], _torch_dtype(dtype)
        if stored != wanted or not shape or shape[1:] != list(row):
            raise self.refusal(
                f"does not fit the manifest: '{name}' has rows of {stored} {shape[1:]}, not of "
                f"{wanted} {list(row)}"
            )
        return data.view(dtype).reshape(shape)

    def read(self, name: str) -> torch.Tensor:
        """A checked copy of a tensor of any shape and type."""
        check_sizes([self])
        dtype, shape, data = self.tensors[name]
        tensor = torch.empty(math.prod(shape), dtype=dtype, device="cpu")
        if data.size:
            tensor.view(torch.uint8).numpy()[:] = self.check(data)
        return tensor.view(shape)

    def check(self, view: np.ndarray) -> np.ndarray:
        """Return a contiguous `view` into this file, once its blocks have matched their sums."""
        if view.size:
            begin = address_of(view) - self._data_address
            for block in range(begin // BLOCK, (begin + view.nbytes - 1) // BLOCK + 1):
                if not self._checked[block]:
                    self._check_block(block)
        return view

    def check_all(self) -> None:
        check_sizes([self])
        self.check(self._data)

    def _check_block(self, block: int) -> None:
        data = self._data[block * BLOCK : (block + 1) * BLOCK]
        if xxhash.xxh3_64_intdigest(data.data) != self._checksums[block]:
            raise self.refusal(f"is corrupt: block {block} does not match its checksum")
        self._checked[block] = True

    def _wrong_size(self, size: int) -> SnapshotError:
        return self.refusal(f"has {size:,} bytes, and the manifest says {self.spec.size:,}")

    def _open(self) -> np.ndarray:
        # Without O_NONBLOCK, a pipe under this name would never return.
        descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        close = weakref.finalize(self, os.close, descriptor)
        close.atexit = False
        try:
            if (status := os.fstat(descriptor)).st_size != self.spec.size or not self.spec.size:
                raise self._wrong_size(status.st_size)
            data = _mapped(descriptor, self.spec.size)
        except BaseException:
            close()
            raise
        if descriptor < os.sysconf("SC_OPEN_MAX") // 4:  # the system gives out the lowest free one
            self._size = partial(os.lseek, descriptor, 0, os.SEEK_END)
        else:
            close()
            self._size = partial(_size_by_name, self.path.with_name(self.spec.name), status)
        return data

    def _read_header(self) -> None:
        start = 8 + int.from_bytes(self._bytes[:8].tobytes(), "little")
        if start > min(self.spec.size, 100_000_000) or start % _ALIGNMENT:
            raise ValueError("impossible length")
        header, data = self._bytes[:start].tobytes(), self._bytes[start:]
        entries = json.loads(header[8:])
        self.metadata: dict[str, str] = dict(entries.pop("__metadata__"))
        # By name: the dtype, the shape and the bytes.
        self.tensors: dict[str, tuple[torch.dtype, list[int], np.ndarray]] = {}
        end = 0
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            dtype, shape = TENSOR_DTYPES[entry["dtype"]], entry["shape"]
            begin, end = end, end + math.prod(shape) * dtype.itemsize
            misplaced = entry["data_offsets"] != [begin, end] or begin % dtype.itemsize
            if misplaced or min(shape, default=0) < 0:
                raise ValueError(f"misplaced tensor {name}")
            self.tensors[name] = dtype, shape, data[begin:end]
        checksums = self.rows(CHECKSUMS, "<i8")
        self._data = data[: len(data) - checksums.nbytes]
        blocks = -(-len(self._data) // BLOCK)
        if end != len(data) or name != CHECKSUMS or checksums.shape != (blocks,):
            raise ValueError("the tensors do not fill the file")
        if xxhash.xxh3_64_hexdigest(header + checksums.tobytes()) != self.spec.checksum:
            raise self.refusal(
                "is corrupt, or another export's: its checksum is not the manifest's"
            )
        self._checksums = checksums.view("<u8")
        self._checked = bytearray(blocks)
        self._data_address = address_of(self._data)


def check_sizes(files: Iterable[MappedFile]) -> None:
    """Call it before any read, since a mapped page that was cut off its file ends the process."""
    for file in files:
        try:
            size = file._size()
        except OSError as error:
            raise file.refusal(f"can no longer be read ({error.strerror})") from error
        if size != file.spec.size:
            raise file._wrong_size(size)
