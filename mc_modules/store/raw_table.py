"""One table's part of a store, as bytes: its header, its migration and its notes of progress."""

import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from ..legacy.store_v1 import of_version_1, upgraded
from . import progress
from .base import StoreError
from .channel import Channel, Read
from .drivers import CHUNK_ROWS
from .header import (
    FORMAT_KEY,
    HEADER_KEYS,
    OPTIMIZER_KEY,
    Header,
    check_fit,
    encode_note,
    parse_header,
    reading_notes,
)
from .keys import Rows, Share, ids_of, keys_of

log = logging.getLogger("mc_modules.store")


class Request(NamedTuple):
    """A read of some ids, and of the header, which shows that the store still has the table."""

    read: Read
    expects_header: bool


class RawTable:
    """Gives out values in the current format only. Any call can be repeated if it was cut short."""

    def __init__(self, channel: Channel, name: str, owner: str) -> None:
        self.channel, self.name, self.owner = channel, name, owner
        self.header: Header | None = None  # the latest that the store has shown, with any states
        self.is_writer = False
        self.flushed_at = 0  # the step of this object's last flush, since the table was last loaded
        self.is_restorer = False  # whether this object may use a table that is half restored
        self._parsed: tuple[tuple[bytes | None, ...], Header | None] = ((), None)

    def read_header(self) -> Header | None:
        """The header; None if the store has nothing of this table."""
        expects_header = self.header is not None
        self._take_header(self.channel.read(self.name, HEADER_KEYS), expects_header)
        return self.header

    def request(self, ids: np.ndarray, background: bool = False) -> Request:
        """Start to read distinct ids."""
        keys = [*HEADER_KEYS, *keys_of(ids)]  # the header first, as a migration changes it last
        return Request(self.channel.start_read(self.name, keys, background), bool(self.header))

    def answer(self, request: Request) -> Rows:
        """The values of those requested ids that the store has."""
        rows = self.channel.finish_read(request.read)
        header = self._take_header(rows, request.expects_header)
        return self._current(header, rows)

    def scan(self, share: Share, chunk_rows: int = CHUNK_ROWS) -> Iterator[Rows]:
        """Each id of `share` once, with its value, after those in the queue have been written."""
        self.channel.drain()
        header = self.read_header()
        self._current(header, {})
        for rows in self.channel.scan(self.name, share, chunk_rows):
            if rows := self._current(header, rows):
                yield rows
        self.read_header()

    def prepare_to_write(self, wanted: Header, share: Share, step: Callable[[], int]) -> None:
        """Everything about a write of the ids of `share` that can fail or wait."""
        self.channel.make_room()
        if not self.is_writer or self.header is None or self.header.states is None:
            self._current(self.read_header(), {})
        if self.header is not None:
            check_fit(self.header, wanted, self.owner)
        if not self.is_writer:
            self._start_writing(wanted, share, step())
        if self.header is not None and self.header.states is None and wanted.states is not None:
            self._write_notes({OPTIMIZER_KEY: wanted.encoded(self.name)[OPTIMIZER_KEY]})

    def put(self, block: torch.Tensor, step: int, is_edit: bool) -> None:
        """Queue what `records.pack` made: rows that `step` evicted, or an edit after it."""
        self.channel.put(self.name, block, progress.written_at(step, is_edit))

    def delete(self, ids: np.ndarray, step: int) -> None:
        """Queue the removal of `ids`, after `step`."""
        self.channel.delete(self.name, keys_of(ids), progress.written_at(step, is_edit=True))

    def flush(self, step: int) -> str | None:
        """Return once every row is durable. Says so if the store has undone an earlier flush."""
        self.channel.drain()
        loss = None
        if self.header is not None:
            self.read_header()
        if self.is_writer:
            with reading_notes(self.owner):
                if step >= self.flushed_at:
                    notes = self.channel.read(self.name, [progress.FLUSHED_KEY])
                    loss = progress.undone(notes, self.flushed_at)
            self.channel.write_now(self.name, progress.flushed_at(step))
            self.flushed_at = step
        self.channel.flush()
        return loss

    def mismatch(self, step: int) -> str | None:
        """How the store differs from a state dict at `step`; None if it may fit."""
        with reading_notes(self.owner):
            return progress.mismatch(self.channel.read(self.name, progress.PROGRESS_KEYS), step)

    def writer_token(self) -> bytes | None:
        """It changes whenever some module, in any process, starts to write to this table."""
        return self.channel.read(self.name, [progress.WRITER_KEY]).get(progress.WRITER_KEY)

    def forget(self) -> None:
        """Drop what this process knows and has queued. Every rank calls it before `clear`."""
        self.channel.forget(self.name)
        self.header, self.is_writer, self.flushed_at = None, False, 0

    def clear(self, header: Header) -> None:
        """One rank calls it to start a restore. Until `finish_restore`, the table is refused."""
        notes = header._replace(is_restoring=True).encoded(self.name)
        notes.setdefault(OPTIMIZER_KEY, encode_note(states=None))
        self.channel.write_now(self.name, notes)
        self.channel.flush()
        self.channel.clear(self.name, HEADER_KEYS)

    def finish_restore(self, step: int) -> None:
        """One rank calls it, once all have flushed their rows."""
        notes = progress.written_at(step, False) | progress.flushed_at(step) | progress.new_writer()
        self.channel.write_now(self.name, notes)
        if (header := self.read_header()) is not None:
            self._write_format(header._replace(is_restoring=False))
        self.channel.flush()

    def _start_writing(self, wanted: Header, share: Share, step: int) -> None:
        # A journal knows of this process's writes, so they need not show in the token.
        notes = {} if self.name in self.channel.journals else progress.new_writer()
        if not self.channel.read(self.name, [progress.FLUSHED_KEY]):
            notes |= progress.flushed_at(step)
        if self.header is None:
            notes = wanted.encoded(self.name) | notes
        elif self.header.has_version_1:
            self._migrate(self.header, share)
        self._write_notes(notes)
        self.is_writer = True

    def _migrate(self, header: Header, share: Share) -> None:
        """Give the rows of `share` their checksums, in place. The last rank ends the migration."""
        log.warning("%s has rows in format version 1. Migrating them to version 2.", self.owner)
        for key, note in header.encoded(self.name).items():  # `format` first: it covers the other
            self.channel.write_now(self.name, {key: note})
        # The ids come first, since a user's scan need not survive a write.
        chunks = [ids_of(of_version_1(rows)) for rows in self.channel.scan(self.name, share)]
        for ids in chunks:
            if len(ids):
                self.channel.rewrite(self.name, keys_of(ids), upgraded)
        if share.is_whole or not any(map(of_version_1, self.channel.scan(self.name, Share()))):
            self.channel.flush()
            self._write_format(header._replace(has_version_1=False))

    def _write_format(self, header: Header) -> None:
        self._write_notes({FORMAT_KEY: header.encoded(self.name)[FORMAT_KEY]})

    def _write_notes(self, notes: Rows) -> None:
        if notes:
            self.channel.write_now(self.name, notes)
        self.read_header()

    def _current(self, header: Header | None, rows: Rows) -> Rows:
        if header is None:
            if rows:
                raise StoreError(f"{self.owner} has rows but no header. Restore it from a copy.")
            return rows
        if header.is_restoring and not self.is_restorer:
            raise StoreError(
                f"{self.owner} is half restored: mc_modules.checkpoint.load did not finish. "
                "Load the checkpoint again."
            )
        return header.current(rows)

    def _take_header(self, rows: Rows, is_expected: bool) -> Header | None:
        """Remove the header's keys from `rows`, and return the header that they were read with."""
        notes = rows.pop(FORMAT_KEY, None), rows.pop(OPTIMIZER_KEY, None)
        if notes[0] is None and is_expected:
            raise StoreError(
                f"{self.owner} has lost this table's rows: it was emptied, or restarted without "
                "persistence. Restore its data, since stored ids would be taken for new ones."
            )
        parsed = self._parsed
        if notes != parsed[0]:
            parsed = self._parsed = notes, parse_header(*notes, self.owner)
        if (header := parsed[1]) is not None:
            known = self.header.states if self.header and header.states is None else header.states
            self.header = header._replace(states=known)  # an early read may predate the states
        return header
