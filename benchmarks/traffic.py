"""The bytes that a rank sends in a step of the step benchmark, worked out for any number of ranks.

Nothing is sent here. The tests hold the bytes that 2, 4 and 8 ranks really send to these formulas.
"""

import torch

from mc_modules.core.hashing import partition_of

from .step import DIM, ROWS, TABLES, Workload
from .workloads import zipf

SAMPLES = Workload().samples
VECTOR = 2 * 4 * DIM  # a float32 vector and its gradient
ID, LENGTH = 8, 4


def ours(ids: torch.Tensor, ranks: int) -> float:
    """For one table, from its [samples, bag] ids. A rank answers as much as it asks."""
    owners = partition_of(ids, ranks) + ranks * torch.arange(len(ids))[:, None]
    by_id = len(ids.unique()) * (ID + LENGTH + VECTOR)
    by_part = len(owners.unique()) * (LENGTH + VECTOR) + ids.numel() * ID
    return min(by_id, by_part) * (ranks - 1) / ranks + 2 * LENGTH * (ranks - 1)


def row_wise(ids: torch.Tensor, ranks: int) -> float:
    return (len(ids) * (LENGTH + VECTOR) + ids.numel() * ID / ranks) * (ranks - 1)


def table_wise(ids: torch.Tensor, ranks: int) -> float:
    """The mean over ranks. With more ranks than tables, some send all of it."""
    return (len(ids) * (LENGTH + VECTOR) + ids.numel() * ID) * (ranks - 1) / ranks


def main() -> None:
    torch.manual_seed(0)
    print(f"MB a step: {TABLES} tables of width {DIM}, {SAMPLES:,} samples a rank")
    print(f"{'bag':>6}{'ranks':>7}{'ours':>10}{'row-wise':>10}{'table-wise':>12}")
    for bag in (1, 20):
        ids = zipf(SAMPLES * bag, 16 * ROWS).view(SAMPLES, bag)
        for ranks in (2, 4, 8, 64, 512):
            a, b, c = (TABLES * form(ids, ranks) / 1e6 for form in (ours, row_wise, table_wise))
            print(f"{bag:>6}{ranks:>7}{a:>10.1f}{b:>10.1f}{c:>12.1f}")


if __name__ == "__main__":
    main()
