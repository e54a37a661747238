"""Reads a `torch.distributed.checkpoint` folder, a few megabytes at a time.

PyTorch's own reader loads a whole chunk, which in a stock folder is a whole shard. Here rows are
read straight out of a chunk of any size.
"""

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType
from torch.futures import Future

from ..files import Folder
from .manifest import Seal, damaged, open_file
from .tensor_writer import METADATA, done, plain_errors, rows_per_chunk

_OPEN_FILES = 8


class _Slice(io.RawIOBase):
    """A stretch of a file, as a file."""

    def __init__(self, file: Any, start: int, length: int) -> None:
        self._file, self._start, self._length, self._position = file, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._length)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        wanted = memoryview(buffer).cast("B")[: max(self._length - self._position, 0)]
        self._position += (count := self._file.readinto(wanted))
        return count


def _start_of_values(item: Any) -> int | None:
    """Where the values begin in what `torch.save` made of a tensor; None if out of order."""
    outline = torch.load(item, map_location="meta", weights_only=True)
    if outline.layout != torch.strided or not outline.is_contiguous() or not outline.dim():
        return None
    entries = zipfile.ZipFile(item).infolist()
    start = next(e for e in entries if e.filename.endswith("/data/0")).header_offset
    item.seek(start + 26)  # a zip entry's header ends with the lengths of two more fields
    start += 30 + sum(struct.unpack("<HH", item.read(4)))
    return start + outline.storage_offset() * outline.element_size()


def check_crcs(saved: Any) -> None:
    """Raise ValueError if what `torch.save` wrote is damaged. It can be told to write no CRCs."""
    with zipfile.ZipFile(saved) as archive:
        if any(entry.CRC for entry in archive.infolist()) and (name := archive.testzip()):
            raise ValueError(f"{name} does not match its checksum")


class SavedTensors(dcp.StorageReader):
    """A folder's entries by key. A file that `seals` has is checked whenever it is opened."""

    def __init__(
        self,
        root: Folder,
        prefix: str,
        seals: Mapping[str, Seal],
        unpickler: type[pickle.Unpickler] = pickle.Unpickler,
    ) -> None:
        self._root, self._prefix, self._seals = root, prefix, seals
        self._open: OrderedDict[str, tuple[ExitStack, IO[bytes]]] = OrderedDict()
        self._starts: dict[MetadataIndex, int | None] = {}
        with self._parsing(METADATA):
            self.metadata: dcp.Metadata = unpickler(self._file(METADATA)).load()
        self.entries: Mapping[str, Any] = self.metadata.state_dict_metadata

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][0].close()

    def shape(self, key: str) -> torch.Size | None:
        """None for an entry that is no tensor."""
        return getattr(self.entries[key], "size", None)

    def dtype(self, key: str) -> torch.dtype:
        return self.entries[key].properties.dtype

    def value(self, key: str) -> Any:
        """A whole entry, on the CPU."""
        if (shape := self.shape(key)) is None:
            return torch.load(self._item(MetadataIndex(key)), weights_only=False)
        self.fill({key: (tensor := torch.empty(shape, dtype=self.dtype(key), device="cpu"))})
        return tensor

    def rows(self, key: str, rows: range) -> torch.Tensor:
        """Some rows of a tensor, on the CPU."""
        entry = self.entries[key]
        result = torch.empty(len(rows), *entry.size[1:], dtype=self.dtype(key), device="cpu")
        for chunk in entry.chunks:
            first = chunk.offsets[0]
            start, stop = max(rows.start, first), min(rows.stop, first + chunk.sizes[0])
            if start < stop:
                columns = map(
                    slice,
                    chunk.offsets[1:],
                    map(sum, zip(chunk.offsets[1:], chunk.sizes[1:], strict=True)),
                )
                target = result[(slice(start - rows.start, stop - rows.start), *columns)]
                offsets = [start - first] + [0] * (target.dim() - 1)
                self._copy(MetadataIndex(key, chunk.offsets), chunk.sizes, offsets, target)
        return result

    def fill(self, targets: Mapping[str, Any]) -> None:
        """Read into tensors, sharded or not, by their saved keys. No rank waits for another."""
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        with plain_errors():
            dcp.load(dict(targets), storage_reader=self, planner=planner, no_dist=True)

    def verify_stock(self, rank: int = 0, size: int = 1) -> None:
        """Check a share of the entries of a folder that has no seals, by `torch.save`'s CRCs."""
        for index in list(self.metadata.storage_data)[rank::size]:
            with self._parsing(f"'{index.fqn}'"):
                check_crcs(self._item(index))

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future:
        places = self.metadata.storage_data
        for item in sorted(plan.items, key=lambda i: places[i.storage_index].relative_path):
            if item.type == LoadItemType.TENSOR:
                index, target = item.storage_index, planner.resolve_tensor(item).detach()
                chunks = self.entries[index.fqn].chunks
                sizes = next(chunk.sizes for chunk in chunks if chunk.offsets == index.offset)
                self._copy(index, sizes, list(item.storage_offsets), target)
        return done(None)

    def _copy(
        self, index: MetadataIndex, sizes: Any, offsets: list[int], target: torch.Tensor
    ) -> None:
        """Fill `target` from a chunk of these `sizes`, starting at these `offsets` in it."""
        if not target.numel():
            return
        box = [slice(at, at + size) for at, size in zip(offsets, target.shape, strict=True)]
        dtype, item = self.dtype(index.fqn), self._item(index)
        with self._parsing(f"'{index.fqn}'"):
            if index not in self._starts:
                self._starts[index] = _start_of_values(item)
            if (start := self._starts[index]) is None:
                item.seek(0)
                target.copy_(torch.load(item, "cpu", weights_only=True).to_dense()[tuple(box)])
                return
            item.seek(start + offsets[0] * math.prod(sizes[1:]) * dtype.itemsize)
            for piece in target.split(rows_per_chunk(sizes, dtype)):
                rows = torch.empty(len(piece), *sizes[1:], dtype=dtype, device="cpu")
                if item.readinto(rows.view(-1).view(torch.uint8).numpy()) < rows.nbytes:
                    raise ValueError("it is cut short")
                piece.copy_(rows[(slice(None), *box[1:])])

    def _item(self, index: MetadataIndex) -> Any:
        place = self.metadata.storage_data[index]
        return _Slice(self._file(place.relative_path), place.offset, place.length)

    def _file(self, name: str) -> IO[bytes]:
        if name not in self._open:
            if len(self._open) == _OPEN_FILES:
                self._open.popitem(last=False)[1][0].close()
            path, stack = self._prefix + name, ExitStack()
            seal = self._seals.get(path)
            self._open[name] = stack, stack.enter_context(open_file(self._root, path, seal))
        self._open.move_to_end(name)
        return self._open[name][1]

    @contextmanager
    def _parsing(self, what: str) -> Iterator[None]:
        try:
            yield
        except (pickle.UnpicklingError, zipfile.BadZipFile, EOFError, ValueError) as error:
            raise damaged(self._root, f"{what} cannot be read ({error})") from error

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.metadata

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return plans

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def set_up_storage_reader(
        self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False
