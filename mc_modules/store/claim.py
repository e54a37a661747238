"""One rank's ownership of a table of a store. Every change to a store is made here.

Before each change, it compares the store's metadata with what it last wrote. So it never builds on
a store that has gone back, or that another job has taken.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from .base import RESTORE, StoreError
from .drivers import Driver
from .header import Header, from_checked_json, parsing_metadata, to_checked_json
from .keys import Items
from .ledger import LEDGER_KEY, OWNER_KEY, LedgerEntry, Moment, emptied, entry_key, in_words

HEARTBEAT_SECONDS = 2.0


class Claim:
    """Making one writes it, with a `header`. All ranks give the same `owner` and `entries`."""

    def __init__(
        self,
        driver: Driver,
        header: Header,
        owner: bytes,
        entries: Sequence[LedgerEntry],
        index: int,
    ) -> None:
        self._driver, self._token = driver, from_checked_json(owner)["token"]
        self.header = header  # as it was last seen in the store
        self.owner, self.entry = owner, entries[index]
        self.keys = OWNER_KEY, entry_key(index)  # those that `verify` needs
        self.is_changing = True  # false while it writes only copies of rows that the table has
        self._written = to_checked_json(token=self._token, part=self.entry)
        self._written_at = time.monotonic()
        self._discounted: set[bytes] = set()  # by a delete that has failed, and is to be repeated
        self._needs_flush = True
        ledger = to_checked_json(token=self._token, parts=entries)
        metadata = {OWNER_KEY: owner, LEDGER_KEY: ledger, self.keys[1]: self._written}
        metadata |= header.encoded(driver.table)
        driver.attempt("lock", lambda: driver.lock(is_first=False))
        driver.attempt("write to", lambda: driver.store.write(driver.table, metadata))

    def verify(self, metadata: Items) -> None:
        """Raise unless the store, whose `metadata` this is, has all that this claim wrote."""
        (owner, own), label = map(metadata.get, self.keys), self._driver.label
        if owner == self.owner and own == self._written:
            return
        if owner is None:
            raise emptied(label)
        with parsing_metadata(label):
            if from_checked_json(owner)["time"] > from_checked_json(self.owner)["time"]:
                raise StoreError(
                    f"{label} has been taken over by {in_words(owner, [])}, which took this "
                    "job for dead. Stop one of the two, and resume from a checkpoint."
                )
            found = from_checked_json(own) if own and owner == self.owner else {}
            if (
                found.get("token") != self._token
                or LedgerEntry.parse(found["part"]).writes < self.entry.writes
            ):
                raise StoreError(
                    f"{label} has gone back in time and lost rows, as after a restart from "
                    f"an old dump or a failover. {RESTORE}"
                )

    def write(self, items: Items) -> None:
        """The moment goes first, lest a kill leave a store that claims one which it has left."""

        def change() -> None:
            if self.entry.since is not None and self.is_changing:
                self._write_entry(self.entry._replace(since=None))
            added = self._write_entry(self.entry._replace(writes=self.entry.writes + 1), items)
            self.set_rows(self.entry.rows + added)
            self._discounted.difference_update(items if self._discounted else ())

        self._verified(change)

    def delete(self, keys: Sequence[bytes]) -> None:
        """The count is lowered first, lest a kill leave a store that seems to have lost rows."""

        def change() -> None:
            present = self._driver.count_among(sorted(set(keys) - self._discounted))
            self._write_entry(
                self.entry._replace(since=None, rows=max(self.entry.rows - present, 0))
            )
            self._discounted.update(keys)
            self._driver.delete(keys)
            self._write_entry(self.entry._replace(writes=self.entry.writes + 1))
            self._discounted.difference_update(keys)

        self._verified(change)

    def overwrite(self, items: Items) -> None:
        """Set keys that the ledger does not count: the header's, or a row's in a newer format."""
        self._verified(lambda: self._driver.store.write(self._driver.table, items))

    def clear(self) -> None:
        """Make this rank's ids gone, once the header that says so is durable."""
        self.make_durable()
        self._verified(lambda: self._driver.clear(self.entry.share), "clear")

    def set_rows(self, rows: int) -> None:
        """The store is told with the next change."""
        self.entry = self.entry._replace(rows=rows)

    def set_moment(self, moment: Moment | None) -> None:
        """Record that the store fits the table's `moment`, or else that it fits no earlier one."""
        since, until = (self.entry.since or moment, moment) if moment else (None, self.entry.until)
        self._verified(lambda: self._write_entry(self.entry._replace(since=since, until=until)))

    def make_durable(self) -> None:
        if self._needs_flush:
            self._driver.attempt("flush", self._driver.store.flush)
            self._needs_flush = False

    def heartbeat(self) -> None:
        """Show that this process lives, if no lock does and it is time to."""
        if not self._driver.has_locks and time.monotonic() >= self._written_at + HEARTBEAT_SECONDS:
            with suppress(StoreError):
                self._verified(lambda: self._write_entry(self.entry), patient=False)
            self._written_at = time.monotonic()

    def end(self) -> None:
        """Say that this process has let go. If that fails, others find out in time."""
        ended = self.entry._replace(process=None)
        with suppress(StoreError):
            self._verified(lambda: self._write_entry(ended), patient=False)

    def _verified(
        self, change: Callable[[], object], action: str = "write to", patient: bool = True
    ) -> None:
        """If the server is replaced during a `change`, the metadata is compared again."""

        def work() -> None:
            self.verify(self._driver.read(self.keys))
            self._needs_flush = True
            change()

        self._driver.attempt(action, work, patient)

    def _write_entry(self, entry: LedgerEntry, items: Items | None = None) -> int:
        """Replace the entry, in the store after any `items`, and then here. Counts the new keys."""
        entry = entry._replace(updates=entry.updates + 1)
        value = to_checked_json(token=self._token, part=entry)
        added = self._driver.write((items or {}) | {self.keys[1]: value})
        self.entry, self._written, self._written_at = entry, value, time.monotonic()
        return added
