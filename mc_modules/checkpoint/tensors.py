"""Has `torch.distributed.checkpoint` write and read a folder of tensors, in bounded memory.

Its writer and reader do the work. They are handed our files, which have checksums, and shards that
are cut into chunks of rows, since they hold a whole chunk, and a whole file's, at once.
"""

import dataclasses
import io
import posixpath
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise
from typing import IO, Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future
from torch.utils.serialization import config

from ..core.shards import Shards, shards_of
from ..core.state_dicts import CheckpointError
from ..files import Folder, Location
from ..tables.ranks import Ranks
from .checksums import CheckedFiles, Checksum, creating, damaged
from .manifest import METADATA
from .pickles import MetadataUnpickler, refusal_in, unpickled

CHUNK_BYTES, FILE_BYTES = 8 << 20, 64 << 20
Entry = Shards | bytes  # a tensor, or a pickle


class _Files(FileSystem):
    """Every name is new, and counts only once a manifest lists it. So there are no drafts."""

    def __init__(self, opener: Callable[[str], AbstractContextManager[object]]) -> None:
        self._opener = opener

    def create_stream(self, path: Location, mode: str) -> Any:
        return self._opener(posixpath.basename(path).removesuffix(".tmp"))

    def exists(self, path: Location) -> bool:
        return False

    def mkdir(self, path: Location) -> None:
        pass

    def rename(self, path: Location, new_path: Location) -> None:
        pass


def _chunks(
    offsets: torch.Size, tensor: torch.Tensor, dim: int = 0
) -> Iterator[tuple[torch.Size, torch.Tensor]]:
    """Whole rows, unless one is too large."""
    if tensor.nbytes <= CHUNK_BYTES:
        yield offsets, tensor
        return
    size = max(CHUNK_BYTES * tensor.shape[dim] // tensor.nbytes, 1)
    for number, part in enumerate(tensor.split(size, dim)):
        at = [*offsets[:dim], offsets[dim] + number * size, *offsets[dim + 1 :]]
        yield from _chunks(torch.Size(at), part, dim + 1)


class _ChunkingPlanner(dcp.DefaultSavePlanner):
    def __init__(self) -> None:
        super().__init__(False, False, dedup_save_to_lowest_rank=True)
        self._chunks: dict[MetadataIndex, torch.Tensor] = {}

    def create_local_plan(self) -> dcp.SavePlan:
        items = [item for key, own in self.state_dict.items() for item in self._items(key, own)]
        self.plan = dcp.SavePlan(items)
        return self.plan

    def _items(self, key: str, entry: Entry) -> Iterator[dcp.WriteItem]:
        if isinstance(entry, bytes):
            yield dcp.WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO)
            return
        for offsets, shard in entry.local.items():
            for at, chunk in _chunks(torch.Size(offsets), shard):
                self._chunks[index := MetadataIndex(key, at)] = chunk
                place = dcp.ChunkStorageMetadata(at, chunk.shape)
                data = TensorWriteData(place, TensorProperties(shard.dtype), entry.shape)
                yield dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data)

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor | io.BytesIO:
        if write_item.tensor_data is None:
            return io.BytesIO(self.state_dict[write_item.index.fqn])
        chunk = self._chunks[write_item.index].as_subclass(torch.Tensor)
        chunk = chunk.resolve_conj().resolve_neg().contiguous()
        if not chunk.is_cpu or not chunk.numel():
            return chunk
        # With a storage of its own over the same memory, or the writer would copy it.
        start = chunk.storage_offset() * chunk.itemsize
        storage = chunk.untyped_storage()[start : start + chunk.nbytes]
        return chunk.new_empty(0).set_(storage).view(chunk.shape)


