"""The write-behind queue: the changes that wait in memory for one table of a store."""

import time

import numpy as np

from .base import StoreError
from .claim import Claim
from .header import items_of
from .keys import keys_of
from .records import Records, RowSet, encode

MOST_BYTES = 128 << 20  # in all queues together
LINGER_SECONDS = 1.0
_IDLE_FOR_BUSY, _NEARLY_FULL = 8, 0.85

_sizes: dict[int, int] = {}  # the bytes in each queue that is not empty


class WriteQueue(RowSet):
    """The latest change of each id. A change is forgotten only once it has been written."""

    def __init__(self) -> None:
        super().__init__()
        self.has_failed = False
        self._last_id = np.int64(-1)
        self._overdue = 0  # how many rows are to be written however full it is
        self._row_seconds = self._waiting_since = 0.0

    def put(self, records: Records) -> None:
        if not self:
            self._waiting_since, self._overdue = time.monotonic(), 0
        super().put(records)
        _sizes[id(self)] = self.nbytes

    def clear(self) -> None:
        super().clear()
        self.has_failed = False
        _sizes.pop(id(self), None)

    def is_full(self, fraction: float = 1.0) -> bool:
        """Whether all queues have that `fraction` of their limit, and this is among the longer."""
        total = sum(_sizes.values())
        return total >= fraction * MOST_BYTES and _sizes.get(id(self), 0) * len(_sizes) >= total

    def is_due(self) -> bool:
        """Rows wait longer if they are slow to write, so that more of them share the cost."""
        if not self or self.has_failed:
            return False
        busy = self._row_seconds * len(self) * len(_sizes)
        if time.monotonic() >= self._waiting_since + max(LINGER_SECONDS, _IDLE_FOR_BUSY * busy):
            self._overdue = len(self)
        return self._overdue > 0 or self.is_full(_NEARLY_FULL)

    def write_batch(self, claim: Claim, size: int) -> np.ndarray:
        """Returns its ids."""
        ids = self._next_ids(size)
        began, self.has_failed = time.monotonic(), True
        try:
            for records in self.get(ids)[0]:
                if records.are_gone:
                    claim.delete(keys_of(records.ids.numpy()))
                else:
                    claim.write(items_of(records.ids.numpy(), encode(records)))
        except StoreError as error:
            kept = f"{len(self):,} rows are kept in memory, for the next flush()."
            raise StoreError(f"{error} {kept}") from error.__cause__
        self.remove(ids)
        _sizes[id(self)] = self.nbytes
        self.has_failed, self._waiting_since = False, time.monotonic()
        self._last_id, self._overdue = ids[-1], self._overdue - len(ids)
        self._row_seconds = (self._waiting_since - began) / size
        if not self:
            self.clear()
        return ids

    def _next_ids(self, count: int) -> np.ndarray:
        """Batches go round the keys in order, so that their rows share LMDB's pages."""
        distances = (self.ids() - self._last_id - 1).view(np.uint64)
        if len(distances) > count:
            distances = np.partition(distances, count)[:count]
        return np.sort(distances).view(np.int64) + self._last_id + 1
