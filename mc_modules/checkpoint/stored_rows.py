"""A store's rows in a checkpoint.

A file has rows of one length, each a key and its value as the store has them, in ascending order
of key. Each rank saves a part: the files of its share of the ids, oldest first. Where several have
an id, the last counts. So a later save can share them, and add files for the rows that changed.
"""

import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import IO, Any, NamedTuple

import numpy as np

from ..core.state_dicts import CheckpointError
from ..files import Folder
from ..store.drivers import CHUNK_ROWS
from ..store.header import Header
from ..store.journal import Journal
from ..store.keys import KEY_BYTES, PartitionRange, pieces
from ..store.records import Records, encode
from ..store.table_store import TableStore
from ..tables.table import Columns, Table
from .checksums import CheckedFiles, Checksum, creating
from .manifest import ROWS

_FILE_BYTES = 32 << 20
_BATCH_BYTES = 16 << 20
_MERGED_FILES = 64
_ROWS_PER_SAMPLE = 256
_MOST_CHANGES = 0.5  # of the first save's bytes; beyond that a save starts afresh
_MOST_ADDED_FILES = 256


class RowFile(NamedTuple):
    name: str
    width: int  # of a key and its value
    is_change: bool  # whether it was added to an earlier save's files


class RankRows(NamedTuple):
    """One rank's part."""

    share: PartitionRange
    files: list[RowFile]


@dataclass
class SavedRows:
    """What a manifest says of one table's store."""

    header: Header
    parts: list[RankRows]

    def as_json(self) -> dict[str, object]:
        dim, dtype, states, *_ = self.header
        return {"embedding_dim": dim, "dtype": dtype, "states": states, "parts": self.parts}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "SavedRows":
        parts = [
            RankRows(PartitionRange(*share), [RowFile(*file) for file in files])
            for share, files in fields["parts"]
        ]
        return cls(Header(fields["embedding_dim"], fields["dtype"], fields["states"]), parts)


@dataclass
class EarlierSave:
    """The checkpoint whose part, with the journal's changes, is this rank's share of the store."""

    folder: Folder
    files: list[RowFile]
    checksums: dict[str, Checksum]


@dataclass
class RowWriter:
    """Writes one rank's part of one table, in files whose names begin with `stem`."""

    folder: Folder
    stem: str
    table: Table
    store: TableStore
    files: list[RowFile] = field(default_factory=list)
    checksums: dict[str, Checksum] = field(default_factory=dict)

    def write(self) -> None:
        """Only a store's owner knows what has changed in it since its last save."""
        store, self._journal = self.store, Journal()
        changed = self._share_files_of(store.journal) if store.is_owner else None
        store.journal = self._journal
        if changed is None:
            chunks = self.table.scan(CHUNK_ROWS, Columns.VECTORS, in_rows=False)
            self._write_files(chunks, is_change=False)
        else:
            store.count_unless_flushes_do()
            parts = map(store.changed, pieces(changed, CHUNK_ROWS))
            self._write_files(chain.from_iterable(parts), is_change=True)

    def mark_committed(self) -> None:
        """The checkpoint is complete, so the next may build on it."""
        self._journal.base = EarlierSave(self.folder, self.files, self.checksums)

    def _share_files_of(self, journal: Journal | None) -> np.ndarray | None:
        """Take over the files of the journal's base, and return the ids that changed; or None."""
        if journal is None or (base := journal.base) is None:
            return None
        if (ids := journal.ids()) is None or not _is_worth_sharing(base, len(ids)):
            return None
        if not all(self.folder.link_or_copy(base.folder, name) for name in base.checksums):
            return None
        try:
            CheckedFiles(self.folder, base.checksums).verify(base.checksums)
        except CheckpointError:  # the store has sound rows
            return None
        self.files, self.checksums = list(base.files), dict(base.checksums)
        return ids

    def _write_files(self, chunks: Iterable[Records], is_change: bool) -> None:
        waiting: dict[int, list[np.ndarray]] = defaultdict(list)
        for records in chunks:
            keys = records.ids.numpy().astype(">i8").view(np.uint8).reshape(-1, KEY_BYTES)
            block = np.concatenate([keys, encode(records)], axis=1)
            (blocks := waiting[block.shape[1]]).append(block)
            if sum(own.nbytes for own in blocks) >= _FILE_BYTES:
                self._write_file(waiting.pop(block.shape[1]), is_change)
        for blocks in waiting.values():
            self._write_file(blocks, is_change)

    def _write_file(self, blocks: list[np.ndarray], is_change: bool) -> None:
        name = f"{ROWS}/{self.stem}-{len(self.files)}.rows"
        block = np.concatenate(blocks)
        blocks.clear()
        order = _keys_in(block).argsort(kind="stable")
        with creating(self.folder, name, self.checksums) as file:
            for rows in pieces(order, CHUNK_ROWS):
                file.write(block[rows].data)
        self.files.append(RowFile(name, block.shape[1], is_change))