class _ChunkWriter(dcp.FileSystemWriter):
    """No rank waits long in one of `dcp`'s collectives, since the writing is done apart."""

    def __init__(self, files: _Files, ranks: Ranks) -> None:
        super().__init__(".", sync_files=False)  # the folder syncs them
        self.fs, self._ranks = files, ranks

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future:
        files: list[list[dcp.WriteItem]] = []
        room, results = 0, []
        for item in plan.items:
            if room <= 0:
                files.append([])
                room = FILE_BYTES
            files[-1].append(item)
            data = item.tensor_data
            room -= data.chunk.sizes.numel() * data.properties.dtype.itemsize if data else 0
        # The CRC of each chunk takes as long as writing it, and its file has a checksum anyway.
        without_crc = config.patch("save.compute_crc32", False)  # type: ignore[attr-defined]
        with self._ranks.together(slow=True), without_crc:
            for number, items in enumerate(files):
                stem = dataclasses.replace(plan.storage_data, prefix=f"__{self.rank}_{number}_")
                results += super().write_data(dcp.SavePlan(items, stem), planner).wait()
        future: Future = Future()
        future.set_result(results)
        return future

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        self._metadata, self._results = metadata, [each for own in results for each in own]

    def write_metadata(self, aliases: Mapping[str, list[str]]) -> None:
        """The further keys in `aliases` get the same chunks as their first."""
        entries = self._metadata.state_dict_metadata
        entries |= {alias: entries[key] for key, others in aliases.items() for alias in others}
        repeats = [
            dataclasses.replace(own, index=dataclasses.replace(own.index, fqn=alias))
            for own in self._results
            for alias in aliases.get(own.index.fqn, ())
        ]
        super().finish(self._metadata, [self._results, repeats])


def save_tensors(
    folder: Folder,
    prefix: str,
    entries: Mapping[str, Entry],
    aliases: Mapping[str, list[str]],
    ranks: Ranks,
) -> dict[str, Checksum]:
    """Write `entries` to files whose names start with `prefix`. Returns this rank's files."""
    checksums: dict[str, Checksum] = {}
    writer = _ChunkWriter(_Files(lambda name: creating(folder, prefix + name, checksums)), ranks)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # that it is not in use
            dcp.save(
                dict(entries),
                storage_writer=writer,
                planner=_ChunkingPlanner(),
                process_group=ranks.group,
                no_dist=not ranks,
            )
    except CheckpointException as error:  # which `except Exception` would miss
        raise error.failures[min(error.failures)][0] from None
    with ranks.together(slow=True):
        if ranks.rank == 0:
            writer.write_metadata(aliases)
    return checksums


def check_crcs(saved: Location | IO[bytes]) -> None:
    """Raise ValueError if what `torch.save` wrote is damaged. It can be told to write no CRCs."""
    with zipfile.ZipFile(saved) as archive:
        if any(entry.CRC for entry in archive.infolist()) and (name := archive.testzip()):
            raise ValueError(f"{name} does not match its checksum")


class _Targets(dcp.DefaultLoadPlanner):
    """Tensors to read into, by their keys and offsets."""

    def __init__(self, targets: Mapping[MetadataIndex, torch.Tensor]) -> None:
        self._targets = targets

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return self._targets[index]


