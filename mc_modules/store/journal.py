"""Remembers which stored rows changed since a checkpoint, so that the next writes only those."""

from typing import Any

import numpy as np

from .keys import NO_IDS, distinct

_MOST_IDS = 1 << 22


class Journal:
    """The ids of one table that its owner has stored since `base`, in bounded memory."""

    def __init__(self, base: Any = None) -> None:
        self.base = base  # what the checkpoint that started it wants to remember
        self._parts: list[np.ndarray] | None = []
        self._count = 0

    def add(self, ids: np.ndarray) -> None:
        if self._parts is None:
            return
        self._parts.append(ids)
        self._count += len(ids)
        if self._count > 2 * _MOST_IDS or len(self._parts) > 1 << 16:
            kept = self.ids()
            self._parts, self._count = (None, 0) if kept is None else ([kept], len(kept))

    def ids(self) -> np.ndarray | None:
        """Each once, in ascending order; None if they were too many to keep."""
        if self._parts is None:
            return None
        ids = distinct(np.concatenate([NO_IDS, *self._parts]))
        return ids if len(ids) <= _MOST_IDS else None
