"""Follows each id through a replay, to see what the table forgot.

A hit rate hides this where an id's events come in bursts: only the first batch of a burst misses,
even if the id starts from a new vector every time.
"""

import numba
import numpy as np
from numpy import ndarray

_HAD_ROW, _FORGOTTEN = 1, 2


class Lookups:
    """A log's ids as small numbers: their rows in a table of `rows` rows that held them all."""

    def __init__(self, events: int, rows: int, hold_steps: int) -> None:
        self.numbers = np.empty(events, np.int32 if rows < 2**30 else np.int64)
        self.returns = np.empty(events, bool)  # the id was away for long enough to be evicted
        self.returned = np.zeros(rows, bool)  # by number
        self._last_steps, self._step, self._hold_steps = np.zeros(rows, np.int32), 0, hold_steps

    def add(self, batch: slice, rows: ndarray) -> None:
        """Take the rows that the table has just given the next batch."""
        self._step += 1
        last_steps = self._last_steps[rows]
        returns = (last_steps > 0) & (last_steps < max(self._step - self._hold_steps, 0))
        self.numbers[batch], self.returns[batch] = rows, returns
        self._last_steps[rows], self.returned[rows[returns]] = self._step, True


class Forgetting:
    """What one table forgets. `tags` is its map's live array, which is 0 where no id has a row."""

    def __init__(self, lookups: Lookups, tags: ndarray) -> None:
        self._lookups, self._tags, self._lost = lookups, tags, 0
        self._flags = np.zeros(len(lookups.returned), np.uint8)
        # Twice the number of each row's id, plus one if that id has lost a vector before.
        self._owners = np.full(len(tags), -1, lookups.numbers.dtype)

    def add(self, batch: slice, rows: ndarray) -> None:
        """Take the rows that the table has just given the next batch."""
        ids, returns = self._lookups.numbers[batch], self._lookups.returns[batch]
        self._lost += _follow(ids, returns, rows, self._tags, self._owners, self._flags)

    def rates(self) -> tuple[float, float]:
        """The shares of lookups whose id had lost a vector, and of returning ids that were lost."""
        forgotten, returned = (
            int((self._flags >= _FORGOTTEN).sum()),
            int(self._lookups.returned.sum()),
        )
        return self._lost / len(self._lookups.numbers), forgotten / max(returned, 1)


@numba.njit(nogil=True)
def _follow(
    ids: ndarray, returns: ndarray, rows: ndarray, tags: ndarray, owners: ndarray, flags: ndarray
) -> int:
    """Note the batch's misses, and count its lookups whose id has ever been evicted."""
    # No loop branches, and the misses' flags are gathered at once: waits for memory overlap.
    lost, missed, count = 0, np.empty(len(ids), np.uint64), 0
    for at in range(len(ids)):
        owner = owners[np.uint64(rows[at])]
        hit = owner >> 1 == ids[at]
        lost, missed[count] = lost + (owner & hit), at
        count += not hit
    before = np.empty(count, np.uint8)
    for position in range(count):
        before[position] = flags[np.uint64(ids[missed[position]])]
    for position in range(count):
        at, had_row = missed[position], before[position] & _HAD_ROW
        id_, row = ids[at], np.uint64(rows[at])
        has_row = tags[row] != 0
        flags[np.uint64(id_)] = before[position] | _FORGOTTEN * returns[at] | _HAD_ROW * has_row
        owners[row] = (2 * id_ + had_row + 1) * has_row - 1
        lost += had_row
    return lost
