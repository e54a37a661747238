"""What a map's calls leave behind that is in no state dict, as the rows that changed hands."""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch

from . import jobs
from .jobs import MapState
from .state import Admissions

Overflows = Callable[[], np.ndarray | None]  # see `Backend.remap`


class Owner(Protocol):
    """Keeps the vectors of a map's ids, which a call of the map alone would leave behind."""

    def before_removal(self, rows: torch.Tensor) -> None: ...

    def before_step(self) -> None: ...


@dataclass(slots=True)
class Log:
    """The rows that changed hands in one training call. It is right wherever the call stops."""

    columns: torch.Tensor  # see `Admissions`
    begins: np.ndarray  # each map's first column
    launched: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # maps, lines
    unfinished: Callable[[], None] | None = None  # refreshes those rows, until that has been done

    def sizes(self) -> np.ndarray:
        """Each map's number of columns."""
        sizes = np.zeros_like(self.begins)
        for indices, lines in self.launched:
            sizes[indices] = lines[:, jobs.LOGGED]
        return sizes

    def of(self, index: int) -> Admissions:
        """The share of one map."""
        begin = int(self.begins[index])
        return Admissions(self.columns, begin, begin + int(self.sizes()[index]))

    @classmethod
    def whole(cls, columns: torch.Tensor) -> "Log":
        """That of one map, which has all `columns`."""
        first, line = np.zeros(1, np.int64), np.full((1, jobs.MAP_FIELDS), columns.shape[1])
        return cls(columns, first, [(first, line)])


_NO_LOG = Log.whole(torch.empty((4, 0), dtype=torch.int64, device="cpu"))


class Activity:
    """What changes with every call of a map. Assigning to an nn.Module's attributes is slow."""

    def __init__(self) -> None:
        self.calls = self.resets = 0
        self.log, self.index = _NO_LOG, 0  # the latest training call's, and the map's place in it
        # Of the launches in which it came first: their overflows, and their maps.
        self.overflows: deque[tuple[Overflows, Sequence[weakref.ref]]] = deque(maxlen=64)
        self.warned = self.is_replicated = False
        self.state: MapState | None = None
        self.owner: Owner | None = None
        self.version = self.overwrites = 0  # see `MapBuffers.count_overwrites`

    def note_reset(self) -> None:
        self.resets += 1
        self.log, self.index, self.state = _NO_LOG, 0, None
