"""One rank's hold on a table of a store. Every change to a store is made here, by the worker.

Before each change, it compares the store's notes with what it last wrote. So it never builds on a
store that has gone back, or that another job has taken.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from .base import RESTORE, StoreError
from .drivers import Driver
from .header import FORMAT_KEY, OPTIMIZER_KEY, Header, decode_note, encode_note, reading_notes
from .keys import Items, keys_of
from .ledger import LEDGER_KEY, OWNER_KEY, PART_PREFIX, Moment, Part, emptied, in_words
from .records import Records, encode
from .values import items_of

BEAT_SECONDS = 2.0


class Claim:
    """Making one writes it, with a `header`. All ranks give the same `owner` note and `parts`."""

    def __init__(
        self,
        driver: Driver,
        table: str,
        header: Header,
        owner: bytes,
        parts: Sequence[Part],
        index: int,
    ) -> None:
        self._driver, self._table, self._label = driver, table, driver.label(table)
        self.owner, self._token = owner, decode_note(owner)["token"]
        self.part, self.keys = parts[index], (OWNER_KEY, PART_PREFIX + b"%d" % index)
        self._noted, self._noted_at = (
            encode_note(token=self._token, part=self.part),
            time.monotonic(),
        )
        self.is_changing = True  # false while it writes only copies of rows that the table has
        self._discounted: set[bytes] = set()  # by a delete that has failed, and is to be repeated
        self._needs_flush = False
        notes = {OWNER_KEY: owner, LEDGER_KEY: encode_note(token=self._token, parts=parts)}
        notes |= {self.keys[1]: self._noted} | header.encoded(table)
        driver.ask("lock", driver.lock, table, False)
        driver.ask("write to", self._set, notes)

    def verify(self, notes: Items) -> None:
        """Raise unless the store, whose `notes` these are, has all that this claim wrote."""
        owner, own = map(notes.get, self.keys)
        if owner == self.owner and own == self._noted:
            return
        if owner is None:
            raise emptied(self._label)
        with reading_notes(self._label):
            if decode_note(owner)["time"] > decode_note(self.owner)["time"]:
                raise StoreError(
                    f"{self._label} has been taken over by {in_words(owner, [])}, which took this "
                    "job for dead. Stop one of the two, and resume from a checkpoint."
                )
            found = decode_note(own) if own and owner == self.owner else {}
            if (
                found.get("token") != self._token
                or Part.parse(found["part"]).writes < self.part.writes
            ):
                raise StoreError(
                    f"{self._label} has gone back in time and lost rows, as after a restart from "
                    f"an old dump or a failover. {RESTORE}"
                )

    def write(self, records: Records) -> None:
        """Write or delete rows."""
        if records.are_gone:
            self._checked("write to", self._delete, keys_of(records.ids.numpy()))
        else:
            self.write_items(items_of(records.ids.numpy(), encode(records)))

    def write_items(self, rows: Items) -> None:
        self._checked("write to", self._write, rows)

    def rewrite(self, records: Records) -> None:
        """Write the same rows in the current format."""
        self._checked("write to", self._set, items_of(records.ids.numpy(), encode(records)))

    def count(self, rows: int) -> None:
        """The next note is to say so many `rows`."""
        self.part = self.part._replace(rows=rows)

    def stamp(self, moment: Moment | None) -> None:
        """Note that the store fits the table's `moment`, or else that it fits no earlier one."""
        changes = (
            {"since": self.part.since or moment, "until": moment} if moment else {"since": None}
        )
        self._checked("write to", self._note, changes)

    def set_format(self, header: Header) -> None:
        self._checked("write to", self._set, {FORMAT_KEY: header.encoded(self._table)[FORMAT_KEY]})

    def set_states(self, states: Mapping[str, int]) -> None:
        self._checked("write to", self._set, {OPTIMIZER_KEY: encode_note(states=states)})

    def clear(self) -> None:
        """Make this rank's ids gone, once the header that says so is durable."""
        self.make_durable()
        self._checked("clear", self._driver.clear, self._table, self.part.share)

    def make_durable(self) -> None:
        if self._needs_flush:
            self._driver.ask("flush", self._driver.store.flush)
            self._needs_flush = False

    def beat(self) -> None:
        """Show that this process lives, if no lock does and it is time to."""
        if not self._driver.has_locks and time.monotonic() >= self._noted_at + BEAT_SECONDS:
            self._try_to_note({})
            self._noted_at = time.monotonic()

    def end(self) -> None:
        """Say that this process has let go. If that fails, others find out in time."""
        self._try_to_note({"process": None})

    def _write(self, rows: Items) -> None:
        """A note comes first, lest a kill leave a store that claims a moment which it has left."""
        if self.part.since is not None and self.is_changing:
            self._note({"since": None})
        added = self._note({"writes": self.part.writes + 1}, rows)
        self.count(self.part.rows + added)
        self._discounted.difference_update(rows if self._discounted else ())

    def _delete(self, keys: Sequence[bytes]) -> None:
        present = self._driver.count_among(self._table, sorted(set(keys) - self._discounted))
        self._note({"since": None, "rows": max(self.part.rows - present, 0)})
        self._discounted.update(keys)
        self._driver.delete(self._table, keys)
        self._note({"writes": self.part.writes + 1})
        self._discounted.difference_update(keys)

    def _note(self, changes: Mapping[str, Any], rows: Items | None = None) -> int:
        """Change the part, in the store after any `rows`, and then here. Counts the new rows."""
        part = self.part._replace(**changes, beats=self.part.beats + 1)
        note, self._needs_flush = encode_note(token=self._token, part=part), True
        added = self._driver.write(self._table, (rows or {}) | {self.keys[1]: note})
        self.part, self._noted, self._noted_at = part, note, time.monotonic()
        return added

    def _try_to_note(self, changes: Mapping[str, Any]) -> None:
        with suppress(StoreError):
            self._checked("write to", self._note, changes, patient=False)

    def _set(self, items: Items) -> None:
        self._needs_flush = True
        self._driver.store.write(self._table, items)

    def _checked(
        self, action: str, change: Callable[..., object], *args: Any, patient: bool = True
    ) -> None:
        """If the server is replaced during a `change`, the notes are compared again."""

        def run() -> None:
            self.verify(self._driver.read(self._table, self.keys))
            change(*args)

        self._driver.ask(action, run, patient=patient)
