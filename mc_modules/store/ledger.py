"""The metadata keys that say who owns a table's store, and which moment of the table it fits.

    owner            the token of the latest claim, when that was made, and by which program
    ledger           that token, and each rank's `LedgerEntry` as it was then
    ledger part <n>  that token, and the entry as it is now

So one key commits a claim, and afterwards each rank writes a key of its own.
"""

import os
import socket
import sys
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..legacy.old_stores import PROGRESS_KEYS, STEP_KEYS, steps_in_version_2
from .base import RESTORE, StoreError
from .drivers import Driver
from .header import (
    FORMAT_VERSION,
    HEADER_KEYS,
    Header,
    from_checked_json,
    header_in,
    parsing_metadata,
    to_checked_json,
)
from .keys import PartitionRange

OWNER_KEY, LEDGER_KEY, ENTRY_PREFIX = b"owner", b"ledger", b"ledger part "
FIXED_KEYS = (*HEADER_KEYS, OWNER_KEY, LEDGER_KEY, *PROGRESS_KEYS)
NOTHING_STORED = "has nothing of this table, which has been trained"
WAY_ON = (
    "If it is the right store, load the state dict that was taken after its last change, or a "
    "folder of mc_modules.checkpoint.save with mc_modules.checkpoint.load, which restores both. "
    "Give a new model a new store. To give a trained table a new store, load it into a collection "
    "that has none, and move it over with mc_modules.resize."
)


class Moment(NamedTuple):
    """A table's step, and a digest of the ids and uses in some of its rows, if that is known.

    The digest is the sum of the ids times 0x9E3779B97F4A7C15, plus the sum of their `uses`, modulo
    2^64.
    """

    step: int
    digest: int | None = None


class Process(NamedTuple):
    host: str
    pid: int
    namespace: str  # equal for processes that can see each other; empty where Linux cannot tell
    started: str

    @classmethod
    def current(cls) -> "Process":
        namespace = started = ""
        with suppress(OSError):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            started, namespace = _start_of(os.getpid()), boot + os.readlink("/proc/self/ns/pid")
        return cls(socket.gethostname(), os.getpid(), namespace, started)

    def is_alive(self) -> bool | None:
        """None if it cannot be seen from here."""
        ours = Process.current()
        if not ours.namespace or (self.host, self.namespace) != (ours.host, ours.namespace):
            return None
        try:
            os.kill(self.pid, 0)
            return _start_of(self.pid) == self.started
        except ProcessLookupError:
            return False
        except OSError:  # it is another user's, or has just ended
            return None


def _start_of(pid: int) -> str:
    """When a process started, which tells it from a later one; empty once it has ended."""
    fields = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    return "" if fields[0] in "ZX" else fields[19]


class LedgerEntry(NamedTuple):
    """What one rank has done to the store. The table fits it from `since` to `until`."""

    share: PartitionRange
    process: Process | None  # None once it has let go
    rows: int  # at least so many are there: it is lowered before a delete and raised after a write
    since: Moment | None  # the first flush after the last write; None until there has been one
    until: Moment  # the last flush
    writes: int = 0
    updates: int = 0  # of its key, heartbeats included

    @classmethod
    def parse(cls, fields: list[Any]) -> "LedgerEntry":
        share, process, rows, since, until, *rest = fields
        moments = since and Moment(*since), Moment(*until)
        return cls(PartitionRange(*share), process and Process(*process), rows, *moments, *rest)

    def objection(self, table: Moment) -> str | None:
        """How the store differs from a `table`; None if they belong together."""
        since, until = self.since, self.until
        if not table.step and (since is None or since.step):
            return "has been used by another model, and this one is new"
        if since is None:
            return (
                f"is ahead of the model: it was written after its last flush, at step "
                f"{until.step:,}, as by a job that went on or was killed"
            )
        if table.step < since.step:
            return f"is ahead of the model: it is at step {since.step:,}, not {table.step:,}"
        if table.step > until.step:
            return f"is behind the model: it is at step {until.step:,}, not {table.step:,}"
        known = {end.digest for end in (since, until) if end.step == table.step}
        if known and table.digest is not None and not known & {None, table.digest}:
            return (
                f"goes with other ids than the model has at step {table.step:,}: it is another "
                "run's, or ids were removed after the model's state was taken"
            )
        return None


class Ledger(NamedTuple):
    owner: bytes | None  # the value of that key
    entries: list[LedgerEntry]

    @property
    def rows(self) -> int:
        return sum(entry.rows for entry in self.entries)

    def has_changed_since(self, earlier: "Ledger") -> bool:
        ours, theirs = ([(e.rows, e.writes) for e in own.entries] for own in (self, earlier))
        return self.owner != earlier.owner or ours != theirs


def entry_key(index: int) -> bytes:
    return ENTRY_PREFIX + b"%d" % index


def read_ledger(driver: Driver) -> tuple[Header | None, Ledger]:
    """The ledger has no entries if the table is unwritten, or has no steps in its metadata."""
    metadata = driver.read(FIXED_KEYS)
    header = header_in(metadata, driver.label)
    if LEDGER_KEY not in metadata and (header is None or header.version < FORMAT_VERSION):
        rows = driver.count_of_version_2() if metadata else 0
        with parsing_metadata(driver.label):
            decoded = {
                key: from_checked_json(metadata[key]) for key in STEP_KEYS if key in metadata
            }
            steps = steps_in_version_2(decoded)
        entries = (
            [LedgerEntry(PartitionRange(), None, rows, Moment(steps[0]), Moment(steps[1]))]
            if steps
            else []
        )
        return header, Ledger(metadata.get(OWNER_KEY), entries)
    with parsing_metadata(driver.label):
        first, owner = from_checked_json(metadata[LEDGER_KEY]), metadata[OWNER_KEY]
        entries = list(map(LedgerEntry.parse, first["parts"]))
        from_checked_json(owner)
    later = driver.read(list(map(entry_key, range(len(entries)))))
    with parsing_metadata(driver.label):
        for key, value in later.items():
            if (latest := from_checked_json(value))["token"] == first["token"]:
                entries[int(key.removeprefix(ENTRY_PREFIX))] = LedgerEntry.parse(latest["part"])
    return header, Ledger(owner, entries)


def new_owner() -> bytes:
    """A value of `owner` for this program. Its arguments stay out, as they can hold a password."""
    program = os.path.basename(sys.argv[0]) if sys.argv else ""
    return to_checked_json(token=uuid.uuid4().hex, time=time.time(), program=program)


def in_words(owner: bytes | None, processes: Sequence[Process]) -> str:
    """Who a store's owner is."""
    words = "another job" + "".join(f", process {p.pid} on {p.host}" for p in processes[:1])
    if Process.current() in processes:
        words = "another collection of this process"
    with suppress(ValueError):
        fields = from_checked_json(owner or b"")
        began = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(fields["time"]))
        words += f" ({fields['program'] or 'python'}, since {began})"
    return words


def emptied(label: str) -> StoreError:
    return StoreError(
        f"{label} has lost this table's rows: it was emptied, or restarted without persistence. "
        f"{RESTORE}"
    )


def lost_rows(label: str, found: int, due: int) -> StoreError:
    return StoreError(f"{label} has lost rows: it has {found:,} where {due:,} are due. {RESTORE}")
