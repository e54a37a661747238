"""The tensors of a map, format version 1. All zeros is an empty map.

    tags     int16[rows]            16 bits of the id's hash; 0 marks a free or a fallback row
    ids      int64[rows]            the id that owns the row
    uses     int64[rows]            last step used << 24 | times seen
    history  int32[rows]            fingerprint << 8 | times seen, of ids that have no row
    clock    int64[partitions, 3]   step, rows occupied, ids per step (a moving mean, times 256)

A fallback row has no id, so its `uses` hold its partition's balance for `admission="auto"`, and
its `ids` hold `IdMap.initial_weights`.
The state has one form under every policy, so a checkpoint can be resumed under another.
A module holds and saves `tags` as `tag_bytes`, uint8[rows, 2]: neither gloo nor NCCL sends int16.
"""

import torch

FORMAT_VERSION = 1

COUNT_BITS = 24
MAX_COUNT = (1 << COUNT_BITS) - 1
MAX_STEP = (1 << 39) - 1

HISTORY_WAYS = 16
MAX_REMEMBERED = 255

STEP, OCCUPIED, RATE = range(3)
CLOCK_FIELDS = 3
RATE_SHIFT = 8
RATE_WINDOW = 64

# Counters, which are outside the state dict.
LOOKUPS, HITS, ADMISSIONS, EVICTIONS, FALLBACK_READS, OVERFLOWS = range(6)
NUM_COUNTERS = 6

ROW_TENSORS = {"tags": torch.int16, "ids": torch.int64, "uses": torch.int64, "history": torch.int32}
ROW_BUFFERS = ("tag_bytes", "ids", "uses", "history")


def buffer_outlines(rows: int, partitions: int) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    """The dtype and shape of each of a module's buffers."""
    return {
        "tag_bytes": (torch.uint8, (rows, 2)),
        **{name: (ROW_TENSORS[name], (rows,)) for name in ROW_BUFFERS[1:]},
        "clock": (torch.int64, (partitions, CLOCK_FIELDS)),
    }


class Admissions:
    """The rows that changed hands in one map in one training call, in no fixed order.

    A view of columns `start` to `stop` of an int64[4, n] log. A back end that cannot size the
    view without a host sync pads it with entries whose row is -1 and whose `evicted_uses` are 0.
    """

    __slots__ = ("log", "start", "stop")

    def __init__(self, log: torch.Tensor, start: int, stop: int) -> None:
        self.log, self.start, self.stop = log, start, stop

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def rows(self) -> torch.Tensor:
        return self.log[0, self.start : self.stop]

    @property
    def ids(self) -> torch.Tensor:
        return self.log[1, self.start : self.stop]

    @property
    def evicted_uses(self) -> torch.Tensor:
        """The `uses` of the row's last owner, raised to at least 1; or 0 if the row was free."""
        return self.log[2, self.start : self.stop]

    @property
    def evicted_ids(self) -> torch.Tensor:
        """That owner, where the row had one."""
        return self.log[3, self.start : self.stop]
