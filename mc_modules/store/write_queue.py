"""The changes that wait in memory for one table of a store, and when they are to be written."""

import time
from collections.abc import Callable

import numpy as np

from .keys import next_keys
from .records import Records, RowSet

MOST_BYTES = 128 << 20  # in all queues together
LINGER_SECONDS = 1.0
_IDLE_FOR_BUSY, _NEARLY_FULL = 8, 0.85

_sizes: dict[int, int] = {}  # the bytes in each queue that is not empty


class WriteQueue:
    """It has the latest change of each id. A row is forgotten only once it has been written."""

    def __init__(self) -> None:
        self.rows, self.has_failed = RowSet(), False
        self._last_id = np.int64(-1)
        self._overdue = 0  # how many rows are to be written however full it is
        self._row_seconds = self._waiting_since = 0.0

    def __len__(self) -> int:
        return len(self.rows)

    def put(self, records: Records) -> None:
        if not self:
            self._waiting_since, self._overdue = time.monotonic(), 0
        self.rows.put(records)
        _sizes[id(self)] = self.rows.nbytes

    def clear(self) -> None:
        self.rows.clear()
        self.has_failed = False
        _sizes.pop(id(self), None)

    def is_full(self, part: float = 1.0) -> bool:
        """Whether all queues have that `part` of what they may, and this is among the longer."""
        total = sum(_sizes.values())
        return total >= part * MOST_BYTES and _sizes.get(id(self), 0) * len(_sizes) >= total

    def is_due(self) -> bool:
        """Rows wait longer if they are slow to write, so that more of them share the cost."""
        if not self or self.has_failed:
            return False
        busy = self._row_seconds * len(self) * len(_sizes)
        if time.monotonic() >= self._waiting_since + max(LINGER_SECONDS, _IDLE_FOR_BUSY * busy):
            self._overdue = len(self)
        return self._overdue > 0 or self.is_full(_NEARLY_FULL)

    def write_batch(self, size: int, write: Callable[[Records], None]) -> np.ndarray:
        """Returns its ids. Batches go round the keys in order, so rows share LMDB's pages."""
        ids = next_keys(self.rows.ids(), self._last_id, size)
        began, self.has_failed = time.monotonic(), True
        for records in self.rows.get(ids)[0]:
            write(records)
        self.rows.remove(ids)
        _sizes[id(self)] = self.rows.nbytes
        self.has_failed, self._waiting_since = False, time.monotonic()
        self._last_id, self._overdue = ids[-1], self._overdue - len(ids)
        self._row_seconds = (self._waiting_since - began) / size
        if not self:
            self.clear()
        return ids
