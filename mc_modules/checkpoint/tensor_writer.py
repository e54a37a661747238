"""Writes a `torch.distributed.checkpoint` folder, a few megabytes at a time, and seals its files.

PyTorch's own writer copies a whole shard to the host. Here each shard is cut into chunks of rows.
"""

import dataclasses
import io
import math
import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import _StorageInfo  # the stock reader unpickles it
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from ..files import Folder
from ..tables.ranks import Ranks
from .manifest import Seal, write_file

METADATA = ".metadata"
CHUNK_BYTES = 32 << 20


def rows_per_chunk(shape: Any, dtype: torch.dtype) -> int:
    return max(CHUNK_BYTES // max(math.prod(shape[1:]) * dtype.itemsize, 1), 1)


def done(result: Any) -> Future:
    future: Future = Future()
    future.set_result(result)
    return future


@contextmanager
def plain_errors() -> Iterator[None]:
    """PyTorch wraps the ranks' failures in a BaseException, which `except Exception` misses."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # that it is not in use
            warnings.filterwarnings("ignore", "Please use DTensor")
            yield
    except CheckpointException as error:
        raise error.failures[min(error.failures)][0] from None


class _ChunkingPlanner(dcp.DefaultSavePlanner):
    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._views: dict[MetadataIndex, torch.Tensor] = {}

    def create_local_plan(self) -> dcp.SavePlan:
        plan = super().create_local_plan()
        items = [chunk for item in plan.items for chunk in self._chunks(item)]
        self.plan = dataclasses.replace(plan, items=items)
        return self.plan

    def _chunks(self, item: dcp.WriteItem) -> Iterator[dcp.WriteItem]:
        data = item.tensor_data
        if data is None or not data.chunk.sizes or not data.chunk.sizes[0]:
            yield item
            return
        rows, (first, *rest) = (
            rows_per_chunk(data.chunk.sizes, data.properties.dtype),
            data.chunk.offsets,
        )
        for number, view in enumerate(self.lookup_object(item.index).detach().split(rows)):
            offsets = torch.Size([first + number * rows, *rest])
            index, chunk = (
                MetadataIndex(item.index.fqn, offsets),
                dcp.ChunkStorageMetadata(offsets, view.shape),
            )
            self._views[index] = view
            yield dcp.WriteItem(
                index, WriteItemType.SHARD, tensor_data=dataclasses.replace(data, chunk=chunk)
            )

    def resolve_data(self, write_item: dcp.WriteItem) -> Any:
        view = self._views.get(write_item.index)
        return super().resolve_data(write_item) if view is None else view


class _Writer(dcp.StorageWriter):
    """Writes files of about a chunk's size, and keeps their seals."""

    def __init__(self, folder: Folder, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self.seals: dict[str, Seal] = {}

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future:
        items, results = list(reversed(plan.items)), []

        def parts(name: str) -> Iterator[memoryview]:
            offset = 0
            while items and offset < CHUNK_BYTES // 2:
                item = items.pop()
                data = _serialized(planner.resolve_data(item))
                results.append(
                    WriteResult(item.index, len(data), _StorageInfo(name, offset, len(data)))
                )
                offset += len(data)
                yield data

        while items:
            name = f"__{self._rank}_{len(self.seals)}.distcp"
            self.seals[name] = write_file(self._folder, name, parts(name))
        return done(results)

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        metadata.storage_data = {r.index: r.storage_data for own in results for r in own}
        self.seals[METADATA] = write_file(self._folder, METADATA, [pickle.dumps(metadata)])

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return plans

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


def _serialized(data: torch.Tensor | io.BytesIO) -> memoryview:
    if isinstance(data, torch.Tensor):
        # A copy, since torch.save writes all that a view is a part of.
        compact = data.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        torch.save(compact, data := io.BytesIO())
    return data.getbuffer()


def save_tensors(folder: Folder, state: Mapping[str, Any], ranks: Ranks) -> dict[str, Seal]:
    """Write a flat dict, on every rank. Returns the files that this one wrote."""
    writer = _Writer(folder, ranks.rank)
    with plain_errors():
        dcp.save(
            dict(state),
            storage_writer=writer,
            planner=_ChunkingPlanner(),
            process_group=ranks.group,
            no_dist=not ranks,
        )
    return writer.seals