def _is_worth_sharing(base: EarlierSave, changed_rows: int) -> bool:
    rows = {False: 0, True: changed_rows}
    for file in base.files:
        rows[file.is_change] += base.checksums[file.name].size // file.width
    added = sum(file.is_change for file in base.files)
    return rows[True] <= _MOST_CHANGES * rows[False] and added < _MOST_ADDED_FILES


def _keys_in(block: np.ndarray) -> np.ndarray:
    """Each row's key as a number that sorts as its bytes do."""
    return block[:, :KEY_BYTES].view(">u8")[:, 0].astype(np.uint64)


class _SortedFile:
    """Reads a file by ranges of keys."""

    def __init__(self, file: IO[bytes], width: int) -> None:
        self._file, self.width, self._rows = file, width, file.seek(0, io.SEEK_END) // width
        firsts = [self._read(row, row + 1) for row in range(0, self._rows, _ROWS_PER_SAMPLE)]
        self.samples = _keys_in(np.concatenate(firsts))

    def between(self, low: np.uint64 | None, high: np.uint64 | None) -> np.ndarray:
        """The rows with `low <= key < high`."""
        first = 0 if low is None else max(int(self.samples.searchsorted(low)) - 1, 0)
        last = len(self.samples) if high is None else int(self.samples.searchsorted(high))
        block = self._read(first * _ROWS_PER_SAMPLE, min(last * _ROWS_PER_SAMPLE, self._rows))
        keys = _keys_in(block)
        start = 0 if low is None else keys.searchsorted(low)
        return block[start : None if high is None else keys.searchsorted(high)]

    def _read(self, start: int, stop: int) -> np.ndarray:
        self._file.seek(start * self.width)
        data = self._file.read(max(stop - start, 0) * self.width)
        return np.frombuffer(data, np.uint8).reshape(-1, self.width)


def _merged(files: Sequence[_SortedFile], share: PartitionRange) -> Iterator[np.ndarray]:
    """In ascending ranges of keys, which LMDB writes several times faster than random ones."""
    samples = np.sort(np.concatenate([file.samples for file in files]))
    stride = max(_BATCH_BYTES // (_ROWS_PER_SAMPLE * (max(f.width for f in files) + 128)), 1)
    for low, high in pairwise([None, *samples[stride::stride], None]):
        blocks = [file.between(low, high) for file in files]
        ids = np.concatenate([_keys_in(block) for block in blocks]).view(np.int64)
        is_last = np.zeros(len(ids), bool)
        is_last[len(ids) - 1 - np.unique(ids[::-1], return_index=True)[1]] = True
        wanted = np.split(is_last & share.has(ids), np.cumsum([len(own) for own in blocks]))
        for width in {file.width for file in files}:
            own = [b[w] for b, w in zip(blocks, wanted, strict=False) if b.shape[1] == width]
            if len(block := np.concatenate(own)):
                yield block


def read_rows(
    folder: CheckedFiles, saved: SavedRows, share: PartitionRange
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Chunks of the ids of `share` and their uint8 values. An id's last value counts."""
    files = [file for part in saved.parts if part.share.overlaps(share) for file in part.files]
    for start in range(0, len(files), _MERGED_FILES):
        with ExitStack() as stack:
            opened = [
                _SortedFile(stack.enter_context(folder.open(name)), width)
                for name, width, _ in files[start : start + _MERGED_FILES]
            ]
            for block in _merged(opened, share):
                yield _keys_in(block).view(np.int64), block[:, KEY_BYTES:]
