"""How a table's rows are cut into partitions."""

from dataclasses import dataclass
from functools import cache

import torch

from .checks import whole_number

BUCKET_ROWS = 32
ROWS_PER_PARTITION = 4096
MAX_DEFAULT_PARTITIONS = 1024
MAX_PARTITIONS = 1 << 16
MAX_PARTITION_ROWS = 1 << 31
# From this size on, partitions start on a bucket boundary, so a bucket's tags share a cache line.
_ALIGNED_PARTITION_ROWS = 2048


@dataclass(frozen=True)
class Layout:
    """Partition `p` owns the rows `start(p)` to `start(p + 1)`; its last is its fallback row."""

    num_rows: int
    num_partitions: int

    @classmethod
    def of(cls, num_rows: int, num_partitions: int | None = None) -> "Layout":
        """A checked layout. By default the partition count follows from `num_rows` alone."""
        num_rows = whole_number("num_rows (one is the fallback row)", num_rows, 2, 1 << 40)
        if num_partitions is None:
            num_partitions = min(max(num_rows // ROWS_PER_PARTITION, 1), MAX_DEFAULT_PARTITIONS)
        fewest = -(-num_rows // MAX_PARTITION_ROWS)
        most = min(num_rows // 2, MAX_PARTITIONS)
        name = f"num_partitions for {num_rows:,} rows"
        return cls(num_rows, whole_number(name, num_partitions, fewest, most))

    def start(self, partition: int) -> int:
        """The first row of `partition`; `start(num_partitions)` is `num_rows`."""
        if partition == self.num_partitions:
            return self.num_rows
        aligned = self.num_rows >= _ALIGNED_PARTITION_ROWS * self.num_partitions
        unit = BUCKET_ROWS if aligned else 1
        return partition * (self.num_rows // unit) // self.num_partitions * unit

    def rows(self, partitions: range) -> range:
        """The rows that consecutive `partitions` own."""
        return range(self.start(partitions.start), self.start(partitions.stop))

    def split(self, parts: int) -> list[range]:
        """The partitions in `parts` consecutive ranges of nearly equal length."""
        total = self.num_partitions
        return [range(i * total // parts, (i + 1) * total // parts) for i in range(parts)]


@cache  # never dropped, since a launch on any stream may still read one
def local_starts(layout: Layout, partitions: range, device: torch.device) -> torch.Tensor:
    """int64[len(partitions) + 1]: the partitions' boundaries, counted from their first row."""
    first = layout.start(partitions.start)
    starts = [layout.start(p) - first for p in range(partitions.start, partitions.stop + 1)]
    return torch.tensor(starts, dtype=torch.int64, device=device)