class SavedTensors:
    """The entries of the folder that `prefix` names, by key. No rank waits for another."""

    def __init__(self, files: CheckedFiles, prefix: str = "", weights_only: bool = True) -> None:
        self._files, self._prefix, self._weights_only = files, prefix, weights_only
        self._reader = dcp.FileSystemReader(".")
        self._reader.fs = _Files(self._open)
        with self._open(METADATA) as file, self._parsing(METADATA):
            self.metadata: dcp.Metadata = MetadataUnpickler(file).load()
            self.entries: Mapping[str, Any] = self.metadata.state_dict_metadata
            self._reader.set_up_storage_reader(self.metadata, True)
        self._own: dict[str, Any] = {}  # what this rank had in place of some entries
        self._bands: dict[str, tuple[range, torch.Tensor]] = {}  # the latest that `rows` has read

    def prefer(self, entries: Mapping[str, torch.Tensor | bytes]) -> None:
        """Give these in place of the folder's entries of the same keys."""
        for key, own in entries.items():
            if isinstance(own, bytes):
                own = unpickled(f"'{key}'", io.BytesIO(own), self._weights_only)
            self._own[key] = own

    def shape(self, key: str) -> torch.Size | None:
        """None for an entry that is no tensor."""
        return getattr(self.entries[key], "size", None)

    def dtype(self, key: str) -> torch.dtype:
        return self.entries[key].properties.dtype

    def meta(self, key: str) -> torch.Tensor:
        """A tensor with an entry's shape and dtype, and no values."""
        return torch.empty(self.entries[key].size, dtype=self.dtype(key), device="meta")

    def value(self, key: str) -> Any:
        """A whole entry. A tensor is on the CPU."""
        if key in self._own:
            return self._own[key]
        if (shape := self.shape(key)) is None:
            item = self._item(MetadataIndex(key))
            return unpickled(f"'{key}' in {self._files.folder}", item, self._weights_only)
        tensor = torch.empty(shape, dtype=self.dtype(key), device="cpu")
        with self._parsing(f"'{key}'"):
            self.fill([(key, shards_of(tensor))])
        return tensor

    def key_or_value(self, key: str) -> object:
        """An entry as a `SavedState` has it: a tensor by its key, and anything else itself."""
        return self.value(key) if self.shape(key) is None else key

    def rows(self, key: str, rows: range) -> torch.Tensor:
        """Some rows of a tensor, on the CPU. Asked for in order, each chunk is read once."""
        entry = self.entries[key]
        edges = sorted({entry.size[0], *(chunk.offsets[0] for chunk in entry.chunks)})
        parts = [torch.empty(0, *entry.size[1:], dtype=self.dtype(key), device="cpu")]
        for start, stop in pairwise(edges):
            if start < rows.stop and rows.start < stop:
                if self._bands.get(key, [None])[0] != range(start, stop):
                    self._bands.pop(key, None)
                    band = parts[0].new_empty(stop - start, *entry.size[1:])
                    at = (start, *[0] * (band.dim() - 1))
                    self.fill([(key, Shards(entry.size, band.dtype, {at: band}))])
                    self._bands[key] = range(start, stop), band
                parts.append(self._bands[key][1][max(rows.start - start, 0) : rows.stop - start])
        return torch.cat(parts)

    def forget_rows(self) -> None:
        self._bands.clear()

    def fill(self, targets: list[tuple[str, Shards]]) -> None:
        """Read entries into this rank's shards. One value a row can be a column or a vector."""
        items, places = [], {}
        for number, (key, shards) in enumerate(targets):
            dims = len(self.entries[key].size)
            for offsets, shard in shards.local.items():
                if key in self._own and shards.is_whole:
                    shard.copy_(self._own[key].view(shard.shape))
                    continue
                at, size = torch.Size((*offsets, 0)[:dims]), torch.Size((*shard.shape, 1)[:dims])
                places[index := MetadataIndex(str(number), at)] = shard.view(size)
                chunk = dcp.ChunkStorageMetadata(at, size)
                own = create_read_items_for_chunk_list(key, self.entries[key], [chunk])
                items += [dataclasses.replace(item, dest_index=index) for item in own]
        self._reader.read_data(dcp.LoadPlan(items), _Targets(places)).wait()

    def verify_crcs(self, rank: int = 0, size: int = 1) -> None:
        """Check a share of the entries of a folder that has no checksums but `torch.save`'s."""
        with self._parsing(METADATA):
            chunks = [
                (key, chunk)
                for key, entry in self.entries.items()
                for chunk in getattr(entry, "chunks", [None])
            ]
        for key, chunk in chunks[rank::size]:
            with self._parsing(f"'{key}'"):
                check_crcs(item := self._item(MetadataIndex(key, chunk and chunk.offsets)))
                item.seek(0)
                if chunk and torch.load(item, "meta", weights_only=True).shape != chunk.sizes:
                    raise ValueError("it has another shape than the metadata says")

    def _open(self, name: str) -> AbstractContextManager[IO[bytes]]:
        return self._files.open(self._prefix + name, keep=True)

    def _item(self, index: MetadataIndex) -> IO[bytes]:
        place = self.metadata.storage_data[index]
        with self._open(posixpath.basename(place.relative_path)) as file:
            file.seek(place.offset)
            return io.BytesIO(file.read(place.length))

    @contextmanager
    def _parsing(self, what: str) -> Iterator[None]:
        try:
            yield
        except (OSError, CheckpointError):
            raise
        except Exception as error:  # a damaged pickle can raise anything
            cause = refusal_in(error) if "weights_only" in str(error) else str(error)
            raise damaged(self._files.folder, f"{what} cannot be read ({cause})") from None
